"""Decodes many JPEG tiles of a slide with little work for the interpreter, whose lock would limit it to three cores.

Tiles that have one header are joined into one tall JPEG, with a restart marker between them. The decoder starts afresh
at each marker, so the pixels are those of the single tiles.
"""

from collections.abc import Sequence
from functools import partial
from itertools import cycle

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, TiffPage
from tifffile.tifffile import jpeg_decode_colorspace

from gpuclassify.images.readers.tiff.codecs import JPEG_END, JPEG_START, segment_offset

BASELINE_FRAME = b"\xff\xc0"
SCAN = b"\xff\xda"
RESTART_INTERVAL = b"\xff\xdd"
RESTARTS = range(0xD0, 0xD8)
"""The second bytes of the restart markers, which take turns."""
NO_MARKER = b"\xff\x00"
"""Within a scan, this stands for the byte 0xFF. Any larger pair of bytes is a marker."""
FRAME_BYTES = 19
SCAN_BYTES = 14
"""The lengths of those two segments, for three colours."""
BLOCK = 8
MAX_TILE_SIDE = 512
GROUP_TILES = 4, 12
GROUP_PIXELS = 1024, 3072
"""The limits on what is decoded together, down and across. It is wide, as each row of tiles takes a read of its own."""
MIN_PIXELS = 2**26
"""The tiles of a smaller page are decoded one by one."""


def suits(page: TiffPage) -> bool:
    """Whether a page is a large one of JPEG tiles in 8-bit colour."""
    separate_samples, depth, rows, cols, samples = page.shaped
    is_jpeg = page.compression == COMPRESSION.JPEG and page.jpegheader is None
    is_colour = (separate_samples, depth, samples) == (1, 1, 3) and page.bitspersample == 8 and page.dtype == np.uint8
    has_tiles = page.is_tiled and max(page.tilelength, page.tilewidth) <= MAX_TILE_SIDE
    return is_jpeg and is_colour and has_tiles and rows * cols >= MIN_PIXELS


def group_shape(page: TiffPage) -> tuple[int, int]:
    """The rows and columns of pixels that are best decoded together."""
    limits = zip((page.tilelength, page.tilewidth), GROUP_TILES, GROUP_PIXELS, strict=True)
    rows, cols = (side * min(max_tiles, max_pixels // side) for side, max_tiles, max_pixels in limits)
    return rows, cols


def decode_together(page: TiffPage, tiles: Sequence[memoryview]) -> np.ndarray | None:
    """(tile, row, column, RGB). None unless all are whole baseline JPEGs with one header: the rest need more checks."""
    first = bytearray(tiles[0])
    frame = segment_offset(first, (BASELINE_FRAME,))
    scan = segment_offset(first, (SCAN,))
    if not first.startswith(JPEG_START) or frame is None or scan is None:
        return None
    header = first[: scan + SCAN_BYTES]
    stated = header[frame + 4 : frame + 10]
    wanted = bytes([8, *page.tilelength.to_bytes(2), *page.tilewidth.to_bytes(2), 3])
    are_alike = all(tile[: len(header)] == header and tile[-2:] == JPEG_END for tile in tiles)
    if stated != wanted or not are_alike:
        return None

    colours, out_colours = jpeg_decode_colorspace(page.photometric, page.planarconfig, page.extrasamples, page.is_jfif)
    decode = partial(imagecodecs.jpeg8_decode, tables=page.jpegtables, colorspace=colours, outcolorspace=out_colours)
    shape = len(tiles), page.tilelength, page.tilewidth, 3
    if joined := _joined(tiles, header, frame, shape):
        return decode(joined).reshape(shape)

    pixels = np.empty(shape, np.uint8)
    for tile, place in zip(tiles, pixels, strict=True):
        decode(bytes(tile), out=place)
    return pixels


def _joined(tiles: Sequence[memoryview], header: bytearray, frame: int, shape: tuple[int, ...]) -> bytearray | None:
    """One JPEG of the tiles, one below the other. None if their pixels might then differ."""
    count, rows, cols, _ = shape
    samplings = header[frame + 11 : frame + FRAME_BYTES : 3]
    is_subsampled = any(sampling != 0x11 for sampling in samplings)  # Colour is then interpolated across the joints.
    has_restarts = segment_offset(header, (RESTART_INTERVAL,)) is not None
    if is_subsampled or has_restarts or rows % BLOCK or cols % BLOCK or count * rows >= 2**15:
        return None

    blocks = (rows // BLOCK) * (cols // BLOCK)
    tall = header[: frame + 5] + (count * rows).to_bytes(2) + header[frame + 7 :]
    tall[-SCAN_BYTES:-SCAN_BYTES] = RESTART_INTERVAL + (4).to_bytes(2) + blocks.to_bytes(2)
    scans = [tile[len(header) : -len(JPEG_END)] for tile in tiles]
    joined = bytearray(NO_MARKER).join([tall + scans[0], *scans[1:], b""])

    # A stray marker in a damaged tile would spoil the tiles after it too.
    pairs = np.ndarray(len(joined) - len(tall) - 1, ">u2", joined, len(tall), (1,))
    if pairs.max() > int.from_bytes(NO_MARKER):
        return None

    end = len(tall)
    for scan, restart in zip(scans, cycle(RESTARTS)):
        end += len(scan) + len(NO_MARKER)
        joined[end - 1] = restart
    joined[-1] = JPEG_END[-1]
    return joined
