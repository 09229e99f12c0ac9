"""The two images by which rows are checked: each pixel's object number, and a picture with the numbers written in."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from skimage.segmentation import find_boundaries

from gpuclassify.box import Box
from gpuclassify.images.base.record import KEY
from gpuclassify.images.base.sink import Layout, writing
from gpuclassify.images.write import create_sink
from gpuclassify.images.writers.colours import class_colour
from gpuclassify.images.writers.overlay import LONGEST_SIDE, shown_plane
from gpuclassify.pipeline.tiles.frame import Frame
from gpuclassify.storage.atomic import Temporary

LEGEND = ("other", "object", "its sheath", "left out")
DARK, BRIGHT = 0, 255
GREY = class_colour(0)[0]
"""An overlay does not tint class 0, so it is given the brightness of its swatch in the legend."""
FONT_SIZE = 12
MOST_ZOOM = 4
"""A small image is enlarged, to make room for its numbers."""


class _Output:
    """A file that gets its name at `finish`."""

    def __init__(self, path: Path, frame: Frame, layout: Layout, opened: ExitStack) -> None:
        self._frame, self._temporary = frame, opened.enter_context(Temporary(path))
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._sink = create_sink(self._temporary.path, path.suffix[1:], layout)
        opened.callback(self._sink.abandon)


class Numbers(_Output):
    """A TIFF of the objects' numbers."""

    def __init__(self, path: Path, frame: Frame, record: dict[str, Any], opened: ExitStack) -> None:
        super().__init__(path, frame, Layout(frame.grid, ("object",), "uint32", record, "objects"), opened)

    def add(self, block: Box, numbers: np.ndarray, owners: np.ndarray, is_labelled: np.ndarray) -> None:
        for plane, values in zip(self._frame.planes(block), numbers, strict=True):
            self._sink.write(plane, *block.start[1:], values[None].astype(np.uint32))

    def finish(self) -> list[str]:
        self._sink.finish()
        self._temporary.commit()
        return []


class Picture(_Output):
    """An overlay of objects and sheaths, with a dark line around each fibre. Of a stack, it shows the middle plane."""

    def __init__(self, path: Path, frame: Frame, record: dict[str, Any], opened: ExitStack) -> None:
        grid = frame.grid
        self._zoom = min(max(LONGEST_SIDE // max(grid.height, grid.width), 1), MOST_ZOOM)
        self._grid = replace(grid, height=grid.height * self._zoom, width=grid.width * self._zoom, spacing={})
        layout = Layout(self._grid, ("brightness", "class"), "uint8", record, "overlay", LEGEND)
        super().__init__(path, frame, layout, opened)
        self._sums: dict[int, np.ndarray] = {}
        """Each shown object's pixels, and the sums of their x and y."""

    def add(self, block: Box, numbers: np.ndarray, owners: np.ndarray, is_labelled: np.ndarray) -> None:
        """Draw a block. `owners` are those of the sheath's pixels, and `is_labelled` holds for both classes."""
        planes, shown = self._frame.planes(block), shown_plane(self._frame.grid)
        if shown not in planes:
            return
        numbers, owners, is_labelled = (
            values[planes.index(shown)].repeat(self._zoom, 0).repeat(self._zoom, 1)
            for values in (numbers, owners, is_labelled)
        )
        top, left = (at * self._zoom for at in block.start[1:])
        classes = np.select([numbers > 0, owners > 0, is_labelled], [1, 2, 3])
        brightness = np.select([find_boundaries(numbers + owners, mode="inner"), classes == 0], [DARK, GREY], BRIGHT)
        self._sink.write(shown, top, left, np.array([brightness, classes], np.uint8))
        y, x = np.nonzero(numbers)
        present, which = np.unique(numbers[y, x], return_inverse=True)
        sums = np.transpose([np.bincount(which, at) for at in (None, x + left, y + top)])
        for number, more in zip(present.tolist(), sums, strict=True):
            self._sums[number] = self._sums.get(number, 0) + more

    def finish(self) -> list[str]:
        """Write the file, and return what the user should hear."""
        self._sink.finish()
        with writing(self._temporary.final), Image.open(self._temporary.path) as picture:
            details = PngImagePlugin.PngInfo()
            details.add_text(KEY, picture.info[KEY])
            crowded = self._write_numbers(picture)
            picture.save(self._temporary.path, "PNG", pnginfo=details)
        self._temporary.commit()
        return [f"its picture has no room for {crowded:,} of the numbers: --numbers has them all"] * bool(crowded)

    def _write_numbers(self, picture: Image.Image) -> int:
        """Write in the numbers, of larger objects first. Returns how many are left out, as they would cover others."""
        grid, draw, font = self._grid, ImageDraw.Draw(picture), ImageFont.load_default(FONT_SIZE)
        factor = -(-max(grid.height, grid.width) // LONGEST_SIDE)
        taken, crowded = np.zeros((picture.height, picture.width), bool), 0
        for number, (pixels, x, y) in sorted(self._sums.items(), key=lambda entry: -entry[1][0]):
            half = np.array([font.getlength(str(number)) / 2 + 1, FONT_SIZE / 2 - 1])
            centre = (np.array([x, y]) / pixels / factor).clip(half, picture.size - half)
            (left, top), (right, bottom) = (centre - half).astype(int), (centre + half).astype(int)
            if taken[top:bottom, left:right].any():
                crowded += 1
            else:
                taken[top:bottom, left:right] = True
                draw.text(tuple(centre.round()), str(number), "black", font, "mm")
        return crowded
