"""Reads an input's tiles, and keeps what belongs to whole planes: their percentiles, and what is odd about them."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Protocol

import numpy as np

from gpuclassify.box import Box
from gpuclassify.images.base.source import Source
from gpuclassify.model.normalization import Normalization, Scaling, between
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.pipeline.tiles.percentiles import plane_range

Plane = tuple[int, ...]
Range = tuple[float, float]


class Ranges(Protocol):
    """Keeps the percentiles of planes between runs."""

    def recall_range(self, plane: Plane) -> Range | None: ...

    def keep_range(self, plane: Plane, found: Range) -> None: ...


class TileReader:
    """Reads tiles with their halos. Thread-safe."""

    def __init__(
        self,
        source: Source,
        geometry: Geometry,
        normalization: Normalization,
        kept: Ranges | None = None,
        is_stopped: Callable[[], bool] = lambda: False,
    ) -> None:
        self.source, self.geometry = source, geometry
        self._fixed, self._kept, self._is_stopped = normalization.fixed, kept, is_stopped
        self._lock = threading.Lock()
        self._measuring: dict[Plane, threading.Lock] = {}
        self._ranges: dict[Plane, Range] = {}
        self._blank: set[Plane] = set()
        self._not_finite: set[Plane] = set()
        self._flat_pixels: Counter[tuple[Plane, float]] = Counter()

    def scaling(self, box: Box) -> Scaling | None:
        """For the pixels in a box. The percentiles of a whole plane are left to the engine, which has them anyway."""
        if self._fixed or box.shape == self.geometry.input.extent.shape:
            return self._fixed
        with self._measuring.setdefault(box.index, threading.Lock()):
            self._ranges[box.index] = self._ranges.get(box.index) or self._measure(box.index)
        return between(*self._ranges[box.index])

    def _measure(self, plane: Plane) -> Range:
        found = self._kept.recall_range(plane) if self._kept else None
        if found is None:
            found = plane_range(self.source, plane, self._is_stopped)
            if self._kept:
                self._kept.keep_range(plane, found)
        return found

    def read(self, box: Box) -> np.ndarray:
        """(channel, z, y, x) of a box of input pixels."""
        return self.geometry.input.read(self.source, box)

    def examine(self, place: Box, pixels: np.ndarray, applied: Scaling) -> None:
        """Note what the user should hear of a tile's plane."""
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            self._not_finite.add(place.index)
        if not self._fixed:
            if not applied[0].scale:
                self._blank.add(place.index)
            return
        first = pixels.flat[0]
        if (pixels[:, 0, 0] == first).all() and (pixels == first).all():  # One row settles it for nearly every tile.
            with self._lock:
                self._flat_pixels[place.index, float(first)] += place.pixels

    def notices(self) -> list[str]:
        area = self.geometry.output.extent.pixels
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
