"""What HDF5 itself, ilastik, Fiji, BigDataViewer and netCDF say of a dataset's axes, pixel size and values."""

import json
import re
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from gpuclassify.images.base.axes import name_axes
from gpuclassify.images.base.spacing import calibration
from gpuclassify.images.base.stored import Header

BDV_CELLS = r"/t[0-9]+/(s[0-9]+)/[0-9]+/cells"
BDV_ASIDES = r"s[0-9]+/(resolutions|subdivisions)|t[0-9]+/s[0-9]+/[1-9][0-9]*/cells"
"""BigDataViewer's tables and the coarser levels of its pyramids, which are no images to choose from."""


def describe(dataset: h5py.Dataset, header: Header) -> None:
    def stated(key: str, parse: Callable[[Any], Any] = lambda value: value) -> Any:
        """An attribute's value, or None."""
        try:
            value = dataset.attrs[key] if key in dataset.attrs else None  # noqa: SIM401 (get would hide damage)
            return None if value is None else parse(value.decode() if isinstance(value, bytes) else value)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError):
            header.notices.append(f"its attribute {key!r} cannot be understood, and is ignored")
            return None

    tags = stated("axistags", lambda text: {str(tag["key"]): tag.get("resolution") for tag in json.loads(text)["axes"]})
    scales = stated("DIMENSION_LIST", lambda lists: [_scale_name(dataset, scales) for scales in lists])
    plain = stated("axes", _split), stated("_ARRAY_DIMENSIONS", list)
    for names in (stated("DIMENSION_LABELS", list), tags, *plain, scales):
        name_axes(header, names or ())
    if tags and (units := stated("axis_units", lambda text: dict(json.loads(text)))):
        header.spacing = calibration((key.upper(), step, units.get(key)) for key, step in tags.items())
    if (steps := stated("element_size_um", np.ravel)) is not None and len(steps) in (2, 3):
        _describe_steps(steps, header)
    if dataset.dtype.kind == "i" and (stated("_Unsigned", str) == "true" or _is_unsigned_cells(dataset)):
        header.dtype = np.dtype(dataset.dtype.str.replace("i", "u"))
    if header.axes is None and dataset.ndim == 3 and _bdv_setup(dataset) is not None:
        header.axes = "ZYX"


def _split(names: Any) -> list[Any]:
    """The names in a list, in a text with a letter for each, or in one with commas or colons between them."""
    return re.split("[,:]", names) if isinstance(names, str) and re.search("[,:]", names) else list(names)


def _scale_name(dataset: h5py.Dataset, scales: np.ndarray) -> str:
    """The name of an axis's first dimension scale, which is how netCDF names the axis."""
    return str(dataset.file[scales[0]].name).rpartition("/")[2] if len(scales) else ""


def _describe_steps(steps: np.ndarray, header: Header) -> None:
    """Add Fiji's `element_size_um`, which is in the order Z, Y, X."""
    if header.axes is None and len(header.shape) <= len(steps):
        header.axes = "ZYX"[-len(header.shape) :]
    spatial = [axis for axis in header.axes or "" if axis in "ZYX"]
    if spatial == sorted(spatial, reverse=True):  # Else there is no telling which order the steps are in.
        header.spacing |= calibration(zip(spatial[::-1], steps[::-1], ["um"] * 3, strict=False))


def _bdv_setup(dataset: h5py.Dataset) -> h5py.Group | None:
    """The group that describes a dataset of BigDataViewer's, or None if this is none."""
    cells = re.fullmatch(BDV_CELLS, str(dataset.name))
    return dataset.file[cells[1]] if cells and f"{cells[1]}/resolutions" in dataset.file else None


def _is_unsigned_cells(dataset: h5py.Dataset) -> bool:
    """Whether it is BigDataViewer's and of no stated type, which means uint16 though it is stored as int16."""
    setup = _bdv_setup(dataset)
    return setup is not None and "dataType" not in setup.attrs and dataset.dtype.itemsize == 2
