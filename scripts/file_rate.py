"""Times `gpuclassify classify` from file to file, on inputs that it makes: a folder of 8-bit TIFFs, or named jobs."""

import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import tifffile
from file_jobs import JOBS, Benchmark, run_predict
from harness import PASS_ON, folder_option, measure, model_option

from gpuclassify.model.load import locate


def write_images(folder: Path, count: int, size: int) -> float:
    """Returns the disk's rate in bytes a second. No run can write its results faster."""
    folder.mkdir()
    noise = np.random.default_rng(0).integers(0, 256, size * size + count, np.uint8)

    def write(number: int) -> None:
        with (folder / f"{number}.tif").open("wb") as file:
            tifffile.imwrite(file, noise[number : number + size * size].reshape(size, size))
            file.flush()
            os.fsync(file.fileno())

    began = time.perf_counter()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, range(count)))
    return count * size * size / (time.perf_counter() - began)


def run_on_dask(work: Path, model: str, options: tuple[str, ...], workers: int, local_rate: float) -> None:
    from distributed import LocalCluster

    os.environ |= {"MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}  # See docs/scale.md.
    with LocalCluster(
        n_workers=workers,
        threads_per_worker=3,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        local_directory=str(work),
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        before = time.process_time()  # The scheduler runs in this process.
        time.sleep(1)
        idle = time.process_time() - before
        before = time.process_time()
        run = measure(work / "in", work / "dask", model, (*options, "--dask", cluster.scheduler_address))
        spent = time.process_time() - before
        tasks = cluster.scheduler.n_tasks
    click.echo(f"Dask:  {run}")
    click.echo(f"Dask holds {run.report['pixels_per_second'] / local_rate:.0%} of the local rate.")
    click.echo(f"Its scheduler used {spent:.2f} s of a core for {tasks} tasks, and {idle:.1%} of one when idle.")


def run_folder(work: Path, model: str, files: int, size: int, workers: int, options: tuple[str, ...]) -> None:
    disk = write_images(work / "in", files, size)
    click.echo(f"{files} files of {size} x {size}, written and synced at {disk / 1e6:.0f} MB/s.")
    measure(work / "in/0.tif", work / "warm", model, options)
    local = measure(work / "in", work / "local", model, options)
    click.echo(f"Local: {local}")
    shutil.rmtree(work / "local")
    if workers:
        run_on_dask(work, model, options, workers, local.report["pixels_per_second"])


@click.command(context_settings=PASS_ON)
@model_option
@folder_option
@click.option("--files", default=256, show_default=True, type=click.IntRange(min=1))
@click.option("--size", default=2048, show_default=True, type=click.IntRange(min=1), help="Each image's side.")
@click.option("--workers", default=0, help="Also run on a Dask cluster of this many workers, on loopback.")
@click.option(
    "--job", "jobs", type=click.Choice([*JOBS, "predict", "all"]), multiple=True, help="Time these jobs instead."
)
@click.option("--scale", default=1.0, show_default=True, help="Times the jobs' own numbers of files and planes.")
@click.option(
    "--image",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A micrograph to tile the jobs' Zarr inputs and arrays with. [default: a texture]",
)
@click.option(
    "--inputs",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Take the jobs' inputs and models from this folder, which --prepare has filled.",
)
@click.option("--prepare", is_flag=True, help="Only fill --inputs and the cache of kernels.")
@click.option(
    "--peer",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Also run the jobs on the version of gpuclassify in this checkout, and compare rates and pixels.",
)
@click.option("--repeats", default=1, show_default=True, type=click.IntRange(min=1), help="Of each job.")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def main(
    model: str,
    folder: str | None,
    files: int,
    size: int,
    workers: int,
    jobs: tuple[str, ...],
    scale: float,
    image: Path | None,
    inputs: Path | None,
    prepare: bool,
    peer: Path | None,
    repeats: int,
    options: tuple[str, ...],
) -> None:
    """Print start-up, and the rate after it. A run on one file warms the caches.

    OPTIONS go to `classify`. Its own --workers comes after `--`.
    The job `predict` takes neither them nor --model. It times `Classifier.predict` on twice --size.
    """
    if prepare and not (inputs and jobs):
        raise click.UsageError("--prepare needs --inputs and --job")

    with tempfile.TemporaryDirectory(dir=folder) as name:
        work = Path(name).absolute()
        if not jobs:
            run_folder(work, model, files, size, workers, options)
            return

        names = [job for job in JOBS if job in jobs or "all" in jobs]
        model = str(locate(model).absolute())
        benchmark = Benchmark(names, inputs or work, model, size, scale, image, options, peer)
        if prepare or not inputs:
            benchmark.inputs.mkdir(parents=True, exist_ok=True)
            benchmark.prepare()
        if prepare:
            return
        benchmark.run(work, repeats)

    if {"predict", "all"} & set(jobs):  # Last, since this process then holds a part of the card.
        run_predict(2 * size, image)


if __name__ == "__main__":
    main()
