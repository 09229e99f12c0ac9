"""NIfTI 1 and 2. nibabel knows the header; the voxels are read in place, in their stored order."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any

import numpy as np

from gpuclassify.errors import require
from gpuclassify.images.base.formats import NIFTI_LENGTH_UNIT_BITS, NIFTI_TIME_UNIT_BITS, nifti_header_class
from gpuclassify.images.base.raw import RawArray, RawFile
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.spacing import calibration
from gpuclassify.images.base.stored import Converted, Header, Space, Stored, Unreadable, check_limits

AXES = "XYZTCUV"
"""NIfTI's axes, the fastest first."""


def open_stored(file: RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    nibabel = require("nibabel", "nifti", "Reading NIfTI")
    kind = nifti_header_class(file.read(0, 8))
    stated = kind(bytes(file.read(0, kind.sizeof_hdr)), check=False)
    if stated["pixdim"][0] not in (-1, 1):  # The standard takes 0 for 1 in the sign of the third axis.
        stated["pixdim"][0] = 1
    stated["pixdim"][1:4] = abs(stated["pixdim"][1:4])
    shape = stated.get_data_shape()
    dtype = stated.get_data_dtype()
    offset = stated.get_data_offset()
    if offset < kind.sizeof_hdr:
        raise Unreadable("its header is damaged: the voxels would start inside it")

    axes = AXES[: len(shape)]
    header = Header(shape[::-1], dtype, axes[::-1])
    if len(shape) == 2:
        header = Header((1, *header.shape), dtype, "ZYX")
    if dtype.names:  # Red, green, blue and perhaps alpha.
        samples = len(dtype.names)
        alpha = (3,) if samples > 3 else ()
        header = Header((*header.shape, samples), dtype[0], f"{header.axes}S", rgb=True, alpha=alpha)

    unit_names = nibabel.nifti1.unit_codes.label
    unit_code = int(stated["xyzt_units"])
    length_unit = unit_names.get(unit_code & NIFTI_LENGTH_UNIT_BITS)
    time_unit = unit_names.get(unit_code & NIFTI_TIME_UNIT_BITS)
    units = [length_unit, length_unit, length_unit, time_unit]
    header.spacing = calibration(zip(axes, stated["pixdim"][1:], units, strict=False))

    check_limits(header)
    header.space = space_of(nibabel, stated)
    stored = RawArray(file, offset, header)
    slope, intercept = stated.get_slope_inter()
    if dtype.names or slope is None or (slope, intercept) == (1, 0):
        return stored
    value_type = np.result_type(header.dtype, np.float32)
    return Converted(stored, value_type, lambda numbers: numbers.astype(value_type) * slope + intercept)


def space_of(nibabel: ModuleType, stated: Any) -> Space:
    """Where a volume lies, by one of nibabel's headers."""
    shape = stated.get_data_shape()[:3]
    sides = (*shape, 1, 1)[:3]
    steps = tuple(float(str(step)) for step in stated["pixdim"][1 : 1 + len(shape)])
    directions = None
    centre: tuple[float, ...] = ()
    if stated["sform_code"] or stated["qform_code"]:
        affine = stated.get_best_affine()
        letters = nibabel.aff2axcodes(affine) if np.isfinite(affine).all() else ()
        if letters and all(letters):
            directions = "".join(letters)
            centre = tuple(nibabel.affines.apply_affine(affine, np.subtract(sides, 1) / 2).tolist())
    return Space(stated.binaryblock, sides[::-1], steps, centre, directions, directions)
