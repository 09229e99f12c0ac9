"""The layers in NumPy, on float32 maps of (batch, y, x, channel)."""

import numpy as np

from gpuclassify.engines.cpu_activations import activate
from gpuclassify.model.layers import Activation, Conv, Layer, Maxout, Pair, Pool


def _boxes(maps: np.ndarray, layer: Conv | Pool, fill: float, spacing: Pair | None) -> np.ndarray:
    padded = np.pad(maps, ((0, 0), layer.padding[:2], layer.padding[2:], (0, 0)), constant_values=fill)
    (dy, dx), (sy, sx) = spacing or (1, 1), (1, 1) if spacing else layer.stride
    span = (layer.size[0] - 1) * dy + 1, (layer.size[1] - 1) * dx + 1
    return np.lib.stride_tricks.sliding_window_view(padded, span, (1, 2))[:, ::sy, ::sx, :, ::dy, ::dx]


def apply(layer: Layer, maps: np.ndarray, spacing: Pair | None = None) -> np.ndarray:
    """Run one layer: at its own stride, or at stride 1 with its taps `spacing` apart."""
    if isinstance(layer, Conv):
        return np.tensordot(_boxes(maps, layer, 0, spacing), layer.weights, ((3, 4, 5), (1, 2, 3))) + np.moveaxis(
            layer.bias, 0, -1
        )
    if isinstance(layer, Activation):
        return activate(layer, maps)
    if isinstance(layer, Maxout):
        return maps.reshape(*maps.shape[:3], -1, layer.pieces).max(4)
    if isinstance(layer, Pool) and layer.kind == "mean":
        counts = _boxes(np.ones_like(maps[:1, :, :, :1]), layer, layer.count_padding, spacing).sum((4, 5))
        return _boxes(maps, layer, 0, spacing).sum((4, 5)) / counts
    if isinstance(layer, Pool):
        return _boxes(maps, layer, -np.inf, spacing).max((4, 5))
    powers = np.exp(maps - maps.max(3, keepdims=True))
    return powers / powers.sum(3, keepdims=True)
