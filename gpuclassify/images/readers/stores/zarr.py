"""Zarr 2 and 3, and OME-Zarr, whose attributes say which array is the image and what its axes are."""

import math
import re
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

import numpy as np

from gpuclassify.images.base.axes import name_axes
from gpuclassify.images.base.formats import ZARR_MARKERS
from gpuclassify.images.base.record import KEY
from gpuclassify.images.base.spacing import calibration, placement
from gpuclassify.images.base.stored import Header, Pyramid, Unreadable, list_choices
from gpuclassify.images.readers.stores.array import CODECS_ADVICE, Array, has_chunks
from gpuclassify.images.readers.stores.node import StoreNode

CHUNK_NAMES = {".": r"(c|[0-9]+)(\.[0-9]+)+", "/": "c|[0-9]+"}
"""The pattern of the names that an array's folder holds, by the separator between a chunk's numbers."""
ROUNDING = 0.01
"""The share by which a level's stated scale may be off, because its sides were rounded."""


def holds(node: StoreNode) -> bool:
    """Whether a node is a Zarr array or group."""
    return any(map(node.has, ZARR_MARKERS))


def is_image(node: StoreNode) -> bool:
    """Whether a node is an array of two or more axes, an OME-Zarr image, or a result of ours."""
    if not holds(node):
        return False
    if not _is_array(node):
        attributes = _attributes(node)
        return "multiscales" in attributes or KEY in attributes
    return len(_shape(node)) >= 2


def _shape(array: StoreNode) -> list[int]:
    return array.document("zarr.json" if array.has("zarr.json") else ".zarray")["shape"]


def members(node: StoreNode) -> list[StoreNode]:
    """The groups and arrays in a group. At a URL, they are known only of bioformats2raw's, which are numbered."""
    if _is_array(node):
        return []
    if node.names() is None and "bioformats2raw.layout" in _attributes(node):
        return list(takewhile(holds, (node / str(number) for number in count())))
    return list(filter(holds, node.children()))


def fields(node: StoreNode) -> list[str]:
    """The paths of a plate's images, well by well. A well that has lost its list stands for itself."""
    if not holds(node):
        return []
    plate = _attributes(node).get("plate", {})
    well_paths = [str(well["path"]) for well in plate.get("wells", ())]
    wells = [node / _checked_plate_path(path) for path in well_paths]  # At a URL, this sends all the requests at once.

    field_paths = []
    for path, well in zip(well_paths, wells, strict=True):
        images = _attributes(well).get("well", {}).get("images")
        if images is None:
            field_paths.append(path)
        else:
            field_paths += [f"{path}/{image['path']}" for image in images]
    return list(map(_checked_plate_path, field_paths))


def _checked_plate_path(path: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", path):
        raise Unreadable(f"its plate lists {path!r}, which is no path of a well or a field in it")
    return path


def open_array(node: StoreNode) -> Array:
    """An array, or the finest level of an OME-Zarr image."""
    is_bare_array = _is_array(node) and not _has_attributes(node)
    attributes = {} if is_bare_array else _attributes(node)
    if KEY in attributes and attributes.get("complete") is False:
        raise Unreadable("it is a result that is not complete yet")

    described = node.remote_documents()
    if not _is_array(node):
        node /= attributes["multiscales"][0]["datasets"][0]["path"]
    stored = Array(node, _spec(node))
    header = stored.header
    header.other_files = tuple(dict.fromkeys((*described, *header.other_files)))

    _describe_level(node, header)
    if header.axes is None:
        array_attributes = _attributes(node)
        names = array_attributes.get("_ARRAY_DIMENSIONS") or array_attributes.get("axes")
        name_axes(header, names or stored.array.domain.labels)
    stored.note_chunks("|".join(CHUNK_NAMES.values()))
    return stored


def _spec(array: StoreNode) -> dict[str, Any]:
    """How tensorstore is to open an array. Of Zarr 2's metadata it takes less than other libraries write."""
    if array.has("zarr.json"):
        return {"driver": "zarr3"}

    stated = array.document(".zarray")
    if not stated:
        raise Unreadable("the array of its finest level is missing")
    if stated.get("filters"):
        names = list_choices([repr(step["id"]) for step in stated["filters"]], ", ")
        raise Unreadable(f"it is encoded with the filters {names}, which are not read: {CODECS_ADVICE}")

    metadata = {key: stated[key] for key in ("zarr_format", "shape", "chunks", "dtype", "order", "fill_value")}
    codec = stated["compressor"]
    if codec:
        codec = {key: value for key, value in codec.items() if key not in ("checksum", "typesize")}  # Chunks say these.
    metadata |= {"compressor": codec, "filters": None, "dimension_separator": _separator(array, stated)}
    return {"driver": "zarr", "metadata": metadata, "open": True, "assume_metadata": True}


def _separator(array: StoreNode, stated: dict[str, Any]) -> str:
    """What stands between a chunk's numbers. Early nested stores do not state theirs."""
    separator = stated.get("dimension_separator")
    chunks_fit = has_chunks(array, CHUNK_NAMES[separator or "."])
    if chunks_fit is None:  # There is no listing, so ask for the first chunk by its nested name.
        first_nested_chunk = "/".join("0" * len(stated["shape"]))
        return separator or ("/" if array.has(first_nested_chunk) else ".")
    if chunks_fit:
        return separator or "."
    return "." if separator == "/" else "/"


def _has_attributes(node: StoreNode) -> bool:
    return node.has(".zattrs") or node.has("zarr.json")


def _attributes(node: StoreNode) -> dict[str, Any]:
    """A node's attributes. OME-Zarr 0.5 keeps under `ome` what earlier versions have at the top."""
    is_version_3 = node.has("zarr.json")
    attributes = node.document("zarr.json").get("attributes", {}) if is_version_3 else node.document(".zattrs")
    return attributes | attributes.get("ome", {})


def _is_array(node: StoreNode) -> bool:
    return node.has(".zarray") or (node.has("zarr.json") and node.document("zarr.json").get("node_type") == "array")


def _describe_level(array: StoreNode, header: Header) -> None:
    """Add what the OME-Zarr image that this array is a level of says about it."""
    for group in takewhile(holds, array.parents()):
        attributes = _attributes(group) if _has_attributes(group) else {}
        for multiscale in attributes.get("multiscales", ()):
            for level in multiscale["datasets"]:
                if (group / level["path"]).address == array.address:
                    describe_axes(multiscale, level, header)
                    channels = attributes.get("omero", {}).get("channels", ())
                    header.channel_names = [str(channel.get("label") or "") for channel in channels]
                    with suppress(LookupError, TypeError, ValueError, ArithmeticError, OSError):
                        header.pyramid = _pyramid(group, multiscale["datasets"], level, header)
                    return


def _pyramid(group: StoreNode, levels: list[dict[str, Any]], own: dict[str, Any], header: Header) -> Pyramid | None:
    """The levels that are reduced alike along Y and X, and along no other axis. Raises if they state no scales."""
    axes = header.axes or ""
    y = axes.index("Y")
    x = axes.index("X")
    shape = header.shape if own is levels[0] else _shape(group / levels[0]["path"])
    other_axes = [axis for axis, side in enumerate(shape) if side > 1 and axis not in (y, x)]

    reductions = {}
    for level in levels:
        factors = [coarse / fine for coarse, fine in zip(_scale(level), _scale(levels[0]), strict=True)]
        is_flat = all(factors[axis] == 1 for axis in other_axes)
        if is_flat and factors[x] >= 1 and math.isclose(factors[y], factors[x], rel_tol=ROUNDING):
            is_whole = math.isclose(factors[x], round(factors[x]), rel_tol=ROUNDING)
            reductions[level["path"]] = round(factors[x]) if is_whole else factors[x]
    if len(reductions) == 1 or own["path"] not in reductions:
        return None

    reduction = reductions[own["path"]]
    paths = tuple(f"{group.address}/{path}" for path in reductions)
    return Pyramid((shape[y], shape[x]), tuple(reductions.values()), (reduction, reduction), paths)


def _scale(level: dict[str, Any]) -> list[float]:
    return level["coordinateTransformations"][0]["scale"]


def describe_axes(multiscale: dict[str, Any], level: dict[str, Any], header: Header, x_first: bool = False) -> None:
    """Add the axes, spacing and origin that OME-NGFF states of a level. With `x_first`, its lists run backwards."""
    # Before version 0.4 an axis was only a name, and before 0.3 they were always these five.
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")]
    names = [axis["type"] if axis.get("type") in ("time", "channel") else axis["name"] for axis in axes]
    order = -1 if x_first else 1
    name_axes(header, names[::order])
    if header.axes is None:
        return
    letters = header.axes[::order]

    transformations = [*level.get("coordinateTransformations", ()), *multiscale.get("coordinateTransformations", ())]
    steps = np.ones(len(axes))
    start = np.zeros(len(axes))
    has_scale = False
    for transformation in transformations:
        scale = transformation.get("scale", ())
        if len(scale) == len(axes):
            steps = steps * scale
            start = start * scale
            has_scale = True
        translation = transformation.get("translation", ())
        if len(translation) == len(axes):
            start = start + translation

    if has_scale:
        units = [axis.get("unit") for axis in axes]
        header.spacing = calibration(zip(letters, steps, units, strict=True))
    header.origin = placement(zip(letters, start, steps, strict=True))
