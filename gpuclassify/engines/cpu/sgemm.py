"""Every window by itself, on the CPU: batched im2col and matrix products, with the first convolution shared."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.engines.cpu.blocks import BlockEngine
from gpuclassify.engines.cpu.conv import Convolution
from gpuclassify.engines.cpu.layers import run_steps, stage
from gpuclassify.engines.cpu.rows import Rows, Step
from gpuclassify.model.layers import Conv, Pair, Pool
from gpuclassify.model.network import Model

BATCH_BYTES = 32 << 20
"""What one batch's live rows may take. Larger batches leave the cache, and smaller ones wait for Python."""
MOST_WINDOWS = 8192
BATCHES_IN_A_BLOCK = 4
"""They share the first convolution, whose rows are too short to keep Python out of the way."""


class CpuSgemm(BlockEngine):
    """The CPU's `sgemm` engine, which runs any model."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, "sgemm", sum(model.flops))
        first = model.layers[0]
        # Padding puts zeros where a neighbouring window has pixels, so such a convolution cannot be shared.
        self._shared = first if isinstance(first, Conv) and not any(first.padding) else None
        skipped = 1 if self._shared else 0
        self._steps = stage([(layer, None) for layer in model.layers[skipped:]], model.shapes[skipped:])
        if self._shared:
            tied = self._shared.bias if self._shared.bias.ndim == 1 else np.zeros(len(self._shared.weights))
            self._convolve = Convolution(replace(self._shared, bias=tied), 1, dilation=(1, 1))
        fitting = max(BATCH_BYTES // _bytes_per_window(model), 1)
        self._batch = min(2 ** int(math.log2(fitting)), MOST_WINDOWS)

    @cached_property
    def _all_steps(self) -> list[Step]:
        return stage([(layer, None) for layer in self.model.layers], self.model.shapes)

    def block_shape(self, cols: int, step: int) -> Pair:
        cols = min(cols, self._batch)
        return self._batch // cols * BATCHES_IN_A_BLOCK, cols

    def evaluate_block(self, image: np.ndarray, results: np.ndarray, step: int) -> None:
        maps, stride, bias = image, (1, 1), None
        steps = self._steps if step == 1 else self._all_steps  # Windows that lie apart have little to share.
        if self._shared and step == 1:
            maps = np.stack(list(self._convolve(image.transpose(1, 0, 2)[..., None])), 1)[..., 0]
            stride, bias = self._shared.stride, self._shared.bias
        box = tuple(side - (count - 1) * step for side, count in zip(maps.shape[1:], results.shape[1:], strict=True))
        windows = sliding_window_view(maps, box, (1, 2))[:, ::step, ::step, :: stride[0], :: stride[1]]
        height = self._batch // results.shape[2]
        for top in range(0, results.shape[1], height):
            part = results[:, top : top + height]
            part[...] = next(run_steps(steps, _window_rows(windows[:, top : top + height], bias))).reshape(part.shape)


def _window_rows(windows: np.ndarray, bias: np.ndarray | None) -> Rows:
    """The rows of each window's map, from (channel, window's y, window's x, y, x), plus any untied bias."""
    for y in range(windows.shape[3]):
        row = windows[:, :, :, y].transpose(0, 3, 1, 2).copy()
        if bias is not None and bias.ndim == 3:
            row += bias[:, y, :, None, None]
        yield row.reshape(*row.shape[:2], -1)


def _bytes_per_window(model: Model) -> int:
    """The rows that are alive at once: those under each kernel, the im2col panels, and each layer's result."""
    values = model.channels * model.window[1]
    for layer, source, result in zip(model.layers, model.shapes, model.shapes[1:], strict=False):
        values += result.channels * result.cols
        if isinstance(layer, Conv | Pool):
            values += layer.size[0] * source.channels * (source.cols + sum(layer.padding[2:]))
        if isinstance(layer, Conv):
            values += layer.weights[0].size * result.cols
    return 4 * values
