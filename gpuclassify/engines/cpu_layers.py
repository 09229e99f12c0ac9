"""The layers in NumPy, as generators that take a map row by row and give one row by row.

A row is float32 (channel, x, window). Only the rows under a kernel are alive at once, so the work stays in the cache
and memory does not grow with a map's height. With windows innermost, every copy and maximum runs over long stretches
of memory. A map that all windows share is a batch of one window, as large as the image.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuclassify.engines.cpu_activations import activate
from gpuclassify.model.layers import Activation, Conv, Layer, Maxout, Pair, Pool, Shape

Rows = Iterable[np.ndarray]
Step = Callable[[Rows], Rows]
"""A staged layer. It keeps no state between calls and leaves its input alone, so threads can share it."""


def stage(layer: Layer, source: Shape, spacing: Pair | None = None) -> Step:
    """Prepare a layer to run at its own stride or, given a `spacing`, at stride 1 with its taps that far apart."""
    if isinstance(layer, Conv):
        return _Convolution(layer, spacing)
    if isinstance(layer, Pool):
        return _Pooling(layer, source, spacing)
    if isinstance(layer, Activation):
        return partial(map, partial(activate, layer))
    if isinstance(layer, Maxout):
        return partial(map, partial(_maxout, layer.pieces))
    return partial(map, _softmax)


def run_steps(steps: Iterable[Step], rows: Rows) -> Iterator[np.ndarray]:
    for step in steps:
        rows = step(rows)
    return iter(rows)


class _Sliding:
    """The geometry that convolutions and pools have in common."""

    def __init__(self, layer: Conv | Pool, spacing: Pair | None, fill: float) -> None:
        self.size, self.padding, self.fill = layer.size, layer.padding, fill
        self.spacing, self.stride = (spacing, (1, 1)) if spacing else ((1, 1), layer.stride)
        self.span = tuple((size - 1) * gap + 1 for size, gap in zip(self.size, self.spacing, strict=True))

    def padded(self, rows: Rows) -> Rows:
        if not any(self.padding):
            yield from rows
            return
        top, bottom, left, right = self.padding
        for index, row in enumerate(rows):
            wide = np.empty((len(row), left + row.shape[1] + right, row.shape[2]), np.float32)
            wide[:, :left] = wide[:, left + row.shape[1] :] = self.fill
            wide[:, left : left + row.shape[1]] = row
            if index == 0:
                blank = np.broadcast_to(np.float32(self.fill), wide.shape)
                yield from repeat(blank, top)
            yield wide
        yield from repeat(blank, bottom)

    def groups(self, rows: Rows) -> Iterator[list[np.ndarray]]:
        """For each row of results, the rows under the kernel."""
        recent: deque[np.ndarray] = deque(maxlen=self.span[0])
        for top, row in enumerate(rows, 1 - self.span[0]):
            recent.append(row)
            if top >= 0 and top % self.stride[0] == 0:
                yield list(recent)[:: self.spacing[0]]

    def taps(self, row: np.ndarray) -> np.ndarray:
        """A view of (kernel column, channel, result x, window)."""
        channels, width, windows = row.shape
        channel, x, window = row.strides
        shape = self.size[1], channels, (width - self.span[1]) // self.stride[1] + 1, windows
        return as_strided(row, shape, (x * self.spacing[1], channel, x * self.stride[1], window), writeable=False)


class _Convolution(_Sliding):
    """im2col and one matrix product for each row of results."""

    def __init__(self, layer: Conv, spacing: Pair | None) -> None:
        super().__init__(layer, spacing, 0)
        self.matrix = layer.weights.transpose(0, 2, 3, 1).reshape(len(layer.weights), -1)
        self.bias = layer.bias

    def __call__(self, rows: Rows) -> Rows:
        panel = None
        for y, group in enumerate(self.groups(map(self.taps, self.padded(rows)))):
            if panel is None:
                panel = np.empty((len(group), *group[0].shape), np.float32)
            for target, taps in zip(panel, group, strict=True):
                target[...] = taps
            result = (self.matrix @ panel.reshape(self.matrix.shape[1], -1)).reshape(-1, *panel.shape[-2:])
            result += self.bias[:, y, :, None] if self.bias.ndim == 3 else self.bias[:, None, None]
            yield result


class _Pooling(_Sliding):
    """Down the box first, then across it."""

    def __init__(self, layer: Pool, source: Shape, spacing: Pair | None) -> None:
        self.mean = layer.kind == "mean"
        super().__init__(layer, spacing, 0 if self.mean else -np.inf)
        self.counts = _real_cells(layer, source) if any(layer.padding) and not layer.count_padding else None

    def __call__(self, rows: Rows) -> Rows:
        combine = np.add if self.mean else np.maximum
        for y, group in enumerate(self.groups(self.padded(rows))):
            result = _fold(combine, list(self.taps(_fold(combine, group))))
            if self.mean:
                result = result / (self.size[0] * self.size[1] if self.counts is None else self.counts[y, :, None])
            yield result


def _real_cells(layer: Pool, source: Shape) -> np.ndarray:
    """(y, x): how many cells of each box are not padding."""
    counts = []
    for axis, places in enumerate(layer.output(source)[1:]):
        starts = np.arange(places) * layer.stride[axis] - layer.padding[2 * axis]
        counts.append(np.minimum(starts + layer.size[axis], source[1 + axis]) - np.maximum(starts, 0))
    return np.outer(*counts).astype(np.float32)


def _fold(combine: np.ufunc, parts: Sequence[np.ndarray]) -> np.ndarray:
    """As `combine.reduce`, without the copy that it starts with."""
    if len(parts) == 1:
        return parts[0]
    result = combine(parts[0], parts[1], order="C")
    for part in parts[2:]:
        combine(result, part, out=result)
    return result


def _maxout(pieces: int, row: np.ndarray) -> np.ndarray:
    return _fold(np.maximum, [row[piece::pieces] for piece in range(pieces)])


def _softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(0))
    return powers / powers.sum(0)
