"""NRRD and MetaImage, through SimpleITK, in a sandbox. They are decoded whole."""

import math
import re
from contextlib import ExitStack
from typing import Any

import numpy as np

from gpuclassify.errors import require
from gpuclassify.images.base import sandbox
from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import (
    MAX_DEFLATE_RATIO,
    Header,
    Space,
    Stored,
    Unreadable,
    check_holds,
    check_limits,
)
from gpuclassify.images.base.whole import WholePicture
from gpuclassify.images.readers import nifti

PURPOSE = "Reading NRRD and MetaImage"
MAX_HEADER_BYTES = 2**20
NAMES_OTHER_FILE = re.compile(rb"^(data ?file:|ElementDataFile *= *(?! |LOCAL))", re.MULTILINE | re.IGNORECASE)
LPS_TO_RAS = np.diag([-1, -1, 1, 1])
"""ITK's first two axes of the world run against NIfTI's."""


def open_stored(file: RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    start = bytes(file.read(0, min(file.size, MAX_HEADER_BYTES)))
    if NAMES_OTHER_FILE.search(start):
        raise Unreadable("its voxels lie in another file: save it as one .nrrd or .mha file")

    path = str(file.path.absolute())
    image_io = "NrrdImageIO" if start.startswith(b"NRRD") else "MetaImageIO"
    with sandbox.borrow() as process:
        header = process.call(_read_header, path, image_io)
    check_limits(header)
    voxel_bytes = math.prod(header.shape) * header.dtype.itemsize
    check_holds(header.shape, voxel_bytes / MAX_DEFLATE_RATIO, file.size)

    def decode() -> np.ndarray:
        with sandbox.borrow() as process:
            return process.call(_read_voxels, path, image_io, decoded_bytes=voxel_bytes).reshape(header.shape)

    return WholePicture(header, decode, opened)


# The functions below run in the sandbox.


def _read_header(path: str, image_io: str) -> Header:
    itk = require("SimpleITK", "itk", PURPOSE)
    reader = itk.ImageFileReader()
    reader.SetFileName(path)
    reader.SetImageIO(image_io)
    reader.ReadImageInformation()

    sides = (*reader.GetSize(), 1) if reader.GetDimension() == 2 else reader.GetSize()
    shape = sides[::-1]
    axes = nifti.AXES[: len(sides)][::-1]
    if reader.GetNumberOfComponents() > 1:
        shape = (*shape, reader.GetNumberOfComponents())
        axes += "C"
    dtype = itk.GetArrayViewFromImage(itk.Image([1, 1], reader.GetPixelID())).dtype
    return Header(shape, dtype, axes, space=_space(reader))


def _space(reader: Any) -> Space:
    """Where it lies, as a NIfTI header would state it. Its steps have no unit."""
    nibabel = require("nibabel", "itk", PURPOSE)
    dimensions = reader.GetDimension()
    spatial = min(dimensions, 3)
    steps = np.reshape(reader.GetDirection(), (dimensions, dimensions)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[:spatial, :spatial] = steps[:spatial, :spatial]
    affine[:spatial, 3] = reader.GetOrigin()[:spatial]

    stated = nibabel.Nifti2Header()
    stated.set_data_shape(reader.GetSize()[:spatial])
    stated.set_qform(LPS_TO_RAS @ affine, "scanner")
    stated.set_sform(LPS_TO_RAS @ affine, "scanner")
    return nifti.space_of(nibabel, stated)


def _read_voxels(path: str, image_io: str) -> np.ndarray:
    itk = require("SimpleITK", "itk", PURPOSE)
    return itk.GetArrayFromImage(itk.ReadImage(path, imageIO=image_io))
