"""Reads parts of arrays that lie in a file as they would in memory.

Nothing is mapped: mapped pages count against a job's memory, and a file server's hiccup would kill the process.
"""

import gzip
import io
import math
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpuclassify.images.base.stored import Header, Index, Stored, Unreadable, check_holds, lengths

GAP_BYTES = 2**14
"""The widest gap that is read across, since that costs less than another system call."""
MAX_GAP_BYTES = 2**17
GAP_FACTOR = 16
"""Gaps up to the first are read across too, if they are at most so many times what is wanted, as between a large
tile's rows. Threads that make thousands of calls each spend their time waiting for the interpreter."""
BUFFER_BYTES = 2**22


class RawFile:
    """An open file that is read by position. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.content: memoryview | None = None
        self.stream: io.BufferedReader | io.BufferedRandom = io.BufferedReader(io.FileIO(os.fspath(path)))
        self.size = os.fstat(self.stream.fileno()).st_size
        self.lock = threading.Lock()
        """Held while the stream's position matters."""

    def close(self) -> None:
        self.stream.close()
        self.content = None

    def preload(self) -> None:
        """Read all of it now, as `content`, from which later reads by position are served."""
        content = np.empty(self.size, np.uint8).data  # NumPy asks for huge pages, so that it takes few faults to fill.
        self._read_into(content, 0)
        self.content = content.toreadonly()

    def unpack(self) -> None:
        """From now on, read what gzip has packed in it. That has no index, so it goes into a temporary file."""
        packed = self.stream
        self.stream = tempfile.TemporaryFile()  # noqa: SIM115
        self.content = None
        with packed, gzip.open(packed) as content:
            try:
                shutil.copyfileobj(content, self.stream, BUFFER_BYTES)
                self.stream.flush()
            except OSError as error:
                if error.errno is None:
                    raise
                advice = "TMPDIR names another folder"
                raise Unreadable(
                    f"it cannot be unpacked in {tempfile.gettempdir()}: {error.strerror}; {advice}"
                ) from None
        self.size = self.stream.tell()

    def read(self, offset: int, count: int) -> bytearray:
        if offset + count > self.size:
            raise Unreadable("the file is cut off")
        if self.content:
            return bytearray(self.content[offset : offset + count])
        data = bytearray(count)
        self._read_into(memoryview(data), offset)
        return data

    def read_array(self, offset: int, shape: Sequence[int], dtype: np.dtype, index: Index) -> np.ndarray:
        """Part of the array in C order at `offset`. One run of a preloaded file is not copied, and is read-only."""
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        if self.content and offset + shape[0] * strides[0] <= self.size:
            return np.require(np.ndarray(shape, dtype, self.content, offset)[index], requirements=("C", "ALIGNED"))

        out = np.empty(lengths(index), dtype)
        start = offset + sum(part.start * stride for part, stride in zip(index, strides, strict=True))
        self._read_strided(out, start, strides)
        return out

    def _read_strided(self, out: np.ndarray, offset: int, strides: Sequence[int]) -> None:
        """Fill an array whose values lie `strides` bytes apart in the file, in few system calls."""
        span = out.itemsize + sum((count - 1) * step for count, step in zip(out.shape, strides, strict=True))
        if span == out.nbytes:
            self._read_into(_bytes_of(out), offset)
            return

        # An item is one position along the first axis, such as a row of a plane.
        step = strides[0]
        item_span = span - (len(out) - 1) * step
        item_bytes = out.nbytes // len(out)
        gap_bytes = step - item_span
        max_gap_bytes = min(max(GAP_FACTOR * item_span, GAP_BYTES), MAX_GAP_BYTES)
        if len(out) > 1 and gap_bytes <= max_gap_bytes and step <= BUFFER_BYTES:  # Read many items, gaps and all.
            items_per_read = BUFFER_BYTES // step
            for first in range(0, len(out), items_per_read):
                part = out[first : first + items_per_read]
                buffer = np.empty((len(part) - 1) * step + item_span, np.uint8)
                self._read_into(buffer.data, offset + first * step)
                part[...] = np.ndarray(part.shape, out.dtype, buffer, strides=strides)
        elif item_span == item_bytes:  # Each item is contiguous.
            target = _bytes_of(out)
            for item in range(len(out)):
                self._read_into(target[item * item_bytes : (item + 1) * item_bytes], offset + item * step)
        else:
            for item, part in enumerate(out):
                self._read_strided(part, offset + item * step, strides[1:])

    def _read_into(self, target: memoryview, offset: int) -> None:
        while target:
            if hasattr(os, "preadv"):
                count = os.preadv(self.stream.fileno(), [target], offset)
            else:  # Windows. A library may be reading the stream, so it is left where it was.
                with self.lock:
                    position = self.stream.tell()
                    self.stream.seek(offset)
                    count = self.stream.readinto(target)
                    self.stream.seek(position)
            if not count:
                raise Unreadable("the file is cut off")
            target = target[count:]
            offset += count


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class RawArray(Stored):
    """An unencoded array that starts at `offset` in a file."""

    def __init__(self, file: RawFile, offset: int, header: Header, fortran_order: bool = False) -> None:
        check_holds(header.shape, offset + math.prod(header.shape) * header.dtype.itemsize, file.size)
        self.header = header
        self._file = file
        self.offset = offset
        self.is_reversed = fortran_order

    def read(self, index: Index) -> np.ndarray:
        if self.is_reversed:
            return self._file.read_array(self.offset, self.header.shape[::-1], self.header.dtype, index[::-1]).T
        return self._file.read_array(self.offset, self.header.shape, self.header.dtype, index)
