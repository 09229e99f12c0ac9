"""MRC and CCP4 maps. mrcfile knows the header and its modes; the pixels are read in place."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np

from gpuclassify.errors import require
from gpuclassify.images.base.raw import RawArray, RawFile
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.spacing import calibration, placement
from gpuclassify.images.base.stored import Header, Stored, Unreadable

IMOD_STAMP, IMOD_STAMP_OFFSET, IMOD_SIGNED_BYTES = 1146047817, 152, 1
VOLUME_STACKS = range(401, 631)


def open_stored(file: RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    layout = require("mrcfile.dtypes", "mrc", "Reading MRC").HEADER_DTYPE
    if file.size < layout.itemsize:
        raise Unreadable("it is too short for an MRC file")
    data = file.read(0, layout.itemsize)
    # Old files have no machine stamp, or a wrong one. The byte order that makes these numbers small is right.
    order = min("<>", key=lambda order: np.frombuffer(data, order + "u4", 19)[[0, 1, 2, 3, 16, 17, 18]].max())
    record = np.frombuffer(data, layout.newbyteorder(order))[0]
    fields = SimpleNamespace(**{name: record[name] for name in layout.names})
    if min(fields.nx, fields.ny, fields.nz) < 1 or fields.nsymbt < 0 or not 0 <= fields.mode < 256:
        raise Unreadable("it does not start with an MRC header")
    try:
        dtype = require("mrcfile.utils", "mrc", "Reading MRC").dtype_from_mode(fields.mode).newbyteorder(order)
    except ValueError:
        raise Unreadable(f"MRC mode {fields.mode} is not supported; 0, 1, 2, 6 and 12 are") from None

    header = Header((int(fields.nz), int(fields.ny), int(fields.nx)), dtype, "ZYX", spacing=_spacing(fields))
    stamp, flags = np.frombuffer(data, order + "i4", 2, IMOD_STAMP_OFFSET)
    unsigned = not flags & IMOD_SIGNED_BYTES if stamp == IMOD_STAMP else fields.dmin >= 0 and fields.dmax > 127
    if stamp != IMOD_STAMP:  # IMOD's origin has either sign, by its version.
        header.origin = _origin(fields, header.spacing)
    if fields.mode == 0 and unsigned:
        header.dtype = np.dtype(np.uint8)
    mapping = [int(fields.maps), int(fields.mapr), int(fields.mapc)]
    if sorted(mapping) == [1, 2, 3] and mapping != [3, 2, 1]:
        header.axes = "".join("XYZ"[number - 1] for number in mapping)
        header.doubt = f"its axes are stored as {header.axes}: planes are YX; --axes ZYX takes them as stored"
    if fields.ispg in VOLUME_STACKS and 0 < fields.mz < fields.nz and fields.nz % fields.mz == 0:
        header.shape = (int(fields.nz // fields.mz), int(fields.mz), *header.shape[1:])
        header.axes = f"I{header.axes}"
    return RawArray(file, layout.itemsize + int(fields.nsymbt), header)


def _origin(fields: SimpleNamespace, spacing: dict[str, float]) -> dict[str, float]:
    """`Grid.origin`, from MRC2014's origin in angstroms, or else from CCP4's first column, row and section."""
    stated = zip("XYZ", fields.origin.item(), strict=True)
    axes = (dict(enumerate("XYZ", 1)).get(int(number), "") for number in (fields.mapc, fields.mapr, fields.maps))
    starts = zip(axes, (fields.nxstart, fields.nystart, fields.nzstart), (1, 1, 1), strict=True)
    return placement((axis, start / 1e4, spacing.get(axis)) for axis, start in stated) or placement(starts)


def _spacing(fields: SimpleNamespace) -> dict[str, float]:
    """`Grid.spacing`. Programs write exactly 1 angstrom when they do not know, and a stack of images has no depth."""
    cell = zip(
        "XY" if fields.ispg == 0 else "XYZ", fields.cella.item(), (fields.mx, fields.my, fields.mz), strict=False
    )
    steps = {axis: length / int(count) for axis, length, count in cell if count > 0}
    if all(step == 1 for step in steps.values()):
        return {}
    return calibration((axis, f"{step:.7g}", "angstrom") for axis, step in steps.items())
