"""Finds the tissue on a bright-field slide: whatever takes more light than the glass does, in any colour."""

import threading

import numpy as np

from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import Grid, ReadOptions, Source
from gpuclassify.images.thumbnail import Thumbnail
from gpuclassify.storage.location import Location

VERSION = 2
"""It goes into a result's record. Raise it with any change to what is found."""
MIN_CELL = 8
"""The smallest side of the thumbnail's cells, in pixels, so that noise averages out."""
GLASS_PERCENTILE = 95
DARKEST_GLASS = 200
"""If little is as bright as this, tissue fills the slide."""
MIN_CONTRAST = 16
BLACK = 30
"""What is darker in every colour is a scanner's padding or the slide's edge."""
MAX_BLACK_SHARE = 0.5
MAX_GAP_CELLS = 2
MAX_HOLE_CELLS = 256
MAX_SPECK_CELLS = 32


def find_tissue(colours: np.ndarray) -> np.ndarray:
    """Whether each pixel of an 8-bit (y, x, RGB) thumbnail is tissue. Small holes count, and specks do not."""
    darkest_colour = colours.min(-1)
    glass = max(np.percentile(darkest_colour, GLASS_PERCENTILE), DARKEST_GLASS)
    stained = (darkest_colour < glass - MIN_CONTRAST) & ~_is_black(colours)
    gaps = _grown(~_grown(stained))
    filled = ~_without_small_parts(gaps, MAX_HOLE_CELLS)
    return _without_small_parts(filled, MAX_SPECK_CELLS)


def _grown(inside: np.ndarray) -> np.ndarray:
    """Dilated by `MAX_GAP_CELLS`. The device waits for this, and SciPy's dilation takes twenty times as long."""
    for _ in range(MAX_GAP_CELLS):
        padded = np.pad(inside, 1)
        inside = inside | padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
    return inside


def _is_black(colours: np.ndarray) -> np.ndarray:
    return colours.max(-1) < BLACK


def _without_small_parts(inside: np.ndarray, max_cells: int) -> np.ndarray:
    """Drop the connected parts of up to so many cells. In a tiny thumbnail, a tenth of it is never small."""
    from scipy.ndimage import label

    parts, _ = label(inside)
    numbers = parts[inside]
    is_large = np.bincount(numbers) > min(max_cells, inside.size // 10)
    kept = inside.copy()
    kept[inside] = is_large[numbers]
    return kept


class Tissue(Source):
    """A slide's tissue as a mask of its thumbnail's size. It is found when it is first read."""

    channels = 1
    dtype = np.dtype(np.uint8)
    files = ()

    def __init__(self, path: Location, options: ReadOptions, grid: Grid) -> None:
        if grid.stack:
            raise ImageError(path, "--mask tissue is for single planes, and this is a stack: give a mask's file")
        self.thumbnail = Thumbnail(path, options, grid, MIN_CELL)
        self.path = path
        self.grid = self.thumbnail.grid
        self.chunk = self.grid.height, self.grid.width
        self.recorded = {"tissue": f"version {VERSION}"}
        self._lock = threading.Lock()
        self._found: np.ndarray | None = None

    def read(self, plane: tuple[int | slice, ...], rows: slice, cols: slice) -> np.ndarray:
        with self._lock:
            if self._found is None:
                self._found = self._find()
        return self._found[np.newaxis, rows, cols]

    def _find(self) -> np.ndarray:
        colours, is_photograph = self.thumbnail.read()
        if not is_photograph or _is_black(colours).mean() > MAX_BLACK_SHARE:
            raise ImageError(
                self.path,
                "--mask tissue needs 8-bit grey or RGB on a bright background, and this is not: give a mask's file",
            )
        return find_tissue(colours).view(np.uint8)

    def close(self) -> None:
        """It holds nothing open."""
