"""The GPU's vocabulary: a small graph of operations on maps of (channel, z, y, x).

Map 0 is the input, and operation i makes map i + 1 from the maps that its `sources` number. The last map holds the
scores. No operation knows the size of its input, so one graph serves every tile.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuclassify.box import NO_HALO, Halo, Triple
from gpuclassify.model.layers import Activation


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


@dataclass(frozen=True, eq=False)
class Pad(Operation):
    """Pads, or crops where an amount is negative."""

    amounts: Halo
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    """NumPy's. The constant is 0."""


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
