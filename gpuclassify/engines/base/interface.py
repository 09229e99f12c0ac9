"""What every engine takes and gives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gpuclassify.model.layers import NO_PADDING, Padding, Pair
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization


@dataclass(frozen=True)
class Tile:
    """Raw pixels, with what it takes to make the network's input of them."""

    pixels: np.ndarray
    """(channel, y, x), of any real type, with the halo that the image has."""
    normalization: Normalization
    """`percentile` measures these very pixels, so it is for whole planes. A part of one gets a `range`."""
    mirror: Padding = NO_PADDING
    """The halo that the image lacks, to be filled as NumPy's `symmetric` does."""

    def result_shape(self, window: Pair) -> Pair:
        _, rows, cols = self.pixels.shape
        return rows + sum(self.mirror[:2]) - window[0] + 1, cols + sum(self.mirror[2:]) - window[1] + 1


@dataclass(frozen=True)
class Request:
    """Which results to bring back."""

    classes: tuple[int, ...]
    dtype: str = "float32"
    """Integers are p x the type's maximum, rounded half to even."""
    labels: bool = False
    """Also the most probable class (the first of equals), taken before rounding."""
    threshold: float | None = None
    """For two classes: the label is 1 where class 1 has at least this probability."""


@dataclass(frozen=True)
class Result:
    probabilities: np.ndarray
    """(requested class, y, x), one value for each whole window."""
    labels: np.ndarray | None
    """(y, x): uint8, or uint16 past 256 classes."""
    normalization: Normalization
    """What was applied: `percentile` has become a `range`, with low equal to high on a blank plane."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Time by stage: `normalise` and `classify`, and on a GPU `upload` and `download`."""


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

    def recorded(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("device", "engine", "precision", "driver", "versions")}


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
        """Classify every whole window of a tile of any size."""

    def close(self) -> None:  # noqa: B027 (an engine may hold nothing)
        """Give the device's memory back."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
