"""A picture to look at: the labels in colour over the image, with a legend.

Tiles hold two bands, brightness and class. Each is tinted and added into the reduced picture as it arrives, in
integers, so memory does not grow with the plane and the order of tiles does not matter.
"""

import threading
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, PngImagePlugin

from gpuclassify.images.base.record import KEY, describe
from gpuclassify.images.base.sink import Layout, Sink, writing
from gpuclassify.images.base.source import Grid
from gpuclassify.images.writers.colours import class_colour
from gpuclassify.images.writers.legend import with_legend

LONGEST_SIDE = 2048
OPACITY = 0.5
PART_PIXELS = 2**18
HEADER_BYTES = 33
"""Of a PNG's signature and first chunk."""


def shown_plane(grid: Grid) -> tuple[int, ...]:
    """The plane that an overlay shows: the middle one, since a stack's ends are often empty."""
    return tuple(size // 2 for size in grid.stack)


def check(path: Path, layout: Layout) -> None:
    """Any result can be drawn."""


def create(path: Path, layout: Layout) -> Sink:
    return OverlaySink(path, layout)


class OverlaySink(Sink):
    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout, self._lock = path, layout, threading.Lock()
        grid = layout.grid
        self._factor = -(-max(grid.height, grid.width) // LONGEST_SIDE)
        self._cell_rows, self._cell_cols = (
            np.diff([*range(0, side, self._factor), side]) for side in (grid.height, grid.width)
        )
        sum_type = np.min_scalar_type(255 * self._factor**2)
        self._sums = np.zeros((len(self._cell_rows), len(self._cell_cols), 3), sum_type)
        self._tints = _tints(len(layout.class_names))
        self._counts = np.zeros(len(layout.class_names), np.int64)

    def write(self, plane: tuple[int, ...], top: int, left: int, tile: np.ndarray) -> None:
        self._layout.check_tile(plane, top, left, tile)
        if plane != shown_plane(self._layout.grid):
            return
        step = max(PART_PIXELS // tile.shape[2], 1)
        for first in range(0, tile.shape[1], step):
            self._add(top + first, left, *tile[:, first : first + step])

    def _add(self, top: int, left: int, brightness: np.ndarray, labels: np.ndarray) -> None:
        rows = labels.astype(np.uint32) << 8 | brightness
        sums = self._tints.take(rows, 0)
        if self._factor > 1:
            for axis, first in enumerate((top, left)):
                starts = np.arange(-(first % self._factor), sums.shape[axis], self._factor).clip(0)
                sums = np.add.reduceat(sums, starts, axis, self._sums.dtype)
        counts = _count(labels, len(self._counts))
        row, col = top // self._factor, left // self._factor
        with self._lock:
            self._sums[row : row + sums.shape[0], col : col + sums.shape[1]] += sums
            self._counts += counts

    def finish(self) -> None:
        pixels = self._sums.astype(np.uint8, copy=False)
        for row, cell_rows in enumerate(self._cell_rows if self._factor > 1 else ()):
            pixels[row] = np.rint(self._sums[row] / (cell_rows * self._cell_cols[:, None]))
        unwritten = self._layout.grid.height * self._layout.grid.width - self._counts.sum()
        self._counts[0] += unwritten  # Tiles that a mask skips are 0, as in the label image.
        picture = with_legend(Image.fromarray(pixels), self._layout.class_names, self._counts, self._caption())
        # With one fixed filter this takes 0.4 of the time that Pillow does, and gives the same size.
        coded = imagecodecs.png_encode(np.asarray(picture), level=1, filter=imagecodecs.PNG.FILTER.SUB)
        with writing(self._path), self._path.open("wb") as file:
            file.write(coded[:HEADER_BYTES])
            PngImagePlugin.putchunk(file, b"tEXt", f"{KEY}\0{describe(self._layout)}".encode())
            file.write(coded[HEADER_BYTES:])

    def abandon(self) -> None:
        """Nothing is written before the end."""

    def _caption(self) -> str:
        grid = self._layout.grid
        places = zip(grid.axes.lower(), shown_plane(grid), grid.stack, strict=True)
        notes = [f"{axis} = {index} (of 0 to {size - 1})" for axis, index, size in places if size > 1]
        if self._factor > 1:
            notes.append(f"reduced 1:{self._factor}")
        return ", ".join(notes)


def _count(labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.dtype == np.uint8:  # Pillow does this several times faster than NumPy, and without the GIL.
        return np.array(Image.fromarray(labels).histogram()[:classes])
    return np.bincount(labels.ravel(), minlength=classes)


def _tints(classes: int) -> np.ndarray:
    """The RGB of class c over brightness b, at row 256 c + b. Class 0 is left as it is."""
    grey = np.arange(256, dtype=np.float32)[:, None]
    table = np.empty((classes, 256, 3), np.uint8)
    table[0] = grey
    for number in range(1, classes):
        table[number] = np.rint((1 - OPACITY) * grey + OPACITY * np.array(class_colour(number)))
    return table.reshape(-1, 3)
