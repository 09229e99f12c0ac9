"""The layers in NumPy, as generators that take a map row by row and give one row by row."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from gpuclassify.engines.cpu.activations import activate
from gpuclassify.engines.cpu.conv import POINTS, Convolution, WinogradConvolution
from gpuclassify.engines.cpu.rows import Rows, Sliding, Step, fold
from gpuclassify.model.layers import Activation, Conv, Layer, Maxout, Pair, Pool, Shape

WINOGRAD_CHANNELS = 16
"""With fewer inputs or outputs, the transforms cost more than they save."""


def stage(layers: Sequence[tuple[Layer, Pair | None]], sources: Sequence[Shape], winograd: bool = True) -> list[Step]:
    """Prepare layers, each with its dilation if windows share it, and each with its input's shape."""
    steps: list[Step] = []
    for index, ((layer, dilation), source) in enumerate(zip(layers, sources, strict=False)):
        if isinstance(layer, Conv):
            following = layers[index + 1][0]
            settings = layer, following.pieces if isinstance(following, Maxout) else 1, dilation
            count = _rows_at_once(layer, source, dilation) if winograd else 1
            steps.append(WinogradConvolution(*settings, count) if count > 1 else Convolution(*settings))
        elif isinstance(layer, Pool):
            steps.append(_Pooling(layer, source, dilation))
        elif isinstance(layer, Activation):
            steps.append(partial(map, partial(activate, layer)))
        elif not isinstance(layer, Maxout):
            steps.append(partial(map, _softmax))
        elif index == 0 or not isinstance(layers[index - 1][0], Conv):
            steps.append(partial(map, partial(_maxout, layer.pieces)))
    return steps


def run_steps(steps: Iterable[Step], rows: Rows) -> Iterator[np.ndarray]:
    for step in steps:
        rows = step(rows)
    return iter(rows)


def _rows_at_once(layer: Conv, source: Shape, dilation: Pair | None) -> int:
    """How many rows of results Winograd's method should make together: 1 where it does not pay."""
    most = min(len(POINTS) + 2 - layer.size[0], 4)
    if most < 2 or layer.size[0] < 3 or min(layer.weights.shape[:2]) < WINOGRAD_CHANNELS:
        return 1
    if dilation:
        return most
    rows = layer.output(source).rows
    return math.ceil(rows / math.ceil(rows / most)) if layer.stride[0] == 1 else 1


class _Pooling(Sliding):
    """A pool, taken down the box first and then across it."""

    def __init__(self, layer: Pool, source: Shape, dilation: Pair | None) -> None:
        self.mean = layer.kind == "mean"
        super().__init__(layer, dilation, 0 if self.mean else -np.inf)
        self.counts = _real_cells(layer, source) if any(layer.padding) and not layer.count_padding else None

    def __call__(self, rows: Rows) -> Rows:
        combine = np.add if self.mean else np.maximum
        for y, group in enumerate(self.groups(self.padded(rows))):
            result = fold(combine, self.taps(fold(combine, group)))
            if self.mean:
                result /= self.size[0] * self.size[1] if self.counts is None else self.counts[y, :, None]
            yield result


def _real_cells(layer: Pool, source: Shape) -> np.ndarray:
    """(y, x): how many cells of each box are not padding."""
    counts = []
    for axis, places in enumerate(layer.output(source)[1:]):
        starts = np.arange(places) * layer.stride[axis] - layer.padding[2 * axis]
        counts.append(np.minimum(starts + layer.size[axis], source[1 + axis]) - np.maximum(starts, 0))
    return np.outer(*counts).astype(np.float32)


def _maxout(pieces: int, row: np.ndarray) -> np.ndarray:
    return fold(np.maximum, [row[piece::pieces] for piece in range(pieces)])


def _softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(0))
    return powers / powers.sum(0)
