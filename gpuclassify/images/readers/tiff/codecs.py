"""Strips and tiles that are pictures with a header of their own. The rarer formats are decoded in a sandbox."""

import math
import re

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffPage

from gpuclassify.images.base import sandbox
from gpuclassify.images.base.stored import PART_PIXELS, Unreadable, format_shape

JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
JPEG_2000 = (COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG_2000_LOSSY, COMPRESSION.JPEG2000)
SANDBOXED = (
    *JPEG_2000,
    COMPRESSION.APERIO_JP2000_YCBC,
    COMPRESSION.JPEGXR,
    COMPRESSION.JPEGXR_NDPI,
    COMPRESSION.JPEGXL,
    COMPRESSION.JPEGXL_DNG,
    COMPRESSION.PNG,
)

JPEG_START = b"\xff\xd8"
JPEG_END = b"\xff\xd9"
JPEG_SCAN = b"\xff\xda"
RESTART_INTERVAL = b"\xff\xdd"
RESTART = re.compile(b"\xff[\xd0-\xd7]")
JPEG_FRAMES = tuple(bytes([0xFF, code]) for code in (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA))
"""The markers of the segment that states a JPEG's size."""

CODESTREAM_START = b"\xff\x4f\xff\x51"
"""The markers that begin a bare JPEG 2000 codestream."""
CODING_STYLE = b"\xff\x52"
"""The marker of the segment that says how a codestream is coded."""
COMPONENTS_OFFSET = 42
"""Where in a codestream there are three bytes for each component: its bits, and its subsampling in X and Y."""
TRANSFORM_OFFSET = 8
"""Where the colour transform follows `CODING_STYLE`."""


def holds_ycbcr(page: TiffPage) -> bool:
    """Whether a page holds Y, Cb and Cr in JPEG 2000. Aperio says so by its compression, and tags the page as RGB."""
    tagged = page.photometric == PHOTOMETRIC.YCBCR and page.compression in JPEG_2000
    is_aperio = page.compression == COMPRESSION.APERIO_JP2000_YCBC
    has_three_bytes = page.shaped[4] == 3 and page.dtype == "u1"
    return (tagged or is_aperio) and has_three_bytes


def needs_sandbox(page: TiffPage) -> bool:
    """Whether a page is for `decode_sandboxed`. LERC holds its values only if nothing has rearranged their bytes."""
    is_plain_lerc = page.compression == COMPRESSION.LERC and page.predictor == 1 and page.parent.byteorder == "<"
    return page.compression in SANDBOXED or is_plain_lerc


def check_jpeg(data: bytearray, shape: tuple[int, ...]) -> None:
    """Refuse a JPEG strip or tile that is cut off or far too large. The decoder would fill it up with grey."""
    if not data.startswith(JPEG_START):
        return
    if not any(data[-2:]) and JPEG_END not in data:
        raise Unreadable("the file is cut off: a strip or tile ends in zeros, as after a copy that broke off")

    frame = _segment(data, JPEG_FRAMES)
    size = int.from_bytes(frame[5:7]), int.from_bytes(frame[7:9])
    if math.prod(size) > max(math.prod(shape), PART_PIXELS):
        raise Unreadable(f"it is damaged: a strip or tile claims {format_shape(size)} pixels")
    if _breaks_off(data):
        raise Unreadable("it is damaged: a strip or tile breaks off before its end")


def _breaks_off(data: bytearray) -> bool:
    """Whether a JPEG's coded pixels hold a marker that ends them too soon. The decoder would only warn of it."""
    scan = segment_offset(data, (JPEG_SCAN,))
    if scan is None:
        return False
    has_restarts = RESTART_INTERVAL in data
    if not has_restarts and RESTART.search(data, scan):
        return True
    _, _, after_end = data[scan:].partition(JPEG_END)
    return len(after_end) > len(JPEG_END) and after_end.endswith(JPEG_END)


def decode_sandboxed(page: TiffPage, data: bytearray, shape: tuple[int, ...]) -> np.ndarray:
    """(1, rows, columns, samples) of a strip or tile of at most this shape. Y, Cb and Cr become RGB."""
    max_bytes = math.prod(shape) * np.dtype(page.dtype).itemsize
    with sandbox.borrow() as process:
        pixels = np.atleast_3d(process.call(_decode, int(page.compression), data, decoded_bytes=max_bytes))

    segment_width = shape[-2]
    last_segment_width = page.imagewidth % segment_width
    if pixels.shape[1] not in (segment_width, last_segment_width) or pixels.shape[2:] != shape[-1:]:
        raise Unreadable(
            f"it is damaged: a strip or tile has {format_shape(pixels.shape)} values, not {format_shape(shape[-3:])}"
        )

    if holds_ycbcr(page) and _is_left_as_stored(data):
        rows, cols, _ = pixels.shape
        pixels = np.asarray(Image.frombytes("YCbCr", (cols, rows), pixels.tobytes()).convert("RGB"))
    return pixels[np.newaxis]


def _decode(compression: int, data: bytearray) -> np.ndarray:
    return TIFF.DECOMPRESSORS[compression](data)


def _is_left_as_stored(data: bytearray) -> bool:
    """Whether the decoder makes no RGB, as it sees no container, no subsampled chroma and no transform."""
    if not data.startswith(CODESTREAM_START):
        return False
    components = data[COMPONENTS_OFFSET : COMPONENTS_OFFSET + 9]
    transform = _segment(data, (CODING_STYLE,))[TRANSFORM_OFFSET : TRANSFORM_OFFSET + 1]
    subsampling = {*components[1::3], *components[2::3]}
    return subsampling == {1} and not any(transform)


def _segment(data: bytearray, markers: tuple[bytes, ...]) -> bytearray:
    """The first bytes of the first segment with one of these markers, in JPEG or JPEG 2000. Empty if there is none."""
    offset = segment_offset(data, markers)
    return bytearray() if offset is None else data[offset : offset + 16]


def segment_offset(data: bytearray, markers: tuple[bytes, ...]) -> int | None:
    """Where the first segment with one of these markers starts, if there is one."""
    offset = 2
    while data.startswith(b"\xff", offset):
        if data.startswith(markers, offset):
            return offset
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return None
