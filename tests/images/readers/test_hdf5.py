import json

import h5py
import numpy as np
import pytest

from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.read import open_source
from tests.images.readers.reading import ALL, check, noise, refusal

VOLUME = noise(6, 21, 34, dtype="u2")


def test_hdf5_datasets(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.update({"em/raw": VOLUME, "times": np.arange(6), "scalar": np.ones((1, 1)), "note": "text"})
        file["alias"] = h5py.SoftLink("/em/raw")
    check(path, VOLUME)
    with h5py.File(path, "a") as file:
        file["labels"] = VOLUME[0]
    assert "--dataset from '/em/raw' (6 x 21 x 34); '/labels' (21 x 34)" in refusal(path)
    check(path, VOLUME[0], dataset="labels")
    check(path, VOLUME, dataset="/alias")
    for wrong in ("em", "times", "nothing", ""):
        assert f"no image called {wrong!r}" in refusal(path, dataset=wrong)


@pytest.mark.parametrize("convention", ["labels", "axes", "axistags"])
def test_hdf5_axes(tmp_path, convention):
    pixels = noise(2, 9, 11, 3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("data", data=pixels)
        if convention == "labels":
            for dimension, label in zip(dataset.dims, ["time", "x", "y", "channel"], strict=True):
                dimension.label = label
        else:
            tags = json.dumps({"axes": [{"key": key} for key in "txyc"]})
            dataset.attrs[convention] = np.bytes_("txyc") if convention == "axes" else tags
    assert check(tmp_path / "a.h5", pixels[..., 2].swapaxes(1, 2), "T", channel=2).notices == ()


def test_hdf5_across_files(tmp_path):
    layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "data", VOLUME.shape)
    with h5py.File(tmp_path / "part.h5", "w") as part, h5py.File(tmp_path / "a.h5", "w") as file:
        part["data"] = VOLUME
        file.create_virtual_dataset("virtual", layout)
        file["linked"] = h5py.ExternalLink("part.h5", "data")
    for name in ("virtual", "linked"):
        assert check(tmp_path / "a.h5", VOLUME, dataset=name).files == (tmp_path / "a.h5", tmp_path / "part.h5")
    (tmp_path / "part.h5").unlink()
    assert "'part.h5', which is missing" in refusal(tmp_path / "a.h5", dataset="virtual")
    assert "'part.h5', which is missing" in refusal(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (10**6, 10**6)}, "never written"),
        ({"shape": (10**6, 10**6), "chunks": (64, 64)}, "never written"),
        ({"shape": (10**8, 10**8), "chunks": (64, 64)}, "past the limit"),
    ],
)
def test_hdf5_without_pixels(tmp_path, options, cause):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", dtype="u1", **options)
    assert cause in refusal(tmp_path / "a.h5")


def test_hdf5_filter_that_is_not_installed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("data", (4, 4), "u1", chunks=(4, 4), compression=499, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0, 0), bytes(16))
    assert "filter 499" in refusal(tmp_path / "a.h5")


@pytest.mark.parametrize("chunks", [None, True])
def test_hdf5_needs_no_lock(tmp_path, chunks):
    fcntl, path = pytest.importorskip("fcntl"), tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=VOLUME, chunks=chunks)
    with h5py.File(path, "r", locking=True):
        check(path, VOLUME)
    path.chmod(0o444)
    before = path.read_bytes(), path.stat().st_mtime_ns
    with path.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        check(path, VOLUME)
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before


def test_closing_leaves_another_reader_of_the_file_alone(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=VOLUME, compression="gzip")
    with open_source(tmp_path / "a.h5", ReadOptions(), 1) as source:
        check(tmp_path / "a.h5", VOLUME)
        np.testing.assert_array_equal(source.read((3,), ALL, ALL)[0], VOLUME[3])
