"""Runs a tile that is too large for a device as several smaller ones."""

from collections import Counter
from collections.abc import Callable
from itertools import product

import numpy as np

from gpuclassify.engines.base.interface import Result, Tile
from gpuclassify.engines.base.pixels import measure
from gpuclassify.model.layers import Pair


def in_pieces(tile: Tile, window: Pair, side: int, run: Callable[[Tile], Result]) -> Result:
    applied, shape = measure(tile.pixels, tile.normalization), tile.result_shape(window)
    padded = np.pad(tile.pixels, ((0, 0), tile.mirror[:2], tile.mirror[2:]), "symmetric")
    probabilities = labels = None
    seconds: Counter[str] = Counter()
    for top, left in product(range(0, shape[0], side), range(0, shape[1], side)):
        piece = run(Tile(padded[:, top : top + side + window[0] - 1, left : left + side + window[1] - 1], applied))
        if probabilities is None:
            probabilities = np.empty((len(piece.probabilities), *shape), piece.probabilities.dtype)
            labels = None if piece.labels is None else np.empty(shape, piece.labels.dtype)
        probabilities[:, top : top + side, left : left + side] = piece.probabilities
        if labels is not None:
            labels[top : top + side, left : left + side] = piece.labels
        seconds.update(piece.seconds)
    assert probabilities is not None
    return Result(probabilities, labels, applied, dict(seconds))
