"""NIfTI, packed with gzip, that lies in the world as its input does. The record is a comment in the header."""

import gzip
import io
import math
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from gpuclassify.errors import require
from gpuclassify.images.base.formats import NIFTI_LENGTH_UNIT_BITS, nifti_header_class
from gpuclassify.images.base.record import describe
from gpuclassify.images.base.sink import Layout, Sink, check_two_stack_axes, stack_sizes
from gpuclassify.images.base.source import Grid
from gpuclassify.images.writers.raw_planes import DEFLATE_LEVEL, READ_PIXELS, SpooledSink

MAX_NIFTI_1_SIDE = 2**15 - 1


def _library() -> ModuleType:
    return require("nibabel", "nifti", "--format nifti")


def check(path: Path, layout: Layout) -> None:
    _library()
    check_two_stack_axes(path, layout, "NIfTI")


def create(path: Path, layout: Layout) -> Sink:
    return NiftiSink(path, layout)


def _read_header(path: Path) -> Any:
    with gzip.open(path) as file:
        return nifti_header_class(file.peek(8)).from_fileobj(file, check=False)


def read_document(path: Path) -> object:
    _library()
    return _read_header(path).extensions[0].get_content().decode()


def is_whole(path: Path, layout: Layout) -> bool:
    """A gzip file ends with the length of what it holds, in 32 bits."""
    header = _read_header(path)
    length = header.get_data_offset() + math.prod(header.get_data_shape()) * header.get_data_dtype().itemsize
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read(4), "little") == length % 2**32


class NiftiSink(SpooledSink):
    def _complete(self) -> None:
        grid = self._layout.grid
        band_count = len(self._layout.bands)
        rows = max(READ_PIXELS // grid.width, 1)
        header = io.BytesIO()
        _header(self._layout).write_to(header)

        with self._path.open("wb") as file, gzip.GzipFile("", "wb", DEFLATE_LEVEL, file, mtime=0) as packed:
            packed.write(header.getvalue())
            for band, plane in np.ndindex(band_count, math.prod(grid.stack)):
                for _, _, part in self._spool.parts(plane * band_count + band, rows, grid.width):
                    packed.write(part.tobytes())


def _header(layout: Layout) -> Any:
    """A header whose axes are X, Y, Z, T and the band, without those of length 1 at the end."""
    nibabel = _library()
    grid = layout.grid
    stack = stack_sizes(grid)
    shape = [grid.width, grid.height, stack.get("Z", 1), stack.get("T", 1), len(layout.bands)]
    min_axes = len(grid.space.steps) if grid.space else 2
    while len(shape) > min_axes and shape[-1] == 1:
        shape.pop()

    header = nibabel.Nifti2Header() if max(shape) > MAX_NIFTI_1_SIDE else nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(layout.dtype)
    if len(layout.bands) > 1:
        header.set_intent("vector")
    length_unit = _place_as_input(header, grid) if grid.space else _place_by_spacing(header, grid)
    header["pixdim"][4] = grid.spacing.get("T", 1)
    header.set_xyzt_units(length_unit, "sec" if "T" in grid.spacing else "unknown")
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", describe(layout).encode()))
    return header


def _place_as_input(header: Any, grid: Grid) -> int:
    """Copy both of the input's transforms, moved to the positions that the result has. Returns the unit's code."""
    assert grid.space is not None
    stated = nifti_header_class(grid.space.header)(grid.space.header, check=False)
    positions = dict(zip(grid.axes + "YX", grid.input_positions, strict=True))
    ranges = [positions.get(axis, range(1)) for axis in "XYZ"]
    steps = [along.step for along in ranges]
    to_input = _library().affines.from_matvec(np.diag(steps), [along.start for along in ranges])

    if stated["qform_code"]:
        header.set_qform(stated.get_qform() @ to_input, int(stated["qform_code"]))
    if stated["sform_code"]:
        header.set_sform(stated.get_sform() @ to_input, int(stated["sform_code"]))
    header["pixdim"][1:4] = abs(stated["pixdim"][1:4]) * steps
    return int(stated["xyzt_units"]) & NIFTI_LENGTH_UNIT_BITS


def _place_by_spacing(header: Any, grid: Grid) -> str:
    """State the spacing, with 0 for an unknown depth, and the origin if the spacing is whole. Returns the unit."""
    if "X" not in grid.spacing:
        return "unknown"
    is_flat = "Z" not in stack_sizes(grid)
    steps = [grid.spacing.get(axis, grid.spacing["X"] if is_flat else 0) for axis in "XYZ"]
    header["pixdim"][1:4] = steps
    if all(steps):
        origin = np.multiply([grid.origin.get(axis, 0) for axis in "XYZ"], steps)
        affine = _library().affines.from_matvec(np.diag(steps), origin)
        header.set_qform(affine, "aligned")
        header.set_sform(affine, "aligned")
    return "micron"
