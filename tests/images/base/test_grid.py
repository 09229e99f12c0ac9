"""Where an input lies, and which of its planes are decoded together."""

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr

from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.read import open_source
from tests.images.readers.reading import ALL, check, noise

VOLUME = noise(6, 21, 34)


def test_ome_zarr_transformations_apply_in_order(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=2)
    group["0"] = VOLUME
    own = [{"type": "scale", "scale": [2, 0.5, 0.5]}, {"type": "translation", "translation": [0, 100, -250]}]
    shared = [{"type": "scale", "scale": [1, 2, 2]}, {"type": "translation", "translation": [8, 1, 0]}]
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    levels = [{"path": "0", "coordinateTransformations": own}]
    group.attrs["multiscales"] = [{"axes": axes, "datasets": levels, "coordinateTransformations": shared}]
    grid = check(tmp_path / "a.zarr", VOLUME).grid
    assert (grid.spacing, grid.origin) == ({"Z": 0.002, "Y": 0.001, "X": 0.001}, {"Z": 4, "Y": 201, "X": -500})
    assert check(tmp_path / "a.zarr", VOLUME, axes="TYX").grid.origin == {"Y": 201, "X": -500}


def test_mrc_and_imagej_origins(tmp_path):
    with mrcfile.new(tmp_path / "a.mrc", VOLUME.astype("f4")) as file:
        file.voxel_size, file.nstart = 2, (5, 0, -3)
    assert check(tmp_path / "a.mrc", VOLUME.astype("f4")).grid.origin == {"X": 5, "Z": -3}
    with mrcfile.open(tmp_path / "a.mrc", "r+") as file:
        file.header.origin = (10, 20, 0)
    assert check(tmp_path / "a.mrc", VOLUME.astype("f4")).grid.origin == pytest.approx({"X": 5, "Y": 10})
    tifffile.imwrite(tmp_path / "a.tif", VOLUME[0], imagej=True, metadata={"xorigin": -12.5, "yorigin": 3})
    assert check(tmp_path / "a.tif", VOLUME[0]).grid.origin == {"X": 12.5, "Y": -3}


def test_planes_that_are_decoded_together(tmp_path):
    np.save(tmp_path / "a.npy", VOLUME)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=VOLUME, chunks=(4, 8, 16), compression="gzip")
    assert check(tmp_path / "a.npy", VOLUME).chunk_planes == (1,)
    assert check(tmp_path / "a.h5", VOLUME).chunk_planes == (4,)
    assert check(tmp_path / "a.h5", np.moveaxis(VOLUME, 2, 0), axes="YXZ").chunk_planes == (16,)


@pytest.mark.parametrize("planes", [6, -1, slice(3, 3), slice(6, 9), slice(0, 4, 2)])
def test_planes_that_are_not_there(tmp_path, planes):
    np.save(tmp_path / "a.npy", VOLUME)
    with open_source(tmp_path / "a.npy", ReadOptions(), 1) as source, pytest.raises(IndexError):
        source.read((planes,), ALL, ALL)
