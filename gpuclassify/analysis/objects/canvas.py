"""A plane or volume of working values, kept on disk if it is larger than a block."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpuclassify.box import Box, Halo, Triple, triple
from gpuclassify.images.base.sink import writing

BLOCKS: dict[int, Triple] = {2: (1, 2048, 2048), 3: (64, 256, 256)}
"""What is worked on at once, by the number of axes."""
CHUNKS: dict[int, Triple] = {2: (1, 256, 256), 3: (16, 64, 64)}


@dataclass(frozen=True)
class Space:
    """A plane or a volume, as blocks."""

    extent: Box
    axes: int
    """2 or 3."""

    @property
    def block(self) -> Triple:
        return BLOCKS[self.axes]

    def blocks(self) -> Iterator[Box]:
        return self.extent.split(self.block)

    def around(self, box: Box, margin: int) -> Box:
        return box.grow(Halo((margin,) * 3, (margin,) * 3)).intersect(self.extent)

    def rim(self, box: Box, width: int = 1, at_edge: bool = False) -> np.ndarray:
        """Which of a box's pixels line its sides: those sides that are the image's edge, or else the others."""
        rim = np.zeros(box.shape, bool)
        for axis in range(3 - self.axes, 3):
            layers = np.moveaxis(rim, axis, 0)
            layers[:width] |= (box.start[axis] == self.extent.start[axis]) == at_edge
            layers[-width:] |= (box.stop[axis] == self.extent.stop[axis]) == at_edge
        return rim


class Canvas:
    """Values that start as 0, read and written by box. It lasts until `opened` is closed."""

    def __init__(self, space: Space, dtype: type, opened: ExitStack) -> None:
        self.space, shape = space, space.extent.shape
        self._values: Any
        if space.extent.pixels <= np.prod(space.block):
            self._values = np.zeros(shape, dtype)
        else:
            with _spilling():
                spool = opened.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
                # Without a cache, a full disk shows at the write and not as the file closes.
                file = opened.enter_context(h5py.File(spool, "w", rdcc_nbytes=0))
            chunks = triple(map(min, CHUNKS[space.axes], shape))
            self._values = file.create_dataset("values", shape, dtype, chunks=chunks, compression="lzf")

    def __getitem__(self, box: Box) -> np.ndarray:
        return np.array(self._values[box.within(self.space.extent)])

    def __setitem__(self, box: Box, values: np.ndarray) -> None:
        with _spilling():
            self._values[box.within(self.space.extent)] = values


def _spilling() -> AbstractContextManager[None]:
    return writing(Path(tempfile.gettempdir()), doing="used for working files (TMPDIR names another folder)")
