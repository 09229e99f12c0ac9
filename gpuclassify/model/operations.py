"""The vocabulary of our kernels: a small graph of operations on maps of (channel, z, y, x).

Map 0 is the input, and operation i makes map i + 1 from the maps that its `sources` number. The last map holds the
scores. No operation knows the size of its input, so one graph serves every tile.

An operation states its own shape, reach and float64 reference. A class that leaves one out cannot be instantiated.
Attention, and the rearranging of tokens, are in `token_operations.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, Self

import numpy as np

from gpuclassify.box import NO_HALO, Halo, Triple, triple
from gpuclassify.model.layers import Activation
from gpuclassify.model.lazy_weights import LazyWeights

FACTOR_TOLERANCE = 1e-7
"""The relative error of a factor that a file has rounded to float32."""
MIN_EPSILON = 1e-30
"""Stands for the epsilon of a norm across channels that has none, so that zeros stay zeros."""

MapShape = tuple[int, Triple]
"""A map's channels, and its sites along z, y and x."""
Span = tuple[np.ndarray, np.ndarray]
"""The first and the last site along one axis, for each of some results."""


@dataclass(frozen=True, eq=False)
class Operation(ABC):
    sources: tuple[int, ...]

    def renumbered(self, numbers: Mapping[int, int]) -> Self:
        """The same operation, in a graph whose maps have these new numbers."""
        return replace(self, sources=tuple(numbers[source] for source in self.sources))

    @abstractmethod
    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        """The shape of its result, from those of its sources."""

    @abstractmethod
    def coarsening(self, axis: int) -> Fraction:
        """The sites of its source from one site of its result to the next."""

    @abstractmethod
    def reach(self, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
        """The sites of its sources that must be there for these sites of its result to be there, and right."""

    @property
    @abstractmethod
    def pads(self) -> bool:
        """Whether sites at the edge of its result differ from those of a larger map."""

    @abstractmethod
    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        """Its result in plain float64, from the maps of its sources. `bench` and the tests hold kernels to it."""


@dataclass(frozen=True, eq=False)
class SiteBySite(Operation):
    """An operation that reads no neighbours, and whose result is as large as its largest source."""

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        channels, sizes = zip(source, *others, strict=True)
        return max(channels), max(sizes, key=math.prod)

    def coarsening(self, axis: int) -> Fraction:
        return Fraction(1)

    def reach(self, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
        return first, last

    @property
    def pads(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class AcrossChannels(SiteBySite):
    """An operation that mixes the channels of each site.

    Its kernel is the function in `kernels/graph/sites.cu` that has its class's name, in lower case. The class's own
    fields must be numbers, and are passed to that function.
    """


@dataclass(frozen=True, eq=False)
class Conv(Operation):
    """Correlation and bias. A dense layer is one that covers its input."""

    weights: np.ndarray | LazyWeights
    """Float32 (outputs, inputs of a group, z, y, x)."""
    bias: np.ndarray
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    padding: Halo = NO_HALO
    """Zeros."""
    groups: int = 1

    @property
    def span(self) -> Triple:
        """The sites from the first tap to the last, inclusive."""
        return triple(np.subtract(self.weights.shape[2:], 1) * self.dilation + 1)

    @property
    def is_pointwise(self) -> bool:
        """Whether it multiplies the channels of each site by one dense matrix."""
        return self.weights.shape[2:] == self.stride == (1, 1, 1) and self.padding == NO_HALO and self.groups == 1

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        return len(self.weights), _slide_counts(source[1], self.span, self.stride, self.padding)

    def coarsening(self, axis: int) -> Fraction:
        return Fraction(self.stride[axis])

    def reach(self, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
        start = -self.padding.before[axis]
        return first * self.stride[axis] + start, last * self.stride[axis] + start + self.span[axis] - 1

    @property
    def pads(self) -> bool:
        return self.padding != NO_HALO

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        size = triple(self.weights.shape[2:])
        weights = np.asarray(self.weights)
        channels = weights.shape[1]
        result = _per_channel(self.bias)
        for tap, part in _under_taps(_padded(x, self.padding, 0), size, self.stride, self.dilation):
            matrices = weights[:, :, *tap].astype(float).reshape(self.groups, -1, channels)
            products = matrices @ part.reshape(self.groups, channels, -1)
            result = result + products.reshape(-1, *part.shape[1:])
        return result


@dataclass(frozen=True, eq=False)
class ConvTranspose(Operation):
    """A transposed convolution: tap t of input i adds to output i * stride + t - trim.before."""

    weights: np.ndarray | LazyWeights
    """Float32 (outputs, inputs, z, y, x), with groups and dilation spelled out."""
    bias: np.ndarray
    stride: Triple
    trim: Halo = NO_HALO
    """What is cut from the full result. A negative amount adds outputs that hold the bias alone."""

    def _full_size(self, size: tuple[int, ...]) -> np.ndarray:
        return np.subtract(size, 1) * self.stride + self.weights.shape[2:]

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        return len(self.weights), triple(self._full_size(source[1]) - np.sum(self.trim, 0))

    def coarsening(self, axis: int) -> Fraction:
        return Fraction(1, self.stride[axis])

    def reach(self, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
        step = self.stride[axis]
        span = self.weights.shape[2 + axis] - 1
        before = self.trim.before[axis]
        after = self.trim.after[axis]
        lowest = np.minimum(-((span - first - before) // step), first // step)
        highest = np.maximum((last + before) // step, -((span - last - before - after) // step))
        return lowest, highest

    @property
    def pads(self) -> bool:
        return bool((np.subtract(self.weights.shape[2:], self.stride) > np.array(self.trim)).any())

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        weights = np.asarray(self.weights)
        full = np.zeros((len(weights), *self._full_size(x.shape[1:])))
        for tap, part in _under_taps(full, triple(self.weights.shape[2:]), self.stride, (1, 1, 1)):
            part += np.tensordot(weights[:, :, *tap].astype(float), x, 1)
        crop = Pad((), Halo(*map(triple, np.negative(self.trim))))
        return crop.reference(full) + _per_channel(self.bias)


@dataclass(frozen=True, eq=False)
class Pool(Operation):
    """The maximum or mean over a box."""

    kind: Literal["max", "mean", "rms"]
    """The root mean square is taken of whole maps alone."""
    size: Triple | None
    """None for the whole map, which makes a network global."""
    stride: Triple = (1, 1, 1)
    padding: Halo = NO_HALO
    """Cells that hold no value. A pool that rounds its size up has more of them after."""
    count_padding: bool = False

    def taps(self, axis: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Indices and weights as from `Resize.taps`. A tap in the padding has no weight, and the nearest index."""
        side = self.size[axis] if self.size else size
        last_start = size + self.padding.after[axis] - side
        starts = np.arange(-self.padding.before[axis], last_start + 1, self.stride[axis])
        indices = starts[:, None] + np.arange(side)
        real = (indices >= 0) & (indices < size)
        return indices.clip(0, size - 1), real / (side if self.count_padding else real.sum(1, keepdims=True))

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        channels, size = source
        return channels, _slide_counts(size, self.size or size, self.stride, self.padding)

    def coarsening(self, axis: int) -> Fraction:
        return Fraction(self.stride[axis])

    def reach(self, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
        start = -self.padding.before[axis]
        side = self.size[axis] if self.size else 1
        return first * self.stride[axis] + start, last * self.stride[axis] + start + side - 1

    @property
    def pads(self) -> bool:
        return self.padding != NO_HALO

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        box = self.size
        if box is None and self.kind == "rms":
            return np.sqrt(np.mean(x * x, (1, 2, 3), keepdims=True))
        if box is None:
            reduce = np.max if self.kind == "max" else np.mean
            return reduce(x, (1, 2, 3), keepdims=True)

        def cells(values: np.ndarray, fill: float) -> list[np.ndarray]:
            padded = _padded(values, self.padding, fill)
            return [part for _, part in _under_taps(padded, box, self.stride, (1, 1, 1))]

        if self.kind == "max":
            return np.max(cells(x, -np.inf), 0)
        counts = np.sum(cells(np.ones_like(x[:1]), self.count_padding), 0)
        return np.sum(cells(x, 0), 0) / counts


@dataclass(frozen=True, eq=False)
class Unfold(Operation):
    """The sites of a sliding box as channels, as (channel, z, y, x). Our kernels do this to the image alone."""

    size: Triple
    stride: Triple
    padding: Halo = NO_HALO
    """Zeros."""

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        channels, size = source
        return channels * math.prod(self.size), _slide_counts(size, self.size, self.stride, self.padding)

    def coarsening(self, axis: int) -> Fraction:
        return Fraction(self.stride[axis])

    def reach(self, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
        start = -self.padding.before[axis]
        return first * self.stride[axis] + start, last * self.stride[axis] + start + self.size[axis] - 1

    @property
    def pads(self) -> bool:
        return self.padding != NO_HALO

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        parts = [part for _, part in _under_taps(_padded(x, self.padding, 0), self.size, self.stride, (1, 1, 1))]
        return np.stack(parts, 1).reshape(-1, *parts[0].shape[1:])


@dataclass(frozen=True, eq=False)
class Resize(Operation):
    """Output i along an axis lies at (i + 0.5) / factor - 0.5, i / factor, or evenly from corner to corner."""

    kind: Literal["nearest", "linear"]
    factors: tuple[float, float, float]
    """The size is floor(size * factor)."""
    coordinates: Literal["half_pixel", "asymmetric", "align_corners"] = "half_pixel"
    rounding: Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"] = "floor"

    @property
    def repeats(self) -> bool:
        """Whether it only repeats each site a whole number of times."""
        is_whole = all(float(factor).is_integer() for factor in self.factors)
        return is_whole and not self.pads and self.coordinates != "align_corners"

    def resized(self, axis: int, size: int) -> int:
        return math.floor(size * self.factors[axis] * (1 + FACTOR_TOLERANCE))

    def positions(self, axis: int, outputs: np.ndarray) -> np.ndarray:
        """Where outputs lie in the input, unless the corners are aligned."""
        centre = 0.5 if self.coordinates == "half_pixel" else 0.0
        return (outputs + centre) / self.factors[axis] - centre

    def neighbours(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices and weights of the taps at these positions of an endless input."""
        halves = np.rint(2 * positions) / 2  # A rounded factor must not tip a tie.
        is_half = np.abs(positions - halves) < FACTOR_TOLERANCE * (1 + np.abs(positions))
        positions = np.where(is_half, halves, positions)

        below = np.floor(positions)
        above = np.ceil(positions)
        fraction = positions - below
        if self.kind == "linear":
            return np.stack([below, above], 1).astype(int), np.stack([1 - fraction, fraction], 1)

        rounds_up = {
            "floor": False,
            "ceil": True,
            "round_prefer_floor": fraction > 0.5,
            "round_prefer_ceil": fraction >= 0.5,
        }
        nearest = np.where(rounds_up[self.rounding], above, below).astype(int)
        return nearest[:, None], np.ones((len(nearest), 1))

    def taps(self, axis: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For an input of this size, output i is the sum over k of weights[i, k] * input[indices[i, k]]."""
        count = self.resized(axis, size)
        aligned = self.coordinates == "align_corners"
        positions = np.linspace(0, size - 1, count) if aligned else self.positions(axis, np.arange(count))
        indices, weights = self.neighbours(positions)
        return indices.clip(0, size - 1), weights

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        return source[0], triple(map(self.resized, range(3), source[1]))

    def coarsening(self, axis: int) -> Fraction:
        return Fraction(1 / self.factors[axis]).limit_denominator(2**16)

    def reach(self, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
        lowest_tap = self.neighbours(self.positions(axis, first))[0][:, 0]
        highest_tap = self.neighbours(self.positions(axis, last))[0][:, -1]
        ratio = self.coarsening(axis)
        start = first * ratio.numerator // ratio.denominator
        stop = -(-(last + 1) * ratio.numerator // ratio.denominator)
        return np.minimum(lowest_tap, start), np.maximum(highest_tap, stop - 1)

    @property
    def pads(self) -> bool:
        if self.kind != "nearest" or self.rounding == "ceil":
            return True
        return (self.coordinates == "asymmetric") != (self.rounding == "floor")

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return _through_taps(self, x)


@dataclass(frozen=True, eq=False)
class Pad(Operation):
    """Pads, or crops where an amount is negative."""

    amounts: Halo
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    """NumPy's. The constant is 0."""

    def taps(self, axis: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Indices and weights as from `Resize.taps`, with one tap. Its weight is 0 where the output is the constant."""
        before = self.amounts.before[axis]
        after = self.amounts.after[axis]
        numbers = np.pad(np.arange(1, size + 1), (max(before, 0), max(after, 0)), self.mode)
        numbers = numbers[max(-before, 0) : len(numbers) - max(-after, 0), None]
        return np.maximum(numbers - 1, 0), (numbers > 0).astype(float)

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        return source[0], triple(np.sum(self.amounts, 0) + source[1])

    def coarsening(self, axis: int) -> Fraction:
        return Fraction(1)

    def reach(self, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
        before = self.amounts.before[axis]
        after = self.amounts.after[axis]
        first = first - max(before, 0)
        last = last - before + max(-after, 0)
        if self.mode == "constant":
            return first, last
        copies = 1 if self.mode == "edge" else 2  # How many times its width the padding reads inwards.
        return np.minimum(first, last - copies * max(after, 0)), np.maximum(last, first + copies * max(before, 0))

    @property
    def pads(self) -> bool:
        return bool(np.max(self.amounts) > 0)

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return _through_taps(self, x)


@dataclass(frozen=True, eq=False)
class Affine(SiteBySite):
    """x * scale + shift, for each channel."""

    scale: np.ndarray
    shift: np.ndarray

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return x * _per_channel(self.scale) + _per_channel(self.shift)


@dataclass(frozen=True, eq=False)
class Normalize(SiteBySite):
    """Instance or group norm: (x - mean) / sqrt(variance + epsilon) * scale + shift.

    Its statistics are those of the whole map, so a network that has one is global, and has no reach.
    """

    groups: int
    epsilon: float
    scale: np.ndarray
    shift: np.ndarray
    """The scale and the shift have one value for each channel."""

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        rows = x.reshape(self.groups, -1)
        rows = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + self.epsilon)
        return rows.reshape(x.shape) * _per_channel(self.scale) + _per_channel(self.shift)


@dataclass(frozen=True, eq=False)
class Activate(SiteBySite):
    function: Activation
    slopes: np.ndarray | None = None
    """PReLU: a `relu` has these for its alpha, one for each channel."""

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        if self.slopes is None:
            return self.function.reference(x)
        return np.where(x > 0, x, x * _per_channel(self.slopes))


@dataclass(frozen=True, eq=False)
class Combine(SiteBySite):
    """Two maps, value by value. The second may have one channel, or one site, for all."""

    kind: Literal["add", "multiply", "max"]

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        (other,) = others
        return {"add": np.add, "multiply": np.multiply, "max": np.maximum}[self.kind](x, other)


@dataclass(frozen=True, eq=False)
class Concat(SiteBySite):
    """Joins maps along their channels."""

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        return sum(channels for channels, _ in (source, *others)), source[1]

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return np.concatenate([x, *others])


@dataclass(frozen=True, eq=False)
class Softmax(AcrossChannels):
    """A softmax inside a graph. One at its end is the model's activation."""

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return np.exp(x - np.logaddexp.reduce(x, 0))


@dataclass(frozen=True, eq=False)
class LayerNorm(AcrossChannels):
    """(x - mean) / sqrt(variance + epsilon), over the channels of each site."""

    centred: bool
    """Otherwise the mean is taken to be 0, as in an RMS norm, or for a vector of unit length."""
    epsilon: float

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        if self.centred:
            x = x - x.mean(0)
        return x / np.sqrt(np.mean(x * x, 0) + self.epsilon)


@dataclass(frozen=True, eq=False)
class HeadNorm(AcrossChannels):
    """A `LayerNorm` of each head's queries or keys. A head has a multiple of 8 consecutive channels."""

    heads: int
    centred: bool
    epsilon: float

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        norm = LayerNorm(self.sources, self.centred, self.epsilon)
        return np.concatenate([norm.reference(head) for head in np.split(x, self.heads)])


def norm_of_channels(
    source: int, channels: int, width: int, centred: bool, epsilon: float
) -> LayerNorm | HeadNorm | None:
    """The norm over each run of `width` of a map's channels, if the kernels have one."""
    if width == channels:
        return LayerNorm((source,), centred, epsilon)
    return None if width % 8 else HeadNorm((source,), channels // width, centred, epsilon)


@dataclass(frozen=True, eq=False)
class DivideByMean(AcrossChannels):
    """x / (mean + epsilon), over the channels of each site, as in a global response norm."""

    epsilon: float

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return x / (x.mean(0) + self.epsilon)


@dataclass(frozen=True, eq=False)
class Graph:
    channels: int
    operations: tuple[Operation, ...]

    def shapes(self, size: Triple) -> list[MapShape]:
        """The shape of each map, the input first, for an input of this size."""
        shapes = [(self.channels, size)]
        for operation in self.operations:
            shapes.append(operation.result_shape(*(shapes[source] for source in operation.sources)))
        return shapes

    def reference(self, image: np.ndarray) -> np.ndarray:
        """The last map in float64, for an input of (channel, z, y, x)."""
        numbered = list(enumerate(self.operations, 1))
        last_reader = {source: number for number, operation in numbered for source in operation.sources}
        maps = {0: np.asarray(image, np.float64)}
        for number, operation in numbered:
            maps[number] = operation.reference(*(maps[source] for source in operation.sources))
            maps = {kept: values for kept, values in maps.items() if last_reader.get(kept, math.inf) > number}
        return maps[len(self.operations)]


def _slide_counts(size: Triple, span: Triple, stride: Triple, padding: Halo) -> Triple:
    """How many places a box takes as it slides over a padded map."""
    return triple((np.sum(padding, 0) + size - span) // stride + 1)


def _per_channel(values: np.ndarray) -> np.ndarray:
    return values.astype(float)[:, None, None, None]


def _padded(x: np.ndarray, padding: Halo, fill: float) -> np.ndarray:
    return np.pad(x, [(0, 0), *zip(*padding, strict=True)], constant_values=fill)


def _under_taps(x: np.ndarray, box: Triple, stride: Triple, dilation: Triple) -> Iterator[tuple[Triple, np.ndarray]]:
    """For each tap of a box, the sites that it meets as the box slides."""
    for tap in np.ndindex(box):
        starts = np.multiply(tap, dilation)
        stops = x.shape[1:] - (np.subtract(box, 1) - tap) * dilation
        yield triple(tap), x[:, *map(slice, starts, stops, stride)]


def _through_taps(operation: Resize | Pad, x: np.ndarray) -> np.ndarray:
    for axis in range(3):
        indices, weights = operation.taps(axis, x.shape[1 + axis])
        tapped = np.moveaxis(x, 1 + axis, -1)[..., indices]
        x = np.moveaxis((tapped * weights).sum(-1), -1, 1 + axis)
    return x
