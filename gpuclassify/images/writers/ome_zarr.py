"""The metadata of a multiscale image: OME-Zarr 0.4 on Zarr 2, which most viewers read, or 0.5 on sharded Zarr 3."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.images.base.sink import Layout, stack_roles, stack_sizes
from gpuclassify.images.writers.chunking import Chunking, at_level
from gpuclassify.images.writers.colours import band_colours, class_colour

KINDS = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
UNITS = {"time": "second", "space": "micrometer"}
BLOSC_CODEC = "zstd"
BLOSC_LEVEL = 1
RAW_WINDOW = 10
"""OME demands a range to show. This one spans the scores that most networks give."""


def axis_sizes(layout: Layout) -> dict[str, int]:
    """The axes in the order that OME prescribes, which puts the class between time and depth."""
    grid = layout.grid
    sizes = stack_sizes(grid)
    sizes.update(Y=grid.height, X=grid.width)
    if len(layout.bands) > 1:
        sizes["C"] = len(layout.bands)
    return {axis: int(sizes[axis]) for axis in KINDS if axis in sizes}


def places(layout: Layout, chunking: Chunking, index: tuple[int, ...]) -> list[int | str]:
    """For each axis of the arrays, the letter that it has in (C, Z, Y, X), or the place of `index` along it."""
    stack: list[int | str] = list(index)
    if chunking.depth_axis is not None:
        stack.insert(chunking.depth_axis, "Z")
    roles = stack_roles(layout.grid) or {}
    return [stack[roles[axis]] if axis in roles else axis for axis in axis_sizes(layout)]


def files(layout: Layout, chunking: Chunking, level: int, box: Box) -> Iterator[str]:
    """The names of the files that hold a box of one level: a chunk of one band each, or a shard of all."""
    shape = chunking.file(level)
    axes = places(layout, chunking, box.index)
    if chunking.is_sharded:
        folder = f"{level}/c"
        band_files = 1
    else:
        folder = str(level)
        band_files = len(layout.bands)

    file_indices: dict[int | str, range] = {"C": range(band_files)}
    for letter, start, stop, side in zip("ZYX", box.start, box.stop, shape, strict=True):
        file_indices[letter] = range(start // side, math.ceil(stop / side))
    name_parts = [map(str, file_indices.get(axis, [axis])) for axis in axes]
    return map("/".join, product([folder], *name_parts))


def block_files(layout: Layout, chunking: Chunking, block: Box) -> Iterator[str]:
    for level in range(chunking.block_levels):
        yield from files(layout, chunking, level, at_level(block, level))


def max_file_count(layout: Layout, chunking: Chunking) -> int:
    """How many files hold a store's pixels, at most. Chunks of zeros take none."""
    files_per_volume = 0
    for level in range(chunking.levels):
        files_per_axis = np.ceil(np.divide(chunking.whole(level).shape, chunking.file(level)))
        files_per_volume += int(files_per_axis.prod())

    volumes = math.prod(layout.grid.stack) // chunking.extent[0]
    band_files = 1 if chunking.is_sharded else len(layout.bands)
    return files_per_volume * volumes * band_files


def array_metadata(layout: Layout, chunking: Chunking, level: int) -> dict[str, Any]:
    """One level's `.zarray` or `zarr.json`."""

    def along_axes(shape: Triple, bands: int = 1) -> list[int]:
        sides: dict[int | str, int] = dict(zip("CZYX", (bands, *shape), strict=True))
        return [sides.get(axis, 1) for axis in places(layout, chunking, (0,) * len(layout.grid.stack))]

    sizes = axis_sizes(layout)
    dtype = np.dtype(layout.dtype)
    chunk = along_axes(chunking.chunk(level))
    shape = [*list(sizes.values())[:-2], *chunking.whole(level).shape[1:]]

    if not chunking.is_sharded:
        return {
            "zarr_format": 2,
            "shape": shape,
            "chunks": chunk,
            "dtype": dtype.str,
            "compressor": {"id": "blosc", "cname": BLOSC_CODEC, "clevel": BLOSC_LEVEL, "shuffle": 1, "blocksize": 0},
            "fill_value": 0,
            "filters": None,
            "order": "C",
            "dimension_separator": "/",
        }

    little_endian = _named("bytes", endian="little")
    blosc = _named(
        "blosc", cname=BLOSC_CODEC, clevel=BLOSC_LEVEL, shuffle="shuffle", typesize=dtype.itemsize, blocksize=0
    )
    index = {"index_codecs": [little_endian, {"name": "crc32c"}], "index_location": "end"}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.name,
        "chunk_grid": _named("regular", chunk_shape=along_axes(chunking.file(level), len(layout.bands))),
        "chunk_key_encoding": _named("default", separator="/"),
        "fill_value": 0,
        "codecs": [_named("sharding_indexed", chunk_shape=chunk, codecs=[little_endian, blosc], **index)],
        "dimension_names": [axis.lower() for axis in sizes],
    }


def _named(name: str, **configuration: object) -> dict[str, Any]:
    return {"name": name, "configuration": configuration}


def image_attributes(layout: Layout, chunking: Chunking) -> dict[str, Any]:
    """What makes a Zarr group an OME image. An axis without a known spacing has no unit."""
    axes = []
    for axis in axis_sizes(layout):
        unit = {"unit": UNITS[KINDS[axis]]} if axis in layout.grid.spacing else {}
        axes.append({"name": axis.lower(), "type": KINDS[axis], **unit})

    levels = range(chunking.levels)
    multiscale = {
        "name": layout.content,
        "axes": axes,
        "datasets": [
            {"path": str(level), "coordinateTransformations": _transformations(layout, level)} for level in levels
        ],
        "type": "nearest" if layout.holds_classes else "mean",
    }

    version = {} if chunking.is_sharded else {"version": "0.4"}
    image = {"multiscales": [version | multiscale], "omero": version | {"channels": _channels(layout)}}
    if layout.holds_classes and len(layout.bands) == 1:
        image["image-label"] = version | _label_values(() if layout.values == "ids" else layout.class_names)
    return {"ome": {"version": "0.5", **image}} if chunking.is_sharded else image


def _label_values(names: tuple[str, ...]) -> dict[str, Any]:
    """Each class's colour and name. Class 0 is clear, as in an overlay."""
    if not names:
        return {}
    colours = [[*class_colour(number), 255 if number else 0] for number in range(len(names))]
    return {
        "colors": [{"label-value": number, "rgba": rgba} for number, rgba in enumerate(colours)],
        "properties": [{"label-value": number, "name": name} for number, name in enumerate(names)],
    }


def _transformations(layout: Layout, level: int) -> list[dict[str, Any]]:
    """A level's scale and translation in physical units."""
    # A mean lies at the centre of the pixels that it covers, and a sample on the first of them.
    shift = 0 if layout.holds_classes else (2**level - 1) / 2
    scale = []
    translation = []
    for axis in axis_sizes(layout):
        spacing = float(layout.grid.spacing.get(axis, 1))
        origin = float(layout.grid.origin.get(axis, 0))
        is_reduced = axis in "YX"
        scale.append(spacing * (2**level if is_reduced else 1))
        translation.append(spacing * (origin + (shift if is_reduced else 0)))
    return [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]


def _channels(layout: Layout) -> list[dict[str, Any]]:
    low, high = layout.value_range or (-RAW_WINDOW, RAW_WINDOW)
    window = {"min": low, "max": high, "start": low, "end": high}
    return [
        {"label": band, "color": bytes(colour).hex().upper(), "active": True, "window": window}
        for band, colour in zip(layout.bands, band_colours(layout), strict=True)
    ]
