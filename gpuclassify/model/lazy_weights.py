"""Weights that are worked out from stored ones each time they are read, so that no second copy of a network is kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True, eq=False)
class LazyWeights:
    """It has an array's sizes, and `np.asarray` gives its values."""

    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.make(), dtype)


def scaled(weights: np.ndarray | LazyWeights, factors: np.ndarray) -> LazyWeights:
    return LazyWeights(weights.shape, lambda: np.asarray(weights) * factors)


def stacked(parts: list[np.ndarray | LazyWeights]) -> LazyWeights:
    """The filters of several layers, one after another."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    return LazyWeights(shape, lambda: np.concatenate([np.asarray(part) for part in parts]))
