"""`--estimate`. Its clock here counts the pixels that the network takes in, so no real time is judged."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

import gpuclassify
from gpuclassify.engines.base.host import HostEngine
from gpuclassify.model.formats import native
from gpuclassify.pipeline.run import job
from gpuclassify.pipeline.run.cost import estimate
from gpuclassify.pipeline.run.cost.sample import Sampler
from gpuclassify.pipeline.tiles.sizing import TileLimits
from gpuclassify.pipeline.tiles.statistics.population import Population
from tests.networks import noise, small_model
from tests.pipeline.runs import expected, write_images, write_stack
from tests.pipeline.tiles.stand_in import UNet, standing_in
from tests.reference import worst_error
from tests.slides import makers

ROOMY = TileLimits(fits=lambda shape: True, patch_side=1024, on_card=False, host_bytes=2**30)


@pytest.fixture
def clock(monkeypatch):
    """A second passes for each `clock.rate` pixels."""
    counts, engine_run = [], HostEngine.run
    clock = SimpleNamespace(perf_counter=lambda: sum(counts) / clock.rate, rate=10_000)

    def counting(self, tile, request):
        is_patch = self.model.footprint.tiling == "windows"
        counts.append(
            sum(
                (one.target if is_patch else one.source).pixels for pass_group in tile.pass_groups for one in pass_group
            )
        )
        return engine_run(self, tile, request)

    monkeypatch.setattr(HostEngine, "run", counting)
    monkeypatch.setattr(estimate, "time", clock)
    monkeypatch.setattr(estimate, "OPENING_SHARE", 1e9)
    return clock


def compare(classify, tmp_path, clock, *options, **how):
    """The estimate, which leaves nothing behind and is close to the real run."""
    before = sorted(tmp_path.rglob("*"))
    found = json.loads(classify("--estimate", "--json", *options, output="out/deep", **how).stdout)["estimate"]
    assert sorted(tmp_path.rglob("*")) == before
    began = clock.perf_counter()
    classify(*options, output="out/deep", **how)
    seconds = clock.perf_counter() - began
    assert found["sample_seconds"] < seconds / 2
    assert found["seconds"] == pytest.approx(seconds, rel=0.3)
    written = sum(path.stat().st_size for path in tmp_path.glob("out/**/*") if path.is_file())
    assert found["bytes"] == pytest.approx(written, rel=0.3)
    return found


def half_blank(shape):
    """Its first planes compress far better than the rest."""
    stack = noise(shape)
    stack[: len(stack) // 2] = 0
    return stack


@pytest.mark.parametrize("options", [(), ("--compress", "--labels", "--overlay")])
def test_a_folder(classify, tmp_path, clock, options):
    (tmp_path / "in").mkdir()
    for number, image in enumerate(half_blank((40, 64, 64))):
        tifffile.imwrite(tmp_path / f"in/{number}.tif", image)
    clock.rate = 7000
    found = compare(classify, tmp_path, clock, *options)
    assert [found.pop(key) for key in ("workers", "device", "engine", "precision")] == [1, "cpu", "dense", "fp32"]
    assert set(found) == {"seconds", "startup_seconds", "bytes", "pixels_per_second", "sample_pixels", "sample_seconds"}


@pytest.mark.parametrize("format", ["zarr", "ome-tiff"])
def test_one_stack(classify, tmp_path, clock, format):
    pytest.importorskip("tensorstore")
    write_stack(tmp_path / "in.tif", half_blank((20, 128, 128)))
    clock.rate = 20_000
    compare(classify, tmp_path, clock, f"--format={format}", "--dtype=uint16", inputs=["in.tif"])


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        (("--patches", "--mask=tissue", "--region=100:,60:"), 8),
        (("--patches", "--overlay"), 20),
        (("--stride=4",), 500),
    ],
)
def test_a_slide_at_a_working_size(classify, tmp_path, clock, options, rate):
    pixels, _ = makers.stained(800, 1120)
    slide = makers.svs(tmp_path / "a.svs", pixels, makers.halved(pixels), mpp=0.25)
    clock.rate = rate
    native.write(small_model(window=16), tmp_path / "model.h5")
    compare(classify, tmp_path, clock, "--working-size=0.5", *options, inputs=[slide], model=tmp_path / "model.h5")


@pytest.mark.parametrize("options", [(), ("--window=8x16x16",)])
def test_a_volumes_halos_and_windows_are_counted(classify, tmp_path, clock, monkeypatch, options):
    model = UNet((2, 2, 2), norm=bool(options)).model()
    monkeypatch.setattr(job, "load_model", lambda *_: model)
    write_stack(tmp_path / "in.tif", noise((24, 48, 48)))
    clock.rate = 3000
    with standing_in():
        compare(classify, tmp_path, clock, "--tile=16", *options, inputs=["in.tif"])


@pytest.mark.parametrize("planes", ["23:", "10:14"])
def test_a_thin_region_of_a_volume_counts_the_planes_around_it(classify, tmp_path, clock, monkeypatch, planes):
    model = UNet((2, 2, 2)).model()
    monkeypatch.setattr(job, "load_model", lambda *_: model)
    write_stack(tmp_path / "in.tif", noise((24, 96, 96)))
    clock.rate = 3000
    with standing_in():
        compare(classify, tmp_path, clock, "--tile=32", f"--region={planes},:,:", inputs=["in.tif"])


@pytest.mark.parametrize(("untied", "halo"), [(False, 4), (True, 0)])
def test_a_piece_of_a_dense_chain_counts_half_its_halo(tmp_path, untied, halo):
    native.write(model := small_model(untied=untied), tmp_path / "model.h5")
    tifffile.imwrite(tmp_path / "in.tif", noise((1024, 1024)))
    run = job.Run(tmp_path / "model.h5", {"device": "cpu"})
    run.plan_folder([tmp_path / "in.tif"], tmp_path / "out")
    (piece,) = Sampler(list(run.preview()), model, ROOMY).draw(1, 1, tmp_path / "out")
    rows, cols = (part.stop - part.start + halo for part in piece.unit.settings.covering.region)
    assert piece.worth == pytest.approx(rows * cols * (1024 / (1024 + halo)) ** 2)


@pytest.mark.parametrize(("on_gpu", "windows"), [(False, 6 * 7 * 7), (True, 6 * 5 * 5)])
def test_a_card_runs_the_windows_between_a_layers_tiles_once(tmp_path, monkeypatch, on_gpu, windows):
    """Five windows lie along each axis. One crosses from tile to tile along z, and two along y and x."""
    model = UNet((2, 2, 2), norm=True).model(window=(8, 16, 16))
    monkeypatch.setattr(job, "load_model", lambda *_: model)
    write_stack(tmp_path / "in.tif", noise((24, 48, 48)))
    run = job.Run("sem-myelin", {"device": "cpu", "tile": 16})
    run.plan_folder([tmp_path / "in.tif"], tmp_path / "out")
    (piece,) = Sampler(list(run.preview()), model, ROOMY._replace(on_card=on_gpu)).draw(1, 1, tmp_path / "out")
    assert piece.worth == pytest.approx(24 * 48 * 48 / windows)


def test_a_cutout_is_classified_where_it_lies_and_measures_only_itself(tmp_path, monkeypatch):
    model, stack, mask = small_model(untied=True), noise((3, 90, 100)), noise((3, 90, 100), seed=1) > 100
    native.write(model, tmp_path / "model.h5")
    write_stack(tmp_path / "in.tif", stack), write_stack(tmp_path / "mask.tif", mask.astype(np.uint8))
    options = {"device": "cpu", "dtype": "float32", "stride": 2, "region": "1:,5:,7:", "mask": tmp_path / "mask.tif"}
    run = job.Run(tmp_path / "model.h5", options | {"tile": 8})
    run.plan_folder([tmp_path / "in.tif"], tmp_path / "out")
    pieces = Sampler(list(run.preview()), model, ROOMY).draw(1500, 3, tmp_path / "out")
    run._units = [replace(piece.unit, item=replace(piece.unit.item, number=n)) for n, piece in enumerate(pieces)]
    measured, read = [], Population.read
    monkeypatch.setattr(Population, "read", lambda self, part: measured.append(part.pixels) or read(self, part))
    assert run.execute()["counts"]["done"] == len(pieces) > 2
    assert 0 < max(measured) < stack[0].size / 3
    for piece in pieces:
        planes, rows, cols = piece.unit.settings.covering.region
        assert planes.start >= 1 and rows.start % 2 == cols.start % 2 == 1
        wanted = expected(model, stack[planes.start, rows, cols])[0] * mask[planes.start, rows, cols]
        assert worst_error(tifffile.imread(piece.unit.item.outputs[0]).squeeze(), wanted[::2, ::2]) <= 1e-5


def test_only_what_is_left_takes_time_and_results_are_not_touched(classify, tmp_path, clock, model_file):
    write_images(tmp_path / "in", 3)
    clock.rate = 72
    gpuclassify.classify(tmp_path / "in/0.tif", model_file, tmp_path / "out", device="cpu")
    before = (tmp_path / "out/0_classified.tif").stat()
    assert "\nEstimate: 0:00:20 after " in classify("--estimate", "--report", tmp_path / "out/report.json").stdout
    assert "\nEstimate: 0:00:30 after " in classify("--dry-run", "--estimate", "--overwrite").stdout
    assert [path.stat().st_ctime_ns for path in (tmp_path / "out").iterdir()] == [before.st_ctime_ns]
    assert "Estimate" not in classify("--estimate", inputs=["in/0.tif"]).stdout


def test_worker_processes_take_cutouts(classify, tmp_path):
    pytest.importorskip("tensorstore")
    write_stack(tmp_path / "in.tif", noise((12, 100, 100)))
    result = classify("--estimate", "--json", "--workers=2", "--format=zarr", inputs=["in.tif"])
    assert json.loads(result.stdout)["estimate"]["workers"] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["in.tif"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_estimate_that_is_cut_short_leaves_nothing(classify, tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    write_images(tmp_path / "in", 1)
    monkeypatch.setattr(*((HostEngine, "run") if error is MemoryError else (estimate.Estimator, "_weigh")), fail)
    messages = classify("--estimate", status=1).stderr
    assert error is KeyboardInterrupt or "0.tif: out of memory" in messages
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_dask_is_refused(classify, tmp_path):
    write_images(tmp_path / "in", 1)
    assert "leave out --dask" in classify("--estimate", "--dask", tmp_path / "scheduler.json", status=2).stderr
