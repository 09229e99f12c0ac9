"""How many workers a run takes, and the memory that they keep to."""

import json
import multiprocessing
import threading
import time
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile

import gpuclassify
from gpuclassify.engines import choose
from gpuclassify.gpu.cards import Card
from gpuclassify.images.base import chunk_cache
from gpuclassify.images.readers.tiff import jpeg_tiles
from gpuclassify.model.formats import native
from gpuclassify.pipeline.run import job
from gpuclassify.pipeline.run.outputs.block_order import BlockOrder
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.run.outputs.store_parts import split_store
from gpuclassify.pipeline.run.outputs.writers import FileWriter
from gpuclassify.pipeline.run.pools import process_pool, task, worker, worker_count
from gpuclassify.pipeline.run.pools.worker_count import WorkerCount
from tests.networks import noise, small_model
from tests.pipeline import runs


@pytest.fixture
def large_machine(monkeypatch):
    monkeypatch.setattr(chunk_cache, "_share", chunk_cache._share)  # Counting sets it.
    monkeypatch.setattr(worker_count, "find_card", lambda _: Card(0, "card", 90, 132, 0))
    monkeypatch.setattr(worker_count, "total_bytes", lambda _: 80 * 2**30)
    monkeypatch.setattr(worker_count, "usable_cores", lambda: 16)
    monkeypatch.setattr(worker_count, "host_memory", lambda: 128e9)


@pytest.fixture
def count_for(tmp_path, model_file, large_machine):
    """Of a run over one image many times."""

    def of(files, workers=None, memory=4e9, **options):
        runs.write_images(tmp_path / "in", 1, (256, 256))
        run = job.Run(model_file, options)
        run.plan_folder([tmp_path / "in"], tmp_path / "out")
        return worker_count.count_workers(
            run._units * files, run._model, run._engine, [run._engine.device], workers, memory
        )

    return of


def test_auto_goes_by_the_work_the_cores_and_the_card(count_for, monkeypatch):
    assert (count_for(1).max_workers, count_for(50).initial_workers, count_for(5000, device="cpu").max_workers) == (
        1,
        1,
        1,
    )
    assert count_for(50).max_workers == count_for(5000).initial_workers > 4
    monkeypatch.setattr(worker_count, "usable_cores", lambda: 6)
    assert count_for(5000).initial_workers == 3
    monkeypatch.setattr(worker_count, "total_bytes", lambda _: 8 * 2**30)
    assert count_for(5000).initial_workers == 2
    monkeypatch.setattr(worker_count, "CARD_FLOPS", 1e9)
    assert count_for(5000).initial_workers == 1


@pytest.mark.parametrize(("memory", "group"), [(1.5e9, 128e9), (4e9, 128e9), (4e9, 2e9), (64e9, 8e9)])
@pytest.mark.parametrize("workers", [None, 99])
def test_all_workers_fit_the_bound_and_the_control_group(count_for, monkeypatch, caplog, memory, group, workers):
    monkeypatch.setattr(worker_count, "host_memory", lambda: group)
    counted = count_for(5000, workers, memory)
    assert counted.max_workers > 1
    for count in range(2, counted.max_workers + 1):
        assert count * (counted.process_bytes + counted.cache_bytes + counted.pixel_bytes(count)) <= min(memory, group)
    assert (f"--workers is cut to {counted.max_workers}" in caplog.text) == bool(workers)


def test_four_workers_follow_columns_of_cubes_within_the_default_memory(tmp_path, large_machine):
    pytest.importorskip("tensorstore")
    array = {"shape": [128, 4096, 4096], "chunks": [64, 64, 64], "dtype": "|u1", "order": "C", "zarr_format": 2}
    (tmp_path / "a.zarr").mkdir()
    (tmp_path / "a.zarr/.zarray").write_text(json.dumps(array | dict.fromkeys(("compressor", "filters", "fill_value"))))
    run = job.Run("sem-myelin", {"format": "zarr", "classes": [0]})
    run.plan_folder([tmp_path / "a.zarr"], tmp_path / "out")
    counted = worker_count.count_workers(run._units, run._model, run._engine, ["cuda"], None, 4e9)
    assert counted.initial_workers == 4

    chunk_cache.set_share(counted.cache_bytes)
    with OpenImage(run._units[0], run._model) as image:
        order = BlockOrder(image.source, image.geometry, image.blocks)
        assert order.has_planes_by_columns and not order.borrowed_bytes
        assert image.source.chunk_cache.decodings((2100, 2100)) == 1


@pytest.mark.parametrize(
    ("parameters", "workers"), [(24e6, 2), (86e6, 2), (303e6, 1)], ids=["resnet", "vit-b", "vit-l"]
)
def test_workers_on_slides_each_have_room_for_ten_threads(parameters, workers, tmp_path, large_machine, monkeypatch):
    monkeypatch.setattr(jpeg_tiles, "MIN_PIXELS", 0)
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((3600, 3600, 3), "u1"), tile=(240, 240), compression="jpeg")
    native.write(small_model(untied=True, window=224, channels=3), tmp_path / "model.h5")
    run = job.Run(tmp_path / "model.h5", {"patches": True})
    run.plan_folder([tmp_path / "a.tif"], tmp_path / "out")
    monkeypatch.setattr(type(run._model.body), "parameters", int(parameters))

    counted = worker_count.count_workers(run._units * 16, run._model, run._engine, ["auto"], None, 4e9)
    assert counted.max_workers == workers
    assert counted.pixel_bytes(workers) >= worker_count.SLIDE_PIXEL_BYTES


def test_more_join_only_where_the_card_waits_and_the_run_is_long():
    auto = WorkerCount(4e9, 0, is_auto=True, max_workers=6)
    assert [auto.wanted(2, *load) for load in ((0.5, 60), (0.01, 60), (0.9, 60), (0.5, 1), (0, 60))] == [4, 6, 2, 2, 2]
    assert replace(auto, is_auto=False).wanted(2, 0.5, 60) == 2


@pytest.mark.parametrize("can_start", [True, False])
def test_a_worker_joins_a_slow_run_or_is_done_without(classify, tmp_path, monkeypatch, can_start):
    """This process crawls until the other has been heard from."""
    runs.write_images(tmp_path / "in", 100, (9, 9))
    classify(output="alone")
    heard, open_engine, take, start = threading.Event(), choose.open_engine, job.Tally.take, task.Task.start

    def as_card(*arguments):
        engine = open_engine(*arguments)
        engine.info, engine.concurrency = replace(engine.info, driver="stand-in"), 1
        return engine

    def listen(tally, event):
        take(tally, event)
        if len(tally.workers) > 1 or "without it" in getattr(event, "text", ""):
            heard.set()

    monkeypatch.setattr(choose, "open_engine", as_card)
    monkeypatch.setattr(job.Tally, "take", listen)
    monkeypatch.setattr(task.Task, "start", lambda self: (heard.wait(0.3), start(self)))
    monkeypatch.setattr(job, "count_workers", lambda *_: WorkerCount(4e9, 0, is_auto=True, max_workers=2))
    monkeypatch.setattr(worker, "GPU_SPARE_THREADS", 0)
    monkeypatch.setattr(process_pool, "WATCH_SECONDS", 0.3)
    if not can_start:
        monkeypatch.setattr(job, "WorkerSetup", lambda name, *rest, setup=job.WorkerSetup: setup(name + "?", *rest))
    result = classify("--report", tmp_path / "report.json")
    assert len(json.loads((tmp_path / "report.json").read_text())["workers"]) == 1 + can_start
    assert ("goes on without it" in result.stderr) != can_start
    runs.assert_same_results(tmp_path / "out", runs.results(tmp_path / "alone"))


def test_a_worker_keeps_its_feeders_until_the_others_work():
    engine = Mock(concurrency=4, info=Mock(driver="stand-in"))
    lone, feeders = worker.Worker(engine, 10**9), []
    for working in (1, 2, 5):
        lone.share(worker.DeviceShare(10**8, 5, working))
        feeders.append(lone._feeders)
    lone.close()
    assert feeders == [12, 10, 4]
    engine.share.assert_called_with(5)


def test_python_spawns_nothing_unasked_and_nonsense_is_refused(classify, tmp_path, model_file, monkeypatch):
    runs.write_images(tmp_path / "in", 2)
    monkeypatch.setattr(multiprocessing, "get_context", None)
    monkeypatch.setattr(worker_count, "_hardware_limit", lambda *_: 2)
    monkeypatch.setattr(worker_count, "WORTHWHILE_SECONDS", 1e-9)
    assert len(gpuclassify.classify(tmp_path / "in", model_file, tmp_path / "out", device="cpu")["workers"]) == 1
    for option in ("--workers=0", "--workers=many", "--workers=1.5", "--memory=0", "--memory=nan", "--memory=4G"):
        assert option.partition("=")[0] in classify(option, status=2).stderr
    assert "more Dask workers" in classify("--workers=2", "--dask=scheduler.json", status=2).stderr


def test_tiles_wait_for_room(classify, tmp_path, monkeypatch):
    runs.write_stack(tmp_path / "in.tif", noise((8, 20, 20)))
    in_hand, counts, write = [], [], FileWriter.write

    def slowly(*arguments):
        in_hand.append(None)
        time.sleep(0.01)
        counts.append(len(in_hand))
        in_hand.pop()
        write(*arguments)

    monkeypatch.setattr(FileWriter, "write", slowly)
    monkeypatch.setattr(WorkerCount, "pixel_bytes", lambda *_: 10_000)
    classify("--tile=20", inputs=["in.tif"])
    assert counts == [1] * 8


def test_files_that_wait_for_the_disk_hold_no_feeder_up(classify, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # So that there are two feeders.
    runs.write_images(tmp_path / "in", 6)
    all_classified, finish = threading.Barrier(6, timeout=30), FileWriter.finish
    monkeypatch.setattr(FileWriter, "finish", lambda self: (all_classified.wait(), finish(self))[1])
    assert "6 done" in classify().stdout


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [0, 3]), ({"normalize_over": "volume"}, [0]), ({"normalize": "none"}, [])]
)
def test_one_block_of_what_is_measured_together_goes_first(tmp_path, model_file, options, expected):
    pytest.importorskip("tensorstore")
    runs.write_stack(tmp_path / "in.tif", noise((2, 9, 5000)))
    run = job.Run(model_file, {"format": "zarr", **options})
    run.plan_folder([tmp_path / "in.tif"], tmp_path / "out")
    first, others, _, _ = split_store(run._units[0], run._model, 2)
    assert [int(*unit.blocks) for unit in first] == expected
    assert sorted(block for unit in first + others for block in unit.blocks) == list(range(6))
