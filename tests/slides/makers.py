"""Small slides in the makers' formats."""

import io
import json
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image

GLASS = 242


def stained(height=400, width=560, seed=0):
    """Glass with an ellipse of tissue on it, and where that is."""
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[:height, :width]
    tissue = ((y - 0.45 * height) / (0.3 * height)) ** 2 + ((x - 0.4 * width) / (0.3 * width)) ** 2 < 1
    stain = rng.integers((120, 40, 120), (230, 160, 220), (height, width, 3))
    return np.where(tissue[..., None], stain, GLASS + rng.integers(-3, 4, stain.shape)).astype(np.uint8), tissue


def halved(pixels):
    return np.asarray(Image.fromarray(pixels).reduce(2))


def svs(path, *levels, mpp=0.5, compression="zlib"):
    """An Aperio slide, with a thumbnail and a black label."""
    head = "Aperio Image Library\n"
    plain = {"metadata": None, "photometric": "rgb"}
    tiled = plain | {"tile": (64, 64), "compression": compression}
    with tifffile.TiffWriter(path) as file:
        file.write(levels[0], description=head + "slide" + (f"|MPP = {mpp}" if mpp else ""), **tiled)
        file.write(levels[0][::16, ::16], description=head + "thumbnail", **plain)
        for level in levels[1:]:
            file.write(level, description=head + "level", **tiled)
        file.write(np.zeros((40, 40, 3), "u1"), description=head + "label 40x40", subfiletype=1, **plain)
    return path


def ome_zarr(path, group, *levels, mpp):
    """A store with an image in a `group`. Each level is half as fine as the one before."""
    tensorstore = pytest.importorskip("tensorstore")
    datasets = []
    for number, level in enumerate(levels):
        pixels = np.moveaxis(level, -1, 0)
        spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{path}/{group}/s{number}"}}
        tensorstore.open(spec, create=True, dtype="uint8", shape=pixels.shape).result().write(pixels).result()
        scale = {"type": "scale", "scale": [1, mpp * 2**number, mpp * 2**number]}
        datasets.append({"path": f"s{number}", "coordinateTransformations": [scale]})
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx")]
    (path / group / ".zattrs").write_text(json.dumps({"multiscales": [{"axes": axes, "datasets": datasets}]}))
    for folder in (path, path / group):
        (folder / ".zgroup").write_text('{"zarr_format": 2}')
    return path


def dicom(path, pixels, series, mpp=0.5, flavour="VOLUME", side=80):
    """One picture of a DICOM slide. The sides must be multiples of the tiles'."""
    pydicom = pytest.importorskip("pydicom")
    height, width, _ = pixels.shape
    tiles = pixels.reshape(height // side, side, width // side, side, 3).swapaxes(1, 2)
    measures, shared, image = (pydicom.Dataset() for _ in range(3))
    measures.PixelSpacing = [mpp / 1000] * 2
    shared.PixelMeasuresSequence = [measures]
    image.set_pixel_data(tiles.reshape(-1, side, side, 3), "RGB", 8)
    image.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
    image.SeriesInstanceUID = series
    image.ImageType = ["ORIGINAL", "PRIMARY", flavour, "NONE"]
    image.DimensionOrganizationType = "TILED_FULL"
    image.TotalPixelMatrixRows = height
    image.TotalPixelMatrixColumns = width
    image.SharedFunctionalGroupsSequence = [shared]
    image.save_as(path, enforce_file_format=True)
    return path


def mrxs(path, pixels, side=80):
    """A 3DHISTECH slide of one level, whose first tile was not scanned. The file itself is a black preview."""
    down, across = pixels.shape[0] // side, pixels.shape[1] // side
    folder = path.with_suffix("")
    folder.mkdir()
    Image.new("RGB", (30, 20)).save(path, "JPEG")
    data = io.BytesIO()
    entries = b""
    for number in range(1, down * across):
        top, left = np.multiply(divmod(number, across), side)
        start = data.tell()
        Image.fromarray(pixels[top : top + side, left : left + side]).save(data, "PNG")
        entries += struct.pack("<4i", number, start, data.tell() - start, 0)
    (folder / "Data0000.dat").write_bytes(data.getvalue())
    head = b"01.02" + b"a" * 32
    at = len(head)
    pointers = struct.pack("<7i", at + 8, 0, at + 12, 0, at + 20, down * across - 1, 0)
    (folder / "Index.dat").write_bytes(head + pointers + entries)
    (folder / "Slidedat.ini").write_text(
        f"\ufeff[GENERAL]\nSLIDE_ID={'a' * 32}\nSLIDE_VERSION=1.9\nIMAGENUMBER_X={across}\nIMAGENUMBER_Y={down}\n"
        "OBJECTIVE_MAGNIFICATION=20\nCameraImageDivisionsPerSide=1\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=1\nINDEXFILE=Index.dat\nHIER_0_NAME=Slide zoom level\n"
        "HIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL\nNONHIER_0_NAME=Other\nNONHIER_0_COUNT=1\nNONHIER_0_VAL_0=Other\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[LEVEL]\nOVERLAP_X=0\nOVERLAP_Y=0\nMICROMETER_PER_PIXEL_X=0.25\nMICROMETER_PER_PIXEL_Y=0.25\n"
        f"IMAGE_FORMAT=PNG\nIMAGE_FILL_COLOR_BGR=16777215\nDIGITIZER_WIDTH={side}\nDIGITIZER_HEIGHT={side}\n"
        "IMAGE_CONCAT_FACTOR=0\n",
        encoding="utf-8",
    )
    return path


def philips(path, pixels):
    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def array(name, kind, content):
        return attribute(name, f'<Array><DataObject ObjectType="{kind}">{content}</DataObject></Array>')

    spacing = attribute("DICOM_PIXEL_SPACING", '"0.00025" "0.00025"')
    levels = array("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", spacing)
    images = array("PIM_DP_SCANNED_IMAGES", "DPScannedImage", attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing + levels)
    text = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    tifffile.imwrite(
        path, pixels, tile=(80, 80), compression="zlib", description=text, software="Philips DP v1.0", metadata=None
    )
    return path
