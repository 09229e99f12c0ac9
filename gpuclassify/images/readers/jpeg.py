"""JPEG, through Pillow, which refuses a file that is cut off where libjpeg alone would fill it with grey."""

from contextlib import ExitStack

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.spacing import from_dpi
from gpuclassify.images.base.stored import Header, Stored, check_holds
from gpuclassify.images.base.whole import WholePicture, decode_with_pillow, exif_orientation

MOST_PIXELS_PER_BYTE = 512
"""JPEG's best ratio: each square of 8 x 8 takes at least a bit."""


def open_stored(file: RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    image = JpegImageFile(file.stream)  # Image.open would apply Pillow's limit on size, not ours.
    opened.callback(image.close)
    check_holds((image.height, image.width), image.height * image.width / MOST_PIXELS_PER_BYTE, file.size)
    mode = "L" if image.mode == "L" else "RGB"
    header = Header(
        (image.height, image.width, len(mode)),
        np.dtype(np.uint8),
        "YXS",
        spacing=from_dpi(*map(float, image.info.get("dpi", (0, 0)))),
        rgb=mode == "RGB",
        orientation=exif_orientation(image),
    )
    return WholePicture(header, lambda: decode_with_pillow(image, mode), opened)
