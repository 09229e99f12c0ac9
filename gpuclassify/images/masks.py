"""Lays a mask on its image: a file of the same field at any size, or the tissue that is found there."""

import numpy as np

from gpuclassify.images.base.sink import Backdrop
from gpuclassify.images.base.source import Grid, ReadOptions, Source
from gpuclassify.images.base.stretched import StretchedMask
from gpuclassify.images.thumbnail import Thumbnail
from gpuclassify.images.tissue import Tissue
from gpuclassify.storage.location import Location

MIN_SIZE_RATIO = 1.1
"""A mask that is nearer to its image's size has more likely been cropped than resized."""


def open_tissue(image: Location, options: ReadOptions, grid: Grid) -> Source:
    """The tissue of an image, as a mask on the grid of any of its levels."""
    tissue = Tissue(image, options, grid)
    down, across = grid.in_pyramid.reduction
    return StretchedMask(tissue, grid, (down / tissue.thumbnail.cell, across / tissue.thumbnail.cell))


def backdrop(image: Location, options: ReadOptions, grid: Grid, mask: Source | None) -> Backdrop:
    """An image's thumbnail, and its mask on that. Nothing is read yet."""
    thumbnail = Thumbnail(image, options, grid)

    def read_mask() -> np.ndarray | None:
        if mask is None:
            return None
        stored = mask.mask if isinstance(mask, StretchedMask) else mask
        steps = mask.steps if isinstance(mask, StretchedMask) else (1, 1)
        down, across = np.multiply(steps, thumbnail.cell) / grid.in_pyramid.reduction
        on_thumbnail = StretchedMask(stored, thumbnail.grid, (down, across))
        return on_thumbnail.read((), slice(None), slice(None))[0] != 0

    return Backdrop(thumbnail.grid.shape, thumbnail.cell, lambda: thumbnail.read()[0], read_mask)


def laid_on(mask: Source, grid: Grid) -> Source:
    """A mask on an image's grid, if it has the proportions of that one's finest level. Any other is left as it is."""
    own = mask.grid.height, mask.grid.width
    pyramid = grid.in_pyramid
    if own == (grid.height, grid.width) or not _is_same_field(own, pyramid.finest):
        return mask
    down, across = np.multiply(pyramid.reduction, own) / pyramid.finest
    stretched = StretchedMask(mask, grid, (down, across))
    stretched.recorded = {**mask.recorded, "size": "x".join(map(str, own))}
    return stretched


def _is_same_field(mask: tuple[int, int], image: tuple[int, int]) -> bool:
    """Whether one size can be the other's, resized with each side rounded either way."""
    small, large = sorted((mask, image))
    skew = abs(small[0] * large[1] - small[1] * large[0])
    return mask == image or (skew < sum(large) and max(large) >= MIN_SIZE_RATIO * max(small))
