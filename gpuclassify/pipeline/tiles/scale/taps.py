"""Resampling along one axis, as a few weights for each output pixel. The outer edges of both grids coincide."""

import math

import numpy as np

from gpuclassify.engines.base.interface import Taps

SPLINE_REACH = 12
"""A cubic spline's weights fall by 3.7 with each pixel, so those past this are below float32's rounding."""


def taps(positions: np.ndarray, old: int, new: int, order: int | None) -> Taps:
    """For some positions of an axis whose length goes from `old` to `new`.

    An order of 0, 1 or 3 is a spline through the pixels, of which the last ones repeat for ever, as in scikit-image.
    None is linear, and averages under a wider triangle when it shrinks, as in Pillow.
    """
    centres = old / new * (positions[:, None] + 0.5) - 0.5
    if order == 0 or old == new:
        return Taps(np.floor(centres + 0.5).astype(np.int64).clip(0, old - 1), np.ones(centres.shape, np.float32))
    width = max(old / new, 1) if order is None else 1
    reach = SPLINE_REACH if order == 3 else math.ceil(width)
    indices = np.floor(centres).astype(np.int64) + np.arange(1 - reach, reach + 1)
    weights = _cubic(centres - indices) if order == 3 else np.maximum(1 - abs(centres - indices) / width, 0)
    if order is None:
        weights[(indices < 0) | (indices >= old)] = 0
    return Taps(indices.clip(0, old - 1), (weights / weights.sum(1, keepdims=True)).astype(np.float32))


def _cubic(distances: np.ndarray) -> np.ndarray:
    """The cubic spline that is 1 at 0, and 0 at every other whole number: a sum of B-splines."""
    knots = np.floor(distances)[..., None] + np.arange(-1, 3)
    apart = abs(distances[..., None] - knots)
    bumps = ((2 - apart) ** 3 - 4 * np.maximum(1 - apart, 0) ** 3) / 6
    return (math.sqrt(3) * (math.sqrt(3) - 2) ** abs(knots) * bumps).sum(-1)
