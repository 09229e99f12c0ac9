"""An input near its working size: the coarsest level of its pyramid that is fine enough, resampled for `--patches`."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpuclassify.images.base.source import DerivedSource, Grid, ReadOptions, Source
from gpuclassify.images.base.stretched import StretchedMask
from gpuclassify.images.read import open_source
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.pipeline.tiles.scale.factors import taps

TOLERANCE = 0.01
"""The share by which a pixel may miss the working size, to spare resampling. Scanners differ by as much."""
PART_PIXELS = 2**22

Steps = tuple[float, float]
"""The pixels of one image for each of another's, along Y and X."""


def open_working_image(
    source: Source, whole: Geometry, options: ReadOptions, for_patches: bool, opened: ExitStack
) -> Source:
    """The level of an input that suits the working size. It takes the place of the `source` in `opened`.

    `whole` is the geometry of all of the `source`, which `options` have opened.
    """
    down, across = (1 / factor for factor in whole.scale.factors[1:])
    pyramid = source.grid.in_pyramid
    is_named = (options.dataset or "").strip("/") in pyramid.datasets or pyramid.reduction != (1, 1)
    level = 0 if is_named else pyramid.coarsest_level(min(down, across) * (1 + TOLERANCE))
    reduction = pyramid.levels[level]
    if level:
        opened.close()
        options = options.at_level(pyramid, level)
        source = opened.enter_context(open_source(source.path, options, whole.model.channels))
        source.notices += (f"level {options.dataset} is read, {reduction:.3g} times coarser than the finest",)
    if not for_patches:
        return WorkingImage(source, (1, 1), whole.input.grid, options.dataset) if level else source

    _, height, width = whole.model.footprint.min_input
    steps = _settle_step(down / reduction, height), _settle_step(across / reduction, width)
    return WorkingImage(source, steps, whole.input.grid, options.dataset)


def _settle_step(step: float, window: int) -> float:
    """A step within `TOLERANCE` that needs no resampling, or else makes a patch a whole number of stored pixels."""
    for candidate in (1.0, round(step * window) / window):
        if abs(candidate / step - 1) <= TOLERANCE:
            return candidate
    return step


class WorkingImage(DerivedSource):
    """An open level of an input, with `steps` of its pixels to each one. Pixels that do not fit whole are left out."""

    def __init__(self, level: Source, steps: Steps, input_grid: Grid, dataset: str | None) -> None:
        """`input_grid` is that of the image that the options refer to, and `dataset` names the level."""
        self._steps = steps
        self._is_resampled = steps != (1, 1)

        pyramid = level.grid.in_pyramid
        down, across = np.multiply(pyramid.reduction, steps).tolist()
        self._input_steps = np.divide((down, across), input_grid.in_pyramid.reduction).tolist()
        """The input's pixels for each of these, along Y and X."""
        by_axis = dict(zip("YX", self._input_steps, strict=True))
        grid = replace(
            level.grid,
            height=max(math.floor(level.grid.height / steps[0]), 1),
            width=max(math.floor(level.grid.width / steps[1]), 1),
            spacing={axis: size * by_axis.get(axis, 1) for axis, size in input_grid.spacing.items()},
            model_spacing={axis: size * by_axis.get(axis, 1) for axis, size in input_grid.model_spacing.items()},
            origin={axis: start / by_axis.get(axis, 1) for axis, start in input_grid.origin.items()},
            pyramid=pyramid._replace(reduction=(down, across)),
        )
        super().__init__(level, grid)
        self.recorded = {**level.recorded, "dataset": dataset}
        if self._is_resampled:
            self.grid = replace(self.grid, blank=(), space=None)
            self.recorded["resampled_by"] = "x".join(f"{step:.12g}" for step in steps)
            self.chunk_cache = None

    def locate(self, region: tuple[slice, ...]) -> tuple[slice, ...]:
        """A `--region`, which counts the input's pixels, in this image's."""
        if not region:
            return region
        plane = [
            slice(round(span.start / step), span.stop and round(span.stop / step))
            for span, step in zip(region[-2:], self._input_steps, strict=True)
        ]
        return *region[:-2], *plane

    @cached_property
    def specimen(self) -> Source | None:
        marks = self.original.specimen
        return StretchedMask(marks, self.grid, self._steps) if marks and self._is_resampled else marks

    def read(self, plane: tuple[int | slice, ...], rows: slice, cols: slice) -> np.ndarray:
        if not self._is_resampled:
            return self.original.read(plane, rows, cols)

        wanted_rows = range(self.grid.height)[rows]
        wanted_cols = range(self.grid.width)[cols]
        level_cols, across = _weights(wanted_cols, self.original.grid.width, self._steps[1])
        pixels = np.empty((self.channels, len(wanted_rows), len(wanted_cols)), self.dtype)
        strip = math.ceil(PART_PIXELS / across.shape[1] / max(self._steps[0], 1))
        for first in range(0, len(wanted_rows), strip):
            level_rows, down = _weights(wanted_rows[first : first + strip], self.original.grid.height, self._steps[0])
            for channel, stored in enumerate(self.original.read(plane, level_rows, level_cols)):
                values = (across @ (down @ stored).T).T
                pixels[channel, first : first + strip] = values if self.dtype.kind == "f" else np.floor(values + 0.5)
        return pixels


def _weights(positions: range, length: int, step: float) -> tuple[slice, Any]:
    """The stored pixels that some positions are made from, and the matrix that does it."""
    from scipy.sparse import csr_array

    indices, weights = taps(np.array(positions), length, length / step, None)
    first = int(indices.min())
    row_starts = np.arange(0, indices.size + 1, indices.shape[1])
    return slice(first, int(indices.max()) + 1), csr_array((weights.ravel(), indices.ravel() - first, row_starts))
