"""Opens an input of any format as planes of brightness or of labels. A format's library is imported when it is used."""

import importlib
import math
import re
import stat
import zlib
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpuclassify.errors import ImageError
from gpuclassify.images.base import formats, listing
from gpuclassify.images.base.axes import check_colour_planes, choose_axes, spread
from gpuclassify.images.base.channels import COLOURS, Brightness, channel_names
from gpuclassify.images.base.joined import JoinedChannels
from gpuclassify.images.base.labels import LabelValues
from gpuclassify.images.base.orientation import Turned
from gpuclassify.images.base.planes import Planes, as_image_error
from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.source import Grid, ReadOptions, Source
from gpuclassify.images.base.stored import (
    UNKNOWN,
    Header,
    Space,
    Stored,
    Unreadable,
    check_limits,
)
from gpuclassify.images.readers import nnunet
from gpuclassify.images.readers.slices import Slices
from gpuclassify.images.readers.stores.source import is_store
from gpuclassify.storage.location import Location, Url

PEEK_BYTES = 4096
"""The bytes that suffice to tell a format, also through gzip."""


def open_source(path: Location, options: ReadOptions, channels: int, max_preload_bytes: int = 0) -> Source:
    """Open an image for a model that takes `channels`. It decodes no pixels. Raises `ImageError`.

    A file of up to `max_preload_bytes` is read at once, and becomes the source's `content`.
    """
    files = channel_files(path, options)
    if not files:
        return _open_image(path, options, channels, max_preload_bytes)
    with ExitStack() as opened:
        parts = [opened.enter_context(_open_image(file, options, 1)) for file in files]
        return JoinedChannels(parts, opened)


def channel_files(path: Location, options: ReadOptions) -> list[Path]:
    """The files of an nnU-Net's case that `path` is one channel of. Empty if it is an image by itself.

    Raises `ImageError` unless there is one for each of the model's channels.
    """
    count = options.model_channels
    if options.reader is None or count == 1 or options.channel is not None:
        return []
    if not isinstance(path, Path) or not nnunet.split_case(path):
        return []
    with as_image_error(path), ExitStack() as opened:
        header = _open_stored(_open_file(path, opened), options, opened).header
        if len(channel_names(header, choose_axes(header, options.axes, 1))) > 1:
            return []

    *files, surplus = (nnunet.channel_file(path, channel) for channel in range(count + 1))
    takes = f"the model takes {count} channels, each from a file of its own"
    for file in files:
        if not file.exists():
            raise ImageError(path, f"{takes}, but {file.name!r} is missing")
    if path not in files or surplus.exists():
        raise ImageError(path, f"{takes}, but there are more than {files[0].name!r} to {files[-1].name!r}")
    return files


def _open_image(path: Location, options: ReadOptions, channels: int, max_preload_bytes: int = 0) -> Source:
    with as_image_error(path), ExitStack() as opened:
        file = _open_file(path, opened, max_preload_bytes)
        content = file.content if isinstance(file, RawFile) else None
        stored = _open_stored(file, options, opened)
        if options.axes is None and options.channel is None and channels != len(COLOURS):
            check_colour_planes(stored.header)
        axes = choose_axes(stored.header, options.axes, channels)
        if not options.colour_as_grey and options.channel is None and len(channel_names(stored.header, axes)) > 1:
            raise Unreadable("it has several channels: name up to three for the model, as in --channel 0,1,2")
        brightness = Brightness(stored.header, axes, options.channel, channels, options.invert)
        source = Planes(path, stored, axes, brightness, opened)
        source.content = content
        return source


def open_channels(path: Location, options: ReadOptions) -> tuple[Source, list[str]]:
    """Open an image with all its channels, for their values, and give their names. One without has an empty name."""
    with as_image_error(path), ExitStack() as opened:
        stored = _open_stored(_open_file(path, opened), options, opened)
        header = stored.header
        if options.axes is None:
            check_colour_planes(header)
        axes = choose_axes(header, options.axes, 1)
        header.min_is_white = header.min_is_white and not header.display_only
        names = channel_names(header, axes)
        brightness = Brightness(header, axes, None, len(names), invert=False)
        return Planes(path, stored, axes, brightness, opened), names


def open_labels(
    path: Location, options: ReadOptions, image: Grid | None = None, is_mask: bool = False, is_input: bool = False
) -> Source:
    """Open a label image, or a mask, which reads as 1 inside and 0 outside. Raises `ImageError`.

    If it is stored in the shape of the `image` that it belongs to, it has that one's stack. Without an image, a
    mask is opened only to be checked, and its axes are not guessed.
    If it `is_input`, as for `measure`, the options that choose an image apply to it, and advice may name them.
    """
    try:
        with as_image_error(path), ExitStack() as opened:
            stored = _open_stored(_open_file(path, opened), options, opened)
            if image and image.space:
                stored = _lying_as_image(stored, image.space)
            if is_mask and image is None:
                axes = stored.header.axes or UNKNOWN * (len(stored.header.shape) - 2) + "YX"
            else:
                if options.axes is None and image is None:
                    check_colour_planes(stored.header)
                axes = _axes_of_image(stored.header, image) or choose_axes(stored.header, options.axes, 1)

            labels = LabelValues(stored.header, axes, is_mask)
            source = Planes(path, stored, axes, labels, opened)
            if labels.has_opacity:
                opened.callback(source.close)
                labels.judge_opacity(source.stored_parts(labels.components))
                source.notices = tuple(stored.header.notices)
                opened.pop_all()
            return source
    except ImageError as error:
        if is_input:
            raise
        raise ImageError(path, _advise(error.cause, is_mask)) from error.__cause__


def _lying_as_image(stored: Stored, image: Space) -> Stored:
    """Labels with their axes running as the image's do. Those that state no orientation are stored as it is."""
    header = stored.header
    labels = header.space if header.space and header.space.directions else None
    directions = labels.directions if labels else image.stored_directions
    if directions is None or image.directions is None:
        return stored

    lies_elsewhere = labels and image.centre and math.dist(labels.centre, image.centre) > max(image.steps)
    if lies_elsewhere and directions != image.stored_directions:
        raise Unreadable(
            f"its orientation is {directions} and its image's {image.stored_directions}, and by their headers "
            "they lie in different places: save it with its image's affine"
        )
    if directions == image.directions:
        return stored

    if labels is None and tuple(side for side in header.shape if side > 1) == image.sides:
        header.axes = spread("ZYX", header.shape)
    if "ZYX" not in (header.axes or ""):
        raise Unreadable("the model's reader turns its image, so it must be a whole volume too: save it as NIfTI")
    header.recorded["reading"] = "turned to lie on its image"
    return Turned(stored, directions, image.directions)


def _axes_of_image(header: Header, image: Grid | None) -> str | None:
    """The image's axes, for a stack of its shape whose own are unnamed, or which its writer took for channels."""
    long_axes = [axis for axis, side in enumerate(header.shape) if side > 1]
    long_sides = tuple(header.shape[axis] for axis in long_axes)
    if image is None or not image.stack or long_sides != image.shape:
        return None

    letters = "".join(header.axes[axis] for axis in long_axes) if header.axes else None
    if letters is None or (letters.endswith("YX") and ("C" in letters or "S" in letters)):
        return spread(image.axes + "YX", header.shape)
    return None


def _advise(cause: str, is_mask: bool) -> str:
    """A cause that names only options that apply to a mask, or to labels."""
    cause = cause.replace(" --dataset ", " --mask-dataset " if is_mask else " --label-dataset ")
    image_option = re.search("--series|--axes" if is_mask else "--series", cause)
    if image_option:
        return f"{cause}. But {image_option[0]} applies to the images alone: save this one as a plain TIFF"
    return cause


def _open_file(path: Location, opened: ExitStack, max_preload_bytes: int = 0) -> Location | RawFile:
    """Open a regular file. A folder or a URL is given back as it is."""
    if isinstance(path, Url):
        return path
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        return path
    if not stat.S_ISREG(mode):
        raise Unreadable("it is neither a regular file nor a folder")

    file = opened.enter_context(closing(RawFile(path)))
    if 0 < file.size <= max_preload_bytes:
        file.preload()
    return file


def _open_stored(file: Location | RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    if isinstance(file, Path) and options.stack and not is_store(file):
        slices = listing.slices(file)
        if slices:
            slice_options = replace(options, axes=None, reader=None)  # `--axes` is for the whole stack.
            return Slices(slices, partial(_open_slice, slice_options), opened)

    format = _format_of(file) if isinstance(file, RawFile) else formats.ZARR
    if options.series and not format.has_series:
        raise Unreadable(f"there is no --series {options.series}: a file in {format.name} format has none")

    reader = importlib.import_module(f"gpuclassify.images.readers.{format.module}")
    stored = reader.open_stored(file, options, opened)
    check_limits(stored.header)
    if options.reader and isinstance(file, RawFile):
        return nnunet.adapt(stored, file, format, options)
    return stored


def _open_slice(options: ReadOptions, path: Path, opened: ExitStack) -> Stored:
    return _open_stored(_open_file(path, opened), options, opened)


def _format_of(file: RawFile) -> formats.Format:
    """A file's format. If gzip has packed it, it is unpacked."""
    if not file.size:
        raise Unreadable("the file is empty")

    start = bytes(file.read(0, min(file.size, PEEK_BYTES)))
    # An MRC file's first bytes are its width, which may look like gzip's signature.
    if start.startswith(formats.GZIP) and not formats.is_mrc(start):
        unpacked_start = zlib.decompressobj(wbits=31).decompress(start, formats.START_BYTES)
        format = formats.identify(file.path, unpacked_start)
        if format is None or format.name not in (formats.MRC.name, formats.NIFTI.name):
            raise Unreadable("it is packed with gzip, and holds neither MRC nor NIfTI: unpack it")
        file.unpack()
        return format

    format = formats.identify(file.path, start)
    if format is None:
        raise Unreadable(f"it is in none of the formats {formats.NAMES}")
    return format
