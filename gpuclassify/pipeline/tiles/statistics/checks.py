"""Refuses an image that a model's default scaling would spoil. A sound image costs next to no reading."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuclassify.box import Box
from gpuclassify.errors import GpuClassifyError, ImageError, UsageError
from gpuclassify.images.base.source import Source
from gpuclassify.model.normalization import Normalization, Scaling
from gpuclassify.pipeline.tiles.frame import Frame
from gpuclassify.pipeline.tiles.statistics.notices import Notices
from gpuclassify.pipeline.tiles.statistics.population import Population
from gpuclassify.pipeline.tiles.statistics.scopes import Index, Statistics, volume_axis

MAX_RANGE_RATIO = 5
"""A plane whose range is this many times narrower than another's may hold nothing but noise."""
SURVEYED_PLANES = 9
SURVEYED_PARTS = 16
"""The most parts of each of those planes or volumes by which a fixed scaling is judged."""


class PlaneRangeCheck:
    """Refuses to stretch each plane of a volume by itself where that would make an empty one's noise look like signal.

    Each plane is compared with the first of its volume that is not blank, so the verdict does not depend on the order
    of the work, nor on who does it.
    """

    def __init__(self, source: Source, frame: Frame, statistics: Statistics, wanted: Callable[[int], range]) -> None:
        self._source = source
        self._statistics = statistics
        self._wanted_planes = wanted
        self._axis = volume_axis(frame)
        self._references: dict[Index, tuple[int, Scaling]] = {}
        """The position and the scaling of each volume's first plane that is not blank."""

    def check(self, plane: Index, scaling: Scaling) -> None:
        if self._axis is None:
            return
        position, reference = self._reference(plane, self._axis, scaling)
        ranges = np.abs([stretch.scale for stretch in scaling])
        reference_ranges = np.abs([stretch.scale for stretch in reference])
        ratio = np.maximum(ranges / reference_ranges, reference_ranges / ranges).max()
        if ratio > MAX_RANGE_RATIO:
            raise _refusal(
                self._source,
                f"the ranges of planes {position} and {plane[self._axis]} differ {ratio:.0f}-fold, so normalising "
                "each plane would make an empty one's noise look like signal: add --normalize-over volume, or "
                "--normalize-over plane if each is an image of its own",
            )

    def check_all(self, planes: Iterable[Index]) -> None:
        if self._axis is None:
            return
        for plane in planes:
            if scaling := self._statistics.spread_scaling(plane):
                self.check(plane, scaling)

    def _reference(self, plane: Index, axis: int, own_scaling: Scaling) -> tuple[int, Scaling]:
        before = plane[:axis]
        after = plane[axis + 1 :]
        if known := self._references.get(before + after):
            return known

        reference = (plane[axis], own_scaling)
        for position in range(self._wanted_planes(axis).start, plane[axis]):
            if scaling := self._statistics.spread_scaling((*before, position, *after)):
                reference = (position, scaling)
                break
        return self._references.setdefault(before + after, reference)


class FixedRangeCheck:
    """Refuses a fixed scaling that clips or flattens an image, as one that was made for another type of pixel does.

    The first tile that is not blank is judged. Only if that looks spoilt is the rest of the image surveyed.
    """

    def __init__(self, source: Source, frame: Frame, recipe: Normalization, is_stopped: Callable[[], bool]) -> None:
        self._source = source
        self._frame = frame
        self._recipe = recipe
        self._is_stopped = is_stopped
        self._lock = threading.Lock()
        self._is_judged = False
        self._misfit: str | None = None

    def check(self, box: Box, pixels: np.ndarray) -> None:
        with self._lock:
            if not self._is_judged:
                self._judge(box, pixels)
        if self._misfit:
            raise _refusal(
                self._source,
                f"{self._misfit}. That normalisation is the model's own: add the range of this image's pixels as "
                f'--normalize LO:HI, or --normalize "{self._recipe}" if it is right',
            )

    def check_all(self) -> None:
        for population, part in self._survey():
            self.check(part, population.read(part))
            if self._is_judged:
                return

    def _judge(self, box: Box, pixels: np.ndarray) -> None:
        fixed = self._recipe.fixed or ()
        watched = Notices(self._recipe)
        watched.watch(box, pixels, fixed)
        if watched.misfit():
            for population, part in self._survey():
                watched.watch(part, population.read(part), fixed)
        self._misfit = watched.misfit()
        self._is_judged = watched.has_spread

    def _survey(self) -> Iterator[tuple[Population, Box]]:
        """Parts that are spread evenly over the image."""
        loops = self._frame.loops
        for number in _spread(math.prod(loops), SURVEYED_PLANES):
            index = tuple(map(int, np.unravel_index(number, loops))) if loops else ()
            whole = replace(self._frame.extent, index=index)
            population = Population(self._source, self._frame, whole, self._is_stopped)
            parts = list(population.parts())
            for chosen in _spread(len(parts), SURVEYED_PARTS):
                yield population, parts[chosen]


def _spread(count: int, most: int) -> list[int]:
    """Up to `most` of the numbers below `count`, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _refusal(source: Source, cause: str) -> GpuClassifyError:
    is_array = source.path == Path()
    return UsageError(cause) if is_array else ImageError(source.path, cause)
