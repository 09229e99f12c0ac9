"""Reads an input's tiles, and keeps what belongs to whole planes: their percentiles, and what is odd about them."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpuclassify.engines.base.interface import Tile
from gpuclassify.images.base.source import Source
from gpuclassify.model.normalization import Normalization
from gpuclassify.pipeline.outputs.journal import Journal
from gpuclassify.pipeline.tiles.geometry import Box, Geometry
from gpuclassify.pipeline.tiles.percentiles import plane_range

Plane = tuple[int, ...]


class Stopped(Exception):
    """The work is no longer wanted."""


class _Stoppable(Source):
    """Lets a pass over a huge plane end when the run does."""

    def __init__(self, source: Source, is_stopped: Callable[[], bool]) -> None:
        self._source, self._is_stopped = source, is_stopped
        self.path, self.grid, self.chunk = source.path, source.grid, source.chunk
        self.channels, self.dtype = source.channels, source.dtype

    def read(self, plane: Plane, rows: slice, cols: slice) -> np.ndarray:
        if self._is_stopped():
            raise Stopped
        return self._source.read(plane, rows, cols)

    def close(self) -> None:
        self._source.close()


@dataclass
class _Range:
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Normalization | None = None


class Planes:
    """Any number of threads may use it."""

    def __init__(
        self,
        source: Source,
        geometry: Geometry,
        normalization: Normalization,
        journal: Journal | None = None,
        is_stopped: Callable[[], bool] = lambda: False,
    ) -> None:
        self._source, self._geometry = _Stoppable(source, is_stopped), geometry
        self._normalization, self._journal = normalization, journal
        self._lock = threading.Lock()
        self._ranges: dict[Plane, _Range] = {}
        self._blank: set[Plane] = set()
        self._not_finite: set[Plane] = set()
        self._flat_pixels: Counter[tuple[Plane, float]] = Counter()

    def normalization(self, place: Box) -> Normalization:
        """For a whole plane `percentile` is left to the engine, which has the pixels anyway and may be a GPU."""
        grid = self._source.grid
        rows, cols, _ = self._geometry.surround(place)
        if self._normalization.kind != "percentile" or (rows, cols) == (slice(0, grid.height), slice(0, grid.width)):
            return self._normalization
        with self._lock:
            found = self._ranges.setdefault(place.plane, _Range())
        with found.lock:
            found.value = found.value or self._measure(place.plane)
        return found.value

    def _measure(self, plane: Plane) -> Normalization:
        if self._journal is None:
            return plane_range(self._source, plane)
        found = self._journal.recall_range(plane)
        if found is None:
            found = plane_range(self._source, plane)
            self._journal.keep_range(plane, found)
        return found

    def read(self, place: Box, normalization: Normalization) -> Tile:
        """The tile that gives the results for these input pixels."""
        rows, cols, mirror = self._geometry.surround(place)
        return Tile(self._source.read(place.plane, rows, cols), normalization, mirror)

    def examine(self, place: Box, pixels: np.ndarray, applied: Normalization) -> None:
        """Note what the user should hear of a tile's plane."""
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            self._not_finite.add(place.plane)
        if self._normalization.kind == "percentile":
            if applied.low == applied.high:
                self._blank.add(place.plane)
            return
        first = pixels.flat[0]
        if (pixels[:, 0] == first).all() and (pixels == first).all():  # One row settles it for nearly every tile.
            with self._lock:
                self._flat_pixels[place.plane, float(first)] += place.pixels

    def notices(self) -> list[str]:
        area = self._geometry.output.height * self._geometry.output.width
        flat = {plane for (plane, _), pixels in self._flat_pixels.items() if pixels == area}
        kinds = [
            (self._blank, "blank", "the percentiles are equal, so pixels above them count as 1 and the rest as 0"),
            (flat, "blank", "every pixel has the same value, and so the same result"),
            (self._not_finite, "not finite everywhere", "NaN counts as 0, and infinite pixels are clipped"),
        ]
        return [f"{_name(planes)} {state}: {effect}" for planes, state, effect in kinds if planes]


def _name(planes: set[Plane]) -> str:
    first = ",".join(map(str, min(planes)))
    if len(planes) > 1:
        return f"{len(planes)} planes, from plane {first} on, are"
    return f"plane {first} is" if first else "the image is"
