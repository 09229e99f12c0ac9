"""TIFF with ImageJ's hyperstack metadata.

Unless it is compressed, tifffile writes the directories around a hole, and tiles go straight to their place in it.
"""

import functools
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from io import BytesIO, FileIO
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gpuclassify.images.base.record import describe
from gpuclassify.images.base.sink import Layout, Sink, stack_roles, writing
from gpuclassify.images.writers.raw_planes import RawPlanes, RawSink, SpooledSink, deflated, write_at

log = logging.getLogger(__name__)

CLASSIC_LIMIT = 2**32 - 2**25
"""The most bytes that get 32-bit offsets. ImageJ without Bio-Formats reads no BigTIFF, so it is the last resort."""

STRIP_BYTES = 2**22
"""The size of a strip, so that readers that decode whole strips can still take a large plane in parts."""

PATTERN_BYTES = 2**22
"""Files with up to this many bytes of pixels copy their directories from a cached pattern, which saves much time."""
BLANK = "\uffff"
"""The character that stands in for the record in a pattern."""
INFO_ENCODING = "utf-16-le" if np.little_endian else "utf-16-be"

DIRECTORY_BYTES = 512
SOFTWARE = "gpuclassify"


def check(path: Path, layout: Layout) -> None:
    """TIFF holds every layout."""


def create(path: Path, layout: Layout) -> Sink:
    if stack_roles(layout.grid) is None:
        log.warning("ImageJ has no place for the axes %s, and will show this TIFF as one long stack", layout.axes)
    if layout.packing.compress:
        return CompressedTiffSink(path, layout)
    with writing(path), ExitStack() as opened:
        file = opened.enter_context(path.open("w+b", buffering=0))
        data_offset = _write_directories(path, file, layout)
        planes = RawPlanes(file, data_offset, layout.grid.height, layout.grid.width)
        opened.pop_all()
    return RawSink(path, layout, planes)


def read_document(path: Path) -> object:
    with tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.tags.valueof("IJMetadata", {}).get("Info")


def is_whole(path: Path, layout: Layout) -> bool:
    """Uncompressed pixels follow the first directory, and the other directories the pixels."""
    with tifffile.TiffFile(path) as tiff:
        if tiff.pages.first.software != SOFTWARE:  # Somebody has edited it, and that work must not be undone.
            return True
        last_page = layout.pages - 1
        if layout.packing.compress:
            return lies_within(tiff.pages[last_page], tiff)
        data_end = tiff.pages.first.dataoffsets[0] + _data_bytes(layout)
        return data_end <= tiff.filehandle.size and lies_within(tiff.pages[last_page], tiff)


def _data_bytes(layout: Layout) -> int:
    return math.prod(layout.shape) * np.dtype(layout.dtype).itemsize


def lies_within(page: tifffile.TiffPage | tifffile.TiffFrame, tiff: tifffile.TiffFile) -> bool:
    return page.dataoffsets[-1] + page.databytecounts[-1] <= tiff.filehandle.size


class CompressedTiffSink(SpooledSink):
    def _complete(self) -> None:
        pages = range(self._layout.pages)
        rows = _strip_rows(self._layout)
        strips = (strip for page in pages for _, _, strip in self._spool.parts(page, rows, self._spool.width))
        _write(self._path, self._layout, describe(self._layout), deflated(strips))


def _strip_rows(layout: Layout) -> int:
    return max(STRIP_BYTES // (layout.grid.width * np.dtype(layout.dtype).itemsize), 1)


def _write_directories(path: Path, file: FileIO, layout: Layout) -> int:
    """Write all but the pixels, and return where those start."""
    info = describe(layout)
    if _data_bytes(layout) > PATTERN_BYTES:
        data_offset, _ = _write(path, layout, info)
        return data_offset

    head, data_end, tail = _pattern(replace(layout, record={}), len(info))
    placeholder = (BLANK * len(info)).encode(INFO_ENCODING)
    write_at(file, 0, head.replace(placeholder, info.encode(INFO_ENCODING)))
    file.truncate(data_end)
    write_at(file, data_end, tail)
    return len(head)


@functools.lru_cache(16)
def _pattern(layout: Layout, info_length: int) -> tuple[bytes, int, bytes]:
    """What precedes the pixels, where they end, and what follows, with a blank info. A run's files are much alike."""
    file = BytesIO()
    data_offset, data_bytes = _write(file, layout, BLANK * info_length)
    data_end = data_offset + data_bytes
    content = file.getvalue()
    return content[:data_offset], data_end, content[data_end:]


def _write(path: Path | BytesIO, layout: Layout, info: str, strips: Iterator[bytes] | None = None) -> Any:
    """Write compressed strips, or else leave a hole for the pixels and return its start and size."""
    grid = layout.grid
    roles = stack_roles(layout.grid)
    row_bytes = grid.width * np.dtype(layout.dtype).itemsize
    strip_rows = _strip_rows(layout)

    extras: dict[str, Any] = {"Info": info, "Labels": _page_labels(layout)}
    if len(layout.bands) > 1 and layout.value_range:
        extras["Ranges"] = tuple(map(float, layout.value_range)) * len(layout.bands)
    tags = tifffile.imagej_metadata_tag(extras, "<" if np.little_endian else ">")

    page_bytes = grid.height * row_bytes + DIRECTORY_BYTES + 8 * (grid.height // strip_rows)
    extras_bytes = tags[0][2]
    needs_bigtiff = layout.pages * page_bytes + extras_bytes > CLASSIC_LIMIT

    resolution = _resolution(grid.spacing)
    with tifffile.TiffWriter(path, bigtiff=needs_bigtiff, ome=False) as tiff:
        return tiff.write(
            strips,
            shape=layout.shape if roles is None else (layout.pages, grid.height, grid.width),
            dtype=layout.dtype,
            photometric="minisblack",
            rowsperstrip=strip_rows,
            description=None if roles is None else _description(layout, roles, calibrated=resolution is not None),
            metadata={"axes": layout.axes} if roles is None else None,
            resolution=resolution,
            resolutionunit="NONE",
            software=SOFTWARE,
            extratags=tags,
            compression="zlib" if strips else None,
            returnoffset=True,
        )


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

    details: dict[str, Any] = {}
    if layout.value_range:
        details["min"], details["max"] = map(float, layout.value_range)
    if calibrated:
        details["unit"] = "micron"
    if "Z" in roles and "Z" in grid.spacing:
        details.update(spacing=grid.spacing["Z"], zunit="micron")
    elif "Z" in roles and calibrated:
        details["zunit"] = "pixel"  # Or ImageJ would take the slices to be a micrometre apart.
    if "T" in roles and "T" in grid.spacing:
        details["finterval"] = grid.spacing["T"]
    return tifffile.imagej_description(shape, axes="".join(roles) + "CYX", rgb=False, **details)
