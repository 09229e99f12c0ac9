"""The size of every map in a graph."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from gpuclassify.box import Halo, Triple, triple
from gpuclassify.model.graph import operations as ops

MapShape = tuple[int, Triple]
"""Channels, and sites along z, y and x."""


def in_depth(values: Iterable[int], fill: int) -> Triple:
    """Values along [z,] y and x, as three."""
    given = list(values)
    return triple([fill] * (3 - len(given)) + given)


def halo_of(before: Iterable[int], after: Iterable[int]) -> Halo:
    return Halo(in_depth(before, 0), in_depth(after, 0))


def shapes(graph: ops.Graph, shape: Triple) -> list[MapShape]:
    """The shape of each map, the input first, for an input of this size."""
    found = [(graph.channels, shape)]
    for operation in graph.operations:
        found.append(result_shape(operation, [found[source] for source in operation.sources]))
    return found


def result_shape(operation: ops.Operation, sources: Sequence[MapShape]) -> MapShape:
    channels, size = sources[0]
    match operation:
        case ops.Convolve(weights=weights, stride=stride, dilation=dilation, padding=padding):
            span = np.subtract(weights.shape[2:], 1) * dilation + 1
            return len(weights), triple((np.sum(padding, 0) + size - span) // stride + 1)
        case ops.Spread(weights=weights, stride=stride, trim=trim):
            return len(weights), triple(np.subtract(size, 1) * stride + weights.shape[2:] - np.sum(trim, 0))
        case ops.Reduce(size=None):
            return channels, (1, 1, 1)
        case ops.Reduce(size=box, stride=stride, padding=padding):
            return channels, triple((np.sum(padding, 0) + size - box) // stride + 1)
        case ops.Resize():
            return channels, triple(map(operation.resized, range(3), size))
        case ops.Pad(amounts=amounts):
            return channels, triple(np.sum(amounts, 0) + size)
        case ops.Concatenate():
            return sum(count for count, _ in sources), size
    return max(count for count, _ in sources), max((sites for _, sites in sources), key=math.prod)
