"""Slides give their own pixels and size, whoever made them, and never their labels."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import Pyramid
from gpuclassify.images.find import find_inputs
from gpuclassify.images.read import open_source
from gpuclassify.images.readers.tiff import jpeg_tiles
from tests.images.readers.reading import load, read_whole, refusal
from tests.slides import makers

PIXELS, _ = makers.stained(480, 640)


def colours(path, **options):
    source, pixels = load(path, 3, **options)
    return source, np.moveaxis(pixels, 0, -1)


def test_the_files_of_a_dicom_slide_are_one_input(tmp_path):
    label = makers.dicom(tmp_path / "a0.dcm", 0 * PIXELS[:80, :80], "1.2.3", flavour="LABEL")
    makers.dicom(tmp_path / "a1.dcm", PIXELS, "1.2.3")
    makers.dicom(tmp_path / "a2.dcm", makers.halved(PIXELS), "1.2.3", mpp=1)
    makers.dicom(tmp_path / "b.dcm", PIXELS[::-1], "1.2.4")
    assert [image.name for image in find_inputs([tmp_path])] == ["a0", "b"]

    source, pixels = colours(label)
    np.testing.assert_array_equal(pixels, PIXELS)
    assert [file.name for file in source.files] == ["a0.dcm", "a1.dcm", "a2.dcm"]
    assert source.grid.spacing == {"Y": 0.5, "X": 0.5}
    source, pixels = colours(label, dataset="1")
    np.testing.assert_array_equal(pixels, makers.halved(PIXELS))
    assert source.grid.spacing == {"Y": 1, "X": 1}
    assert source.grid.pyramid == Pyramid((480, 640), (1, 2), (2, 2))


def test_mrxs_is_the_scan_and_not_its_preview(tmp_path):
    path = makers.mrxs(tmp_path / "a.mrxs", PIXELS)
    assert [image.path for image in find_inputs([tmp_path], recursive=True)] == [path]
    expected = PIXELS.copy()
    expected[:80, :80] = 255
    source, pixels = colours(path)
    np.testing.assert_array_equal(pixels, expected)
    assert source.grid.spacing == {"Y": 0.25, "X": 0.25}
    with open_source(path, ReadOptions(), 3) as source:
        np.testing.assert_array_equal(read_whole(source.specimen)[1], (expected != 255).any(-1))

    for name in ("Data0000.dat", "Slidedat.ini"):
        (tmp_path / "a" / name).unlink()
        assert f"{name}', is missing" in refusal(path, 3)


def test_philips_states_its_pixel_size(tmp_path):
    source, pixels = colours(makers.philips(tmp_path / "a.tiff", PIXELS))
    np.testing.assert_array_equal(pixels, PIXELS)
    assert source.grid.spacing == {"Y": 0.25, "X": 0.25}


def test_the_pictures_of_a_vms_slide_are_no_inputs(tmp_path):
    (tmp_path / "a.vms").write_text("[Virtual Microscope Specimen]\nImageFile=a_0.jpg\nMacroImage=a_macro.jpg\n")
    for name in ("a_0.jpg", "a_macro.jpg", "b.jpg"):
        (tmp_path / name).touch()
    assert [image.name for image in find_inputs([tmp_path])] == ["a", "b"]


@pytest.fixture
def groups(monkeypatch):
    """Whether each group of JPEG tiles was decoded together."""
    outcomes = []
    decode = jpeg_tiles.decode_together

    def watched(*given):
        pixels = decode(*given)
        outcomes.append(pixels is not None)
        return pixels

    monkeypatch.setattr(jpeg_tiles, "MIN_PIXELS", 0)
    monkeypatch.setattr(jpeg_tiles, "decode_together", watched)
    return outcomes


def write_jpeg_tiles(path, subsampling=(1, 1), colours="rgb"):
    encoding = {"subsampling": subsampling, "compressionargs": {"outcolorspace": colours}}
    tifffile.imwrite(path, PIXELS[:450, :610], tile=(48, 64), compression="jpeg", photometric="rgb", **encoding)
    return path


def assert_reads_as_tifffile(path):
    np.testing.assert_array_equal(np.moveaxis(load(path, 3)[1], 0, -1), tifffile.imread(path))


@pytest.mark.parametrize(
    ("subsampling", "colours", "tag", "is_together"),
    [
        ((1, 1), "rgb", 2, True),
        ((1, 1), "ycbcr", 6, True),
        ((2, 1), "ycbcr", 6, True),
        ((2, 2), "ycbcr", 6, True),
        ((2, 2), "ycbcr", 2, True),
        ((1, 1), "rgb", 6, False),
    ],
)
def test_jpeg_tiles_give_the_same_pixels_together(subsampling, colours, tag, is_together, groups, tmp_path):
    path = write_jpeg_tiles(tmp_path / "a.tif", subsampling, colours)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(tag)
    assert_reads_as_tifffile(path)
    assert set(groups) == {is_together}


def test_an_aperio_slides_tiles_give_the_same_pixels_together(groups, data):
    assert_reads_as_tifffile(data / "slides/CMU-1-Small-Region.svs")
    assert set(groups) == {True}


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_jpeg_tile_fares_alike_in_a_group_and_alone(seed, groups, tmp_path, monkeypatch, capfd):
    rng = np.random.default_rng(seed)
    path = write_jpeg_tiles(tmp_path / "a.tif", *[((1, 1), "rgb"), ((2, 2), "ycbcr")][seed % 2])
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        page = tiff.pages[0]
        tile = int(rng.integers(len(page.dataoffsets)))
        file.seek(page.dataoffsets[tile] + int(rng.integers(page.databytecounts[tile] - 2)))
        file.write(bytes([rng.choice([0, 255, 255]), rng.integers(0xC0, 0xE0)]))

    def outcome():
        try:
            return load(path, 3)[1]
        except ImageError as error:
            return str(error)

    together = outcome()
    monkeypatch.setattr(jpeg_tiles, "MIN_PIXELS", 2**60)
    np.testing.assert_equal(together, outcome())
    assert not capfd.readouterr().err


@pytest.mark.parametrize("marker", [b"\xff\xd9", b"\xff\xd3"], ids=["end", "restart"])
@pytest.mark.parametrize("min_pixels", [0, 2**60], ids=["together", "alone"])
def test_a_jpeg_tile_whose_scan_breaks_off_is_refused(marker, min_pixels, tmp_path, monkeypatch):
    monkeypatch.setattr(jpeg_tiles, "MIN_PIXELS", min_pixels)
    path = write_jpeg_tiles(tmp_path / "a.tif")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[42] + tiff.pages[0].databytecounts[42] - 300)
        file.write(marker)
    with pytest.raises(ImageError, match="breaks off"):
        load(path, 3)


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 2}, {"progressive": True}])
@pytest.mark.parametrize("padding", [b"", bytes(7), b"\xff\xd9"])
def test_a_whole_jpeg_tile_may_have_restarts_several_scans_and_padding(options, padding, tmp_path):
    tile = io.BytesIO()
    Image.fromarray(PIXELS[200:264, 200:264]).save(tile, "JPEG", **options)
    layout = {"shape": (64, 64, 3), "dtype": "u1", "tile": (64, 64), "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "a.tif", iter([tile.getvalue() + padding]), **layout)
    assert_reads_as_tifffile(tmp_path / "a.tif")


def test_a_label_is_not_read_even_by_number(tmp_path):
    path = makers.svs(tmp_path / "a.svs", PIXELS, makers.halved(PIXELS))
    assert colours(path, dataset="1")[0].grid.pyramid == Pyramid((480, 640), (1, 2), (2, 2))
    assert "may name a patient" in refusal(path, 3, series=2)


@pytest.mark.parametrize("suffix", [".dcm", ".svslide", ".vms"])
def test_what_is_no_slide_is_refused(suffix, tmp_path):
    (tmp_path / f"a{suffix}").write_bytes(bytes(128) + b"DICM" + bytes(100))
    assert "damaged" in refusal(tmp_path / f"a{suffix}", 3)
