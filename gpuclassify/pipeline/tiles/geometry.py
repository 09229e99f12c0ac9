"""Which pixels get a result, and how they are cut into tiles with exact halos."""

import math
import re
from dataclasses import replace

from gpuclassify.box import Box, Halo
from gpuclassify.errors import UsageError
from gpuclassify.images.base.source import Grid
from gpuclassify.images.base.stored import spell
from gpuclassify.model.layers import Pair
from gpuclassify.pipeline.tiles.frame import Frame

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


class Geometry:
    """Where an output lies in its input. Raises `UsageError` if it would be empty."""

    def __init__(self, grid: Grid, halo: Halo, border: str, region: Region = ()) -> None:
        self.input, self.halo = Frame(grid), halo
        sizes, described = grid.shape, spell(grid.shape)
        if len(region) > len(sizes):
            raise UsageError(f"--region has {len(region)} axes, but the image is {described}")
        limits = (slice(None),) * (len(sizes) - len(region)) + region
        self._ranges = [range(size)[limit] for size, limit in zip(sizes, limits, strict=True)]
        if not all(self._ranges):
            raise UsageError(f"--region lies outside this image of {described}" if region else "the image is empty")
        if border == "valid":
            self._keep_whole_windows()
        *stack, height, width = map(len, self._ranges)
        self.output = Frame(replace(grid, height=height, width=width, stack=tuple(stack)))

    def _keep_whole_windows(self) -> None:
        _, height, width = self.input.extent.shape
        (_, top, left), (_, bottom, right) = self.halo
        window = top + 1 + bottom, left + 1 + right
        if height < window[0] or width < window[1]:
            raise UsageError(
                f"the image, {height} x {width}, is smaller than the model's window of {window[0]} x {window[1]}, "
                "so --border valid leaves nothing: use --border mirror"
            )
        rows, cols = self._ranges[-2:]
        self._ranges[-2] = range(max(rows.start, top), min(rows.stop, height - bottom))
        self._ranges[-1] = range(max(cols.start, left), min(cols.stop, width - right))
        if not all(self._ranges):
            raise UsageError("--region holds no pixel with a whole window, so --border valid leaves nothing")

    def locate(self, box: Box) -> Box:
        """The input pixels that a box of results belongs to."""
        index = tuple(axis[at] for axis, at in zip(self._ranges, box.index, strict=False))
        return Box((0, self._ranges[-2][box.start[1]], self._ranges[-1][box.start[2]]), box.shape, index)

    def surround(self, place: Box) -> Box:
        """The pixels to read for some input pixels: those, and as much of their halo as the image has."""
        return place.grow(self.halo).intersect(self.input.extent)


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
