"""Uncompressed planes in a file, written tile by tile.

A memory map would count towards resident memory and turn a full disk into SIGBUS, so these are plain writes.
"""

import contextlib
import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from io import FileIO
from pathlib import Path

import numpy as np

from gpuclassify.images.base.sink import Layout, Sink, stack_roles, writing

READ_PIXELS = 2**21
"""About how many pixels are read from a spool at once."""
DEFLATE_THREADS = 4
DEFLATE_LEVEL = 1


def write_at(file: FileIO, position: int, data: bytes | memoryview) -> None:
    while data:  # A write may stop short.
        if hasattr(os, "pwrite"):
            count = os.pwrite(file.fileno(), data, position)
        else:  # Windows.
            file.seek(position)
            count = file.write(data)
        position += count
        data = data[count:]


class RawPlanes:
    """Planes of one shape, end to end from `offset` in an unbuffered file, which this object closes."""

    def __init__(self, file: FileIO, offset: int, height: int, width: int) -> None:
        self._file = file
        self._offset = offset
        self.height = height
        self.width = width
        self._lock = threading.Lock()  # Closing must wait for writes, or they could reach a reused descriptor.

    def write(self, index: int, top: int, left: int, pixels: np.ndarray) -> None:
        """Store (y, x) in one plane, in native byte order."""
        pixels = np.ascontiguousarray(pixels)
        with self._lock:
            for position, data in self._runs(index, top, left, pixels):
                write_at(self._file, position, data)

    def read_into(self, index: int, top: int, left: int, zeros: np.ndarray) -> None:
        """Fill contiguous (y, x), as far as the file reaches."""
        with self._lock:
            for position, data in self._runs(index, top, left, zeros):
                self._file.seek(position)
                while data:  # A read may stop short.
                    count = self._file.readinto(data)
                    if not count:
                        break
                    data = data[count:]

    def _runs(self, index: int, top: int, left: int, pixels: np.ndarray) -> Iterator[tuple[int, memoryview]]:
        """The position and bytes of each run that is contiguous in the file: a row, or all rows if they are whole."""
        data = pixels.data.cast("B")
        row_bytes = self.width * pixels.itemsize
        start = self._offset + (index * self.height + top) * row_bytes + left * pixels.itemsize
        cols = pixels.shape[1]
        run_bytes = len(data) if cols == self.width else cols * pixels.itemsize
        for row, offset in enumerate(range(0, len(data), run_bytes)):
            yield start + row * row_bytes, data[offset : offset + run_bytes]

    def close(self) -> None:
        with self._lock:
            self._file.close()


class RawSink(Sink):
    """Puts tiles into raw planes, which are ordered by time, depth and band, or else as the input's are."""

    def __init__(self, path: Path, layout: Layout, planes: RawPlanes) -> None:
        self._path = path
        self._layout = layout
        self._planes = planes
        roles = stack_roles(layout.grid)
        self._axis_order = list(range(len(layout.grid.stack)) if roles is None else roles.values())

    def write(self, plane: tuple[int, ...], top: int, left: int, tile: np.ndarray) -> None:
        self._layout.check_tile(plane, top, left, tile)
        with writing(self._path):
            for band, pixels in enumerate(tile):
                self._put(self._index(plane, band), top, left, pixels)

    def _index(self, plane: tuple[int, ...], band: int) -> int:
        index = 0
        for axis in self._axis_order:
            index = index * self._layout.grid.stack[axis] + plane[axis]
        return index * len(self._layout.bands) + band

    def _put(self, index: int, top: int, left: int, pixels: np.ndarray) -> None:
        self._planes.write(index, top, left, pixels)

    def finish(self) -> None:
        with writing(self._path), contextlib.closing(self._planes):
            self._complete()

    def _complete(self) -> None:
        """Write what needs all the pixels."""

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._planes.close()


class Spool(RawPlanes):
    """A nameless file beside an output, in which tiles gather until they are compressed.

    Compressed files are written in one fixed order, and tiles come in any.
    """

    def __init__(self, beside: Path, height: int, width: int, dtype: str) -> None:
        with writing(beside):
            file = tempfile.TemporaryFile(buffering=0, prefix=".", dir=beside.parent)  # noqa: SIM115
        super().__init__(file, 0, height, width)
        self._dtype = dtype

    def parts(self, index: int, rows: int, cols: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """The top, left and pixels of one plane's parts, row by row. Those at the far edges are smaller."""
        read_width = cols * max(READ_PIXELS // (rows * cols), 1)
        for top in range(0, self.height, rows):
            for read_left in range(0, self.width, read_width):
                pixels = np.zeros((min(rows, self.height - top), min(read_width, self.width - read_left)), self._dtype)
                self.read_into(index, top, read_left, pixels)
                for left in range(0, pixels.shape[1], cols):
                    yield top, read_left + left, pixels[:, left : left + cols]


class SpooledSink(RawSink):
    """Gathers tiles in a spool, from which `_complete` writes the file."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._spool = Spool(path, layout.grid.height, layout.grid.width, layout.dtype)
        super().__init__(path, layout, self._spool)


def deflated(parts: Iterable[np.ndarray], shape: tuple[int, int] | None = None) -> Iterator[bytes]:
    """Each part as a zlib stream, padded with zeros to `shape`. Threads work a few parts ahead."""
    from imagecodecs import deflate_encode

    def deflate(part: np.ndarray) -> bytes:
        if shape and part.shape != shape:
            part = np.pad(part, [(0, whole - side) for whole, side in zip(shape, part.shape, strict=True)])
        return bytes(deflate_encode(part.tobytes(), DEFLATE_LEVEL))

    with ThreadPoolExecutor(DEFLATE_THREADS) as threads:
        pending = deque[Future[bytes]]()
        for part in parts:
            pending.append(threads.submit(deflate, part))
            if len(pending) > 2 * DEFLATE_THREADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
