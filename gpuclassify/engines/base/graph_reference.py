"""A `Graph` in plain float64, for `bench` and the tests to check against."""

import math
from collections.abc import Iterator

import numpy as np

from gpuclassify.box import Halo, Triple, triple
from gpuclassify.engines.base.reference import FUNCTIONS
from gpuclassify.model.graph import operations as ops

COMBINATIONS = {"add": np.add, "multiply": np.multiply, "max": np.maximum}


def evaluate(graph: ops.Graph, image: np.ndarray) -> np.ndarray:
    """The last map, for an input of (channel, z, y, x)."""
    last_reader = {source: index for index, step in enumerate(graph.operations, 1) for source in step.sources}
    maps = {0: np.asarray(image, np.float64)}
    for index, operation in enumerate(graph.operations, 1):
        maps[index] = apply(operation, *(maps[source] for source in operation.sources))
        maps = {number: values for number, values in maps.items() if last_reader.get(number, math.inf) > index}
    return maps[len(graph.operations)]


def apply(operation: ops.Operation, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """One operation's result, from the maps of its sources."""
    match operation:
        case ops.Convolve(weights=weights, bias=bias, stride=stride, dilation=dilation, padding=padding):
            taps = _under(_padded(x, padding, 0), triple(weights.shape[2:]), stride, dilation)
            return sum((np.tensordot(weights[:, :, *tap].astype(float), part, 1) for tap, part in taps), _each(bias))
        case ops.Spread():
            return _spread(operation, x)
        case ops.Reduce():
            return _reduce(operation, x)
        case ops.Resize() | ops.Pad():
            for axis in range(3):
                indices, weights = operation.taps(axis, x.shape[1 + axis])
                x = np.moveaxis((np.moveaxis(x, 1 + axis, -1)[..., indices] * weights).sum(-1), -1, 1 + axis)
            return x
        case ops.Affine(scale=scale, shift=shift):
            return x * _each(scale) + _each(shift)
        case ops.Normalize(groups=groups, epsilon=epsilon, scale=scale, shift=shift):
            rows = x.reshape(groups, -1)
            rows = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + epsilon)
            return rows.reshape(x.shape) * _each(scale) + _each(shift)
        case ops.Activate(function=function, slopes=None):
            return FUNCTIONS[function.kind](x, function.alpha, function.beta)
        case ops.Activate(slopes=np.ndarray() as slopes):
            return np.where(x > 0, x, x * _each(slopes))
        case ops.Combine(kind=kind):
            return COMBINATIONS[kind](x, *others)
        case ops.Concatenate():
            return np.concatenate([x, *others])
        case ops.Softmax():
            return np.exp(x - np.logaddexp.reduce(x, 0))
    raise TypeError(operation)


def _each(values: np.ndarray) -> np.ndarray:
    """One value for each channel."""
    return values.astype(float)[:, None, None, None]


def _padded(x: np.ndarray, padding: Halo, fill: float) -> np.ndarray:
    return np.pad(x, [(0, 0), *zip(*padding, strict=True)], constant_values=fill)


def _under(x: np.ndarray, box: Triple, stride: Triple, dilation: Triple) -> Iterator[tuple[Triple, np.ndarray]]:
    """For each tap of a box, the sites that it meets as the box slides."""
    for tap in np.ndindex(box):
        starts, stops = np.multiply(tap, dilation), x.shape[1:] - (np.subtract(box, 1) - tap) * dilation
        yield triple(tap), x[:, *map(slice, starts, stops, stride)]


def _spread(operation: ops.Spread, x: np.ndarray) -> np.ndarray:
    weights, box = operation.weights, triple(operation.weights.shape[2:])
    full = np.zeros((len(weights), *(np.subtract(x.shape[1:], 1) * operation.stride + box)))
    for tap, part in _under(full, box, operation.stride, (1, 1, 1)):
        part += np.tensordot(weights[:, :, *tap].astype(float), x, 1)
    before, after = (triple(np.negative(amounts)) for amounts in operation.trim)
    return apply(ops.Pad((), Halo(before, after)), full) + _each(operation.bias)


def _reduce(operation: ops.Reduce, x: np.ndarray) -> np.ndarray:
    if (box := operation.size) is None:
        return x.max((1, 2, 3), keepdims=True) if operation.kind == "max" else x.mean((1, 2, 3), keepdims=True)

    def cells(values: np.ndarray, fill: float) -> list[np.ndarray]:
        return [part for _, part in _under(_padded(values, operation.padding, fill), box, operation.stride, (1, 1, 1))]

    if operation.kind == "max":
        return np.max(cells(x, -np.inf), 0)
    return np.sum(cells(x, 0), 0) / np.sum(cells(np.ones_like(x[:1]), operation.count_padding), 0)
