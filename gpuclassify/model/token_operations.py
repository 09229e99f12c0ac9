"""The operations of transformers, which treat each site in its own way. `operations.py` has the others."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpuclassify.box import triple
from gpuclassify.model.operations import MapShape, Operation, Span


@dataclass(frozen=True, eq=False)
class OnTables(Operation):
    """An operation with tables of sites, which are numbered along x, y and z.

    It is made for one size of input, so a network that has one is global, and has no reach.
    """

    def coarsening(self, axis: int) -> Fraction:
        return Fraction(1)

    def reach(self, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
        raise TypeError(f"{type(self).__name__} has no reach")

    @property
    def pads(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Rearrange(OnTables):
    """Sites in any other order, plus a constant: for class tokens, tables of positions and shifted windows."""

    sites: np.ndarray
    """(z, y, x): the site of the source that each takes, or -1 for zeros."""
    constant: np.ndarray | None = None
    """(channel, z, y, x)."""

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        return source[0], triple(self.sites.shape)

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        taken = np.where(self.sites >= 0, x.reshape(len(x), -1)[:, self.sites], 0)
        return taken if self.constant is None else taken + self.constant


class AttentionBias(NamedTuple):
    matrices: np.ndarray
    """(matrix, query, key). A mask holds minus infinity."""
    numbers: np.ndarray
    """(sequence, head): the matrix that each has."""


@dataclass(frozen=True, eq=False)
class Attention(OnTables):
    """softmax(scale * queries . keys + bias) . values, for each head and each sequence of tokens.

    Its sources are the queries, the keys and the values. A head has a multiple of 8 consecutive channels.
    """

    heads: int
    scale: float
    query_sites: np.ndarray
    """(sequence, token). Each site of the queries is there once."""
    key_sites: np.ndarray
    """(sequence, token), for the keys and the values."""
    bias: AttentionBias | None = None
    relative: np.ndarray | None = None
    """(term, query, key), for relative positions as SAM has them.

    A fourth source then has some channels for each head, at the queries' sites. Each term adds the one that it numbers.
    """

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        return source

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        def tokens(values: np.ndarray, sites: np.ndarray) -> np.ndarray:
            """(sequence, head, token, channel)."""
            return values.reshape(self.heads, len(values) // self.heads, -1)[:, :, sites].transpose(2, 0, 3, 1)

        keys, values = (tokens(other, self.key_sites) for other in others[:2])
        scores = self.scale * tokens(x, self.query_sites) @ keys.swapaxes(2, 3)
        if self.bias:
            scores = scores + self.bias.matrices[self.bias.numbers]
        for numbers in () if self.relative is None else self.relative:
            scores = scores + np.take_along_axis(tokens(others[2], self.query_sites), numbers[None, None], 3)
        weights = np.exp(scores - scores.max(3, keepdims=True))
        attended = weights / weights.sum(3, keepdims=True) @ values

        result = np.empty((len(x), self.query_sites.size))
        result[:, self.query_sites] = attended.transpose(1, 3, 0, 2).reshape(len(x), *self.query_sites.shape)
        return result.reshape(x.shape)
