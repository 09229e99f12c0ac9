"""The grey picture under an overlay."""

import numpy as np

from gpuclassify.engines.base.pixels import quantise, stretch
from gpuclassify.engines.base.ranks import strips
from gpuclassify.model.normalization import Normalization, Scaling, Stretch, between

DEVIATIONS = 2.5


def brightness(pixels: np.ndarray, scaling: Scaling, recipe: Normalization | None) -> np.ndarray:
    """(channel, z, y, x) as the network saw it, in 8-bit grey: from 0 to 1, or `DEVIATIONS` around a mean of 0.

    Pixels that it saw unscaled are shown over their type's range, or over 0 to 1 if they are floats.
    """
    if scaling == (Stretch(),) and pixels.dtype.kind in "iu":
        scaling = between(0, np.iinfo(pixels.dtype).max)
    steps = recipe.steps[0] if recipe else ()
    is_centred = any(step.name == "zscore" or (step.name == "moments" and step.numbers[0]) for step in steps)

    def grey(part: np.ndarray) -> np.ndarray:
        seen = stretch(part, scaling).mean(0)
        return quantise((seen / (2 * DEVIATIONS) + 0.5 if is_centred else seen).clip(0, 1), "uint8")

    if len(pixels) == 1 and pixels.dtype in (np.uint8, np.uint16) and pixels.size > np.iinfo(pixels.dtype).max:
        levels = grey(np.arange(np.iinfo(pixels.dtype).max + 1)[None])
        return np.concatenate([levels.take(pixels[0, :, rows]) for rows in strips(*pixels.shape[2:])], 1)
    return np.concatenate([grey(pixels[:, :, rows]) for rows in strips(*pixels.shape[2:])], 1)
