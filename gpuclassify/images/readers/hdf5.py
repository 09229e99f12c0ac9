"""HDF5, opened without locks. A dataset that is stored plainly is read in place, by many threads at once."""

import importlib
import json
from contextlib import ExitStack, suppress
from pathlib import Path

import h5py
import numpy as np
from h5py import h5d, h5l, h5p, h5t, h5z

from gpuclassify.images.base.axes import letters_from
from gpuclassify.images.base.raw import RawArray, RawFile
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.spacing import calibration
from gpuclassify.images.base.stored import (
    Header,
    Index,
    Stored,
    Unreadable,
    cache_bytes,
    check_limits,
    list_choices,
    spell,
)

CACHE_SLOTS = 65521


def open_stored(file: RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    try:
        root = h5py.File(file.path, "r", locking=False)
    except OSError:  # This process may hold it open with other flags. A stream is a file of its own to the library.
        root = h5py.File(file.stream, "r")
    dataset = _choose_dataset(opened.enter_context(root), options.dataset)
    header = Header(dataset.shape, dataset.dtype, chunks=dataset.chunks)
    check_limits(header)
    _describe(dataset, header)
    if dataset.is_virtual:
        header.other_files = _virtual_sources(dataset, file.path)
    elif not dataset.external and not dataset.id.get_storage_size():
        raise Unreadable(f"the dataset {dataset.name!r} of {spell(dataset.shape)} was never written")
    if dataset.file != root:
        header.other_files += (Path(dataset.file.filename),)
    elif dataset.id.get_offset() is not None and dataset.id.get_type() == h5t.py_create(dataset.dtype):
        return RawArray(file, dataset.id.get_offset(), header)
    _check_filters(dataset)
    holder, name, access = dataset.file, dataset.name.encode(), h5p.create(h5p.DATASET_ACCESS)
    access.set_chunk_cache(CACHE_SLOTS, cache_bytes(header), 0)
    dataset.id.close()  # The first handle decides the size of the cache.
    return _Dataset(h5py.Dataset(h5d.open(holder.id, name, access)), header)


class _Dataset(Stored):
    def __init__(self, dataset: h5py.Dataset, header: Header) -> None:
        self._dataset, self.header = dataset, header

    def read(self, index: Index) -> np.ndarray:
        return self._dataset[index]


def _is_image(node: object) -> bool:
    return isinstance(node, h5py.Dataset) and node.ndim >= 2 and node.dtype.kind in "buifc"


def _choose_dataset(root: h5py.File, wanted: str | None) -> h5py.Dataset:
    if wanted and _is_image(root.get(wanted)):
        return root[wanted]
    shapes: dict[str, tuple[int, ...]] = {}

    def visit(name: bytes) -> None:  # Links, not objects: the image may lie in another file.
        if root.id.links.get_info(name).type != h5l.TYPE_SOFT and _is_image(node := root.get(name)):
            shapes[name.decode(errors="surrogateescape")] = node.shape

    root.id.links.visit(visit)
    images = [name for name, shape in shapes.items() if sum(side > 1 for side in shape) >= 2] or list(shapes)
    if not images:
        raise Unreadable("it holds no dataset of numbers with two or more axes")
    if wanted is None and len(images) == 1:
        return root[images[0]]
    problem = "it holds several datasets" if wanted is None else f"it holds no image called {wanted!r}"
    choices = list_choices([f"{'/' + name!r} ({spell(shapes[name])})" for name in images])
    raise Unreadable(f"{problem}: choose with --dataset from {choices}")


def _describe(dataset: h5py.Dataset, header: Header) -> None:
    """The axes as HDF5 itself, ilastik or a plain attribute name them, and the spacing as Fiji writes it."""
    attributes, count = dataset.attrs, dataset.ndim
    for key in ("DIMENSION_LABELS", "axistags", "axes", "_ARRAY_DIMENSIONS"):
        with suppress(KeyError, OSError, TypeError, ValueError):
            names = attributes[key]
            names = names.decode() if isinstance(names, bytes) else names
            if key == "axistags":
                names = [axis["key"] for axis in json.loads(names)["axes"]]
            header.axes = header.axes or letters_from(names, count)
    steps = np.ravel(attributes.get("element_size_um", ()))
    if len(steps) in (2, 3):
        if header.axes is None and count <= len(steps):
            header.axes = "ZYX"[-count:]
        spatial = [axis for axis in header.axes or "" if axis in "ZYX"]
        if spatial == sorted(spatial, reverse=True):  # Else there is no telling which order the steps are in.
            header.spacing = calibration(zip(spatial[::-1], steps[::-1], ["um"] * 3, strict=False))


def _check_filters(dataset: h5py.Dataset) -> None:
    storage = dataset.id.get_create_plist()
    for code, _, _, name in map(storage.get_filter, range(storage.get_nfilters())):
        if not h5z.filter_avail(code):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")  # It registers Blosc, LZ4, Zstandard and others.
        if not h5z.filter_avail(code):
            raise Unreadable(
                f"it is compressed with the HDF5 filter {code} ({name[:40]!r}). Run: pip install hdf5plugin"
            )


def _virtual_sources(dataset: h5py.Dataset, path: Path) -> tuple[Path, ...]:
    """The files that a virtual dataset draws on. The library would read a missing one as zeros."""
    files: dict[Path, None] = {}
    for name, inner in {(source.file_name, source.dset_name): None for source in dataset.virtual_sources()}:
        if name == ".":
            found = inner in dataset.file
        else:
            places = (path.parent / name, path.parent / Path(name).name)
            other = next((place for place in places if place.is_file()), None)
            found = other is not None
            if other is not None:
                files[other] = None
                with other.open("rb") as stream, h5py.File(stream, "r") as source:
                    found = inner in source
        if not found:
            raise Unreadable(f"the virtual dataset {dataset.name!r} needs {inner!r} of {name!r}, which is missing")
    return tuple(files)
