"""A small picture of all of a slide, from the coarsest level that serves. Its stored thumbnail is not used."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
from PIL import Image

from gpuclassify.images.base.source import Grid, ReadOptions, Source
from gpuclassify.images.read import open_channels
from gpuclassify.storage.location import Location

MAX_SIDE = 2048
MIN_SIDE = 1024
"""A level that is at least this long serves, since the next finer one may have 16 times the pixels."""
PART_SIDE = 2048
WHITE = 255


class Thumbnail:
    """The means of square cells of a single plane. Making one reads nothing."""

    def __init__(self, path: Location, options: ReadOptions, grid: Grid, min_cell: int = 1) -> None:
        """The `grid` may be that of any level."""
        pyramid = grid.in_pyramid
        wanted_cell = max(math.ceil(max(pyramid.finest) / MAX_SIDE), min_cell)
        level = pyramid.coarsest_level(max(max(pyramid.finest) / MIN_SIDE, min_cell))
        self.path = path
        self._options = options.at_level(pyramid, level)
        self._level_cell = math.ceil(wanted_cell / pyramid.levels[level])
        self.cell = self._level_cell * pyramid.levels[level]
        """The side of a cell, in the finest level's pixels."""
        height, width = (math.ceil(side / self.cell) for side in pyramid.finest)
        self.grid = Grid(height, width)

    def read(self) -> tuple[np.ndarray, bool]:
        """8-bit (y, x, RGB), and whether those are the file's own colours. Other values are stretched, as grey."""
        source, _ = open_channels(self.path, replace(self._options, reader=None))
        with source:
            is_photograph = source.dtype == np.uint8 and source.channels in (1, 3)
            means = self._means(source, is_photograph)
        if not is_photograph:
            means = _stretched(means.mean(0, keepdims=True))

        # A level's sides are rounded, so it may end a cell sooner or later than the finest.
        rows = np.arange(self.grid.height).clip(max=means.shape[1] - 1)
        cols = np.arange(self.grid.width).clip(max=means.shape[2] - 1)
        colours = np.moveaxis(means.take(rows, 1).take(cols, 2), 0, -1)
        return np.broadcast_to(colours, (*self.grid.shape, 3)), is_photograph

    def _means(self, source: Source, is_photograph: bool) -> np.ndarray:
        """(channel, y, x). In a photograph, what was not scanned is white."""
        cell = self._level_cell
        height, width = source.grid.shape
        dtype = np.uint8 if is_photograph else np.float32
        means = np.empty((source.channels, math.ceil(height / cell), math.ceil(width / cell)), dtype)
        side = cell * math.ceil(PART_SIDE / cell)
        for top, left in product(range(0, height, side), range(0, width, side)):
            part = slice(top, min(top + side, height)), slice(left, min(left + side, width))
            pixels = source.read((), *part)
            if is_photograph and source.specimen:
                pixels = np.where(source.specimen.read((), *part), pixels, WHITE)
            reduced = np.array([Image.fromarray(plane.astype(dtype)).reduce(cell) for plane in pixels])
            means[:, top // cell : (top + side) // cell, left // cell : (left + side) // cell] = reduced
        return means


def _stretched(values: np.ndarray) -> np.ndarray:
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = np.percentile(finite, (0.5, 99.5))
    return np.rint(np.interp(finite, (low, high), (0, WHITE))).astype(np.uint8)
