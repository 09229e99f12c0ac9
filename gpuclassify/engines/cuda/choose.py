"""Which engine and precision run a model on a given card."""

import logging
import math
import os

from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.engines.cuda.chain_plans import plan_sgemm, plan_tensor_cores
from gpuclassify.engines.cuda.chain_program import Plan
from gpuclassify.engines.cuda.engine import GpuEngine
from gpuclassify.engines.cuda.fp16_probe import TOLERANCE, fp16_error
from gpuclassify.errors import DeviceError, UsageError
from gpuclassify.gpu.cards import Card
from gpuclassify.gpu.driver import Driver
from gpuclassify.kernels.target import Target, Unsupported
from gpuclassify.model.network import Model

log = logging.getLogger(__name__)

SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}
"""The cards that take the mma.sync path, and the shared memory that they give a block."""


def target_of(card: Card, imitate: str | None = None) -> Target:
    """What to plan for: the card itself, or one of `SHARED_KIB` that it imitates."""
    if card.capability < 80:
        raise Unsupported(f"{card.name} is older than Ampere (compute capability 8.0)")
    imitate = imitate or os.environ.get("GPUCLASSIFY_PLAN_FOR")
    if not imitate:
        return Target(card.capability == 90, card.shared_bytes, card.multiprocessors)
    if imitate not in SHARED_KIB:
        raise UsageError(f"GPUCLASSIFY_PLAN_FOR is {imitate!r}, not one of {', '.join(SHARED_KIB)}")
    return Target(False, min(SHARED_KIB[imitate] << 10, card.shared_bytes), card.multiprocessors)


def make_engine(model: Model, driver: Driver, name: str, precision: str, imitate: str | None = None) -> GpuEngine:
    """Exactly this engine. Raises `Unsupported`."""
    if name == "sgemm":
        return GpuEngine(driver, Plan(model, plan_sgemm(model)), name, "fp32")
    target = target_of(driver.card, imitate)
    plan = Plan(model, plan_tensor_cores(model, target, precision), target.instructions)
    return GpuEngine(driver, plan, name, precision)


def open_on_gpu(model: Model, driver: Driver, options: EngineOptions, best: str, reason: str) -> tuple[GpuEngine, str]:
    """The engine, and why `auto` takes it. `best` and `reason` are the answer for a card with tensor cores."""
    name = best if options.engine == "auto" else options.engine
    try:
        engine = make_engine(model, driver, name, "fp32" if options.precision == "fp32" else "fp16")
    except Unsupported as obstacle:
        if options.engine != "auto" or options.precision == "fp16":
            wish = "--precision fp16" if options.engine == "auto" else f"--engine {name}"
            raise DeviceError(f"{wish} cannot be used: {obstacle}") from None
        return make_engine(model, driver, "sgemm", "fp32"), str(obstacle)
    if name == "sgemm" or options.precision != "auto" or (error := fp16_error(engine)) <= TOLERANCE:
        return engine, reason
    engine.close()
    fault = "overflows" if math.isinf(error) else f"differs from fp32 by {error:.1e}, more than {TOLERANCE:.0e}"
    log.info("This model needs fp32: on the probe image, fp16 %s", fault)
    if math.isinf(error) and options.engine == "auto":
        return make_engine(model, driver, "sgemm", "fp32"), "its values are too large for tensor cores"
    return make_engine(model, driver, name, "fp32"), reason
