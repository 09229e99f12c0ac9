"""What every output format takes: blocks of results, as they finish."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclassify.images.source import Grid


@dataclass(frozen=True)
class Layout:
    """One output. Its axes are the grid's stack axes, band (dropped if there is one), y and x."""

    grid: Grid
    bands: tuple[str, ...]
    """A name for each class, rank or other band."""
    dtype: str
    record: dict[str, Any]
    """JSON data on how it was made, stored in the file."""
    content: str = "probabilities"
    """The HDF5 dataset's name. Anything but `...probabilities` holds class numbers, never to be averaged."""


class Sink(ABC):
    """An output being written. Threads may write different blocks at once, in any order."""

    @abstractmethod
    def write(self, plane: tuple[int, ...], top: int, left: int, block: np.ndarray) -> None:
        """Store (band, y, x). Raises `OutputError`."""

    @abstractmethod
    def finish(self) -> None:
        """Complete the file and close it. Pixels never written are 0."""

    @abstractmethod
    def abandon(self) -> None:
        """Close without completing. It never raises."""
