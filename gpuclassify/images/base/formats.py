"""The input formats, and how to know them."""

import os
from pathlib import Path
from typing import NamedTuple


class Format(NamedTuple):
    name: str
    module: str
    """The reader, which has `open_stored(file, options, opened) -> Stored`. A folder's gets a path for the file."""
    suffixes: tuple[str, ...]
    signatures: tuple[bytes, ...] = ()


TIFF = Format(
    "TIFF",
    "tiff.source",
    (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk", ".svs", ".qptiff"),
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
)
HDF5 = Format("HDF5", "hdf5.source", (".h5", ".hdf5", ".hdf"), (b"\x89HDF\r\n\x1a\n",))
MRC = Format("MRC", "mrc", (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali"))
ZARR = Format("Zarr", "zarr", (".zarr",))
FORMATS = (
    TIFF,
    Format("PNG", "png", (".png",), (b"\x89PNG\r\n\x1a\n",)),
    Format("JPEG", "jpeg", (".jpg", ".jpeg"), (b"\xff\xd8\xff",)),
    HDF5,
    MRC,
    Format("NPY", "npy", (".npy",), (b"\x93NUMPY",)),
    ZARR,
)
BY_SUFFIX = {suffix: format for format in FORMATS for suffix in format.suffixes}
NAMES = ", ".join(format.name for format in FORMATS)

START_BYTES = 212
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")


def identify(path: Path, start: bytes) -> Format | None:
    """A file's format, by its content. Only old MRC files, and HDF5 behind a user's header, go by their suffix."""
    for format in FORMATS:
        if start.startswith(format.signatures):
            return format
    if start[208:211] == b"MAP":
        return MRC
    named = BY_SUFFIX.get(path.suffix.lower())
    return named if named in (MRC, HDF5) else None


def is_zarr(folder: Path) -> bool:
    """Whether a folder is a Zarr array or group. One that cannot be entered is not."""
    return any(os.path.isfile(folder / marker) for marker in ZARR_MARKERS)  # noqa: PTH113 (is_file would raise)
