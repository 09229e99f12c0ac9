"""Writes the objects' outlines as the GeoJSON that QuPath reads."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from skimage.measure import find_contours, label, regionprops

from gpuclassify.analysis.objects.components import Objects
from gpuclassify.analysis.objects.crops import crops
from gpuclassify.analysis.objects.labels import LabelImage
from gpuclassify.analysis.objects.table import Columns, cell
from gpuclassify.images.base.sink import close_unwanted, writing
from gpuclassify.images.writers.colours import class_colour
from gpuclassify.storage.atomic import Temporary

ALL_CHANNELS = -1


class Outlines:
    """A FeatureCollection, which gets its name at `finish`. An object has a feature in each of its planes."""

    def __init__(self, path: Path, image: LabelImage, opened: ExitStack) -> None:
        self._placement = image.placement
        colour = class_colour(image.overlay_classes[0] or 1)
        self._classification = {"name": image.class_names[0], "color": colour}
        self._temporary = opened.enter_context(Temporary(path))
        with writing(path):
            self._file = self._temporary.path.open("w", encoding="ascii")
            opened.callback(close_unwanted, self._file)
            self._file.write('{"type": "FeatureCollection", "features": [')
        self._separator = "\n"

    def add(self, objects: Objects, columns: Columns) -> None:
        """Add the objects of a plane or volume, with their rows of the table."""
        position = dict(self._placement.position(objects.space.extent.index))
        for row, box, is_object in crops(objects):
            properties = self._properties({title: cell(column[row]) for title, column in columns.items()})
            for z, plane in enumerate(is_object, box.start[0]):
                corner = np.array([z, *box.start[1:]])
                if geometry := self._geometry(plane, corner):
                    if objects.space.axes == 3:
                        position["z"] = int(self._placement.in_input(corner)[0])
                    if position:
                        geometry["plane"] = _plane(position)
                    self._write({"type": "Feature", "geometry": geometry, "properties": properties})

    def _properties(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        numbers = {title: float(value) for title, value in cells.items() if isinstance(value, int | float)}
        del numbers["object"]  # As a float, an id of 64 bits would be rounded.
        return {
            "objectType": "detection",
            "name": str(cells["object"]),
            "classification": self._classification,
            "measurements": numbers,
        }

    def _geometry(self, is_object: np.ndarray, corner: np.ndarray) -> dict[str, Any] | None:
        """One plane of an object, whose first pixel lies at `corner` in the labels."""
        # QuPath counts from the first pixel's corner, and has x first.
        origin = self._placement.in_input(corner)[1:] + 0.5
        steps = self._placement.steps[1:]
        polygons = [[(ring * steps + origin)[:, ::-1].tolist() for ring in rings] for rings in _polygons(is_object)]
        if len(polygons) == 1:
            return {"type": "Polygon", "coordinates": polygons[0]}
        return {"type": "MultiPolygon", "coordinates": polygons} if polygons else None

    def _write(self, feature: dict[str, Any]) -> None:
        with writing(self._temporary.final):
            self._file.write(self._separator + json.dumps(feature, separators=(",", ":")))
        self._separator = ",\n"

    def finish(self) -> None:
        with writing(self._temporary.final):
            self._file.write("\n]}\n")
            self._file.close()
            self._temporary.commit()


def _plane(position: Mapping[str, int]) -> dict[str, int]:
    """QuPath knows depth and time. It shows a stack along any other axis as depth."""
    others = [place for letter, place in position.items() if letter != "t"]
    depth = position.get("z", others[-1] if others else 0)
    return {"c": ALL_CHANNELS, "z": depth, "t": position.get("t", 0)}


def _polygons(is_object: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The rings of each piece, the outer one first, as (point, 2) between the pixels' centres.

    They run through the middles of the pixels' sides. So no two touch, even where pixels meet at a corner.
    """
    for piece in regionprops(label(is_object, connectivity=2)):
        rings = find_contours(np.pad(piece.image, 1), 0.5, fully_connected="high")
        rings.sort(key=lambda ring: ring[:, 0].min())
        yield [_corners(ring) + piece.bbox[:2] - 1 for ring in rings]


def _corners(ring: np.ndarray) -> np.ndarray:
    """A closed ring without the points that lie on straight lines."""
    steps = np.diff(ring, axis=0)
    is_corner = (steps != np.roll(steps, 1, axis=0)).any(1)
    corners = ring[:-1][is_corner]
    return np.vstack([corners, corners[:1]])
