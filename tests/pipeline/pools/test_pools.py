"""Several worker processes: one for each device, or those of a real Dask cluster on loopback."""

import json
import multiprocessing
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tifffile

from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.errors import GpuClassifyError
from gpuclassify.model.formats import native
from gpuclassify.model.network import Adaptation
from gpuclassify.model.normalization import Normalization
from gpuclassify.pipeline import resident
from gpuclassify.pipeline.run import job
from gpuclassify.pipeline.run.pools import dask_pool, dask_worker
from gpuclassify.pipeline.run.pools.pool import WorkerSetup
from tests.instances import scenes
from tests.networks import noise
from tests.pipeline import runs
from tests.reference import worst_error


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    folder = tmp_path_factory.mktemp("dask")
    # By default, the cluster drops a worker for good if it is missing 15 seconds after a death. It then may be
    # restarting from the next test's kill.
    patience = pytest.importorskip("dask").config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with (
        patience,
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            local_directory=str(folder),
            scheduler_kwargs={"dashboard": False, "scheduler_file": str(folder / "scheduler.json")},
        ) as cluster,
    ):
        cluster.file = folder / "scheduler.json"
        yield cluster


def kill_one_midway(cli, arguments, output, victim):
    def kill():
        runs.wait_until(lambda: runs.finished_parts(output))
        os.kill(victim(), signal.SIGKILL)

    with ThreadPoolExecutor(1) as thread:
        killer = thread.submit(kill)
        result = cli("classify", *arguments)
        killer.result()
    return result


def test_dask_survives_a_killed_worker(workload, cluster, cli, tmp_path):
    output, report = tmp_path / "out", tmp_path / "report.json"
    cluster.wait_for_workers(2)
    victim = cluster.workers[0].pid
    arguments = *workload.arguments(output), "--dask", cluster.file, "--report", report
    result = kill_one_midway(cli, arguments, output, lambda: victim)
    assert result.exit_code == 0, result.output
    runs.assert_same_results(output, workload.undisturbed)
    assert json.loads(report.read_text())["engine"] == "sgemm"
    runs.wait_until(lambda: getattr(cluster.workers.get(0), "pid", None) not in (None, victim))
    assert "0 done, " in cli("classify", *arguments).stdout


def test_dask_finds_the_objects_of_one_process(classify, cluster, tmp_path):
    native.write(scenes.passing_model("boundary"), tmp_path / "model.h5")
    maps = scenes.maps_of("boundary", np.tile(scenes.balls((30, 100), 0), 45))
    tifffile.imwrite(tmp_path / "in.tif", maps, imagej=True, metadata={"axes": "CYX"})
    given = {"inputs": ["in.tif"], "model": tmp_path / "model.h5"}
    classify("--format=zarr", output="alone", **given)
    classify("--format=zarr", "--dask", cluster.file, **given)
    runs.assert_same_results(tmp_path / "out", runs.results(tmp_path / "alone"))


def test_dask_shares_the_deep_blocks_of_a_volume(classify, cluster, tmp_path):
    from tests.graphs import draw

    model = draw(4, 3, levels=1, widths=(2,), channels=1, scores=2).save(tmp_path / "model.onnx")
    runs.write_stack(tmp_path / "in.tif", noise((131, 3, 300)))
    options = "--format=zarr", "--labels", "--normalize=percentile"
    given = {"inputs": ["in.tif"], "model": model}
    classify(*options, output="alone", **given)
    classify(*options, "--dask", cluster.file, **given)
    assert json.loads((tmp_path / "out/in_classified.zarr/.zattrs").read_text())["block_shape"][0] < 131
    runs.assert_same_results(tmp_path / "out", runs.results(tmp_path / "alone"))


def test_dask_workers_stop_when_the_command_dies(cluster, tmp_path, model_file):
    runs.write_stack(tmp_path / "in.tif", noise((4000, 8, 8)))
    with runs.start(
        tmp_path / "in.tif", tmp_path / "out", model_file, "--device=cpu", "--tile=2", "--dask", cluster.file
    ) as command:
        runs.wait_until(
            lambda: any(
                f"-{worker.pid}-" in path.name
                for worker in cluster.workers.values()
                for path in tmp_path.glob("out/.*")
            )
        )
        command.kill()
    runs.wait_until(lambda: not list(tmp_path.glob("out/.*")))
    assert not list(tmp_path.glob("out/*"))
    with cluster.get_client() as client:
        client.run(lambda: [each.close() for each in list(resident._kept.get(dask_worker.DaskRun, {}).values())])


def test_dask_names_a_bad_file_and_workers_let_go_of_the_engine(classify, cluster, tmp_path):
    runs.write_images(tmp_path / "in", 5)
    (tmp_path / "in/2.tif").write_text("no image")
    result = classify("--dask", cluster.scheduler_address, status=1)
    assert "4 done, 1 failed" in result.stdout
    assert "2.tif: " in result.stderr
    with cluster.get_client() as client:
        assert set(
            client.run(lambda: sum(thread.name == "gpuclassify-worker" for thread in threading.enumerate())).values()
        ) == {0}


def test_a_worker_that_cannot_stage_the_model_stops_the_run(classify, cluster, tmp_path):
    runs.write_images(tmp_path / "in", 2)
    result = classify("--dask", cluster.scheduler_address, "--device=cuda:999", status=1)
    assert "2 unfinished" in result.stdout
    assert not list(tmp_path.glob("out/*"))


def test_a_scheduler_that_is_not_there_is_an_error(classify, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(dask_pool, "CONNECT_SECONDS", 0.2)
    runs.write_images(tmp_path / "in", 1)
    assert "neither a scheduler file nor HOST:PORT" in classify("--dask", tmp_path / "none.json", status=1).stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "cannot reach" in classify("--dask", f"127.0.0.1:{deaf.getsockname()[1]}", status=1).stderr


def test_a_process_for_each_device_and_the_death_of_one(workload, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "choose_devices", lambda *_: ["cpu", "cpu"])
    output, others = tmp_path / "out", set(multiprocessing.active_children())
    arguments = workload.arguments(output)
    result = kill_one_midway(
        cli, arguments, output, lambda: (set(multiprocessing.active_children()) - others).pop().pid
    )
    assert result.exit_code == 1
    assert "the worker process for cpu died" in result.stderr
    assert "Workers: 2." in cli("classify", *arguments, "--verbose").output
    runs.assert_same_results(output, workload.undisturbed)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("pool", ["processes", "dask"])
def test_two_workers_on_one_device_are_right(classify, request, tmp_path, model, device, pool):
    images = runs.write_images(tmp_path / "in", 12)
    if pool == "dask":
        options = "--dask", request.getfixturevalue("cluster").scheduler_address, "--device", device
    else:
        options = "--workers=2", "--device", device
    summary = classify(*options, "--dtype=float32", "--precision=fp32", "--verbose").output
    assert pool == "dask" or "Workers: 2." in summary
    for number, image in enumerate(images):
        assert (
            worst_error(tifffile.imread(tmp_path / f"out/{number}_classified.tif"), runs.expected(model, image)[0])
            <= 1e-5
        )


def test_a_worker_refuses_another_version_and_another_model(model, model_file):
    setup = WorkerSetup(str(model_file), model.digest, Adaptation(Normalization()), EngineOptions("cpu"))
    setup.start().close()
    with pytest.raises(GpuClassifyError, match=r"and this command 0\.0\.1"):
        replace(setup, version="0.0.1").start()
    with pytest.raises(GpuClassifyError, match="finds another model under this name"):
        replace(setup, digest="0" * 64).start()
