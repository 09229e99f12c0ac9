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
BDV_NOT_IMAGES = r"s[0-9]+/(resolutions|subdivisions)|t[0-9]+/s[0-9]+/[1-9][0-9]*/cells"
"""BigDataViewer's tables and the coarser levels of its pyramids, which are no images to choose from."""


def describe(dataset: h5py.Dataset, header: Header) -> None:
    """Add to the header what the dataset's attributes say."""

    def attribute(key: str, parse: Callable[[Any], Any] = lambda value: value) -> Any:
        """An attribute's value, or None."""
        try:
            value = dataset.attrs[key] if key in dataset.attrs else None  # noqa: SIM401 (get would hide damage)
            if value is None:
                return None
            return parse(value.decode() if isinstance(value, bytes) else value)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError):
            header.notices.append(f"its attribute {key!r} cannot be understood, and is ignored")
            return None

    ilastik_steps = attribute("axistags", _parse_axistags)
    scale_names = attribute("DIMENSION_LIST", lambda lists: [_scale_name(dataset, scales) for scales in lists])
    plain_names = attribute("axes", _split)
    xarray_names = attribute("_ARRAY_DIMENSIONS", list)
    labels = attribute("DIMENSION_LABELS", list)
    for names in (labels, ilastik_steps, plain_names, xarray_names, scale_names):  # The first that fits is taken.
        name_axes(header, names or ())

    if ilastik_steps:
        units = attribute("axis_units", lambda text: dict(json.loads(text)))
        if units:
            header.spacing = calibration((key.upper(), step, units.get(key)) for key, step in ilastik_steps.items())
    fiji_steps = attribute("element_size_um", np.ravel)
    if fiji_steps is not None and len(fiji_steps) in (2, 3):
        _describe_steps(fiji_steps, header)

    if dataset.dtype.kind == "i" and (attribute("_Unsigned", str) == "true" or _is_unsigned_cells(dataset)):
        header.dtype = np.dtype(dataset.dtype.str.replace("i", "u"))
    if header.axes is None and dataset.ndim == 3 and _bdv_setup(dataset) is not None:
        header.axes = "ZYX"


def _parse_axistags(text: str) -> dict[str, Any]:
    """Each axis's step by its name, in order, from ilastik's JSON."""
    return {str(tag["key"]): tag.get("resolution") for tag in json.loads(text)["axes"]}


def _split(names: Any) -> list[Any]:
    """The names in a list, in a text with a letter for each, or in one with commas or colons between them."""
    if isinstance(names, str) and re.search("[,:]", names):
        return re.split("[,:]", names)
    return list(names)


def _scale_name(dataset: h5py.Dataset, scales: np.ndarray) -> str:
    """The name of an axis's first dimension scale, which is how netCDF names the axis."""
    if not len(scales):
        return ""
    scale_path = str(dataset.file[scales[0]].name)
    return scale_path.rpartition("/")[2]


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
    if cells is None:
        return None
    setup = cells[1]
    return dataset.file[setup] if f"{setup}/resolutions" in dataset.file else None


def _is_unsigned_cells(dataset: h5py.Dataset) -> bool:
    """Whether a dataset is BigDataViewer's and states no type, which means uint16 though it is stored as int16."""
    setup = _bdv_setup(dataset)
    return setup is not None and "dataType" not in setup.attrs and dataset.dtype.itemsize == 2
