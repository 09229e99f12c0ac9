"""The metadata of a multiscale image in OME-Zarr 0.4, the version that most viewers read, on Zarr 2."""

from typing import Any

import numpy as np

from gpuclassify.images.base.sink import Layout, time_and_depth
from gpuclassify.images.writers.colours import class_colour

CHUNK_SIDE = 512
COARSEST_SIDE = 256
BLOCK_LEVELS = 4
"""The levels that are written with each block. In coarser ones its share would be too small for a chunk."""

KINDS = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
UNITS = {"time": "second", "space": "micrometer"}


def axis_sizes(layout: Layout) -> dict[str, int]:
    """The axes in the order that OME prescribes, which puts the class between time and depth."""
    grid = layout.grid
    sizes = {role: grid.stack[axis] for role, axis in (time_and_depth(grid) or {}).items()}
    sizes.update(Y=grid.height, X=grid.width)
    if len(layout.bands) > 1:
        sizes["C"] = len(layout.bands)
    return {axis: int(sizes[axis]) for axis in KINDS if axis in sizes}


def level_shapes(layout: Layout) -> list[tuple[int, int]]:
    """Each level's rows and columns. Planes are classified apart, and they stay apart."""
    shapes = [(int(layout.grid.height), int(layout.grid.width))]
    while max(shapes[-1]) > COARSEST_SIDE:
        rows, cols = shapes[-1]
        shapes.append(((rows + 1) // 2, (cols + 1) // 2))
    return shapes


def array_metadata(layout: Layout, level: int, block_side: int) -> dict[str, Any]:
    """One level's `.zarray`. No chunk of the `BLOCK_LEVELS` reaches across the edge of a block."""
    leading, plane = list(axis_sizes(layout).values())[:-2], level_shapes(layout)[level]
    side = min(CHUNK_SIDE, block_side >> level) if level < BLOCK_LEVELS else CHUNK_SIDE
    return {
        "zarr_format": 2,
        "shape": [*leading, *plane],
        "chunks": [1] * len(leading) + [min(side, length) for length in plane],
        "dtype": np.dtype(layout.dtype).str,
        "compressor": {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1, "blocksize": 0},
        "fill_value": 0,
        "filters": None,
        "order": "C",
        "dimension_separator": "/",
    }


def image_attributes(layout: Layout) -> dict[str, Any]:
    """What makes a Zarr group an OME image. An axis without a known spacing has no unit."""
    axes = []
    for axis in axis_sizes(layout):
        unit = {"unit": UNITS[KINDS[axis]]} if axis in layout.grid.spacing else {}
        axes.append({"name": axis.lower(), "type": KINDS[axis], **unit})
    levels = range(len(level_shapes(layout)))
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
    return [
        {"type": "scale", "scale": [step * (2**level if axis in "YX" else 1) for axis, step in steps.items()]},
        {"type": "translation", "translation": [step * (shift if axis in "YX" else 0) for axis, step in steps.items()]},
    ]


def _channels(layout: Layout) -> list[dict[str, Any]]:
    window = {"min": 0, "max": layout.largest_value, "start": 0, "end": layout.largest_value}
    numbers = {name: number for number, name in enumerate(layout.class_names) if len(layout.bands) > 1}
    colours = [class_colour(numbers[band]) if band in numbers else (255, 255, 255) for band in layout.bands]
    return [
        {"label": band, "color": bytes(colour).hex().upper(), "active": True, "window": window}
        for band, colour in zip(layout.bands, colours, strict=True)
    ]


def halve(pixels: np.ndarray, holds_classes: bool) -> np.ndarray:
    """(band, y, x) one level coarser: the mean of each 2 x 2 pixels, or for class numbers the first of them."""
    if holds_classes:
        return pixels[:, ::2, ::2]
    _, rows, cols = pixels.shape
    if rows % 2 or cols % 2:
        pixels = np.pad(pixels, ((0, 0), (0, rows % 2), (0, cols % 2)), "edge")
    wide = {"uint8": np.uint16, "uint16": np.uint32, "float32": np.float32}[pixels.dtype.name]
    pairs = np.add(pixels[:, ::2], pixels[:, 1::2], dtype=wide)
    sums = pairs[:, :, ::2] + pairs[:, :, 1::2]
    if pixels.dtype.kind == "f":
        return sums / 4
    is_odd = sums >> 2 & 1  # Halves go to even, or each level would brighten.
    return ((sums + 1 + is_odd) >> 2).astype(pixels.dtype)
