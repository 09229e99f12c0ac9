"""The input formats, and how to know them."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from gpuclassify.errors import require


class Format(NamedTuple):
    name: str
    module: str
    """The reader, which has `open_stored(file, options, opened) -> Stored`. A folder's gets a path for the file."""
    suffixes: tuple[str, ...]
    """The suffixes by which its files are found in folders."""
    signatures: tuple[bytes, ...] = ()
    """The bytes that one of its files may start with."""
    has_series: bool = False


PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

TIFF = Format(
    "TIFF",
    "tiff.source",
    (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk", ".svs", ".ndpi", ".qptiff", ".scn", ".bif", ".avs"),
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    has_series=True,
)
PNG = Format("PNG", "png", (".png",), (PNG_SIGNATURE,))
HDF5 = Format("HDF5", "hdf5.source", (".h5", ".hdf5", ".hdf"), (b"\x89HDF\r\n\x1a\n",), has_series=True)
MRC = Format("MRC", "mrc", (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali"))
ZARR = Format("Zarr", "stores.source", (".zarr",), has_series=True)
PLAIN = (
    TIFF,
    PNG,
    Format("JPEG", "jpeg", (".jpg", ".jpeg"), (b"\xff\xd8\xff",)),
    HDF5,
    MRC,
    Format("NPY", "npy", (".npy",), (b"\x93NUMPY",)),
    ZARR,
)
"""The formats that the others are exported to."""

NIFTI = Format("NIfTI", "nifti", (".nii", ".nii.gz"))
NRRD = Format("NRRD", "itk", (".nrrd",), (b"NRRD000",))
METAIMAGE = Format("MetaImage", "itk", (".mha",), (b"ObjectType", b"NDims"))
BMP = Format("BMP", "bmp", (".bmp",))
SLIDE = Format("OpenSlide's", "slide", (".mrxs", ".dcm", ".vms", ".vmu", ".svslide"))
MATLAB = Format("MATLAB 7.3", "hdf5.matlab", (), (b"MATLAB ",))  # Most .mat files hold no image.
FORMATS = (
    *PLAIN,
    ZARR._replace(suffixes=(".zarr.zip", ".ozx"), signatures=(b"PK\3\4",)),
    ZARR._replace(name="N5", suffixes=(".n5",)),
    ZARR._replace(name="precomputed", suffixes=()),
    MRC._replace(suffixes=tuple(f"{suffix}.gz" for suffix in MRC.suffixes)),
    NIFTI,
    NRRD,
    METAIMAGE,
    BMP,
    SLIDE,
    MATLAB,
    Format("CZI", "instruments.czi", (".czi",), (b"ZISRAWFILE",), has_series=True),
    Format("LIF", "instruments.lif", (".lif",), has_series=True),
    Format("ND2", "instruments.nd2", (".nd2",), (b"\xda\xce\xbe\x0a",)),
    Format("DM3 or DM4", "instruments.dm", (".dm3", ".dm4"), has_series=True),
    HDF5._replace(name="Velox", suffixes=(".emd",)),
    HDF5._replace(name="Imaris", suffixes=(".ims",)),
)
BY_SUFFIX = {suffix: format for format in FORMATS for suffix in format.suffixes}
NAMES = ", ".join(dict.fromkeys(format.name for format in FORMATS))

GZIP = b"\x1f\x8b\x08"
START_BYTES = 348
"""How much of a file `identify` looks at. NIfTI 1's signature ends here."""
# The two parts of a NIfTI header's `xyzt_units`.
NIFTI_LENGTH_UNIT_BITS = 0b000111
NIFTI_TIME_UNIT_BITS = 0b111000
NDTIFF_INDEX = "NDTiff.index"
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")


def split_suffix(name: str) -> tuple[str, str]:
    """A name's stem, and its suffix in lower case. That of a packed image has two parts, as `.nii.gz` has."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (several times as fast)
    shorter, inner = os.path.splitext(stem)  # noqa: PTH122
    double_suffix = (inner + suffix).lower()
    if double_suffix in BY_SUFFIX:
        return shorter, double_suffix
    return stem, suffix.lower()


def nifti_header_class(start: bytes | bytearray) -> Any:
    """nibabel's class for the header of a file that starts with these 8 bytes or more."""
    nibabel = require("nibabel", "nifti", "Reading NIfTI")
    return nibabel.Nifti2Header if start[4:7] == b"n+2" else nibabel.Nifti1Header


def is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def is_mrc(start: bytes) -> bool:
    """Whether a file has MRC's signature, which old ones lack."""
    return start[208:211] == b"MAP"


def identify(path: Path, start: bytes) -> Format | None:
    """A file's format, by its content. Slides, old MRC files, and HDF5 or MetaImage behind other text go by suffix."""
    _, suffix = split_suffix(path.name)
    by_suffix = BY_SUFFIX.get(suffix)
    if by_suffix == SLIDE or is_dicom(start):  # These may start as a JPEG of the label does, or as a TIFF.
        return SLIDE
    for format in FORMATS:
        if start.startswith(format.signatures):
            return HDF5 if format == MATLAB and by_suffix == HDF5 else format

    if is_mrc(start):
        return MRC
    if start[344:348] == b"n+1\0" or start[4:8] == b"n+2\0":
        return NIFTI
    if by_suffix and by_suffix.name in (MRC.name, HDF5.name, METAIMAGE.name):
        return by_suffix

    # These signatures are weak, so they are tried last.
    if start.startswith(b"BM"):
        return BMP
    if start[:4] == b"\x70\0\0\0" and start[8:9] == b"\x2a":
        return BY_SUFFIX[".lif"]
    is_dm3 = start[:4] == b"\0\0\0\3" and start[8:12] == b"\0\0\0\1"  # The version, a length, the byte order.
    is_dm4 = start[:4] == b"\0\0\0\4" and start[12:16] == b"\0\0\0\1"
    return BY_SUFFIX[".dm4"] if is_dm3 or is_dm4 else None
