"""Packs a tile's patches into one column, so that only those under the mask are read and classified."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Pass, Tile
from gpuclassify.images.base.stored import is_interleaved
from gpuclassify.pipeline.tiles.reader import TileReader

CARD_MULTIPLE = 16
"""For a card, a column is filled up to a multiple of so many patches: each new size of batch has to be set up."""
PART_COLUMNS = 8
"""So many columns of patches are read at once. Each read costs the interpreter time, and a large one costs memory."""
MAX_WIDENING = 8
"""Under a mask, a tile may be so many times as wide as a full one."""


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


def read_packed(reader: TileReader, results: Box, wanted: np.ndarray, multiple: int) -> Tile:
    """The engine's tile for the `wanted` (z, y, x) of a box of results. Theirs come first, column by column."""
    geometry = reader.geometry
    _, height, width = geometry.model.footprint.min_input
    count = int(wanted.sum())
    total = count + -count % multiple

    patches = np.empty(0)
    filled = 0
    for run in _runs(reader, results, wanted):
        if not filled:
            patches = _empty_like(run, total)
        patches[:, filled : filled + run.shape[1]] = run
        filled += run.shape[1]
    patches[:, count:] = patches[:, count - 1 : count]

    source = Box((0, 0, 0), (1, total * height, width))
    target = Box((0, 0, 0), (1, total, 1))
    passes = tuple(Pass(source, target, view) for view in geometry.covering.views)
    pass_groups = (passes,) if geometry.model.averages_scores else tuple((network_pass,) for network_pass in passes)
    scaling = reader.measured(geometry.locate(results))
    return Tile(patches.reshape(-1, *source.shape), source, target, pass_groups, scaling, step=height)


def unpack(packed: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A packed tile's (band, z, y, x) in the places of the `wanted` results, and 0 in the others."""
    values = np.zeros((len(packed), *wanted.shape), packed.dtype)
    values.swapaxes(2, 3)[:, wanted.swapaxes(1, 2)] = packed[:, 0, : wanted.sum(), 0]
    return values


def _empty_like(run: np.ndarray, count: int) -> np.ndarray:
    """Room for so many patches, with their channels in the order in which a run has them, so that copies are quick."""
    channels, _, height, width = run.shape
    if is_interleaved(run[:, 0, 0]):
        return np.moveaxis(np.empty((count, height, width, channels), run.dtype), -1, 0)
    return np.empty((channels, count, height, width), run.dtype)


def _runs(reader: TileReader, results: Box, wanted: np.ndarray) -> Iterator[np.ndarray]:
    """The wanted patches, column by column. Those that follow each other come together, as (channel, patch, y, x)."""
    geometry = reader.geometry
    footprint = geometry.model.footprint
    stride = geometry.covering.stride
    for part in _parts(results, wanted):
        pixels = reader.read(geometry.locate(part).grow(footprint.halo))
        windows = sliding_window_view(pixels[:, 0], footprint.min_input[1:], (1, 2))[:, ::stride, ::stride]
        by_column = wanted[part.within(results)][0].T
        cols, edges = np.nonzero(np.diff(by_column, prepend=False, append=False))
        for col, top, bottom in zip(cols[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True):
            yield windows[:, top:bottom, col]


def _parts(results: Box, wanted: np.ndarray) -> Iterator[Box]:
    """The boxes to read, from left to right: those around the wanted results of every `PART_COLUMNS`."""
    _, top, left = results.start
    for first in range(0, results.shape[2], PART_COLUMNS):
        rows, cols = np.nonzero(wanted[0, :, first : first + PART_COLUMNS])
        if rows.size:
            start = 0, top + rows.min(), left + first + cols.min()
            stop = 1, top + rows.max() + 1, left + first + cols.max() + 1
            yield results.between(start, stop)
