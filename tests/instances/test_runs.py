"""Objects through the whole pipeline: however the work is cut, they are those of the whole image."""

import json
import tracemalloc
from functools import cache

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import gpuclassify
from gpuclassify import Classifier
from gpuclassify.engines.cpu.runtime import OnnxRuntime
from gpuclassify.errors import GpuClassifyError, UsageError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.read import open_source
from gpuclassify.images.write import read_document
from gpuclassify.model.formats import native
from gpuclassify.pipeline import margins
from gpuclassify.pipeline.products.objects import Renaming, Seams
from gpuclassify.pipeline.run.outputs import open_image
from gpuclassify.pipeline.run.outputs.named import BlockSeams
from tests.instances import makers
from tests.instances.scenes import DECODERS, balls, decoded, f1, maps_of, numbered, passing_model
from tests.networks import noise
from tests.pipeline.runs import read_store

RESULT = "out/a_classified_instances"


@cache
def scene(kind, axes=2):
    """Maps with an object that is far larger than the first margin, and the ids of the whole image."""
    truth = balls((130, 150), 4, (4, 7), giant=24) if axes == 2 else balls((30, 40, 70), 4, (4, 6), giant=10)
    maps = maps_of(kind, truth)
    ids = numbered(decoded(kind, maps))
    assert ids.max() > 20 and np.bincount(ids.ravel())[1:].max() > 1500
    return maps, ids


@pytest.fixture
def run(classify, tmp_path, monkeypatch):
    """Classifies some maps with a model that passes them on, from small margins and in small blocks."""
    monkeypatch.setattr(margins, "FIRST_MARGINS", dict.fromkeys(margins.FIRST_MARGINS, 8))
    monkeypatch.setattr(margins, "FIRST_VOLUME_MARGIN", 4)
    monkeypatch.setattr("gpuclassify.pipeline.run.outputs.numbered.STRIP_PIXELS", 1700)
    monkeypatch.setattr(open_image.OpenImage, "_new_block", lambda _: (1, 64, 64))

    def run(kind, maps, *options, axes=2, status=0):
        if not (tmp_path / "a.tif").exists():
            native.write(passing_model(kind, axes), tmp_path / "model.h5")
            tifffile.imwrite(
                tmp_path / "a.tif", np.moveaxis(maps, 0, -3), imagej=True, metadata={"axes": "ZCYX"[-maps.ndim :]}
            )
        return classify(*options, inputs=["a.tif"], model=tmp_path / "model.h5", status=status)

    return run


@pytest.mark.parametrize(("kind", "axes"), [*((kind, 2) for kind in DECODERS), ("boundary", 3), ("shape", 3)])
def test_tiles_give_the_whole_images_ids(run, tmp_path, kind, axes):
    maps, ids = scene(kind, axes)
    run(kind, maps, "--tile", "x".join(map(str, np.random.default_rng(len(kind)).integers(25, 70, axes))), axes=axes)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / f"{RESULT}.tif"), ids.astype("u2"), strict=True)
    settings = read_document(tmp_path / f"{RESULT}.tif", "tif")["record"]["settings"]
    assert (settings["decoder"], settings["object_axes"]) == (DECODERS[kind].name, axes)


@pytest.mark.parametrize("kind", ["flows", "polygons", "boundary"])
def test_shards_and_resumed_runs_fill_a_store_with_the_whole_images_objects(run, tmp_path, kind):
    pytest.importorskip("tensorstore")
    maps, ids = scene(kind)
    options = "--format=zarr", "--chunks=32", "--no-probabilities"
    run(kind, maps, *options, "--shard=1/3")
    assert 0 < np.count_nonzero(read_store(tmp_path / f"{RESULT}.zarr")) < np.count_nonzero(ids)
    run(kind, maps, *options, "--shard=0/3", "--tile=50")
    assert "1 done" in run(kind, maps, *options).stdout
    np.testing.assert_array_equal(numbered(read_store(tmp_path / f"{RESULT}.zarr")), ids)
    assert "properties" not in json.loads((tmp_path / f"{RESULT}.zarr/.zattrs").read_text())["image-label"]


@pytest.mark.parametrize("kind", ["flows", "polygons", "boundary"])
def test_a_region_and_a_mask_show_a_part_of_the_whole_images_objects(run, tmp_path, kind):
    maps, ids = scene(kind)
    mask = np.tri(*ids.shape, 10, np.uint8)
    tifffile.imwrite(tmp_path / "mask.tif", mask)
    run(kind, maps, "--region=31:120,53:140", "--mask", tmp_path / "mask.tif", "--tile=40", "--labels", "--overlay")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / f"{RESULT}.tif"), numbered((ids * mask)[31:120, 53:140]))
    assert not tifffile.imread(tmp_path / "out/a_classified_labels.tif")[mask[31:120, 53:140] == 0].any()


@pytest.fixture
def inexact(monkeypatch):
    """Makes each tile's maps differ from its neighbours'."""
    exact = OnnxRuntime.scores

    def scores(engine, image, step):
        maps = exact(engine, image, step)
        return maps + np.random.default_rng(image.shape).normal(0, 0.3, maps.shape).astype("f4")

    monkeypatch.setattr(OnnxRuntime, "scores", scores)


def fragile_maps(kind):
    """Maps whose seeds move with the least change."""
    truth = balls((90, 110), 5, (7, 10))
    maps = maps_of(kind, truth)
    if kind == "boundary":
        maps[1] += 4 * (maps[2] > 2) * (ndimage.minimum_filter(truth, 5) == 0) * (np.arange(110) % 7 == 0)
    return maps


@pytest.mark.parametrize("kind", ["flows", "polygons", "boundary"])
def test_maps_that_differ_between_tiles_split_no_object(run, tmp_path, inexact, kind):
    maps = fragile_maps(kind)
    run(kind, maps, "--tile=37")
    ids = tifffile.imread(tmp_path / f"{RESULT}.tif")
    assert f1(ids, decoded(kind, maps), 0.75) > 0.95
    assert len(np.unique(ids)) == ids.max() + 1
    with Classifier(tmp_path / "model.h5", tile=37, device="cpu") as classifier:
        np.testing.assert_array_equal(classifier.instances(maps), ids)


@pytest.mark.parametrize("kind", ["flows", "polygons"])
def test_maps_that_differ_between_shards_split_no_object_in_a_store(run, tmp_path, inexact, kind):
    pytest.importorskip("tensorstore")
    maps = fragile_maps(kind)
    options = "--format=zarr", "--chunks=32", "--no-probabilities"
    run(kind, maps, *options, "--shard=1/2", "--tile=23")
    run(kind, maps, *options, "--shard=0/2")
    names = read_store(tmp_path / f"{RESULT}.zarr")
    assert f1(names, decoded(kind, maps), 0.75) > 0.95
    assert "1 already done" in run(kind, maps, *options).stdout


def test_stored_seams_of_version_1_join_two_blocks():
    seams = Seams()
    for name in (7, 9):
        stored = {"version": 1, "faces": [[0, 64, 0, 1, 1, 64, [0, name, 0], [10, 20, 34]]], "synonyms": []}
        assert BlockSeams.of_stored(stored, ()).stored() == stored
        seams.add(BlockSeams.of_stored(stored, ()).faces)
    assert Renaming(seams.synonyms).apply(np.uint32([0, 7, 8, 9])).tolist() == [0, 7, 8, 7]


def test_each_plane_of_a_stack_has_objects_of_its_own(run, tmp_path):
    maps, ids = scene("boundary")
    run("boundary", np.stack([maps, maps], 1), "--tile=100")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / f"{RESULT}.tif"), [ids, (ids + ids.max()) * (ids > 0)])
    assert "1 already done" in run("boundary", maps).stdout
    assert "another --min-size" in run("boundary", maps, "--min-size=3", status=1).output


@pytest.mark.parametrize("kind", ["flows", "polygons", "boundary"])
def test_resampled_objects_keep_their_size_in_any_tiles(kind):
    truth = balls((90, 100), 0, (9, 13))
    maps = maps_of(kind, truth)
    if kind == "polygons":
        maps[1:] *= 0.7  # The network measures in its own pixels.
    found = []
    for tile in (None, 47):
        with Classifier(passing_model(kind), rescale=0.7, tile=tile, device="cpu") as classifier:
            found.append(classifier.instances(maps))
    np.testing.assert_array_equal(*found, strict=True)
    assert f1(found[0], truth, 0.75) > 0.85


def test_the_overlay_outlines_the_objects_in_any_tiles(run, tmp_path):
    maps, ids = scene("boundary")
    run("boundary", maps, "--overlay", "--tile=45")
    red, _, blue = np.moveaxis(np.int16(Image.open(tmp_path / "out/a_classified_overlay.png"))[:130, :150], 2, 0)
    padded = np.pad(ids, 1, "edge")
    is_edge = np.any([np.roll(padded, step, axis) != padded for step in (1, -1) for axis in (0, 1)], 0)[1:-1, 1:-1]
    np.testing.assert_array_equal(np.sign(red - blue), np.where(is_edge, 1, -1) * (ids > 0))


def test_an_object_past_the_limit_is_an_error(run, tmp_path, monkeypatch):
    monkeypatch.setattr(margins, "MAX_MARGINS", {2: 16})
    monkeypatch.setattr(margins, "MAX_WHOLE_PIXELS", 100)
    output = run("boundary", scene("boundary")[0], "--tile=50", status=1).output
    assert "too large to finish: the limit is 16 pixels" in output
    assert not list(tmp_path.glob("out/*"))


def dots(rows, cols):
    is_dot = np.tile(np.float32([[1, 0], [0, 0]]), (rows, cols))
    return 9 * np.stack([1 - is_dot, is_dot, 0 * is_dot])


def test_the_type_grows_with_the_count_and_a_format_that_cannot_hold_it_is_refused(run, tmp_path):
    run("boundary", dots(256, 256), "--min-size=0", "--no-probabilities")
    ids = tifffile.imread(tmp_path / f"{RESULT}.tif")
    np.testing.assert_array_equal(ids[::2, ::2].ravel(), np.arange(1, 2**16 + 1, dtype="u4"), strict=True)
    output = run("boundary", None, "--min-size=0", "--no-probabilities", "--format=png", status=1).output
    assert "PNG holds ids up to 65,535, and there are 65,536 objects" in output
    assert not list(tmp_path.glob("out/*.png"))


def test_memory_does_not_grow_with_the_image(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuclassify.pipeline.run.outputs.numbered.MAX_HELD_BYTES", 2**14)
    monkeypatch.setattr("gpuclassify.pipeline.run.outputs.open_image.WHOLLY_HASHED_BYTES", 0)
    native.write(passing_model("boundary"), tmp_path / "model.h5")
    maps = maps_of("boundary", balls((100, 100), 0)).clip(0).astype("u1")
    peaks = []
    for copies in (8, 8, 80):  # The first run imports what the others need.
        tifffile.imwrite(tmp_path / "a.tif", np.tile(maps, (1, copies, 2)), imagej=True, metadata={"axes": "CYX"})
        tracemalloc.start()
        gpuclassify.classify(
            tmp_path / "a.tif", tmp_path / "model.h5", tmp_path / "out", tile=200, overwrite=True, device="cpu"
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 4 * 72 * 20_000  # Less than the further ids would take.


def test_any_model_of_classes_is_split_on_request(model):
    image = noise((40, 50))
    with Classifier(model, device="cpu") as classifier, pytest.raises(UsageError, match="instances=True"):
        classifier.instances(image)
    with Classifier(model, device="cpu", instances=True, objects="membrane", min_size=0) as classifier:
        cut = float(np.median(classifier.predict(image)[0]))
    with Classifier(model, device="cpu", instances=True, objects="membrane", min_size=0, threshold=cut) as classifier:
        np.testing.assert_array_equal(classifier.instances(image) > 0, classifier.predict(image)[0] > np.float32(cut))


@pytest.mark.parametrize("options", [{"border": "valid"}, {"symmetries": 4}])
def test_a_patch_models_objects_do_not_depend_on_tiles(model, monkeypatch, options):
    monkeypatch.setattr(margins, "FIRST_MARGINS", {"watershed": 3})
    image = noise((40, 50))
    with Classifier(model, device="cpu", **options) as classifier:
        cut = float(np.quantile(classifier.predict(image)[1], 0.7))
    found = []
    for tile in (None, 17):
        with Classifier(model, device="cpu", instances=True, threshold=cut, min_size=2, tile=tile, **options) as split:
            found.append(split.instances(image))
    assert found[0].max() > 5
    np.testing.assert_array_equal(*found, strict=True)


@pytest.mark.parametrize(
    ("options", "suffix"),
    [
        (("--format=h5",), ".h5"),
        (("--format=png",), ".png"),
        (("--format=mrc",), ".mrc"),
        (("--format=ome-tiff",), ".ome.tif"),
        (("--compress",), ".tif"),
        (("--format=zarr", "--zarr-version=3", "--chunks=32"), ".zarr"),
    ],
)
def test_every_format_holds_the_ids(run, tmp_path, options, suffix):
    pytest.importorskip("tensorstore")
    pytest.importorskip("mrcfile")
    maps, ids = scene("boundary")
    run("boundary", maps, "--no-probabilities", *options)
    with open_source(tmp_path / f"{RESULT}{suffix}", ReadOptions(), 1) as source:
        np.testing.assert_array_equal(numbered(source.read((), slice(0, 130), slice(0, 150))[0]), ids)
    assert "1 already done" in run("boundary", maps, "--no-probabilities", *options).stdout


def test_sigmoids_of_foreground_and_boundary_are_split():
    truth = balls((60, 70), 0)
    _, _, edge = maps_of("boundary", truth)
    maps = np.float32([8 * (truth > 0) - 4, 2 * edge - 4])
    with Classifier(passing_model("shape"), activation="sigmoid", objects=0, boundary=1, device="cpu") as classifier:
        assert f1(classifier.instances(maps), truth, 0.8) > 0.9


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (None, {"min_size": 3}, "--min-size needs --instances"),
        (None, {"instances": True, "stride": 2}, "--stride leaves pixels out"),
        (None, {"instances": True, "objects": 1, "boundary": 1}, "the same class"),
        (None, {"instances": True, "diameter": 20}, "--diameter does not apply to a model of classes"),
        ("flows", {"nms_threshold": 0.2}, "--nms-threshold does not apply to a Cellpose model"),
        ("flows", {"symmetries": 4}, "whose maps hold directions"),
        ("flows", {"diameter": 20, "rescale": 2}, "not both"),
        ("flows", {"diameter": 4000}, "over 32-fold"),
        ("flows", {"flow_threshold": float("nan")}, "needs a number"),
        ("flows", {"channel": "green"}, "channels have no names"),
        (None, {"channel": (0, 1)}, "channel names 2, and this model takes 1"),
        (None, {"normalize_over": "mask"}, "an array has no mask"),
        ("polygons", {"objects": 1}, "--objects does not apply to a StarDist model"),
        ("polygons", {"activation": "none"}, "--activation does not apply"),
    ],
)
def test_what_cannot_apply_is_refused(model, kind, options, words):
    with pytest.raises(GpuClassifyError, match=words):
        Classifier(passing_model(kind) if kind else model, device="cpu", **options)


def test_the_diameter_resamples_and_an_estimate_can_be_made(classify, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise((40, 50)))
    model = makers.torch_save(makers.Cellpose(diam_mean=30, diam_labels=60).tensors, tmp_path / "cyto")
    for options, rescale in (((), "1x0.5x0.5"), (("--diameter=20",), "1x1.5x1.5")):
        classify(*options, "--overwrite", inputs=["a.tif"], model=model)
        assert read_document(tmp_path / f"{RESULT}.tif", "tif")["record"]["settings"]["rescale"] == rescale
    assert "Estimate: " in classify("--estimate", inputs=["a.tif"], output="other", model=model).output
