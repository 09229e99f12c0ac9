"""The one way from an open image to its results: cut it into tiles that fit, then read and classify each."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.engines.base.interface import Engine, Tile
from gpuclassify.pipeline.tiles.geometry import tile_shape
from gpuclassify.pipeline.tiles.mask import Mask
from gpuclassify.pipeline.tiles.products import Products
from gpuclassify.pipeline.tiles.reader import TileReader

ROWS_PER_WINDOW = 16
"""Tiles are at least this many windows tall, where memory allows, so that little of them is halo."""
MASKED_SIDE = 512
"""Under a mask tiles are small, so that many are empty."""


def fitting(engine: Engine, shape: Triple) -> Triple:
    """The shape, with its longest side halved until the engine has room for it."""
    while not engine.fits(shape) and max(shape) > 1:
        depth, rows, cols = shape
        shape = (depth, -(-rows // 2), cols) if rows > cols else (depth, rows, -(-cols // 2))
    return shape


class TileLoop:
    """Classifies the tiles of one image. Thread-safe."""

    def __init__(self, engine: Engine, reader: TileReader, products: Products, mask: Mask | None = None) -> None:
        self._engine, self.reader, self._products, self._mask = engine, reader, products, mask

    def cut(self, box: Box, tile_bytes: int, side: int | None = None) -> Iterator[Box]:
        """The tiles of a box of results. Each takes about `tile_bytes` of host memory, unless a side is given."""
        model, source, (_, rows, cols) = self._engine.model, self.reader.source, box.shape
        per_pixel = 2 * source.channels * source.dtype.itemsize + self._products.bytes_per_pixel(model)
        most = min(self._engine.tile_side, max(math.isqrt(tile_bytes // per_pixel), 1))
        if side:
            rows, cols = min(side, rows), min(side, cols)
        elif self._mask:
            rows, cols = tile_shape((rows, cols), min(most, MASKED_SIDE))
        else:
            rows, cols = tile_shape((rows, cols), most, ROWS_PER_WINDOW * model.footprint.least[1])
        return box.split(fitting(self._engine, (1, rows, cols)))

    def classify(self, box: Box) -> tuple[list[np.ndarray] | None, Counter[str]]:
        """(band, z, y, x) for each product, or None if the mask leaves nothing, and the seconds of each stage."""
        place, outside, start = self.reader.geometry.locate(box), None, time.perf_counter()
        if self._mask and (outside := self._mask.outside(place)).all():
            return None, Counter()
        masked = time.perf_counter()
        around = self.reader.geometry.surround(place)
        scaling = self.reader.scaling(around)
        measured = time.perf_counter()
        tile = Tile(self.reader.read(around), around, place, self._products.votes(self._engine.model, place), scaling)
        seconds = Counter({"read": time.perf_counter() - measured + masked - start, "normalise": measured - masked})
        arrays, result = self._products.compute(self._engine, tile)
        self.reader.examine(place, tile.pixels, result.scaling)
        seconds.update(result.seconds)
        return [array * ~outside for array in arrays] if outside is not None and outside.any() else arrays, seconds

    def results(self, boxes: Iterator[Box]) -> Iterator[tuple[Box, list[np.ndarray]]]:
        """The tiles' products in order, from as many threads as keep the engine busy."""
        with ThreadPoolExecutor(self._engine.concurrency) as threads:
            while batch := list(islice(boxes, 4 * self._engine.concurrency)):
                for box, (arrays, _) in zip(batch, threads.map(self.classify, batch), strict=True):
                    yield box, arrays or []
