"""How a Zarr store is divided: into the levels of its pyramid, blocks, and shards and chunks that nest in those.

A block is what one worker computes and writes at once. Its sides are powers of two, so it halves evenly at each level.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpuclassify.box import Box, Triple, triple
from gpuclassify.images.base.sink import Packing

PLANE_BLOCK = (1, 2048, 2048)
PLANE_BLOCK_BYTES = 2**27
"""The most bytes of a plane's block, in all outputs together. With many bands the block shrinks to this."""
PLANE_CHUNK = (1, 512, 512)
VOLUME_CHUNK = (64, 128, 128)
SMALLEST_VOLUME_BLOCK = (64, 256, 256)
SHARDED_PLANE_BLOCK = (1, 4096, 4096)
SMALLEST_SHARDED_BLOCK = (128, 512, 512)
"""Each level of a block takes a file, so only large blocks make few."""
SHARD_VOXELS = 2**25
"""A larger block is several shards deep."""
BLOCK_BYTES = 2**29
"""The most that a volume's block grows to, in all outputs together."""
HALO_BLOCK_VOXELS = 2**24
"""Under a network with a halo no tile is larger, so a larger block would save no work."""
EXTRA_WORK = 0.25
"""A volume's block grows until its halo is no more than this share."""
BLOCK_WINDOWS = 4
"""Blended windows along each side of a block. Those across its edge may be computed twice."""

COARSEST_SIDE = 256
BLOCK_LEVELS = 4
"""The levels that are written with each block. In coarser ones its share would be too small for a chunk."""
STRIP_BYTES = 2**19
"""So much is halved at a time, which stays in a core's cache."""


@dataclass(frozen=True)
class Chunking:
    """The division of one plane or volume. Each level halves Y and X."""

    extent: Triple
    block: Triple
    depth_axis: int | None = None
    """The stack axis along which blocks are deep, if they are."""
    packing: Packing = Packing()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        are_powers_of_two = all(side >= 1 and side.bit_count() == 1 for side in self.block)
        if not are_powers_of_two or min(self.block[1:]) < 2**BLOCK_LEVELS // 2:
            raise ValueError(f"blocks of {self.block} cannot be halved for every level")

    @property
    def is_sharded(self) -> bool:
        return self.packing.zarr_version == 3

    @property
    def levels(self) -> int:
        return count_levels(*self.extent[1:])

    @property
    def block_levels(self) -> int:
        return min(self.levels, BLOCK_LEVELS)

    def whole(self, level: int) -> Box:
        return at_level(Box((0, 0, 0), self.extent), level)

    @lru_cache(64)  # noqa: B019 (it is small)
    def chunk(self, level: int) -> Triple:
        """A level's chunk shape. No chunk of the `block_levels` reaches across the edge of a block."""
        largest = largest_chunk(self.packing, is_deep=self.depth_axis is not None)
        limits = [largest, self.whole(level).shape]
        if level < BLOCK_LEVELS:
            limits.append(_shape_at_level(self.block, level))
        return triple(map(min, *limits))

    @property
    def piece(self) -> Triple:
        """The least part of a block that is whole files at every level. Its pyramid is made and stored at once."""
        level = BLOCK_LEVELS - 1
        depth, rows, cols = self.chunk(level)
        if not self.is_sharded:
            return depth, rows << level, cols << level

        block_depth, block_rows, block_cols = self.block
        shard_depth = max(SHARD_VOXELS // (block_rows * block_cols), depth)
        return min(shard_depth, block_depth), block_rows, block_cols

    def file(self, level: int) -> Triple:
        """What one file holds: a chunk, or a shard. A coarse level's shard is made from no more than a piece."""
        if not self.is_sharded:
            return self.chunk(level)

        halvings = level if level < BLOCK_LEVELS else 1
        shard = map(min, _shape_at_level(self.piece, halvings), self.whole(level).shape)
        sides = zip(shard, self.chunk(level), strict=True)
        return triple(math.ceil(side / chunk_side) * chunk_side for side, chunk_side in sides)

    def is_block(self, box: Box) -> bool:
        is_aligned = all(start % side == 0 for start, side in zip(box.start, self.block, strict=True))
        return is_aligned and box == Box(box.start, self.block, box.index).intersect(self.whole(0))


def largest_chunk(packing: Packing, is_deep: bool) -> Triple:
    """The chunk shape that was asked for, or the default. `--chunks N` is a cube where blocks are deep."""
    if not packing.chunks:
        return VOLUME_CHUNK if is_deep else PLANE_CHUNK
    sides = packing.chunks
    if len(sides) == 1:
        sides *= 3 if is_deep else 2
    return triple((1, *sides)[-3:])


def count_levels(height: int, width: int) -> int:
    """How many levels a pyramid needs until its coarsest fits within `COARSEST_SIDE`."""
    return 1 + ((max(height, width) - 1) // COARSEST_SIDE).bit_length()


def at_level(box: Box, level: int) -> Box:
    """The pixels of a level that a box of level 0 goes into."""
    z, y, x = box.start
    depth, rows, cols = box.shape
    top = y >> level
    left = x >> level
    bottom = -(-(y + rows) >> level)
    right = -(-(x + cols) >> level)
    return Box((z, top, left), (depth, bottom - top, right - left), box.index)


def _shape_at_level(shape: Triple, level: int) -> Triple:
    return at_level(Box((0, 0, 0), shape), level).shape


def halve(pixels: np.ndarray, holds_classes: bool) -> np.ndarray:
    """(..., y, x) one level coarser: the mean of each 2 x 2 pixels, or for class numbers the first of them."""
    if holds_classes:
        return pixels[..., ::2, ::2]

    rows, cols = pixels.shape[-2:]
    if rows % 2 or cols % 2:
        padding = [(0, 0)] * (pixels.ndim - 2) + [(0, rows % 2), (0, cols % 2)]
        pixels = np.pad(pixels, padding, "edge")

    if pixels.dtype.kind == "f":
        pairs = pixels[..., ::2, :] + pixels[..., 1::2, :]
        return (pairs[..., ::2] + pairs[..., 1::2]) / 4

    *planes, rows, cols = pixels.shape
    all_rows = np.ascontiguousarray(pixels).reshape(-1, cols)
    means = np.empty((len(all_rows) // 2, cols // 2), pixels.dtype)
    step = math.ceil(STRIP_BYTES / all_rows[:2].nbytes)
    for top in range(0, len(means), step):
        means[top : top + step] = _rounded_means(all_rows[2 * top : 2 * (top + step)])
    return means.reshape(*planes, rows // 2, cols // 2)


def _rounded_means(strip: np.ndarray) -> np.ndarray:
    """The mean of each 2 x 2 unsigned values. Halves go to even, or each level would brighten.

    Two neighbours are read as one number of twice the width, which spares NumPy its slow casts and strides.
    """
    neighbours = strip.view(f"u{2 * strip.itemsize}")
    pair_sums = neighbours >> 8 * strip.itemsize
    pair_sums += neighbours & np.iinfo(strip.dtype).max
    sums = pair_sums[::2] + pair_sums[1::2]
    is_odd = (sums >> 2) & 1
    sums += is_odd + 1
    return sums >> 2


def plane_block(extent: Triple, pixel_bytes: int, packing: Packing) -> Triple:
    """The block for a 2-D network: a square that fits `PLANE_BLOCK_BYTES` and holds the chunks that were asked for."""
    side = (SHARDED_PLANE_BLOCK if packing.zarr_version == 3 else PLANE_BLOCK)[1]
    while _voxels((1, side, side), extent) * pixel_bytes > PLANE_BLOCK_BYTES and side > 2**BLOCK_LEVELS:
        side //= 2
    if packing.chunks:
        side = max(side, *packing.chunks[-2:])
    return 1, side, side


def packed_block(block: Triple, extent: Triple, voxel_bytes: int, packing: Packing) -> Triple:
    """A volume's block, grown for shards and to hold the chunks that were asked for."""
    if packing.zarr_version == 3:
        grown = list(map(max, block, SMALLEST_SHARDED_BLOCK))
        block = triple(_shrunk(grown, extent, block, BLOCK_BYTES // voxel_bytes))
    if packing.chunks:
        block = triple(map(max, block, largest_chunk(packing, is_deep=True)))
    return block


def halo_block(extent: Triple, margin: Triple, voxel_bytes: int) -> Triple:
    """The block for a network that computes `margin` more voxels along each axis than it is asked for."""
    max_voxels = min(BLOCK_BYTES // voxel_bytes, HALO_BLOCK_VOXELS)
    block = _shrunk(list(SMALLEST_VOLUME_BLOCK), extent, (1, 1, 1), max_voxels)

    def overhead(axis: int) -> float:
        return margin[axis] / block[axis] if block[axis] < extent[axis] else 0

    while 2 * _voxels(block, extent) <= max_voxels:
        relative_work = math.prod(1 + overhead(axis) for axis in range(3))
        if relative_work <= 1 + EXTRA_WORK:
            break
        costliest_axis = max((2, 1, 0), key=overhead)
        block[costliest_axis] *= 2
    return triple(block)


def blended_block(extent: Triple, window: Sequence[float], voxel_bytes: int) -> Triple:
    """The block for a network with blended windows. `window` is a window's shape in result voxels."""
    block = []
    for window_side, image_side, min_side in zip(window, extent, SMALLEST_VOLUME_BLOCK, strict=True):
        wanted_side = 2 ** round(math.log2(BLOCK_WINDOWS * window_side))
        covering_side = 2 ** (image_side - 1).bit_length()
        block.append(max(min(wanted_side, covering_side), min_side))
    return triple(_shrunk(block, extent, window, BLOCK_BYTES // voxel_bytes))


def _voxels(block: Sequence[int], extent: Triple) -> int:
    return math.prod(map(min, block, extent))


def _shrunk(block: list[int], extent: Triple, unit: Sequence[float], max_voxels: int) -> list[int]:
    """Halve a block until it fits `max_voxels`, each time along the side that is the most units long."""
    while _voxels(block, extent) > max_voxels:
        halvable = [axis for axis in range(3) if block[axis] > 2**BLOCK_LEVELS]
        if not halvable:
            break
        longest = max(halvable, key=lambda axis: min(block[axis], extent[axis]) / unit[axis])
        block[longest] //= 2
    return block
