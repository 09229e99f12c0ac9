"""What the user should hear of an image's values. A stretch is judged by a sample of the pixels."""

import threading
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from gpuclassify.box import Box
from gpuclassify.model.normalization import Normalization, Scaling, Stretch
from gpuclassify.pipeline.tiles.statistics.population import scattered, unclipped

MIN_SPREAD = 0.1
"""A spread of the network's input below which a specimen is flat."""
MAX_SCALED_VALUE = 20
"""No network is trained on scaled values this large."""
OUTLIER_WIDTHS = 5
"""Pixels this many times the width of the stretch outside it are no mere tail of the others."""
MAX_SHARE_ABOVE = 1 / 3
"""The share of an image that a fixed scaling may clip at its high end."""
MAX_SHARE_BELOW = 0.95
"""The share that it may clip at its low end. A dark background is often clipped on purpose."""
MIN_SAMPLE = 256
"""Fewer pixels than this are not judged."""
MIN_LEVELS = 8
"""Fewer distinct values than this, as in a drawing, are not judged."""
MARKER_SHARE = 0.002
"""A value at an end of the stretch may be a marker if this share of the pixels hold it."""
MIN_FILLED = 2 / 3
"""Such a value is a marker if the others fill less than this much of the stretch."""

Index = tuple[int, ...]


class Remark(NamedTuple):
    """The two halves of a notice: "the image is STATE: EFFECT"."""

    state: str
    effect: str


EQUAL_PERCENTILES = Remark("blank", "the percentiles are equal, so pixels above them count as 1 and the rest as 0")
NO_SPREAD = Remark("blank", "the values that are measured are all equal, so they are shifted but not scaled")
FLAT = Remark("blank", "every pixel has the same value, and so the same result")
NOT_FINITE = Remark("not finite everywhere", "NaN counts as 0, and infinite pixels are clipped")
_REMEDY = "Give the specimen's range as --normalize LO:HI, or its place with --mask and --normalize-over mask"
MARKED = Remark(
    "low in contrast once scaled",
    f"a data bar, a border or a marker seems to decide the normalisation. {_REMEDY}",
)
SQUEEZED = Remark("nearly flat once scaled", f"a few extreme values decide the normalisation. {_REMEDY}")
SPARSE = Remark("clipped", f"the objects are too few of the pixels to decide the normalisation. {_REMEDY}")


def sample(pixels: np.ndarray) -> np.ndarray:
    """A fixed sample (channel, pixel) of an array (channel, z, y, x)."""
    places = scattered(pixels[0].size)
    if pixels.flags.c_contiguous:  # Several times quicker, but it would copy any other array.
        return pixels.reshape(len(pixels), -1).take(places, 1)
    z, y, x = np.unravel_index(places, pixels.shape[1:])
    return pixels[:, z, y, x]


def judge(values: np.ndarray, scaling: Scaling) -> Remark | None:
    """What is wrong with a measured scaling, by a sample (channel, pixel) of what it was measured on."""
    if not scaling[0].scale:
        return EQUAL_PERCENTILES
    groups = [values.ravel()] if len(scaling) == 1 else values
    for group, stretch in zip(groups, scaling, strict=False):
        if remark := _judge_channel(group, stretch):
            return remark
    return None


def _judge_channel(values: np.ndarray, stretch: Stretch) -> Remark | None:
    values = np.sort(values[np.isfinite(values)], kind="stable").astype(float)
    if len(values) < MIN_SAMPLE:
        return None

    # The stored values from `low` to `high` are those that occur and are not clipped.
    clip_low, clip_high = sorted(stretch.offset + stretch.scale * end for end in (stretch.low, stretch.high))
    low = max(float(values[0]), clip_low)
    high = min(float(values[-1]), clip_high)
    width = high - low
    far = OUTLIER_WIDTHS * width

    # In the sorted values, the copies of `low` lie from `low_start` to `low_stop`, and likewise those of `high`.
    low_start, high_start, near_start = values.searchsorted((low, high, low - far)).tolist()
    low_stop, high_stop, near_stop = values.searchsorted((low, high, high + far), "right").tolist()

    outliers = {*values[:near_start], *values[near_stop:]}
    if len(outliers) >= 3:  # Markers would have fewer values.
        return SPARSE

    inner = values[low_stop:high_start]
    if 4 * len(inner) < len(values) or np.count_nonzero(inner[1:] != inner[:-1]) < MIN_LEVELS:
        return None

    low_count = low_stop - low_start
    high_count = high_stop - high_start
    marker_count = max(MARKER_SHARE * len(values), 4)
    # A marker may have a few neighbours, such as the smoothed edges of a data bar's letters.
    strays = min((low_count + high_count) // 20, len(inner) // 100)
    specimen_low = inner[strays] if low_count >= marker_count else low
    specimen_high = inner[-1 - strays] if high_count >= marker_count else high
    if specimen_high - specimen_low < MIN_FILLED * width:
        return MARKED
    return SQUEEZED if width < MIN_SPREAD * abs(stretch.scale) else None


class Notices:
    """Gathers remarks on the planes or volumes of one image. Thread-safe."""

    def __init__(self, normalization: Normalization) -> None:
        self._normalization = normalization
        self._lock = threading.Lock()
        self._remarks: dict[tuple[Remark, str], set[Index]] = defaultdict(set)
        self._flat_pixels: Counter[tuple[Index, float]] = Counter()
        # What `watch` has seen: the pixels, those that were clipped, and their range before and after scaling.
        self._pixels = 0
        self._below = 0.0
        self._above = 0.0
        self._ends = np.array([np.inf, -np.inf])
        self._scaled_ends = self._ends

    def add(self, remark: Remark | None, noun: str, index: Index) -> None:
        if remark:
            with self._lock:
                self._remarks[remark, noun].add(index)

    def watch(self, place: Box, pixels: np.ndarray, fixed: Scaling) -> None:
        """Note how a tile fares under a fixed scaling, which is judged by all of the image together."""
        first = pixels.flat[0]
        if (pixels[:, 0, 0] == first).all() and (pixels == first).all():  # One row settles it for nearly every tile.
            with self._lock:
                self._flat_pixels[place.index, float(first)] += place.pixels
        if Stretch() in fixed:
            return

        values = sample(pixels)[:, ::4]  # A small sample will do, since every tile gives one.
        if values.dtype.kind == "f":
            values = values[:, np.isfinite(values).all(0)]
        if not values.size:
            return

        scaled = unclipped(values, fixed)
        _, _, lows, highs = np.transpose(fixed)[..., None]
        low = np.clip(lows, -MAX_SCALED_VALUE, MAX_SCALED_VALUE)
        high = np.clip(highs, -MAX_SCALED_VALUE, MAX_SCALED_VALUE)
        weight = place.pixels / scaled.size
        with self._lock:
            self._pixels += place.pixels
            self._below += weight * np.count_nonzero(scaled < low)
            self._above += weight * np.count_nonzero(scaled > high)
            self._ends = _widen(self._ends, values)
            self._scaled_ends = _widen(self._scaled_ends, scaled)

    def lines(self, noun: str, area: int) -> list[str]:
        """The notices so far. `area` is the number of results of each plane or volume, whichever `noun` says."""
        flat = {index for (index, _), pixels in self._flat_pixels.items() if pixels == area}
        remarks = {**self._remarks, (FLAT, noun): flat}

        lines = []
        for (remark, unit), places in sorted(remarks.items()):
            if places:
                lines.append(f"{_subject(unit, places)} {remark.state}: {remark.effect}")
        if misfit := self.misfit():
            lines.append(f"{misfit}. Check --normalize")
        return lines

    @property
    def has_spread(self) -> bool:
        """Whether `watch` has seen two different values."""
        return bool(self._ends[0] < self._ends[1])

    def misfit(self) -> str | None:
        """What is wrong with a fixed scaling, if anything, with the evidence."""
        if not (effect := self._effect()):
            return None
        evidence = "a sample of the pixels runs from {:g} to {:g}".format(*self._ends)
        return f"the normalisation {self._normalization} {effect}: {evidence}"

    def _effect(self) -> str | None:
        if not self.has_spread:
            return None
        if self._above > MAX_SHARE_ABOVE * self._pixels or self._below > MAX_SHARE_BELOW * self._pixels:
            return f"leaves {(self._above + self._below) / self._pixels:.0%} of the pixels out of range"
        return "leaves the image nearly flat" if np.ptp(self._scaled_ends) < MIN_SPREAD else None


def _widen(ends: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.array([min(ends[0], values.min()), max(ends[1], values.max())])


def _subject(noun: str, places: set[Index]) -> str:
    """The start of a sentence about some planes or volumes, with its verb."""
    first = ",".join(map(str, min(places)))
    if len(places) > 1:
        return f"{len(places)} {noun}s, from {noun} {first} on, are"
    return f"{noun} {first} is" if first else "the image is"
