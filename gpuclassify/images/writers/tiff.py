"""Uncompressed TIFF with ImageJ's hyperstack metadata.

tifffile writes the directories around a hole for the pixels, and tiles then go straight to their place in it.
"""

import contextlib
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gpuclassify.images.base.record import describe
from gpuclassify.images.base.sink import Layout, Sink, time_and_depth, writing
from gpuclassify.images.writers.raw_planes import RawPlanes

log = logging.getLogger(__name__)

CLASSIC_LIMIT = 2**32 - 2**25
"""The most bytes that get 32-bit offsets. ImageJ without Bio-Formats reads no BigTIFF, so it is the last resort."""

STRIP_BYTES = 2**22
"""The size of a strip, so that readers that decode whole strips can still take a large plane in parts."""

DIRECTORY_BYTES = 512
SOFTWARE = "gpuclassify"


def check(path: Path, layout: Layout) -> None:
    """TIFF holds every layout."""


def create(path: Path, layout: Layout) -> Sink:
    return TiffSink(path, layout)


def read_document(path: Path) -> object:
    with tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.tags.valueof("IJMetadata", {}).get("Info")


def is_whole(path: Path, layout: Layout) -> bool:
    """The pixels follow the first directory, and the other directories the pixels."""
    with tifffile.TiffFile(path) as tiff:
        if tiff.pages.first.software != SOFTWARE:  # Somebody has edited it, and that work must not be undone.
            return True
        end = tiff.pages.first.dataoffsets[0] + math.prod(layout.shape) * np.dtype(layout.dtype).itemsize
        return end <= tiff.filehandle.size and bool(tiff.pages[math.prod(layout.shape[:-2]) - 1].dataoffsets)


class TiffSink(Sink):
    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout = path, layout
        grid, roles = layout.grid, time_and_depth(layout.grid)
        self._order = list(range(len(grid.stack)) if roles is None else roles.values())
        if roles is None:
            log.warning("ImageJ has no place for the axes %s, and will show this TIFF as one long stack", layout.axes)
        with writing(path):
            offset = _write_directories(path, layout, roles)
            self._planes = RawPlanes(path.open("r+b", buffering=0), offset, grid.height, grid.width)

    def write(self, plane: tuple[int, ...], top: int, left: int, tile: np.ndarray) -> None:
        self._layout.check_tile(plane, top, left, tile)
        index = 0
        for axis in self._order:
            index = index * self._layout.grid.stack[axis] + plane[axis]
        with writing(self._path):
            for band, pixels in enumerate(tile):
                self._planes.write(index * len(tile) + band, top, left, pixels)

    def finish(self) -> None:
        with writing(self._path):
            self._planes.close()

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._planes.close()


def _write_directories(path: Path, layout: Layout, roles: dict[str, int] | None) -> int:
    """Write all but the pixels, and return where those start."""
    grid = layout.grid
    pages, row_bytes = math.prod(layout.shape[:-2]), grid.width * np.dtype(layout.dtype).itemsize
    strip_rows = max(STRIP_BYTES // row_bytes, 1)
    extras: dict[str, Any] = {"Info": describe(layout), "Labels": _page_labels(layout)}
    if len(layout.bands) > 1 and layout.value_range:
        extras["Ranges"] = tuple(map(float, layout.value_range)) * len(layout.bands)
    tags = tifffile.imagej_metadata_tag(extras, "<" if np.little_endian else ">")
    page_bytes = grid.height * row_bytes + DIRECTORY_BYTES + 8 * (grid.height // strip_rows)
    resolution = _resolution(grid.spacing)
    with tifffile.TiffWriter(path, bigtiff=pages * page_bytes + tags[0][2] > CLASSIC_LIMIT, ome=False) as tiff:
        place = tiff.write(
            shape=layout.shape if roles is None else (pages, grid.height, grid.width),
            dtype=layout.dtype,
            photometric="minisblack",
            rowsperstrip=strip_rows,
            description=None if roles is None else _description(layout, roles, calibrated=resolution is not None),
            metadata={"axes": layout.axes} if roles is None else None,
            resolution=resolution,
            resolutionunit="NONE",
            software=SOFTWARE,
            extratags=tags,
            returnoffset=True,
        )
    assert place is not None
    return place[0]


def _page_labels(layout: Layout) -> list[str]:
    """The name of each page, which ImageJ shows above the picture."""
    names = [name.encode(errors="replace").decode() for name in layout.bands]
    return names * math.prod(layout.grid.stack)


def _resolution(spacing: dict[str, float]) -> tuple[float, float] | None:
    """Pixels per micrometre, if known and within what a ratio of 32-bit integers holds well."""
    if all(1e-6 <= spacing.get(axis, 0) <= 1e6 for axis in "XY"):
        return 1 / spacing["X"], 1 / spacing["Y"]
    return None


def _description(layout: Layout, roles: dict[str, int], calibrated: bool) -> str:
    grid = layout.grid
    shape = (*(grid.stack[axis] for axis in roles.values()), len(layout.bands), grid.height, grid.width)
    details: dict[str, Any] = dict(zip(("min", "max"), map(float, layout.value_range or ()), strict=False))
    if calibrated:
        details["unit"] = "micron"
    if "Z" in roles and "Z" in grid.spacing:
        details.update(spacing=grid.spacing["Z"], zunit="micron")
    elif "Z" in roles and calibrated:
        details["zunit"] = "pixel"  # Or ImageJ would take the slices to be a micrometre apart.
    if "T" in roles and "T" in grid.spacing:
        details["finterval"] = grid.spacing["T"]
    return tifffile.imagej_description(shape, axes="".join(roles) + "CYX", rgb=False, **details)
