"""The shapes of tiles: as large as the host and the engine have room for, so that little of them is halo."""

import math
from collections.abc import Callable

import numpy as np

from gpuclassify.box import Triple, triple
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.layers import Pair


def patch_tile(size: Pair, side: int, least_rows: int | None = None) -> Pair:
    """For a patch model: even tiles of at most side x side pixels.

    A plane with no more stays whole, unless it is a mere strip.
    With `least_rows` they are as wide as that many rows allow, since files store their pixels row by row.
    """
    height, width = size
    longest = 8 * side  # A thinner tile would be mostly halo.
    cols = _even_part(width, min(side * side // min(height, least_rows or side, side), longest))
    return _even_part(height, min(side * side // cols, longest)), cols


def _even_part(length: int, most: int) -> int:
    return math.ceil(length / math.ceil(length / most))


def margins(footprint: Footprint) -> Triple:
    """About how much more than its results a tile reads, along each axis."""
    if footprint.way == "blended" and footprint.window:
        return footprint.window
    return triple(np.add(*footprint.halo) + footprint.alignment)


def fitting(shape: Triple, fits: Callable[[Triple], bool], margin: Triple = (1, 1, 1)) -> Triple:
    """The largest even part of a shape that fits. The side that is longest for its margin is cut first."""
    part = list(shape)
    while max(part) > 1 and not fits(triple(part)):
        axis = max(range(3), key=lambda axis: (part[axis] > 1, part[axis] / margin[axis]))
        part[axis] = _even_part(shape[axis], part[axis] * 7 // 8)
    return triple(part)
