"""What every input format gives: planes that are read by region."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Grid:
    """A stack of planes, and how far apart its samples are."""

    height: int
    width: int
    stack: tuple[int, ...] = ()
    axes: str = ""
    """A letter for each stack axis, in the file's order: T (time), Z (depth), or another for anything else."""
    spacing: dict[str, float] = field(default_factory=dict)
    """Micrometres along X, Y and Z, and seconds along T, for the axes whose file states a valid one."""


@dataclass(frozen=True)
class ReadOptions:
    """Which pixels of a file are meant. Each is the command-line option of the same name."""

    dataset: str | None = None
    series: int | None = None
    channel: str | None = None
    axes: str | None = None
    invert: bool = False


class Source(ABC):
    """An open image, with brightness as its values. Any number of threads may read at once."""

    path: Path
    grid: Grid
    channels: int
    dtype: np.dtype
    chunk: tuple[int, int]
    """The rows and columns that are decoded together: reading less costs as much."""
    notices: tuple[str, ...] = ()
    """Conversions and guesses that the user should hear of."""

    @abstractmethod
    def read(self, plane: tuple[int, ...], rows: slice, cols: slice) -> np.ndarray:
        """(channel, y, x) of one plane, in native byte order. Raises `ImageError`."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
