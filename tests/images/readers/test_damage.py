"""Whatever is wrong with a file, the result is an `ImageError` that names it."""

import io
import os
import struct
import zlib

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.read import open_source
from tests.images.readers.reading import check, load, noise, refusal

PICTURE = noise(40, 50)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def grey_png(side, deflated):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", deflated) + png_chunk(b"IEND", b"")


def encode(kind):
    stream = io.BytesIO()
    if kind in ("png", "jpeg"):
        Image.fromarray(PICTURE).save(stream, kind)
    elif kind == "palette":
        Image.fromarray(PICTURE).convert("P").save(stream, "png")
    elif kind == "npy":
        np.save(stream, PICTURE)
    elif kind == "h5":
        with h5py.File(stream, "w") as file:
            file.create_dataset("data", data=PICTURE, compression="gzip")
    else:
        tifffile.imwrite(stream, PICTURE, compression=None if kind == "tif" else kind, rowsperstrip=16)
    return stream.getvalue()


def test_things_that_are_no_images(tmp_path):
    (tmp_path / "empty.tif").touch()
    (tmp_path / "text.tif").write_text("<html>Not found</html>")
    (tmp_path / "header.tif").write_bytes(b"II*\0" + bytes(100))
    assert refusal(tmp_path / "empty.tif") == "the file is empty"
    assert "none of the formats TIFF, PNG" in refusal(tmp_path / "text.tif")
    assert "holds no image" in refusal(tmp_path / "header.tif")
    assert "No such file" in refusal(tmp_path / "gone.tif")
    assert "no Zarr" in refusal(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.tif")
        assert "neither a regular file" in refusal(tmp_path / "pipe.tif")


@pytest.mark.parametrize("kind", ["png", "npy", "h5", "lzw"])
def test_content_counts_over_suffix(tmp_path, kind):
    (tmp_path / "a.jpg").write_bytes(encode(kind))
    check(tmp_path / "a.jpg", PICTURE)


@pytest.mark.parametrize("kind", ["png", "palette", "jpeg", "npy", "h5", "tif", "lzw", "zlib"])
def test_cut_files(tmp_path, kind, capfd):
    data = encode(kind)
    for length in range(9, len(data) - 40, len(data) // 15):
        (tmp_path / "a").write_bytes(data[:length])
        with pytest.raises(ImageError):
            load(tmp_path / "a")
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["png", "jpeg", "npy", "tif", "lzw"])
def test_random_damage_to_headers(tmp_path, kind):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(80):
        data = bytearray(encode(kind))
        data[rng.integers(200)] = rng.choice([0, 1, 127, 255])
        (tmp_path / "a").write_bytes(data)
        try:
            with open_source(tmp_path / "a", ReadOptions(), 1) as source:
                pixels = source.read((0,) * len(source.grid.stack), slice(0, 64), slice(0, 64))
                assert pixels.shape == (1, min(source.grid.height, 64), min(source.grid.width, 64))
        except ImageError:
            refused += 1
    assert refused


def test_inflated_pictures(tmp_path):
    (tmp_path / "a.png").write_bytes(grey_png(30_000, zlib.compress(bytes(30_001))))
    assert "30000 x 30000 values, more than the file holds" in refusal(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes(grey_png(50_000, bytes(2_500_000)))
    assert "past the limit of 2 GiB" in refusal(tmp_path / "a.png")
    jpeg = encode("jpeg").replace(struct.pack(">HH", 40, 50), struct.pack(">HH", 30_000, 30_000), 1)
    (tmp_path / "a.jpg").write_bytes(jpeg)
    assert "more than the file holds" in refusal(tmp_path / "a.jpg")


def test_animated_png_is_not_taken_for_its_first_frame(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png", save_all=True, append_images=[Image.fromarray(~PICTURE)])
    assert "2 frames" in refusal(tmp_path / "a.png")


@pytest.mark.filterwarnings("error")
def test_png_of_14000_by_14000(tmp_path):
    rows = np.zeros((14_000, 14_001), np.uint8)
    rows[-40:, -50:] = PICTURE
    (tmp_path / "a.png").write_bytes(grey_png(14_000, imagecodecs.deflate_encode(rows, level=1)))
    with open_source(tmp_path / "a.png", ReadOptions(), 1) as source:
        assert source.chunk == (14_000, 14_000)
        np.testing.assert_array_equal(source.read((), slice(13_960, 14_000), slice(13_950, 14_000))[0], PICTURE)
