"""Bare arrays in every format; MRC; Zarr."""

import os
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from PIL import Image

from gpuclassify.errors import ImageError
from gpuclassify.images.base import raw
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.read import open_source
from tests.images.readers.reading import ALL, check, load, luma, noise, refusal, said

VOLUME = noise(6, 21, 34, dtype="u2")


@pytest.fixture
def zarr():
    pytest.importorskip("tensorstore")
    return pytest.importorskip("zarr")


@pytest.fixture
def mrcfile():
    return pytest.importorskip("mrcfile")


@pytest.fixture(params=["npy", "fortran", "h5", "chunked h5", "zarr 2", "zarr 3"])
def save(request, tmp_path):
    """Stores an array without any metadata."""

    def store(array):
        kind, chunks = request.param, tuple(min(side, 4) for side in array.shape)
        if kind in ("npy", "fortran"):
            np.save(tmp_path / "a.npy", np.asarray(array, order="C" if kind == "npy" else "F"))
            return tmp_path / "a.npy"
        if "h5" in kind:
            with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
                options = {} if kind == "h5" else {"chunks": chunks, "compression": "gzip"}
                file.create_dataset("raw/data", data=array, **options)
            return tmp_path / "a.h5"
        zarr = request.getfixturevalue("zarr")
        zarr.create_array(
            tmp_path / "a.zarr", data=array, chunks=array.shape[:-1] + chunks[-1:], zarr_format=int(kind[-1])
        )
        return tmp_path / "a.zarr"

    return store


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4"])
def test_bare_plane(save, dtype):
    pixels = noise(9, 11, dtype=dtype)
    source = check(save(pixels), pixels, "")
    assert source.notices == () and source.grid.spacing == {}


def test_bare_volume_is_announced_as_a_stack(save):
    path = save(VOLUME)
    assert "--axes" in said(check(path, VOLUME, "Z"))
    assert check(path, VOLUME, "T", axes="TYX").notices == ()
    check(path, VOLUME.transpose(1, 2, 0), "Z", axes="XZY")
    assert "CYX" in refusal(path, 3)


def test_channels_last_are_ambiguous(save):
    pixels = noise(16, 16, 3)
    path = save(pixels)
    assert all(choice in refusal(path) for choice in ("--axes", "16 x 16 x 3", "ZYX", "YXC", "YXS"))
    assert "--channel" in refusal(path, axes="YXC")
    check(path, pixels[..., 1], "", axes="YXC", channel=1)
    check(path, luma(pixels), "", axes="YXS")


@pytest.mark.parametrize("shape", [(256, 256, 2), (64, 64, 20), (2, 3, 16, 16)])
def test_other_ambiguous_shapes(tmp_path, shape):
    np.save(tmp_path / "a.npy", noise(*shape))
    assert "--axes" in refusal(tmp_path / "a.npy")


def test_axes_of_length_one_need_no_name(tmp_path):
    np.save(tmp_path / "a.npy", VOLUME[None, ..., None])
    for axes in (None, "ZYX", "TZYXC"):
        check(tmp_path / "a.npy", VOLUME, "Z", axes=axes)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((4, 4), complex), "complex128"),
        (np.array([[{}, {}]] * 2), "object"),
        (np.zeros(5), "5 is no image"),
        (np.zeros((0, 5)), "0 x 5 is no image"),
    ],
)
def test_arrays_that_are_no_images(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    assert cause in refusal(tmp_path / "a.npy")


@pytest.mark.parametrize(("gap", "buffer"), [(0, 64), (40, 64), (10**4, 100), (10**4, 10**4)])
@pytest.mark.parametrize("positioned", [True, False])
def test_any_box_of_a_raw_array(tmp_path, monkeypatch, gap, buffer, positioned):
    monkeypatch.setattr(raw, "GAP_BYTES", gap)
    monkeypatch.setattr(raw, "MAX_GAP_BYTES", gap)
    monkeypatch.setattr(raw, "BUFFER_BYTES", buffer)
    if not positioned:
        monkeypatch.delattr(os, "preadv", raising=False)
    array, rng = noise(3, 4, 9, 7, dtype=">u2"), np.random.default_rng(0)
    (tmp_path / "a").write_bytes(b"odd" + array.tobytes())
    file = raw.RawFile(tmp_path / "a")
    for _ in range(100):
        box = tuple(slice(*sorted(rng.choice(side + 1, 2, replace=False).tolist())) for side in array.shape)
        np.testing.assert_array_equal(file.read_array(3, array.shape, array.dtype, box), array[box])
    file.close()


@pytest.mark.parametrize("max_preload_bytes", [0, 2**20])
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.mrc.gz"])
def test_a_system_that_cannot_read_by_position(tmp_path, monkeypatch, mrcfile, name, max_preload_bytes):
    """As Windows cannot. Libraries that get the stream must find it at its start."""
    monkeypatch.delattr(os, "preadv", raising=False)
    pixels = np.full((40, 50), 77, np.uint8)
    if name == "a.mrc.gz":
        mrcfile.new(tmp_path / name, pixels.astype(np.uint16), compression="gzip").close()
    else:
        Image.fromarray(pixels).save(tmp_path / name)
    with open_source(tmp_path / name, ReadOptions(), 1, max_preload_bytes) as source:
        np.testing.assert_array_equal(source.read((), ALL, ALL)[0], pixels)


def test_file_cut_while_open(tmp_path):
    np.save(tmp_path / "a.npy", noise(6, 200, 200))
    with open_source(tmp_path / "a.npy", ReadOptions(), 1) as source:
        os.truncate(tmp_path / "a.npy", 1000)
        with pytest.raises(ImageError, match="cut off"):
            source.read((5,), ALL, ALL)
    assert "more than the file holds" in refusal(tmp_path / "a.npy")


@pytest.mark.parametrize("dtype", ["i1", ">i2", "u2", "f2", ">f4"])
def test_mrc(tmp_path, mrcfile, dtype):
    pixels = noise(3, 9, 2, dtype=dtype)
    with mrcfile.new(tmp_path / "a.mrc", pixels) as file:
        file.set_extended_header(np.zeros(30, "V4"))
    assert check(tmp_path / "a.mrc", pixels.astype("f4") if dtype == "f2" else pixels, "Z").grid.spacing == {}
    os.truncate(tmp_path / "a.mrc", 1100)
    assert "more than the file holds" in refusal(tmp_path / "a.mrc")


def test_mrc_variants(tmp_path, mrcfile):
    path, pixels = tmp_path / "a.rec", noise(2, 3, 9, 11, dtype="i1")
    mrcfile.write(path, pixels)
    check(path, pixels, "IZ")
    data = bytearray(path.read_bytes())
    data[208:216] = bytes(8)
    for flags, dtype in ((0, "u1"), (1, "i1")):
        data[152:160] = np.array([1146047817, flags], "<i4").tobytes()
        path.write_bytes(data)
        check(path, pixels.view(dtype))
    with mrcfile.new(path, pixels[0], overwrite=True) as file:
        file.header.mapc, file.header.mapr, file.header.maps = 3, 1, 2
    assert "YXZ" in said(check(path, pixels[0].transpose(2, 0, 1), "Z"))
    assert check(path, pixels[0], axes="ZYX").notices == ()
    path.write_text("A linker's map of symbols.\n" * 99)
    assert "MRC header" in refusal(path)


def ome_zarr(zarr, path, pixels, version):
    group = zarr.create_group(path, zarr_format=3 if version == "0.5" else 2)
    group.create_array(
        "full", data=pixels, chunks=(1, 1, 2, 8, 8), shards=(1, 1, 2, 16, 16) if version == "0.5" else None
    )
    group.create_array("half", data=pixels[..., ::2, ::2])
    group.create_group("labels").create_array("cells", data=pixels[0, 0])
    axes = [{"name": "t", "type": "time", "unit": "millisecond"}, {"name": "stain", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    levels = [
        {"path": name, "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 40, step, step]}]}
        for name, step in (("full", 4), ("half", 8))
    ]
    multiscale = {"datasets": levels, "coordinateTransformations": [{"type": "scale", "scale": [500, 1, 1, 1, 1]}]}
    multiscale |= {"0.2": {}, "0.3": {"axes": list("tczyx")}}.get(version, {"axes": axes})
    attributes = {"multiscales": [multiscale], "omero": {"channels": [{"label": "DAPI"}, {"label": "GFP"}]}}
    group.attrs.update({"ome": attributes} if version == "0.5" else attributes)


@pytest.mark.parametrize("version", ["0.2", "0.3", "0.4", "0.5"])
def test_ome_zarr(tmp_path, zarr, version):
    pixels, path = noise(2, 2, 3, 18, 12), tmp_path / "a.ome.zarr"
    ome_zarr(zarr, path, pixels, version)
    assert "1 ('GFP')" in refusal(path)
    full = check(path, pixels[:, 1], "TZ", channel="GFP")
    half = check(path, pixels[:, 0, :, ::2, ::2], "TZ", channel=0, dataset="half")
    assert load(path / "half", channel=0)[0].grid == replace(half.grid, pyramid=None)
    for source, step in ((full, 0.004), (half, 0.008)):
        assert source.grid.spacing == ({"T": 0.5, "Z": 0.04, "Y": step, "X": step} if version > "0.3" else {})


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_group(tmp_path, zarr, version):
    path = tmp_path / "a.zarr"
    group = zarr.create_group(path, zarr_format=version)
    assert "no array" in refusal(path)
    names = {"dimension_names": list("xyz")} if version == 3 else {"attributes": {"_ARRAY_DIMENSIONS": list("xyz")}}
    group.create_array("volumes/raw", data=VOLUME, **names)
    group.create_array("x", data=np.arange(6))
    check(path, VOLUME.T, "Z")
    group.create_array("1", shape=(5, 6), dtype="u1", fill_value=7)
    assert "--dataset from '1'; 'volumes/raw'" in refusal(path)
    assert "no such image" in refusal(path, dataset="raw")
    check(path, VOLUME.T, dataset="/volumes/raw")
    check(path, np.full((5, 6), 7, "u1"), series=1)


def test_damaged_zarr_chunk(tmp_path, zarr):
    zarr.create_array(tmp_path / "a.zarr", data=VOLUME[0], zarr_format=2)
    os.truncate(tmp_path / "a.zarr/0.0", 50)
    with pytest.raises(ImageError, match="damaged"):
        load(tmp_path / "a.zarr")


def test_missing_extra_gives_the_command(tmp_path, monkeypatch):
    (tmp_path / "a.mrc").write_bytes(bytes(2000))
    monkeypatch.setitem(sys.modules, "mrcfile.dtypes", None)
    assert "pip install" in refusal(tmp_path / "a.mrc")
