"""Packs a tile's patches into one column, so that only those under the mask are read and classified."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.box import Box, Triple
from gpuclassify.engines.base.interface import Pass, Tile
from gpuclassify.images.base.stored import is_interleaved
from gpuclassify.pipeline.tiles.cover import group_passes
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.pipeline.tiles.reader import TileReader

MAX_BAND_ROWS = 16
MAX_BAND_HEIGHT = 16 * 240
"""The limits on a band of tiles, in patches and in pixels. Its results are held until their rows are whole."""
BATCH_COLUMNS = 2
"""For a card, a tile is filled up to a multiple of so many columns: each new size of batch has to be set up."""
PART_COLUMNS = 12
"""So many columns of patches are read at once. Each read costs the interpreter time, and a large one costs memory."""
MAX_WIDENING = 8
"""Under a mask, a tile may be so many times as wide as a full one."""


def pixels_per_patch(geometry: Geometry) -> int:
    """The pixels that a patch takes in memory: its own, or with a wide stride those that are read around it."""
    return max(math.prod(geometry.steps), math.prod(geometry.model.footprint.min_input))


def band_rows(geometry: Geometry, chunk_height: int) -> int:
    """The rows of patches in a tile. Where it can, a band ends where chunks do, so that no two bands share any."""
    stride = geometry.covering.stride
    max_rows = min(max(MAX_BAND_HEIGHT // math.isqrt(pixels_per_patch(geometry)), 1), MAX_BAND_ROWS)
    period = math.lcm(stride, chunk_height) // stride
    return max_rows - max_rows % period or max_rows


def cut_by_count(band: Box, wanted: np.ndarray, max_patches: int) -> Iterator[Box]:
    """A band of results as tiles, each with as many of the `wanted` (z, y, x) as fit. Full batches run fastest."""
    _, rows, cols = band.shape
    max_cols = MAX_WIDENING * max_patches // rows
    counts_before = np.concatenate([[0], wanted.sum((0, 1)).cumsum()])
    first = 0
    while first < cols:
        full = int(counts_before.searchsorted(counts_before[first] + max_patches, "right")) - 1
        stop = min(full, first + max_cols)
        yield replace(band, start=(*band.start[:2], band.start[2] + first), shape=(1, rows, stop - first))
        first = stop


def read_packed(reader: TileReader, results: Box, wanted: np.ndarray, on_card: bool) -> Tile:
    """The engine's tile for the `wanted` (z, y, x) of a box of results. Theirs come first, column by column."""
    geometry = reader.geometry
    _, height, width = geometry.model.footprint.min_input
    stride = geometry.covering.stride
    count = int(wanted.sum())
    multiple = BATCH_COLUMNS * band_rows(geometry, reader.source.chunk[0]) if on_card else 1
    total = count + -count % multiple

    # A part goes to its places in one copy. Its patches that are not wanted all go to a spare place at the end.
    places = np.full(wanted.shape, total)
    places.swapaxes(1, 2)[wanted.swapaxes(1, 2)] = range(count)
    patches = None
    for part in _parts(results, wanted):
        pixels = reader.read(geometry.locate(part).grow(geometry.model.footprint.halo))
        if patches is None:
            patches = _empty_like(pixels, (total + 1, height, width))
        windows = sliding_window_view(pixels[:, 0], (height, width), (1, 2))[:, ::stride, ::stride]
        patches[:, places[part.within(results)][0]] = windows
    assert patches is not None
    patches = patches[:, :total]
    patches[:, count:] = patches[:, count - 1 : count]

    source = Box((0, 0, 0), (1, total * height, width))
    target = Box((0, 0, 0), (1, total, 1))
    passes_by_symmetry = [[Pass(source, target, view)] for view in geometry.covering.views]
    pass_groups = group_passes(passes_by_symmetry, geometry.model.averages_scores)
    scaling = reader.measured(geometry.locate(results))
    return Tile(patches.reshape(-1, *source.shape), source, target, pass_groups, scaling, step=height)


def unpack(packed: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A packed tile's (band, z, y, x) in the places of the `wanted` results, and 0 in the others."""
    values = np.zeros((len(packed), *wanted.shape), packed.dtype)
    values.swapaxes(2, 3)[:, wanted.swapaxes(1, 2)] = packed[:, 0, : wanted.sum(), 0]
    return values


def _empty_like(pixels: np.ndarray, shape: Triple) -> np.ndarray:
    """(channel, *shape) with the type of some pixels, and interleaved if they are, so that copies are quick."""
    if is_interleaved(pixels):
        return np.moveaxis(np.empty((*shape, len(pixels)), pixels.dtype), -1, 0)
    return np.empty((len(pixels), *shape), pixels.dtype)


def _parts(results: Box, wanted: np.ndarray) -> Iterator[Box]:
    """The boxes to read, from left to right: those around the wanted results of every `PART_COLUMNS`."""
    _, top, left = results.start
    for first in range(0, results.shape[2], PART_COLUMNS):
        rows, cols = np.nonzero(wanted[0, :, first : first + PART_COLUMNS])
        if rows.size:
            start = 0, top + rows.min(), left + first + cols.min()
            stop = 1, top + rows.max() + 1, left + first + cols.max() + 1
            yield results.between(start, stop)
