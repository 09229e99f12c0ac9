"""Which devices work, how many workers each gets, and how much memory each of those."""

import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gpuclassify.engines import choose
from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.engines.cpu.machine import host_memory, usable_cores
from gpuclassify.errors import DeviceError, UsageError
from gpuclassify.gpu.cards import total_bytes
from gpuclassify.gpu.open import find_card
from gpuclassify.images.base import chunk_cache
from gpuclassify.images.base.source import Source
from gpuclassify.model.network import Model
from gpuclassify.model.onnx.large import MAX_PLAIN_VALUES
from gpuclassify.pipeline.run.outputs.block_order import BlockOrder
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.run.plan.identity import UNREAD
from gpuclassify.pipeline.run.plan.work import Unit, UnitKind
from gpuclassify.pipeline.run.pools.task import resident_bytes, storing_bytes

log = logging.getLogger(__name__)

PROCESS_BYTES = 400 * 10**6
"""An interpreter with its libraries and a CUDA context, before any weights or pixels."""
WEIGHT_COPIES = 3
"""A worker holds the weights as read, as arranged and as packed."""
CARD_WEIGHT_COPIES = 2.2
"""With a card, the packed ones lie there."""
LARGE_WEIGHT_COPIES = 1.3
"""A large network's weights go to a card one by one."""
MIN_PIXEL_BYTES = 50 * 10**6
USUAL_PIXEL_BYTES = 200 * 10**6
SLIDE_PIXEL_BYTES = 650 * 10**6
"""With this much, ten threads can read a slide's patches at once."""
MIN_CACHE_BYTES = 32 * 10**6
PLANES_IN_MEMORY = 12
"""A worker does with less than the usual memory for pixels if that holds so many planes, or a store's blocks."""
CACHE_SHARE = 1 / 8
"""The share of a device's host memory that a worker's cache of decoded chunks may take."""
GROUP_SHARE = 0.8
"""The share of the machine's or control group's memory for workers. The rest is for files on their way to disk."""

MAX_WORKERS = 8
CORES_PER_WORKER = 2
CARD_BYTES = {"windows": 4 * 2**30, "tiles": 16 * 2**30, "blended": math.inf}
"""The card's memory for each worker, by the model's tiling. Blended windows overlap, which keeps a card busy."""

# What the host's part of the work takes one worker.
FILE_SECONDS = 0.0017
"""The time for each file that is read or written."""
BYTES_PER_SECOND = 7e9
BLOCK_SECONDS = 0.008
"""The time for each block of a store."""
MEASURING_SECONDS = 0.002
"""The time for the statistics of each block's pixels."""
PATCH_SECONDS = 1.3e-9
"""The time for each pixel of a slide's patches. Threads decode them side by side, so that is not counted."""
OVERLAY_SECONDS = 2e-8
"""The time for each pixel of an overlay."""
NAMING_SECONDS = 1e-8
"""The time for each pixel of instances."""

CARD_FLOPS = 5e14
"""The speed of a fast card. With a slower one, some workers are needless."""
WORTHWHILE_SECONDS = 0.4
"""The least work for which a worker is started with the run."""
JOINING_SECONDS = 2.0
"""How long a worker takes to join later."""
HEADROOM = 1.6
"""A factor on the workers needed: they slow each other down, and some hosts are much slower than the one timed."""
BUSY_SHARE = 0.75
"""A device that works for this share of the time is what limits a run."""


@dataclass(frozen=True)
class WorkerCount:
    """How many workers each device gets, and how they divide its share of the host's memory."""

    memory_bytes: float
    process_bytes: int
    is_auto: bool = False
    initial_workers: int = 1
    max_workers: int = 1
    useful_cache_bytes: float = math.inf

    @property
    def cache_bytes(self) -> int:
        """Each worker's memory for decoded chunks."""
        return int(min(self.useful_cache_bytes, CACHE_SHARE * self.memory_bytes))

    def pixel_bytes(self, workers: int) -> int:
        """The memory for tiles that each of so many workers has. A lone worker's does not depend on the inputs."""
        cache_bytes = self.cache_bytes if workers > 1 else CACHE_SHARE * self.memory_bytes
        free_bytes = self.memory_bytes / workers - self.process_bytes - cache_bytes
        return int(max(free_bytes, MIN_PIXEL_BYTES))

    def wanted(self, workers: int, busy_share: float, seconds_left: float) -> int:
        """How many workers there should be, given the share of the time that so many keep their device busy."""
        device_waits = 0 < busy_share < BUSY_SHARE
        if not self.is_auto or not device_waits or seconds_left < 2 * JOINING_SECONDS:
            return workers
        return min(math.ceil(workers / busy_share), self.max_workers)


@dataclass(frozen=True)
class Workload:
    """A run's size, judged by the header of its largest input."""

    host_seconds: float = 0
    card_seconds: float = math.inf
    pixel_bytes: int = USUAL_PIXEL_BYTES
    """The memory for pixels that a worker cannot do without."""
    useful_cache_bytes: float = math.inf


def choose_devices(device: str, local_rank: int | None) -> list[str]:
    """The devices that `--device` stands for on this machine."""
    if device == "all":
        return [f"cuda:{number}" for number in range(choose.gpu_count())] or ["cuda"]  # That one says what is amiss.
    if device in ("auto", "cuda") and local_rank is not None and (count := choose.gpu_count()) > 1:
        return [f"cuda:{local_rank % count}"]
    return [device]


def parse_workers(value: object) -> int | None:
    """Read `--workers`. None stands for `auto`."""
    if not re.fullmatch("auto|[1-9][0-9]{0,3}", str(value)):
        raise UsageError(f"--workers {value!r} is not auto or a number from 1 to 9999")
    return None if value == "auto" else int(str(value))


def process_bytes(model: Model, on_card: bool = False) -> int:
    """A worker's memory before any pixels."""
    parameters = model.body.parameters
    card_copies = LARGE_WEIGHT_COPIES if parameters > MAX_PLAIN_VALUES else CARD_WEIGHT_COPIES
    copies = card_copies if on_card else WEIGHT_COPIES
    return PROCESS_BYTES + int(copies * 4 * parameters * max(len(model.body.folds), 1))


def count_workers(
    units: Sequence[Unit],
    model: Model,
    options: EngineOptions,
    device_names: Sequence[str],
    workers: int | None,
    memory_bytes: float,
) -> WorkerCount:
    """Decide how many workers each device gets. `workers` and `memory_bytes` are the user's options, for each."""
    devices = len(device_names)
    options = replace(options, device=device_names[0])
    allowed_bytes = min(GROUP_SHARE * host_memory() / devices, memory_bytes)
    card_bytes = _card_bytes(options)
    count = WorkerCount(allowed_bytes, process_bytes(model, card_bytes > 0), is_auto=workers is None)

    # A file has one worker, but any number can share a store.
    has_stores = any(unit.item.format == "zarr" for unit in units)
    parts = math.inf if has_stores else math.ceil(len(units) / devices)
    if parts < 2:
        return count
    useful = int(min(parts, workers or _hardware_limit(model, card_bytes, devices)))
    if useful < 2:
        return count

    chunk_cache.set_share(count.cache_bytes)
    workload = survey(units, model)
    count = replace(count, useful_cache_bytes=workload.useful_cache_bytes)
    worker_bytes = count.process_bytes + count.cache_bytes + workload.pixel_bytes
    fitting = max(int(allowed_bytes / worker_bytes), 1)
    max_workers = min(useful, fitting)

    if workers:
        if fitting < useful:
            limit = "--memory" if allowed_bytes == memory_bytes else "this machine or job"
            gigabytes = allowed_bytes / 1e9
            log.warning("--workers is cut to %d, to fit the %.3g GB that %s allows", fitting, gigabytes, limit)
        return replace(count, initial_workers=max_workers, max_workers=max_workers)

    needed = math.ceil(workload.host_seconds / workload.card_seconds * HEADROOM)
    worthwhile = int(workload.host_seconds / devices / WORTHWHILE_SECONDS)
    initial_workers = max(min(needed, worthwhile, max_workers), 1)
    return replace(count, initial_workers=initial_workers, max_workers=max_workers)


def _card_bytes(options: EngineOptions) -> int:
    """The memory of the card that our own kernels would run on, or 0 if there is none."""
    if options.device != "cpu" and options.engine != "onnxruntime":
        with suppress(DeviceError):
            return total_bytes(find_card(options.device))
    return 0


def _hardware_limit(model: Model, card_bytes: int, devices: int) -> int:
    """The most workers for each device that the cores and the card allow. An engine on the CPU takes all cores."""
    tiling = "tiles" if model.decoder else model.footprint.tiling  # With objects, the host has much to do.
    by_card = int(card_bytes / CARD_BYTES[tiling])
    by_cores = usable_cores() // (CORES_PER_WORKER * devices)
    return max(min(MAX_WORKERS, by_cores, by_card), 1)


def survey(units: Sequence[Unit], model: Model) -> Workload:
    """Judge a run by its largest input. If that cannot be opened, its worker will say why."""
    largest = max(units, key=lambda unit: unit.item.work)
    with suppress(Exception), OpenImage(replace(largest, identity=UNREAD), model) as image:
        return _workload(units, image, model)
    return Workload()


def _workload(units: Sequence[Unit], image: OpenImage, model: Model) -> Workload:
    largest = image.unit
    source = image.source
    is_store = largest.item.format == "zarr"
    run_work = sum(unit.item.work / unit.item.shard.total for unit in units)
    run_pixels = math.prod(image.geometry.output.grid.shape) * run_work / largest.item.work
    plane_pixels = source.grid.height * source.grid.width
    input_bytes = source.channels * source.dtype.itemsize  # These two are for one pixel.
    output_bytes = sum(target.layout.pixel_bytes for target in image.targets)

    files = len(units) * (1 + len(image.targets))
    seconds = files * FILE_SECONDS + run_pixels * (input_bytes + output_bytes) / BYTES_PER_SECOND
    if image.geometry.patch:
        seconds += run_pixels * math.prod(image.geometry.steps) * PATCH_SECONDS
    if largest.settings.products.has_picture:
        seconds += len(units) * plane_pixels * OVERLAY_SECONDS
    if model.decoder:
        seconds += run_pixels * NAMING_SECONDS
    if is_store:
        seconds += run_pixels / math.prod(image.chunking.block) * BLOCK_SECONDS

    tile_bytes = USUAL_PIXEL_BYTES
    if model.footprint.axes == 2:
        tile_pixels = min(plane_pixels, math.prod(image.chunking.block)) if is_store else plane_pixels
        planes_bytes = PLANES_IN_MEMORY * tile_pixels * (2 * input_bytes + output_bytes)
        max_bytes = SLIDE_PIXEL_BYTES if image.geometry.packs_patches else USUAL_PIXEL_BYTES
        tile_bytes = min(max(planes_bytes, MIN_PIXEL_BYTES), max_bytes)
    order = BlockOrder(source, image.geometry, image.blocks if is_store else None)
    pixel_bytes = tile_bytes + resident_bytes(image) + order.borrowed_bytes
    if is_store:
        pixel_bytes += storing_bytes(image.blocks[0].pixels * output_bytes)

    flops = run_pixels * max(model.body.flops_per_result, 1) * len(largest.settings.covering.views)
    cache_bytes = min(_useful_cache_bytes(source, model), order.useful_cache_bytes)
    return Workload(seconds, flops / CARD_FLOPS, pixel_bytes, cache_bytes)


def _useful_cache_bytes(source: Source, model: Model) -> float:
    """The size of cache with which each chunk is decoded once."""
    if not source.chunk_cache:
        return MIN_CACHE_BYTES

    planes = max(math.prod(source.chunk_planes), chunk_cache.MIN_PLANES) if model.footprint.axes == 2 else math.inf
    plane_bytes = source.grid.height * source.grid.width * source.channels * source.dtype.itemsize
    return MIN_CACHE_BYTES + planes * plane_bytes / chunk_cache.IMAGE_SLAB_FRACTION


def host_seconds(unit: Unit) -> float:
    """A guess at what a unit takes one interpreter, without opening it."""
    if unit.kind is UnitKind.BLOCKS:
        return len(unit.blocks) * BLOCK_SECONDS + unit.measured_blocks * MEASURING_SECONDS
    return (1 + len(unit.item.outputs)) * (FILE_SECONDS + unit.item.work / BYTES_PER_SECOND)
