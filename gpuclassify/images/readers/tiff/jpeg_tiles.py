"""Decodes many JPEG tiles of a slide in one call. With a call for each, the interpreter's lock would limit the speed.

The tiles are wrapped as a small TIFF in memory, and libtiff decodes that.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffPage

from gpuclassify.images.readers.tiff.codecs import JPEG_END, JPEG_SCAN, JPEG_START, segment_offset

BASELINE_FRAME = b"\xff\xc0"
ADOBE = b"\xff\xee"
NO_MARKER = b"\xff\x00"
"""This stands for the byte 0xFF. Any larger pair of bytes is a marker."""
SCAN_BYTES = 14
"""The length of the segment that begins a scan of three colours."""
MAX_TILE_SIDE = 512
MIN_PIXELS = 2**26
"""The tiles of a smaller page are decoded one by one."""

HEADER = struct.Struct("<4sI")
"""A TIFF's signature, and where its directory lies."""
ENTRY = struct.Struct("<HHII")
"""A tag's code, its type, its count of values, and the one value or else where they lie."""
LONG = 4
BYTES = 7
Tags = dict[str, list[int] | bytes]


def suits(page: TiffPage) -> bool:
    """Whether a page is a large one of JPEG tiles in 8-bit colour."""
    separate_samples, depth, rows, cols, samples = page.shaped
    is_jpeg = page.compression == COMPRESSION.JPEG and page.jpegheader is None
    has_three_bytes = (separate_samples, depth, samples) == (1, 1, 3) and page.bitspersample == 8
    is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and not page.extrasamples
    has_tiles = page.is_tiled and max(page.tilelength, page.tilewidth) <= MAX_TILE_SIDE
    is_large = rows * cols >= MIN_PIXELS
    return is_jpeg and has_three_bytes and page.dtype == np.uint8 and is_colour and has_tiles and is_large


def decode_together(page: TiffPage, tiles: Sequence[memoryview], across: int) -> np.ndarray | None:
    """(y, x, RGB) of rows of tiles. None if some are unusual or damaged: those need the checks of a single tile."""
    tags = _coding(page, tiles) if len(tiles) > 1 else None
    if tags is None:
        return None
    tags |= {
        "ImageWidth": [across * page.tilewidth],
        "ImageLength": [len(tiles) // across * page.tilelength],
        "BitsPerSample": [8, 8, 8],
        "SamplesPerPixel": [3],
        "TileWidth": [page.tilewidth],
        "TileLength": [page.tilelength],
    }
    tiff = _as_tiff(tags, tiles)
    if _has_stray_marker(tiff, tiles):
        return None
    try:
        pixels = imagecodecs.tiff_decode(tiff)
    except imagecodecs.TiffError:
        return None
    if pixels.flags.c_contiguous:
        return pixels
    return np.stack([pixels[..., colour] for colour in range(3)], -1)  # Older versions leave gaps for alpha.


def _coding(page: TiffPage, tiles: Sequence[memoryview]) -> Tags | None:
    """The tags that say how the tiles are coded. None unless all are whole baseline JPEGs, with one plain header."""
    first = bytearray(tiles[0])
    frame = segment_offset(first, (BASELINE_FRAME,))
    scan = segment_offset(first, (JPEG_SCAN,))
    if not first.startswith(JPEG_START) or frame is None or scan is None:
        return None

    header = first[: scan + SCAN_BYTES]
    stated_size = header[frame + 4 : frame + 10]
    size = bytes([8, *page.tilelength.to_bytes(2), *page.tilewidth.to_bytes(2), 3])
    components = header[frame + 10 : frame + 19]
    if stated_size != size or len(components) < 9:
        return None
    if not all(tile[: len(header)] == header and tile[-2:] == JPEG_END for tile in tiles):
        return None

    tags: Tags = {"Compression": [COMPRESSION.JPEG], "JPEGTables": page.jpegtables or b""}
    if page.photometric == PHOTOMETRIC.RGB and not page.is_jfif:
        return tags | {"PhotometricInterpretation": [PHOTOMETRIC.RGB]}
    may_be_rgb = components[::3] == b"RGB" or segment_offset(header, (ADOBE,)) is not None
    if may_be_rgb:  # tifffile would go by the header, and libtiff by the tag.
        return None
    return tags | {"PhotometricInterpretation": [PHOTOMETRIC.YCBCR], "YCbCrSubSampling": [*divmod(components[1], 16)]}


def _has_stray_marker(tiff: bytes, tiles: Sequence[memoryview]) -> bool:
    """Whether the tiles differ in their number of markers. That is damage, which libtiff would pass over."""
    first = bytes(tiles[0])
    markers_in_each = first.count(b"\xff") - first.count(NO_MARKER)
    byte_pairs = np.ndarray(sum(map(len, tiles)) - 1, ">u2", tiff, HEADER.size, strides=(1,))
    return np.count_nonzero(byte_pairs > int.from_bytes(NO_MARKER)) != markers_in_each * len(tiles)


def _as_tiff(tags: Tags, tiles: Sequence[memoryview]) -> bytes:
    """A TIFF of the tiles, then the tags' longer values, and then its one directory. Empty tags are left out."""
    counts = [len(tile) for tile in tiles]
    *offsets, end = accumulate(counts, initial=HEADER.size)
    tags = tags | {"TileOffsets": offsets, "TileByteCounts": counts}

    entries = []
    long_values = bytearray()
    for code, values in sorted((TIFF.TAGS[name], values) for name, values in tags.items() if values):
        kind = BYTES if isinstance(values, bytes) else LONG
        data = values if isinstance(values, bytes) else struct.pack(f"<{len(values)}I", *values)
        if len(data) <= 4:
            entries.append(ENTRY.pack(code, kind, len(values), int.from_bytes(data, "little")))
        else:
            entries.append(ENTRY.pack(code, kind, len(values), end + len(long_values)))
            long_values += data

    header = HEADER.pack(b"II*\0", end + len(long_values))
    no_next_directory = bytes(4)
    return b"".join([header, *tiles, long_values, len(entries).to_bytes(2, "little"), *entries, no_next_directory])
