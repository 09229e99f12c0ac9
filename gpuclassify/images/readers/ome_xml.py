"""What OME-XML says beyond the order of planes, which tifffile works out: files, pixel sizes and channel names."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.spacing import calibration
from gpuclassify.images.base.stored import MAX_PLANES, Unreadable
from gpuclassify.images.readers.tiff.directories import Directories


@dataclass(frozen=True)
class OmeImage:
    files: tuple[str, ...]
    """The names of the files that hold its planes, if it gives any."""
    spacing: dict[str, float]
    channel_names: tuple[str, ...]
    axes: str
    """All five, the slowest first."""


@dataclass(frozen=True)
class Ome:
    text: bytes
    images: tuple[OmeImage, ...]
    metadata_file: str | None
    """Where the real description is, if this is only a pointer to it."""


@lru_cache(maxsize=2)  # Every file of a set repeats the whole description.
def parse(text: bytes) -> Ome | None:
    """The description in a text, or None if it is no OME-XML."""
    if not text.endswith(b"OME>"):
        return None
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError:
        try:
            root = ElementTree.fromstring(text.decode("latin-1"))  # Often, a micro sign in a Windows encoding.
        except ElementTree.ParseError:
            return None
    images = [pixels for pixels in root.iterfind("{*}Image/{*}Pixels") if pixels.find("{*}TiffData") is not None]
    # tifffile makes lists of these lengths before it looks at the file.
    planes = sum(math.prod(abs(int(pixels.get(f"Size{axis}", 1))) for axis in "ZCT") for pixels in images)
    counts = [data.get(key, 0) for data in root.iterfind(".//{*}TiffData") for key in ("PlaneCount", "NumPlanes")]
    planes = max(planes, sum(abs(int(count)) for count in counts))
    if planes > MAX_PLANES:
        raise Unreadable(f"the header claims {planes:,} planes, past the limit of {MAX_PLANES:,}")
    pointer = root.find("{*}BinaryOnly")
    return Ome(text, tuple(map(_image, images)), None if pointer is None else pointer.get("MetadataFile"))


def _image(pixels: ElementTree.Element) -> OmeImage:
    files = {name: None for uuid in pixels.iterfind("{*}TiffData/{*}UUID") if (name := uuid.get("FileName"))}
    steps = [(axis, pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "ZYX"]
    steps.append(("T", pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")))
    names = tuple(channel.get("Name", "") for channel in pixels.iterfind("{*}Channel"))
    return OmeImage(tuple(files), calibration(steps), names, pixels.get("DimensionOrder", "")[::-1])


def is_companion(path: Path) -> bool:
    """Whether the file that holds a set's description is the XML alone, not one of the TIFFs."""
    return path.suffix.lower() in (".ome", ".xml")


def read_description(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with closing(RawFile(path)) as file:
        return file.stream.read().strip() if is_companion(path) else Directories(file).description()
