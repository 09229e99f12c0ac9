"""How the CPU engines hold a map: as a stream of rows.

A row is float32 (channel, x, window). Only the rows under a kernel are alive at once, so the work stays near the cache
and memory does not grow with a map's height. With windows innermost, every copy and maximum runs over long stretches
of memory. A map that all windows share is a batch of one window, as large as the image.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

import numpy as np

from gpuclassify.model.layers import Conv, Pair, Pool

Rows = Iterable[np.ndarray]
Step = Callable[[Rows], Rows]
"""A staged layer. It keeps no state between calls and leaves its input alone, so threads can share it."""


class Sliding:
    """The geometry that convolutions and pools have in common.

    A layer runs at its own stride or, given a `dilation`, at stride 1 with its taps that far apart.
    """

    def __init__(self, layer: Conv | Pool, dilation: Pair | None, fill: float) -> None:
        self.size, self.padding, self.fill = layer.size, layer.padding, fill
        self.dilation, self.stride = (dilation, (1, 1)) if dilation else ((1, 1), layer.stride)
        self.span = tuple((size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True))

    def padded(self, rows: Rows) -> Rows:
        if not any(self.padding):
            yield from rows
            return
        top, bottom, left, right = self.padding
        for index, row in enumerate(rows):
            wide = np.empty((len(row), left + row.shape[1] + right, row.shape[2]), np.float32)
            wide[:, :left] = wide[:, left + row.shape[1] :] = self.fill
            wide[:, left : left + row.shape[1]] = row
            if index == 0:
                blank = np.broadcast_to(np.float32(self.fill), wide.shape)
                yield from repeat(blank, top)
            yield wide
        yield from repeat(blank, bottom)

    def groups(self, rows: Rows) -> Iterator[list[np.ndarray]]:
        """For each row of results, the rows under the kernel."""
        recent: deque[np.ndarray] = deque(maxlen=self.span[0])
        for top, row in enumerate(rows, 1 - self.span[0]):
            recent.append(row)
            if top >= 0 and top % self.stride[0] == 0:
                yield list(recent)[:: self.dilation[0]]

    def taps(self, rows: np.ndarray) -> np.ndarray:
        """(..., channel, x, window) seen as (..., kernel column, channel, result x, window)."""
        rows = np.ascontiguousarray(rows)
        *outer, channels, width, windows = rows.shape
        *steps, channel, x, window = rows.strides
        shape = *outer, self.size[1], channels, (width - self.span[1]) // self.stride[1] + 1, windows
        strides = *steps, x * self.dilation[1], channel, x * self.stride[1], window
        return np.ndarray(shape, np.float32, rows, strides=strides)


def fold(combine: np.ufunc, parts: Iterable[np.ndarray]) -> np.ndarray:
    """As `combine.reduce`, without the copy that it starts with. The result is new and contiguous."""
    first, *others = parts
    result = combine(first, others[0], order="C") if others else first.copy()
    for part in others[1:]:
        combine(result, part, out=result)
    return result
