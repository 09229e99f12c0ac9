"""The driver for hosts with nothing but NVIDIA's own driver: CuPy and NVRTC come as wheels.

CuPy gives up the interpreter's lock in most calls. So those that each tile makes, and that wait for nothing, go
straight to NVIDIA's library.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import addressof, c_float, c_void_p

import cupy
import numpy as np
from cupy import cuda

from gpuclassify.errors import DeviceError
from gpuclassify.gpu.cards import Card
from gpuclassify.gpu.driver import Buffer, Driver, Event, Kernel, MatrixProduct, Stream
from gpuclassify.gpu.libcuda import call_briefly
from gpuclassify.gpu.recording import Recording

_MAX_DYNAMIC_SHARED_BYTES = 8  # A value of CUfunction_attribute.
_ONE = np.ones(1, np.float32)
_ZERO = np.zeros(1, np.float32)


def compile_with_nvrtc(source: str, architecture: str) -> bytes:
    program = cuda.nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        cuda.nvrtc.compileProgram(program, [f"-arch={architecture}", "-std=c++17"])
        return bytes(cuda.nvrtc.getCUBIN(program))
    except cuda.nvrtc.NVRTCError as error:
        log = cuda.nvrtc.getProgramLog(program)
        raise DeviceError(f"NVRTC cannot compile for {architecture}: {error}\n{log}") from None
    finally:
        cuda.nvrtc.destroyProgram(program)


def _current_context() -> int:
    context = c_void_p()
    call_briefly("cuCtxGetCurrent", addressof(context))
    return context.value or 0


class CupyDriver(Driver):
    name = "cupy"
    errors = (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, cuda.memory.OutOfMemoryError)

    def __init__(self, card: Card) -> None:
        self.card = card
        self._context: int | None = None
        self.versions = {"cupy": cupy.__version__, "nvrtc": ".".join(map(str, cuda.nvrtc.getVersion()))}

    @contextmanager
    def _activate(self) -> Iterator[None]:
        """Make the card current, and afterwards go back to any other that the thread had.

        A thread that had no card keeps this one: on leaving a `cuda.Device`, or in a later free, it would take GPU 0.
        """
        previous = _current_context()
        if previous != self._context:
            cuda.runtime.setDevice(self.card.index)
            self._context = _current_context()
        try:
            yield
        finally:
            if previous not in (0, self._context):
                cuda.driver.ctxSetCurrent(previous)

    def compile(self, source: str) -> bytes:
        return compile_with_nvrtc(source, self.card.architecture)

    def load(self, code: bytes, name: str, shared_bytes: int) -> Kernel:
        module = cuda.Module()
        module.load(code)
        kernel = module.get_function(name)
        cuda.driver.funcSetAttribute(kernel.ptr, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        return kernel

    def launch(self, kernel: Kernel, shape: tuple[int, int, int], argument: np.ndarray, stream: Stream) -> None:
        blocks, threads, shared_bytes = shape
        data = argument.view((np.void, argument.itemsize))  # CuPy would go through a struct's fields at each launch.
        kernel((blocks,), (threads,), (data,), shared_mem=shared_bytes, stream=stream)

    def capture(self, launches: Callable[[], None], stream: Stream) -> Callable[[], None]:
        return Recording(stream.ptr, launches).replay

    def sgemm(self, product: MatrixProduct, a: int, b: int, c: int, stream: Stream) -> None:
        arguments = product.blas_arguments(a, b, c, _ONE.ctypes.data, _ZERO.ctypes.data)
        try:
            with stream:
                cuda.cublas.sgemmStridedBatched(cuda.get_cublas_handle(), *arguments)
        except (ImportError, RuntimeError) as error:
            raise DeviceError(f"cuBLAS failed: {error}") from error

    def free_bytes(self) -> int:
        return cuda.runtime.memGetInfo()[0]

    def allocate(self, size: int) -> Buffer:
        memory = cuda.Memory(size)  # Not from CuPy's pool, which would keep it after we are done.
        return Buffer(memory.ptr, size, memory)

    def pinned(self, size: int) -> np.ndarray:
        return np.frombuffer(cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0), np.uint8, size)

    def upload(self, address: int, array: np.ndarray, stream: Stream) -> None:
        call_briefly("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, stream.ptr)

    def download(self, array: np.ndarray, address: int, stream: Stream) -> None:
        call_briefly("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes, stream.ptr)

    def stream(self) -> Stream:
        return cuda.Stream(non_blocking=True)

    def event(self) -> Event:
        return cuda.Event(block=True)

    def record(self, event: Event, stream: Stream) -> None:
        call_briefly("cuEventRecord", event.ptr, stream.ptr)

    def follow(self, stream: Stream, event: Event) -> None:
        call_briefly("cuStreamWaitEvent", stream.ptr, event.ptr, 0)

    def seconds(self, start: Event, end: Event) -> float:
        milliseconds = c_float()
        call_briefly("cuEventElapsedTime", addressof(milliseconds), start.ptr, end.ptr)
        return milliseconds.value / 1e3
