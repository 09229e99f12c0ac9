"""The formats of instruments and of other programs."""

import gzip
import subprocess
import sys

import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile

from gpuclassify.errors import ImageError, install_command
from tests.images import makers
from tests.images.readers.reading import check, load, luma, noise, refusal, said

VOLUME = noise(3, 21, 34)
LIF = "LeicaLASX_wavelength-sweep_example.lif"
REAL = [
    ("s_1_t_1_c_1_z_1.czi", {}, "", (325, 475), "u2", (3249, 4168), 1.0833),
    (LIF, {"series": 0}, "E", (20, 64, 64), "u1", None, 0.10481),
    (LIF, {"series": 1}, "W", (15, 64, 64), "u1", None, 0.10481),
    (LIF, {"series": 2}, "TEZ", (2, 10, 11, 64, 64), "u1", None, None),
    ("cluster.nd2", {"channels": 2}, "TZ", (3, 10, 2, 31, 38), "u2", (0, 3033), 0.16781),
    ("test_STEM_image.dm3", {}, "", (68, 68), "u4", (29407, 36106), 0.24854e-3),
    ("test-MonarcCL_mono-image.dm4", {}, "", (2, 2), "u2", (9, 10), 18.325),
    ("fei_example_tem_stack.emd", {}, "T", (2, 3, 3), "i2", (0, 17), 0.0081729e-3),
    ("anatomical.nii", {}, "Z", (25, 41, 33), "i2", (-610, 30393), 2000),
    ("emd_3197.map.gz", {}, "Z", (20, 20, 20), "f4", None, 11.4e-4),
    ("small.svs", {"channels": 3}, "", (3, 16, 16), "u1", None, 0.499),
]


@pytest.mark.parametrize(("name", "options", "axes", "shape", "dtype", "extremes", "size"), REAL)
def test_real_files_whole_and_cut_off(data, tmp_path, name, options, axes, shape, dtype, extremes, size):
    path = data / "instruments" / name
    source, pixels = load(path, **options)
    assert (source.grid.axes, pixels.shape, pixels.dtype) == (axes, shape, dtype)
    assert extremes in (None, (pixels.min(), pixels.max()))
    assert size is None or [source.grid.spacing[axis] for axis in "YX"] == pytest.approx([size] * 2, rel=1e-4)
    content = path.read_bytes()
    for kept in (20, len(content) // 20, len(content) // 2, len(content) - 300):
        (tmp_path / name).write_bytes(content[:kept])
        try:
            intact = load(tmp_path / name, **options)[1]
        except ImageError as error:
            assert any(word in error.cause for word in ("cut off", "damaged", "none of the formats")), error
        else:  # What was lost is no part of this image.
            np.testing.assert_array_equal(intact, pixels)


def test_real_files_against_whole_readings(data):
    import liffile
    import nd2

    folder = data / "instruments"
    check(folder / LIF, liffile.imread(folder / LIF, 2), series=2)
    with nd2.ND2File(folder / "cluster.nd2") as file:
        source = check(folder / "cluster.nd2", file.asarray()[:, :, 1], channel=file.metadata.channels[1].channel.name)
    assert source.grid.spacing["Z"] == 0.5
    check(folder / "anatomical.nii", np.asarray(nibabel.load(folder / "anatomical.nii").dataobj).T)
    check(folder / "emd_3197.map.gz", load(data / "images/EMD-3197.map")[1])
    assert "--series from 0 ('x_y_lambdaEmi', 20 x 64 x 64); 1 (" in refusal(folder / LIF)


@pytest.mark.parametrize("compression", [None, "zstd1:ExplicitLevel=1"])
def test_czi_scenes_channels_and_mosaics(tmp_path, compression):
    scenes = [noise(2, 3, 21, 34, dtype="u2"), noise(2, 3, 17, 40, dtype="u2", seed=1)]
    path = makers.czi(tmp_path / "a.czi", scenes, compression, {0: "DAPI", 1: "GFP"})
    assert "--series from 0 (21 x 34); 1 (17 x 40)" in refusal(path)
    source = check(path, scenes[1][1], "Z", series=1, channel="GFP")
    assert source.grid.spacing == {"X": 0.25, "Y": 0.25, "Z": 1}


def test_colour_is_stored_with_blue_first(tmp_path):
    rgb = noise(1, 2, 21, 34, 3)
    for path in (makers.czi(tmp_path / "a.czi", [rgb]), makers.lif(tmp_path / "a.lif", rgb, padding=2)):
        check(path, rgb[0, ..., 0], channel="red")
        check(path, luma(rgb[0]))


def test_a_czi_that_lacks_a_plane(tmp_path):
    with makers.create_czi(str(tmp_path / "a.czi")) as file:
        for t, z in ((0, 0), (0, 1), (1, 0)):
            file.write(VOLUME[0], plane={"T": t, "Z": z})
    assert "3 of its 4 planes" in refusal(tmp_path / "a.czi")


def test_lif_channels(tmp_path):
    pixels = noise(2, 3, 21, 34)
    source = check(makers.lif(tmp_path / "a.lif", pixels), pixels[1], "Z", channel="Red")
    assert source.grid.spacing == {"X": 0.5, "Y": 0.5, "Z": 0.5}


@pytest.mark.parametrize("name", ["a.dm3", "a.dm4"])
def test_digital_micrograph(tmp_path, name):
    path = tmp_path / name
    assert check(makers.dm(path, VOLUME), VOLUME, "Z").grid.spacing == {"X": 0.002, "Y": 0.003, "Z": 0.004}
    assert check(makers.dm(path, VOLUME, depth_unit="s"), VOLUME, "T").grid.spacing["T"] == 4
    assert "--series from 0 (3 x 21 x 34); 1 (21 x 34)" in refusal(makers.dm(path, VOLUME, VOLUME[1]))
    check(path, VOLUME[1], series=1)


def test_velox_detectors(tmp_path):
    path = makers.velox(tmp_path / "a.emd", {"HAADF": VOLUME, "BF": ~VOLUME})
    assert "0 ('HAADF', 21 x 34 x 3); 1 ('BF'" in refusal(path)
    assert check(path, ~VOLUME, "T", series=1).grid.spacing == {"X": 0.002, "Y": 0.003}
    check(path, VOLUME, "Z", dataset="/Data/Image/0/Data", axes="YXZ")


def test_imaris_has_no_padding(tmp_path):
    pixels = noise(2, 2, 3, 22, 34)
    path = makers.imaris(tmp_path / "a.ims", pixels)
    assert check(path, pixels[:, 1], "TZ", channel="dye 1").grid.spacing == {"X": 0.5, "Y": 0.5, "Z": 2}
    coarse = check(path, pixels[:, 0, :, ::2, ::2], dataset="DataSet/ResolutionLevel 1", channel=0)
    assert coarse.grid.spacing == {"X": 1, "Y": 1, "Z": 2}
    check(path, pixels[1, 0], "Z", dataset="/DataSet/ResolutionLevel 0/TimePoint 1/Channel 0/Data", axes="ZYX")


def test_matlab_is_read_as_it_shows_an_array(tmp_path):
    check(makers.matlab(tmp_path / "a.mat", image=VOLUME[0]), VOLUME[0])
    path = makers.matlab(tmp_path / "b.mat", rgb=noise(21, 34, 3), stack=noise(21, 34, 5))
    assert "--dataset from '/rgb'" in refusal(path)
    check(path, luma(noise(21, 34, 3)), dataset="rgb")
    assert "ZXY" in said(check(path, np.moveaxis(noise(21, 34, 5), 2, 0), "Z", dataset="stack"))
    path.write_bytes(b"MATLAB 5.0 MAT-file".ljust(400))
    assert "-v7.3" in refusal(path)


@pytest.mark.parametrize(("name", "kind"), [("a.nii", nibabel.Nifti2Image), ("a.nii.gz", nibabel.Nifti1Image)])
def test_nifti(tmp_path, name, kind):
    path, pixels = tmp_path / name, noise(2, 3, 21, 34, dtype="i2")
    assert check(makers.nifti(path, pixels, kind), pixels, "TZ").grid.spacing == {
        "X": 0.5,
        "Y": 0.25,
        "Z": 2,
        "T": 1e-3,
    }
    makers.nifti(path, pixels, kind, scaling=(-0.5, 7))
    check(path, nibabel.load(path).get_fdata().T.astype("f4"))
    rgb = noise(2, 21, 34, 3)
    check(makers.nifti(path, rgb.view([(name, "u1") for name in "RGB"])[..., 0], kind), luma(rgb))


def test_gzip(tmp_path):
    path, pixels = tmp_path / "a.mrc.gz", noise(3, 21, 34, dtype="i2")
    mrcfile.write(path, pixels)
    check(path, pixels, "Z")
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert "damaged" in refusal(path)
    path.with_name("a.tif.gz").write_bytes(gzip.compress(b"II*\0" + bytes(500)))
    assert "unpack it" in refusal(path.with_name("a.tif.gz"))


def test_qptiff_names_its_channels(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as file:
        for plane, name in zip(VOLUME, ("DAPI", "FITC", "Cy5"), strict=True):
            text = f"<PerkinElmer-QPI-ImageDescription><Name>{name}</Name></PerkinElmer-QPI-ImageDescription>"
            file.write(plane, tile=(16, 16), description=text, metadata=None, software="PerkinElmer-QPI")
        file.write(noise(5, 8, 3), metadata=None, software="PerkinElmer-QPI")
    check(tmp_path / "a.qptiff", VOLUME[1], channel="FITC")


def test_a_missing_extra_is_named(tmp_path):
    extras = {"czi": "pylibCZIrw", "lif": "liffile", "nd2": "nd2", "dm": "ncempy", "nifti": "nibabel"}
    for library in extras.values():
        (tmp_path / f"{library}.py").write_text("raise ImportError('absent')")
    makers.czi(tmp_path / "czi", [VOLUME[np.newaxis]])
    makers.lif(tmp_path / "lif", VOLUME[np.newaxis])
    makers.dm(tmp_path / "a.dm4", VOLUME).rename(tmp_path / "dm")
    makers.nifti(tmp_path / "a.nii", VOLUME).rename(tmp_path / "nifti")
    (tmp_path / "nd2").write_bytes(b"\xda\xce\xbe\x0a" + bytes(99))
    program = f"""
import sys, pathlib
sys.path[:0] = {[str(tmp_path), *sys.path]}
from tests.images.readers.reading import refusal
for name in {list(extras)}:
    print(refusal(pathlib.Path(sys.path[0], name)))
"""
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    for extra, line in zip(extras, lines.splitlines(), strict=True):
        assert install_command(extra) in line
