import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage.measure import regionprops

from gpuclassify.analysis.objects import fibres
from gpuclassify.analysis.objects.table import as_text
from gpuclassify.images.base import chunk_cache
from gpuclassify.images.base.sink import Layout
from gpuclassify.images.base.source import Grid
from gpuclassify.images.write import create_sink
from tests.analysis import whole
from tests.analysis.tables import column, rows, save
from tests.networks import noise

NERVE = "--objects", "1", "--sheath", "2"


def fibre():
    """An object of 6 x 6 in a fibre of 10 x 10."""
    labels = np.zeros((20, 30), np.uint8)
    labels[2:12, 4:14], labels[4:10, 6:12] = 2, 1
    return labels


@pytest.mark.parametrize("seed", range(12))
def test_blocks_give_what_the_whole_image_gives(measure, monkeypatch, seed):
    random = np.random.default_rng(seed)
    shape = random.integers(6, 19, 3) if seed % 2 else random.integers(3, 60, 2)
    whole.small_blocks(monkeypatch, tuple(random.integers(5, 14, 3).tolist()))
    labels, min_size, keep_holes = whole.tissue(seed, shape), int(random.choice([0, 2, 6])), seed % 3 == 0
    save(labels)
    result = measure(*NERVE, "--min-size", min_size, *["--keep-holes"] * keep_holes, "--numbers", "--json")
    numbers, holes, dropped = whole.objects(labels == 1, min_size, keep_holes)
    summary, regions = json.loads(result.stdout)["images"][0], regionprops(numbers)
    assert (summary["count"], summary["holes_filled"], summary["dropped"]) == (len(regions), holes, dropped)
    np.testing.assert_array_equal(tifffile.imread("a_objects.tif"), numbers)
    sizes = np.array([region.area for region in regions])
    np.testing.assert_array_equal(column("volume" if seed % 2 else "area"), sizes)
    np.testing.assert_allclose(column("diameter"), [region.equivalent_diameter_area for region in regions], 1e-9)
    for at, axis in enumerate("zyx"[-len(shape) :]):
        np.testing.assert_allclose(column(axis), [region.centroid[at] for region in regions], 1e-9)
    owners = whole.sheath_owners(numbers, labels == 2)
    whole_fibres = regionprops(numbers + owners)
    at_edge = [bool(((fibre.coords == 0) | (fibre.coords == shape - 1)).any()) for fibre in whole_fibres]
    assert [row["touches_edge"] for row in rows()] == list(map(str, at_edge))
    sheaths = np.bincount(owners.ravel(), minlength=len(sizes) + 1)[1:]
    np.testing.assert_allclose(column("g_ratio"), (sizes / (sizes + sheaths)) ** (1 / len(shape)), 1e-9)


@pytest.mark.parametrize("block", [2048, 700])
def test_axondeepsegs_table_is_reproduced(measure, monkeypatch, data, block):
    folder = data / "morphometrics"
    axon, myelin = (np.array(Image.open(folder / f"image_seg-{name}.png")) > 0 for name in ("axon", "myelin"))
    save(np.uint8(axon + 2 * myelin))
    whole.small_blocks(monkeypatch, (1, block, block))
    measure(*NERVE, "--min-size", "0", "--keep-holes", "--pixel-size", "0.01")
    titles = {"x": "x0 (px)", "y": "y0 (px)", "area": "axon_area (um^2)", "diameter": "axon_diam (um)"}
    for ours, theirs in (titles | {"g_ratio": "gratio", "sheath_thickness": "myelin_thickness (um)"}).items():
        np.testing.assert_allclose(column(ours), column(theirs, folder / "expected.csv"), 1e-9)


def test_memory_does_not_grow_with_the_image(measure, monkeypatch):
    whole.small_blocks(monkeypatch, (1, 256, 256))
    monkeypatch.setattr(chunk_cache, "_share", 2**18)  # The cache of chunks shrinks with the blocks.
    peaks = []
    for blocks in (1, 3, 6):  # The first loads the libraries.
        save(np.tile(np.pad(fibre(), ((108, 128), (98, 128))), (blocks, blocks)), tile=(256, 256))
        tracemalloc.start()
        measure(*NERVE, "--numbers", "--overwrite")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(rows()) == blocks**2
    assert peaks[2] < 1.1 * peaks[1]


def test_summary_and_row(measure):
    labels = fibre()
    labels[6, 8], labels[18, 25] = 0, 1
    save(labels)
    line = measure(*NERVE, "--pixel-size", "0.5").stdout.splitlines()[1]
    assert line.split() == ["a.tif", "um", "1", "6,667/mm2", "3.385", "0.6", "1.128", "0", "0", "1", "1"]
    assert Path("out.csv").read_bytes().decode() == (
        '\ufeff"image","object","x","y","area","diameter","g_ratio","sheath_thickness","touches_edge","unit"\r\n'
        '"a.tif",1,8.5,6.5,9.0,3.385137501,0.6,1.128379167,False,"um"\r\n'
    )


def test_volumes_times_and_planes(measure):
    save(np.tile(fibre(), (2, 3, 1, 1)), axes="TZYX")
    save(fibre(), "b.tif")
    measure(*NERVE, "--pixel-size", "4x1x0.5", on=("a.tif", "b.tif"))
    assert [(row["object"], row["position"], row["z"], row["area"], row["volume"]) for row in rows()] == [
        ("1", "t=0", "1.0", "", "216.0"),
        ("2", "t=1", "1.0", "", "216.0"),
        ("1", "", "", "18.0", ""),
    ]
    assert "the depth of its pixels is unknown" in measure(*NERVE, "--pixel-size", "2", "--overwrite").stderr
    assert {row["unit"] for row in rows()} == {"pixel"}
    measure(*NERVE, "--planes", "--overwrite", "--numbers", "--picture")
    assert (rows()[4]["position"], rows()[4]["g_ratio"]) == ("t=1 z=1", "0.6")
    assert tifffile.imread("a_objects.tif")[..., 6, 8].tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("format", ["tif", "png", "h5", "zarr"])
def test_a_folder_of_results_by_class_name(measure, classify, format):
    save(noise((30, 40)), "in/a.tif")
    classify("--labels", "--overlay", "--format", format)
    Path("sizes.csv").write_text("name,pixel size\na.tif,0.5\n")
    measure("--objects", "other", "--min-size", "0", "--pixel-size", "sizes.csv", on=["out"])
    by_name = rows()
    assert {(row["image"], row["unit"]) for row in by_name} == {(f"a_classified_labels.{format}", "um")}
    measure("--objects", "1", "--min-size", "0", "--pixel-size", "0.5", "--overwrite", on=["out"])
    assert rows() == by_name
    refused = measure("--objects", "axon", "--overwrite", on=["out"], status=1)
    assert "has no class 'axon'. It has 0 'membrane', 1 'other'" in refused.stderr
    refused = measure("--objects", "1", "--overwrite", on=[f"out/a_classified.{format}"], status=1)
    assert "holds probabilities, not labels" in refused.stderr
    assert rows() == by_name


def test_a_band_for_each_sigmoid(measure, texts):
    names = "fibre", "axon"
    sink = create_sink(Path("a.tif"), "tif", Layout(Grid(20, 30), names, "uint8", {}, "labels", names, "classes"))
    sink.write((), 0, 0, np.uint8([fibre() > 0, fibre() == 1]))
    sink.finish()
    measure("--objects", "axon", "--sheath", "fibre", "--picture")
    assert column("g_ratio").tolist() == [0.6]
    assert {"fibre", "axon"} < {text for text, _, _ in texts}


def test_values_without_names(measure):
    labels = np.uint8([0, 255, 127])[fibre()]
    labels[2, 4:14] = 128
    save(labels)
    assert "give its pixels' value" in measure("--objects", "axon", status=1).stderr
    assert "must be different" in measure("--objects", "255", "--sheath", "127,255", status=1).stderr
    result = measure(*NERVE, "--json")
    assert "no pixel has the class of --objects: its values are 0, 127, 128, 255" in result.stderr
    assert (rows(), json.loads(result.stdout)["images"][0]["median_g_ratio"]) == ([], None)
    measure("--objects", "255", "--sheath", "127,128", "--overwrite")
    assert column("g_ratio").tolist() == [0.6]


def test_medians_are_of_whole_objects_and_g_ratios_of_those_with_a_sheath(measure):
    labels = np.pad(fibre(), ((0, 40), (0, 0)))
    labels[:2, 17:20] = labels[:2, 22:25] = 1  # Cut.
    labels[20:30, :8], labels[23:27, 1:5] = 2, 1  # Only its sheath is cut.
    labels[40:48, 2:10] = labels[40:48, 14:22] = 1  # Bare.
    save(labels)
    report = json.loads(measure(*NERVE, "--min-size=0", "--json").stdout)
    summary = report["images"][0]
    assert (report["version"], summary["count"], summary["touching_edge"], summary["without_sheath"]) == (2, 6, 3, 4)
    assert (summary["median_area"], summary["median_g_ratio"]) == (64, pytest.approx(0.6))


def test_long_fibres_are_not_flooded_again_for_each_block(measure, monkeypatch):
    whole.small_blocks(monkeypatch, (4, 32, 32))
    flood, flooded = fibres._flood, []
    monkeypatch.setattr(fibres, "_flood", lambda *given: flooded.append(given[2].pixels) or flood(*given))
    labels = np.tile(fibre(), (100, 1, 1))
    save(labels)
    measure(*NERVE)
    assert column("g_ratio") == pytest.approx([0.36 ** (1 / 3)])
    assert sum(flooded) < 4 * labels.size


def test_a_notice_comes_once_with_a_count(measure):
    for number in range(4):
        save(fibre(), f"many/{number}.tif")
    told = measure(*NERVE, on=["many"]).stderr
    assert told.count("pixel size is unknown") == 2
    assert "3 more of the inputs" in told


def test_nothing_is_lost(measure, cli):
    for name in ("a.tif", "x/b.tif", "y/b.tif"):
        save(fibre(), name)
    assert "must end in .csv" in cli("measure", "a.tif", "x/b.tif", *NERVE, "--overwrite").stderr
    assert "for two inputs" in measure(*NERVE, "--numbers", on=["x", "y"], status=1).stderr
    Path("out.csv").write_text("a.tif,1")
    assert "give --overwrite" in measure(*NERVE, status=1).stderr
    assert "is an input" in measure(*NERVE, "--overwrite", "--pixel-size", "out.csv", status=1).stderr
    assert Path("out.csv").read_text() == "a.tif,1"
    Path("x/bad.tif").write_text("no image")
    result = measure(*NERVE, "--overwrite", "--json", on=["x", "y"], status=1)
    assert [Path(row["image"]) for row in rows()] == [Path("x/b.tif"), Path("y/b.tif")]
    assert [Path(one["name"]) for one in json.loads(result.stdout)["failed"]] == [Path("x/bad.tif")]
    assert not list(Path().glob(".*"))
    save(fibre(), "a_objects.tif")
    assert "is an input" in measure(*NERVE, "--numbers", "--overwrite", "--mask=a_objects.tif", status=1).stderr
    assert cli("measure", "x/bad.tif", "new/out.csv", *NERVE).exit_code == 1
    assert not Path("new").exists()


def test_a_fibre_past_the_limit_is_refused(measure, monkeypatch):
    monkeypatch.setattr(fibres, "MAX_WINDOW_PIXELS", 99)
    save(fibre())
    assert "spreads over more than 99 pixels" in measure(*NERVE, "--numbers", status=1).stderr
    assert [path.name for path in Path().iterdir()] == ["a.tif"]


def test_a_temporary_folder_that_cannot_be_used(measure, monkeypatch):
    whole.small_blocks(monkeypatch, (1, 4, 4))
    monkeypatch.setattr("tempfile.tempdir", "missing")
    save(fibre())
    assert "missing: cannot be used for working files" in measure(*NERVE, status=1).stderr


def test_names_stay_text():
    for name in ("=1+1.tif", "+a.png", "-a.png", "@a.png", " =a.png", "'a.png", "001", "1.5", "1.e5", "MAR1", "TRUE"):
        assert as_text(name) == f"./{name}"
    for name in ("001.tif", 'a,"b";髄.png', "/data/1", "rat 4/a.h5"):
        assert as_text(name) == name
    assert as_text("a\n=b\udcff.tif") == r"a\n=b\udcff.tif"


def test_a_folder_of_slices_is_a_volume(measure):
    for z in range(3):
        save(fibre(), f"slices/{z}.tif")
    measure(*NERVE, "--stack", on=["slices"])
    assert [(row["image"], row["volume"]) for row in rows()] == [("./slices", "108")]
