"""The activations in NumPy, in float32, written so that no finite input overflows into NaN."""

import math
from collections.abc import Callable

import numpy as np

from gpuclassify.model.layers import Activation

# Abramowitz and Stegun, formula 7.1.26: erfc within 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _relu(x: np.ndarray, slope: float) -> np.ndarray:
    positive = np.maximum(x, 0)
    return positive + slope * np.minimum(x, 0) if slope else positive


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _gelu(x: np.ndarray) -> np.ndarray:
    size = np.abs(x)
    t = 1 / (1 + _ERFC_SCALE / math.sqrt(2) * size)
    series = np.zeros_like(x)
    for term in _ERFC_TERMS:
        series += term
        series *= t
    return np.maximum(x, 0) - size * series * np.exp(-0.5 * x * x) / 2


_FUNCTIONS: dict[str, Callable[[np.ndarray, float, float], np.ndarray]] = {
    "relu": lambda x, a, b: _relu(x, a),
    "clip": lambda x, a, b: np.minimum(np.maximum(x, a), b),
    "elu": lambda x, a, b: b * (np.maximum(x, 0) + a * np.expm1(np.minimum(x, 0))),
    "tanh": lambda x, a, b: np.tanh(x),
    "sigmoid": lambda x, a, b: _sigmoid(x),
    "softplus": lambda x, a, b: _softplus(x),
    "silu": lambda x, a, b: x * _sigmoid(x),
    "mish": lambda x, a, b: x * np.tanh(_softplus(x)),
    "gelu": lambda x, a, b: _gelu(x),
    "gelu_tanh": lambda x, a, b: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
    "hard_sigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hard_swish": lambda x, a, b: x * np.clip(x / 6 + 0.5, 0, 1),
}


def activate(layer: Activation, values: np.ndarray) -> np.ndarray:
    """Apply an activation, into a new array. The input, which windows may share, is left alone."""
    with np.errstate(over="ignore"):  # An infinite power gives the right limit in each formula.
        return _FUNCTIONS[layer.kind](values, float(layer.alpha), float(layer.beta))
