"""An image that says which pixels to classify. Results are 0 wherever it is 0."""

import logging
import os
from pathlib import Path

import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import Grid, ReadOptions, Source
from gpuclassify.images.base.stored import format_shape
from gpuclassify.images.base.stretched import StretchedMask
from gpuclassify.images.masks import laid_on, open_tissue
from gpuclassify.images.read import open_labels
from gpuclassify.pipeline.tiles.frame import Frame
from gpuclassify.storage.location import Location

log = logging.getLogger(__name__)

EVERY_PIXEL = (1, 1, 1)


class Mask:
    """An open mask. It has a plane for each of the input's, or a single one for all."""

    def __init__(self, path: Path, image: Location, frame: Frame, dataset: str | None = None) -> None:
        self._frame = frame
        grid = frame.grid
        self.source = laid_on(open_labels(path, ReadOptions(dataset, stack=True), grid, is_mask=True), grid)
        if misfit := _misfit(self.source.grid, grid):
            self.source.close()
            image_form, mask_form = misfit
            raise ImageError(image, f"the image is {image_form}, but the mask {path} is {mask_form}")

    def prepare(self) -> None:
        """Do now what would hold up the first tile."""

    @property
    def coarse(self) -> "Mask | None":
        """A mask that holds this one and is quick to read, as a thumbnail's is. None if there is no such."""
        return self if isinstance(self.source, StretchedMask) else None

    def outside(self, place: Box, steps: Triple = EVERY_PIXEL) -> np.ndarray:
        """Whether each of these input pixels is left out, or each of those that are `steps` apart."""
        depth_step, row_step, col_step = steps
        if self.source.grid.stack:
            return self._frame.read(self.source, place)[0, ::depth_step, ::row_step, ::col_step] == 0

        _, rows, cols = place.within(self._frame.extent)
        if isinstance(self.source, StretchedMask):  # It need not make the pixels in between.
            plane = self.source.read((), slice(rows.start, rows.stop, row_step), slice(cols.start, cols.stop, col_step))
        else:
            plane = self.source.read((), rows, cols)[:, ::row_step, ::col_step]
        return np.broadcast_to(plane == 0, (place.shape[0], *plane.shape[1:]))[::depth_step]


class TissueMask(Mask):
    """The tissue that is found on a slide's thumbnail."""

    def __init__(self, image: Location, options: ReadOptions, frame: Frame) -> None:
        self._frame = frame
        self.source = open_tissue(image, options, frame.grid)

    def prepare(self) -> None:
        self.source.read((), slice(0, 1), slice(0, 1))


class _Specimen(Mask):
    """The pixels that an image's file does not mark as no specimen, and that any other mask leaves."""

    def __init__(self, marks: Source, frame: Frame, other: Mask | None) -> None:
        self.source = marks
        self._frame = frame
        self._other = other

    def prepare(self) -> None:
        if self._other:
            self._other.prepare()

    @property
    def coarse(self) -> Mask | None:
        return self._other.coarse if self._other else None

    def outside(self, place: Box, steps: Triple = EVERY_PIXEL) -> np.ndarray:
        if self._other is None:
            return super().outside(place, steps)
        outside = self._other.outside(place, steps)
        if outside.all():  # The marks may have to be decoded.
            return outside
        return outside | super().outside(place, steps)


def within_specimen(image: Source, frame: Frame, mask: Mask | None) -> Mask | None:
    """A mask that also leaves out what the image's file marks as no specimen. None leaves out nothing."""
    return mask if image.specimen is None else _Specimen(image.specimen, frame, mask)


def _misfit(mask: Grid, image: Grid) -> tuple[str, str] | None:
    """The image's and the mask's shapes, or the order of their axes, if these differ."""
    if mask.shape not in (image.shape, image.shape[-2:]):
        return format_shape((*image.stack, *image.in_pyramid.finest)), format_shape(mask.shape)
    if mask.axes != image.axes and sorted(mask.axes) == sorted(image.axes):
        return f"{image.axes}YX", f"{mask.axes}YX"
    return None


def finds_tissue(mask: Path | None) -> bool:
    """Whether `--mask` is the word, and names no file or folder."""
    return mask == Path("tissue") and not os.path.lexists(mask)


def mask_files(path: Path, dataset: str | None = None) -> list[Path]:
    """The files of a mask. Its notices are logged, and its `ImageError` raised: better once than for every input."""
    with open_labels(path, ReadOptions(dataset, stack=True), is_mask=True) as source:
        for notice in source.notices:
            log.warning("%s: %s", path, notice)
        return [file.absolute() for file in source.files if isinstance(file, Path)]
