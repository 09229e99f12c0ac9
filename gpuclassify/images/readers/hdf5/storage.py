"""Which files hold a dataset's pixels, and whether all can be reached. The library reads what it cannot as zeros."""

import importlib
import os
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
from h5py import h5s, h5z

from gpuclassify.images.base.stored import Unreadable, format_shape

MAX_VIRTUAL_DEPTH = 8
"""The longest chain of virtual datasets."""
MAX_GAPS = 2**16
SPARE_DESCRIPTORS = 16
"""The open files that a process needs besides a dataset's."""


def files_of(dataset: h5py.Dataset) -> list[Path]:
    """The files that the pixels lie in or are reached through."""
    files = list(dict.fromkeys(_follow(dataset, MAX_VIRTUAL_DEPTH)))
    max_open = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 0
    if 0 < max_open < len(files) + SPARE_DESCRIPTORS:
        raise Unreadable(
            f"the dataset {dataset.name!r} needs {len(files):,} files open at once, "
            f"too many under this system's limit of {max_open:,}: raise it (ulimit -n)"
        )
    return files


def _follow(dataset: h5py.Dataset, depth_left: int) -> list[Path]:
    """The files of a dataset and, if it is virtual, of its sources. Refuses one that would be read as zeros."""
    path = Path(dataset.file.filename)
    is_outermost = depth_left == MAX_VIRTUAL_DEPTH
    _check_filters(dataset)
    if not dataset.is_virtual:
        folder = raw_folder(dataset) if is_outermost else Path.cwd()
        return [path, *_raw_files(dataset, folder)]
    if not depth_left:
        raise Unreadable(f"the virtual dataset {dataset.name!r} leads back to itself, or through too many others")

    selections: dict[tuple[str, str], list[h5s.SpaceID]] = {}
    for _, file_name, dataset_name, selection in dataset.virtual_sources():
        selections.setdefault((file_name, dataset_name), []).append(selection)
    if not is_outermost and gaps_of(dataset) is not None:
        raise Unreadable(f"it is made from the virtual dataset {dataset.name!r} of {path.name!r}, which has gaps")

    files = [path]
    for (file_name, dataset_name), wanted in selections.items():
        needs = f"the virtual dataset {dataset.name!r} needs {dataset_name!r} of {file_name!r}"
        other = _find_source(file_name, path)
        source = h5py.File(other, "r", locking=False).get(dataset_name) if other else None
        if other is None or not isinstance(source, h5py.Dataset):
            raise Unreadable(f"{needs}, which is missing")
        if not all(_contains(source, selection) for selection in wanted):
            raise Unreadable(f"{needs}, which has only {format_shape(source.shape)} values")
        files += [other, *_follow(source, depth_left - 1)]
    return files


def gaps_of(dataset: h5py.Dataset) -> np.ndarray | None:
    """`Header.gaps`: the parts of a virtual dataset that have no source. One that grows with its sources has none."""
    if not dataset.is_virtual:
        return None
    targets = [source.vspace for source in dataset.virtual_sources()]
    if any(_is_endless(target) or target.get_select_type() == h5s.SEL_ALL for target in targets):
        return None

    gaps = h5s.create_simple(dataset.shape)
    gaps.select_hyperslab((0,) * dataset.ndim, dataset.shape)
    for target in targets:
        gaps.modify_select(target, h5s.SELECT_NOTB)
        if not gaps.get_select_npoints():
            return None
    if gaps.get_select_hyper_nblocks() > MAX_GAPS:
        raise Unreadable(f"the virtual dataset {dataset.name!r} has over {MAX_GAPS:,} gaps: save it as a plain one")
    corners = gaps.get_select_hyper_blocklist().astype(np.int64)
    corners[:, 1] += 1
    return corners


def chunks_of(dataset: h5py.Dataset, depth_left: int = MAX_VIRTUAL_DEPTH) -> tuple[int, ...] | None:
    """What is decoded together. A virtual dataset is taken to be stored like its first source."""
    if not (dataset.is_virtual and depth_left):
        return dataset.chunks
    mapping = dataset.id.get_create_plist()
    if not mapping.get_virtual_count():
        return dataset.chunks

    other = _find_source(mapping.get_virtual_filename(0), Path(dataset.file.filename))
    source = h5py.File(other, "r", locking=False).get(mapping.get_virtual_dsetname(0)) if other else None
    chunks = chunks_of(source, depth_left - 1) if isinstance(source, h5py.Dataset) else None
    if not chunks:
        return None
    padded = (1,) * dataset.ndim + chunks  # The source may have fewer axes, or more.
    return padded[-dataset.ndim :]


def _find_source(name: str, holder: Path) -> Path | None:
    """The file that the library will take for a virtual dataset's source."""
    given = holder if name == "." else Path(name)
    relative_name = given.name if given.is_absolute() else name
    places = [holder.parent / relative_name, holder.resolve().parent / relative_name]
    if given.is_absolute():
        places.insert(0, given)
    return next((place for place in places if place.is_file()), None)


def _is_endless(selection: h5s.SpaceID) -> bool:
    """Whether a selection grows with its dataset."""
    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        return False
    return any(h5s.UNLIMITED in numbers for numbers in selection.get_regular_hyperslab())


def _contains(source: h5py.Dataset, selection: h5s.SpaceID) -> bool:
    if selection.get_select_type() != h5s.SEL_HYPERSLABS or _is_endless(selection):
        return True
    _, last_corner = selection.get_select_bounds()
    return all(last < side for last, side in zip(last_corner, source.shape, strict=False))


def raw_folder(dataset: h5py.Dataset) -> Path:
    """Where a dataset's raw files lie: beside it, or else in the current folder, where the library writes them."""
    folder = Path(dataset.file.filename).parent
    lie_beside = all((folder / name).exists() for name, _, _ in dataset.external or ())
    return folder if lie_beside else Path.cwd()


def _raw_files(dataset: h5py.Dataset, folder: Path) -> list[Path]:
    files = []
    bytes_left = dataset.nbytes
    for name, offset, size in dataset.external or ():
        path = folder / name
        used_bytes = min(size, bytes_left)
        if not path.is_file() or path.stat().st_size < offset + used_bytes:
            raise Unreadable(f"the dataset {dataset.name!r} needs {name!r}, which is missing or cut off")
        files.append(path)
        bytes_left -= used_bytes
    return files


def _check_filters(dataset: h5py.Dataset) -> None:
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5z.filter_avail(code):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")  # It registers Blosc, LZ4, Zstandard and others.
        if not h5z.filter_avail(code):
            raise Unreadable(
                f"it is compressed with the HDF5 filter {code} ({name[:40]!r}). Run: pip install hdf5plugin"
            )
