"""Weights and biases in the forms that the kernels read."""

import numpy as np

from gpuclassify.kernels.maps import LOW_SCALE, Map, order_before_maxout, round_up, take_channels
from gpuclassify.kernels.step import Unsupported
from gpuclassify.model.layers import Conv

LARGEST = 32752
"""The largest weight or bias, which is half of fp16's range: see `report_overflow` in maps.cuh."""


def to_half(array: np.ndarray) -> np.ndarray:
    if np.abs(array).max() > LARGEST:
        raise Unsupported("some weights are too large for the fp16 operands of tensor cores")
    return array.astype(np.float16)


def split(array: np.ndarray) -> np.ndarray:
    """High and low fp16 parts, along a new first axis."""
    high = to_half(array)
    return np.stack([high, ((array - high) * LOW_SCALE).astype(np.float16)])


def filters_of(conv: Conv, source: Map, result: Map, pieces: int, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights (filter, channel, ky, kx) and biases (filter, position), in the order that makes `result`.

    Filters run by chunk, then by maxout piece, then by channel. Zeros pad them to a multiple.
    """
    order = order_before_maxout(result.order, pieces).reshape(pieces, -1, 8).transpose(1, 0, 2).ravel()
    order = np.pad(order, (0, round_up(len(order), multiple) - len(order)), constant_values=-1)
    weights = take_channels(take_channels(conv.weights, order), source.order, axis=1)
    return weights, take_channels(conv.bias, order).reshape(len(order), -1)


def bias_pairs(bias: np.ndarray) -> np.ndarray:
    """(filter, position) as `bias_of` in accumulators.cuh reads it."""
    # (slab, warp, half, row, position) -> (slab, position, warp, row, half)
    return bias.reshape(-1, 4, 2, 8, bias.shape[1]).transpose(0, 4, 1, 3, 2)


def conv_flops(conv: Conv, result: Map) -> int:
    return 2 * conv.weights.size * result.positions[0] * result.positions[1]
