"""Packs a tile's patches into one column, so that only those under the mask are read and classified."""

from itertools import groupby

import numpy as np

from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Pass, Tile
from gpuclassify.pipeline.tiles.reader import TileReader

CARD_MULTIPLE = 8
"""For a card, a column is filled up to a multiple of so many patches: each new size of batch has to be set up."""


def read_packed(reader: TileReader, results: Box, wanted: np.ndarray, multiple: int) -> Tile:
    """The engine's tile for the `wanted` (z, y, x) of a box of results. Its first results are theirs, row by row."""
    geometry = reader.geometry
    model = geometry.model
    _, height, width = model.footprint.least
    count = int(wanted.sum())
    total = count + -count % multiple
    patches = np.empty((reader.source.channels, total, height, width), reader.source.dtype)

    filled = 0
    for run in _runs(results, wanted):
        strip = reader.read(geometry.locate(run).grow(model.footprint.halo))[:, 0]
        windows = np.lib.stride_tricks.sliding_window_view(strip, width, axis=2)[:, :, :: geometry.covering.stride]
        if not filled:
            patches = patches.astype(strip.dtype, copy=False)  # A reader that normalises gives floats.
        patches[:, filled : filled + run.pixels] = windows.swapaxes(1, 2)
        filled += run.pixels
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
    values[:, wanted] = packed[:, 0, : wanted.sum(), 0]
    return values


def _runs(results: Box, wanted: np.ndarray) -> list[Box]:
    """The boxes of wanted results that lie side by side in a row."""
    _, top, left = results.start
    runs = []
    for y, row in enumerate(wanted[0].tolist(), top):
        x = left
        for is_wanted, neighbours in groupby(row):
            length = len(list(neighbours))
            if is_wanted:
                runs.append(Box((0, y, x), (1, 1, length), results.index))
            x += length
    return runs
