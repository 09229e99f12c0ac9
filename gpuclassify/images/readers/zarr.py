"""Zarr 2 and 3 and OME-Zarr. tensorstore reads the chunks; the attributes say which array is the image."""

import json
import os
import re
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify.errors import require
from gpuclassify.images.base.axes import name_axes
from gpuclassify.images.base.formats import is_zarr
from gpuclassify.images.base.record import KEY
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.spacing import calibration, placement
from gpuclassify.images.base.stored import Header, Index, Stored, Unreadable, cache_bytes, check_limits, list_choices

MOST_GROUPS = 10_000
CODECS_ADVICE = "save it with Blosc, Zstandard or gzip alone"


def open_stored(folder: Path, options: ReadOptions, opened: ExitStack) -> Stored:
    if not is_zarr(folder):
        os.scandir(folder).close()  # It says why, if the folder cannot be entered.
        raise Unreadable("it is a folder, but no Zarr array or group")
    node = _choose_image(folder, options)
    attributes = _attributes(node)
    if KEY in attributes and attributes.get("complete") is False:
        raise Unreadable("it is a result that is not complete yet")
    if not _is_array(node):
        node /= attributes["multiscales"][0]["datasets"][0]["path"]
    tensorstore = require("tensorstore", "zarr", "Reading Zarr")
    spec = _spec(node)
    try:
        array = tensorstore.open(spec, read=True).result()
    except ValueError as error:
        if lacking := re.search(r'"([^"]{1,40})" is not registered', str(error)):
            raise Unreadable(f"it is encoded with {lacking[1]!r}, which is not read: {CODECS_ADVICE}") from None
        raise
    header = Header(array.shape, array.dtype.numpy_dtype, chunks=array.chunk_layout.read_chunk.shape)
    check_limits(header)
    names = _attributes(node).get("_ARRAY_DIMENSIONS") or _attributes(node).get("axes") or array.domain.labels
    _describe_level(node.resolve(), header)
    name_axes(header, names)
    if not (_has_chunks(node, "/") or _has_chunks(node, ".")):
        header.notices.append(f"it holds no chunks, so every pixel is read as its fill value, {array.fill_value or 0}")
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes(header)}})
    stored = _Array(tensorstore.open(spec, read=True, context=context).result(), header)
    opened.callback(stored.release)
    return stored


def _spec(array: Path) -> dict[str, Any]:
    """How tensorstore is to open an array. Of Zarr 2's metadata it takes less than other libraries write."""
    spec = {"kvstore": {"driver": "file", "path": f"{array.resolve()}/"}, "recheck_cached_data": False}
    if (array / "zarr.json").is_file():
        return spec | {"driver": "zarr3"}
    stated = json.loads((array / ".zarray").read_bytes())
    if stated.get("filters"):
        names = list_choices([repr(step["id"]) for step in stated["filters"]], ", ")
        raise Unreadable(f"it is encoded with the filters {names}, which are not read: {CODECS_ADVICE}")
    metadata = {key: stated[key] for key in ("zarr_format", "shape", "chunks", "dtype", "order", "fill_value")}
    if codec := stated["compressor"]:
        codec = {key: value for key, value in codec.items() if key not in ("checksum", "typesize")}  # Chunks say these.
    separator = stated.get("dimension_separator") or "."
    if not _has_chunks(array, separator):  # Early nested stores do not state theirs.
        separator = "/" if separator == "." else "."
    metadata |= {"compressor": codec, "filters": None, "dimension_separator": separator}
    return spec | {"driver": "zarr", "metadata": metadata, "open": True, "assume_metadata": True}


def _has_chunks(array: Path, separator: str) -> bool:
    """Whether any chunk is named with this separator."""
    pattern = r"(c|[0-9]+)(\.[0-9]+)+" if separator == "." else "c|[0-9]+"
    with os.scandir(array) as entries:
        return any(re.fullmatch(pattern, entry.name) for entry in entries)


class _Array(Stored):
    def __init__(self, array: Any, header: Header) -> None:
        self._array, self.header = array, header

    def read(self, index: Index) -> np.ndarray:
        return self._array[index].read().result()

    def release(self) -> None:
        """Let go of the cache."""
        self._array = None


def _document(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _attributes(node: Path) -> dict[str, Any]:
    """A node's attributes. OME-Zarr 0.5 keeps under `ome` what earlier versions have at the top."""
    attributes = _document(node / "zarr.json").get("attributes") or _document(node / ".zattrs")
    return attributes | attributes.get("ome", {})


def _is_array(node: Path) -> bool:
    return (node / ".zarray").is_file() or _document(node / "zarr.json").get("node_type") == "array"


def _is_image(node: Path) -> bool:
    if not _is_array(node):
        return not {"multiscales", KEY}.isdisjoint(_attributes(node))
    return len((_document(node / "zarr.json") or _document(node / ".zarray"))["shape"]) >= 2


def _choose_image(root: Path, options: ReadOptions) -> Path:
    """The node that the options mean. bioformats2raw stores each series as a group named by its number."""
    node = root / (options.dataset or "").strip("/")
    if _is_image(node):
        if options.series:
            raise Unreadable(f"there is no --series {options.series}: it holds one image")
        return node
    if options.series is not None and _is_image(node / str(options.series)):
        return node / str(options.series)
    asked_well = is_zarr(node) and not options.series
    images = _images_under(node if asked_well else root)
    if not images:
        raise Unreadable("it holds no array with two or more axes")
    if len(images) == 1 and asked_well:
        return images[0]
    problem = "it holds several images" if asked_well else "it holds no such image"
    choices = list_choices([repr(image.relative_to(root).as_posix()) for image in images])
    raise Unreadable(f"{problem}: choose with --dataset from {choices}")


def _images_under(root: Path) -> list[Path]:
    images, waiting = [], deque([root])
    for _ in range(MOST_GROUPS):
        if not waiting:
            break
        node = waiting.popleft()
        if _is_image(node):
            images.append(node)
        elif not _is_array(node):
            waiting.extend(sorted(child for child in node.iterdir() if is_zarr(child)))
    return images


def _describe_level(array: Path, header: Header) -> None:
    """Add what the OME-Zarr image that this array is a level of says about it."""
    for group in array.parents:
        if not is_zarr(group):
            return
        attributes = _attributes(group)
        for multiscale in attributes.get("multiscales", ()):
            for level in multiscale["datasets"]:
                if (group / level["path"]).resolve() == array:
                    _describe_axes(multiscale, level, header)
                    channels = attributes.get("omero", {}).get("channels", ())
                    header.channel_names = [str(channel.get("label") or "") for channel in channels]
                    return


def _describe_axes(multiscale: dict[str, Any], level: dict[str, Any], header: Header) -> None:
    # Before version 0.4 an axis was only a name, and before 0.3 they were always these five.
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")]
    names = [axis["type"] if axis.get("type") in ("time", "channel") else axis["name"] for axis in axes]
    name_axes(header, names)
    if (letters := header.axes) is None:
        return
    transformations = [*level.get("coordinateTransformations", ()), *multiscale.get("coordinateTransformations", ())]
    steps, start = np.ones(len(axes)), np.zeros(len(axes))
    for transformation in transformations:
        if len(scale := transformation.get("scale", ())) == len(axes):
            steps, start = steps * scale, start * scale
        if len(translation := transformation.get("translation", ())) == len(axes):
            start = start + translation
    if any(len(transformation.get("scale", ())) == len(axes) for transformation in transformations):
        header.spacing = calibration(zip(letters, steps, (axis.get("unit") for axis in axes), strict=True))
    header.origin = placement(zip(letters, start, steps, strict=True))
