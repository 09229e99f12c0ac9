"""Which engine and precision run a model on a given card."""

import logging
import os
import re
from functools import partial

from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.engines.cuda.chain_plans import plan_sgemm, plan_tensor_cores
from gpuclassify.engines.cuda.chain_program import ChainPlan
from gpuclassify.engines.cuda.engine import GpuEngine
from gpuclassify.engines.cuda.fp16_probe import OVERFLOWS, fp16_faults
from gpuclassify.engines.cuda.plan import Plan
from gpuclassify.errors import DeviceError, UsageError
from gpuclassify.gpu.cards import Card
from gpuclassify.gpu.driver import Driver
from gpuclassify.kernels.architecture import Architecture, Unsupported
from gpuclassify.model.chain import Chain
from gpuclassify.model.graphs import Graphs
from gpuclassify.model.network import Model

log = logging.getLogger(__name__)

SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}
"""The cards that take the mma.sync path, and the shared memory that they give a block."""
NO_TENSOR_CORES = re.compile(r"\b(GTX|MX\d+|T\d{3,4})\b")
"""The names of Turing cards that have none, such as the GTX 1650, MX450 and T1000."""


def architecture_of(card: Card, imitate: str | None = None) -> Architecture:
    """What to plan for: the card itself, or one of `SHARED_KIB` that it imitates."""
    if card.capability < 75:
        raise Unsupported(f"{card.name} is older than Turing (compute capability 7.5)")
    turing = card.capability == 75
    if turing and NO_TENSOR_CORES.search(card.name):
        raise Unsupported(f"{card.name} has no tensor cores")
    imitate = imitate or os.environ.get("GPUCLASSIFY_PLAN_FOR")
    if not imitate:
        return Architecture(card.capability == 90, card.shared_bytes, card.multiprocessors, turing)
    if imitate not in SHARED_KIB:
        raise UsageError(f"GPUCLASSIFY_PLAN_FOR is {imitate!r}, not one of {', '.join(SHARED_KIB)}")
    shared_bytes = min(SHARED_KIB[imitate] << 10, card.shared_bytes)
    return Architecture(False, shared_bytes, card.multiprocessors, turing or imitate == "sm_75")


def make_plan(model: Model, precision: str, target: Architecture | None) -> Plan:
    """A model as launches for this target, or with none in plain fp32. Raises `Unsupported`."""
    if isinstance(model.body, Graphs):
        from gpuclassify.engines.cuda.graph_plan import GraphPlan  # `onnx` is slow to import.

        if not target:
            return GraphPlan(model, model.body, "float", None)
        return GraphPlan(model, model.body, "half" if precision == "fp16" else "split", target)

    chain = model.body
    assert isinstance(chain, Chain)
    if not target:
        return ChainPlan(model, chain, plan_sgemm(chain))
    return ChainPlan(model, chain, plan_tensor_cores(chain, target, precision), target.instructions)


def make_engine(model: Model, driver: Driver, name: str, precision: str, imitate: str | None = None) -> GpuEngine:
    """Exactly this engine. The precision `plain` is fp32 without tensor cores. Raises `Unsupported`."""
    if name == "sgemm" or precision == "plain":
        return GpuEngine(driver, make_plan(model, "fp32", None), name, "fp32")
    return GpuEngine(driver, make_plan(model, precision, architecture_of(driver.card, imitate)), name, precision)


def open_on_gpu(model: Model, driver: Driver, options: EngineOptions, best: str, reason: str) -> tuple[GpuEngine, str]:
    """The engine, and why `auto` takes it. `best` and `reason` are the answer for a card with tensor cores.

    Raises `Unsupported` for a graph with an operator outside the vocabulary.
    """
    name = best if options.engine == "auto" else options.engine
    plain_engine = "graph" if name == "graph" else "sgemm"
    may_be_plain = options.engine in ("auto", plain_engine) and options.precision != "fp16"
    try:
        engine = make_engine(model, driver, name, "fp32" if options.precision == "fp32" else "fp16")
    except Unsupported as obstacle:
        if not may_be_plain:
            wish = "--precision fp16" if options.engine in ("auto", plain_engine) else f"--engine {name}"
            raise DeviceError(f"{wish} cannot be used: {obstacle}") from None
        return make_engine(model, driver, plain_engine, "plain"), str(obstacle)
    if name == "sgemm" or options.precision != "auto":
        return engine, reason

    verdicts = fp16_faults(engine)
    faults = {scaling: fault for scaling, fault in verdicts.items() if fault}
    if not faults:
        return engine, reason
    if name == "graph" and len(faults) < len(verdicts):
        # A network is made for raw values or for scaled ones, and only the images tell which it gets.
        target = None if OVERFLOWS in faults.values() else architecture_of(driver.card)
        engine.keep_fp32_for(next(iter(faults)), partial(make_plan, model, "fp32", target))
        return engine, reason

    engine.close()
    fault = OVERFLOWS if OVERFLOWS in faults.values() else next(iter(faults.values()))
    log.info("This model needs fp32, which is slower: on a test image, fp16 %s", fault)
    if fault == OVERFLOWS and may_be_plain:
        return make_engine(model, driver, plain_engine, "plain"), "its values are too large for tensor cores"
    return make_engine(model, driver, name, "fp32"), reason
