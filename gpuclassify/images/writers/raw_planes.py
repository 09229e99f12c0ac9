"""Uncompressed planes in a file, written tile by tile.

A memory map would count towards resident memory and turn a full disk into SIGBUS, so these are plain writes.
"""

import os
import threading
from typing import IO

import numpy as np


class RawPlanes:
    """Planes of one shape, end to end from `offset` in an unbuffered file, which this object closes."""

    def __init__(self, file: IO[bytes], offset: int, height: int, width: int) -> None:
        self._file, self._offset, self._height, self._width = file, offset, height, width
        self._lock = threading.Lock()  # Closing must wait for writes, or they could reach a reused descriptor.

    def write(self, index: int, top: int, left: int, pixels: np.ndarray) -> None:
        """Store (y, x) in one plane, in native byte order."""
        data = np.ascontiguousarray(pixels).data.cast("B")
        start = self._offset + ((index * self._height + top) * self._width + left) * pixels.itemsize
        run = len(data) if pixels.shape[1] == self._width else pixels.shape[1] * pixels.itemsize
        with self._lock:
            for row, first in enumerate(range(0, len(data), run)):
                self._write_at(start + row * self._width * pixels.itemsize, data[first : first + run])

    def _write_at(self, position: int, data: memoryview) -> None:
        while data:  # A write may stop short.
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._file.fileno(), data, position)
            else:  # Windows.
                self._file.seek(position)
                count = self._file.write(data)
            position, data = position + count, data[count:]

    def close(self) -> None:
        with self._lock:
            self._file.close()
