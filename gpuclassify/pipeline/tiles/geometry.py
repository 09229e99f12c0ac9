"""Which pixels get a result, and how they are cut into tiles with exact halos."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuclassify.errors import UsageError
from gpuclassify.images.base.source import Grid
from gpuclassify.images.base.stored import spell
from gpuclassify.model.layers import Padding, Pair

Region = tuple[slice, ...]
"""Limits on the last axes of a grid: y and x, after any stack axes."""


def parse_region(text: str) -> Region:
    """Read `Y0:Y1,X0:X1`, with a further pair in front for each stack axis to limit."""
    matches = [re.fullmatch(r"\s*([0-9]{0,18}):([0-9]{0,18})\s*", part) for part in text.split(",")]
    if len(matches) < 2 or not all(matches):
        raise UsageError(f"--region {text!r} is not Y0:Y1,X0:X1 or Z0:Z1,Y0:Y1,X0:X1")
    region = tuple(slice(int(m[1] or 0), int(m[2]) if m[2] else None) for m in matches if m)
    if any(part.stop is not None and part.stop <= part.start for part in region):
        raise UsageError(f"--region {text!r} is empty: each end must lie past its start")
    return region


def format_region(region: Region) -> str:
    return ",".join(f"{part.start}:{'' if part.stop is None else part.stop}" for part in region)


def window_halo(window: Pair) -> Padding:
    """How far a pixel's window reaches above, below, left and right of it."""
    return window[0] // 2, (window[0] - 1) // 2, window[1] // 2, (window[1] - 1) // 2


class Box(NamedTuple):
    """A rectangle of results in one plane of an output."""

    plane: tuple[int, ...]
    top: int
    left: int
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def slices(self) -> tuple[slice, slice]:
        """Its rows and its columns."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def split(self, shape: Pair) -> Iterator["Box"]:
        """Parts of this shape, row by row. Those at the far edges are smaller."""
        for y in range(0, self.height, shape[0]):
            for x in range(0, self.width, shape[1]):
                size = min(shape[0], self.height - y), min(shape[1], self.width - x)
                yield Box(self.plane, self.top + y, self.left + x, *size)


@dataclass(frozen=True)
class BlockGrid:
    """A grid's blocks of one shape, numbered plane by plane and row by row. None is held in memory."""

    grid: Grid
    shape: Pair

    @property
    def per_axis(self) -> Pair:
        return -(-self.grid.height // self.shape[0]), -(-self.grid.width // self.shape[1])

    def __len__(self) -> int:
        return math.prod(self.grid.stack) * math.prod(self.per_axis)

    def __getitem__(self, number: int) -> Box:
        index = []
        for count in reversed((*self.grid.stack, *self.per_axis)):
            number, position = divmod(number, count)
            index.append(position)
        if number:
            raise IndexError("past the last block")
        top, left = index[1] * self.shape[0], index[0] * self.shape[1]
        size = min(self.shape[0], self.grid.height - top), min(self.shape[1], self.grid.width - left)
        return Box(tuple(index[:1:-1]), top, left, *size)

    def sizes(self) -> np.ndarray:
        """The pixels in each block."""
        sides = self.grid.height, self.grid.width
        heights, widths = (np.diff([*range(0, n, step), n]) for n, step in zip(sides, self.shape, strict=True))
        return np.tile(np.outer(heights, widths).ravel(), math.prod(self.grid.stack))


class Geometry:
    """Where an output lies in its input. Raises `ValueError` if it would be empty."""

    def __init__(self, grid: Grid, halo: Padding, border: str, region: Region = ()) -> None:
        self.input, self.halo = grid, halo
        sizes, described = grid.shape, spell(grid.shape)
        if len(region) > len(sizes):
            raise ValueError(f"--region has {len(region)} axes, but the image is {described}")
        limits = (slice(None),) * (len(sizes) - len(region)) + region
        self._ranges = [range(size)[limit] for size, limit in zip(sizes, limits, strict=True)]
        if not all(self._ranges):
            raise ValueError(f"--region lies outside this image of {described}" if region else "the image is empty")
        if border == "valid":
            self._keep_whole_windows()
        *stack, height, width = map(len, self._ranges)
        self.output = replace(grid, height=height, width=width, stack=tuple(stack))

    def _keep_whole_windows(self) -> None:
        height, width = self.input.height, self.input.width
        top, bottom, left, right = self.halo
        window = top + 1 + bottom, left + 1 + right
        if height < window[0] or width < window[1]:
            raise ValueError(
                f"the image, {height} x {width}, is smaller than the model's window of {window[0]} x {window[1]}, "
                "so --border valid leaves nothing: use --border mirror"
            )
        rows, cols = self._ranges[-2:]
        self._ranges[-2] = range(max(rows.start, top), min(rows.stop, height - bottom))
        self._ranges[-1] = range(max(cols.start, left), min(cols.stop, width - right))
        if not all(self._ranges):
            raise ValueError("--region holds no pixel with a whole window, so --border valid leaves nothing")

    def locate(self, box: Box) -> Box:
        """The input pixels that a box of results belongs to."""
        plane = tuple(axis[index] for axis, index in zip(self._ranges, box.plane, strict=False))
        return Box(plane, self._ranges[-2][box.top], self._ranges[-1][box.left], box.height, box.width)

    def surround(self, place: Box) -> tuple[slice, slice, Padding]:
        """The rows and columns to read for some input pixels, and the part of the halo that the image lacks."""
        halo = self.halo
        rows, above, below = _reach(place.top - halo[0], place.top + place.height + halo[1], self.input.height)
        cols, before, after = _reach(place.left - halo[2], place.left + place.width + halo[3], self.input.width)
        return rows, cols, (above, below, before, after)


def _reach(start: int, stop: int, size: int) -> tuple[slice, int, int]:
    return slice(max(start, 0), min(stop, size)), max(-start, 0), max(stop - size, 0)


def tile_shape(size: Pair, side: int, least_rows: int | None = None) -> Pair:
    """Even tiles of at most side x side pixels. A plane with no more stays whole, unless it is a mere strip.

    With `least_rows` they are as wide as that many rows allow, since files store their pixels row by row.
    """
    height, width = size
    longest = 8 * side  # A thinner tile would be mostly halo.
    cols = _even_part(width, min(side * side // min(height, least_rows or side, side), longest))
    return _even_part(height, min(side * side // cols, longest)), cols


def _even_part(length: int, most: int) -> int:
    return math.ceil(length / math.ceil(length / most))
