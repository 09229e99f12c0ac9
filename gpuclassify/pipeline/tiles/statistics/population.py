"""The pixels that statistics are taken of, read in parts of bounded size by several threads."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.images.base.chunk_cache import join_chunks
from gpuclassify.images.base.source import Source
from gpuclassify.model.normalization import Scaling
from gpuclassify.pipeline.tiles.frame import Frame

PART_BYTES = 2**22
SLAB_PARTS = 32
"""A part of wide values is this many times smaller where planes share their chunks, as a slab's are read at once."""
SLAB_PART_FACTOR = 4
"""A part of narrow values, through all the planes of a slab, is this many times larger than the usual.

Any larger, and the allocator would take fresh pages from the system for each."""
MAX_THREADS = 12
SAMPLE_PIXELS = 4096

T = TypeVar("T")
Exclusion = Callable[[Box, np.ndarray], np.ndarray]
"""A function of a box and its pixels that says whether each is left out."""
Measure = Callable[[Box, np.ndarray], T]
"""A function of a part and its pixels, which are (channel, z, y, x) as stored."""


@lru_cache(32)
def scattered(count: int) -> np.ndarray:
    """The places of a sample among this many pixels, which are always the same."""
    if count <= SAMPLE_PIXELS:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).integers(count, size=SAMPLE_PIXELS))


@lru_cache(8)
def _scattered_places(shape: Triple) -> np.ndarray:
    return np.array(np.unravel_index(scattered(math.prod(shape)), shape))


@lru_cache(4 * MAX_THREADS)
def _places_in_part(start: Triple, shape: Triple, part_start: Triple, part_shape: Triple) -> np.ndarray:
    """Where a box's sampled pixels lie in one part of it. All the planes of a slab ask for the same."""
    places = _scattered_places(shape) + np.subtract(start, part_start)[:, None]
    is_in_part = (places >= 0) & (places < np.array(part_shape)[:, None])
    return places[:, is_in_part.all(0)]


def unclipped(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Values (channel, value) shifted and scaled in float64, but not clipped."""
    offset, scale, _, _ = np.transpose(scaling)[..., None]
    with np.errstate(all="ignore"):
        return (values - offset) / scale


@dataclass(frozen=True)
class Population:
    """The pixels of a box, less those that are left out. Its parts follow from the file alone."""

    source: Source
    frame: Frame
    box: Box
    is_stopped: Callable[[], bool] = lambda: False
    """Once it is true, reading raises `CancelledError`."""
    exclusions: tuple[Exclusion, ...] = ()
    scaling: Scaling | None = None
    """What earlier steps of a recipe make of the values."""
    samples: dict[Box, np.ndarray] = field(default_factory=dict)
    """The `scattered` pixels of each part that has been read, as (channel, pixel) and as they were stored."""
    together: Callable[["Population", Measure[Any], Callable[[Any, Any], Any]], Any] | None = None
    """What takes the place of `fold`, if this is a plane that is measured with the others of its slab."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64) if self.scaling else self.source.dtype

    @property
    def sample(self) -> np.ndarray:
        """The sampled pixels, as (channel, pixel) in no order. It is empty until the values have been read."""
        return np.concatenate([np.empty((self.source.channels, 0)), *self.samples.values()], 1)

    def parts(self) -> Iterator[Box]:
        """The boxes that are read. They are cut from the image's origin, so that they line up with its chunks."""
        from_origin = self.box.between((0, 0, 0), self.box.stop)
        for part in from_origin.split(self._part_shape()):
            inside = part.intersect(self.box)
            if inside.pixels:
                yield inside

    def _part_shape(self) -> Triple:
        """A part is as wide as it can be, and made of whole chunks unless one of those is itself too large."""
        source = self.source
        axis = self.frame.depth_axis
        depth, height, width = self.frame.extent.shape
        chunk_rows, chunk_cols = source.chunk
        chunk_area = chunk_rows * chunk_cols

        is_in_slab = axis is None and math.prod(source.chunk_planes) > 1 and chunk_area <= PART_BYTES // 4
        pixel_bytes = source.channels * source.dtype.itemsize
        if is_in_slab and self.dtype.itemsize > 2:  # Wide values' sums are rounded part by part, so alone or not.
            return 1, *join_chunks(source.chunk, (height, width), PART_BYTES // (SLAB_PARTS * pixel_bytes))
        if is_in_slab and self.together:  # Each part costs every plane a call, so few are best.
            area = SLAB_PART_FACTOR * PART_BYTES // (max(source.chunk_planes) * pixel_bytes)
            return 1, *join_chunks(source.chunk, (height, width), area)

        max_pixels = max(PART_BYTES // (source.channels * self.dtype.itemsize), 1)
        chunk_depth = source.chunk_planes[axis] if axis is not None and source.chunk_planes else 1
        planes = min(chunk_depth, depth, max(4 * max_pixels // chunk_area, 1))

        area = max(max_pixels // planes, 1)
        chunks_across = max(area // chunk_area, 1)
        cols = min(chunks_across * chunk_cols, width)

        rows = max(area // cols, 1)
        if rows >= chunk_rows or chunk_area <= 4 * area:
            rows = max(rows // chunk_rows, 1) * chunk_rows

        chunks_deep = max(area // (height * width), 1)
        return planes * chunks_deep, rows, cols

    def read(self, part: Box) -> np.ndarray:
        """A part's pixels, as (channel, z, y, x) and as stored, with none left out."""
        if self.is_stopped():
            raise CancelledError
        return self.frame.read(self.source, part)

    def values(self, part: Box, pixels: np.ndarray) -> np.ndarray:
        """The values of a part that count, as (channel, pixel). Its share of the sample is noted on the way."""
        places = _places_in_part(self.box.start, self.box.shape, part.start, part.shape)

        values = pixels.reshape(len(pixels), -1)
        if self.exclusions:
            is_counted = ~np.any([leaves_out(part, pixels) for leaves_out in self.exclusions], 0)
            values = values.compress(is_counted.ravel(), 1)
            places = places[:, is_counted[*places]]
        if places.size:
            self.samples[part] = pixels[:, *places]

        if not self.scaling:
            return values
        _, _, low, high = np.transpose(self.scaling)[..., None]
        return np.clip(unclipped(values, self.scaling), low, high)

    def fold(self, measure: Measure[T], combine: Callable[[T, T], T]) -> T:
        """All the parts' measures, combined in any order."""
        if self.together:
            return self.together(self, measure, combine)
        return in_threads(self.parts, lambda part: measure(part, self.read(part)), combine)


def in_threads(
    parts: Callable[[], Iterator[Box]],
    measure: Callable[[Box], T],
    combine: Callable[[T, T], T],
    max_threads: int = MAX_THREADS,
) -> T:
    """Measure each part and combine the results, in up to one thread for each core and each part."""
    waiting = parts()
    lock = threading.Lock()
    total: list[T] = []  # Empty until a part has been measured.

    def work() -> None:
        nonlocal waiting
        try:
            while True:
                with lock:
                    part = next(waiting, None)
                if part is None:
                    return
                measured = measure(part)
                with lock:
                    total[:] = [combine(total[0], measured) if total else measured]
        finally:
            with lock:
                waiting = iter(())  # After a failure, the other threads stop too.

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(MAX_THREADS, "statistics") as pool:
        others = [pool.submit(work) for _ in islice(parts(), 1, min(cores, max_threads))]
        work()
    for other in others:
        other.result()
    return total[0]
