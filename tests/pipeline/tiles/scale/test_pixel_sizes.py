"""`--pixel-size`, as people type it and as spreadsheets save it."""

from pathlib import Path

import pytest

from gpuclassify.errors import GpuClassifyError
from gpuclassify.pipeline.tiles.scale.pixel_sizes import PixelSizes


def table(tmp_path, text, encoding="utf-8"):
    (tmp_path / "sizes.csv").write_bytes(text.encode(encoding))
    return PixelSizes.parse(tmp_path / "sizes.csv")


@pytest.mark.parametrize(
    ("value", "sizes"),
    [
        (0.25, (0.25, 0.25)),
        ("0,125", (0.125, 0.125)),
        ("250 nm", (0.25, 0.25)),
        ("1e-2µm", (0.01, 0.01)),
        ("0.5x0.25", (0.5, 0.25)),
        ((2, 0.5, 0.25), (2, 0.5, 0.25)),
    ],
)
def test_one_size(value, sizes):
    assert PixelSizes.parse(value).of(Path("a.tif")) == dict(zip("ZYX"[-len(sizes) :], sizes, strict=True))


@pytest.mark.parametrize("value", [0, -1, "nan", "1e999", "1,250", "1x2x3x4", "", "gone.csv"])
def test_wrong_sizes(value):
    with pytest.raises(GpuClassifyError, match="--pixel-size"):
        PixelSizes.parse(value)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a.tif,0.25\nb,2\n", "ascii"),
        ("name,size\r\na.tif,0.25\r\n\r\n,\r\nb.tif,2", "utf-8-sig"),
        ("Datei;Pixelgröße (µm)\r\na.tif;0,25\r\nb.tif;2\r\n", "cp1252"),
        ("File\tPixel size [nm]\r\na.tif\t250\r\nb.tif\t2000\r\n", "utf-16"),
        ('Our slides,,\n,,\nPixel size,Notes,Image\n"0,25","torn, 3",a.tif\n 2 ,, in/b.tif \n', "utf-8"),
    ],
)
def test_tables(tmp_path, text, encoding):
    sizes = table(tmp_path, text, encoding)
    assert [sizes.of(Path("in", name))["X"] for name in ("a.tif", "b.tif")] == [0.25, 2]
    with pytest.raises(GpuClassifyError, match=r"sizes\.csv has no row for 'c\.tif'"):
        sizes.of(Path("c.tif"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name;size\na.tif;2\nb.tif;1,250\n", "row 3: '1,250' could be 1.250 or 1250"),
        ("name,size\na.tif,2\nb.tif,1,5\nc.tif,2\n", "row 3: it has more cells"),
        ("name,size\na.tif,2\nb.tif,\n", "row 3: 'b.tif' and ''"),
        ("name,size\na.tif,-2\nb.tif,1\n", "row 2: 'a.tif' and '-2'"),
        ("name,size\na.tif,2\na.tif,3\n", "rows 2 and 3"),
        ("name,px/um\na.tif,2\n", "row 1: 'px/um' counts pixels"),
        ("name,width,height\na.tif,2,3\n", "row 1: keep one column"),
        ("name,size\n", "no row has"),
    ],
)
def test_wrong_tables_name_the_row(tmp_path, text, words):
    with pytest.raises(GpuClassifyError, match=r"sizes\.csv: " + words):
        table(tmp_path, text)
