"""A mask that lies on an image of another size."""

from dataclasses import replace

import numpy as np

from gpuclassify.images.base.source import Grid, Source
from gpuclassify.images.base.stored import PART_PIXELS


class StretchedMask(Source):
    """A mask on another grid of the same field. Each pixel takes the value that lies under its centre.

    Unlike other sources, it reads slices that have a step.
    """

    def __init__(self, mask: Source, grid: Grid, steps: tuple[float, float]) -> None:
        """`steps` are the mask's pixels for each of the grid's, along Y and X."""
        self.mask = mask
        self.steps = steps
        self.grid = replace(mask.grid, height=grid.height, width=grid.width)
        self.path = mask.path
        self.files = mask.files
        self.channels = 1
        self.dtype = mask.dtype
        self.chunk = 1, grid.width
        self.recorded = mask.recorded

    def read(self, plane: tuple[int | slice, ...], rows: slice, cols: slice) -> np.ndarray:
        mask_rows = _under_centres(rows, self.grid.height, self.steps[0], self.mask.grid.height)
        mask_cols = _under_centres(cols, self.grid.width, self.steps[1], self.mask.grid.width)
        wanted_cols = slice(int(mask_cols[0]), int(mask_cols[-1]) + 1)

        strip_numbers = (mask_rows - mask_rows[0]) * (wanted_cols.stop - wanted_cols.start) // PART_PIXELS
        strips = []
        for strip in np.split(mask_rows, np.flatnonzero(np.diff(strip_numbers)) + 1):
            values = self.mask.read(plane, slice(int(strip[0]), int(strip[-1]) + 1), wanted_cols)
            strips.append(values.take(mask_cols - mask_cols[0], -1).take(strip - strip[0], -2))
        return strips[0] if len(strips) == 1 else np.concatenate(strips, -2)

    def close(self) -> None:
        self.mask.close()


def _under_centres(span: slice, length: int, step: float, mask_length: int) -> np.ndarray:
    centres = np.arange(*span.indices(length)) + 0.5
    return np.minimum((centres * step).astype(np.int64), mask_length - 1)
