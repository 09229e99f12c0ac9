"""Shares a sheath out among the objects that it surrounds, by AxonDeepSeg's watershed.

A block is flooded within a window around it. The window's border floods too, in place of all that may lie beyond it,
and sooner than any of that could. So what it does not reach is as on the whole image. The rest gets a larger window.
"""

from contextlib import ExitStack

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from gpuclassify.analysis.objects.canvas import BinaryMask, Canvas
from gpuclassify.analysis.objects.components import Objects
from gpuclassify.box import Box
from gpuclassify.errors import GpuClassifyError

MAX_WINDOW_PIXELS = 2**26
UNSETTLED = -1
"""The owner of a pixel whose object may lie beyond the window."""
TIE_BREAK = 1e-11
"""Of seeds at one depth, the lower number floods first. The watershed's own order would depend on the window."""


class SheathOwners:
    """The number of the object that each sheath pixel belongs to, and 0 for all other pixels."""

    def __init__(self, objects: Objects, sheath: BinaryMask, opened: ExitStack) -> None:
        self._objects = objects
        self._sheath = sheath
        self._settled = Canvas(objects.space, np.int64, opened)
        """Owners, less `UNSETTLED`, from the enlarged windows. So a long fibre is not flooded again for each block."""

    def __getitem__(self, block: Box) -> np.ndarray:
        space = self._objects.space
        is_sheath = self._sheath(block) & (self._objects[block] == 0)
        owners = np.where(is_sheath, self._settled[block] + UNSETTLED, 0)
        first_margin = max(space.block[2] // 16, 2)
        margin = first_margin
        while bounds := ndimage.find_objects((owners == UNSETTLED).view(np.uint8)):
            (slices,) = bounds
            starts = [side.start for side in slices]
            stops = [side.stop for side in slices]
            part = block.between(np.add(block.start, starts), np.add(block.start, stops))
            window = space.around(part, margin)
            if window.pixels > MAX_WINDOW_PIXELS:
                remedy = "leave out --sheath, or give --planes" if space.axes == 3 else "leave out --sheath"
                raise GpuClassifyError(
                    f"an object or its sheath near x = {part.start[2]}, y = {part.start[1]} spreads over more than "
                    f"{MAX_WINDOW_PIXELS:,} pixels: {remedy}"
                )

            flooded = _flood(self._objects, self._sheath, window)
            if margin > first_margin:
                self._settled[window] = np.maximum(self._settled[window], flooded - UNSETTLED)
            part_owners = owners[slices]
            np.copyto(part_owners, flooded[part.within(window)], where=part_owners == UNSETTLED)
            margin *= 2
        return owners


def _flood(objects: Objects, sheath: BinaryMask, window: Box) -> np.ndarray:
    """The owner of each pixel in a window, or `UNSETTLED` where the flood from its border arrives first."""
    space = objects.space
    numbers = objects[window]
    is_fibre = (numbers > 0) | sheath(window)
    is_cut_off = np.isin(numbers, numbers[space.border(window, 2)]) & (numbers > 0)
    numbers[is_cut_off] = 0
    whole_objects = np.unique(numbers[numbers > 0])
    count = len(whole_objects)

    squeeze = (0,) * (3 - space.axes)  # The libraries are quicker on a plane without its depth of 1.
    heights = -ndimage.distance_transform_edt(numbers[squeeze] > 0).reshape(window.shape)
    centres = objects.centroids[whole_objects - 1].astype(int) - window.start
    seeds = _seeds(whole_objects, centres, numbers, heights)
    markers = np.zeros(window.shape, np.int32)
    markers[seeds] = np.arange(1, count + 1)
    heights[seeds] -= TIE_BREAK * np.arange(count, 0, -1)

    # One more marker, the lowest of all, stands for whatever lies beyond the window.
    is_outer = is_cut_off | (space.border(window) & is_fibre)
    markers[is_outer] = count + 1
    heights[is_outer] = heights.min() - 1

    basins = watershed(heights[squeeze], markers[squeeze], mask=is_fibre[squeeze]).reshape(window.shape)
    owner_of_basin = np.array([0, *whole_objects, UNSETTLED])
    return owner_of_basin[basins]


def _seeds(
    objects: np.ndarray, centres: np.ndarray, numbers: np.ndarray, heights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each object's centre or, if it bends around that, the first of its deepest pixels."""
    bent = np.flatnonzero(numbers[tuple(centres.T)] != objects)
    if len(bent):
        pixels = np.flatnonzero(np.isin(numbers, objects[bent]))
        deepest_first = pixels[np.argsort(heights.ravel()[pixels], kind="stable")]
        _, first_of_object = np.unique(numbers.ravel()[deepest_first], return_index=True)
        centres[bent] = np.transpose(np.unravel_index(deepest_first[first_of_object], numbers.shape))
    return tuple(centres.T)
