"""N5, precomputed and zipped Zarr."""

import json
import shutil

import numpy as np
import pytest
import zarr

from gpuclassify.images.find import find_inputs
from tests.images import makers
from tests.images.readers.reading import check, noise, refusal, said

VOLUME = noise(3, 21, 34, dtype="u2")
SPACING = {"X": 0.004, "Y": 0.008, "Z": 0.04}


@pytest.mark.parametrize(
    "stated",
    [
        {"resolution": [4, 8, 40], "units": ["nm"] * 3, "axes": list("xyz")},
        {"pixelResolution": {"dimensions": [2, 4, 40], "unit": "nm"}, "downsamplingFactors": [2, 2, 1]},
        {"transform": {"axes": list("zyx"), "scale": [40, 8, 4], "units": ["nm"] * 3}},
    ],
)
def test_n5_states_its_pixel_size_in_three_ways(tmp_path, stated):
    assert check(makers.n5(tmp_path / "raw", VOLUME, **stated), VOLUME, "Z").grid.spacing == SPACING


def test_n5_groups_and_pyramids(tmp_path):
    root = tmp_path / "a.n5"
    makers.n5(root / "em/raw/s0", VOLUME)
    makers.n5(root / "em/raw/s1", VOLUME[:, ::2, ::2], downsamplingFactors=[2, 2, 1])
    (root / "em/raw/attributes.json").write_text(json.dumps({"resolution": [4, 8, 40], "units": ["nm"] * 3}))
    assert check(root, VOLUME).grid.spacing == SPACING
    assert check(root, VOLUME[:, ::2, ::2], dataset="em/raw/s1").grid.spacing == {"X": 0.008, "Y": 0.016, "Z": 0.04}
    makers.n5(root / "labels", noise(2, 3, 21, 34), axes=list("xyzc"))
    assert "--dataset from 'labels'; 'em/raw'" in refusal(root)
    check(root / "labels", noise(2, 3, 21, 34)[1], "Z", channel=1)


def test_precomputed(tmp_path):
    pixels = noise(2, 3, 22, 34)
    makers.precomputed(tmp_path, pixels[..., ::2, ::2], (8, 16, 40))
    makers.precomputed(tmp_path, pixels, voxel_offset=[100, -5, 0])
    grid = check(tmp_path, pixels[1], "Z", channel=1).grid
    assert (grid.spacing, grid.origin) == (SPACING, {"X": 100, "Y": -5})
    check(tmp_path, pixels[0, :, ::2, ::2], channel=0, dataset="8_16_40")
    assert "'8_16_40'; '4_8_40'" in refusal(tmp_path, dataset="s0")
    for chunk in (tmp_path / "4_8_40").iterdir():
        chunk.rename(f"{chunk}.gz")
    assert "unpack them" in refusal(tmp_path)
    shutil.rmtree(tmp_path / "4_8_40")
    assert "'4_8_40' is missing" in refusal(tmp_path)
    (tmp_path / "4_8_40").mkdir()
    assert "no chunks" in said(check(tmp_path, np.zeros_like(pixels[0]), channel=0))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("inside", [False, True])
def test_zipped_zarr(tmp_path, version, inside):
    makers.ome_zarr(tmp_path / "a.zarr", VOLUME, version)
    shutil.make_archive(tmp_path / "a.zarr", "zip", *((tmp_path, "a.zarr") if inside else (tmp_path / "a.zarr",)))
    path = tmp_path / "a.zarr.zip"
    assert check(path, VOLUME, "Z").grid.spacing == SPACING
    assert find_inputs([path])[0].name == "a"
    path.write_bytes(path.read_bytes()[:-100])
    assert "cut off" in refusal(path)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_the_last_entry_of_a_name_counts_in_an_archive(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as archive:
        array = zarr.create_array(archive, data=~VOLUME)
        array[:] = VOLUME
        array.attrs["axes"] = list("tyx")
    check(tmp_path / "a.zip", VOLUME, "T")


def test_stores_are_found_in_folders_but_notes_make_none(tmp_path):
    makers.n5(tmp_path / "a.n5/raw", VOLUME)
    makers.precomputed(tmp_path / "b", VOLUME[np.newaxis])
    (tmp_path / "info").write_text("scales, data_type")
    (tmp_path / "attributes.json").write_text('{"author": 1}')
    assert [one.name for one in find_inputs([tmp_path])] == ["a", "b"]
