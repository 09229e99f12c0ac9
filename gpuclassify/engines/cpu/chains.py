"""Chains on the CPU, through ONNX Runtime.

A tile is cut into blocks that depend on the model and the tile alone, and each block runs on one thread.
So the results are the same, bit for bit, on any number of cores.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.engines.base.host import HostEngine
from gpuclassify.engines.base.interface import EngineInfo
from gpuclassify.engines.cpu.chain_graphs import INPUT, PlacedLayer, write_graph
from gpuclassify.engines.cpu.machine import usable_cores
from gpuclassify.engines.cpu.sessions import MIN_ARENA_BYTES, VERSIONS, one_arena, open_session, reported, tile_side
from gpuclassify.model.chain import Chain
from gpuclassify.model.layers import ConvLayer, Pair
from gpuclassify.model.network import Model

# The limits on the widest map of a block of `dense`, without its halo.
# Small blocks stay in the cache, but repeat more halo.
MIN_BLOCK_VALUES = 2**20
MAX_BLOCK_VALUES = 2**23
BLOCK_HALOS = 8
"""Between those limits, a block's side is so many times the halo that it repeats."""
BATCH_VALUES = 2**17
"""The values in the widest map of a batch of windows. Larger batches leave the cache."""
MAX_WINDOWS = 256
BATCHES_IN_A_BLOCK = 64


class _Stage:
    """Some layers in a session of their own. It takes and gives (batch, y, x, channel)."""

    def __init__(self, layers: Sequence[PlacedLayer], channels: int) -> None:
        with one_arena(MIN_ARENA_BYTES):
            self._session = open_session(write_graph(layers, channels), None, threads=1)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        with reported("run the network"):
            return self._session.run(None, {INPUT: np.ascontiguousarray(batch)})[0]


class _CpuChain(HostEngine):
    """Classifies one block of windows on each core."""

    def __init__(self, model: Model, name: str, flops_per_result: int) -> None:
        self.model = model
        self.info = EngineInfo("cpu", name, "fp32", versions=VERSIONS)
        self.concurrency = usable_cores()
        self.tile_side = tile_side(model, flops_per_result)
        self._threads = ThreadPoolExecutor(self.concurrency, "gpuclassify-cpu")

    @abstractmethod
    def _block_shape(self, cols: int, step: int) -> Pair:
        """The most rows and columns of results in a block, for a tile with this many columns of them."""

    @abstractmethod
    def _block_scores(self, pixels: np.ndarray, results: Pair, step: int) -> np.ndarray:
        """Scores as (y, x, score), for the (y, x, channel) that holds exactly so many windows, `step` apart."""

    def scores(self, image: np.ndarray, step: int) -> np.ndarray:
        _, height, width = self.model.footprint.min_input
        plane = image[:, 0].transpose(1, 2, 0)
        rows = (plane.shape[0] - height) // step + 1
        cols = (plane.shape[1] - width) // step + 1
        scores = np.empty((self.model.classes, 1, rows, cols), np.float32)

        def fill(block: tuple[Pair, Pair]) -> None:
            (top, bottom), (left, right) = block
            pixels = plane[top * step : (bottom - 1) * step + height, left * step : (right - 1) * step + width]
            block_scores = self._block_scores(pixels, (bottom - top, right - left), step)
            scores[:, 0, top:bottom, left:right] = block_scores.transpose(2, 0, 1)

        block_rows, block_cols = self._block_shape(cols, step)
        blocks = product(_split(rows, block_rows), _split(cols, block_cols))
        list(self._threads.map(fill, blocks))  # Waits for all, and raises their errors.
        return scores

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class CpuDense(_CpuChain):
    """Runs each layer once over the image, dilated. It is for chains that have no `dense_obstacle`."""

    def __init__(self, model: Model) -> None:
        chain = model.body
        assert isinstance(chain, Chain)
        super().__init__(model, "dense", chain.flops_per_result)
        self._network = _Stage(chain.dilated_layers()[:-1], chain.channels)
        widest = max(shape.channels for shape in chain.shapes)
        first = chain.layers[0]
        first_size = first.size if isinstance(first, ConvLayer) else 1
        halo = max(np.subtract(chain.window, first_size))
        side = max(BLOCK_HALOS * int(halo), math.isqrt(MIN_BLOCK_VALUES // widest))
        self._side = min(side, math.isqrt(MAX_BLOCK_VALUES // widest))

    def _block_shape(self, cols: int, step: int) -> Pair:
        side = max(self._side // step, 1)
        return side, side

    def _block_scores(self, pixels: np.ndarray, results: Pair, step: int) -> np.ndarray:
        scores = self._network(pixels[None])[0, ::step, ::step]
        return scores[: results[0], : results[1]]  # A chain that ignores the end of its window gives more.


class CpuSgemm(_CpuChain):
    """Runs any chain, on batches of windows. Those of neighbouring pixels share the first convolution."""

    def __init__(self, model: Model) -> None:
        chain = model.body
        assert isinstance(chain, Chain)
        super().__init__(model, "sgemm", sum(chain.layer_flops))
        self._chain = chain
        largest_map = max(shape.size for shape in chain.shapes)
        self._batch = min(max(BATCH_VALUES // largest_map, 1), MAX_WINDOWS)

        first = chain.layers[0]
        # Padding puts zeros where a neighbouring window has pixels, so such a convolution cannot be shared.
        self._first = first if isinstance(first, ConvLayer) and not any(first.padding) else None
        if self._first:
            products = replace(self._first, bias=np.zeros(len(self._first.weights)))
            self._shared = _Stage([(products, (1, 1))], chain.channels)
            self._rest = self._stage_from(1)
            self._bias = np.ascontiguousarray(np.moveaxis(self._first.bias, 0, -1))

    def _stage_from(self, index: int) -> _Stage:
        """The layers from this one up to the softmax, for windows that each have their own maps."""
        layers = self._chain.layers[index:-1]
        return _Stage([(layer, None) for layer in layers], self._chain.shapes[index].channels)

    @cached_property
    def _whole(self) -> _Stage:
        return self._stage_from(0)

    def _block_shape(self, cols: int, step: int) -> Pair:
        windows = self._batch * BATCHES_IN_A_BLOCK
        return max(windows // cols, 1), windows

    def _block_scores(self, pixels: np.ndarray, results: Pair, step: int) -> np.ndarray:
        if self._first and step == 1:  # Windows that lie apart have little to share.
            maps = self._shared(pixels[None])[0]
            box = tuple(np.subtract(maps.shape[:2], results) + 1)
            stride_y, stride_x = self._first.stride
            windows = _windows(maps, box)[:, :, ::stride_y, ::stride_x]
            return self._in_batches(self._rest, windows, self._bias)

        windows = _windows(pixels, self._chain.window)[::step, ::step]
        return self._in_batches(self._whole, windows, np.float32(0))

    def _in_batches(self, stage: _Stage, windows: np.ndarray, bias: np.ndarray | np.float32) -> np.ndarray:
        """Scores as (y, x, score), for windows of (y, x, row, column, channel) that still lack a bias."""
        rows, cols = windows.shape[:2]
        scores = np.empty((rows, cols, self.model.classes), np.float32)
        batch_rows = max(self._batch // cols, 1)
        for row_span, col_span in product(_split(rows, batch_rows), _split(cols, self._batch)):
            part = slice(*row_span), slice(*col_span)
            with np.errstate(over="ignore", invalid="ignore"):
                batch = np.add(windows[part], bias, order="C")
            scores[part] = stage(batch.reshape(-1, *batch.shape[2:])).reshape(scores[part].shape)
        return scores


def _windows(maps: np.ndarray, box: tuple[int, ...]) -> np.ndarray:
    """Every window of (y, x, channel), as (y, x, row, column, channel). Nothing is copied."""
    return np.moveaxis(sliding_window_view(maps, box, (0, 1)), 2, -1)


def _split(length: int, max_length: int) -> list[Pair]:
    """The fewest spans of at most this length, about equal."""
    spans = math.ceil(length / max_length)
    span_length = math.ceil(length / spans)
    return list(pairwise([*range(0, length, span_length), length]))
