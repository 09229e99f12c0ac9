"""The metadata of a multiscale image in OME-Zarr 0.4, the version that most viewers read, on Zarr 2."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuclassify.box import Box
from gpuclassify.images.base.sink import Layout, time_and_depth
from gpuclassify.images.writers.chunking import Chunking
from gpuclassify.images.writers.colours import class_colour

KINDS = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
UNITS = {"time": "second", "space": "micrometer"}
RAW_WINDOW = 10
"""OME demands a range to show. This one spans the scores that most networks give."""


def axis_sizes(layout: Layout) -> dict[str, int]:
    """The axes in the order that OME prescribes, which puts the class between time and depth."""
    grid = layout.grid
    sizes = {role: grid.stack[axis] for role, axis in (time_and_depth(grid) or {}).items()}
    sizes.update(Y=grid.height, X=grid.width)
    if len(layout.bands) > 1:
        sizes["C"] = len(layout.bands)
    return {axis: int(sizes[axis]) for axis in KINDS if axis in sizes}


def places(layout: Layout, chunking: Chunking, index: tuple[int, ...]) -> list[int | str]:
    """For each axis of the arrays, the letter that it has in (C, Z, Y, X), or the place of `index` along it."""
    stack: list[int | str] = list(index)
    if chunking.depth_axis is not None:
        stack.insert(chunking.depth_axis, "Z")
    roles = time_and_depth(layout.grid) or {}
    return [stack[roles[axis]] if axis in roles else axis for axis in axis_sizes(layout)]


def chunks_in(layout: Layout, chunking: Chunking, level: int, box: Box) -> Iterator[tuple[int, Box, str]]:
    """The band, the box and the file of each chunk in a box of one level."""
    shape, axes = chunking.chunk(level), places(layout, chunking, box.index)
    for chunk in box.split(shape):
        numbers: dict[int | str, int] = {
            axis: at // side for axis, at, side in zip("ZYX", chunk.start, shape, strict=True)
        }
        for band in range(len(layout.bands)):
            numbers["C"] = band
            yield band, chunk, "/".join(map(str, [level, *(numbers.get(axis, axis) for axis in axes)]))


def array_metadata(layout: Layout, chunking: Chunking, level: int) -> dict[str, Any]:
    """One level's `.zarray`."""
    chunk: dict[int | str, int] = dict(zip("ZYX", chunking.chunk(level), strict=True))
    return {
        "zarr_format": 2,
        "shape": [*list(axis_sizes(layout).values())[:-2], *chunking.whole(level).shape[1:]],
        "chunks": [chunk.get(axis, 1) for axis in places(layout, chunking, (0,) * len(layout.grid.stack))],
        "dtype": np.dtype(layout.dtype).str,
        "compressor": {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1, "blocksize": 0},
        "fill_value": 0,
        "filters": None,
        "order": "C",
        "dimension_separator": "/",
    }


def image_attributes(layout: Layout, chunking: Chunking) -> dict[str, Any]:
    """What makes a Zarr group an OME image. An axis without a known spacing has no unit."""
    axes = []
    for axis in axis_sizes(layout):
        unit = {"unit": UNITS[KINDS[axis]]} if axis in layout.grid.spacing else {}
        axes.append({"name": axis.lower(), "type": KINDS[axis], **unit})
    levels = range(chunking.levels)
    multiscale = {
        "version": "0.4",
        "name": layout.content,
        "axes": axes,
        "datasets": [{"path": str(level), "coordinateTransformations": _placing(layout, level)} for level in levels],
        "type": "nearest" if layout.holds_classes else "mean",
    }
    return {"multiscales": [multiscale], "omero": {"version": "0.4", "channels": _channels(layout)}}


def _placing(layout: Layout, level: int) -> list[dict[str, Any]]:
    steps = {axis: float(layout.grid.spacing.get(axis, 1)) for axis in axis_sizes(layout)}
    # A mean lies at the centre of the pixels that it covers, and a sample on the first of them.
    shift = 0 if layout.holds_classes else (2**level - 1) / 2
    first = {axis: float(layout.grid.origin.get(axis, 0)) + (shift if axis in "YX" else 0) for axis in steps}
    return [
        {"type": "scale", "scale": [step * (2**level if axis in "YX" else 1) for axis, step in steps.items()]},
        {"type": "translation", "translation": [step * first[axis] for axis, step in steps.items()]},
    ]


def _channels(layout: Layout) -> list[dict[str, Any]]:
    low, high = layout.value_range or (-RAW_WINDOW, RAW_WINDOW)
    window = {"min": low, "max": high, "start": low, "end": high}
    numbers = {name: number for number, name in enumerate(layout.class_names) if len(layout.bands) > 1}
    colours = [class_colour(numbers[band]) if band in numbers else (255, 255, 255) for band in layout.bands]
    return [
        {"label": band, "color": bytes(colour).hex().upper(), "active": True, "window": window}
        for band, colour in zip(layout.bands, colours, strict=True)
    ]


def halve(pixels: np.ndarray, holds_classes: bool) -> np.ndarray:
    """(band, z, y, x) one level coarser: the mean of each 2 x 2 pixels, or for class numbers the first of them."""
    if holds_classes:
        return pixels[..., ::2, ::2]
    rows, cols = pixels.shape[2:]
    if rows % 2 or cols % 2:
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, rows % 2), (0, cols % 2)), "edge")
    wide = {"uint8": np.uint16, "uint16": np.uint32, "float32": np.float32}[pixels.dtype.name]
    pairs = np.add(pixels[:, :, ::2], pixels[:, :, 1::2], dtype=wide)
    sums = pairs[..., ::2] + pairs[..., 1::2]
    if pixels.dtype.kind == "f":
        return sums / 4
    is_odd = sums >> 2 & 1  # Halves go to even, or each level would brighten.
    return ((sums + 1 + is_odd) >> 2).astype(pixels.dtype)
