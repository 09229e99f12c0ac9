"""What each output takes on a disk, before compression."""

import math
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from gpuclassify.box import Box
from gpuclassify.images.base.sink import Layout
from gpuclassify.images.writers import mrc, ome_zarr
from gpuclassify.images.writers.chunking import Chunking, at_level, count_levels
from gpuclassify.images.writers.overlay import cells_at
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.run.outputs.target import Target

PYRAMID_FORMATS = ("zarr", "ome-tiff")
ROW_BYTES = {"table": (24, 15), "features": (16, 4)}
"""The most that a row of patches takes for its place and for each value, as text and in HDF5."""


class Size(NamedTuple):
    """What one output takes on a disk."""

    bytes: int
    """The bytes of its pixels, with any pyramid."""
    files: int = 1
    """The most files that it can have: a chunk of zeros leaves none."""
    folders: int = 0
    is_compressed: bool = False
    spool_bytes: int = 0
    """What lies beside it until it has been compressed."""

    def part(self, share: float) -> "Size":
        """The size of a share of the output."""
        return self._replace(
            bytes=round(self.bytes * share),
            files=round(self.files * share),
            folders=round(self.folders * share),
        )


def size_of(image: OpenImage, target: Target) -> Size:
    layout = target.layout
    format = target.format
    plane = Box((0, 0, 0), (1, layout.grid.height, layout.grid.width))
    if layout.backdrop:
        return Size(3 * math.prod(layout.backdrop.shape), is_compressed=True)
    if target.is_picture:
        factor = cells_at(layout.grid, 0, 0).side
        return Size(3 * math.prod(-(-side // factor) for side in plane.shape), is_compressed=True)

    if layout.values in ROW_BYTES:  # A mask leaves rows out, so this is a bound, as that of a compressed file is.
        place_bytes, value_bytes = ROW_BYTES[layout.values]
        return Size((place_bytes + value_bytes * len(layout.bands[1:])) * plane.pixels, is_compressed=True)

    pixel_bytes = mrc.stored_type(layout).itemsize if format == "mrc" else layout.pixel_bytes
    levels = count_levels(*plane.shape[1:]) if format in PYRAMID_FORMATS else 1
    pyramid_pixels = sum(at_level(plane, level).pixels for level in range(levels))
    size = pixel_bytes * math.prod(layout.grid.stack) * pyramid_pixels

    if target.is_store:
        documents = image.chunking.levels + (1 if image.chunking.is_sharded else 2)
        files = ome_zarr.max_file_count(layout, image.chunking) + documents
        return Size(size, files, _count_folders(layout, image.chunking), is_compressed=True)
    is_compressed = format in ("png", "ome-tiff", "nifti") or layout.packing.compress
    return Size(size, is_compressed=is_compressed, spool_bytes=size if is_compressed else 0)


def _count_folders(layout: Layout, chunking: Chunking) -> int:
    """The folders of a store. A chunk's path has one for each axis but the last."""
    axes = ome_zarr.places(layout, chunking, (0,) * len(layout.grid.stack))
    folders = 1
    bands = len(layout.bands) if chunking.is_sharded else 1
    for level in range(chunking.levels):
        sides: dict[int | str, int] = dict(zip("CZYX", (bands, *chunking.file(level)), strict=True))
        shape = *list(ome_zarr.axis_sizes(layout).values())[:-2], chunking.whole(level).shape[1]
        counts = np.ceil(np.divide(shape, [sides.get(axis, 1) for axis in axes[:-1]]))
        level_folders = 2 if chunking.is_sharded else 1
        chunk_folders = int(sum(accumulate(counts, mul)))
        folders += level_folders + chunk_folders
    return folders
