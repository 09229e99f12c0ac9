"""PNG. Pillow reads the header and palettes; libpng decodes the rest, because it keeps 16 bits in every mode."""

import logging
from contextlib import ExitStack

import imagecodecs
import numpy as np
from PIL.PngImagePlugin import PngImageFile

from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.spacing import from_dpi
from gpuclassify.images.base.stored import MAX_DEFLATE_RATIO, Header, Stored, Unreadable, check_holds, check_limits
from gpuclassify.images.base.whole import WholePicture, decode_with_pillow, exif_orientation

# PNG's colour types.
GREY = 0
RGB = 2
PALETTE = 3
GREY_ALPHA = 4
RGB_ALPHA = 6
SAMPLES_BY_COLOUR_TYPE = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGB_ALPHA: 4}

# libpng's warnings are about colour profiles and interlacing, and Python would print them if nobody listened.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def read_kind(file: RawFile) -> tuple[int, int]:
    """The bits of a sample and the colour type, from the IHDR chunk, which always comes first."""
    bits, colour_type = file.read(24, 2)
    return bits, colour_type


def _transparent(image: PngImageFile, bits: int, colour_type: int) -> tuple[tuple[int, ...], ...]:
    """The palette's indices, or the one grey or colour, that the file declares wholly transparent."""
    stated = image.info.get("transparency")
    if isinstance(stated, bytes):
        return tuple((index,) for index, opacity in enumerate(stated) if not opacity)
    if isinstance(stated, int):
        if colour_type == GREY and bits < 8:  # Such greys are decoded as 0 to 255.
            stated = min(stated * 255 // (2**bits - 1), 255)
        return ((stated,),)
    return (tuple(stated),) if stated else ()


def open_stored(file: RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    image = PngImageFile(file.stream)  # Image.open would apply Pillow's limit on size, not ours.
    opened.callback(image.close)
    if image.n_frames > 1:
        raise Unreadable(f"it is an animation of {image.n_frames} frames: save them as a TIFF stack")

    bits, colour_type = read_kind(file)
    samples = SAMPLES_BY_COLOUR_TYPE[colour_type]
    shape = (image.height, image.width, samples)
    header = Header(
        shape,
        np.dtype(np.uint16 if bits == 16 else np.uint8),
        "YXS",
        spacing=from_dpi(*image.info.get("dpi", (0, 0))),
        rgb=colour_type in (RGB, RGB_ALPHA),
        alpha=(samples - 1,) if colour_type in (GREY_ALPHA, RGB_ALPHA) else (),
        transparent=_transparent(image, bits, colour_type),
        orientation=exif_orientation(image),
    )
    check_limits(header)
    decoded_bytes = image.height * image.width * samples * bits / 8
    check_holds(shape[:2], decoded_bytes / MAX_DEFLATE_RATIO, file.size)

    if colour_type == PALETTE:
        if image.palette is None:
            raise Unreadable("its palette is missing")
        header.palette = np.frombuffer(bytes(image.palette.palette), np.uint8).reshape(-1, 3).T
        return WholePicture(header, lambda: decode_with_pillow(image, "P"), opened)
    # A colour that is declared transparent makes libpng add a sample, which is never asked for.
    return WholePicture(header, lambda: np.atleast_3d(imagecodecs.png_decode(file.read(0, file.size))), opened)
