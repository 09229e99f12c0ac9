"""HDF5: one chunked dataset, named after its content."""

import contextlib
import io
import json
import threading
import weakref
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpuclassify.images.base import sandbox
from gpuclassify.images.base.record import KEY, describe
from gpuclassify.images.base.sink import Layout, Sink, writing
from gpuclassify.images.writers.raw_planes import DEFLATE_LEVEL, SpooledSink, deflated

CHUNK = 256, 256
AXIS_TYPES = {"C": 1, "X": 2, "Y": 2, "Z": 2, "T": 8}
"""VIGRA's flag for each kind of axis."""
UNKNOWN_AXIS_TYPE = 64


def check(path: Path, layout: Layout) -> None:
    """HDF5 holds every layout."""


def create(path: Path, layout: Layout) -> Sink:
    return CompressedHdf5Sink(path, layout) if layout.packing.compress else Hdf5Sink(path, layout)


def read_document(path: Path) -> object:
    path.open("rb").close()  # The system's errors would not come out of the sandbox as they are.
    with sandbox.borrow() as process:  # A damaged string can crash the library.
        return process.call(_document_in, path.absolute())


def _document_in(path: Path) -> object:
    with h5py.File(path, "r", locking=False) as file:
        return file.attrs.get(KEY)


def is_whole(path: Path, layout: Layout) -> bool:
    """The library gives no record of a file that is cut off."""
    return True


class QuietFile(io.FileIO):
    """A file that keeps a failure to write for us to raise: HDF5, told of a full disk, later crashes the process."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        size = len(remaining)
        with self._keeping_failure():
            while remaining:  # A write may stop short.
                written = super().write(remaining)
                remaining = remaining[written:]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._keeping_failure():
            return super().truncate(size)
        return 0

    @contextlib.contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or OSError(*error.args)  # The traceback would keep the library's buffer.

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure


class Hdf5Sink(Sink):
    """Writes one dataset."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path = path
        self._layout = layout
        self._lock = threading.Lock()
        with writing(path, RuntimeError), contextlib.ExitStack() as opened:
            path.unlink(missing_ok=True)  # Truncating it would damage it for a process that holds it open.
            self._raw = opened.enter_context(QuietFile(path, "x+"))
            file = opened.enter_context(h5py.File(self._raw, "w"))
            file.attrs[KEY] = describe(layout)
            self._dataset = _create_dataset(file, layout)
            # At the latest this runs on exit: the library's own clean-up comes too late to call a Python file.
            self._close = weakref.finalize(self, opened.pop_all().close)

    def write(self, plane: tuple[int, ...], top: int, left: int, tile: np.ndarray) -> None:
        self._layout.check_tile(plane, top, left, tile)
        bands, rows, cols = tile.shape
        with self._lock, writing(self._path, RuntimeError):
            self._raw.raise_failure()
            self._dataset[*plane, ..., top : top + rows, left : left + cols] = tile if bands > 1 else tile[0]
            self._raw.raise_failure()

    def write_chunk(self, start: tuple[int, ...], compressed: bytes) -> None:
        with self._lock, writing(self._path, RuntimeError):
            self._dataset.id.write_direct_chunk(start, compressed)
            self._raw.raise_failure()

    def finish(self) -> None:
        with self._lock, writing(self._path, RuntimeError):
            self._close()
            self._raw.raise_failure()

    def abandon(self) -> None:
        with self._lock, contextlib.suppress(OSError, RuntimeError):
            self._close()


class CompressedHdf5Sink(SpooledSink):
    """Compresses each chunk once, outside h5py, which would take one core and hold up every other HDF5 reader."""

    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path, layout)
        self._axis_order = list(range(len(layout.grid.stack)))  # HDF5 keeps the input's order of axes.

    def _complete(self) -> None:
        *planes, height, width = self._layout.shape
        rows, cols = map(min, (height, width), self._layout.packing.plane_chunk(CHUNK))
        starts = product(*map(range, planes), range(0, height, rows), range(0, width, cols))
        chunks = (chunk for page in range(self._layout.pages) for _, _, chunk in self._spool.parts(page, rows, cols))

        file = Hdf5Sink(self._path, self._layout)
        try:
            for start, compressed in zip(starts, deflated(chunks, (rows, cols)), strict=True):
                file.write_chunk(start, compressed)
            file.finish()
        finally:
            file.abandon()


def _create_dataset(file: h5py.File, layout: Layout) -> h5py.Dataset:
    shape = layout.shape
    spacing = layout.grid.spacing
    plane_chunk = map(min, shape[-2:], layout.packing.plane_chunk(CHUNK))
    chunks = (1,) * (len(shape) - 2) + tuple(plane_chunk)
    compression = DEFLATE_LEVEL if layout.packing.compress else None
    dataset = file.create_dataset(layout.content, shape, layout.dtype, chunks=chunks, compression=compression)

    dataset.attrs["DIMENSION_LABELS"] = list(layout.axes.lower())
    tags = [
        {"key": axis.lower(), "typeFlags": AXIS_TYPES.get(axis, UNKNOWN_AXIS_TYPE), "resolution": 0, "description": ""}
        for axis in layout.axes
    ]
    dataset.attrs["axistags"] = json.dumps({"axes": tags})  # All that ilastik reads.

    if all(axis in spacing for axis in "ZYX" if axis in layout.axes):
        dataset.attrs["element_size_um"] = [spacing.get(axis, 1.0) for axis in "ZYX"]  # Fiji wants all three.
    return dataset
