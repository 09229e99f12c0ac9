import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from gpuclassify.images.base.sink import Layout
from gpuclassify.images.base.source import Grid
from gpuclassify.images.write import read_record
from gpuclassify.images.writers import tiff as tiff_sink
from tests.images.writers.files import RECORD, open_sink, write
from tests.networks import noise


@pytest.mark.parametrize(
    ("axes", "shape", "stored_axes", "order"),
    [
        ("", (3, 4, 5), "CYX", None),
        ("", (4, 5, 3), "CYX", None),
        ("", (1, 5, 3), "YX", None),
        ("Z", (3, 1, 4, 5), "ZYX", None),
        ("T", (4, 1, 4, 5), "TYX", None),
        ("Q", (2, 3, 4, 5), "ZCYX", None),
        ("TZ", (2, 4, 3, 4, 5), "TZCYX", None),
        ("ZT", (2, 4, 3, 4, 5), "TZCYX", (1, 0, 2, 3, 4)),
        ("ZQ", (2, 4, 3, 4, 5), "TZCYX", (1, 0, 2, 3, 4)),
        ("TQZ", (2, 1, 4, 3, 4, 5), "TZCYX", None),
    ],
)
def test_imagej_axes_and_never_rgb(tmp_path, axes, shape, stored_axes, order):
    values = noise(shape)
    with tifffile.TiffFile(write(tmp_path / "a.tif", values, (3, 2), axes=axes)) as tiff:
        assert (tiff.series[0].kind, tiff.series[0].axes, tiff.is_bigtiff) == ("imagej", stored_axes, False)
        assert {(page.photometric.name, page.samplesperpixel) for page in tiff.pages} == {("MINISBLACK", 1)}
        assert_array_equal(tiff.asarray(), (values.transpose(order) if order else values).squeeze())


def test_more_axes_than_imagej_has(tmp_path, caplog):
    values = noise((2, 3, 2, 2, 4, 5))
    with tifffile.TiffFile(write(tmp_path / "a.tif", values, axes="QTZ")) as tiff:
        assert tiff.series[0].axes == "QTZCYX"
        assert_array_equal(tiff.asarray(), values)
    assert read_record(tmp_path / "a.tif", "tif") == RECORD
    assert "one long stack" in caplog.text


def test_pixel_size_and_class_names(tmp_path):
    spacing, names = {"X": 0.004, "Y": 0.25, "Z": 0.03, "T": 1.5}, ("fond", "髄鞘")
    path = write(tmp_path / "a.tif", noise((2, 2, 2, 4, 5)), axes="TZ", spacing=spacing, names=names)
    with tifffile.TiffFile(path) as tiff:
        details = tiff.imagej_metadata
        assert tiff.pages.first.resolution == pytest.approx((250, 4))
    assert (details["unit"], details["spacing"], details["finterval"]) == ("micron", 0.03, 1.5)
    assert details["Labels"] == list(names) * 4


@pytest.mark.parametrize("spacing", [{}, {"X": 0.5}, {"X": 1e-12, "Y": 1e-12}])
def test_no_pixel_size_is_invented(tmp_path, spacing):
    with tifffile.TiffFile(write(tmp_path / "a.tif", noise((2, 1, 4, 5)), axes="Z", spacing=spacing)) as tiff:
        assert not {"unit", "spacing", "finterval"} & set(tiff.imagej_metadata)
        assert (tiff.pages.first.resolution, tiff.pages.first.resolutionunit.name) == ((1, 1), "NONE")


def test_no_depth_is_invented(tmp_path):
    path = write(tmp_path / "a.tif", noise((2, 1, 4, 5)), axes="Z", spacing={"X": 0.5, "Y": 0.5})
    with tifffile.TiffFile(path) as tiff:
        assert (tiff.imagej_metadata["zunit"], tiff.imagej_metadata.get("spacing")) == ("pixel", None)


@pytest.mark.parametrize(("height", "big"), [(32000, False), (33000, True)])
def test_bigtiff_only_past_4_gib(tmp_path, height, big):
    """The file is sparse, and takes next to no room."""
    path, corner = tmp_path / "a.tif", noise((1, 2, 3))
    sink = open_sink(path, Layout(Grid(height, 65536, (2,), "Z"), ("0",), "uint8", RECORD))
    sink.write((1,), height - 2, 65533, corner)
    sink.finish()
    with tifffile.TiffFile(path) as tiff:
        assert (tiff.is_bigtiff, tiff.series[0].axes) == (big, "ZYX")
        assert max(tiff.pages[1].databytecounts) <= tiff_sink.STRIP_BYTES
    assert_array_equal(np.array(tifffile.memmap(path, mode="r")[1, -2:, -3:]), corner[0])
    path.unlink()


@pytest.mark.parametrize("shape", [(1, 5, 7), (3, 2, 5, 7)])
def test_a_small_file_from_a_pattern_is_what_tifffile_writes(tmp_path, monkeypatch, shape):
    values, axes = noise(shape), "Z" * (len(shape) - 3)
    small = [write(tmp_path / "a.tif", values, axes=axes, spacing={"X": x, "Y": x}).read_bytes() for x in (0.25, 0.75)]
    monkeypatch.setattr("gpuclassify.images.writers.tiff.PATTERN_BYTES", 0)
    large = [write(tmp_path / "b.tif", values, axes=axes, spacing={"X": x, "Y": x}).read_bytes() for x in (0.25, 0.75)]
    assert small == large
