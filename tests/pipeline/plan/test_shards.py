"""How work is split, and the reports that put it together again."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from gpuclassify.engines import choose
from gpuclassify.errors import UsageError
from gpuclassify.pipeline.run.outputs import store_parts
from gpuclassify.pipeline.run.plan.shards import Shard, own_blocks, parse_shard
from gpuclassify.pipeline.run.plan.work import Item
from gpuclassify.pipeline.run.pools.worker_count import choose_devices
from tests.pipeline.runs import write_images

STORED = Path(__file__).parents[1] / "stored"
ARRAY = {"SLURM_ARRAY_TASK_ID": "7", "SLURM_ARRAY_TASK_COUNT": "4", "SLURM_ARRAY_TASK_MIN": "5"}
BATCH = {"ENVIRONMENT": "BATCH", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}
STEP = {**BATCH, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "6", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
MPI = {"OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}


@pytest.mark.parametrize(
    ("environment", "shard"),
    [
        (ARRAY, Shard(2, 4)),
        ({**ARRAY, "SLURM_ARRAY_TASK_STEP": "2", "SLURM_ARRAY_TASK_MAX": "11"}, Shard(1, 4)),
        (BATCH, Shard(0, 1)),
        (ARRAY | BATCH, Shard(2, 4)),
        (STEP, Shard(5, 6, 1)),
        (ARRAY | STEP, Shard(17, 24, 1)),
        (BATCH | MPI, Shard(9, 16, 1)),
        (STEP | {"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0"}, Shard(2, 4, 0)),
        (STEP | {"PMI_RANK": "5", "PMI_SIZE": "6"}, Shard(5, 6, 1)),
        (STEP | {"PMIX_RANK": "5", "PMIX_NAMESPACE": "slurm.pmix.9.0"}, Shard(5, 6, 1)),
        (ARRAY | BATCH | {"SLURM_STEP_ID": "-5"}, Shard(2, 4)),
        (BATCH | {"SLURM_STEP_ID": "4294967290"}, Shard(0, 1)),
        (STEP | {"SLURM_PROCID": "0", "SLURM_GTIDS": "0", "SLURM_STEP_TASKS_PER_NODE": "3(x2)"}, Shard(0, 1)),
        (STEP | {"SLURM_PROCID": "0", "SLURM_GTIDS": "0", "SLURM_STEP_TASKS_PER_NODE": "1(x6)"}, Shard(0, 6, 1)),
    ],
)
def test_auto_reads_the_launcher(environment, shard):
    assert parse_shard("auto", environment) == shard


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {**ARRAY, "SLURM_ARRAY_TASK_MAX": "30"},
        {**MPI, "OMPI_COMM_WORLD_SIZE": "x"},
        STEP | {"SLURM_PTY_PORT": "1"},
        STEP | {"PMIX_RANK": "2"},
        STEP | {"MPI_LOCALRANKID": "1"},
        STEP | {"PMI_RANK": "1"},
    ],
)
def test_auto_never_guesses(environment):
    with pytest.raises(UsageError, match="give --shard I/N"):
        parse_shard("auto", environment)


def test_the_local_rank_chooses_the_gpu(monkeypatch):
    monkeypatch.setattr(choose, "gpu_count", lambda: 4)
    assert choose_devices("auto", 6) == ["cuda:2"]
    assert choose_devices("cuda:1", 6) == ["cuda:1"]
    assert choose_devices("all", None) == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]


@pytest.mark.parametrize("seed", range(5))
def test_files_and_blocks_are_dealt_once_and_evenly(seed):
    rng = np.random.default_rng(seed)
    count, planes = int(rng.integers(2, 12)), 7**seed
    items = [Item(n, Path(f"{n}"), (), "tif", int(work)) for n, work in enumerate(rng.integers(1, 100, 200))]
    shares = [store_parts.share(items, Shard(number, count)) for number in range(count)]
    assert sorted(item.number for share in shares for item in share) == list(range(200))
    assert np.ptp([sum(item.work for item in share) for share in shares]) < 100
    sizes = np.tile([2048 * 2048, 2048 * 50, 50 * 2048, 50 * 50], planes)
    owned = np.array([own_blocks(sizes, Shard(number, count), seed) for number in range(count)])
    assert (owned.sum(0) == 1).all()
    assert np.ptp(owned @ sizes) <= max(2 * sizes[0], sizes.sum() / count / 8)


def test_a_million_blocks_are_planned_in_little_memory(classify, tmp_path):
    tensorstore = pytest.importorskip("tensorstore")
    metadata = {"shape": [100, 204_800, 204_800], "chunks": [1, 512, 512], "dtype": "|u1"}
    store = {"driver": "file", "path": str(tmp_path / "in.zarr")}
    tensorstore.open({"driver": "zarr", "kvstore": store, "metadata": metadata}, create=True).result()
    tracemalloc.start()
    try:
        plan = classify("--dry-run", "--format=zarr", "--axes=ZYX", "--shard=1/4", inputs=["in.zarr"]).stdout
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert int(plan.split("Pixels: ")[1].split()[0].replace(",", "")) == pytest.approx(250_000 * 2048**2, rel=0.02)


def test_the_report_times_each_image_and_stage(classify, tmp_path, model):
    write_images(tmp_path / "in", 3)
    summary = classify("--report", tmp_path / "new/report.json").stdout
    report = json.loads((tmp_path / "new/report.json").read_text())
    assert (report["version"], report["engine"], report["precision"]) == (1, "dense", "fp32")
    assert report["model"]["sha256"] == model.digest
    assert report["versions"]["numpy"] == np.__version__
    assert [(Path(image["input"]).name, image["pixels"]) for image in report["images"]] == [
        (f"{n}.tif", 720) for n in range(3)
    ]
    assert report["pixels_per_second"] == pytest.approx(2160 / report["seconds"]["work"])
    for stage in ("open", "read", "normalise", "classify", "write"):
        assert report["stages"][stage] == pytest.approx(sum(image["stages"][stage] for image in report["images"]))
    assert "2.16 kpx in " in summary


def test_merging_names_what_is_missing(classify, cli, tmp_path):
    write_images(tmp_path / "in", 6)
    broken = tmp_path / "in/0.tif"
    whole = broken.read_bytes()
    broken.write_bytes(bytes(len(whole)))
    for shard in range(2):
        classify(f"--shard={shard}/3", "--report", tmp_path / "{shard}.json", status=int(shard == 0))
    result = cli("merge-reports", "--json", *tmp_path.glob("*.json"))
    assert result.exit_code == 1
    assert json.loads(result.stdout)["missing"] == {"shards": [2], "inputs": [str(broken)], "unreported_inputs": 2}
    assert "no report from shard 2" in result.stderr
    assert f"Error: {broken}: " in result.stderr
    broken.write_bytes(whole)
    for shard in (0, 2):
        classify(f"--shard={shard}/3", "--report", tmp_path / "again{shard}.json")
    result = cli("merge-reports", *tmp_path.glob("*.json"))
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, "6 inputs: 5 done, 1 already done.")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"version": 2}, "version 2, not 1: update gpuclassify"),
        ({"format": None}, "is not a report"),
        ({"images": [{}]}, "is a damaged report"),
        ({"settings": {}}, "is of another run"),
    ],
)
def test_a_report_of_version_1_is_read_and_others_refused(cli, tmp_path, change, words):
    first = shutil.copy(STORED / "report_version1.json", tmp_path)
    (tmp_path / "second.json").write_text(json.dumps(json.loads(Path(first).read_text()) | change), encoding="utf-16")
    result = cli("merge-reports", first, tmp_path / "second.json")
    assert result.exit_code == bool(words)
    assert (words or "1 input: 1 done.\n20 px in") in result.output


def test_the_summary_lists_stages_in_the_order_of_the_work(cli, tmp_path):
    report = json.loads((STORED / "report_version1.json").read_text())
    (tmp_path / "sorted.json").write_text(json.dumps(report, sort_keys=True))
    summary = cli("merge-reports", tmp_path / "sorted.json", "--verbose").stderr
    assert "open 0.06, read 0.00, normalise 0.00, classify 0.01, write 0.00." in summary
