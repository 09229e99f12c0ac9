"""All windows at once, on the CPU, for models whose windows can share all their work."""

from itertools import islice

import numpy as np

from gpuclassify.engines.base.sharing import dilated_layers
from gpuclassify.engines.cpu.blocks import BlockEngine
from gpuclassify.engines.cpu.layers import run_steps, stage
from gpuclassify.model.layers import Conv, Pair, Pool
from gpuclassify.model.network import Model

BLOCK = (512, 1024)
"""Neighbouring blocks repeat each other's halo, so they are large."""
BLOCK_BYTES = 32 << 20
"""What a block's live rows may take, besides its halo."""
OUTLIER = 8
"""Times the typical pixel. Only `--normalize none` lets such values in."""


class CpuDense(BlockEngine):
    """Runs a model that has no `dense_obstacle`, as dilated layers over the whole image."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, "dense", 2 * sum(x.weights.size for x in model.layers if isinstance(x, Conv)))
        self._steps = stage(dilated_layers(model), model.shapes)
        self._plain_steps = stage(dilated_layers(model), model.shapes, winograd=False)
        self._cols = min(max(BLOCK_BYTES // _bytes_per_column(model), 1), BLOCK[1])

    def block_shape(self, cols: int, step: int) -> Pair:
        return max(BLOCK[0] // step, 1), max(self._cols // step, 1)

    def evaluate_block(self, image: np.ndarray, results: np.ndarray, step: int) -> None:
        steps = self._plain_steps if _has_outliers(image) else self._steps
        rows = islice(run_steps(steps, image.transpose(1, 0, 2)[..., None]), 0, None, step)
        # A model may ignore the last rows and columns of its window, and then gives more results than are wanted.
        for y in range(results.shape[1]):
            results[:, y] = next(rows)[:, : results.shape[2] * step : step, 0]


def _has_outliers(image: np.ndarray) -> bool:
    """Whether a pixel is huge. Winograd's method would spread its rounding errors to windows that do not hold it."""
    sizes = np.abs(image)
    return bool(sizes.max() > 1 and sizes.max() > OUTLIER * max(float(np.median(sizes)), 1))


def _bytes_per_column(model: Model) -> int:
    """The rows that are alive at once: those that each kernel spans, the im2col panels, and each layer's result."""
    values = 0
    for (layer, dilation), source, result in zip(dilated_layers(model), model.shapes, model.shapes[1:], strict=False):
        values += result.channels
        if isinstance(layer, Conv | Pool):
            values += ((layer.size[0] - 1) * dilation[0] + 1) * source.channels
        if isinstance(layer, Conv):
            values += layer.weights[0].size
    return 4 * values
