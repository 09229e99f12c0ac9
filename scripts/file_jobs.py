"""The named jobs of `file_rate.py --job`, and their inputs."""

import io
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import tifffile
from harness import Measurement, measure
from PIL import Image
from scipy import ndimage

from gpuclassify import Classifier
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.read import open_channels
from gpuclassify.pipeline.run.report import limiting_stage

MEMORY_FOLDER = "/dev/shm"
THREADS = 8
COPIES = 32
FEW_PLANES = 8
COPIED_FILES = 256
WARMING_CALLS = 4
TIMED_CALLS = 5


class Job(NamedTuple):
    kind: str
    """The kind of its input: one of `TIFFS` or `CHUNKS`."""
    length: int
    """The number of files, or of planes."""
    options: str = ""
    network: str | None = None
    """One of `torch_unets.py`, in place of the model."""
    into_memory: bool = False


JOBS = {
    "plain": Job("uint8", 1024),
    "labels": Job("uint8", 1024, "--labels", into_memory=True),
    "overlay": Job("uint8", 128, "--labels --overlay --classes=all"),
    "top-k": Job("uint8", 128, "--top-k=2 --classes=all"),
    "symmetries": Job("uint8", 96, "--symmetries=8"),
    "float32": Job("float32", 512),
    "lzw": Job("lzw", 384),
    "small": Job("small", 4096),
    "zarr-flat": Job("flat", 512, "--format=zarr"),
    "zarr-cubes": Job("cubes", 128, "--format=zarr"),
    "unet2d": Job("uint8", 256, "--normalize=percentile", network="unet2d"),
    "nnunet3d": Job(
        "volume", 512, "--format=zarr --normalize=percentile --window=128 --overlap=0.5", network="nnunet3d"
    ),
}
TIFFS = {"uint8": ("uint8", 1), "float32": ("float32", 1), "lzw": ("uint16", 1), "small": ("uint8", 8)}
"""The kinds of TIFF folder: the pixel type, and what the side of the planes is divided by."""
CHUNKS = {"flat": ((1, 512, 512), 1, "lz4"), "cubes": ((64, 64, 64), 2, "zstd"), "volume": ((64, 64, 64), 0.5, "lz4")}
"""The kinds of Zarr store: the chunk shape, what the side of the planes is multiplied by, and Blosc's codec."""


@cache
def texture(side: int, dtype: str) -> np.ndarray:
    """Blobs with grain, which compress and classify more like a micrograph than noise does."""
    random = np.random.default_rng(0)
    blobs = ndimage.gaussian_filter(random.standard_normal((side, side), np.float32), 6, mode="wrap")
    image = 0.5 + 0.3 * np.tanh(2 * blobs / blobs.std()) + random.normal(0, 0.04, blobs.shape)
    return (image.clip(0, 1) * {"uint8": 255, "uint16": 4095, "float32": 1}[dtype]).astype(dtype)


def write_tiffs(folder: Path, kind: str, count: int, size: int) -> None:
    """Copies of one image, and then links to those: inputs are read from the system's cache either way."""
    dtype, shrink = TIFFS[kind]
    content = io.BytesIO()
    tifffile.imwrite(content, texture(size // shrink, dtype), compression="lzw" if kind == "lzw" else None)
    folder.mkdir()
    for number in range(count):
        if number < COPIES:
            write_synced(folder / f"{number}.tif", content.getvalue())
        else:
            (folder / f"{number}.tif").hardlink_to(folder / f"{number % COPIES}.tif")


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def store_plane(side: int, image: Path | None) -> np.ndarray:
    """An 8-bit plane: a picture repeated, or else a texture."""
    if image is None:
        return texture(side, "uint8")
    pixels = np.asarray(Image.open(image).convert("L"))
    return np.pad(pixels, (0, side), "wrap")[:side, :side]


def write_store(path: Path, kind: str, planes: int, size: int, image: Path | None = None) -> None:
    import tensorstore

    chunks, growth, codec = CHUNKS[kind]
    plane = store_plane(int(size * growth), image)
    compressor = {"id": "blosc", "cname": codec, "clevel": 5, "shuffle": -1}
    metadata = {"shape": [planes, *plane.shape], "chunks": chunks, "dtype": "|u1", "compressor": compressor}
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    store = tensorstore.open(spec, create=True).result()
    slab = np.stack([np.roll(plane, (z, 3 * z), (0, 1)) for z in range(min(planes, 64))])
    writes = [store[z : min(z + 64, planes)].write(slab[: planes - z]) for z in range(0, planes, 64)]
    for write in writes:
        write.result()


def write_linked_store(path: Path, planes: int, size: int) -> None:
    """A flat store whose later planes are links to its first, so that a long one takes no time and no room."""
    write_store(path, "flat", min(planes, COPIES), size)
    for chunk in list(path.glob("[0-9]*")):
        z, _, rest = chunk.name.partition(".")
        for other in range(int(z) + COPIES, planes, COPIES):
            (path / f"{other}.{rest}").hardlink_to(chunk)
    metadata = json.loads((path / ".zarray").read_text())
    (path / ".zarray").write_text(json.dumps(metadata | {"shape": [planes, size, size]}))


def copy_rate(source: Path, folder: Path) -> float:
    """Bytes a second of a plain copy with fsync."""
    folder.mkdir()
    paths = list(source.iterdir())[:COPIED_FILES]
    began = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(lambda path: write_synced(folder / path.name, path.read_bytes()), paths))
    seconds = time.perf_counter() - began
    shutil.rmtree(folder)
    return sum(path.stat().st_size for path in paths) / seconds


def make_input(folder: Path, kind: str, count: int, size: int, image: Path | None = None) -> Path:
    """An input in this folder. One that an earlier call has finished is kept."""
    path = folder / f"{kind}-{count}-of-{size}"
    if kind in CHUNKS:
        path = folder / f"{path.name}-{image.stem if image else 'texture'}.zarr"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            unfinished = Path(temporary, path.name)
            if kind in CHUNKS:
                write_store(unfinished, kind, count, size, image)
            else:
                write_tiffs(unfinished, kind, count, size)
            unfinished.rename(path)
    return path


def export_network(folder: Path, name: str) -> Path:
    """The ONNX file of a network of `torch_unets.py`. One that an earlier call has exported is kept."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        unfinished = path.with_stem(f"unfinished-{name}")
        subprocess.run([sys.executable, Path(__file__).with_name("torch_unets.py"), name, unfinished], check=True)
        unfinished.rename(path)
    return path


def warm(folder: Path, job: Job, model: str, size: int, options: Sequence[str], checkout: Path | None = None) -> None:
    """Fill the cache of kernels, by a run on one file or a few planes."""
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        source = make_input(Path(temporary), job.kind, FEW_PLANES if job.kind in CHUNKS else 1, size)
        measure(source, Path(temporary, "out"), model, (*job.options.split(), *options), checkout)


def describe(name: str, run: Measurement) -> str:
    report = run.report
    cause, busy = limiting_stage(report)
    card = "" if busy is None else f", card {busy:.0%} busy"
    worker = report["workers"][0]
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in report["stages"].items())
    return (
        f"{name:<11}{report['pixels_per_second'] / 1e6:8.1f} Mpx/s over {report['seconds']['work']:5.2f} s, "
        f"start-up {run.startup:.2f} s, in all {run.seconds:5.2f} s, workers {len(report['workers'])}, "
        f"peak {run.peak_bytes / 1e6:4.0f} MB, limit {cause}{card}\n"
        f"{'':11}{worker['engine']} in {worker['precision']}. Seconds over all threads: {stages}."
    )


def last_plane(output: Path) -> np.ndarray:
    """The last plane of the first input's probabilities."""
    source, _ = open_channels(min(output.glob("*_classified.*")), ReadOptions())
    with source:
        plane = tuple(side - 1 for side in source.grid.stack)
        return source.read(plane, slice(None), slice(None)).astype(int)


def run_predict(side: int, image: Path | None) -> None:
    """Time whole calls by the clock, from an array of bytes to an array of probabilities, with default options."""
    pixels = store_plane(side, image)
    seconds = []
    with Classifier("sem-myelin-unet", pixel_size=0.1) as classifier:
        for _ in range(WARMING_CALLS + TIMED_CALLS):
            began = time.perf_counter()
            classifier.predict(pixels)
            seconds.append(time.perf_counter() - began)

    rates = [pixels.size / call / 1e6 for call in seconds[WARMING_CALLS:]]
    click.echo(
        f"{'predict':<11}{statistics.median(rates):8.1f} Mpx/s on {side} x {side}, "
        f"the median of {TIMED_CALLS} calls, from {min(rates):.1f} to {max(rates):.1f}"
    )


@dataclass(frozen=True)
class Benchmark:
    """Some jobs, with the options of `file_rate.py`. Its paths are absolute, since the `peer` runs from elsewhere."""

    names: Sequence[str]
    inputs: Path
    model: str
    size: int
    scale: float
    image: Path | None
    options: Sequence[str]
    peer: Path | None

    @property
    def _checkouts(self) -> list[Path | None]:
        """None stands for this version."""
        return [None, self.peer] if self.peer else [None]

    def _model(self, job: Job) -> str:
        return str(export_network(self.inputs, job.network)) if job.network else self.model

    def _input(self, job: Job) -> Path:
        return make_input(self.inputs, job.kind, math.ceil(job.length * self.scale), self.size, self.image)

    def _warm(self, job: Job) -> None:
        for checkout in self._checkouts:
            warm(self.inputs, job, self._model(job), self.size, self.options, checkout)

    def prepare(self) -> None:
        """Make the inputs and the models, and compile the kernels, side by side."""
        jobs = [JOBS[name] for name in self.names]
        job_by_network = {job.network: job for job in reversed(jobs)}
        job_by_input = {(job.kind, math.ceil(job.length * self.scale)): job for job in jobs}
        with ThreadPoolExecutor(THREADS) as threads:
            warmed = threads.map(self._warm, job_by_network.values())
            made = threads.map(self._input, job_by_input.values())
            list(chain(warmed, made))

    def run(self, work: Path, repeats: int) -> None:
        """Run each job alone, even if another has failed."""
        failed = []
        for name in self.names:
            try:
                self._compare(name, work, repeats)
            except click.ClickException as error:
                click.echo(f"{name} failed: {error}")
                failed.append(name)
        if failed:
            raise click.ClickException(f"these jobs failed: {', '.join(failed)}")

    def _compare(self, name: str, work: Path, repeats: int) -> None:
        """Time a job, and the peer on the same job. They take turns to go first."""
        job = JOBS[name]
        source = self._input(job)
        options = (*job.options.split(), *self.options)
        rates = defaultdict(list)
        planes = {}
        for repeat in range(repeats):
            for checkout in reversed(self._checkouts) if repeat % 2 else self._checkouts:
                with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER if job.into_memory else work) as results:
                    output = Path(results, "out")
                    run = measure(source, output, self._model(job), options, checkout)
                    if self.peer:
                        planes[checkout] = last_plane(output)
                click.echo(describe("  the peer" if checkout else name, run))
                rates[checkout].append(run.report["pixels_per_second"])

        if self.peer:
            ratio = statistics.median(rates[None]) / statistics.median(rates[self.peer])
            differences = np.abs(planes[None] - planes[self.peer])
            click.echo(
                f"{name:<11}{ratio:8.3f} times the peer's rate. Of one plane, {np.count_nonzero(differences):,} values "
                f"in {differences.size:,} differ, by at most {differences.max()}."
            )
        elif name == "plain":
            click.echo(f"{'':11}A plain copy with fsync does {copy_rate(source, work / 'copy') / 1e6:.0f} MB/s.")
