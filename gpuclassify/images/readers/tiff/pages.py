"""Reads regions of a series of TIFF pages, decoding only the strips or tiles that they touch."""

import itertools
import logging
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFrame, TiffPage, TiffPageSeries

from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.specimen import uncovered
from gpuclassify.images.base.stored import (
    Header,
    Index,
    Rectangle,
    Stored,
    Unreadable,
    check_holds,
    check_limits,
    lengths,
    overlaps,
)
from gpuclassify.images.readers.tiff import codecs, jpeg_tiles

_thread_state = threading.local()


def _divert(record: logging.LogRecord) -> bool:
    """A logging filter: inside `complaints`, collect the errors and let no record through."""
    errors = getattr(_thread_state, "errors", None)
    if errors is not None and record.levelno >= logging.ERROR:
        errors.append(record.getMessage()[:200])
    return errors is None


logging.getLogger("tifffile").addFilter(_divert)


@contextmanager
def complaints() -> Iterator[list[str]]:
    """The errors that tifffile logs in this thread meanwhile. Neither they nor its warnings are printed.

    tifffile logs what is wrong with a file and carries on, with zeros if need be. This lets a reader judge instead.
    """
    outer = getattr(_thread_state, "errors", None)
    errors = list[str]()
    _thread_state.errors = errors
    try:
        yield errors
    finally:
        _thread_state.errors = outer


MAX_COMPRESSION_RATIOS: dict[int, float] = {
    COMPRESSION.NONE: 1,
    COMPRESSION.PACKBITS: 64,
    COMPRESSION.DEFLATE: 1032,
    COMPRESSION.ADOBE_DEFLATE: 1032,
    COMPRESSION.LZW: 4096,
    COMPRESSION.ZSTD: 2**16,
}

Page = TiffPage | TiffFrame


def segment_shape(page: TiffPage) -> tuple[int, ...]:
    """A strip's or tile's shape, like `page.shaped`: separate samples, depth, rows, columns, interleaved samples."""
    if page.is_tiled:
        return 1, page.tiledepth, page.tilelength, page.tilewidth, page.shaped[4]
    return 1, 1, min(page.rowsperstrip, page.imagelength), *page.shaped[3:]


def _segment_counts(page: TiffPage) -> list[int]:
    """The number of strips or tiles along each axis of `page.shaped`."""
    return [-(-side // step) for side, step in zip(page.shaped, segment_shape(page), strict=True)]


class TiffPages(Stored):
    """A series of pages. Its axes are some that count pages, then those of `page.shaped` that `page_axes` lists."""

    def __init__(self, file: RawFile, path: str, series: TiffPageSeries, header: Header, page_axes: list[int]) -> None:
        """`path` is what tifffile calls `file`."""
        self.header = header
        self._file = file
        self._series = series
        self._page_axes = page_axes
        self._path = path
        self._first = series.keyframe
        self._leading_shape = header.shape[: len(header.shape) - len(page_axes)]
        self._page = lru_cache(maxsize=16)(self._load_page)

        segment = segment_shape(self._first)
        self.decodes_in_bulk = jpeg_tiles.suits(self._first)
        if not self._first.is_final:  # tifffile's word for pixels that lie as they would in memory.
            header.chunks = (1,) * len(self._leading_shape) + tuple(segment[axis] for axis in page_axes)

        last_page = math.prod(self._leading_shape) - 1
        for number in {0, last_page}:
            if 0 in self._page(number).databytecounts:
                header.notices.append("some of its strips or tiles were never written, and are read as 0")
                header.blank += self._unwritten_parts()
                break

    def _unwritten_parts(self) -> tuple[Rectangle, ...]:
        """The parts that no page has, as outside the tissue of a slide."""
        counts = _segment_counts(self._first)
        _, _, rows, cols, _ = segment_shape(self._first)
        written = np.zeros(counts[2:4], bool)
        for number in range(math.prod(self._leading_shape)):
            byte_counts = self._page(number).databytecounts[: math.prod(counts)]
            if len(byte_counts) < math.prod(counts) or written.all():
                return ()
            written |= np.reshape(byte_counts, counts).any(axis=(0, 1, 4))

        corners = (np.argwhere(written) * (rows, cols)).tolist()
        tiles = (Rectangle(top, left, top + rows, left + cols) for top, left in corners)
        return uncovered(tiles, self._first.imagelength, self._first.imagewidth)

    def read(self, index: Index) -> np.ndarray:
        leading_index = index[: len(self._leading_shape)]
        page_index = [slice(0, 1)] * 5
        for axis, part in zip(self._page_axes, index[len(self._leading_shape) :], strict=True):
            page_index[axis] = part

        positions = itertools.product(*(range(part.start, part.stop) for part in leading_index))
        parts = [
            self._read_page(_flat_index(position, self._leading_shape), tuple(page_index)) for position in positions
        ]
        pixels = parts[0] if len(parts) == 1 else np.stack(parts)
        return pixels.reshape(lengths(index))

    @contextmanager
    def _file_of(self, page: Page) -> Iterator[RawFile]:
        """A page's file. The other files of a set are open only while they are read: there may be thousands."""
        if page.parent.filehandle.path == self._path:
            yield self._file
        else:
            with closing(RawFile(Path(page.parent.filehandle.path))) as file:
                yield file

    def _load_page(self, number: int) -> Page:
        """A page, checked to be like the first, which tifffile takes on trust."""
        with self._file.lock, complaints(), ExitStack() as opened:  # It reads some tags only when they are used.
            page = self._series[number]
            if page is None:
                raise Unreadable(f"page {number + 1} is missing")
            handle = page.parent.filehandle
            if handle.closed:
                handle.open()
                opened.callback(handle.close)
            if isinstance(page, TiffFrame) and not page.is_virtual and self._series.kind != "lsm":
                page = page.aspage()
            if page is not self._first and not _is_like(page.keyframe or self._first, self._first):
                raise Unreadable(f"page {number + 1} differs from the first in size, type, palette or orientation")
            if not page.is_final:
                _ = page.decode  # Making the decoder may read from the file; using it does not.
        self._check_extent(page)
        return page

    def _check_extent(self, page: Page) -> None:
        """Refuse a page whose strips or tiles are too few, too small, unwritten or past the file's end."""
        first = page.keyframe or self._first
        offsets = page.dataoffsets
        counts = page.databytecounts
        decoded_bytes = math.prod(first.shaped) * first.bitspersample / 8 if isinstance(first.bitspersample, int) else 0
        if not first.is_final:
            check_limits(Header(first.shaped, self.header.dtype, chunks=segment_shape(first)))
            check_holds(first.shape, math.prod(_segment_counts(first)), min(len(offsets), len(counts)))
        if first.is_final or 0 not in counts:
            min_bytes = decoded_bytes / MAX_COMPRESSION_RATIOS.get(first.compression, math.inf)
            check_holds(first.shape, min_bytes, sum(counts))

        segments = list(zip(offsets, counts, strict=False))
        if not any(counts) or any(count and not offset for offset, count in segments):
            raise Unreadable("the pixels of a page were never written")
        end = offsets[0] + first.nbytes if first.is_final else max(offset + count for offset, count in segments)
        check_holds(first.shape, end, page.parent.filehandle.size)

    def _read_page(self, number: int, index: Index) -> np.ndarray:
        page = self._page(number)
        with self._file_of(page) as file:
            if page.is_final:
                dtype = self.header.dtype.newbyteorder(page.parent.byteorder)
                return file.read_array(page.dataoffsets[0], self._first.shaped, dtype, index)
            pixels = self._read_jpeg_tiles(file, page, index) if self.decodes_in_bulk else None
            return self._read_segments(file, page, number, index) if pixels is None else pixels

    def _read_jpeg_tiles(self, file: RawFile, page: Page, index: Index) -> np.ndarray | None:
        """Part of a page, from all its tiles at once. None if some are unwritten, unusual or damaged."""
        if not isinstance(page, TiffPage) or not jpeg_tiles.suits(page):
            return None
        _, _, rows, cols, samples = index
        _, _, height, width, _ = segment_shape(page)
        down = range(rows.start // height, math.ceil(rows.stop / height))
        across = range(cols.start // width, math.ceil(cols.stop / width))
        tiles_in_row = math.ceil(page.imagewidth / width)
        tiles = [
            tile
            for row in down
            for tile in _read_run(file, page, row * tiles_in_row + across.start, row * tiles_in_row + across.stop)
        ]
        plane = jpeg_tiles.decode_together(page, tiles, len(across))
        if plane is None:
            return None

        top = rows.start % height
        left = cols.start % width
        return plane[None, None, top : top + rows.stop - rows.start, left : left + cols.stop - cols.start, samples]

    def _read_segments(self, file: RawFile, page: Page, number: int, index: Index) -> np.ndarray:
        """Part of an encoded page, from the strips or tiles that it touches. Unwritten ones are read as 0."""
        layout = page.keyframe or self._first
        decode = _decoder(page, layout)
        out = np.empty(lengths(index), self.header.dtype)
        with complaints() as errors:
            for segment, source, target in _segments(layout, index):
                byte_count = page.databytecounts[segment]
                if not byte_count:
                    out[target] = 0
                    continue

                pixels = decode(file.read(page.dataoffsets[segment], byte_count), segment)
                if errors:
                    raise Unreadable(f"page {number + 1} is damaged: {errors[0]!r}")
                wanted = pixels[source[1:]]  # A decoded segment has no axis of separate samples.
                place = out[target]
                if wanted.shape != place.shape[1:]:
                    raise Unreadable(f"page {number + 1} is damaged: a strip or tile is too small")
                place[0] = wanted
        return out


def _read_run(file: RawFile, page: Page, first: int, stop: int) -> list[memoryview]:
    """The bytes of consecutive tiles. They mostly lie together, and then take one call of the system."""
    offsets = page.dataoffsets[first:stop]
    counts = page.databytecounts[first:stop]
    start = min(offsets)
    length = max(map(operator.add, offsets, counts)) - start
    if length > 2 * sum(counts):
        return [memoryview(tile) for tile in map(file.read, offsets, counts)]
    data = memoryview(file.read(start, length))
    return [data[offset - start : offset - start + count] for offset, count in zip(offsets, counts, strict=True)]


def _segments(page: TiffPage, index: Index) -> Iterator[tuple[int, Index, Index]]:
    """The strips or tiles that a part of a page touches: each one's number, its wanted part, and where that goes."""
    counts = _segment_counts(page)
    by_axis = []
    for axis, (wanted, step, side) in enumerate(zip(index, segment_shape(page), page.shaped, strict=True)):
        stride = math.prod(counts[axis + 1 :])
        pieces = overlaps(wanted, step, (0, side))
        by_axis.append([(start // step * stride, source, target) for (start, _), source, target in pieces])

    for part in itertools.product(*by_axis):
        terms, source, target = zip(*part, strict=True)
        yield sum(terms), source, target


def _decoder(page: Page, layout: TiffPage) -> Callable[[bytearray, int], np.ndarray]:
    """A function that decodes a strip or tile, given its number. A slide has many thousands, so it does little else."""
    shape = segment_shape(layout)
    if codecs.needs_sandbox(layout):
        return lambda data, _: codecs.decode_sandboxed(layout, data, shape)

    is_jpeg = layout.compression in codecs.JPEG
    by_tifffile = partial(page.decode, jpegtables=page.jpegtables, jpegheader=layout.jpegheader)

    def decode(data: bytearray, segment: int) -> np.ndarray:
        if is_jpeg:
            codecs.check_jpeg(data, shape)
        pixels, _, _ = by_tifffile(data, segment)
        assert pixels is not None  # That stands for no data.
        return pixels

    return decode


def _is_like(page: TiffPage, first: TiffPage) -> bool:
    orientation = first.tags.valueof("Orientation", 1)
    return _appearance(page) == _appearance(first) and page.tags.valueof("Orientation", orientation) == orientation


def _appearance(page: TiffPage) -> tuple[object, ...]:
    palette = b""
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        palette = page.colormap.tobytes()
    return page.shaped, page.dtype, page.bitspersample, page.photometric, palette


def _flat_index(position: Sequence[int], shape: Sequence[int]) -> int:
    number = 0
    for coordinate, side in zip(position, shape, strict=True):
        number = number * side + coordinate
    return number
