"""A convolution or a transposed one in the one form that the kernels take. phases.cuh explains the phases."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuclassify.box import NO_HALO, Triple, triple
from gpuclassify.kernels.graph.launch import Shapes, Value
from gpuclassify.kernels.operands import ceil_div, natural_order, round_up, split, take_channels
from gpuclassify.model.lazy_weights import LazyWeights
from gpuclassify.model.operations import Conv, ConvTranspose


@dataclass(frozen=True, eq=False)
class Filters:
    weights: np.ndarray | LazyWeights
    """(filter, channel of its group, z, y, x)."""
    bias: np.ndarray
    source: int
    """The map of the graph that they read."""
    result: int
    """The map of the graph that they make."""
    multiplications: int
    """The model's own, for each site of the result or, if the convolution is transposed, of the source."""
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    before: Triple = (0, 0, 0)
    """Padding."""
    pads: bool = True
    """Whether there may be any padding, before or after."""
    groups: int = 1
    phases: Triple = (1, 1, 1)
    trim: Triple = (0, 0, 0)

    def values(self) -> np.ndarray:
        """The weights as an array."""
        return np.asarray(self.weights, np.float32)

    @property
    def size(self) -> Triple:
        return triple(self.weights.shape[2:])

    @property
    def is_transposed(self) -> bool:
        return self.phases != (1, 1, 1)

    @property
    def is_dense(self) -> bool:
        """Whether each site of the result is one matrix times that site of the source."""
        return self.size == self.stride == self.phases == (1, 1, 1) and self.groups == 1 and not self.pads

    @property
    def constants(self) -> dict[str, int]:
        return dict(zip(("UP_Z", "UP_Y", "UP_X"), self.phases, strict=True))

    @property
    def fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("size", "stride", "dilation", "before", "trim")}
        if self.groups > 1:
            fields |= {"group_filters": len(self.bias) // self.groups, "group_channels": self.weights.shape[1]}
        return fields

    def grid(self, shapes: Shapes) -> Triple:
        """The sites at which they are evaluated."""
        axes = zip(shapes[self.result], self.trim, self.phases, strict=True)
        return triple(ceil_div(side + trim, phases) for side, trim, phases in axes)

    def padded_grid(self, shapes: Shapes) -> Triple:
        """The grid, with rows and columns added that stand for the padding on both sides at once. The stride is 1."""
        sides = list(self.grid(shapes))
        for axis in (1, 2):
            source = shapes[self.source][axis]
            last_tap = sides[axis] - 1 + (self.size[axis] - 1) * self.dilation[axis] - self.before[axis]
            sides[axis] = max(sides[axis], last_tap + 1, source + max(self.before[axis], 0))
        return triple(sides)

    def flops(self, shapes: Shapes) -> int:
        """Their work for an item."""
        counted_map = self.source if self.is_transposed else self.result
        return 2 * self.multiplications * math.prod(shapes[counted_map])

    def first_chunks(self, width: int) -> np.ndarray:
        """The first chunk of the input that each `width` filters of a grouped convolution read."""
        first_groups = np.arange(0, len(self.bias), width) // (len(self.bias) // self.groups)
        return first_groups * self.weights.shape[1] // 8

    def band_chunks(self, width: int) -> int:
        """The most chunks of the input that `width` filters of a grouped convolution read."""
        count = len(self.bias)
        last_filters = np.minimum(np.arange(0, count, width) + width, count) - 1
        stop_channels = (last_filters // (count // self.groups) + 1) * self.weights.shape[1]
        return int(((stop_channels + 7) // 8 - self.first_chunks(width)).max())

    def padded_bias(self, width: int) -> np.ndarray:
        """The biases for a kernel that takes `width` filters at a time."""
        return take_channels(self.bias, natural_order(len(self.bias), width))

    def arranged(self, source: Value, width: int, depth: int) -> np.ndarray:
        """The weights for a kernel that takes `width` filters and `depth` chunks of the source at a time.

        A grouped convolution's weights are those of a band of channels, from `first_chunks` on.
        """
        order = natural_order(len(self.bias), width)
        if self.groups == 1:
            weights = take_channels(self.values(), source.order(8 * depth), 1)
        else:
            count, channels = self.weights.shape[:2]
            filters = np.arange(count)
            starts = filters // (count // self.groups) * channels - 8 * self.first_chunks(width)[filters // width]
            weights = np.zeros((count, 8 * round_up(self.band_chunks(width), depth), *self.size), np.float32)
            weights[filters[:, None], starts[:, None] + np.arange(channels)] = self.values()
        return take_channels(weights, order)

    def thrice(self) -> "Filters":
        """The same filters, for an input of high, low and high parts."""
        weights = self.values()
        high = split(weights)[0].astype(np.float32)
        return replace(self, weights=np.concatenate([high, high, weights - high], 1))


def filters_of(operation: Conv | ConvTranspose, result: int) -> Filters:
    bias = np.asarray(operation.bias, np.float32)
    filters = Filters(operation.weights, bias, operation.sources[0], result, operation.weights.size)
    if isinstance(operation, ConvTranspose):
        return _in_phases(filters, operation.stride, operation.trim.before)
    return replace(
        filters,
        stride=operation.stride,
        dilation=operation.dilation,
        before=operation.padding.before,
        pads=operation.padding != NO_HALO,
        groups=operation.groups,
    )


def _in_phases(filters: Filters, phases: Triple, trim: Triple) -> Filters:
    """A transposed convolution's filters as ordinary ones."""
    # Zeros go before the taps in place of a negative trim, and after them up to a whole number for each phase.
    zeros_before = np.maximum(np.negative(trim), 0)
    taps = triple(map(ceil_div, zeros_before + filters.size, phases))
    zeros_after = np.multiply(taps, phases) - zeros_before - filters.size
    order = natural_order(len(filters.bias), 8)
    weights = take_channels(filters.values(), order)
    weights = np.pad(weights, [(0, 0), (0, 0), *zip(zeros_before, zeros_after, strict=True)])

    # (chunk, filter, channel, tap z, phase z, tap y, phase y, tap x, phase x), with the taps reversed
    # -> (phase z, phase y, chunk, phase x, filter, channel, tap z, tap y, tap x)
    weights = weights.reshape(-1, 8, weights.shape[1], *np.ravel([taps, phases], "F"))
    weights = np.flip(weights, (3, 5, 7)).transpose(4, 6, 0, 8, 1, 2, 3, 5, 7)
    bias = np.broadcast_to(take_channels(filters.bias, order).reshape(-1, 1, 8), weights.shape[:5]).ravel()

    # Whole sites of the grid that are trimmed away need not be computed.
    skipped, rest = np.divmod(zeros_before + trim, phases)
    before = triple(np.subtract(taps, 1) - skipped)
    weights = weights.reshape(len(bias), -1, *taps)
    return replace(filters, weights=weights, bias=bias, before=before, phases=phases, trim=triple(rest))
