"""The `onnxruntime` engine, which runs any `GraphModel`."""

import math
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.box import Triple
from gpuclassify.engines.base.host import HostEngine
from gpuclassify.engines.base.interface import EngineInfo
from gpuclassify.engines.cpu.blocks import TILE_FLOPS, TILE_VALUES
from gpuclassify.engines.cpu.machine import host_memory, usable_cores
from gpuclassify.errors import DeviceError, GpuClassifyError, printable, require
from gpuclassify.gpu.cards import Card
from gpuclassify.model.graph.network import GraphModel

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
BYTES_FOR_A_VALUE = 12
"""For each value that is alive at the graph's peak. ONNX Runtime pads channels, and keeps copies in other orders."""
THREADS = 16
"""For a map, on any number of cores: how a product is split between threads decides how its sums are rounded."""
BATCH_VALUES = 1 << 21
MOST_WINDOWS = 256
TILE_BYTES = 6 << 30
"""The most for a tile of a local network, unless its halo is most of it."""
ARENA_BYTES, LEAST_ARENA_BYTES = 2**31 - 2**21, 2**20
"""The first block of an arena: the most that ONNX Runtime takes, and its own choice."""

_registering = threading.Lock()


def runtime() -> Any:
    return require("onnxruntime", "onnx", "Running this network on ONNX Runtime")


@contextmanager
def _reported(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no other class.
        raise GpuClassifyError(f"ONNX Runtime cannot {doing}: {printable(str(error)[:400])}") from None


class OnnxRuntime(HostEngine):
    """Runs each fold in a session of its own: a map on many threads at once, or a batch of windows on each core."""

    model: GraphModel

    def __init__(self, model: GraphModel, card: Card | None = None) -> None:
        self.model, self._patches = model, model.footprint.way == "windows"
        cores = usable_cores()
        self.concurrency = cores if self._patches else min(cores, 2)  # One tile is encoded while the next one runs.
        pixels = min(TILE_FLOPS / max(model.flops * len(model.graphs), 1), TILE_VALUES / model.classes)
        self.tile_side = min(max(2 ** round(math.log2(pixels) / 2), 16), 1024)
        self._memory = host_memory() // 2
        with _one_arena(LEAST_ARENA_BYTES if card or self._patches else _arena_bytes(self._memory)):
            self._sessions = [_session(graph, card, 1 if self._patches else THREADS) for graph in model.graphs.values()]
        self._threads = ThreadPoolExecutor(cores if self._patches else 1, "gpuclassify-onnxruntime")
        self._batch = self._batch_size() if self._patches else 1
        versions = {"onnxruntime": runtime().__version__}
        self.info = EngineInfo(str(card or "cpu"), "onnxruntime", "fp32", versions=versions)

    def fits(self, shape: Triple) -> bool:
        footprint, most = self.model.footprint, self._memory
        if self._patches or (footprint.way == "blended" and np.greater(shape, footprint.window or shape).any()):
            return True  # It is run on windows, whose size is asked about by itself.
        size, halo = np.array(shape), np.sum(footprint.halo, 0)
        if footprint.way == "tiles":
            most = min(most, TILE_BYTES) if size.prod() > np.prod(halo + 1) else most
            size = np.array(footprint.window or size + halo + footprint.alignment - 1)
        return BYTES_FOR_A_VALUE * self.model.peak * math.prod(np.maximum(size, footprint.least).tolist()) <= most

    def scores(self, image: np.ndarray, step: int) -> np.ndarray:
        flat = self.model.footprint.axes == 2
        if not self._patches:  # One at a time, which bounds the memory.
            result = self._threads.submit(self._run, image[None, :, 0] if flat else image[None]).result()[0]
            return result[:, None] if flat else result
        windows = sliding_window_view(image, self.model.footprint.least, (1, 2, 3))[:, ::step, ::step, ::step]
        windows, grid = np.moveaxis(windows[..., 0, :, :] if flat else windows, 0, 3), windows.shape[1:4]
        count = math.prod(grid)

        def batch(first: int) -> np.ndarray:
            numbers = np.arange(first, min(first + self._batch, count))
            return self._run(windows[np.unravel_index(numbers, grid)])

        return np.concatenate(list(self._threads.map(batch, range(0, count, self._batch)))).T.reshape(-1, *grid)

    def _run(self, batch: np.ndarray) -> np.ndarray:
        """The mean of the folds' scores."""
        batch = np.ascontiguousarray(batch)
        with _reported(f"run the network on an input of {' x '.join(map(str, batch.shape[2:]))}"):
            total, *others = (each.run(None, {each.get_inputs()[0].name: batch})[0] for each in self._sessions)
        return (sum(others, total) / np.float32(len(self._sessions))) if others else total

    def _batch_size(self) -> int:
        """1 for a graph that takes no other batch, or in which the windows of one affect each other."""
        model = self.model
        shape = (3, model.channels, *model.footprint.least[-model.footprint.axes :])
        probe = np.random.default_rng(0).random(shape, np.float32)
        alone = np.concatenate([self._run(window[None]) for window in probe])
        with suppress(GpuClassifyError):
            together = self._run(probe)
            if together.shape == alone.shape and np.allclose(together, alone, 1e-5, 1e-5 * np.abs(alone).max()):
                return min(max(BATCH_VALUES // model.peak, 1), MOST_WINDOWS)
        return 1

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._sessions = []


def _arena_bytes(memory: float) -> int:
    """A large block costs nothing until it is touched, except on Windows and under `ulimit -v`."""
    if sys.platform == "win32":
        return LEAST_ARENA_BYTES
    import resource

    is_free = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    return int(min(ARENA_BYTES, memory)) if is_free else LEAST_ARENA_BYTES


@contextmanager
def _one_arena(first_block: int) -> Iterator[None]:
    """The sessions that are made inside share an arena, which goes with the last of them.

    A page costs the system far more when it is first touched than later. A session's own arena adds a block whenever a
    map fits in none, and cannot join blocks, so a U-Net touches half as many pages again, and each fold as many more.
    """
    library = runtime()
    host = library.OrtMemoryInfo("Cpu", library.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, library.OrtMemType.DEFAULT)

    def register(size: int) -> None:
        library.create_and_register_allocator(host, library.OrtArenaCfg({"initial_chunk_size_bytes": size}))

    with _registering:
        register(first_block)
        try:
            yield
        finally:
            register(LEAST_ARENA_BYTES)  # The library keeps the last one for ever, so let that be an empty one.


def _session(graph: bytes, card: Card | None, threads: int) -> Any:
    library = runtime()
    if card and CUDA not in library.get_available_providers():
        raise DeviceError("ONNX Runtime has no CUDA here; install onnxruntime-gpu in place of onnxruntime")
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.use_deterministic_compute = True
    options.enable_mem_pattern = False  # It would keep a block of memory for each size of tile.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.use_env_allocators", "1")
    on_card = [(CUDA, {"device_id": card.index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"})] if card else []
    with _reported("load the network"):
        session = library.InferenceSession(graph, options, providers=[*on_card, CPU], enable_fallback=False)
    if card and CUDA not in session.get_providers():
        raise DeviceError("ONNX Runtime's CUDA build cannot load CUDA or cuDNN")
    return session
