"""An image as one of nnU-Net's readers gives it to a network, where that differs from what a viewer shows."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuclassify.images.base import formats
from gpuclassify.images.base.axes import spread
from gpuclassify.images.base.orientation import Turned
from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.spacing import calibration
from gpuclassify.images.base.stored import Converted, Header, Stored, Unreadable
from gpuclassify.images.readers import bmp, png

CHANNEL_NUMBER = re.compile(r"(.+)_([0-9]{4})", re.DOTALL)
"""The stem of a file that holds one channel of a case."""
MAX_SPACING_FILE_BYTES = 2**20


def split_case(path: Path) -> tuple[str, int] | None:
    """The case and the channel that a file's name gives, as `case_0001.png` does."""
    match = CHANNEL_NUMBER.fullmatch(formats.split_suffix(path.name)[0])
    return (match[1], int(match[2])) if match else None


def channel_file(path: Path, channel: int) -> Path:
    """The file of another channel of the same case."""
    stem, _ = formats.split_suffix(path.name)
    return path.with_name(f"{stem[:-4]}{channel:04}{path.name[len(stem) :]}")


def adapt(stored: Stored, file: RawFile, format: formats.Format, options: ReadOptions) -> Stored:
    """The image as `options.reader` reads it. A file that this reader does not take stays as it is."""
    reader = options.reader or ""
    if format.name == formats.NIFTI.name and reader.startswith(("SimpleITKIO", "NibabelIO")):
        return _volume(stored, reader, options)
    if format in (formats.NRRD, formats.METAIMAGE) and reader.startswith("SimpleITKIO"):
        return _volume(stored, reader, options)
    if format.name == formats.TIFF.name and reader == "Tiff3DIO":
        _tiff_volume(stored.header, file.path, options)
    if format.name in (formats.TIFF.name, formats.PNG.name, formats.BMP.name) and reader == "NaturalImage2DIO":
        return _picture(stored, file, format, options)
    return stored


def _record(header: Header, options: ReadOptions) -> None:
    header.recorded["reading"] = f"as {options.reader} reads it"


def _volume(stored: Stored, reader: str, options: ReadOptions) -> Stored:
    header = stored.header
    space = header.space
    assert space is not None and header.axes is not None
    is_itk = reader.startswith("SimpleITKIO")

    # ITK converts a stated unit to millimetres. Any other number is taken for millimetres as it stands.
    if not (is_itk and "X" in header.spacing):
        in_millimetres = calibration((axis, step, "mm") for axis, step in zip("XYZ", space.steps, strict=False))
        header.model_spacing = {axis: step for axis, step in in_millimetres.items() if step != header.spacing.get(axis)}

    has_channels_as_time = header.axes == "TZYX" and header.shape[0] == options.model_channels > 1
    if is_itk and has_channels_as_time:
        header.axes = "CZYX"

    # Each library has its own idea of a file that states no orientation.
    directions = space.directions or ("LPS" if is_itk else "LAS")
    if not reader.endswith("WithReorient") or directions == "RAS":
        return stored
    if options.axes is not None:
        raise Unreadable(f"the model's reader, {reader}, turns it by its header: leave out --axes")
    header.space = replace(space, stored_directions=directions)
    _record(header, options)
    return Turned(stored, directions, "RAS")


def _as_stored(header: Header, options: ReadOptions) -> None:
    """Set aside how a TIFF is to be shown, as tifffile does."""
    if header.palette is not None and options.channel is None:
        if (header.palette != np.arange(header.palette.shape[1])).any():
            _record(header, options)
        header.palette = None
    if header.min_is_white or header.orientation != 1:
        _record(header, options)
    header.min_is_white = False
    header.orientation = 1


def _tiff_volume(header: Header, path: Path, options: ReadOptions) -> None:
    """Three axes are a volume, whatever the file calls them, and `case.json` has its spacing."""
    _as_stored(header, options)
    case = split_case(path)
    holds_one_channel = options.model_channels == 1 or case is not None
    long_axes = "".join(axis for axis, side in zip(header.axes or "", header.shape, strict=False) if side > 1)
    is_left_to_reader = options.axes is None and options.channel is None
    if holds_one_channel and is_left_to_reader and len(long_axes) == 3 and long_axes.endswith("YX"):
        if long_axes[0] == "S":
            _record(header, options)
        header.axes = spread("ZYX", header.shape)
        header.may_be_slices = False

    if case:
        spacing_file = path.with_name(f"{case[0]}.json")
        if spacing_file.is_file():
            header.model_spacing = _stated_spacing(spacing_file)


def _stated_spacing(path: Path) -> dict[str, float]:
    try:
        with path.open("rb") as file:
            steps = json.loads(file.read(MAX_SPACING_FILE_BYTES))["spacing"]
        spacing = calibration((axis, step, "um") for axis, step in zip("ZYX", steps, strict=True))
    except (ValueError, KeyError, TypeError, RecursionError):
        spacing = {}
    if len(spacing) != 3:
        raise Unreadable(f'{path.name!r} should hold its spacing, as in {{"spacing": [2, 0.5, 0.5]}}')
    return spacing


def _picture(stored: Stored, file: RawFile, format: formats.Format, options: ReadOptions) -> Stored:
    """Every sample is a channel, and the values are those that scikit-image reads."""
    header = stored.header
    axes = header.axes or ""
    if "S" in axes and header.shape[axes.index("S")] == options.model_channels:
        header.alpha = ()
        header.may_be_slices = False
    if format.name == formats.TIFF.name:
        _as_stored(header, options)
        return stored

    if format == formats.BMP:
        return Converted(stored, header.dtype, lambda values: values >> 7) if bmp.is_bilevel(file) else stored

    if header.orientation != 1:
        header.orientation = 1
        _record(header, options)

    # Pillow keeps the upper 8 bits of colour, and reads a single bit as 0 or 1.
    bits, colour_type = png.read_kind(file)
    shift = {(16, png.RGB): 8, (16, png.RGB_ALPHA): 8, (1, png.GREY): 7}.get((bits, colour_type))
    if shift is None:
        return stored
    _record(header, options)
    header.transparent = ()
    return Converted(stored, np.dtype(np.uint8), lambda values: values >> shift)
