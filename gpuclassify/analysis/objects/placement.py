"""Where the pixels of a label image lie in the image that it was made from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuclassify.analysis.objects.canvas import BLOCKS
from gpuclassify.box import Box, Triple, triple
from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import Grid, Source
from gpuclassify.images.base.stored import format_shape
from gpuclassify.pipeline.tiles.frame import Frame
from gpuclassify.pipeline.tiles.geometry import parse_region
from gpuclassify.storage.location import Location

UNNAMED = "?"


@dataclass(frozen=True)
class InputAxis:
    """The positions that the labels have along one axis of their input."""

    letter: str
    start: int
    step: int
    count: int
    size: int | None
    """The input's size, if it is known."""
    stop: int | None = None
    """Otherwise, where `--region` ended."""

    def fits(self, size: int) -> bool:
        """Whether the input can have had this size."""
        if self.size is not None:
            return size == self.size
        return len(range(size)[self.start : self.stop : self.step]) == self.count

    def locate(self, start: int, count: int) -> slice:
        """The input's pixels from the first to the last of some positions of the labels."""
        first = self.start + start * self.step
        return slice(first, first + (count - 1) * self.step + 1)


class Placement:
    """Labels lie on their input pixel for pixel, unless `--region`, `--stride` or `--border valid` has cut them."""

    def __init__(self, path: Location, frame: Frame, record: Mapping[str, Any]) -> None:
        self._path = path
        self._frame = frame
        self.doubt = None
        """What a record without a placement leaves open."""

        grid = frame.grid
        settings = record.get("settings", {})
        is_strided = settings.get("stride", 1) > 1
        is_valid = settings.get("border") == "valid"
        self._has_unknown_start = is_valid and "placement" not in record
        if "placement" in record:
            self._axes = _recorded_axes(record["placement"])
        elif settings.get("region") or is_strided or is_valid:
            self._axes = _axes_from_settings(grid, settings)
            if is_valid or (is_strided and grid.stack):
                self.doubt = (
                    "its record does not say which of its input's pixels it covers, so positions may count from "
                    "its own corner: to place it, make it again with `classify --overwrite`"
                )
        else:
            sides = zip(grid.axes + "YX", grid.shape, strict=True)
            self._axes = [InputAxis(letter, 0, 1, size, size) for letter, size in sides]

        # A file has no stack axis of size 1, and may store the others in another order.
        long_axes = [number for number, axis in enumerate(self._axes[:-2]) if axis.count > 1]
        self._stack_axes = self._in_order_of(grid, long_axes)
        """The input's axis for each stack axis of the labels."""
        shape = tuple(self._axes[number].count for number in (*self._stack_axes, -2, -1))
        if shape != grid.shape:
            raise ImageError(path, f"it is {format_shape(grid.shape)}, but it was written as {format_shape(shape)}")

        self._depth_axis = None if frame.depth_axis is None else self._stack_axes[frame.depth_axis]
        depth = InputAxis("Z", 0, 1, 1, 1) if self._depth_axis is None else self._axes[self._depth_axis]
        self.start: Triple = triple(axis.start for axis in (depth, *self._axes[-2:]))
        self.steps: Triple = triple(axis.step for axis in (depth, *self._axes[-2:]))

    def _in_order_of(self, grid: Grid, axes: list[int]) -> list[int]:
        """Some of the input's stack axes, in a grid's order if that has the same letters."""
        by_letter = {self._axes[number].letter: number for number in axes}
        if len(by_letter) == len(axes) and sorted(by_letter) == sorted(grid.axes):
            return [by_letter[letter] for letter in grid.axes]
        return axes

    @property
    def input_grid(self) -> Grid:
        """The input's shape and axes. Where its size is not known, that of the labels stands in."""
        *stack, height, width = (axis.size or axis.count for axis in self._axes)
        letters = "".join(axis.letter for axis in self._axes[:-2])
        return replace(self._frame.grid, height=height, width=width, stack=tuple(stack), axes=letters)

    def in_input(self, points: np.ndarray) -> np.ndarray:
        """Points (..., 3) of the labels, in the input's pixels."""
        return points * self.steps + self.start

    def _plane(self, index: tuple[int, ...]) -> list[int]:
        """The input's plane where the plane or volume with this `Box.index` starts."""
        plane = [axis.start for axis in self._axes[:-2]]
        looped_axes = [number for number in self._stack_axes if number != self._depth_axis]
        for number, position in zip(looped_axes, index, strict=True):
            plane[number] += position * self._axes[number].step
        return plane

    def position(self, index: tuple[int, ...]) -> list[tuple[str, int]]:
        """The letter of each of the input's axes that is not measured along, and a `Box.index`'s place on it."""
        letters = [axis.letter for axis in self._axes[:-2]]
        for number, letter in zip(self._stack_axes, self._frame.grid.axes, strict=True):
            letters[number] = letter
        return [
            (letters[number].lower(), position)
            for number, position in enumerate(self._plane(index))
            if number != self._depth_axis and letters[number] != UNNAMED
        ]

    def check_fit(self, source: Source, may_be_flat: bool = False) -> None:
        """Refuse an image that does not lie on the input. A mask `may_be_flat`, with one plane for all."""
        if self._has_unknown_start:
            raise ImageError(self._path, f"it cannot be laid on {source.path}: {self.doubt}")

        grid = source.grid
        directions = [space and space.directions for space in (self._frame.grid.space, grid.space)]
        if all(directions) and directions[0] != directions[1]:
            raise ImageError(self._path, f"its orientation is {directions[0]}, but {source.path} has {directions[1]}")

        stack_axes = [] if may_be_flat and not grid.stack else list(range(len(self._axes) - 2))
        axes = [self._axes[number] for number in (*self._in_order_of(grid, stack_axes), -2, -1)]
        if len(axes) == len(grid.shape) and all(map(InputAxis.fits, axes, grid.shape)):
            return

        input_shape = self.input_grid.shape
        relation = "is" if input_shape == self._frame.grid.shape else "was made from an image of"
        cause = f"it {relation} {format_shape(input_shape)}, but {source.path} is {format_shape(grid.shape)}"
        raise ImageError(self._path, f"{cause}; {self.doubt}" if self.doubt else cause)

    def read(self, source: Source, box: Box) -> np.ndarray:
        """The (channel, z, y, x) under a box of the labels, from an image that has passed `check_fit`."""
        pixels = np.empty((source.channels, *box.shape), source.dtype)
        block = BLOCKS[2 if self._depth_axis is None else 3]
        part_shape = triple(math.ceil(side / step) for side, step in zip(block, self.steps, strict=True))
        for part in box.split(part_shape):
            pixels[:, *part.within(box)] = self._read_part(source, part)
        return pixels

    def _read_part(self, source: Source, box: Box) -> np.ndarray:
        rows = self._axes[-2].locate(box.start[1], box.shape[1])
        cols = self._axes[-1].locate(box.start[2], box.shape[2])
        plane: list[int | slice] = list(self._plane(box.index))
        if self._depth_axis is not None:
            plane[self._depth_axis] = self._axes[self._depth_axis].locate(box.start[0], box.shape[0])

        stack_axes = self._in_order_of(source.grid, list(range(len(source.grid.stack))))
        pixels = source.read(tuple(plane[number] for number in stack_axes), rows, cols)
        if pixels.ndim == 3:
            pixels = pixels[:, None]
        depth_step, row_step, col_step = self.steps
        return pixels[:, ::depth_step, ::row_step, ::col_step]


def _recorded_axes(placement: Mapping[str, Any]) -> list[InputAxis]:
    columns = (placement[key] for key in ("axes", "start", "step", "shape", "input_shape"))
    return [InputAxis(*values) for values in zip(*columns, strict=True)]


def _axes_from_settings(grid: Grid, settings: Mapping[str, Any]) -> list[InputAxis]:
    """The input's axes as far as `--region` and `--stride` tell them."""
    limits = list(parse_region(settings.get("region") or ":,:"))
    axes = []
    for letter, count in ("X", grid.width), ("Y", grid.height):
        limit = limits.pop()
        axes.append(InputAxis(letter, limit.start, settings.get("stride", 1), count, None, limit.stop))

    stack = list(zip(grid.axes, grid.stack, strict=True))
    while limits or stack:
        limit = limits.pop() if limits else slice(0, None)
        is_one_plane = limit.stop == limit.start + 1 or not stack
        letter, count = (UNNAMED, 1) if is_one_plane else stack.pop()
        axes.append(InputAxis(letter, limit.start, 1, count, None, limit.stop))
    return axes[::-1]
