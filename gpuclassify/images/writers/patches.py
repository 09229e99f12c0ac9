"""Tables with a row for each patch, row by row: probabilities as WSInfer's CSV, and embeddings as CLAM's HDF5."""

import csv
import hashlib
import json
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from gpuclassify.errors import printable
from gpuclassify.images.base.record import KEY, describe
from gpuclassify.images.base.sink import Layout, Sink, close_unwanted, writing
from gpuclassify.images.writers.hdf5 import QuietFile
from gpuclassify.storage.atomic import Temporary

PART_BYTES = 2**22
VALUE_BYTES = np.dtype(np.float32).itemsize


def check(path: Path, layout: Layout) -> None:
    """A table holds any single plane."""


def create(path: Path, layout: Layout) -> Sink:
    return FeatureSink(path, layout) if layout.values == "features" else CsvSink(path, layout)


def document_beside(table: Path) -> Path:
    """A CSV has no place for a document, so that lies beside it, with the table's hash."""
    return table.with_name(f"{table.name}.json")


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_document(path: Path) -> object:
    """A CSV's document, unless the table has changed since."""
    text = document_beside(path).read_text("ascii")
    return text if json.loads(text)["table_sha256"] == _hash(path) else None


def is_whole(path: Path, layout: Layout) -> bool:
    """A table that is cut off gives no document."""
    return True


class _TableSink(Sink):
    """Keeps the patches' values in a nameless file until the end, so that tiles may come in any order.

    A tile's first band is 1 for the patches that count, and the others are the table's columns.
    """

    def __init__(self, path: Path, layout: Layout) -> None:
        assert layout.patch is not None
        self._path = path
        self._layout = layout
        self._patch = layout.patch
        self._columns = layout.bands[1:]
        self._patch_bytes = len(self._columns) * VALUE_BYTES
        self._counts = np.zeros(layout.grid.shape, bool)
        self._lock = threading.Lock()
        with writing(path):
            self._spool = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115 (closed in `abandon`)

    def write(self, plane: tuple[int, ...], top: int, left: int, tile: np.ndarray) -> None:
        self._layout.check_tile(plane, top, left, tile)
        _, rows, cols = tile.shape
        with self._lock, writing(self._path):
            self._counts[top : top + rows, left : left + cols] = tile[0]
            for row in range(rows):
                self._seek(top + row, left)
                self._spool.write(tile[1:, row].T.tobytes())

    def _seek(self, row: int, col: int) -> None:
        self._spool.seek((row * self._layout.grid.width + col) * self._patch_bytes)

    def _parts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs of patches: the x and y of their corners in the finest level, and their values."""
        grid = self._layout.grid
        centre_rows, centre_cols = map(np.array, grid.input_positions)
        down, across = grid.in_pyramid.reduction
        tops = np.rint((centre_rows + self._patch.top) * down).astype(np.int64)
        lefts = np.rint((centre_cols + self._patch.left) * across).astype(np.int64)

        run = max(PART_BYTES // self._patch_bytes, 1)
        for row in range(grid.height):
            for first in range(0, grid.width, run):
                chosen = np.flatnonzero(self._counts[row, first : first + run])
                if chosen.size:
                    self._seek(row, first)
                    values = np.frombuffer(self._spool.read((chosen[-1] + 1) * self._patch_bytes), np.float32)
                    corners = np.stack([lefts[first + chosen], np.full(chosen.size, tops[row])], 1)
                    yield corners, values.reshape(-1, len(self._columns))[chosen]

    def _size_in_finest(self) -> tuple[int, int]:
        """A patch's width and height in the finest level."""
        top, left, bottom, right = self._patch
        down, across = self._layout.grid.in_pyramid.reduction
        return round((right - left) * across), round((bottom - top) * down)

    def abandon(self) -> None:
        with self._lock:
            close_unwanted(self._spool)


class CsvSink(_TableSink):
    def finish(self) -> None:
        width, height = self._size_in_finest()
        row_format = f"%d,%d,{width},{height}" + ",%.9g" * len(self._columns) + "\n"  # Nine digits keep a float32.
        with writing(self._path), self._spool, self._path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(["minx", "miny", "width", "height", *self._titles()])
            for corners, values in self._parts():
                file.writelines(row_format % tuple(row) for row in np.hstack([corners, values]).tolist())

    def _titles(self) -> list[str]:
        """With `prob_` in front, no spreadsheet takes a name for a formula or a date. Equal names get a count."""
        titles = []
        seen = Counter[str]()
        for name in map(printable, self._columns):
            seen[name] += 1
            titles.append(f"prob_{name}" if seen[name] == 1 else f"prob_{name} ({seen[name]})")
        return titles

    def accompany(self, final: Path) -> None:
        document = json.loads(describe(self._layout)) | {"table_sha256": _hash(self._path)}
        with Temporary(document_beside(final)) as temporary:
            temporary.path.write_text(json.dumps(document), "ascii")
            temporary.commit()


class FeatureSink(_TableSink):
    def finish(self) -> None:
        with writing(self._path, RuntimeError), self._spool, QuietFile(self._path, "w+") as raw:
            with h5py.File(raw, "w") as file:
                self._fill(file)
            raw.raise_failure()

    def _fill(self, file: h5py.File) -> None:
        count = int(self._counts.sum())
        features = file.create_dataset("features", (count, len(self._columns)), np.float32)
        coords = file.create_dataset("coords", (count, 2), np.int64)
        first = 0
        for corners, values in self._parts():
            coords[first : first + len(corners)] = corners
            features[first : first + len(corners)] = values
            first += len(corners)

        file.attrs[KEY] = describe(self._layout)
        height, width = self._layout.grid.in_pyramid.finest
        coords.attrs["patch_size"] = self._patch.right - self._patch.left
        coords.attrs["patch_size_level0"] = self._size_in_finest()[0]
        coords.attrs["level0_width"] = width
        coords.attrs["level0_height"] = height
