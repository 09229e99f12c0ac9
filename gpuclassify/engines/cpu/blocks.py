"""Spreads a tile over the cores, in blocks that depend on the model and the tile alone.

Each block's matrix products run on one thread. That keeps every core busy during the copies and maxima too, and it
makes the results the same, bit for bit, on any number of cores.
"""

import math
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numpy as np

from gpuclassify.engines.base.host import HostEngine
from gpuclassify.engines.base.interface import EngineInfo
from gpuclassify.engines.base.pixels import NOT_FINITE
from gpuclassify.engines.cpu.blas import blas, one_thread
from gpuclassify.engines.cpu.machine import usable_cores
from gpuclassify.errors import GpuClassifyError
from gpuclassify.model.layers import Pair
from gpuclassify.model.network import Model

TILE_FLOPS = 6e10
"""About a second's work for one core."""
TILE_VALUES = 1 << 23
"""The most probabilities in a tile of the suggested size."""


def _split(length: int, most: int) -> list[Pair]:
    """The fewest spans of at most this length, about equal, and where possible of whole vectors of 16."""
    even = length / math.ceil(length / most)
    return list(pairwise([*range(0, length, min(16 * math.ceil(even / 16), most)), length]))


class BlockEngine(HostEngine):
    """An engine on the CPU that classifies one block of windows on each core."""

    model: Model
    activated = True

    def __init__(self, model: Model, name: str, flops_per_pixel: int) -> None:
        self.model = model
        self.concurrency = usable_cores()
        versions = {pool["internal_api"]: f"{pool['version']}" for pool in blas().info()}
        self.info = EngineInfo("cpu", name, "fp32", versions=versions)
        pixels = min(TILE_FLOPS / max(flops_per_pixel, 1), TILE_VALUES / model.classes)
        self.tile_side = min(max(2 ** round(math.log2(pixels) / 2), 16), 1024)
        self._threads = ThreadPoolExecutor(self.concurrency, "gpuclassify-cpu")

    @abstractmethod
    def block_shape(self, cols: int, step: int) -> Pair:
        """The most rows and columns of results in a block, for a tile with this many columns of them."""

    @abstractmethod
    def evaluate_block(self, image: np.ndarray, results: np.ndarray, step: int) -> None:
        """Fill (class, y, x) from the (channel, y, x) that holds exactly their windows, which are `step` apart."""

    def scores(self, image: np.ndarray, step: int) -> np.ndarray:
        return self.evaluate(image[:, 0], step)[:, None]

    def evaluate(self, image: np.ndarray, step: int = 1) -> np.ndarray:
        """Float32 (class, y, x) for every `step`-th whole window of a normalised float32 (channel, y, x)."""
        height, width = self.model.window
        rows, cols = (image.shape[1] - height) // step + 1, (image.shape[2] - width) // step + 1
        results = np.empty((self.model.classes, rows, cols), np.float32)

        def work(block: tuple[Pair, Pair]) -> None:
            (top, bottom), (left, right) = block
            pixels = image[:, top * step : (bottom - 1) * step + height, left * step : (right - 1) * step + width]
            with np.errstate(over="ignore", invalid="ignore"):
                self.evaluate_block(pixels, results[:, top:bottom, left:right], step)

        blocks = product(*map(_split, (rows, cols), self.block_shape(cols, step)))
        with one_thread:
            list(self._threads.map(work, blocks))
        if not np.isfinite(results).all():
            raise GpuClassifyError(NOT_FINITE)
        return results

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
