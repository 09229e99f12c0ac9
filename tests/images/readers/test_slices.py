"""A folder of slices as one volume."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image

from gpuclassify.errors import ImageError, UsageError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.find import find_inputs
from gpuclassify.images.read import open_labels, open_source
from gpuclassify.images.readers import slices
from tests.images import makers
from tests.images.readers.reading import ALL, check, luma, noise, refusal, said

VOLUME = noise(5, 21, 34)
STACK = ReadOptions(stack=True)


@pytest.fixture
def folder(tmp_path):
    return makers.slices(tmp_path / "cell.v2", VOLUME)


def test_slices_are_in_natural_order_whatever_else_lies_there(folder):
    for name in ("notes.txt", "._run2_z9.tif", "Thumbs.db", "run2_z9.dm4"):
        (folder / name).write_text("no image")
    source = check(folder, VOLUME, "Z", stack=True)
    assert source.files == (folder, *(folder / f"run2_z{number}.tif" for number in range(8, 13))) and not source.notices
    check(folder, VOLUME, "T", stack=True, axes="TYX")


def test_labels_with_a_jpeg_among_their_slices_are_refused(tmp_path):
    for name in ("0.png", "1.jpg"):
        Image.fromarray(VOLUME[0]).save(tmp_path / name)
    with pytest.raises(ImageError, match="JPEG"):
        open_labels(tmp_path, STACK)


def test_slices_of_other_formats(tmp_path):
    rgb = noise(3, 21, 34, 3)
    for kind in ("png", "npy", "dm4"):
        (tmp_path / kind).mkdir()
    for z in range(3):
        Image.fromarray(rgb[z]).save(tmp_path / f"png/{10 * z}_at_{z / 4:.2f}.png")
        np.save(tmp_path / f"npy/{'abc'[z]}.npy", VOLUME[z])
        makers.dm(tmp_path / f"dm4/{z:04}.dm4", VOLUME[z])
    assert "steps of 10" in said(check(tmp_path / "png", luma(rgb), stack=True))
    assert "no numbers" in said(check(tmp_path / "npy", VOLUME[:3], stack=True))
    assert check(tmp_path / "dm4", VOLUME[:3], stack=True).grid.spacing == {"X": 0.002, "Y": 0.003}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run2_z10.tif", None, "slice 10 is missing, between 'run2_z9.tif' and 'run2_z11.tif'"),
        ("run2_z20.tif", VOLUME[0], "slices 13 to 19 are missing"),
        ("run2_z09.tif", VOLUME[0], "are both slice 9"),
        ("overview.tif", VOLUME[0], "'overview.tif' is not named like"),
        ("run2_z8.tif", VOLUME[0, 1:], "'run2_z8.tif' is 20 x 34 of uint8, but 'run2_z9.tif' is 21 x 34"),
        ("run2_z11.tif", VOLUME[0].astype("u2"), "'run2_z11.tif' is 21 x 34 of uint16"),
        ("run2_z11.tif", VOLUME, "'run2_z11.tif': it is a stack of 5 x 21 x 34 itself"),
        ("run2_z12.tif", b"", "'run2_z12.tif': the file is empty"),
    ],
)
def test_what_does_not_fit_is_named(folder, name, content, cause):
    if content is None:
        (folder / name).unlink()
    elif isinstance(content, bytes):
        (folder / name).write_bytes(content)
    else:
        tifffile.imwrite(folder / name, content)
    assert cause in refusal(folder, stack=True)


def test_a_slice_that_means_something_else(folder):
    tifffile.imwrite(folder / "run2_z9.tif", VOLUME[1], photometric="miniswhite")
    assert "'run2_z9.tif' has other colours" in refusal(folder, stack=True)


def test_threads_share_few_open_files(folder, monkeypatch):
    def count_open():
        return len({file.path for file in psutil.Process().open_files() if folder.name in file.path})

    monkeypatch.setattr(slices, "MAX_OPEN", 2)
    order = np.random.default_rng(0).integers(5, size=200).tolist()
    with open_source(folder, STACK, 1) as source, ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda z: source.read((z,), ALL, ALL)[0], order)), VOLUME[order])
        assert count_open() == 2
    assert count_open() == 0


def test_each_folder_is_an_input_under_its_name(folder):
    makers.slices(folder.parent / "day2/b", VOLUME)
    assert find_inputs([folder], options=STACK) == [(folder, "cell.v2")]
    assert [one.name for one in find_inputs([folder.parent], True, options=STACK)] == ["cell.v2", "day2/b"]
    with pytest.raises(UsageError, match="name the folder"):
        find_inputs(folder.iterdir(), options=STACK)
