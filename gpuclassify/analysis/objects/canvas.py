"""A plane or volume of working values, kept on disk if they are many."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from imagecodecs import zstd_decode, zstd_encode
from numpy.typing import DTypeLike
from scipy import ndimage

from gpuclassify.box import Box, Halo, Triple
from gpuclassify.images.base.sink import close_unwanted, writing

BLOCKS: dict[int, Triple] = {2: (1, 2048, 2048), 3: (64, 256, 256)}
"""The shape that is worked on at once, by the number of axes."""
CHUNKS: dict[int, Triple] = {2: (1, 256, 256), 3: (16, 64, 64)}
"""The shape that is compressed at once, by the number of axes."""
MAX_BYTES_IN_MEMORY = 2**23

BinaryMask = Callable[[Box], np.ndarray]


@dataclass(frozen=True)
class Space:
    """A plane or a volume, as blocks."""

    extent: Box
    axes: int
    """2 or 3."""
    outside: BinaryMask | None = None
    """The pixels that are not measured, if there are any."""

    @property
    def block(self) -> Triple:
        return BLOCKS[self.axes]

    def blocks(self) -> Iterator[Box]:
        return self.extent.split(self.block)

    def around(self, box: Box, margin: int) -> Box:
        """A box with a margin on every side, as far as the image reaches."""
        margins = (margin, margin, margin)
        return box.grow(Halo(margins, margins)).intersect(self.extent)

    def border(self, box: Box, width: int = 1, at_edge: bool = False) -> np.ndarray:
        """Which of a box's pixels line its sides: those sides that are the image's edge, or else the others."""
        border = np.zeros(box.shape, bool)
        for axis in range(3 - self.axes, 3):
            layers = np.moveaxis(border, axis, 0)
            starts_at_edge = box.start[axis] == self.extent.start[axis]
            stops_at_edge = box.stop[axis] == self.extent.stop[axis]
            if starts_at_edge == at_edge:
                layers[:width] = True
            if stops_at_edge == at_edge:
                layers[-width:] = True
        return border

    def edge(self, box: Box) -> np.ndarray:
        """Which of a box's pixels lie at the image's edge, or in or next to what is not measured."""
        edge = self.border(box, at_edge=True)
        if self.outside:
            window = self.around(box, 1)
            edge |= ndimage.maximum_filter(self.outside(window), 3)[box.within(window)]
        return edge


class Canvas:
    """Values that start as 0, read and written by box. It lasts until `opened` is closed.

    Compressed chunks are appended to a nameless file. HDF5 would do the same, but it cannot recover from a full disk.
    """

    def __init__(self, space: Space, dtype: DTypeLike, opened: ExitStack) -> None:
        self.space = space
        self._dtype = np.dtype(dtype)
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        opened.callback(close_unwanted, self._file)
        self._chunk_index: dict[Triple, tuple[int, int]] = {}
        """The offset and length of each chunk that was written, by its start."""

    def __getitem__(self, box: Box) -> np.ndarray:
        values = np.zeros(box.shape, self._dtype)
        for chunk, part in self._parts(box):
            if chunk.start in self._chunk_index:
                offset, length = self._chunk_index[chunk.start]
                self._file.seek(offset)
                data = zstd_decode(self._file.read(length))
                stored = np.frombuffer(data, self._dtype).reshape(chunk.shape)
                values[part.within(box)] = stored[part.within(chunk)]
        return values

    def __setitem__(self, box: Box, values: np.ndarray) -> None:
        for chunk, part in self._parts(box):
            stored = self[chunk]
            stored[part.within(chunk)] = values[part.within(box)]
            data = zstd_encode(stored.tobytes(), 1)
            with writing(Path(tempfile.gettempdir()), doing="used for working files (TMPDIR names another folder)"):
                offset = self._file.seek(0, os.SEEK_END)
                self._chunk_index[chunk.start] = offset, len(data)
                self._file.write(data)
                self._file.flush()

    def _parts(self, box: Box) -> Iterator[tuple[Box, Box]]:
        """Each chunk that a box meets, and what the two share."""
        shape = CHUNKS[self.space.axes]
        start = np.array(box.start)
        stop = np.array(box.stop)
        whole_chunks = box.between(start - start % shape, stop + -stop % shape)
        for chunk in whole_chunks.intersect(self.space.extent).split(shape):
            yield chunk, chunk.intersect(box)
