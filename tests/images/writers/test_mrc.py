import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuclassify.errors import OutputError
from tests.images.writers.files import layout_of, open_sink, read, write
from tests.networks import noise

mrcfile = pytest.importorskip("mrcfile")


@pytest.mark.parametrize(
    ("axes", "shape", "dtype", "content", "mode"),
    [
        ("", (1, 9, 7), "u1", "probabilities", 6),
        ("Z", (3, 1, 9, 7), "u1", "labels", 0),
        ("T", (3, 1, 9, 7), "u2", "probabilities", 6),
        ("IZ", (2, 3, 1, 9, 7), "f4", "probabilities", 2),
    ],
)
def test_mrcfile_finds_it_valid(tmp_path, axes, shape, dtype, content, mode):
    values = noise(shape, dtype) % 2 if content == "labels" else noise(shape, dtype)
    path = write(tmp_path / "a.mrc", values, (4, 5), axes=axes, content=content)
    assert mrcfile.validate(path)
    with mrcfile.open(path) as file:
        assert file.header.mode == mode
        assert_array_equal(file.data, values[..., 0, :, :])


def test_pixels_never_written_count_in_its_statistics(tmp_path):
    values = np.full((1, 8, 8), 200, np.uint8)
    sink = open_sink(tmp_path / "a.mrc", layout_of(values))
    sink.write((), 0, 0, values[:, :2])
    sink.finish()
    assert mrcfile.validate(tmp_path / "a.mrc")


def test_several_classes_are_refused(tmp_path):
    with pytest.raises(OutputError, match="MRC cannot hold 2 classes: choose one with --classes"):
        write(tmp_path / "a.mrc", noise((2, 4, 5)))


@pytest.mark.parametrize("is_volume", [True, False])
def test_a_result_lies_as_its_input(classify, tmp_path, is_volume):
    with mrcfile.new(tmp_path / "in.mrc", noise((4, 24, 30), "f4")) as file:
        file.set_volume() if is_volume else file.set_image_stack()
        file.voxel_size, file.header.origin = (10, 12, 20), (50, -36, 40 * is_volume)
    for format in ("tif", "mrc"):
        classify("--format", format, "--region=2:,3:", inputs=["in.mrc"])
    with mrcfile.open(tmp_path / "out/in_classified.mrc") as file:
        assert_array_equal(file.data, read(tmp_path / "out/in_classified.tif"))
        assert file.is_volume() == is_volume
        assert_allclose(file.voxel_size.item()[: 2 + is_volume], (10, 12, 20)[: 2 + is_volume], 1e-6)
        assert_allclose(file.header.origin.item(), (80, -12, 40 * is_volume), 1e-6)
