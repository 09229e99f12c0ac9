"""What every engine takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from gpuclassify.box import Box, Halo, Triple, triple
from gpuclassify.engines.base.decoders.search import Search
from gpuclassify.images.writers.tint import Cells
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Scaling


class Symmetry(NamedTuple):
    """A symmetry: some axes are mirrored, and then y and x may change places."""

    flips: tuple[bool, bool, bool] = (False, False, False)
    swap: bool = False

    def order(self, values: Triple) -> Triple:
        """Sizes along z, y and x, in the order in which the network sees those axes."""
        return (values[0], values[2], values[1]) if self.swap else values

    def turn(self, array: np.ndarray) -> np.ndarray:
        """(channel, z, y, x) as the network sees it. Nothing is copied."""
        flipped = self._flip(array)
        return flipped.swapaxes(2, 3) if self.swap else flipped

    def turn_back(self, array: np.ndarray) -> np.ndarray:
        """The inverse of `turn`."""
        return self._flip(array.swapaxes(2, 3) if self.swap else array)

    def _flip(self, array: np.ndarray) -> np.ndarray:
        axes = 1 + np.flatnonzero(self.flips)  # Axis 0 is the channel.
        return np.flip(array, tuple(axes))

    def halo_before_turning(self, halo: Halo) -> Halo:
        """The halo that becomes `halo` once the pixels are turned."""
        before, after = map(self.order, halo)
        flipped_before = np.where(self.flips, after, before)
        flipped_after = np.where(self.flips, before, after)
        return Halo(triple(flipped_before), triple(flipped_after))


class Pass(NamedTuple):
    """One run of the network."""

    source: Box
    """The network's input. Outside the tile's pixels it is their mirror image, as NumPy's `symmetric` gives it."""
    target: Box
    """The network's output, turned back. What lies outside the tile's results is dropped."""
    view: Symmetry = Symmetry()
    kept: Box | None = None
    """The part of its target that counts, if not all: a network that is bound to one size spoils the rest."""


PassGroup = tuple[Pass, ...]
"""Passes whose scores are blended, in this order, and then activated. Together they cover the tile's results."""


class Taps(NamedTuple):
    """Resampling along one axis: output i is the sum over k of weights[i, k] * input[indices[i, k]]."""

    indices: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Resampling:
    """Resampling to a network's own pixel size and back. The tile's passes then lie in `image` and `scores`."""

    inward: tuple[Taps | None, ...]
    """The taps along z, y and x, from the tile's stretched pixels to `image`. None leaves an axis as it is."""
    image: Box
    scores: Box
    outward: tuple[Taps | None, ...]
    """The taps from a pass group's blended `scores` to the tile's results."""
    limits: np.ndarray | None = None
    """(channel, z, y, x, 2): the minimum and maximum that `image` is clipped to. They vary along one axis at most."""


@dataclass(frozen=True)
class Tile:
    """Raw pixels, and how to make results of them: the mean of the probabilities of some pass groups."""

    pixels: np.ndarray
    """(channel, z, y, x), of any real type."""
    box: Box
    """Where the pixels lie, in the coordinates of the passes' sources."""
    results: Box
    """Where the results lie, in the coordinates of the passes' targets."""
    pass_groups: tuple[PassGroup, ...]
    scaling: Scaling | None = None
    """None for a whole plane that is stretched between its own percentiles: a GPU measures those as it goes."""
    inside: Box | None = None
    """Outside this box the network's input is 0, not a mirror image."""
    weights: tuple[np.ndarray, ...] | None = None
    """Blending weights along z, y and x of every target. Their outer product counts. None weighs all alike."""
    step: int = 1
    """The stride of a patch model: the pixels along each of its axes from one window to the next."""
    resampling: Resampling | None = None
    volume: Hashable = None
    """A cache key. Equal passes have equal scores in all tiles with the same key, so an engine may reuse those."""


class Draw(NamedTuple):
    """What a tile's random numbers depend on."""

    keys: tuple[int, ...]
    """One for each plane of the results."""
    top: int
    """The first result's row in the input."""
    left: int
    """The first result's column in the input."""
    step: int
    """The pixels from one result to the next."""


class Drawing(NamedTuple):
    """A tile's share of an overlay: one plane of its labels, in colour over the pixels that they are for."""

    plane: int
    """The index of the plane that is shown, among the planes of the results."""
    steps: Triple
    """The pixels from one result to the next."""
    classes: int
    """How many values a label may have."""
    cells: Cells
    is_centred: bool = False
    """Whether the stretch leaves values around 0, and not from 0 to 1."""


@dataclass(frozen=True)
class Request:
    """Which results to bring back."""

    classes: tuple[int, ...]
    dtype: str = "float32"
    """Integers are p x the type's maximum, rounded half to even."""
    labels: bool = False
    """Also the most probable class (the first of equals), taken before rounding."""
    threshold: float | None = None
    """The probability of class 1, of two, from which the label is 1. For sigmoids, None is 0.5."""
    ranks: int = 0
    """Also so many of the most probable classes, and their probabilities."""
    draw: Draw | None = None
    """Also a class drawn at random."""
    overlay: Drawing | None = None
    """Also a part of a picture, if a card can draw it. It needs `labels`, and pixels under all the tile's results."""
    unrounded: bool = False
    """Also the float32 probabilities of all classes, for a product without a kernel. The tile loop sees to this."""
    keep: Callable[[np.ndarray], np.ndarray] = field(default=np.copy, compare=False)
    """Copies the probabilities out of memory that the engine reuses, and returns the copy."""
    search: Search | None = None
    """Also the objects, under `seeds`. The engine may raise `ObjectCut`."""


@dataclass(frozen=True)
class Result:
    """What an engine makes of one tile."""

    arrays: dict[str, np.ndarray]
    """(band, z, y, x) under `probabilities`, and if asked for `labels`, `top_classes`, `top_probabilities`, `sampled`.

    Classes are uint8, or uint16 past 256. Only several sigmoids give more than one band of labels.
    An overlay may give `tints` and `counts`, the fields of a `Tinted`.
    """
    scaling: Scaling
    """The scaling that was applied to the pixels."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Time by stage: `normalise` and `classify`, on a GPU `upload` and `download`."""

    @property
    def probabilities(self) -> np.ndarray:
        return self.arrays["probabilities"]


@dataclass(frozen=True)
class EngineOptions:
    """The user's wishes, as the options of the same names spell them. `device` names a single device."""

    device: str = "auto"
    engine: str = "auto"
    precision: str = "auto"
    driver: str = "auto"


@dataclass(frozen=True)
class EngineInfo:
    """What runs, for messages and reports."""

    device: str
    engine: str
    precision: str
    driver: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    reason: str | None = None
    """Why `--engine auto` took this engine."""

    @property
    def on_card(self) -> bool:
        """Whether all four stages run on a GPU, through pinned lanes. ONNX Runtime's run on the host."""
        return self.driver is not None

    def recorded(self) -> dict[str, object]:
        """The fields that a report holds."""
        return {key: getattr(self, key) for key in ("device", "engine", "precision", "driver", "versions", "reason")}


class Engine(ABC):
    """Holds one model's staged weights.

    `run` blocks, and any number of threads may call it: one thread's transfers then overlap another's kernels.
    """

    model: Model
    info: EngineInfo
    tile_side: int
    """The side of a square of results that fits the memory and takes about a second or less."""
    concurrency: int
    """How many calls of `run` at once keep the device busy. Further ones wait."""

    @abstractmethod
    def run(self, tile: Tile, request: Request) -> Result:
        """Classify a tile that `fits`, in four stages: prepare, network, accumulate and encode."""

    def fits(self, shape: Triple) -> bool:
        """Whether the device has room for a tile with this many results."""
        return True

    def share(self, engines: int) -> None:  # noqa: B027
        """Limit this engine to its share of the device's memory, as one of this many engines."""

    def close(self) -> None:  # noqa: B027 (an engine may hold nothing)
        """Give the device's memory back."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
