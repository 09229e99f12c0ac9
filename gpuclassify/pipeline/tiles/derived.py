"""What the host makes of a tile's probabilities and pixels."""

from collections.abc import Iterator

import numpy as np

from gpuclassify.engines.base.pixels import label_type, quantise, stretch
from gpuclassify.model.normalization import Normalization, Scaling, Stretch, between

STRIP_PIXELS = 2**16
"""Working on this many pixels at a time keeps temporary arrays small, and in the cache."""

DEVIATIONS = 2.5
GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


def _strips(height: int, width: int) -> Iterator[slice]:
    step = max(STRIP_PIXELS // width, 1)
    return (slice(top, top + step) for top in range(0, height, step))


def top_k(probabilities: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k most probable classes and their probabilities, as (rank, y, x). Of equals, the lower class is first."""
    count, height, width = probabilities.shape
    classes, best = np.zeros((k, height, width), label_type(count)), np.empty((k, height, width), np.float32)
    for rows in _strips(height, width):
        remaining = probabilities[:, rows].copy()
        for rank in range(k):  # Whole-plane arithmetic: sorting, or `argmax`, along the first axis is far slower.
            highest = remaining.max(0, out=best[rank, rows])
            unfound = np.ones(highest.shape, bool)
            for share in remaining:
                wins = unfound & (share == highest)
                share -= np.float32(2) * wins  # Below every probability.
                unfound ^= wins
                classes[rank, rows] += unfound
    return classes, best


def sample(
    probabilities: np.ndarray, seed: int, plane: tuple[int, ...], top: int, left: int, step: int = 1
) -> np.ndarray:
    """A class for each pixel, drawn with a random number that depends on the seed and the pixel's position alone."""
    count, height, width = probabilities.shape
    key = np.random.SeedSequence(seed, spawn_key=plane).generate_state(1, np.uint64)
    row_keys = _scramble(key + np.arange(top, top + height * step, step, dtype=np.uint64) * GOLDEN_STEP)
    column_steps = np.arange(left, left + width * step, step, dtype=np.uint64) * GOLDEN_STEP
    drawn = np.zeros((height, width), label_type(count))
    for rows in _strips(height, width):
        uniform = (_scramble(row_keys[rows, None] + column_steps) >> np.uint64(11)) * 2.0**-53
        # Scaling by the sum, which is 1 only up to rounding, keeps a class of probability 0 from being drawn.
        target = uniform * probabilities[:, rows].sum(0, np.float64)
        below = np.zeros_like(target)
        for share in probabilities[:-1, rows]:
            below += share
            drawn[rows] += below <= target
    return drawn


def _scramble(state: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: states that are `GOLDEN_STEP` apart give independent-looking bits."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def brightness(pixels: np.ndarray, scaling: Scaling, recipe: Normalization | None) -> np.ndarray:
    """(channel, z, y, x) as the network saw it, in 8-bit grey: from 0 to 1, or `DEVIATIONS` around a mean of 0.

    Pixels that it saw unscaled are shown over their type's range, or over 0 to 1 if they are floats.
    """
    if scaling == (Stretch(),) and pixels.dtype.kind in "iu":
        scaling = between(0, np.iinfo(pixels.dtype).max)
    steps = recipe.steps[0] if recipe else ()
    is_centred = any(step.name == "zscore" or (step.name == "moments" and step.numbers[0]) for step in steps)
    grey = np.empty(pixels.shape[1:], np.uint8)
    for rows in _strips(pixels.shape[2], pixels.shape[3]):
        seen = stretch(pixels[:, :, rows], scaling).mean(0)
        grey[:, rows] = quantise((seen / (2 * DEVIATIONS) + 0.5 if is_centred else seen).clip(0, 1), "uint8")
    return grey
