"""The `onnxruntime` engine, which runs any model whose body is `Graphs`."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.box import Triple
from gpuclassify.engines.base.host import HostEngine
from gpuclassify.engines.base.interface import EngineInfo
from gpuclassify.engines.cpu.machine import host_memory, usable_cores
from gpuclassify.engines.cpu.mending import mended
from gpuclassify.engines.cpu.sessions import (
    MIN_ARENA_BYTES,
    VERSIONS,
    arena_bytes,
    one_arena,
    open_session,
    operators_on_cpu,
    reported,
    tile_side,
)
from gpuclassify.errors import GpuClassifyError
from gpuclassify.gpu.cards import Card, total_bytes
from gpuclassify.model.graphs import Graphs
from gpuclassify.model.network import Model

log = logging.getLogger(__name__)

BYTES_PER_VALUE = 12
"""The memory for each value alive at the graph's peak. ONNX Runtime pads channels, and keeps reordered copies."""
THREADS = 16
"""The threads for a map, on any number of cores: how a product is split between them decides how it is rounded."""
BATCH_VALUES = 1 << 21
"""The values alive at the peak of a batch of windows."""
MAX_WINDOWS = 256
TILE_BYTES = 6 << 30
"""The memory limit for a tile of a local network, unless its halo is most of the tile."""
ALWAYS_FITS_BYTES = 1 << 26
"""So much fits on any device, however many engines share it."""


class OnnxRuntime(HostEngine):
    """Runs each fold in a session of its own: a map on many threads at once, or a batch of windows on each core."""

    def __init__(self, model: Model, card: Card | None = None) -> None:
        assert isinstance(model.body, Graphs)
        self._graphs = model.body
        self.model = model
        self._is_patch_model = model.footprint.tiling == "windows"
        cores = usable_cores()
        # With two at a time, one tile is encoded while the next one runs.
        self.concurrency = cores if self._is_patch_model else min(cores, 2)
        self.tile_side = tile_side(model, model.body.flops_per_result)
        self._card = card
        self._engines_on_card = 1

        arena = MIN_ARENA_BYTES if card or self._is_patch_model else arena_bytes(self._device_bytes // 2)
        threads = 1 if self._is_patch_model else THREADS
        with one_arena(arena):
            graphs = (mended(file, model) for file in model.body.files.values())
            self._sessions = [open_session(graph, card, threads, weights) for graph, weights in graphs]
        if card and (operators := operators_on_cpu(self._sessions[0])):
            counts = ", ".join(f"{count} x {kind}" for kind, count in operators.items())
            log.warning("ONNX Runtime has no GPU kernel for some nodes, so the CPU runs them: %s", counts)
        self._threads = ThreadPoolExecutor(cores if self._is_patch_model else 1, "gpuclassify-onnxruntime")
        self._batch = self._batch_size() if self._is_patch_model else 1
        self.info = EngineInfo(str(card or "cpu"), "onnxruntime", "fp32", versions=VERSIONS)

    @cached_property
    def _device_bytes(self) -> float:
        """The memory of the device on which the maps lie."""
        return total_bytes(self._card) if self._card else host_memory()

    def share(self, engines: int) -> None:
        self._engines_on_card = engines if self._card else 1

    def fits(self, shape: Triple) -> bool:
        footprint = self.model.footprint
        exceeds_window = footprint.tiling == "blended" and np.greater(shape, footprint.window or shape).any()
        if self._is_patch_model or exceeds_window:
            return True  # It is run on windows, whose size is asked about by itself.

        max_bytes = math.inf
        size = np.array(shape)
        halo = np.sum(footprint.halo, 0)
        if footprint.tiling == "tiles":
            if size.prod() > np.prod(halo + 1):
                max_bytes = TILE_BYTES
            size = np.array(footprint.window or size + halo + footprint.alignment - 1)
        input_pixels = math.prod(np.maximum(size, footprint.min_input).tolist())
        needed_bytes = BYTES_PER_VALUE * self._graphs.peak_values * input_pixels
        if needed_bytes <= ALWAYS_FITS_BYTES:
            return True
        return needed_bytes <= min(max_bytes, self._device_bytes // (2 * self._engines_on_card))

    def scores(self, image: np.ndarray, step: int) -> np.ndarray:
        is_2d = self.model.footprint.axes == 2
        if not self._is_patch_model:  # One at a time, which bounds the memory.
            batch = image[None, :, 0] if is_2d else image[None]
            result = self._threads.submit(self._run, batch).result()[0]
            return result[:, None] if is_2d else result

        windows = sliding_window_view(image, self.model.footprint.min_input, (1, 2, 3))[:, ::step, ::step, ::step]
        grid = windows.shape[1:4]
        if is_2d:
            windows = windows[..., 0, :, :]
        windows = np.moveaxis(windows, 0, 3)  # The channel follows the window's place.
        count = math.prod(grid)

        def run_batch(first: int) -> np.ndarray:
            numbers = np.arange(first, min(first + self._batch, count))
            return self._run(windows[np.unravel_index(numbers, grid)])

        batches = list(self._threads.map(run_batch, range(0, count, self._batch)))
        return np.concatenate(batches).T.reshape(-1, *grid)

    def _run(self, batch: np.ndarray) -> np.ndarray:
        """The mean of the folds' scores."""
        batch = np.ascontiguousarray(batch)
        with reported(f"run the network on an input of {' x '.join(map(str, batch.shape[2:]))}"):
            outputs = [session.run(None, {session.get_inputs()[0].name: batch}) for session in self._sessions]
        first_fold, *other_folds = (output[0] for output in outputs)

        expected_shape = self._scores_shape(batch.shape)
        if first_fold.shape != expected_shape:
            raise GpuClassifyError(
                f"ONNX Runtime gives scores of shape {first_fold.shape} for an input of {batch.shape}, where ONNX's "
                f"standard gives {expected_shape}; export the network with its padding and sizes spelled out"
            )
        if not other_folds:
            return first_fold
        return sum(other_folds, first_fold) / np.float32(len(self._sessions))

    def _scores_shape(self, batch_shape: tuple[int, ...]) -> tuple[int, ...]:
        footprint = self.model.footprint
        count, _, *sides = batch_shape
        if self._is_patch_model:
            return count, self.model.maps
        lost_pixels = np.sum(footprint.rim, 0)[-footprint.axes :]
        return count, self.model.maps, *np.subtract(sides, lost_pixels).tolist()

    def _batch_size(self) -> int:
        """The windows to run at once: 1 if the graph takes no other batch, or if its windows affect each other."""
        model = self.model
        windows = min(BATCH_VALUES // self._graphs.peak_values, MAX_WINDOWS)
        if windows <= 1:
            return 1

        shape = (3, model.channels, *model.footprint.min_input[-model.footprint.axes :])
        probe = np.random.default_rng(0).random(shape, np.float32)
        alone = np.concatenate([self._run(window[None]) for window in probe])
        with suppress(GpuClassifyError):
            together = self._run(probe)
            if np.allclose(together, alone, 1e-5, 1e-5 * np.abs(alone).max()):
                return windows
        return 1

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._sessions = []
