"""The GPU's vocabulary: a small graph of operations on maps of (channel, z, y, x).

Map 0 is the input, and operation i makes map i + 1 from the maps that its `sources` number. The last map holds the
scores. No operation knows the size of its input, so one graph serves every tile.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuclassify.box import NO_HALO, Halo, Triple
from gpuclassify.model.layers import Activation

SLACK = 1e-7
"""The relative error of a factor that a file has rounded to float32."""


@dataclass(frozen=True, eq=False)
class Operation:
    sources: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Convolve(Operation):
    """Correlation and bias. Groups are spelled out with zeros. A dense layer is one that covers its input."""

    weights: np.ndarray
    """Float32 (outputs, inputs, z, y, x)."""
    bias: np.ndarray
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    padding: Halo = NO_HALO
    """Zeros."""


@dataclass(frozen=True, eq=False)
class Spread(Operation):
    """A transposed convolution: tap t of input i adds to output i * stride + t - trim.before."""

    weights: np.ndarray
    """Float32 (outputs, inputs, z, y, x), with groups and dilation spelled out."""
    bias: np.ndarray
    stride: Triple
    trim: Halo = NO_HALO
    """What is cut from the full result. A negative amount adds outputs that hold the bias alone."""


@dataclass(frozen=True, eq=False)
class Reduce(Operation):
    """A pool."""

    kind: Literal["max", "mean"]
    size: Triple | None
    """None for the whole map."""
    stride: Triple = (1, 1, 1)
    padding: Halo = NO_HALO
    """Cells that hold no value. A pool that rounds its size up has more of them after."""
    count_padding: bool = False


@dataclass(frozen=True, eq=False)
class Resize(Operation):
    """Output i along an axis lies at (i + 0.5) / factor - 0.5, i / factor, or evenly from corner to corner."""

    kind: Literal["nearest", "linear"]
    factors: tuple[float, float, float]
    """The size is floor(size * factor)."""
    coordinates: Literal["half_pixel", "asymmetric", "align_corners"] = "half_pixel"
    rounding: Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"] = "floor"

    def resized(self, axis: int, size: int) -> int:
        return math.floor(size * self.factors[axis] * (1 + SLACK))

    def positions(self, axis: int, outputs: np.ndarray) -> np.ndarray:
        """Where outputs lie in the input, unless the corners are aligned."""
        centre = 0.5 if self.coordinates == "half_pixel" else 0.0
        return (outputs + centre) / self.factors[axis] - centre

    def neighbours(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The taps at these positions of an endless input."""
        halves = np.rint(2 * positions) / 2
        positions = np.where(np.abs(positions - halves) < SLACK * (1 + np.abs(positions)), halves, positions)
        below, above = np.floor(positions), np.ceil(positions)
        part = positions - below
        if self.kind == "linear":
            return np.stack([below, above], 1).astype(int), np.stack([1 - part, part], 1)
        up = {"floor": False, "ceil": True, "round_prefer_floor": part > 0.5, "round_prefer_ceil": part >= 0.5}
        return np.where(up[self.rounding], above, below).astype(int)[:, None], np.ones((len(part), 1))

    def taps(self, axis: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For an input of this size, output i is the sum over k of weights[i, k] * input[indices[i, k]]."""
        count = self.resized(axis, size)
        aligned = self.coordinates == "align_corners"
        positions = np.linspace(0, size - 1, count) if aligned else self.positions(axis, np.arange(count))
        indices, weights = self.neighbours(positions)
        return indices.clip(0, size - 1), weights


@dataclass(frozen=True, eq=False)
class Pad(Operation):
    """Pads, or crops where an amount is negative."""

    amounts: Halo
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    """NumPy's. The constant is 0."""

    def taps(self, axis: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """As `Resize.taps`, with one tap. Its weight is 0 where the output is the constant."""
        before, after = self.amounts.before[axis], self.amounts.after[axis]
        numbers = np.pad(np.arange(1, size + 1), (max(before, 0), max(after, 0)), self.mode)
        numbers = numbers[max(-before, 0) : len(numbers) - max(-after, 0), None]
        return np.maximum(numbers - 1, 0), (numbers > 0).astype(float)


@dataclass(frozen=True, eq=False)
class Affine(Operation):
    """x * scale + shift, for each channel."""

    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True, eq=False)
class Normalize(Operation):
    """Instance or group norm: (x - mean) / sqrt(variance + epsilon) * scale + shift."""

    groups: int
    epsilon: float
    scale: np.ndarray
    """For each channel, as is the shift."""
    shift: np.ndarray


@dataclass(frozen=True, eq=False)
class Activate(Operation):
    function: Activation
    slopes: np.ndarray | None = None
    """PReLU: a `relu` has these for its alpha, one for each channel."""


@dataclass(frozen=True, eq=False)
class Combine(Operation):
    """Two maps, value by value. The second may have one channel, or one site, for all."""

    kind: Literal["add", "multiply", "max"]


@dataclass(frozen=True, eq=False)
class Concatenate(Operation):
    """Along the channels."""


@dataclass(frozen=True, eq=False)
class Softmax(Operation):
    """Over the channels, inside a graph."""


@dataclass(frozen=True, eq=False)
class Graph:
    channels: int
    operations: tuple[Operation, ...]
