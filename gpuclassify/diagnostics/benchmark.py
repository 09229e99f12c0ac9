"""Checks each engine against the reference, then times it."""

import logging
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify import __version__
from gpuclassify.box import Box
from gpuclassify.diagnostics.gemm_bench import time_products
from gpuclassify.engines.base.interface import Engine, EngineOptions, Pass, Request, Tile
from gpuclassify.engines.base.pixels import measure, prepare, stretch
from gpuclassify.engines.base.reference import forward
from gpuclassify.engines.base.sharing import dense_obstacle
from gpuclassify.engines.choose import open_engine, select_driver
from gpuclassify.engines.cuda.choose import make_engine
from gpuclassify.engines.cuda.engine import GpuEngine
from gpuclassify.engines.cuda.fp16_probe import probe_image
from gpuclassify.errors import UsageError
from gpuclassify.gpu.driver import Driver
from gpuclassify.kernels.target import Unsupported
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization, between

log = logging.getLogger(__name__)

Facts = dict[str, Any]
VERSION = 1
BOUNDS = {"fp32": 1e-5, "fp16": 4e-3}
CHECKED_PIXELS = 256
SECONDS = 1.0
"""Runs repeat for this long, so that the card's clock has settled."""
BATCHES = (64, 256, 1024, 4096)


def sample(model: Model, size: int) -> Tile:
    box, scaling = Box((0, 0, 0), (1, size, size)), (model.normalization or Normalization()).fixed
    votes = ((Pass(box.grow(model.halo), box),),)
    return Tile(probe_image(model.channels, (size, size))[:, None], box, box, votes, scaling)


def network_input(tile: Tile) -> np.ndarray:
    """(channel, y, x), stretched and mirrored."""
    image = stretch(tile.pixels, tile.scaling or between(*measure(tile.pixels)))
    return prepare(image, tile.box, tile.votes[0][0])[:, 0]


def worst_error(model: Model, tile: Tile, probabilities: np.ndarray) -> float:
    """Of (class, z, y, x), over the corners and some seeded pixels. NaN counts as 1."""
    ys, xs = (np.random.default_rng(axis).integers(0, tile.box.shape[axis], CHECKED_PIXELS) for axis in (1, 2))
    ys[:4], xs[:4] = (0, 0, -1, -1), (0, -1, 0, -1)
    windows = sliding_window_view(network_input(tile), model.window, (1, 2)).transpose(1, 2, 0, 3, 4)
    right = np.concatenate([forward(model, part) for part in np.array_split(windows[ys, xs], 16)]).T
    return float(np.nan_to_num(np.abs(probabilities[:, 0, ys, xs] - right), nan=1).max())


def _time(engine: Engine, tile: Tile, seconds: float = SECONDS) -> dict[str, float]:
    """Each kernel's seconds in the median run."""
    request, runs, end = Request((0,), "uint8"), list[dict[str, float]](), time.perf_counter() + seconds
    while not runs or time.perf_counter() < end:
        runs.append(
            engine.profile(tile, request) if isinstance(engine, GpuEngine) else engine.run(tile, request).seconds
        )
    return sorted(runs, key=lambda run: sum(run.values()))[len(runs) // 2]


def _sweep(engine: GpuEngine, size: int) -> Iterator[Facts]:
    side, chosen = min(size, 192), engine.batch
    tile = sample(engine.model, side)
    for engine.batch in sorted({chosen, *(batch for batch in BATCHES if batch <= 2 * chosen)}):
        _time(engine, tile, 0)
        yield {"windows": engine.batch, "pixels_per_second": side**2 / sum(_time(engine, tile, 0).values())}
    engine.batch = chosen


def _size_for_cpu(engine: Engine) -> int:
    size = 32
    assert isinstance(engine.model, Model)
    while size < 1024 and sum(_time(engine, sample(engine.model, size), 0).values()) < SECONDS / 4:
        size *= 2
    return size


def measure_engine(engine: Engine, size: int) -> Facts:
    """A size that the device has no room for is halved until it has."""
    while not engine.fits((1, size, size)):
        size = -(-size // 2)
    plan = engine.plan if isinstance(engine, GpuEngine) else None
    model, info = engine.model, engine.info
    assert isinstance(model, Model)
    tile = sample(model, size)
    error = worst_error(model, tile, engine.run(tile, Request(tuple(range(model.classes)))).probabilities)
    facts: Facts = {
        "engine": info.engine,
        "precision": info.precision,
        "instructions": plan and plan.instructions,
        "size": size,
    }
    facts |= {"max_error": error, "accurate": error <= BOUNDS[info.precision]}
    if engine.info != info:
        raise Unsupported("this model's values overflow fp16")
    kernels = _time(engine, tile)
    flops = {step.name: step.flops for step in plan.steps} if plan else {}
    seconds = sum(kernels.values())
    facts |= {"seconds": seconds, "seconds_per_pixel": seconds / size**2, "pixels_per_second": size**2 / seconds}
    facts["kernels"] = [
        {"name": name, "seconds": spent, "gflops": flops[name] * size**2 / spent / 1e9 if flops.get(name) else None}
        for name, spent in kernels.items()
    ]
    if isinstance(engine, GpuEngine) and info.engine == "sgemm":
        facts["batches"] = list(_sweep(engine, size))
    return facts


def _gpu_results(model: Model, driver: Driver, options: EngineOptions, size: int) -> Iterator[Facts]:
    tuned = options.engine if options.engine in ("fused", "dense") else "fused" if dense_obstacle(model) else "dense"
    hopper = driver.card.capability == 90
    variants = [(tuned, precision, None) for precision in ("fp16", "fp32")]
    for name, precision, imitate in [*variants, *[(tuned, "fp16", "sm_80")] * hopper, ("sgemm", "fp32", None)]:
        if options.engine in ("auto", name) and options.precision in ("auto", precision):
            try:
                with make_engine(model, driver, name, precision, imitate) as engine:
                    yield measure_engine(engine, size)
            except Unsupported as obstacle:
                log.warning("%s in %s is left out: %s", name, precision, obstacle)


def benchmark(model: Model, options: EngineOptions, size: int | None, gemm: bool) -> Facts:
    driver = select_driver(model, options)
    facts: Facts = {"version": VERSION, "model_hash": model.digest, "versions": {"gpuclassify": __version__}}
    if driver:
        results = list(_gpu_results(model, driver, options, size or 1024))
        facts |= {"device": str(driver.card), "driver": driver.name, "results": results}
        facts["versions"] |= driver.versions
        return facts | {"gemm": list(time_products(model, driver))} if gemm else facts
    if gemm:
        raise UsageError("--gemm times cuBLAS, so it needs a GPU")
    usable = ("sgemm",) if dense_obstacle(model) else ("dense", "sgemm")
    results = []
    for name in usable if options.engine == "auto" else (options.engine,):
        with open_engine(model, EngineOptions("cpu", name)) as engine:
            results.append(measure_engine(engine, size or _size_for_cpu(engine)))
    return facts | {"device": engine.info.device, "driver": None, "results": results}
