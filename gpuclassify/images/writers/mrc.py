"""MRC2014: one band, with its rows, voxel size and origin as the input has them.

The record lies in the extended header, as a small HDF5 file: no other kind that the standard lists holds free text.
"""

import io
import math
import threading
from pathlib import Path
from types import ModuleType

import h5py
import numpy as np

from gpuclassify.errors import require
from gpuclassify.images.base.record import KEY, describe
from gpuclassify.images.base.sink import Layout, Sink, check_one_band, check_two_stack_axes, stack_sizes, writing
from gpuclassify.images.writers import hdf5
from gpuclassify.images.writers.raw_planes import RawPlanes, RawSink

# MRC's space groups, which tell what the sections are.
IMAGE_STACK = 0
VOLUME = 1
VOLUME_STACK = 401

ANGSTROMS_PER_MICROMETRE = 1e4


def _library(module: str) -> ModuleType:
    return require(f"mrcfile.{module}", "mrc", "--format mrc")


def check(path: Path, layout: Layout) -> None:
    _library("dtypes")
    check_one_band(path, layout, "MRC")
    check_two_stack_axes(path, layout, "MRC")


def create(path: Path, layout: Layout) -> Sink:
    return MrcSink(path, layout)


def read_document(path: Path) -> object:
    """HDF5 looks for its file at 1024 bytes too, which is where the extended header starts."""
    return hdf5.read_document(path)


def is_whole(path: Path, layout: Layout) -> bool:
    (header,) = np.fromfile(path, _library("dtypes").HEADER_DTYPE, 1)
    stored_dtype = _library("utils").dtype_from_mode(header["mode"])
    data_bytes = math.prod(layout.shape) * stored_dtype.itemsize
    return path.stat().st_size >= header.nbytes + int(header["nsymbt"]) + data_bytes


def stored_type(layout: Layout) -> np.dtype:
    """The type in the file. MRC's bytes are signed, so only small numbers fit them."""
    if layout.dtype != "uint8":
        return np.dtype(layout.dtype)
    return np.dtype(np.int8 if layout.value_range and layout.value_range[1] < 128 else np.uint16)


class MrcSink(RawSink):
    def __init__(self, path: Path, layout: Layout) -> None:
        self._type = stored_type(layout)
        self._header = _header(layout)
        self._lock = threading.Lock()
        self._low = math.inf
        self._high = -math.inf
        self._sums = np.zeros(3)
        """The count of the pixels written, the sum of their values, and the sum of their squares."""

        extended_header = io.BytesIO()
        with h5py.File(extended_header, "w") as record:
            record.attrs[KEY] = describe(layout)
        self._header["nsymbt"] = len(extended_header.getvalue())
        headers = self._header.tobytes() + extended_header.getvalue()

        with writing(path):
            with path.open("wb") as file:
                file.write(headers)
                file.truncate(len(headers) + math.prod(layout.shape) * self._type.itemsize)
            planes = RawPlanes(path.open("r+b", buffering=0), len(headers), layout.grid.height, layout.grid.width)
        super().__init__(path, layout, planes)

    def _put(self, index: int, top: int, left: int, pixels: np.ndarray) -> None:
        super()._put(index, top, left, pixels.astype(self._type, "C", copy=False))
        low = float(pixels.min())
        high = float(pixels.max())
        sums = pixels.size, pixels.sum(dtype=float), np.einsum("yx,yx", pixels, pixels, dtype=float)
        with self._lock:
            self._low = min(self._low, low)
            self._high = max(self._high, high)
            self._sums = self._sums + sums

    def _complete(self) -> None:
        """Write the pixels' statistics into the header. Viewers set their contrast by them."""
        written_share, mean, mean_square = self._sums / math.prod(self._layout.shape)
        low = self._low
        high = self._high
        if written_share != 1:  # Pixels that were never written are 0.
            low = min(low, 0)
            high = max(high, 0)

        header = self._header
        header["dmin"] = low
        header["dmax"] = high
        header["dmean"] = mean
        header["rms"] = np.sqrt(max(mean_square - mean**2, 0))
        with self._path.open("r+b") as file:
            file.write(header.tobytes())


def _header(layout: Layout) -> np.ndarray:
    grid = layout.grid
    utils = _library("utils")
    sections = math.prod(grid.stack)
    depth = stack_sizes(grid).get("Z", 1)
    # A stack of images has a pixel size but no distance between its planes.
    is_volume = depth > 1 and ("Z" in grid.spacing or "X" not in grid.spacing or depth < sections)
    if is_volume:
        space_group = VOLUME_STACK if depth < sections else VOLUME
        cell = grid.width, grid.height, depth
    else:
        space_group = IMAGE_STACK
        cell = grid.width, grid.height, 1

    # Programs write 1 angstrom where they know no size at all. In a volume, 0 leaves a single axis unknown.
    if is_volume and grid.spacing.keys() & set("XYZ"):
        default_spacing = 0.0
    else:
        default_spacing = grid.spacing.get("X", 1 / ANGSTROMS_PER_MICROMETRE)
    voxel_angstroms = [grid.spacing.get(axis, default_spacing) * ANGSTROMS_PER_MICROMETRE for axis in "XYZ"]
    origin_voxels = [grid.origin.get(axis, 0) for axis in "XYZ"]

    fields = {
        "nx": grid.width,
        "ny": grid.height,
        "nz": sections,
        "mode": utils.mode_from_dtype(stored_type(layout)),
        "mx": cell[0],
        "my": cell[1],
        "mz": cell[2],
        "cella": tuple(np.multiply(cell, voxel_angstroms)),
        "cellb": (90, 90, 90),
        "mapc": 1,
        "mapr": 2,
        "maps": 3,
        "ispg": space_group,
        "exttyp": b"HDF5",
        "nversion": 20141,
        "map": b"MAP ",
        "machst": utils.machine_stamp_from_byte_order(),
        "nlabl": 1,
    }
    if "X" in grid.spacing:
        fields["origin"] = tuple(np.multiply(origin_voxels, voxel_angstroms))
    else:
        fields["nxstart"], fields["nystart"], fields["nzstart"] = map(round, origin_voxels)

    header = np.zeros((), _library("dtypes").HEADER_DTYPE)
    for name, value in fields.items():
        header[name] = value
    header["label"][0] = f"gpuclassify {layout.content}".ljust(80).encode()
    return header
