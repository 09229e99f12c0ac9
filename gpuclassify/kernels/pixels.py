"""Launcher of pixels.cu."""

import numpy as np

from gpuclassify.box import Box
from gpuclassify.gpu.cache import compile_all
from gpuclassify.gpu.driver import Driver, Stream
from gpuclassify.kernels.operands import ceil_div
from gpuclassify.kernels.source import assemble

STATE = np.dtype([(name, np.uint32) for name in ("overflow", "not_finite", "low", "high")])
VIEW = np.dtype([("origin", np.int32, 3), ("shape", np.int32, 3), ("steps", np.int32, 3), ("swap", np.int32)])
INPUT = np.dtype(
    [(name, np.uint64) for name in ("raw", "stretches", "image", "bins", "state")]
    + [("view", VIEW), ("shape", np.int32, 3), ("ranks", np.int32, 2)]
    + [(name, np.int32) for name in ("bytes", "channels", "pitch", "count")],
    align=True,
)
OUTPUT = np.dtype(
    [(name, np.uint64) for name in ("scores", "totals", "wanted", "probabilities", "labels", "state")]
    + [("view", VIEW), ("shape", np.int32, 3), ("threshold", np.float32)]
    + [(name, np.int32) for name in ("classes", "bands", "bytes", "count", "first", "across", "pass", "passes")],
    align=True,
)
_THREADS, _SHARED_BYTES = 256, 1024


def source() -> str:
    return assemble("pixels.cu", {})


def struct(dtype: np.dtype, **fields: object) -> np.ndarray:
    """A kernel's argument. Fields that are not given are 0."""
    return np.array(tuple(fields.get(name, 0) for name in dtype.names or ()), dtype)


def placed(box: Box, outer: Box, flips: tuple[bool, ...], swap: bool) -> tuple[object, ...]:
    """The `VIEW` of a box, turned, in an array that holds `outer`."""
    origin = np.where(flips, np.subtract(box.stop, 1), box.start) - outer.start
    return origin, box.shape, np.where(flips, -1, 1), swap


class PixelKernels:
    """The kernels around the network. They share one histogram, so all launches go to one stream."""

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver, self._stream = driver, stream
        [code] = compile_all(driver, [source()])
        names = ("histogram", "percentiles", "prepare", "softmax")
        self._kernels = {name: driver.load(code, name, _SHARED_BYTES) for name in names}
        self._bins = driver.stage(np.zeros(1 << 16, np.uint32), stream)

    def _launch(self, name: str, blocks: int, argument: np.ndarray) -> None:
        self._driver.launch(self._kernels[name], (blocks, _THREADS, _SHARED_BYTES), argument, self._stream)

    def measure(self, argument: np.ndarray) -> None:
        """Find the percentiles of an `INPUT`."""
        blocks, argument["bins"] = ceil_div(int(argument["shape"].prod()), _THREADS), self._bins.address
        self._launch("histogram", min(blocks, 8 * self._driver.card.multiprocessors), argument)
        self._launch("percentiles", 1, argument)

    def prepare(self, argument: np.ndarray) -> None:
        """Make the network's input, from an `INPUT`."""
        self._launch("prepare", ceil_div(int(argument["count"]), _THREADS), argument)

    def softmax(self, argument: np.ndarray) -> None:
        """Store one batch's results, from an `OUTPUT`."""
        self._launch("softmax", ceil_div(int(argument["count"]), _THREADS), argument)
