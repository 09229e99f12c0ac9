"""A tile's share of an overlay, in NumPy. `kernels/tint.cu` does the same on a GPU."""

import time

import numpy as np

from gpuclassify.box import Triple, triple
from gpuclassify.engines.base.interface import Drawing, Result, Tile
from gpuclassify.engines.base.pixels import quantise, stretch
from gpuclassify.engines.base.ranks import strips
from gpuclassify.images.writers.tint import tint
from gpuclassify.model.normalization import Normalization, Scaling, Stretch, between

DEVIATIONS = 2.5


def is_centred(recipe: Normalization | None) -> bool:
    steps = recipe.steps[0] if recipe else ()
    return any(step.name == "zscore" or (step.name == "moments" and step.numbers[0]) for step in steps)


def shown_scaling(scaling: Scaling, dtype: np.dtype) -> Scaling:
    """Pixels that the network saw unscaled are shown over their type's range, or over 0 to 1 if they are floats."""
    return between(0, np.iinfo(dtype).max) if scaling == (Stretch(),) and dtype.kind in "iu" else scaling


def brightness(pixels: np.ndarray, scaling: Scaling, is_centred: bool) -> np.ndarray:
    """(channel, z, y, x) as the network saw it, in 8-bit grey: from 0 to 1, or `DEVIATIONS` around a mean of 0."""
    scaling = shown_scaling(scaling, pixels.dtype)

    def grey(part: np.ndarray) -> np.ndarray:
        channels = stretch(part, scaling)
        seen = sum(channels[1:], channels[0]) / len(channels)  # In their order, however they lie in memory.
        return quantise((seen / (2 * DEVIATIONS) + 0.5 if is_centred else seen).clip(0, 1), "uint8")

    if len(pixels) == 1 and pixels.dtype in (np.uint8, np.uint16) and pixels.size > np.iinfo(pixels.dtype).max:
        levels = grey(np.arange(np.iinfo(pixels.dtype).max + 1)[None])
        return np.concatenate([levels.take(pixels[0, :, rows]) for rows in strips(*pixels.shape[2:])], 1)
    return np.concatenate([grey(pixels[:, :, rows]) for rows in strips(*pixels.shape[2:])], 1)


def first_result(tile: Tile) -> Triple:
    """Where a tile's first result lies among its pixels."""
    return triple(np.subtract(tile.results.start, tile.box.start))


def under_results(tile: Tile, steps: Triple) -> np.ndarray:
    """The tile's pixels that get a result."""
    sides = zip(first_result(tile), tile.results.shape, steps, strict=True)
    return tile.pixels[:, *(slice(first, first + count * step, step) for first, count, step in sides)]


def draw(result: Result, under: np.ndarray, drawing: Drawing, outside: np.ndarray | None = None) -> None:
    """Add an overlay's arrays to a result, given the pixels under it. Those `outside` a mask are black."""
    start, z, labels = time.perf_counter(), drawing.plane, result.arrays["labels"][:, drawing.plane]
    grey = brightness(under[:, z : z + 1], result.scaling, drawing.is_centred)[0]
    # Of several sigmoids the last shows, counted from 1.
    shown = labels[0] if len(labels) == 1 else (labels * np.arange(1, len(labels) + 1)[:, None, None]).max(0)
    if outside is not None:
        grey *= ~outside[z]
    result.arrays.update(tint(grey, shown, drawing.classes, drawing.cells)._asdict())
    result.seconds["derive"] = time.perf_counter() - start
