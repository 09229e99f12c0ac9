import json

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.images.readers.reading import load, noise

STACK = noise(2, 5, 9, 11)


def imagej(**metadata):
    return {"imagej": True, "resolution": (4, 2), "metadata": {"axes": "TZYX", **metadata}}


def ome(**metadata):
    return {"ome": True, "metadata": {"axes": "TZYX", **metadata}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        ({"resolution": (72, 72)}, {}),
        ({"resolution": (2400, 2400), "resolutionunit": "inch"}, {}),
        ({"resolution": (118.11, 118.11), "resolutionunit": "centimeter"}, {}),
        ({"resolution": (0, 0), "resolutionunit": "centimeter"}, {}),
        ({"resolution": (5e4, 5e4), "resolutionunit": "none"}, {}),
        ({"resolution": (5e4, 500), "resolutionunit": "centimeter"}, {"X": 0.2, "Y": 20}),
        ({"resolution": (254000, 254000), "resolutionunit": "inch"}, {"X": 0.1, "Y": 0.1}),
        ({"resolution": (5e4, 1e4), "resolutionunit": 3, "extratags": [(274, "H", 1, 6)]}, {"X": 1, "Y": 0.2}),
        (imagej(), {}),
        (imagej(unit="pixel", spacing=2), {}),
        (imagej(unit="inch"), {}),
        (imagej(unit="micron"), {"X": 0.25, "Y": 0.5}),
        (imagej(unit="\\u00B5m", spacing=-1, finterval=0), {"X": 0.25, "Y": 0.5}),
        (imagej(unit="nm", spacing=30, finterval=2, tunit="min"), {"X": 25e-5, "Y": 5e-4, "Z": 0.03, "T": 120}),
        (imagej(unit="um", spacing=30, zunit="nm"), {"X": 0.25, "Y": 0.5, "Z": 0.03}),
        (imagej(unit="cm", yunit="um"), {"X": 2500, "Y": 0.5}),
        (imagej(unit="um") | {"resolution": (2000, 2000), "resolutionunit": "centimeter"}, {"X": 5, "Y": 5}),
        (ome(), {}),
        (ome(PhysicalSizeX=0.1, PhysicalSizeY=0.2, TimeIncrement=3), {"X": 0.1, "Y": 0.2, "T": 3}),
        (ome(PhysicalSizeZ=40, PhysicalSizeZUnit="nm", PhysicalSizeX=1, PhysicalSizeXUnit="pixel"), {"Z": 0.04}),
        (ome(PhysicalSizeX=2, PhysicalSizeXUnit="Å", PhysicalSizeY="NaN"), {"X": 2e-4}),
    ],
    ids=str,
)
def test_tiff(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    assert load(tmp_path / "a.tif")[0].grid.spacing == expected


def test_a_renamed_axis_loses_its_spacing(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **imagej(unit="um", spacing=3, finterval=2))
    assert load(tmp_path / "a.tif", axes="ZTYX")[0].grid.spacing == {"X": 0.25, "Y": 0.5}


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize(("dpi", "expected"), [(96, {}), (50800, {"X": 0.5, "Y": 0.5})])
def test_pictures(tmp_path, name, dpi, expected):
    Image.fromarray(STACK[0, 0]).save(tmp_path / name, dpi=(dpi, dpi))
    assert load(tmp_path / name)[0].grid.spacing == pytest.approx(expected, rel=1e-6)


def test_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=STACK[0]).attrs["element_size_um"] = np.float32([0.03, 0.004, 0.005])
    source = load(tmp_path / "a.h5")[0]
    assert source.grid.spacing == {"Z": 0.03, "Y": 0.004, "X": 0.005} and source.notices == ()


@pytest.mark.parametrize(
    ("size", "group", "mz", "expected"),
    [
        (1, 1, 5, {}),
        (0, 1, 5, {}),
        ((2, 3, 4), 1, 5, {"X": 2e-4, "Y": 3e-4, "Z": 4e-4}),
        (2, 0, 1, {"X": 2e-4, "Y": 2e-4}),
        (2, 0, 5, {"X": 2e-4, "Y": 2e-4, "Z": 2e-4}),
    ],
)
def test_mrc(tmp_path, size, group, mz, expected):
    with pytest.importorskip("mrcfile").new(tmp_path / "a.mrc", STACK[0]) as file:
        file.header.mz = mz
        file.voxel_size, file.header.ispg = size, group
    assert load(tmp_path / "a.mrc")[0].grid.spacing == expected


ZEISS = "0\r\n0\r\n0\r\n1.1e-008\r\n"


@pytest.mark.parametrize(
    ("code", "text", "x", "y"),
    [
        (270, "Aperio Image Library v1\r\n11x9|AppMag = 20|MPP = 0.499|Left = 2", 0.499, 0.499),
        (34682, "[Scan]\r\nPixelWidth=5e-007\r\nPixelHeight=2.5e-007\r\n", 0.5, 0.25),
        (34682, "[Beam]\r\nHV=5000\r\n", None, None),
        (34118, ZEISS + "AP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 3.166 nm\r\n", 0.003166, 0.003166),
        (34118, ZEISS + "AP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 1.5 \N{MICRO SIGN}m\r\n", 1.5, 1.5),
        (34118, ZEISS, 1.024, 1.024),
    ],
    ids=["Aperio", "FEI", "FEI without a size", "Zeiss", "Zeiss in micrometres", "older Zeiss"],
)
def test_instruments(tmp_path, code, text, x, y):
    text = text.encode("latin-1")
    tag = {"description": text} if code == 270 else {"extratags": [(code, "s", 0, text, True)]}
    tifffile.imwrite(tmp_path / "a.tif", STACK[0, 0], metadata=None, resolution=(96, 96), **tag)
    assert load(tmp_path / "a.tif")[0].grid.spacing == ({"X": x, "Y": y} if x else {})


def test_a_real_slide(data):
    assert load(data / "instruments/small.svs")[0].grid.spacing == {"X": 0.499, "Y": 0.499}


def test_ilastik(tmp_path):
    tags = [{"key": key, "resolution": step} for key, step in zip("tzyx", (2, 0, 500, 0.25), strict=True)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        attributes = file.create_dataset("exported_data", data=STACK).attrs
        attributes["axistags"] = json.dumps({"axes": tags})
        attributes["axis_units"] = json.dumps({"t": "sec", "z": "", "y": "nm", "x": "\N{GREEK SMALL LETTER MU}m"})
    assert load(tmp_path / "a.h5")[0].grid.spacing == {"T": 2, "Y": 0.5, "X": 0.25}
