"""The sizes of objects, as the rows of a CSV file and as an image's summary."""

import csv
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TextIO

import numpy as np

from gpuclassify.analysis.objects.components import FoundObjects, Objects
from gpuclassify.analysis.objects.placement import Placement
from gpuclassify.analysis.scores import ratio
from gpuclassify.errors import printable

Columns = dict[str, np.ndarray]

SIZE_COLUMNS = {2: "area", 3: "volume"}
SHEATH_COLUMNS = ("g_ratio", "sheath_thickness")


def diameter(size: np.ndarray, axes: int) -> np.ndarray:
    """The diameter of the circle of that area, or of the sphere of that volume."""
    return np.sqrt(4 * size / np.pi) if axes == 2 else np.cbrt(6 * size / np.pi)


class Sheaths(NamedTuple):
    """Each object's share of the sheath."""

    pixels: np.ndarray
    touches_edge: np.ndarray


@dataclass
class Measurements:
    """The objects of one image, gathered from its planes or volumes."""

    axes: int
    pixel_size: list[float] | None
    placement: Placement
    parts: list[Columns] = field(default_factory=list)
    count: int = 0
    holes: int = 0
    dropped: int = 0
    pixels: int = 0
    """How many of the labels' pixels were measured."""

    @property
    def unit(self) -> str:
        return "um" if self.pixel_size else "pixel"

    @property
    def pixel_sides(self) -> Sequence[float]:
        """The sides of one pixel of the labels, in the unit."""
        return self.pixel_size or self.placement.steps[-self.axes :]

    @property
    def _pixel_volume(self) -> float:
        return math.prod(self.pixel_sides)

    def numbers_of(self, objects: Objects) -> np.ndarray:
        """What the table calls the next objects: their ids, or numbers that run on from the earlier ones."""
        return self.count + np.arange(1, len(objects) + 1, dtype=np.uint64) if objects.ids is None else objects.ids

    def add(self, cleaned: FoundObjects, pixels: int, sheaths: Sheaths | None, features: Columns) -> Columns:
        """Add the objects of a plane or volume, of which so many pixels were measured, and return their columns."""
        objects = cleaned.objects
        places = self.placement.position(objects.space.extent.index)
        position = " ".join(f"{letter}={number}" for letter, number in places)
        centroids = self.placement.in_input(objects.centroids)
        inner = diameter(objects.pixels * self._pixel_volume, self.axes)
        columns = {
            "object": self.numbers_of(objects),
            "position": np.full(len(objects), position, object),
            **dict(zip("xyz"[: self.axes], centroids.T[::-1], strict=False)),
            SIZE_COLUMNS[self.axes]: objects.pixels * self._pixel_volume,
            "diameter": inner,
            "touches_edge": objects.touches_edge,
            **features,
        }
        if sheaths:
            outer = diameter((objects.pixels + sheaths.pixels) * self._pixel_volume, self.axes)
            columns["g_ratio"] = inner / outer
            columns["sheath_thickness"] = (outer - inner) / 2
            columns["touches_edge"] = objects.touches_edge | sheaths.touches_edge

        self.parts.append(columns)
        self.count += len(objects)
        self.holes += cleaned.holes
        self.dropped += cleaned.dropped
        self.pixels += pixels
        return columns

    def summary(self) -> dict[str, Any]:
        """JSON data. Medians are those of whole objects, and the median of nothing is None."""
        columns = {name: np.concatenate([part[name] for part in self.parts]) for name in self.parts[0]}
        size = SIZE_COLUMNS[self.axes]
        image_size = self.pixels * self._pixel_volume
        summary = {
            "dimensions": self.axes,
            "unit": self.unit,
            "pixel_size": self.pixel_size,
            size: image_size,
            "count": self.count,
            "density": ratio(self.count, image_size),
            "touching_edge": int(columns["touches_edge"].sum()),
            "dropped": self.dropped,
            "holes_filled": self.holes,
        }
        is_whole = ~columns["touches_edge"]
        for name in size, "diameter":
            summary[f"median_{name}"] = _median(columns[name][is_whole])
        if "g_ratio" in columns:
            has_sheath = columns["sheath_thickness"] > 0
            summary["without_sheath"] = int((~has_sheath).sum())
            for name in SHEATH_COLUMNS:
                summary[f"median_{name}"] = _median(columns[name][is_whole & has_sheath])
        return summary


def _median(values: np.ndarray) -> float | None:
    return float(np.median(values)) if len(values) else None


class Table:
    """A CSV file with the columns that images of these `axes` need, and then any `further_titles`."""

    def __init__(
        self, file: TextIO, axes: Iterable[int], has_positions: bool, has_sheath: bool, further_titles: Iterable[str]
    ) -> None:
        dimensions = sorted(set(axes))
        titles = ["image", "object"]
        if has_positions:
            titles.append("position")
        titles += list("xyz"[: max(dimensions)])
        titles += [SIZE_COLUMNS[count] for count in dimensions]
        titles.append("diameter")
        if has_sheath:
            titles += SHEATH_COLUMNS
        titles += ["touches_edge", "unit", *further_titles]

        self._writer = csv.DictWriter(file, titles, extrasaction="ignore", quoting=csv.QUOTE_NONNUMERIC)
        self._writer.writeheader()

    def write(self, name: str, measurements: Measurements, plate_cells: Mapping[str, str]) -> None:
        image_cells = {"image": as_text(name), "unit": measurements.unit, **plate_cells}
        for columns in measurements.parts:
            for row in zip(*columns.values(), strict=True):
                object_cells = {title: cell(value) for title, value in zip(columns, row, strict=True)}
                self._writer.writerow(image_cells | object_cells)


def cell(value: Any) -> Any:
    """A value as it is written. Fractions keep 10 digits, and what is not finite leaves the cell empty."""
    if isinstance(value, np.floating):
        if not np.isfinite(value):
            return None
        return float(value) if value.is_integer() else float(f"{value:.10g}")
    return value.item() if isinstance(value, np.generic) else value


def as_text(name: str) -> str:
    """A file's name that no spreadsheet takes for a formula, a number or a date. A suffix rules out the last two."""
    name = printable(name)
    is_text = re.fullmatch(r"[^=+\-@'\s\uff1d\uff0b\uff0d\uff20].*\.(?![eE][0-9])[a-zA-Z]\w*", name)
    return name if is_text or name.startswith("/") else f"./{name}"
