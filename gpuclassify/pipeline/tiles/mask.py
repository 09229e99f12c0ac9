"""An image that says which pixels to classify. Results are 0 wherever it is 0."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuclassify.box import Box
from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import Grid, ReadOptions
from gpuclassify.images.base.stored import spell
from gpuclassify.images.read import open_source
from gpuclassify.pipeline.tiles.geometry import read_box


class Mask:
    """An open mask. It has a plane for each of the input's, or a single one for all."""

    def __init__(self, path: Path, image: Path, grid: Grid) -> None:
        self.source = open_source(path, ReadOptions(), 1)
        own = self.source.grid
        if (own.height, own.width) != (grid.height, grid.width) or own.stack not in ((), grid.stack):
            self.source.close()
            raise ImageError(image, f"the image is {spell(grid.shape)}, but the mask {path} is {spell(own.shape)}")

    def outside(self, place: Box) -> np.ndarray:
        """Whether each of these input pixels is left out."""
        return read_box(self.source, place if self.source.grid.stack else replace(place, index=()))[0] == 0


def mask_files(path: Path) -> list[Path]:
    """Raises `ImageError` if the mask cannot be read: better once than for every input."""
    with open_source(path, ReadOptions(), 1) as source:
        return [file.absolute() for file in source.files]
