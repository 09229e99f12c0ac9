"""Averages a model's answer over rotations and reflections of the image.

Every view must answer for the same pixel: the one at (rows // 2, columns // 2) of its window. An even or oblong
window reaches further on some sides of that pixel than on others, and turning the image moves those sides. So the
tile gets the longest reach all round, and each view trims what it does not need after it has been turned.
"""

from collections import Counter

import numpy as np

from gpuclassify.engines.base.interface import Engine, Request, Result, Tile
from gpuclassify.engines.base.pixels import measure
from gpuclassify.model.layers import Padding, Pair
from gpuclassify.pipeline.tiles.geometry import window_halo


def halo(window: Pair, views: int) -> Padding:
    """How far a pixel's windows reach above, below, left and right of it."""
    if views == 1:
        return window_halo(window)
    reach = max(window) // 2
    return reach, reach, reach, reach


def average(engine: Engine, tile: Tile, views: int) -> Result:
    """The float32 mean, for all classes, of 1, 4 or 8 views of a tile that has `halo` around it."""
    window, request = engine.model.window, Request(tuple(range(engine.model.classes)))
    if views == 1:
        return engine.run(tile, request)
    normalization = measure(tile.pixels, tile.normalization)
    padded = np.pad(tile.pixels, ((0, 0), tile.mirror[:2], tile.mirror[2:]), "symmetric")
    reach = max(window) // 2
    top, bottom, left, right = (reach - own for own in window_halo(window))
    total = np.zeros((len(request.classes), *(side - 2 * reach for side in padded.shape[1:])), np.float32)
    seconds: Counter[str] = Counter()
    for view in range(views):
        turned = _turn(padded, view)
        pixels = turned[:, top : turned.shape[1] - bottom, left : turned.shape[2] - right]
        result = engine.run(Tile(np.ascontiguousarray(pixels), normalization), request)
        turned_total = _turn(total, view)
        turned_total += result.probabilities
        seconds.update(result.seconds)
    total /= views
    return Result(total, None, normalization, dict(seconds))


def _turn(planes: np.ndarray, view: int) -> np.ndarray:
    """Views 0 to 3 are the rotations, and 4 to 7 those of the mirror image. Nothing is copied."""
    return np.rot90(planes[:, :, ::-1] if view >= 4 else planes, view % 4, (1, 2))
