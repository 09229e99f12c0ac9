"""OME-TIFF: a tiled, compressed BigTIFF, with the reduced levels of each plane in its sub-directories."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from gpuclassify.errors import printable
from gpuclassify.images.base.record import describe
from gpuclassify.images.base.sink import Layout, Sink, check_two_stack_axes, stack_sizes
from gpuclassify.images.writers import tiff as plain_tiff
from gpuclassify.images.writers.chunking import count_levels, halve
from gpuclassify.images.writers.colours import band_colours
from gpuclassify.images.writers.raw_planes import Spool, SpooledSink, deflated

TILE = 512, 512
SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
SPACING_ATTRIBUTES = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}
"""The schema's default units are ours: micrometres and seconds."""


def check(path: Path, layout: Layout) -> None:
    check_two_stack_axes(path, layout, "OME-TIFF")


def create(path: Path, layout: Layout) -> Sink:
    return OmeTiffSink(path, layout)


def read_document(path: Path) -> object:
    """The document of an OME-TIFF, or of an ImageJ TIFF, which may have the same name."""
    with tifffile.TiffFile(path) as tiff:
        xml = tiff.ome_metadata
    if not xml:
        return plain_tiff.read_document(path)
    return ElementTree.fromstring(xml).findtext("{*}Image/{*}Description")


def is_whole(path: Path, layout: Layout) -> bool:
    """The last plane's coarsest level is written last."""
    with tifffile.TiffFile(path) as tiff:
        if tiff.pages.first.software != plain_tiff.SOFTWARE:  # Somebody has edited it.
            return True
        last_page = tiff.pages[layout.pages - 1].aspage()
        reduced_levels = count_levels(layout.grid.height, layout.grid.width) - 1
        coarsest = tifffile.TiffPages(last_page)[reduced_levels - 1] if reduced_levels else last_page
        return plain_tiff.lies_within(coarsest, tiff)


class OmeTiffSink(SpooledSink):
    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path, layout)
        self._tile = layout.packing.plane_chunk(TILE)

    def _complete(self) -> None:
        layout = self._layout
        spool = self._spool
        levels = count_levels(spool.height, spool.width)
        full_size_tags: dict[str, Any] = {"description": _xml(layout), "subifds": levels - 1}
        reduced_tags: dict[str, Any] = {"subfiletype": 1}

        with ExitStack() as spools, tifffile.TiffWriter(self._path, bigtiff=True, ome=False) as tiff:
            for level in range(levels):
                coarser = Spool(self._path, (spool.height + 1) // 2, (spool.width + 1) // 2, layout.dtype)
                spools.enter_context(closing(coarser))
                tiff.write(
                    deflated(self._tiles(spool, coarser), self._tile),
                    shape=(layout.pages, spool.height, spool.width),
                    dtype=layout.dtype,
                    tile=self._tile,
                    compression="zlib",
                    photometric="minisblack",
                    software=plain_tiff.SOFTWARE,
                    metadata=None,
                    **(full_size_tags if level == 0 else reduced_tags),
                )
                spool.close()
                spool = coarser

    def _tiles(self, spool: Spool, coarser: Spool) -> Iterator[np.ndarray]:
        """Yield one level's tiles, and meanwhile write them at half size into the next level's spool."""
        for page in range(self._layout.pages):
            for top, left, tile in spool.parts(page, *self._tile):
                coarser.write(page, top // 2, left // 2, halve(tile, self._layout.holds_classes))
                yield tile


def _xml(layout: Layout) -> str:
    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})

    grid = layout.grid
    stack = stack_sizes(grid)
    sizes = {"X": grid.width, "Y": grid.height, "C": len(layout.bands), "Z": 1, "T": 1} | stack

    root = ElementTree.Element("OME", xmlns=SCHEMA, Creator=plain_tiff.SOFTWARE)
    image = add(root, "Image", ID="Image:0", Name=layout.content)
    add(image, "Description").text = describe(layout)
    pixels = add(
        image,
        "Pixels",
        ID="Pixels:0",
        DimensionOrder="XYCZT",
        Type=layout.dtype.replace("float32", "float"),
        BigEndian=str(not np.little_endian).lower(),
        **{f"Size{axis}": size for axis, size in sizes.items()},
        **{SPACING_ATTRIBUTES[axis]: float(grid.spacing[axis]) for axis in (*"XY", *stack) if axis in grid.spacing},
    )

    for number, (band, colour) in enumerate(zip(layout.bands, band_colours(layout), strict=True)):
        rgba = int.from_bytes([*colour, 255], signed=True)
        add(pixels, "Channel", ID=f"Channel:0:{number}", Name=printable(band), SamplesPerPixel=1, Color=rgba)
    add(pixels, "TiffData", IFD=0, PlaneCount=layout.pages)
    return '<?xml version="1.0" encoding="UTF-8"?>' + ElementTree.tostring(root).decode()
