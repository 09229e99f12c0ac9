"""Tables of patches, held to a plain loop over OpenSlide."""

import csv
import json
import shutil
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from gpuclassify.box import Box
from gpuclassify.images.readers.tiff import jpeg_tiles
from gpuclassify.model.formats import native
from gpuclassify.model.normalization import Normalization
from gpuclassify.pipeline.tiles import packed
from tests.networks import small_model
from tests.pipeline import runs
from tests.slides import makers

AT_HALF = "--patches", "--working-size", 0.5


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        titles, *rows = csv.reader(file)
    return np.array(rows, float).reshape(-1, len(titles))


def table_in(tmp_path, output="out", name="a"):
    return read_table(tmp_path / output / f"{name}_classified_patches.csv")


def plain_loop(path, level, window, stride=None):
    """Each whole patch's x, y, width and height in the finest level, and its (channel, y, x) from 0 to 1."""
    with openslide.OpenSlide(path) as slide:
        width, height = slide.level_dimensions[level]
        scale = round(slide.level_downsamples[level])
        rows, cols = (range(0, side - window + 1, stride or window) for side in (height, width))
        boxes = scale * np.array([(x, y, window, window) for y in rows for x in cols])
        patches = [slide.read_region(box[:2].tolist(), level, (window, window)).convert("RGB") for box in boxes]
    return boxes, np.moveaxis(np.array(patches), -1, 1) / 255


@pytest.mark.parametrize(
    ("size", "level", "stride"), [(0.25, 0, None), (0.5, 1, None), (0.497, 1, 24), (1, 2, 5), (1.004, 2, 1)]
)
def test_a_table_is_that_of_a_plain_loop(size, level, stride, run, slide, patch_model, tmp_path):
    strides = ("--stride", stride) if stride else ()
    run("--patches", "--working-size", size, *strides, "--tile", 7 if level < 2 else 50, "--dtype", "float32")
    boxes, patches = plain_loop(slide, level, 16, stride)
    table = table_in(tmp_path)
    np.testing.assert_array_equal(table[:, :4], boxes)
    np.testing.assert_allclose(table[:, 4:], patch_model.body.reference(patches), atol=1e-5)
    image = tifffile.imread(tmp_path / "out/a_classified.tif")
    np.testing.assert_array_equal(image.reshape(3, -1).T, table[:, 4:].astype("f4"))


@pytest.mark.gpu
@pytest.mark.parametrize("driver", ["cupy", "pycuda"])
@pytest.mark.parametrize("engine", ["dense", "sgemm"])
def test_a_chains_table_on_a_card(engine, driver, run, slide, patch_model, tmp_path):
    options = "--device", "cuda", "--driver", driver, "--engine", engine, "--precision", "fp32"
    run("--patches", *options, "--report", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["engine"] == engine
    boxes, patches = plain_loop(slide, 0, 16)
    np.testing.assert_allclose(table_in(tmp_path), np.hstack([boxes, patch_model.body.reference(patches)]), 0, 1e-5)


@pytest.mark.parametrize("make", [lambda path, pixels: makers.dicom(path, pixels, "1.2", 0.25), makers.mrxs])
def test_openslides_own_formats_and_what_they_have_not_scanned(make, run, patch_model, tmp_path):
    is_mrxs = make is makers.mrxs
    path = make(tmp_path / ("a.mrxs" if is_mrxs else "a.dcm"), makers.stained()[0])
    run("--patches", "--working-size", 0.25, inputs=[path])
    boxes, patches = plain_loop(path, 0, 16)
    scanned = boxes[:, :2].max(1) >= 80 * is_mrxs
    np.testing.assert_array_equal(table_in(tmp_path)[:, :4], boxes[scanned])
    np.testing.assert_allclose(table_in(tmp_path)[:, 4:], patch_model.body.reference(patches[scanned]), atol=1e-5)


@pytest.mark.parametrize(("size", "level", "dtype"), [(0.125, 0, "u1"), (0.33, 0, "f4"), (0.75, 1, "u1"), (2, 2, "u1")])
def test_between_levels_the_finer_one_is_resampled(size, level, dtype, run, slide, patch_model, tmp_path):
    """Integers are rounded. Where weights are inexact, either way is right for a half, so floats are used there."""
    makers.svs(slide, *(tifffile.imread(slide, level=number).astype(dtype) for number in range(3)), mpp=0.25)
    run("--patches", "--working-size", size)
    run("--patches", "--working-size", size, "--tile", 5, output="tiled")
    table = table_in(tmp_path)
    np.testing.assert_allclose(table_in(tmp_path, "tiled"), table, atol=1e-6)

    side = round(16 * size / 0.25)
    assert table[:, :4].tolist() == [
        [x, y, side, side] for y in range(0, 401 - side, side) for x in range(0, 561 - side, side)
    ]
    stored = [Image.fromarray(plane.astype("f4")) for plane in np.moveaxis(tifffile.imread(slide, level=level), -1, 0)]
    corners = np.hstack([table[:, :2], table[:, :2] + side]) / 2**level
    patches = [[plane.resize((16, 16), Image.BILINEAR, box) for plane in stored] for box in corners.tolist()]
    expected = patch_model.body.reference(
        (np.floor(np.array(patches) + 0.5) if dtype == "u1" else np.array(patches)) / 255
    )
    np.testing.assert_allclose(table[:, 4:], expected, atol=1e-5)


def test_region_dataset_and_pixel_size_keep_the_finest_levels_coordinates(run, slide, tmp_path):
    run(*AT_HALF)
    whole = table_in(tmp_path)
    run("--patches", "--dataset", 1, output="level")
    run("--patches", "--pixel-size", 1, "--working-size", 2, output="given")
    run("--patches", "--rescale", 0.5, output="factor")
    for output in ("level", "given", "factor"):
        np.testing.assert_array_equal(table_in(tmp_path, output), whole)

    run(*AT_HALF, "--region", "64:170,96:", output="part")
    inside = (whole[:, 0] >= 96) & (whole[:, 1] >= 64) & (whole[:, 1] + 32 <= 170)
    np.testing.assert_allclose(table_in(tmp_path, "part"), whole[inside], atol=1e-6)


@pytest.mark.parametrize("options", [("--dataset", "A/1"), ("--dataset", "A/1/s1")])
def test_a_level_of_ome_zarr_is_chosen_as_a_tiffs_is(options, run, slide, tmp_path):
    levels = [tifffile.imread(slide, level=number) for number in range(3)]
    levels[0][:] = 0  # Neither the patches nor the thumbnail may come from it.
    store = makers.ome_zarr(tmp_path / "a.zarr", "A/1", *levels, mpp=0.25)
    run(*AT_HALF, "--mask", "tissue")
    run(*AT_HALF, "--mask", "tissue", *options, inputs=[store], output="store")
    np.testing.assert_array_equal(table_in(tmp_path, "store"), table_in(tmp_path))


def test_symmetries_turn_the_same_window(run, slide, patch_model, tmp_path):
    run(*AT_HALF, "--symmetries", 8)
    _, patches = plain_loop(slide, 1, 16)
    views = [np.rot90(side, turns, (2, 3)) for side in (patches, patches[..., ::-1]) for turns in range(4)]
    expected = np.mean([patch_model.body.reference(view) for view in views], 0)
    np.testing.assert_allclose(table_in(tmp_path)[:, 4:], expected, atol=1e-5)


@pytest.mark.parametrize("scale", [0.125, 0.5, 1, 1.5])
def test_a_patch_counts_if_its_centre_is_in_the_mask(scale, run, slide, tmp_path):
    mask = np.random.default_rng(0).random((50, 70)) < 0.3
    tifffile.imwrite(tmp_path / "mask.tif", np.kron(mask, np.ones((round(8 * scale),) * 2, "u1")))
    run(*AT_HALF)
    run(*AT_HALF, "--mask", tmp_path / "mask.tif", "--tile", 2, output="masked")
    whole = table_in(tmp_path)
    x, y = (whole[:, :2].T.astype(int) + 16) // 8
    np.testing.assert_allclose(table_in(tmp_path, "masked"), whole[mask[y, x]], atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_under_a_mask_cover_their_band_and_are_full(seed):
    rng = np.random.default_rng(seed)
    band = Box((0, 5, 7), (1, int(rng.integers(1, 9)), int(rng.integers(1, 200))))
    wanted = rng.random(band.shape) < rng.random() ** 2
    tiles = list(packed.cut_by_count(band, wanted, 16))

    columns = [col for tile in tiles for col in range(tile.start[2], tile.stop[2])]
    assert columns == list(range(band.start[2], band.stop[2]))
    assert {(tile.start[:2], tile.shape[:2]) for tile in tiles} == {(band.start[:2], band.shape[:2])}
    for tile in tiles:
        assert wanted[tile.within(band)].sum() <= 16 and tile.pixels <= 16 * packed.MAX_WIDENING
    for tile in tiles[:-1]:
        wider = replace(tile, shape=(*tile.shape[:2], tile.shape[2] + 1))
        assert wanted[wider.within(band)].sum() > 16 or wider.pixels > 16 * packed.MAX_WIDENING


def test_tiles_that_follow_the_tissue_give_the_same_table_and_count_its_rows(run, slide, tmp_path, monkeypatch):
    options = "--patches", "--mask", "tissue"
    run(*options, "--tile", 5, output="even")
    monkeypatch.setattr("gpuclassify.pipeline.tiles.sizing.PACKED_PIXELS", 32 * 16**2)
    output = run(*options, "--report", tmp_path / "report.json").output
    table = table_in(tmp_path)
    np.testing.assert_allclose(table, table_in(tmp_path, "even"), atol=1e-6)
    assert json.loads((tmp_path / "report.json").read_text())["pixels"] == len(table) > 100
    assert f"{len(table)} patches in" in output


@pytest.mark.parametrize(
    ("window", "stride", "chunk", "rows"),
    [
        (224, 224, 240, 15),
        (224, 224, 256, 16),
        (256, 256, 240, 15),
        (224, 200, 1, 16),
        (512, 512, 256, 7),
        (224, 224, 1000, 16),
        (224, 5000, 240, 1),
    ],
)
def test_a_band_ends_where_chunks_do_if_it_can(window, stride, chunk, rows):
    model = SimpleNamespace(footprint=SimpleNamespace(min_input=(1, window, window)))
    geometry = SimpleNamespace(model=model, steps=(1, stride, stride), covering=SimpleNamespace(stride=stride))
    assert packed.band_rows(geometry, chunk) == rows


def test_a_large_jpeg_slide_is_read_past_the_cache_and_each_row_of_tiles_once(run, patch_model, tmp_path, monkeypatch):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, makers.stained(720, 176)[0], tile=(48, 48), compression="jpeg", metadata=None)
    groups = []
    decode = jpeg_tiles.decode_together
    monkeypatch.setattr(jpeg_tiles, "MIN_PIXELS", 0)
    monkeypatch.setattr(jpeg_tiles, "decode_together", lambda *given: groups.append(len(given[1])) or decode(*given))
    run("--patches", inputs=[path])

    assert groups == [5 * 4] * 3
    boxes, patches = plain_loop(path, 0, 16)
    np.testing.assert_allclose(table_in(tmp_path), np.hstack([boxes, patch_model.body.reference(patches)]), 0, 1e-5)


def test_a_dry_run_counts_the_heat_map_at_the_thumbnails_size(run, slide, tmp_path):
    def planned(*options):
        return json.loads(run("--patches", "--dry-run", "--json", *options).stdout)["bytes"]

    assert planned("--overlay") - planned() == 3 * 400 * 560


def test_class_names_stay_text_and_distinct(run, slide, tmp_path):
    names = ("=1+1", 'a,"b"', "Größe")
    model = small_model(classes=3, window=16, channels=3, class_names=names, normalization=Normalization.parse("0:255"))
    native.write(model, tmp_path / "named.h5")
    run(*AT_HALF, model=tmp_path / "named.h5")
    with (tmp_path / "out/a_classified_patches.csv").open(encoding="utf-8") as file:
        assert next(csv.reader(file)) == ["minx", "miny", "width", "height", *(f"prob_{name}" for name in names)]


def test_a_finished_table_is_kept_and_a_changed_one_is_never_replaced_unasked(run, slide, tmp_path):
    options = *AT_HALF, "--no-probabilities", "--report", tmp_path / "report.json"
    run(*options)
    run(*options)
    assert json.loads((tmp_path / "report.json").read_text())["counts"]["skipped"] == 1
    assert "--stride" in run(*options, "--stride", 8, status=1).output
    path = tmp_path / "out/a_classified_patches.csv"
    path.write_text("my notes")
    assert "--overwrite" in run(*options, status=1).output
    assert path.read_text() == "my notes"
    run(*options, "--overwrite")
    assert len(read_table(path)) == 12 * 17


def test_a_killed_run_and_shards_end_with_the_same_tables(run, slide, patch_file, tmp_path):
    for number in range(12):
        shutil.copy(slide, slide.with_stem(f"b{number}"))
    options = *AT_HALF, "--mask", "tissue", "--no-probabilities", "--workers", 1
    output = tmp_path / "killed"
    process = runs.start(slide.parent, output, patch_file, *options)
    runs.wait_until(lambda: process.poll() is not None or any(output.glob("*.csv")))
    process.kill()
    process.communicate()
    assert process.returncode in (0, -signal.SIGKILL)
    run(*options, output="killed")
    for shard in ("0/2", "1/2"):
        run(*options, "--shard", shard)

    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    assert len(contents(output)) == 2 * 13
    assert contents(output) == contents(tmp_path / "out")


def test_bad_slides_fail_by_name_and_the_others_finish(run, slide, tmp_path):
    pixels, _ = makers.stained()
    makers.svs(slide.with_stem("no_size"), pixels, mpp=None)
    makers.svs(slide.with_stem("tiny"), pixels[:15])
    makers.svs(slide.with_stem("glass"), pixels[:, 420:])
    broken = makers.svs(slide.with_stem("broken"), pixels, compression="jpeg")
    with tifffile.TiffFile(broken) as tiff, broken.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[20])
        file.write(bytes(100))
    makers.mrxs(slide.with_name("partial.mrxs"), pixels)
    (slide.parent / "partial/Index.dat").unlink()

    output = run(*AT_HALF, "--mask", "tissue", status=1).output
    for name, cause in {
        "no_size": "--pixel-size",
        "tiny": "no whole patch",
        "broken": "damaged",
        "partial": "Index.dat",
        "glass": "no tissue",
    }.items():
        assert any(f"/{name}." in line and cause in line for line in output.splitlines()), output
    assert {path.name.split("_")[0] for path in (tmp_path / "out").iterdir()} == {"a", "glass"}
    assert table_in(tmp_path, name="glass").shape == (0, 7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--format", "zarr"), "single files"),
        (("--working-size", "1x1x1"), "2-D model"),
        (("--rescale", "off"), "not both"),
        (("--working-size", "fine"), "not micrometres"),
        (("--working-size", "0"), "above 0"),
    ],
)
def test_what_cannot_be_done_is_refused(options, cause, cli, slide, patch_file, tmp_path):
    result = cli("classify", slide, tmp_path / "out", patch_file, "--device", "cpu", *AT_HALF, *options)
    assert result.exit_code and cause in result.output
    assert not (tmp_path / "out").exists()


def test_a_working_size_stands_for_the_models_own(run, slide, patch_model, tmp_path):
    native.write(replace(patch_model, pixel_size=(None, 0.6, 0.6)), tmp_path / "sized.h5")
    run("--working-size", 0.6, "--dtype", "float32")
    run("--dataset", 1, "--dtype", "float32", model=tmp_path / "sized.h5", output="own")
    given, own = (tifffile.imread(tmp_path / name / "a_classified.tif") for name in ("out", "own"))
    assert given.shape == (3, 200, 280)
    np.testing.assert_array_equal(given, own)
