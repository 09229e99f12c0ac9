"""Grey PNG, 8 or 16 bits, and the chunks of any PNG. The libraries want the whole picture in memory to write it."""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from gpuclassify.errors import OutputError
from gpuclassify.images.base.formats import PNG_SIGNATURE
from gpuclassify.images.base.record import KEY, describe
from gpuclassify.images.base.sink import Layout, Sink, check_one_band
from gpuclassify.images.writers.raw_planes import SpooledSink

PART_BYTES = 2**22

# PNG's filters. A row's first byte names one. The up filter stores each byte as its difference from the one above.
NO_FILTER = 0
UP_FILTER = 2

# PNG's colour types.
GREY = 0
RGB = 2

Chunk = tuple[bytes, bytes | bytearray]
"""A PNG chunk's type and data."""


def check(path: Path, layout: Layout) -> None:
    others = "--format tif, h5 or zarr"
    if layout.dtype == "float32":
        remedy = others if layout.values == "measurements" else f"--dtype uint16, or {others}"
        raise OutputError(path, f"PNG cannot hold float32: use {remedy}")
    if any(size > 1 for size in layout.grid.stack):
        raise OutputError(path, f"PNG cannot hold a stack: use {others}")
    check_one_band(path, layout, "a grey PNG")


def create(path: Path, layout: Layout) -> Sink:
    return PngSink(path, layout)


def read_document(path: Path) -> object:
    from PIL.PngImagePlugin import PngImageFile

    with PngImageFile(path) as image:  # `Image.open` would refuse a large picture, though no pixel is read.
        return image.info.get(KEY)


def is_whole(path: Path, layout: Layout) -> bool:
    with path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        return file.read(4) == b"IEND"


def first_chunks(layout: Layout, width: int, height: int, bits: int, colour: int) -> list[Chunk]:
    """The header and the record."""
    header = struct.pack(">IIBB3x", width, height, bits, colour)
    return [(b"IHDR", header), (b"tEXt", f"{KEY}\0{describe(layout)}".encode())]


def write_chunks(path: Path, chunks: Iterable[Chunk]) -> None:
    """A whole file, with its signature and its end."""
    with path.open("wb") as file:
        file.write(PNG_SIGNATURE)
        for kind, data in chain(chunks, [(b"IEND", b"")]):
            checksum = zlib.crc32(data, zlib.crc32(kind))
            file.writelines([struct.pack(">I4s", len(data), kind), data, struct.pack(">I", checksum)])


class PngSink(SpooledSink):
    def _complete(self) -> None:
        write_chunks(self._path, self._chunks())

    def _chunks(self) -> Iterator[Chunk]:
        grid = self._layout.grid
        bits = 8 * np.dtype(self._layout.dtype).itemsize
        yield from first_chunks(self._layout, grid.width, grid.height, bits, GREY)

        per_metre = [round(1e6 / grid.spacing[axis]) for axis in "XY" if axis in grid.spacing]
        if len(per_metre) == 2 and all(1000 <= count < 2**31 for count in per_metre):  # Else too coarse, or too long.
            yield b"pHYs", struct.pack(">IIB", *per_metre, 1)

        compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)  # Filtered rows have runs, and few longer matches.
        for rows in self._filtered_rows():
            yield b"IDAT", compressor.compress(rows.data)
        yield b"IDAT", compressor.flush()

    def _filtered_rows(self) -> Iterator[np.ndarray]:
        grid = self._layout.grid
        dtype = np.dtype(self._layout.dtype)
        row_bytes = grid.width * dtype.itemsize
        rows_per_part = max(PART_BYTES // row_bytes, 1)
        above = np.zeros(row_bytes, np.uint8)
        for _, _, values in self._spool.parts(0, rows_per_part, grid.width):
            rows = values.astype(dtype.newbyteorder(">"), copy=False).view(np.uint8)
            filtered = np.full((len(rows), 1 + row_bytes), UP_FILTER, np.uint8)
            filtered[0, 1:] = rows[0] - above
            filtered[1:, 1:] = rows[1:] - rows[:-1]
            above = rows[-1]
            yield filtered
