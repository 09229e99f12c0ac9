"""Puts tiles together into the larger boxes that an output is written in."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuclassify.box import Box


@dataclass
class _PartialBox:
    missing_pixels: int
    array: np.ndarray | None = None


class Gatherer:
    """Holds each box until all its tiles have come. Thread-safe. None stands for an array of zeros."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._partial: dict[Box, _PartialBox] = {}

    def add(self, whole: Box, tile: Box, array: np.ndarray | None, write: Callable[[np.ndarray | None], None]) -> None:
        """Take a tile's (band, z, y, x). If it is the last of its `whole`, `write` gets all of that."""
        if tile != whole:
            with self._lock:
                partial = self._partial.setdefault(whole, _PartialBox(whole.pixels))
                if array is not None:
                    if partial.array is None:
                        partial.array = np.zeros((len(array), *whole.shape), array.dtype)
                    partial.array[:, *tile.within(whole)] = array
                partial.missing_pixels -= tile.pixels
                if partial.missing_pixels:
                    return
                array = self._partial.pop(whole).array
        write(array)
