"""An image that says which pixels to classify. Results are 0 wherever it is 0."""

from pathlib import Path

import numpy as np

from gpuclassify.box import Box
from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import spell
from gpuclassify.images.read import open_source
from gpuclassify.pipeline.tiles.frame import Frame


class Mask:
    """An open mask. It has a plane for each of the input's, or a single one for all."""

    def __init__(self, path: Path, image: Path, frame: Frame) -> None:
        self._frame, grid = frame, frame.grid
        self.source = open_source(path, ReadOptions(), 1)
        own = self.source.grid
        if (own.height, own.width) != (grid.height, grid.width) or own.stack not in ((), grid.stack):
            self.source.close()
            raise ImageError(image, f"the image is {spell(grid.shape)}, but the mask {path} is {spell(own.shape)}")

    def outside(self, place: Box) -> np.ndarray:
        """Whether each of these input pixels is left out."""
        if self.source.grid.stack:
            return self._frame.read(self.source, place)[0] == 0
        return np.broadcast_to(self.source.read((), *place.within(self._frame.extent)[1:]) == 0, place.shape)


def mask_files(path: Path) -> list[Path]:
    """Raises `ImageError` if the mask cannot be read: better once than for every input."""
    with open_source(path, ReadOptions(), 1) as source:
        return [file.absolute() for file in source.files]
