"""HDF5, opened without locks, in a sandbox. A dataset that is stored plainly is read in place, by many threads."""

import math
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

import h5py
import numpy as np
from h5py import h5d, h5i, h5l, h5p, h5t

from gpuclassify.images.base import sandbox
from gpuclassify.images.base.raw import RawArray, RawFile
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import (
    MAX_PIECE_BYTES,
    Header,
    Index,
    Stored,
    Unreadable,
    cache_bytes,
    check_limits,
    list_choices,
    spell,
)
from gpuclassify.images.readers.hdf5 import storage
from gpuclassify.images.readers.hdf5.conventions import BDV_ASIDES, describe

CACHE_SLOTS = 65521
OPEN_FILE_BYTES = 2**20
"""What the library holds for each source of a virtual dataset."""

_held: list[h5py.Dataset] = []
"""In a sandbox, the dataset that it is reading. Its file closes with it."""


def open_stored(file: RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    with ExitStack() as borrowed:
        process = borrowed.enter_context(sandbox.borrow())
        header, offset = process.call(_open, file.path.absolute(), options.dataset)
        if offset is not None:
            return RawArray(file, offset, header)
        opened.push(borrowed.pop_all())
    dataset = _Dataset(process, header)
    opened.callback(dataset.release)
    return dataset


class _Dataset(Stored):
    """A dataset that a sandbox holds open."""

    def __init__(self, process: sandbox.Sandbox, header: Header) -> None:
        self._process: sandbox.Sandbox | None = process
        self.header = header

    def read(self, index: Index) -> np.ndarray:
        if (process := self._process) is None:
            raise Unreadable("it has been closed")
        values = max(math.prod(self.header.shape), math.prod(self.header.chunks or ()))
        most_bytes = min(values * self.header.dtype.itemsize, MAX_PIECE_BYTES)
        most_bytes += OPEN_FILE_BYTES * len(self.header.other_files)
        return process.call(_read, index, decoded_bytes=most_bytes).view(self.header.dtype)

    def release(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(Unreadable):
                process.call(_close)


def _open(path: Path, wanted: str | None) -> tuple[Header, int | None]:
    """The header, and where the pixels start if they can be read in place. If not, the dataset is held open."""
    notices: list[str] = []
    dataset = _choose_dataset(h5py.File(path, "r", locking=False), wanted, notices)
    header = Header(dataset.shape, dataset.dtype, chunks=dataset.chunks, notices=notices)
    check_limits(header)
    describe(dataset, header)
    if not (dataset.is_virtual or dataset.external or dataset.id.get_storage_size()):
        raise Unreadable(f"the dataset {dataset.name!r} of {spell(dataset.shape)} was never written")
    header.other_files = tuple(file for file in storage.files_of(dataset, header.notices) if file != path)
    is_plain = dataset.id.get_offset() is not None and dataset.id.get_type() == h5t.py_create(dataset.dtype)
    if is_plain and not header.other_files:
        return header, dataset.id.get_offset()
    holder, name, access = dataset.file, h5i.get_name(dataset.id), h5p.create(h5p.DATASET_ACCESS)
    access.set_chunk_cache(CACHE_SLOTS, cache_bytes(header), 0)
    if dataset.external:
        access.set_efile_prefix(os.fsencode(storage.raw_folder(dataset)))
    dataset.id.close()  # The first handle decides the size of the cache.
    _held[:] = [h5py.Dataset(h5d.open(holder.id, name, access))]
    return header, None


def _read(index: Index) -> np.ndarray:
    if not _held:
        raise Unreadable("its format's library has failed on another part of it: the file is probably damaged")
    return _held[0][index]


def _close() -> None:
    _held.clear()


def _is_image(node: object) -> bool:
    return isinstance(node, h5py.Dataset) and node.ndim >= 2 and node.dtype.kind in "buifc"


def _choose_dataset(root: h5py.File, wanted: str | None, notices: list[str]) -> h5py.Dataset:
    if wanted and _is_image(root.get(wanted)):
        return root[wanted]
    links: list[bytes] = []  # Links, not objects: the image may lie in another file.
    root.id.links.visit(links.append)
    shapes, lost = {}, ""
    for link in links:
        name, kind = link.decode(errors="surrogateescape"), root.id.links.get_info(link).type
        if kind != h5l.TYPE_SOFT and (node := root.get(link)) is None:
            lost = f"{'/' + name!r} cannot be reached, as it is damaged or lies in a missing file"
        elif kind != h5l.TYPE_SOFT and _is_image(node) and not re.fullmatch(BDV_ASIDES, name):
            shapes[name] = node.shape
    images = [name for name, shape in shapes.items() if sum(side > 1 for side in shape) >= 2] or list(shapes)
    if wanted is None and len(images) == 1:
        notices += [f"{lost}; {'/' + images[0]!r} is read (--dataset says otherwise)"] if lost else []
        return root[images[0].encode(errors="surrogateescape")]
    problem = "it holds several datasets" if wanted is None else f"it holds no image called {wanted!r}"
    if not images:
        raise Unreadable(lost or "it holds no dataset of numbers with two or more axes")
    choices = list_choices([f"{'/' + name!r} ({spell(shapes[name])})" for name in images])
    raise Unreadable(f"{lost or problem}: choose with --dataset from {choices}")
