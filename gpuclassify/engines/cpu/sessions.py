"""ONNX Runtime's sessions, as both of the engines that use it set them up."""

import math
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import onnxruntime

from gpuclassify.errors import DeviceError, GpuClassifyError, printable
from gpuclassify.gpu.cards import Card
from gpuclassify.model.network import Model
from gpuclassify.model.onnx.large import Weights

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
VERSIONS = {"onnxruntime": onnxruntime.__version__}
MAX_ARENA_BYTES = 2**31 - 2**21
"""The largest first block that ONNX Runtime takes for an arena."""
MIN_ARENA_BYTES = 2**20
"""The first block that ONNX Runtime chooses by itself."""
TILE_FLOPS = 6e10
"""About a second's work for one core."""
TILE_VALUES = 1 << 23
"""The most probabilities in a tile of the suggested size."""
SIZE_ARITHMETIC = {
    *("Add", "Cast", "Concat", "Div", "Equal", "Floor", "Gather", "Mul", "ReduceProd", "Reshape"),
    *("Shape", "Slice", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where"),
}
"""Operators that ONNX Runtime has on a GPU, and puts on the CPU only where they work on a few sizes."""

_registering = threading.Lock()


def tile_side(model: Model, flops_per_result: int) -> int:
    """The side of a square of results that takes one core about a second."""
    pixels = min(TILE_FLOPS / max(flops_per_result, 1), TILE_VALUES / max(model.classes, model.maps))
    side = 2 ** round(math.log2(pixels) / 2)
    return min(max(side, 16), 1024)


@contextmanager
def reported(doing: str) -> Iterator[None]:
    """Turn ONNX Runtime's errors into ours, saying what it could not do."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no other class.
        cause = printable(str(error)[:400])
        if "ValidateOpsetForDomain" in cause:
            cause = "its operator set is too new; upgrade onnxruntime, or export it with opset_version=22"
        raise GpuClassifyError(f"ONNX Runtime cannot {doing}: {cause}") from None


def arena_bytes(memory: float) -> int:
    """The size of an arena's first block.

    A large block costs nothing until it is touched, except on Windows and under `ulimit -v`.
    """
    if sys.platform == "win32":
        return MIN_ARENA_BYTES
    import resource

    is_unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    return int(min(MAX_ARENA_BYTES, memory)) if is_unlimited else MIN_ARENA_BYTES


@contextmanager
def one_arena(first_block: int) -> Iterator[None]:
    """The sessions that are made inside share an arena, which goes with the last of them.

    A page costs the system far more when it is first touched than later. A session's own arena adds a block whenever a
    map fits in none, and cannot join blocks, so a U-Net touches half as many pages again, and each fold as many more.
    """
    host = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )

    def register(size: int) -> None:
        onnxruntime.create_and_register_allocator(host, onnxruntime.OrtArenaCfg({"initial_chunk_size_bytes": size}))

    with _registering:
        register(first_block)
        try:
            yield
        finally:
            register(MIN_ARENA_BYTES)  # The library keeps the last one for ever, so let that be an empty one.


def open_session(graph: bytes, card: Card | None, threads: int, weights: Weights | None = None) -> Any:
    """A session on a card, or else on the CPU. `weights` are those that the graph lacks, and must outlive it."""
    if card and CUDA not in onnxruntime.get_available_providers():
        raise DeviceError("ONNX Runtime has no CUDA here; install onnxruntime-gpu in place of onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.use_deterministic_compute = True
    options.enable_mem_pattern = False  # It would keep a block of memory for each size of tile.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.use_env_allocators", "1")
    if weights:
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
        options.add_external_initializers(list(weights), values)

    providers: list[Any] = [CPU]
    if card:
        with redirect_stdout(sys.stderr):  # It prints what it cannot load.
            onnxruntime.preload_dlls()  # Without this, it does not find the libraries in NVIDIA's wheels.
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        cuda_options = {"device_id": card.index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, (CUDA, cuda_options))
    with reported("load the network"):
        session = onnxruntime.InferenceSession(graph, options, providers=providers, enable_fallback=False)
    if card and CUDA not in session.get_providers():
        raise DeviceError("ONNX Runtime's CUDA build cannot load CUDA or cuDNN")
    return session


def operators_on_cpu(session: Any) -> Counter[str]:
    """How many nodes of each operator a session on a card leaves to the CPU, not counting its work on sizes."""
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU]
    kinds = [node.op_type for part in parts for node in part.get_nodes()]
    return Counter(kind for kind in kinds if kind not in SIZE_ARITHMETIC)
