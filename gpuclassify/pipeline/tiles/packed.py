"""Packs a tile's patches into one column, so that only those under the mask are read and classified."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Pass, Tile
from gpuclassify.pipeline.tiles.reader import TileReader

CARD_MULTIPLE = 8
"""For a card, a column is filled up to a multiple of so many patches: each new size of batch has to be set up."""
PART_COLUMNS = 8
"""So many columns of patches are read at once. Each read costs the interpreter time, and a large one costs memory."""


def read_packed(reader: TileReader, results: Box, wanted: np.ndarray, multiple: int) -> Tile:
    """The engine's tile for the `wanted` (z, y, x) of a box of results. Theirs come first, column by column."""
    geometry = reader.geometry
    model = geometry.model
    _, height, width = model.footprint.min_input
    stride = geometry.covering.stride
    count = int(wanted.sum())
    total = count + -count % multiple
    patches = np.empty((reader.source.channels, total, height, width), reader.source.dtype)

    filled = 0
    for part in _parts(results, wanted):
        pixels = reader.read(geometry.locate(part).grow(model.footprint.halo))
        windows = sliding_window_view(pixels[:, 0], (height, width), (1, 2))[:, ::stride, ::stride]
        by_column = windows.swapaxes(1, 2)
        is_wanted = wanted[part.within(results)][0].T
        if not filled:
            patches = patches.astype(pixels.dtype, copy=False)  # A reader that normalises gives floats.
        place = patches[:, filled : filled + is_wanted.sum()]
        if is_wanted.all():  # This spares a copy.
            place.reshape(by_column.shape)[...] = by_column
        else:
            place[...] = by_column[:, is_wanted]
        filled += place.shape[1]
    patches[:, count:] = patches[:, count - 1 : count]

    source = Box((0, 0, 0), (1, total * height, width))
    target = Box((0, 0, 0), (1, total, 1))
    passes = tuple(Pass(source, target, view) for view in geometry.covering.views)
    pass_groups = (passes,) if model.averages_scores else tuple((network_pass,) for network_pass in passes)
    scaling = reader.measured(geometry.locate(results))
    return Tile(patches.reshape(-1, *source.shape), source, target, pass_groups, scaling, step=height)


def unpack(packed: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A packed tile's (band, z, y, x) in the places of the `wanted` results, and 0 in the others."""
    values = np.zeros((len(packed), *wanted.shape), packed.dtype)
    values.swapaxes(2, 3)[:, wanted.swapaxes(1, 2)] = packed[:, 0, : wanted.sum(), 0]
    return values


def _parts(results: Box, wanted: np.ndarray) -> Iterator[Box]:
    """The boxes to read, from left to right: those around the wanted results of every `PART_COLUMNS`."""
    _, top, left = results.start
    for first in range(0, results.shape[2], PART_COLUMNS):
        rows, cols = np.nonzero(wanted[0, :, first : first + PART_COLUMNS])
        if rows.size:
            start = 0, top + rows.min(), left + first + cols.min()
            stop = 1, top + rows.max() + 1, left + first + cols.max() + 1
            yield results.between(start, stop)
