"""Reads values from an HDF5 model file that may be damaged or hostile."""

import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
from h5py import h5d, h5z

from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.formats.containers.hdf5_heap import HeapCheckingFile
from gpuclassify.model.layers import Pair

# Any other filter would make the library look for a plug-in, or unpack to a size that cannot be checked first.
FILTERS = (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE, h5z.FILTER_FLETCHER32)
MAX_CHUNKS = 2**14
MAX_MEMBERS = 2**11
"""So many of a group's names are listed."""


class Hdf5File:
    """Gives datasets by path, provided that they are stored in this very file and within the limits."""

    def __init__(self, file: h5py.File, stream: HeapCheckingFile) -> None:
        self._file = file
        self._stream = stream
        self.budget = stream.budget

    def __contains__(self, path: str) -> bool:
        return self._find(path) is not None

    def members(self, path: str) -> list[str]:
        """The names in a group, or in the file itself for an empty path. Anything else has none."""
        group = self._find(path) if path else self._file
        if not isinstance(group, h5py.Group):
            return []
        return [name for name in islice(group, MAX_MEMBERS) if isinstance(name, str)]

    def array(self, path: str) -> np.ndarray:
        dataset = self._dataset(path)
        if dataset.dtype.kind not in "fiu":
            raise InvalidModel(f"/{path} does not hold numbers")
        return self._read(path, dataset)

    def content(self, path: str) -> bytes:
        """A file that is stored as an array of bytes."""
        dataset = self._dataset(path)
        if dataset.dtype != np.uint8:
            raise InvalidModel(f"/{path} does not hold bytes")
        self._check(path, dataset, is_file=True)
        stream = io.BytesIO(bytes(dataset.size))  # Unlike an array, it gives its bytes without a copy.
        dataset.read_direct(np.frombuffer(stream.getbuffer(), np.uint8).reshape(dataset.shape))
        return stream.getvalue()

    def integer(self, path: str) -> int:
        return self._integers(path, 1)[0]

    def pair(self, path: str) -> Pair:
        rows, cols = self._integers(path, 2)
        return rows, cols

    def _integers(self, path: str, count: int) -> tuple[int, ...]:
        values = self.array(path).ravel()
        if values.size != count or not all(abs(value) < 2**31 and value == int(value) for value in values.tolist()):
            expected = "a whole number" if count == 1 else f"{count} whole numbers"
            raise InvalidModel(f"/{path} should hold {expected}")
        return tuple(int(value) for value in values)

    def text(self, path: str) -> str:
        dataset = self._dataset(path)
        if h5py.check_string_dtype(dataset.dtype) is None:
            raise InvalidModel(f"/{path} should hold a string")
        if dataset.dtype.kind == "S":
            value = self._read(path, dataset).flat[0]
        else:
            offset = dataset.id.get_offset()
            if offset is None:
                raise InvalidModel(f"/{path} is a variable-length string that is not stored contiguously in this file")
            value = self._stream.string(offset, dataset.id.get_storage_size(), self._file.userblock_size)
        if dataset.size != 1:
            raise InvalidModel(f"/{path} should hold one string, not {dataset.size}")
        limits.check(f"the length of /{path}", len(value), limits.MAX_TEXT_BYTES)
        return value.decode()

    def _find(self, path: str) -> h5py.HLObject | None:
        """Follow a path step by step, because any part of it can be a link that leads to another file."""
        node = self._file
        for name in path.split("/"):
            if not isinstance(node, h5py.Group) or not node.id.links.exists(name.encode()):
                return None
            if not isinstance(node.get(name, getlink=True), h5py.HardLink):
                raise InvalidModel(f"/{path} lies behind an external or soft link, which a model may not use")
            node = node[name]
        return node

    def _dataset(self, path: str) -> h5py.Dataset:
        dataset = self._find(path)
        if not isinstance(dataset, h5py.Dataset):
            raise InvalidModel(f"the dataset /{path} is missing")
        return dataset

    def _read(self, path: str, dataset: h5py.Dataset) -> np.ndarray:
        self._check(path, dataset)
        return np.asarray(dataset[()])

    def _check(self, path: str, dataset: h5py.Dataset, is_file: bool = False) -> None:
        """Refuse a dataset that may not be read, and charge any other to the budget."""
        # This comes first: even asking a virtual dataset for its shape can open its sources.
        storage = dataset.id.get_create_plist()
        if storage.get_layout() == h5d.VIRTUAL or storage.get_external_count():
            raise InvalidModel(f"/{path} is virtual or has external storage; a model may not read other files")
        if not dataset.size:
            raise InvalidModel(f"/{path} is empty")
        if not is_file:
            self.budget.spend_on_array(dataset.shape, dataset.dtype.itemsize, f"/{path}")
        elif not dataset.chunks:  # Chunks are charged below.
            self.budget.spend(dataset.size, f"/{path}")
        if dataset.chunks:
            filters = [storage.get_filter(index)[0] for index in range(storage.get_nfilters())]
            self._check_chunks(path, dataset, filters)
        elif not dataset.id.get_storage_size():
            raise InvalidModel(f"/{path} was never written")

    def _check_chunks(self, path: str, dataset: h5py.Dataset, filters: list[int]) -> None:
        if filters != [code for code in FILTERS if code in filters]:
            raise InvalidModel(f"/{path} uses the HDF5 filters {filters}; only shuffle, gzip and fletcher32 are read")
        counts = [math.ceil(side / step) for side, step in zip(dataset.shape, dataset.chunks, strict=True)]
        chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
        limits.check(f"the number of chunks of /{path}", math.prod(counts), MAX_CHUNKS)
        self.budget.spend(math.prod(counts) * chunk_bytes, f"the chunks of /{path}")
        self.budget.spend(dataset.id.get_storage_size(), f"the chunks of /{path}")
        if dataset.id.get_num_chunks() != math.prod(counts):
            raise InvalidModel(f"parts of /{path} were never written")

        # The library inflates a chunk to whatever size it turns out to have, and reads past the end of a short one.
        for index in np.ndindex(*counts):
            origin = tuple(np.multiply(index, dataset.chunks).tolist())
            skip_mask, content = dataset.id.read_direct_chunk(origin)
            applied = [code for bit, code in enumerate(filters) if not skip_mask & (1 << bit)]
            if h5z.FILTER_FLETCHER32 in applied:
                content = content[:-4]
            if h5z.FILTER_DEFLATE in applied:
                content = zlib.decompressobj().decompress(content, chunk_bytes + 1)
            if len(content) != chunk_bytes:
                raise InvalidModel(f"a chunk of /{path} does not unpack to its stated size")


@contextmanager
def open_hdf5(path: Path, budget: limits.Budget) -> Iterator[Hdf5File]:
    """Open read-only. Going through a Python file takes no lock and ignores the handles that others hold."""
    try:
        with HeapCheckingFile(path, budget) as stream, h5py.File(stream, "r") as file:
            yield Hdf5File(file, stream)
    except InvalidModel:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError, zlib.error) as error:
        # h5py spreads the library's complaints about a damaged file over all these types.
        raise InvalidModel(f"the HDF5 file is truncated or damaged ({error})") from None
