"""Launcher of pixels.cu."""

import numpy as np

from gpuclassify.gpu.cache import compile_all
from gpuclassify.gpu.driver import Driver, Stream
from gpuclassify.kernels.maps import ceil_div
from gpuclassify.kernels.source import assemble

MODES = {"none": 0, "range": 1, "percentile": 2}
"""`Input.mode`, by the kind of normalisation."""

STATE = np.dtype([(name, np.uint32) for name in ("overflow", "not_finite", "low", "high")])
INPUT = np.dtype(
    [(name, np.uint64) for name in ("raw", "image", "bins", "state")]
    + [(name, np.float64) for name in ("low", "high")]
    + [(name, np.int32) for name in ("bytes", "channels", "rows", "cols", "mode", "low_rank", "high_rank")]
    + [(name, np.int32) for name in ("top", "left", "pitch", "count")],
    align=True,
)
OUTPUT = np.dtype(
    [(name, np.uint64) for name in ("scores", "wanted", "probabilities", "labels", "state")]
    + [("threshold", np.float32)]
    + [(name, np.int32) for name in ("classes", "bands", "bytes", "count", "first", "across", "rows", "cols")],
    align=True,
)
_THREADS, _SHARED_BYTES = 256, 1024


def source() -> str:
    return assemble("pixels.cu", {"AS_IS": MODES["none"], "MEASURED": MODES["percentile"]})


def struct(dtype: np.dtype, **fields: float) -> np.ndarray:
    """A kernel's argument. Fields that are not given are 0."""
    return np.array(tuple(fields.get(name, 0) for name in dtype.names or ()), dtype)


class PixelKernels:
    """They share one histogram, so all launches go to one stream."""

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver, self._stream = driver, stream
        [code] = compile_all(driver, [source()])
        names = ("histogram", "percentiles", "prepare", "softmax")
        self._kernels = {name: driver.load(code, name, _SHARED_BYTES) for name in names}
        self._bins = driver.stage(np.zeros(1 << 16, np.uint32), stream)

    def _launch(self, name: str, blocks: int, argument: np.ndarray) -> None:
        self._driver.launch(self._kernels[name], (blocks, _THREADS, _SHARED_BYTES), argument, self._stream)

    def prepare(self, argument: np.ndarray) -> None:
        """Make the network's input, from an `INPUT`."""
        blocks = ceil_div(int(argument["count"]), _THREADS)
        if argument["mode"] == MODES["percentile"]:
            argument["bins"] = self._bins.address
            self._launch("histogram", min(blocks, 8 * self._driver.card.multiprocessors), argument)
            self._launch("percentiles", 1, argument)
        self._launch("prepare", blocks, argument)

    def softmax(self, argument: np.ndarray) -> None:
        """Store one batch's results, from an `OUTPUT`."""
        self._launch("softmax", ceil_div(int(argument["count"]), _THREADS), argument)
