"""Images in memory, and readers of them."""

from pathlib import Path
from types import SimpleNamespace

from gpuclassify.images.base.source import Grid, Source
from gpuclassify.model.normalization import Normalization
from gpuclassify.pipeline.tiles.frame import Frame
from gpuclassify.pipeline.tiles.reader import TileReader


class InMemory(Source):
    """Of (channel, [z,] y, x)."""

    path = Path("a.tif")

    def __init__(self, pixels, chunk=(1, 1), chunk_planes=()):
        self.pixels, self.chunk, self.chunk_planes, self.reads = pixels, chunk, chunk_planes, []
        self.channels, *stack, height, width = pixels.shape
        self.grid, self.dtype = Grid(height, width, tuple(stack), "Z" * len(stack)), pixels.dtype

    def read(self, plane, rows, cols):
        self.reads.append((rows, cols))
        return self.pixels[:, *plane, rows, cols].copy()

    def close(self):
        pass


def reader_of(source, recipe, depth_axis=None, **options):
    frame = Frame(source.grid, depth_axis)
    return TileReader(source, SimpleNamespace(input=frame, output=frame), Normalization.parse(recipe), **options)
