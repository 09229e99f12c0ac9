"""Launchers of prepare.cu, blend.cu, encode.cu and tint.cu, and the twins of their structs."""

from operator import sub
from typing import Any

import numpy as np

from gpuclassify.box import Box
from gpuclassify.gpu.cache import compile_all
from gpuclassify.gpu.driver import Driver, Stream
from gpuclassify.kernels.operands import ceil_div
from gpuclassify.kernels.source import assemble

# Each of these three is in the order of an enum in the kernels.
TYPES = (np.uint8, np.uint16, np.int16, np.float32)
ACTIVATIONS = ("softmax", "sigmoid", "none")
LABELLINGS = ("likeliest", "threshold", "each", "regions")


def fields(kind: Any, names: str, shape: tuple[int, ...] = ()) -> list[tuple[str, Any, tuple[int, ...]]]:
    """Fields of a NumPy struct that have one type and shape, from their names with spaces between."""
    return [(name, kind, shape) for name in names.split()]


STATE = np.dtype(fields("u4", "overflow not_finite") + fields("u4", "found ranks", (2,)) + fields("f8", "range", (2,)))
VIEW = np.dtype(fields("i4", "origin steps", (3,)) + fields("i4", "swap"))
INPUT = np.dtype(
    fields("u8", "raw stretches views image bins state")
    + fields("f8", "shares", (2,))
    + fields("i4", "shape", (3,))
    + fields("i4", "inside", (2, 3))
    + fields("i4", "type channels pitch rows count blocks digit is_interleaved"),
    align=True,
)
AXIS = np.dtype(
    fields("u8", "in out indices weights limits") + fields("i4", "size outputs taps inner volume slices limited count"),
    align=True,
)
SCORE_LAYOUT = np.dtype(
    fields("u8", "scores") + fields("i4", "first count across rows score_step site_step") + fields("i4", "thin", (2,))
)
TARGET = np.dtype(fields(VIEW, "view") + fields("i4", "kept", (2, 3)) + fields("i4", "corner", (3,)))
BLEND = np.dtype(
    fields(SCORE_LAYOUT, "layout")
    + fields("u8", "targets")
    + fields("u8", "weights", (3,))
    + fields("u8", "sums state pass_step")
    + fields("i4", "passes channels")
    + fields("i4", "shape", (3,))
    + fields("i4", "box", (2, 3))
    + fields("i4", "is_first"),
    align=True,
)
COPY = np.dtype(fields("u8", "from to state") + fields("i4", "count"), align=True)
OUTPUT = np.dtype(
    fields(SCORE_LAYOUT, "layout")
    + fields("u8", "totals wanted regions keys probabilities labels top_classes top_probabilities sampled state")
    + [("view", VIEW, ()), ("shape", "i4", (3,)), ("kept", "i4", (2, 3))]
    + fields("i4", "drawn_at", (3,))
    + fields("i4", "channels activation classes pass_group pass_groups")
    + fields("i4", "bands bytes labelling label_bytes region_count ranks")
    + fields("f4", "threshold"),
    align=True,
)
PICTURE = np.dtype(
    fields(INPUT, "in")
    + fields("u8", "labels palette sums counts")
    + fields("i4", "rows cols bands band_step label_bytes classes first")
    + fields("i4", "steps", (2,))
    + fields("i4", "side top left across cells")
    + fields("f4", "opacity span"),
    align=True,
)
_KERNELS = {
    "prepare.cu": ("histogram", "percentiles", "prepare", "resample"),
    "blend.cu": ("blend", "divide", "keep"),
    "encode.cu": ("encode",),
    "tint.cu": ("blank", "tint"),
}
_THREADS = 256
_SHARED_BYTES = 1024
_RUN = 4
"""The sites of a row that one thread of `prepare` takes."""
_BRICK_ROWS = 4
_BRICK_COLS = _THREADS // _BRICK_ROWS
MAX_BLENDED_PASSES = _THREADS
"""The passes that one launch of `blend` can add."""


def sources() -> list[str]:
    parameters = {"RUN": _RUN, "BRICK_ROWS": _BRICK_ROWS, "BRICK_COLS": _BRICK_COLS}
    return [assemble(file, parameters) for file in _KERNELS]


def ends(box: Box, outer: Box) -> list[list[int]]:
    """The start and the stop of a box, in an array that holds `outer`."""
    return [list(map(sub, corner, outer.start)) for corner in (box.start, box.stop)]


def placed(box: Box, outer: Box, flips: tuple[bool, ...] = (False,) * 3, swap: bool = False) -> tuple[object, ...]:
    """The `VIEW` of a box, turned, in an array that holds `outer`."""
    starts, stops = ends(box, outer)
    origin = [stop - 1 if flip else start for start, stop, flip in zip(starts, stops, flips, strict=True)]
    steps = [-1 if flip else 1 for flip in flips]
    return origin, steps, swap


class PixelKernels:
    """The kernels around the network. They share one histogram, so all launches go to one stream."""

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver = driver
        self._stream = stream
        self._kernels = {}
        for names, code in zip(_KERNELS.values(), compile_all(driver, sources()), strict=True):
            for name in names:
                self._kernels[name] = driver.load(code, name, _SHARED_BYTES)
        self._bins = driver.stage(np.zeros(2 << 16, np.uint32), stream)

    def launch(self, name: str, threads: int, argument: np.ndarray) -> None:
        shape = ceil_div(threads, _THREADS), _THREADS, _SHARED_BYTES
        self._driver.launch(self._kernels[name], shape, argument, self._stream)

    def prepare(self, argument: np.ndarray, passes: int = 1) -> None:
        """Make the network's inputs, from an `INPUT`."""
        pitch = int(argument["pitch"])
        count = int(argument["count"])
        rows = ceil_div(count, pitch)
        blocks = ceil_div(rows * ceil_div(pitch, _RUN), _THREADS)
        argument["blocks"] = blocks
        self.launch("prepare", passes * blocks * _THREADS, argument)

    def blend(self, argument: np.ndarray) -> None:
        """Add passes to the sums in the box of a `BLEND`."""
        start, stop = argument["box"].tolist()
        planes, rows, cols = map(sub, stop, start)
        bricks = planes * ceil_div(rows, _BRICK_ROWS) * ceil_div(cols, _BRICK_COLS)
        if bricks:
            self.launch("blend", bricks * _THREADS, argument)

    def keep(self, source: int, destination: int, count: int, state: int) -> None:
        """Copy `count` scores from one address to another, as NaN if the tile has overflowed."""
        self.launch("keep", count, np.array((source, destination, state, count), COPY))

    def measure(self, argument: np.ndarray) -> None:
        """Find the percentiles of an `INPUT`."""
        argument["bins"] = self._bins.address
        max_threads = 8 * _THREADS * self._driver.card.multiprocessors
        threads = min(int(argument["shape"].prod()), max_threads)
        digits = 2 if TYPES[argument["type"]] is np.float32 else 1  # A digit has 16 bits.
        for digit in range(digits):
            argument["digit"] = digit
            self.launch("histogram", threads, argument)
            self.launch("percentiles", _THREADS, argument)

    def tint(self, argument: np.ndarray) -> None:
        """Fill the sums and counts of a `PICTURE`."""
        sums_to_clear = 3 * int(argument["cells"]) if argument["side"] > 1 else 0
        self.launch("blank", max(sums_to_clear, int(argument["classes"])), argument)
        self.launch("tint", int(argument["rows"] * argument["across"]), argument)
