"""Checks each engine against the reference, then times it."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gpuclassify import __version__
from gpuclassify.box import Triple, in_depth, triple
from gpuclassify.diagnostics.accuracy import engine_errors, fitting, sample
from gpuclassify.diagnostics.gemm_bench import time_products
from gpuclassify.engines.base.agreement import missed_bound
from gpuclassify.engines.base.interface import Engine, EngineOptions, Request, Tile
from gpuclassify.engines.choose import best_engines, open_engine, select_driver
from gpuclassify.engines.cuda.chain_program import ChainPlan
from gpuclassify.engines.cuda.choose import make_engine, open_on_gpu
from gpuclassify.engines.cuda.engine import GpuEngine
from gpuclassify.errors import UsageError
from gpuclassify.gpu.driver import Driver
from gpuclassify.kernels.architecture import Unsupported
from gpuclassify.model.chain import Chain
from gpuclassify.model.network import Model

log = logging.getLogger(__name__)

Facts = dict[str, Any]
VERSION = 1
SECONDS = 1.0
"""Runs repeat for this long, so that the card's clock has settled."""
BATCHES = (64, 256, 1024, 4096)
MAX_WINDOWS = 4096
MAX_PIXELS = 8192**2


def _time_once(engine: Engine, tile: Tile) -> dict[str, float]:
    """Each kernel's seconds."""
    request = Request((0,), "uint8")
    return engine.profile(tile, request) if isinstance(engine, GpuEngine) else engine.run(tile, request).seconds


def _time(engine: Engine, tile: Tile) -> dict[str, float]:
    """Each kernel's seconds in the median run."""
    end = time.perf_counter() + SECONDS
    runs = [_time_once(engine, tile)]
    while time.perf_counter() < end:
        runs.append(_time_once(engine, tile))
    runs.sort(key=lambda run: sum(run.values()))
    return runs[len(runs) // 2]


def _sweep(engine: GpuEngine, plan: ChainPlan, shape: Triple) -> Iterator[Facts]:
    """The rate at each size of batch."""
    tile = sample(engine.model, triple(np.minimum(shape, 192)))
    chosen = plan.batch
    for batch in sorted({chosen, *(batch for batch in BATCHES if batch <= 2 * chosen)}):
        plan.batch = batch
        _time_once(engine, tile)
        seconds = sum(_time_once(engine, tile).values())  # The run before this one was to warm up.
        yield {"windows": batch, "pixels_per_second": tile.box.pixels / seconds}
    plan.batch = chosen


def _cube(model: Model, side: int) -> Triple:
    depth = side if model.footprint.axes == 3 else 1
    return depth, side, side


def _default_shape(engine: Engine) -> Triple:
    """The shape to time if none is given: a global network's window, or on a CPU what takes about a second."""
    model = engine.model
    footprint = model.footprint
    if footprint.tiling != "windows" and footprint.window:
        return footprint.window
    side = 4
    max_side = 1024 if footprint.axes == 2 else 128
    if footprint.tiling == "windows" and not isinstance(model.body, Chain):
        max_side //= 8
    if isinstance(engine, GpuEngine):
        return _cube(model, max_side)
    while side < max_side:
        tile = sample(model, fitting(model, _cube(model, side)))
        if sum(_time_once(engine, tile).values()) >= SECONDS / 4:
            break
        side *= 2
    return _cube(model, side)


def _shape(engine: Engine, size: tuple[int, ...] | None) -> Triple:
    """The shape to time. One that is too large, for us or for the device, is halved until it is not."""
    model = engine.model
    if size and len(size) not in (1, model.footprint.axes):
        raise UsageError(f"--size has {len(size)} axes, and this model takes {model.footprint.axes}")
    size = size or _default_shape(engine)
    wanted = _cube(model, *size) if len(size) == 1 else in_depth(size, 1)
    while (math.prod(wanted) > MAX_PIXELS or not engine.fits(wanted)) and max(wanted) > 1:
        wanted = triple(-(-side // 2) for side in wanted)
    return fitting(model, wanted)


def measure_engine(engine: Engine, size: tuple[int, ...] | None) -> Facts:
    """One engine's error and speed, and the time of each of its kernels."""
    model = engine.model
    info = engine.info
    shape = _shape(engine, size)
    plan = engine.plan if isinstance(engine, GpuEngine) else None
    count = plan.schedule(shape, 1, MAX_WINDOWS).passes if plan and model.footprint.tiling == "blended" else 1
    tile = sample(model, shape, count)
    errors = engine_errors(engine, tile)
    pixels = count * math.prod(shape)
    if engine.info != info:
        raise Unsupported("this model's values overflow fp16")

    kernels = _time(engine, tile)
    flops = plan.flops() if plan else {}
    seconds = sum(kernels.values())
    facts: Facts = {
        "engine": info.engine,
        "precision": info.precision,
        "instructions": plan.instructions if plan else None,
        "size": shape[2],
        "shape": shape[-model.footprint.axes :],
        "windows": count,
        "max_error": errors.worst if errors else None,
        "percentile_error": errors.percentile if errors else None,
        "accurate": not (errors and missed_bound(errors, model.body.error_bounds[info.precision])),
        "seconds": seconds,
        "seconds_per_pixel": seconds / pixels,
        "pixels_per_second": pixels / seconds,
    }
    facts["kernels"] = [
        {"name": name, "seconds": spent, "gflops": flops[name] * pixels / spent / 1e9 if flops.get(name) else None}
        for name, spent in kernels.items()
    ]
    if isinstance(engine, GpuEngine) and isinstance(plan, ChainPlan) and info.engine == "sgemm":
        facts["batches"] = list(_sweep(engine, plan, shape))
    return facts


def _default_choice(model: Model, driver: Driver) -> tuple[str, str, str | None] | None:
    """The engine, precision and instructions that a run gets with no options. None if ONNX Runtime has to run it."""
    best = best_engines(model)["gpu"]
    with (
        suppress(Unsupported),
        open_on_gpu(model, driver, EngineOptions(), best["engine"], best["reason"])[0] as engine,
    ):
        return engine.info.engine, engine.info.precision, engine.plan.instructions
    return None


def _gpu_results(model: Model, driver: Driver, options: EngineOptions, size: tuple[int, ...] | None) -> Iterator[Facts]:
    """The measurements of each engine and precision that the options allow. Hopper also imitates an older card."""
    tuned = options.engine if options.engine in ("fused", "dense") else best_engines(model)["gpu"]["engine"]
    variants: list[tuple[str, str, str | None]] = [(tuned, "fp16", None), (tuned, "fp32", None)]
    if driver.card.capability == 90:
        variants.append((tuned, "fp16", "sm_80"))
    variants.append(("sgemm" if isinstance(model.body, Chain) else tuned, "plain", None))
    default = _default_choice(model, driver)
    for name, precision, imitate in variants:
        if options.engine in ("auto", name) and options.precision in ("auto", precision.replace("plain", "fp32")):
            try:
                with make_engine(model, driver, name, precision, imitate) as engine:
                    is_default = default == (name, engine.info.precision, engine.plan.instructions) and not imitate
                    yield measure_engine(engine, size) | {"default": is_default}
            except Unsupported as obstacle:
                log.warning("%s in %s is left out: %s", name, precision, obstacle)


def benchmark(model: Model, options: EngineOptions, size: tuple[int, ...] | None, gemm: bool) -> Facts:
    driver = select_driver(model, options)
    if gemm and not (driver and isinstance(model.body, Chain)):
        raise UsageError("--gemm times cuBLAS, so it needs a GPU, and a plain patch classifier")
    facts: Facts = {"version": VERSION, "model_hash": model.digest, "versions": {"gpuclassify": __version__}}
    if driver:
        facts |= {"device": str(driver.card), "driver": driver.name}
        facts["results"] = list(_gpu_results(model, driver, options, size))
        facts["versions"] |= driver.versions
        if gemm and isinstance(model.body, Chain):
            facts["gemm"] = list(time_products(model.body, driver))
        return facts

    best = best_engines(model)["cpu"]["engine"]
    usable = [best, "sgemm"] if best == "dense" else [best]
    names = usable if options.engine == "auto" else [options.engine]
    results = []
    for name in names:
        device = options.device if options.engine == "onnxruntime" else "cpu"
        with open_engine(model, EngineOptions(device, name)) as engine:
            results.append(measure_engine(engine, size) | {"default": name == best})
    return facts | {"device": engine.info.device, "driver": None, "results": results}
