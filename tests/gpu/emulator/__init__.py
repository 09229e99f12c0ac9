"""A driver that runs the real kernels on the CPU, slowly, so that their index arithmetic is tested without a GPU.

It checks the bounds of reads and writes, and fills fresh memory with NaN. A stream's work is put off until something
waits for it, so a missing wait gives a wrong result. It says nothing on speed, or on whether a card's instructions do
what `ptx.h` believes.
"""

import ctypes
import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from contextlib import nullcontext
from functools import cache, partial
from importlib.resources import files
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gpuclassify.gpu.cards import Card
from gpuclassify.gpu.driver import Buffer, Driver

HERE = Path(__file__).parent
HEADERS = "".join((HERE / name).read_text() for name in ("threads.h", "ptx.h"))
FLAGS = ["-Og", "-std=c++20", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fno-gnu-unique"]
FLAGS += ["-mf16c"] if platform.machine() == "x86_64" else []
PRELUDE = """#define __device__
#define __forceinline__ inline
inline float __fdividef(float a, float b) { return a / b; }
extern "C" {
float fmaxf(float, float), fminf(float, float), fabsf(float), fmaf(float, float, float);
float expf(float), exp2f(float), expm1f(float), log1pf(float), tanhf(float), erff(float);
float rintf(float), floorf(float), sqrtf(float);
double fmax(double, double), fmin(double, double), sqrt(double);
}
"""
ENTRY = """
extern "C" const char* run_NAME(const void* argument, const int* shape, const char* const* ranges) {
  return emulator::run(NAME, argument, SYNCHRONISES, shape, ranges);
}"""
SYNCHRONISING_CALLS = ("__syncthreads", "transpose(", "barrier_wait(", "store_moments<")
"""A kernel that has none of these runs one thread after another, which is much faster."""
GUARD = 4096


def build(*arguments, text=None):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["g++", *FLAGS, *arguments, "-o", "built.so"], input=text, cwd=folder, check=True, text=True)
        return Path(folder, "built.so").read_bytes()


def open_library(code, mode=ctypes.DEFAULT_MODE):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name, mode)


@cache
def scheduler():
    return open_library(build("-O2", "-fno-semantic-interposition", HERE / "threads.cpp"), ctypes.RTLD_GLOBAL)


def view(address, size, dtype=np.uint8):
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


class Moment:
    """One recording of an event."""

    def __init__(self, stream):
        self.stream, self.time = stream, None
        stream.append(self.happen)

    def happen(self):
        self.time = time.perf_counter()

    def __call__(self):
        """Wait for it. What its stream waits for comes first, and so overtakes any work that it does not follow."""
        if self.time is None:
            for awaited in list(takewhile(lambda work: work != self.happen, self.stream.copy())):
                if isinstance(awaited, Moment):
                    awaited()
        while self.time is None:
            self.stream.popleft()()


def deferred(method):
    """Queues the call on the stream, which is its last argument."""
    return lambda self, *arguments: arguments[-1].append(partial(method, self, *arguments[:-1]))


class Emulator(Driver):
    name, errors = "emulator", ()
    _lock = threading.RLock()

    def __init__(self, capability=90, shared_kib=227, memory=1 << 30, multiprocessors=2):
        self.card = Card(0, "emulator", capability, multiprocessors, shared_kib << 10)
        self.versions = {"emulator": hashlib.sha256((PRELUDE + HEADERS + ENTRY).encode()).hexdigest()}
        self.memory, self._live = memory, weakref.WeakValueDictionary()

    @staticmethod
    @cache
    def compiles():
        if sys.platform != "linux" or not shutil.which("g++"):
            return False
        command = ["g++", *FLAGS, "-fsyntax-only", "-xc++", "-"]
        return subprocess.run(command, input=b"_Float16 half;", capture_output=True).returncode == 0

    def _activate(self):
        return nullcontext()

    def compile(self, source):
        real = files("gpuclassify.kernels").joinpath("ptx.cuh").read_text()
        assert real in source
        synchronises = any(call in source.replace(real, "") for call in SYNCHRONISING_CALLS)
        synchronises &= "constexpr int TEAM = 1;" not in source  # sites.cu, with no barrier that is reached
        text = source.replace(real, f"#define SYNCHRONISES {int(synchronises)}\n{HEADERS}")
        text = PRELUDE + text
        text += "".join(ENTRY.replace("NAME", name) for name in re.findall(r"__global__ void .*?\) (\w+)\(", source))
        return build("-nostdlib", "-fno-exceptions", "-Wl,-Bsymbolic", "-xc++", "-", "-lm", "-lgcc", text=text)

    def load(self, code, name, shared_bytes):
        assert shared_bytes <= self.card.shared_bytes and scheduler()
        kernel = getattr(open_library(code), f"run_{name}")
        kernel.restype, kernel.argtypes = ctypes.c_char_p, [ctypes.c_void_p] * 3
        return kernel

    def launch(self, kernel, shape, argument, stream):
        assert shape[0] > 0
        stream.append(partial(self._run, kernel, np.array(shape, np.int32), argument.copy()))

    def capture(self, launches, stream):
        with self._lock:
            queued = len(stream)
            launches()
            kernels = [stream.pop() for _ in range(len(stream) - queued)][::-1]
        assert all(getattr(work, "func", None) == self._run for work in kernels), "only kernels can be captured"
        return partial(stream.extend, kernels)

    def _run(self, kernel, sizes, argument):
        live = list(self._live.items())
        ranges = np.array([*(end for (start, size), _ in live for end in (start, start + size)), 0], np.uint64)
        problem = kernel(argument.ctypes.data, sizes.ctypes.data, ranges.ctypes.data)
        assert not problem, problem
        for (start, size), _ in live:
            assert view(start - GUARD, GUARD).min() == view(start + size, GUARD).min() == 255, "a write out of bounds"

    @deferred
    def sgemm(self, product, a, b, c):
        m, n, k, batches, step = product
        step = step or k
        sizes = (a, ((batches - 1) * step + k) * m), (b, n * k), (c, batches * n * m)
        for at, size in sizes:
            assert any(start <= at <= start + room - 4 * size for start, room in list(self._live)), "out of bounds"
        a, b, c = (view(at, 4 * size, np.float32) for at, size in sizes)
        matrices = np.lib.stride_tricks.sliding_window_view(a.reshape(-1, m), (k, m))[::step, 0]
        with np.errstate(all="ignore"):
            np.matmul(b.reshape(n, k), matrices, out=c.reshape(batches, n, m))

    def free_bytes(self):
        with self._lock:
            return self.memory - sum(size for _, size in self._live)

    def allocate(self, size):
        assert size <= self.free_bytes(), "out of memory"
        memory = np.full(size + 3 * GUARD, 255, np.uint8)
        address = (memory.ctypes.data + 2 * GUARD) // 256 * 256
        with self._lock:
            self._live[address, size] = memory
        return Buffer(address, size, memory)

    def pinned(self, size):
        return np.full(size, 255, np.uint8)

    @deferred
    def upload(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    @deferred
    def download(self, array, address):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def stream(self):
        return deque()

    def event(self):
        return SimpleNamespace()

    def record(self, event, stream):
        event.moment = Moment(stream)

    def follow(self, stream, event):
        stream.append(event.moment)

    def finish(self, event):
        with self._lock:
            event.moment()

    def seconds(self, start, end):
        return end.moment.time - start.moment.time
