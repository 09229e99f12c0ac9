"""Tissue, masks of other sizes, a mask for each input, and the heat map."""

import csv
import shutil
import threading

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.ndimage import binary_dilation, binary_erosion

from gpuclassify.engines.base.host import HostEngine
from gpuclassify.images import tissue
from gpuclassify.images.writers import heat_map
from gpuclassify.images.writers.colours import class_colour
from tests.slides import makers
from tests.slides.test_patches import AT_HALF, table_in

PIXELS, TISSUE = makers.stained()


def classified(tmp_path, output="out"):
    return tifffile.imread(tmp_path / output / "a_classified.tif").any(0)


@pytest.mark.parametrize("glass", [(1, 1, 1), (0.95, 0.92, 0.86)], ids=["white", "yellowed"])
def test_tissue_is_found_with_its_holes_and_without_dust_or_padding(glass, run, tmp_path):
    pixels = PIXELS.copy()
    pixels[150:200, 200:250] = makers.GLASS
    pixels[350:366, 500:516] = 90
    pixels[:, 536:] = 0
    path = makers.svs(tmp_path / "a.svs", (pixels * glass).astype("u1"))
    run("--mask", "tissue", "--stride", 4, inputs=[path])
    found = classified(tmp_path)
    assert found[binary_erosion(TISSUE[::4, ::4], iterations=3)].all()
    assert not found[~binary_dilation(TISSUE[::4, ::4], iterations=4)].any()


def test_a_slide_full_of_tissue_is_all_tissue(run, tmp_path):
    run("--mask", "tissue", inputs=[makers.svs(tmp_path / "a.svs", PIXELS[130:230, 150:300])])
    assert classified(tmp_path).all()


@pytest.mark.parametrize("pixels", [PIXELS * TISSUE[..., None], PIXELS.astype("u2")], ids=["dark", "16 bits"])
def test_what_is_no_bright_field_is_refused(pixels, run, tmp_path):
    path = makers.svs(tmp_path / "a.svs", pixels)
    assert "bright background" in run("--mask", "tissue", inputs=[path], status=1).output
    assert not (tmp_path / "out").exists()


def test_only_tissue_is_classified_and_the_next_slides_is_found_meanwhile(run, slide, tmp_path, monkeypatch):
    shutil.copy(slide, slide.with_stem("b"))
    found = []
    both_found = threading.Event()
    patches = []
    find_tissue = tissue.find_tissue
    engine_run = HostEngine.run

    def finding(colours):
        found.append(find_tissue(colours))
        if len(found) == 2:
            both_found.set()
        return found[-1]

    def waiting(engine, tile, request):
        assert both_found.wait(30)
        patches.append(tile.results.pixels)
        return engine_run(engine, tile, request)

    monkeypatch.setattr(tissue, "find_tissue", finding)
    monkeypatch.setattr(HostEngine, "run", waiting)
    run(*AT_HALF, "--mask", "tissue", "--tile", 2, "--workers", 1)
    assert sum(patches) == 2 * len(table_in(tmp_path)) < 12 * 17


def test_a_result_of_another_mask_is_not_done(run, slide):
    run(*AT_HALF, "--mask", "tissue")
    run(*AT_HALF, "--mask", "tissue")
    assert "tissue" in run(*AT_HALF, status=1).output


@pytest.mark.parametrize("shape", [(399, 559), (50, 50), (25, 70)])
def test_a_mask_of_another_field_is_refused(shape, run, slide, tmp_path):
    tifffile.imwrite(tmp_path / "mask.tif", np.ones(shape, "u1"))
    assert "400 x 560" in run(*AT_HALF, "--mask", tmp_path / "mask.tif", status=1).output


def test_each_input_has_its_own_mask(run, slide, tmp_path):
    shutil.copy(slide, slide.with_stem("b"))
    masks = tmp_path / "masks"
    masks.mkdir()
    left = np.arange(70) < np.full((50, 1), 32)
    Image.fromarray(left).save(masks / "a.png")
    options = *AT_HALF, "--mask", masks
    assert "no mask for 'b.svs'" in run(*options, status=2).output
    Image.fromarray(~left).save(masks / "b.png")
    run(*options)
    assert table_in(tmp_path)[:, 0].max() == 224
    assert table_in(tmp_path, name="b")[:, 0].min() == 256

    Image.fromarray(left).save(masks / "b.png")
    output = run(*options, status=1).output
    assert "b.png has changed" in output and "a.png" not in output
    Image.fromarray(left).save(masks / "b.tif")
    assert "remove one" in run(*options, status=2).output


@pytest.mark.parametrize("mask", ["tissue", "mask.tif"])
def test_measure_keeps_to_the_mask(mask, run, cli, slide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("mask.tif", TISSUE[::8, ::8].astype("u1"))
    run("--working-size", 1, "--mask", mask, "--labels")
    result = cli("measure", "out", "table.csv", "--objects", "0,1,2", "--min-size", 0, "--look-in", "in")
    assert result.exit_code == 0, result.output
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert float(row["area"]) == classified(tmp_path).sum()


def test_the_heat_map_lies_on_the_thumbnail_and_counts_tissue_alone(run, slide, tmp_path, monkeypatch):
    legends = []
    draw_legend = heat_map.draw_legend
    monkeypatch.setattr(heat_map, "draw_legend", lambda *given: legends.append(given) or draw_legend(*given))
    run(*AT_HALF, "--mask", "tissue", "--overlay", "--tile", 3)
    table = table_in(tmp_path)
    assert legends[0][2].tolist() == np.bincount(table[:, 4:].argmax(1), minlength=3).tolist()

    expected = PIXELS.astype(float)
    for x, y, _, _, _, *probabilities in table:
        patch = expected[int(y) : int(y) + 32, int(x) : int(x) + 32]
        patch *= 1 - heat_map.OPACITY * sum(probabilities)
        patch += heat_map.OPACITY * np.dot(probabilities, [class_colour(1), class_colour(2)])
    picture = np.asarray(Image.open(tmp_path / "out/a_classified_overlay.png"))[:400]
    outline = (picture == heat_map.OUTLINE_COLOUR).all(-1)
    np.testing.assert_allclose(picture[~outline], expected[~outline], atol=2)
    assert outline.sum() > 1000
    assert not outline[binary_erosion(TISSUE, iterations=16)].any()
