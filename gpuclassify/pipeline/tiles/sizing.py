"""The shapes of tiles: as large as the host and the engine have room for, so that little of them is halo."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuclassify.box import Triple, triple
from gpuclassify.engines.base.interface import Engine
from gpuclassify.images.base.source import Source
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.layers import Pair
from gpuclassify.pipeline.tiles.cover import MAX_WINDOW_PIXELS
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.pipeline.tiles.packed import BATCH_COLUMNS, band_rows, pixels_per_patch

ROWS_PER_WINDOW = 16
"""A patch model's tiles are at least this many windows tall, where memory allows, so that little of them is halo."""
MASKED_SIDE = 512
"""Under a mask a patch model's tiles are small, so that many are empty."""
PACKED_PIXELS = 192 * 224**2
"""The limit on the patches of a tile, if they are packed. So many keep a card busy, and still come from the heap."""
MAX_PIXELS = 2**24
"""The limit on an image model's tile, as the network sees it."""
MAX_LARGE_PIXELS = 2**27
"""The same limit where `wants_large_tiles`."""
MAX_WINDOWS = 4096
"""The limit on the windows that lie side by side in a tile, since each has its passes listed."""
GUARANTEED_SCORES = 2**26
"""An image model's tile may hold this many scores, however little of the host's memory is its share."""
PIXEL_COPIES = 2
"""A tile's pixels are held as they were read, and as the engine gets them."""


class TileLimits(NamedTuple):
    """What an engine and the host have room for."""

    fits: Callable[[Triple], bool]
    """Whether the device has room for a tile with so many results."""
    patch_side: int
    """The side of a patch model's square tile that suits the device."""
    on_card: bool
    host_bytes: int
    """Roughly the most host memory that one tile may take."""

    @classmethod
    def of(cls, engine: Engine, host_bytes: int) -> "TileLimits":
        return cls(engine.fits, engine.tile_side, engine.info.on_card, host_bytes)


def tile_shape(
    shape: Triple,
    geometry: Geometry,
    limits: TileLimits,
    result_bytes: int,
    is_masked: bool = False,
    wanted: Triple | None = None,
    chunk_height: int = 1,
) -> Triple:
    """The shape of the tiles for a box of results. Runs and estimates both ask here.

    `result_bytes` is the host's memory for each result, and `wanted` is `--tile`.
    """
    footprint = geometry.model.footprint
    if footprint.tiling == "blended" and not footprint.window:
        return shape  # Every part of it would cost as much as the whole.

    affordable = limits.host_bytes // result_bytes
    if wanted:
        tile = triple(map(min, wanted, shape))
    elif geometry.packs_patches:
        tile = _packed_tile(shape, geometry, limits, affordable, chunk_height)
    elif footprint.tiling == "windows":
        tile = _patch_model_tile(shape, geometry, limits, affordable, is_masked)
    else:
        max_results = _max_results(geometry, limits, affordable)
        tile = largest_fitting_shape(shape, lambda part: math.prod(part) <= max_results, margins(footprint))

    def fits_device(part: Triple) -> bool:
        if geometry.packs_patches:  # The engine gets them as one column.
            return limits.fits((1, (math.prod(part) - 1) * footprint.min_input[1] + 1, 1))
        network_shape = geometry.scale.shape(geometry.span(part))
        return limits.fits(network_shape)

    return largest_fitting_shape(tile, fits_device, margins(footprint))


def bytes_per_result(source: Source, geometry: Geometry, product_bytes: int, on_card: bool) -> int:
    """Roughly the host's memory for each result of a tile: for its pixels, its scores and its products."""
    growth = max(math.prod(geometry.scale.factors), 1)
    pixel_bytes = PIXEL_COPIES * source.channels * source.dtype.itemsize
    score_bytes = 0 if on_card else 8 * _map_count(geometry) * growth
    pixels_per_result = pixels_per_patch(geometry) if geometry.packs_patches else math.prod(geometry.steps)
    return math.ceil((pixel_bytes + score_bytes) * pixels_per_result + product_bytes)


def pinned_bytes(geometry: Geometry, host_bytes: int) -> int:
    """Roughly the pinned memory for a tile that takes `host_bytes`. Of packed patches, only one copy is pinned."""
    return host_bytes // PIXEL_COPIES if geometry.packs_patches else host_bytes


def _map_count(geometry: Geometry) -> int:
    return max(geometry.model.classes, geometry.model.maps)


def wants_large_tiles(footprint: Footprint, on_card: bool) -> bool:
    """Whether few, large tiles are best: in a volume, many blended windows cross a tile's edge, and may run twice."""
    return on_card and footprint.tiling == "blended" and footprint.axes == 3


def _max_results(geometry: Geometry, limits: TileLimits, affordable: int) -> float:
    """The most results in an image model's tile, given those that its share of the host's memory holds."""
    footprint = geometry.model.footprint
    growth = max(math.prod(geometry.scale.factors), 1)
    min_pixels = min(MAX_WINDOW_PIXELS[footprint.axes], GUARANTEED_SCORES // _map_count(geometry))
    max_pixels = MAX_LARGE_PIXELS if wants_large_tiles(footprint, limits.on_card) else MAX_PIXELS
    if footprint.window:
        max_pixels = min(max_pixels, MAX_WINDOWS * math.prod(footprint.window))

    results = max(affordable, min_pixels / growth)
    return min(results, max_pixels / growth)


def _packed_tile(shape: Triple, geometry: Geometry, limits: TileLimits, affordable: int, chunk_height: int) -> Triple:
    patches = max(min(limits.patch_side**2, affordable, PACKED_PIXELS // pixels_per_patch(geometry)), 1)
    rows = band_rows(geometry, chunk_height)
    if limits.on_card:
        batch = BATCH_COLUMNS * rows
        patches = max(patches - patches % batch, batch)
    rows = min(shape[1], rows, patches)
    return 1, rows, min(shape[2], patches // rows)


def _patch_model_tile(
    shape: Triple, geometry: Geometry, limits: TileLimits, affordable: int, is_masked: bool
) -> Triple:
    footprint = geometry.model.footprint
    windows = limits.patch_side**2 / math.prod(geometry.scale.factors)
    side = max(math.isqrt(min(int(windows), affordable)), 1)
    if footprint.axes == 3:
        return largest_fitting_shape(shape, lambda part: math.prod(part) <= side**2, margins(footprint))
    if is_masked:
        masked_side = max(MASKED_SIDE // geometry.covering.stride, 16)
        return 1, *patch_tile(shape[1:], min(side, masked_side))
    return 1, *patch_tile(shape[1:], side, ROWS_PER_WINDOW * footprint.min_input[1])


def patch_tile(size: Pair, side: int, min_rows: int | None = None) -> Pair:
    """The shape of a patch model's even tiles, of at most side x side pixels.

    A plane with no more stays whole, unless it is a mere strip.
    With `min_rows` they are as wide as that many rows allow, since files store their pixels row by row.
    """
    height, width = size
    max_pixels = side * side
    max_length = 8 * side  # A thinner tile would be mostly halo.
    fewest_rows = min(height, min_rows or side, side)

    cols = _even_part(width, min(max_pixels // fewest_rows, max_length))
    rows = _even_part(height, min(max_pixels // cols, max_length))
    return rows, cols


def _even_part(length: int, max_length: int) -> int:
    """The length of the fewest equal parts that are no longer than `max_length`."""
    parts = math.ceil(length / max_length)
    return math.ceil(length / parts)


def margins(footprint: Footprint) -> Triple:
    """About how much more than its results a tile reads, along each axis."""
    if footprint.tiling == "blended" and footprint.window:
        return footprint.window
    return triple(np.add(*footprint.halo) + footprint.alignment)


def largest_fitting_shape(shape: Triple, fits: Callable[[Triple], bool], margin: Triple = (1, 1, 1)) -> Triple:
    """The largest even part of a shape that fits. The side that is longest for its margin is cut first."""
    part = list(shape)
    while max(part) > 1 and not fits(triple(part)):
        axis = max(range(3), key=lambda axis: (part[axis] > 1, part[axis] / margin[axis]))
        part[axis] = _even_part(shape[axis], part[axis] * 7 // 8)
    return triple(part)
