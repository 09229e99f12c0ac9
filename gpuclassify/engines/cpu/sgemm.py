"""Every window by itself, on the CPU: batched im2col and matrix products, with the first convolution shared."""

import math
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.engines.cpu.blocks import BlockEngine
from gpuclassify.engines.cpu.conv import Convolution
from gpuclassify.engines.cpu.layers import run_steps, stage
from gpuclassify.engines.cpu.rows import Rows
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

    def block_shape(self, cols: int) -> Pair:
        cols = min(cols, self._batch)
        return self._batch // cols * BATCHES_IN_A_BLOCK, cols

    def evaluate_block(self, image: np.ndarray, results: np.ndarray) -> None:
        maps, stride, bias = image, (1, 1), None
        if self._shared:
            maps = np.stack(list(self._convolve(image.transpose(1, 0, 2)[..., None])), 1)[..., 0]
            stride, bias = self._shared.stride, self._shared.bias
        halo, height = maps.shape[1] - results.shape[1], self._batch // results.shape[2]
        for top in range(0, results.shape[1], height):
            part = results[:, top : top + height]
            rows = _window_rows(maps[:, top : top + height + halo], (part.shape[1], part.shape[2]), stride, bias)
            part[...] = next(run_steps(self._steps, rows)).reshape(part.shape)


def _window_rows(maps: np.ndarray, batch: Pair, stride: Pair, bias: np.ndarray | None) -> Rows:
    """Cut each window's own map out of a shared (channel, y, x), and add the bias if it is untied."""
    windows = sliding_window_view(maps, batch, (1, 2))[:, :: stride[0], :: stride[1]]
    for y in range(windows.shape[1]):
        row = windows[:, y].copy()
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
