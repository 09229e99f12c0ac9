"""`measure` follows how a result was made."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage.measure import regionprops

from gpuclassify.images.base.sink import Layout
from gpuclassify.images.base.source import Grid
from gpuclassify.images.base.stored import Rectangle
from gpuclassify.images.write import create_sink
from gpuclassify.model.formats import native
from gpuclassify.model.layers import ConvLayer
from gpuclassify.model.normalization import Normalization
from tests.analysis import whole
from tests.analysis.tables import column, rows, save
from tests.networks import Builder

ALL = "--min-size=0", "--keep-holes"


@pytest.fixture
def threshold(classify, tmp_path):
    """Classifies with a window of 3 x 3, whose class is 1 where its centre is bright."""
    centre = np.pad([[1.0]], 1)[None, None]
    layer = ConvLayer(np.concatenate([-9 * centre, 9 * centre]), np.array([4.5, -4.5]))
    model = Builder(3).add(layer).end(normalization=Normalization.parse("0:255"))
    native.write(model, tmp_path / "bright.h5")
    return lambda *options: classify("--labels", *options, model=tmp_path / "bright.h5")


def write_result(labels, record, names=("background", "cell"), **grid):
    grid = Grid(*labels.shape[-2:], labels.shape[:-2], **grid)
    sink = create_sink(Path("a.tif"), "tif", Layout(grid, ("labels",), "uint8", record, "labels", names, "classes"))
    for plane in np.ndindex(grid.stack):
        sink.write(plane, 0, 0, np.uint8(labels[plane][None]))
    sink.finish()


def summary(result):
    return json.loads(result.stdout)["images"][0]


@pytest.mark.parametrize("seed", range(6))
def test_masks_regions_and_strides(measure, threshold, monkeypatch, seed):
    whole.small_blocks(monkeypatch, (2, 9, 11))
    random = np.random.default_rng(seed)
    shape = (4, 50, 60) if seed % 2 else (50, 60)
    stride, wanted, is_valid = 1 + seed % 3, seed // 2 % 2, seed in (2, 3)
    top, left = random.integers(0, 9, 2) * (not is_valid)
    bright = whole.tissue(seed, shape) == 1
    mask = whole.tissue(seed + 9, shape[-2:] if seed == 1 else shape) > 0
    save(np.uint8(bright) * 255, "in/a.tif")
    save(np.uint8(mask), "mask.tif")
    region = f"--region={'1:,' * (seed % 2)}{top}:45,{left}:"
    threshold("--mask=mask.tif", region, f"--stride={stride}", *["--border=valid"] * is_valid)

    start = (1, top + is_valid, left + is_valid)[-len(shape) :]
    steps = (1, stride, stride)[-len(shape) :]
    part = tuple(map(slice, start, (None, 45, 60 - is_valid)[-len(shape) :], steps))
    inside = np.broadcast_to(mask, shape)[part]
    numbers = whole.objects((bright[part] == wanted) & inside)[0]
    regions = regionprops(numbers)
    found = summary(measure("--objects", wanted, *ALL, "--json", on=["out"]))
    size = "volume" if seed % 2 else "area"
    assert column(size).tolist() == [region.area * stride**2 for region in regions]
    centroids = np.transpose([column(axis) for axis in "zyx"[-len(shape) :]])
    np.testing.assert_allclose(centroids, np.array([region.centroid for region in regions]) * steps + start, 1e-9)
    is_edge = ~ndimage.binary_erosion(inside, np.ones([3] * len(shape)))
    assert [row["touches_edge"] for row in rows()] == [str(is_edge[numbers == each.label].any()) for each in regions]
    assert found["density"] == pytest.approx(len(regions) / inside.sum() / stride**2)


def test_the_mask_is_looked_for_and_checked(measure, threshold):
    image = np.full((30, 30), 255, np.uint8)
    image[10:15, 10:15] = 0
    mask = np.pad(np.ones((20, 20), np.uint8), 5)
    save(image, "in/a.tif")
    save(mask, "masks/roi.tif")
    save(1 - mask, "roi.tif")
    threshold("--mask=masks/roi.tif")
    assert "within the mask 'roi.tif'" in measure("--objects=0", on=["out"], status=1).stderr
    for option in "--look-in=masks", "--mask=masks/roi.tif":
        assert summary(measure("--objects=0", option, "--overwrite", "--json", on=["out"]))["area"] == 400
        assert column("area").tolist() == [25]


def test_any_labels_take_a_mask_of_their_size(measure):
    save(np.ones((20, 30), np.uint8))
    save(np.pad(np.ones((4, 5), np.uint8), ((8, 8), (5, 20))), "mask.tif")
    save(np.zeros((20, 30), np.uint8), "empty.tif")
    save(np.ones((30, 20), np.uint8), "turned.tif")
    assert "it is 20 x 30, but turned.tif is 30 x 20" in measure("--objects=1", "--mask=turned.tif", status=1).stderr
    measure("--objects=1", "--mask=mask.tif")
    assert [(row["area"], row["touches_edge"]) for row in rows()] == [("20", "True")]
    assert measure("--objects=1", "--mask=empty.tif", "--overwrite").stdout.splitlines()[1].split()[2:4] == ["0", "-"]


@pytest.mark.parametrize(("size", "area"), [("0.5", 400), ("input.csv", 400), ("result.csv", 25)])
def test_pixel_sizes_and_min_size_are_the_inputs(measure, threshold, size, area):
    save(np.pad(np.full((40, 40), 255, np.uint8), 20), "in/a.tif")
    Path("input.csv").write_text("a.tif,0.5")
    Path("result.csv").write_text("a_classified_labels.tif,0.5")
    threshold("--stride=4")
    measure("--objects=1", "--pixel-size", size, "--min-size=1600", on=["out"])
    assert column("area").tolist() == [area]


def test_a_record_without_a_placement(measure):
    labels = np.pad(np.ones((2, 3, 3)), ((0, 0), (1, 2), (3, 2)))
    write_result(labels, {"settings": {"region": "5:6,7:9,10:,20:"}}, axes="Z")
    assert "corner" not in measure("--objects=1", "--planes", *ALL).stderr
    assert [(row["position"], row["x"], row["y"]) for row in rows()] == [(f"z={z}", "24.0", "12.0") for z in (7, 8)]
    write_result(labels[0], {"settings": {"border": "valid"}})
    assert "`classify --overwrite`" in measure("--objects=1", "--overwrite").stderr
    assert "cannot be laid on" in measure("--objects=1", "--overwrite", "--mask=a.tif", status=1).stderr


def test_a_data_bar_is_no_part_of_any_area(measure):
    labels = np.zeros((30, 20))
    labels[15:, 5:10] = 1
    write_result(labels, {}, blank=(Rectangle(20, 0, 30, 20),))
    assert summary(measure("--objects=1", "--json"))["area"] == 400
    assert [(row["area"], row["touches_edge"]) for row in rows()] == [("25", "True")]


def test_transparent_pixels_are_no_part_of_any_area(measure, threshold):
    alpha = np.pad(np.full((10, 20), 255, np.uint8), 5)
    Path("in").mkdir()
    Image.fromarray(np.dstack([0 * alpha, alpha])).save("in/a.png")
    threshold()
    assert "'a.png' has transparent pixels" in measure("--objects=0", on=["out"], status=1).stderr
    assert summary(measure("--objects=0", "--look-in=in", "--json", on=["out"]))["area"] == 200
    assert column("area").tolist() == [200]


def test_a_nifti_mask_is_turned_as_it_was_for_the_result(measure, threshold):
    nibabel = pytest.importorskip("nibabel")
    image = nibabel.Nifti1Image(np.full((30, 20, 2), 255, np.uint8), np.diag([-1.0, -1, 1, 1]))
    mask = nibabel.Nifti1Image(np.pad(np.ones((6, 4, 2), np.uint8), ((2, 22), (3, 13), (0, 0))), image.affine)
    Path("in").mkdir()
    nibabel.save(image, "in/a.nii")
    nibabel.save(nibabel.as_closest_canonical(mask), "mask.nii")
    threshold("--mask=mask.nii")
    assert "says how its mask lies" in measure("--objects=1", on=["out"], status=1).stderr
    measure("--objects=1", "--look-in=in", on=["out"])
    assert [(row["x"], row["y"], row["volume"]) for row in rows()] == [("4.5", "4.5", "48")]


def test_tiles_are_not_depth(measure):
    write_result(np.pad(np.ones((3, 5, 5)), ((0, 0), (2, 2), (2, 2))), {}, axes="M")
    measure("--objects=1")
    assert [(row["position"], row["area"]) for row in rows()] == [(f"m={tile}", "25") for tile in range(3)]


def test_a_region_of_an_nnunet_has_all_its_labels(measure):
    labels = np.pad(np.repeat([[1, 2]] * 5, 5, 1), 2)
    names = "background", "cell", "nucleus"
    write_result(labels, {"model": {"regions": {"cell": [1, 2], "nucleus": [2]}}}, names)
    for word, area in ("cell", 50), ("nucleus", 25), ("1", 25):
        measure("--objects", word, "--overwrite")
        assert column("area").tolist() == [area]
    write_result(labels, {"model": {"regions": {}}}, names)
    assert "'cell' is a region" in measure("--objects=cell", "--overwrite", status=1).stderr
