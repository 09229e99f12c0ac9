"""Files from other programs, each against a reading that shares no code with ours where there is one."""

import csv

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tests.images.readers.reading import check, luma


def pillow(path):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image))


def stored_map(path):
    return pytest.importorskip("mrcfile").read(path)


def through_palette(path):
    with tifffile.TiffFile(path) as tiff:
        return luma(tiff.pages.first.colormap.T[tiff.asarray()])


READINGS = {
    "u16_le.tif": pillow,
    "u16_be_deflate.tif": lambda path: pillow(path.with_name("u16_le.tif")),
    "u12_packed.tif": pillow,
    "i16.tif": lambda path: pillow(path).astype("i2"),
    "i8.tif": lambda path: pillow(path).view("i1"),
    "f32.tif": pillow,
    "bigtiff_rgb.tif": lambda path: luma(pillow(path)),
    "rgb16_tiled_deflate.tif": lambda path: luma(tifffile.imread(path)),
    "miniswhite_4bit.tif": lambda path: pillow(path) // 17,
    "orientation6_g4.tif": lambda path: (pillow(path) != 0).astype("u1"),
    "exif_rot6.jpg": lambda path: luma(pillow(path)),
    "packbits_grey.tif": pillow,
    "lzw_tiled_rgb.tif": lambda path: luma(pillow(path)),
    "jpeg_tiled_ycbcr.tif": lambda path: luma(tifffile.imread(path)),
    "half_size_second_page.tif": lambda path: luma(pillow(path)),
    "subifd_pyramid.tif": lambda path: np.broadcast_to(np.uint8([220, 0])[:, None, None], (2, 512, 1024)),
    "miniswhite_1bit.tif": lambda path: (pillow(path) != 0).astype("u1"),
    "palette_colour.tif": through_palette,
    "grey_alpha_planar.tif": lambda path: tifffile.imread(path)[0],
    "interlaced_grey16.png": pillow,
    "grey_alpha16.png": lambda path: imagecodecs.imread(path)[..., 0],
    "EMD-3197.map": stored_map,
    "EMD-3001.map": lambda path: stored_map(path).transpose(2, 0, 1),
}


def test_the_manifest_is_covered(data):
    with (data / "images/manifest.tsv").open(newline="") as file:
        assert {row["file"] for row in csv.DictReader(file, delimiter="\t")} == set(READINGS)


@pytest.mark.parametrize("name", READINGS)
def test_reading(data, name):
    source = check(data / "images" / name, READINGS[name](data / "images" / name))
    assert bool(source.grid.spacing) == name.endswith(".map")
