"""HDF5: one chunked dataset, named after its content."""

import contextlib
import threading
from pathlib import Path

import h5py
import numpy as np

from gpuclassify.images.record import KEY, describe
from gpuclassify.images.sink import Layout, Sink, writing

CHUNK_SIDE = 256


def check(path: Path, layout: Layout) -> None:
    """HDF5 holds every layout."""


def create(path: Path, layout: Layout) -> Sink:
    return Hdf5Sink(path, layout)


def read_document(path: Path) -> object:
    with h5py.File(path, "r", locking=False) as file:
        return file.attrs.get(KEY)


class Hdf5Sink(Sink):
    """Chunks are not compressed: h5py would do that on one core, while it blocks every other HDF5 reader."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout, self._lock = path, layout, threading.Lock()
        with writing(path, RuntimeError):
            if path.is_file() and path.stat().st_size:
                path.unlink()  # Truncating it would damage it for a process that holds it open.
            self._file = h5py.File(path, "w", locking=False)
            self._file.attrs[KEY] = describe(layout)
            self._dataset = _create_dataset(self._file, layout)

    def write(self, plane: tuple[int, ...], top: int, left: int, block: np.ndarray) -> None:
        self._layout.check_block(plane, top, left, block)
        bands, rows, cols = block.shape
        with self._lock, writing(self._path, RuntimeError):
            self._dataset[*plane, ..., top : top + rows, left : left + cols] = block if bands > 1 else block[0]

    def finish(self) -> None:
        with self._lock, writing(self._path, RuntimeError):
            self._file.close()

    def abandon(self) -> None:
        with self._lock, contextlib.suppress(OSError, RuntimeError):
            self._file.close()


def _create_dataset(file: h5py.File, layout: Layout) -> h5py.Dataset:
    shape, spacing = layout.shape, layout.grid.spacing
    chunks = (1,) * (len(shape) - 2) + tuple(min(side, CHUNK_SIDE) for side in shape[-2:])
    dataset = file.create_dataset(layout.content, shape, layout.dtype, chunks=chunks)
    dataset.attrs["DIMENSION_LABELS"] = list(layout.axes.lower())
    spatial = [axis for axis in "ZYX" if axis in layout.axes]
    if all(axis in spacing for axis in spatial):
        dataset.attrs["element_size_um"] = [spacing[axis] for axis in spatial]
    return dataset
