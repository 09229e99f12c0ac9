"""One launch of a graph, and the values that launches pass on, as plain data: it takes no GPU to make or to test."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gpuclassify.box import Triple
from gpuclassify.kernels.operands import LOW_SCALE, ceil_div, natural_order
from gpuclassify.kernels.source import activation, assemble
from gpuclassify.model.activations import ACTIVATIONS
from gpuclassify.model.layers import Activation

MapFormat = Literal["half", "split", "float"]
FORMATS: tuple[MapFormat, ...] = ("half", "split", "float")
"""How maps are stored, in the order of job.cuh."""
OutputKind = Literal["map", "scores", "scales", "shifts"]
OUTPUT_KINDS: tuple[OutputKind, ...] = ("map", "scores", "scales", "shifts")
"""What a launch can make, in the order of job.cuh."""

MAX_SOURCES = 4
AFFINE_CHUNK_BYTES = 64


def _integers(names: str, shape: tuple[int, ...] = ()) -> list[tuple[Any, ...]]:
    return [(name, np.int32, shape) for name in names.split()]


def _pointers(names: str, shape: tuple[int, ...] = ()) -> list[tuple[Any, ...]]:
    return [(name, np.uint64, shape) for name in names.split()]


SOURCE = np.dtype(
    [
        *_pointers("at affine"),
        *_integers("chunks item part plane pitch col affine_item"),
        *_integers("doublings", (3,)),
    ],
    align=True,
)
TAP = np.dtype([("index", np.int32), ("weight", np.float32)])
DIVISOR = np.dtype([("value", np.uint32), ("factor", np.uint32), ("shift", np.uint32)])
JOB = np.dtype(
    [
        ("in", SOURCE, MAX_SOURCES),
        ("other", SOURCE),
        *_pointers("out pooled moments source_moments weights head bias"),
        *_pointers("taps", (3,)),
        *_pointers("tables", (4,)),
        *_pointers("overflow"),
        *_integers("items in_chunks"),
        *_integers("in_shape", (3,)),
        *_integers("out_channels"),
        *_integers("out_shape", (3,)),
        *_integers("size stride dilation before trim", (3,)),
        *_integers("group_filters group_channels"),
        ("grid", DIVISOR, 3),
        ("counts", DIVISOR, 3),
        ("groups", DIVISOR),
        *_integers("tiles stages slices run_items portions moment_channels first"),
        ("epsilon", np.float32),
        ("scale", np.float32),
    ],
    align=True,
)
"""The twin of `Job` in job.cuh."""

Shapes = Sequence[Triple]
"""The size of each map of the graph, for one size of input."""


def divisor(value: int) -> tuple[int, int, int]:
    """A `DIVISOR`, by Granlund and Montgomery's method."""
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift


def divisors(values: Sequence[int]) -> list[tuple[int, int, int]]:
    return [divisor(int(value)) for value in values]


@dataclass(frozen=True, eq=False)
class Slot:
    """Device memory that one step writes and later ones read."""

    size: Callable[[Shapes], int]
    """The bytes for each item."""


@dataclass(frozen=True, eq=False)
class Packed:
    """Weights in a kernel's own order. They are made on their way to the card, and the host does not keep them."""

    make: Callable[[], np.ndarray]
    """Raises `Unsupported` if they do not fit the kernel's type."""


@dataclass(frozen=True, eq=False)
class Piece:
    """Some channels of a value: a stored map, perhaps cropped, then subsampled, and then upsampled."""

    slot: Slot
    map: int
    """The map of the graph whose shape it is stored in."""
    channels: int
    first_part: int = 0
    """The parts of chunks that come before its own in the slot."""
    corner: Triple = (0, 0, 0)
    stride: Triple = (1, 1, 1)
    doublings: Triple = (0, 0, 0)
    """How often its sites are doubled along each axis."""
    affine: Slot | np.ndarray | None = None
    """Scales and shifts that it still lacks: in a slot for each item, or in an array for all."""
    affine_chunks: tuple[int, int] = (0, 0)
    """Its first chunk in `affine`, and how many that has for each item."""

    @property
    def chunks(self) -> int:
        return ceil_div(self.channels, 8)


@dataclass(frozen=True, eq=False)
class Value:
    """A map of the graph, as its readers find it."""

    map: int
    pieces: tuple[Piece, ...]
    activations: tuple[Activation, ...] = ()
    """What the pieces that lack an affine map lack after it."""

    @property
    def channels(self) -> int:
        return sum(piece.channels for piece in self.pieces)

    @property
    def chunks(self) -> int:
        return sum(piece.chunks for piece in self.pieces)

    @property
    def pending(self) -> bool:
        return any(piece.affine is not None for piece in self.pieces)

    @property
    def resampled(self) -> bool:
        return any(any(piece.doublings) or piece.stride != (1, 1, 1) for piece in self.pieces)

    @property
    def has_gaps(self) -> bool:
        return any(piece.channels % 8 for piece in self.pieces[:-1])

    @property
    def is_one_complete_piece(self) -> bool:
        return len(self.pieces) == 1 and not self.pending

    @property
    def is_whole_map(self) -> bool:
        """Whether it is stored just as it is read."""
        return self.is_one_complete_piece and self.pieces[0].map == self.map

    def order(self, multiple: int = 8) -> np.ndarray:
        """The graph's channel in each stored one, or -1, if each piece is padded to a multiple of channels."""
        real = np.concatenate([natural_order(piece.channels, multiple) >= 0 for piece in self.pieces])
        return np.where(real, real.cumsum() - 1, -1)


@dataclass(frozen=True, eq=False)
class Output:
    """What a step makes."""

    map: int
    channels: int
    format: MapFormat
    activations: tuple[Activation, ...] = ()
    kind: OutputKind = "map"
    slot: Slot = field(init=False)

    def __post_init__(self) -> None:
        chunks = ceil_div(self.channels, 8)
        site_bytes = {
            "map": chunks * (16 if self.format == "half" else 32),
            "scores": 4 * self.channels,
            "scales": chunks * AFFINE_CHUNK_BYTES,
            "shifts": chunks * AFFINE_CHUNK_BYTES,
        }[self.kind]
        object.__setattr__(self, "slot", Slot(lambda shapes: site_bytes * math.prod(shapes[self.map])))

    @property
    def value(self) -> Value:
        return Value(self.map, (Piece(self.slot, self.map, self.channels),))


@dataclass(frozen=True, eq=False)
class GraphLaunch:
    """One launch."""

    name: str
    source: str
    """The kernel's text."""
    fields: Mapping[str, Any]
    """The fields of its `Job`. A `Value`, a `Slot`, `Packed` weights or an array stands for its place on the device."""
    sized: Callable[[Shapes, int], Mapping[str, Any]]
    """The fields that depend on the shapes and on the number of items, and under `blocks` the size of its launch."""
    threads: int = 256
    shared_bytes: int = 0
    entry: str = "layer"
    flops: Callable[[Shapes], int] = lambda shapes: 0
    """The model's multiplications and additions that it does for one item."""

    @property
    def reads_image(self) -> bool:
        """Whether it reads the float image, which is no `Value`."""
        return self.entry == "layer" and "in" not in self.fields

    def memory(self) -> Iterator[Slot | Packed | np.ndarray]:
        """All that it reads or writes."""
        for value in self.fields.values():
            if isinstance(value, Slot | Packed | np.ndarray):
                yield value
            elif isinstance(value, list):
                yield from (table for table in value if isinstance(table, np.ndarray))
            elif isinstance(value, Value):
                for piece in value.pieces:
                    yield piece.slot
                    if piece.affine is not None:
                        yield piece.affine


def kernel(
    file: str,
    source: Value | None,
    output: Output,
    constants: Mapping[str, int],
    definitions: str = "",
    other: Value | None = None,
    before_sum: Sequence[Activation] = (),
) -> str:
    """A file's text, with the parameters of job.cuh."""
    pending = source is not None and source.pending
    common = {
        "FORMAT": FORMATS.index(output.format),
        "LOW_SCALE": LOW_SCALE,
        "PIECES": len(source.pieces) if source else 1,
        "RESAMPLED": any(value.resampled for value in (source, other) if value),
        "PENDING": pending,
        "OUTPUT": OUTPUT_KINDS.index(output.kind),
    }
    functions = [
        activation("on_load", source.activations if source and pending else ()),
        activation("before_sum", before_sum),
        activation("after", output.activations),
    ]
    macro = "#define ACTIVATIONS " + " ".join(function.strip() for function in functions) + "\n"
    macro = macro.replace(ACTIVATIONS["gelu"].cuda, "gelu(x)")  # job.cuh has a quicker form.
    return assemble(f"graph/{file}", {**common, **constants}, macro + definitions)


def ends(source: Value | None, output: Output) -> dict[str, Any]:
    """The fields that say what a step reads and writes."""
    fields: dict[str, Any] = {"out": output.slot, "out_channels": output.channels}
    if source:
        fields["in"] = source
    return fields
