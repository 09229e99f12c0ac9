"""Each window by itself, in float64: what `bench` and the tests check against. It shares nothing with the engines."""

import math
from collections.abc import Callable

import numpy as np

from gpuclassify.model.layers import Activation, Conv, Maxout, Pool
from gpuclassify.model.network import Model

FUNCTIONS: dict[str, Callable[[np.ndarray, float, float], np.ndarray]] = {
    "relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "clip": lambda x, a, b: np.minimum(np.maximum(x, a), b),
    "elu": lambda x, a, b: b * np.where(x > 0, x, a * np.expm1(np.minimum(x, 0))),
    "tanh": lambda x, a, b: np.tanh(x),
    "sigmoid": lambda x, a, b: np.exp(-np.logaddexp(0, -x)),
    "softplus": lambda x, a, b: np.logaddexp(0, x),
    "silu": lambda x, a, b: x * np.exp(-np.logaddexp(0, -x)),
    "mish": lambda x, a, b: x * np.tanh(np.logaddexp(0, x)),
    "gelu": lambda x, a, b: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x, a, b: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "hard_sigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hard_swish": lambda x, a, b: x * np.clip(x / 6 + 0.5, 0, 1),
}


def boxes(x: np.ndarray, layer: Conv | Pool, fill: float) -> np.ndarray:
    """The box under each result, as (window, channel, row, column, box row, box column)."""
    x = np.pad(x, ((0, 0), (0, 0), layer.padding[:2], layer.padding[2:]), constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(x, layer.size, (2, 3))
    return view[:, :, :: layer.stride[0], :: layer.stride[1]]


def forward(model: Model, windows: np.ndarray) -> np.ndarray:
    """Run the network: (window, channel, y, x) -> (window, class)."""
    x = np.asarray(windows, np.float64)
    for layer in model.layers[:-1]:
        if isinstance(layer, Conv):
            x = np.tensordot(boxes(x, layer, 0), layer.weights.astype(np.float64), ((1, 4, 5), (1, 2, 3)))
            x = x.transpose(0, 3, 1, 2) + (layer.bias if layer.bias.ndim == 3 else layer.bias[:, None, None])
        elif isinstance(layer, Activation):
            x = FUNCTIONS[layer.kind](x, layer.alpha, layer.beta)
        elif isinstance(layer, Maxout):
            x = x.reshape(len(x), -1, layer.pieces, *x.shape[2:]).max(2)
        elif isinstance(layer, Pool) and layer.kind == "max":
            x = boxes(x, layer, -np.inf).max((4, 5))
        elif isinstance(layer, Pool):
            real = boxes(np.ones_like(x[:1, :1]), layer, float(layer.count_padding))
            x = boxes(x, layer, 0).sum((4, 5)) / real.sum((4, 5))
    e = np.exp(x[:, :, 0, 0] - x[:, :, 0, 0].max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)
