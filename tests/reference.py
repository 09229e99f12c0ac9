"""Each window by itself, in float64. It shares no arithmetic with the package."""

import math

import numpy as np

from gpuclassify.model.layers import Activation, Conv, Maxout, Pool

FUNCTIONS = {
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


def boxes(x, layer, fill):
    """(window, channel, row, column, box row, box column)."""
    x = np.pad(x, ((0, 0), (0, 0), layer.padding[:2], layer.padding[2:]), constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(x, layer.size, (2, 3))
    return view[:, :, :: layer.stride[0], :: layer.stride[1]]


def forward(model, windows):
    """(window, channel, y, x) -> (window, class)."""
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
        else:
            real = boxes(np.ones_like(x[:1, :1]), layer, float(layer.count_padding))
            x = boxes(x, layer, 0).sum((4, 5)) / real.sum((4, 5))
    e = np.exp(x[:, :, 0, 0] - x[:, :, 0, 0].max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def percentile_stretch(raw):
    ranked = np.sort(raw, axis=None).astype(np.float64)
    low, high = ranked[int(0.0025 * raw.size)], ranked[int(0.9975 * raw.size)]
    return np.clip((raw - low) / (high - low), 0, 1) if high > low else (raw > low).astype(np.float64)


def windows_of(model, image, border):
    """(y, x, channel, row, column) views of a normalised (y, x) or (channel, y, x) image."""
    image = np.asarray(image, np.float64).reshape(-1, *np.shape(image)[-2:])
    if border == "mirror":
        image = np.pad(image, [(0, 0)] + [(n // 2, (n - 1) // 2) for n in model.window], "symmetric")
    return np.lib.stride_tricks.sliding_window_view(image, model.window, (1, 2)).transpose(1, 2, 0, 3, 4)


def at_points(model, image, ys, xs, border="mirror"):
    """(class, point) for some results of a normalised image."""
    windows = windows_of(model, image, border)
    parts = [forward(model, windows[ys[i : i + 64], xs[i : i + 64]]) for i in range(0, len(ys), 64)]
    return np.concatenate(parts).T


def probabilities(model, image, border="mirror"):
    """(class, y, x) for a normalised image."""
    shape = windows_of(model, image, border).shape[:2]
    return at_points(model, image, *np.indices(shape).reshape(2, -1), border).reshape(-1, *shape)


def worst_error(actual, expected):
    """The worst pixel's difference. NaN gives infinity, so that no bound passes it."""
    assert np.shape(actual) == np.shape(expected)
    return float(np.nan_to_num(np.abs(np.asarray(actual, np.float64) - expected), nan=np.inf).max())
