"""An array as its file stores it. Each format's module gives one, and `planes.py` makes planes from it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gpuclassify.errors import GpuClassifyError, printable
from gpuclassify.storage.location import Location

MAX_SIDE = 2**24
MAX_PLANES = 2**24
MAX_VALUES = 2**50
MAX_PIECE_BYTES = 2**31
"""The limit on what can only be decoded whole: a PNG, a JPEG, a compressed strip, tile or chunk."""

MAX_DEFLATE_RATIO = 1032
"""The most bytes that one byte of a deflate stream can stand for."""

PART_PIXELS = 2**22
"""The size of the parts in which a whole picture is gone through."""

UNKNOWN = "Q"
"""The letter of an axis that the file does not name."""

Index = tuple[slice, ...]
"""A start and a stop on every axis."""


class Unreadable(Exception):
    """Why a file cannot be read as asked. `open_source` adds the file's name."""


class Rectangle(NamedTuple):
    """A part of a plane. Its ends are exclusive."""

    top: int
    left: int
    bottom: int
    right: int


@dataclass(frozen=True)
class Space:
    """Where a volume lies in the world, in its file's unit."""

    header: bytes
    """The file's own NIfTI header, or one that states the same."""
    sides: tuple[int, ...]
    """The stored voxels along Z, Y and X."""
    steps: tuple[float, ...]
    """The stored spacing along X, Y and, if there is one, Z."""
    centre: tuple[float, ...]
    stored_directions: str | None
    """Which way X, Y and Z run, such as RAS for right, anterior and superior. None if the file does not say."""
    directions: str | None
    """The same, as it is read."""


class Pyramid(NamedTuple):
    """How an image relates to the finest level of its file."""

    finest: tuple[int, int]
    """That level's rows and columns."""
    levels: tuple[float, ...] = (1.0,)
    """How many times coarser each level is."""
    reduction: tuple[float, float] = (1.0, 1.0)
    """How many times coarser this image is, along Y and X."""
    paths: tuple[str, ...] = ()
    """In a store, where each level lies."""

    @property
    def datasets(self) -> tuple[str, ...]:
        """What `--dataset` calls each level: its path, or else its number."""
        return self.paths or tuple(map(str, range(len(self.levels))))

    def coarsest_level(self, max_reduction: float) -> int:
        """The number of the coarsest level that is reduced no more than this, or else of the finest."""
        fine_enough = [reduction for reduction in self.levels if reduction <= max_reduction]
        return self.levels.index(max(fine_enough)) if fine_enough else 0


@dataclass
class Header:
    """What a file says of its pixels."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axes: str | None = None
    """A letter for each axis: C for channels, S for a pixel's colour samples. None if not even Y and X are known."""
    full_shapes: tuple[tuple[int, ...], ...] = ()
    """The shape as the file's metadata may spell it, if `shape` leaves out axes of length 1."""
    chunks: tuple[int, ...] | None = None
    """The shape of what is decoded together. None if the pixels are not encoded."""
    spacing: dict[str, float] = field(default_factory=dict)
    origin: dict[str, float] = field(default_factory=dict)
    model_spacing: dict[str, float] = field(default_factory=dict)
    space: Space | None = None
    pyramid: Pyramid | None = None
    channel_names: Sequence[str] = ()
    rgb: bool = False
    """Whether S starts with red, green and blue."""
    alpha: tuple[int, ...] = ()
    """The positions along S that are no part of the picture."""
    transparent: tuple[tuple[int, ...], ...] = ()
    """Without alpha: the pixels that are transparent, each as its stored samples."""
    palette: np.ndarray | None = None
    """The colours, as (3, entries), if the values are indices."""
    bits: int | None = None
    """The width of an unsigned value that does not fill its type."""
    min_is_white: bool = False
    display_only: bool = False
    """Whether the palette and `min_is_white` only say how to show the values, as ImageJ's lookup tables do."""
    lossy: bool = False
    orientation: int = 1
    """How the picture is turned for display, as TIFF and Exif number it."""
    blank: tuple[Rectangle, ...] = ()
    """The parts of every plane that hold no specimen."""
    gaps: np.ndarray | None = None
    """Boxes of the array that hold no specimen, as (box, start or stop, axis). Each plane may have its own."""
    recorded: dict[str, object] = field(default_factory=dict)
    """See `Source.recorded`."""
    notices: list[str] = field(default_factory=list)
    doubt: str | None = None
    """A notice about `axes`, for a user who has not given them."""
    may_be_slices: bool = False
    """Whether S may be a stack that its writer has called colour unasked."""
    label_zero: int = 0
    """The stored value that stands for 0 in a mask or in labels."""
    other_files: tuple[Location, ...] = ()


class Stored(ABC):
    """An array in a file. Thread-safe. What it holds open is closed by the `ExitStack` that its module got."""

    header: Header
    is_reversed = False
    """Whether its first axis varies fastest, as in Fortran."""
    decodes_in_bulk = False
    """Whether its chunks are small, and one read decodes any number of them with little work for the interpreter."""
    is_remote = False
    """Whether each read waits for a server."""

    @abstractmethod
    def read(self, index: Index) -> np.ndarray:
        """An array with every axis of the header. It may be read-only."""


class Converted(Stored):
    """The values that `convert` makes of the stored ones."""

    def __init__(self, stored: Stored, dtype: np.dtype, convert: Callable[[np.ndarray], np.ndarray]) -> None:
        self._stored = stored
        self._convert = convert
        self.header = replace(stored.header, dtype=dtype)

    def read(self, index: Index) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._convert(self._stored.read(index)).astype(self.header.dtype, copy=False)


def explain(error: Exception) -> str:
    """Why a file cannot be read, from whatever was raised while it was."""
    if isinstance(error, Unreadable | GpuClassifyError):
        return printable(str(error))
    if isinstance(error, MemoryError):
        return "there is not enough memory to read it"
    detail = printable(str(error).partition(" [")[0][:300]) or type(error).__name__
    if isinstance(error, NotImplementedError | ImportError):
        return f"it is stored in a way that is not read ({detail})"
    return getattr(error, "strerror", None) or f"the file is damaged, or of a kind that is not read ({detail})"


def format_shape(shape: Iterable[int]) -> str:
    """A shape as messages give it."""
    return " x ".join(map(str, shape)) or "a single value"


def list_choices(choices: Sequence[str], separator: str = "; ", max_shown: int = 20) -> str:
    """The first few choices for a message, and how many more there are."""
    shown = list(choices[:max_shown])
    if len(choices) > max_shown:
        shown.append(f"and {len(choices) - max_shown} more")
    return separator.join(shown)


def pick_series(listing: Sequence[str], wanted: int | None) -> int:
    """The number of the image that `--series` means, among these descriptions."""
    choices = list_choices([f"{number} ({text})" for number, text in enumerate(listing)])
    if not listing:
        raise Unreadable("it holds no image")
    if wanted is None and len(listing) > 1:
        raise Unreadable(f"it holds several images: choose with --series from {choices}")

    number = wanted or 0
    if number >= len(listing):
        raise Unreadable(f"there is no --series {wanted}: choose from {choices}")
    return number


def pick_level(shapes: Sequence[Sequence[int]], dataset: str | None) -> int:
    """The level of a pyramid that `--dataset` numbers. A name is meant for other files, unless there are levels."""
    if dataset is None or (len(shapes) == 1 and not dataset.isdecimal()):
        return 0
    if dataset not in map(str, range(len(shapes))):
        choices = list_choices([f"{number} ({format_shape(shape)})" for number, shape in enumerate(shapes)])
        raise Unreadable(f"it has no level {dataset!r}: choose with --dataset from {choices}")
    return int(dataset)


def gather(
    index: Index, outer: int, dtype: np.dtype, read: Callable[[tuple[int, ...], Index], np.ndarray]
) -> np.ndarray:
    """Part of an array that is stored as a piece for each position along its first `outer` axes."""
    pixels = np.empty(lengths(index), dtype)
    for target in np.ndindex(pixels.shape[:outer]):
        position = tuple(part.start + step for part, step in zip(index, target, strict=False))
        pixels[target] = read(position, index[outer:])
    return pixels


def is_interleaved(pixels: np.ndarray) -> bool:
    """Whether (channel, ..., y, x) has its rows in runs of memory, with each pixel's channels together, as in JPEG."""
    channel_step, *_, column_step = pixels.strides
    return len(pixels) > 1 and (channel_step, column_step) == (pixels.itemsize, len(pixels) * pixels.itemsize)


def lengths(index: Index) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in index)


def overlaps(wanted: slice, step: int, bounds: tuple[int, int]) -> list[tuple[tuple[int, int], slice, slice]]:
    """Along an axis cut in steps: each piece's ends within the bounds, its wanted part, and where that goes."""
    pieces = []
    for first in range(wanted.start // step * step, wanted.stop, step):
        low = max(first, bounds[0])
        high = min(first + step, bounds[1])
        start = max(wanted.start, low)
        stop = min(wanted.stop, high)
        source = slice(start - low, stop - low)
        target = slice(start - wanted.start, stop - wanted.start)
        pieces.append(((low, high), source, target))
    return pieces


def check_limits(header: Header) -> None:
    """Refuse a header whose type or size is not read, before anything is allocated for it."""
    shape = header.shape
    dtype = header.dtype
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise Unreadable(f"its values are of type {dtype}; only integers and real numbers of up to 64 bits are read")
    if len(shape) < 2 or min(shape) < 1:
        raise Unreadable(f"an array of {format_shape(shape)} is no image")
    if max(shape) > MAX_SIDE or math.prod(shape) > MAX_VALUES:
        raise Unreadable(
            f"the header claims {format_shape(shape)} values, "
            f"past the limit of {MAX_SIDE:,} along an axis or 2^50 in all"
        )
    if header.chunks and math.prod(header.chunks) * dtype.itemsize > MAX_PIECE_BYTES:
        raise Unreadable(
            f"the header claims {format_shape(header.chunks)} values that can only be decoded together, "
            f"past the limit of {MAX_PIECE_BYTES >> 30} GiB: save the image as tiled TIFF, or in smaller chunks"
        )


def check_holds(shape: Sequence[int], min_bytes: float, available_bytes: int) -> None:
    """Refuse a shape that needs more bytes than the file has."""
    if min_bytes > available_bytes:
        raise Unreadable(
            f"the header claims {format_shape(shape)} values, more than the file holds: it is cut off or damaged"
        )
