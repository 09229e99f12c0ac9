"""Which device and engine run a model."""

import logging
from dataclasses import replace

from gpuclassify.engines.base.interface import Engine, EngineOptions
from gpuclassify.errors import DeviceError, UsageError
from gpuclassify.gpu.cards import Card, find_cards
from gpuclassify.gpu.driver import Driver
from gpuclassify.gpu.open import find_card, has_nvidia_driver, open_driver
from gpuclassify.kernels.architecture import Unsupported
from gpuclassify.model.chain import Chain
from gpuclassify.model.graphs import Graphs
from gpuclassify.model.network import Model

log = logging.getLogger(__name__)

GRAPH_ENGINES = ("graph", "onnxruntime")
NO_CHAIN = "the model is a general network, such as a U-Net"


def gpu_count() -> int:
    """How many GPUs this process can see. It creates no CUDA context."""
    try:
        return len(find_cards())
    except DeviceError:
        return 0


def explain(model: Model) -> dict[str, dict[str, str]]:
    """The engine that `auto` takes, and why, for each kind of device: {kind: {"engine", "reason"}}. It needs no GPU."""
    engines = best_engines(model)
    if isinstance(model.body, Graphs):
        from gpuclassify.engines.cuda.choose import make_plan

        try:
            make_plan(model, "fp32", None)
        except Unsupported as obstacle:
            choice = {"engine": "onnxruntime", "reason": f"{obstacle}; without onnxruntime-gpu, the CPU does the work"}
            engines |= {"gpu": choice, "older gpu": choice}
    return engines


def best_engines(model: Model) -> dict[str, dict[str, str]]:
    """As `explain`, but it takes for granted that our kernels have a graph's operators, which is slow to find out."""
    if not isinstance(model.body, Chain):
        engines = {"gpu": "graph", "older gpu": "graph", "cpu": "onnxruntime"}
        return {kind: {"engine": engine, "reason": NO_CHAIN} for kind, engine in engines.items()}
    obstacle = model.body.dense_obstacle
    reason = f"{obstacle}, so each window is computed by itself" if obstacle else "windows can share all their work"
    return {
        "gpu": {"engine": "fused" if obstacle else "dense", "reason": reason},
        "older gpu": {"engine": "sgemm", "reason": "the other engines need tensor cores, from Turing on"},
        "cpu": {"engine": "sgemm" if obstacle else "dense", "reason": reason},
    }


def _check(model: Model, options: EngineOptions) -> None:
    """Refuse options that contradict each other or the model."""
    if options.device == "all":
        raise UsageError("--device all is for classifying files: here, choose one with cuda:N")
    if options.engine in ("sgemm", "onnxruntime") and options.precision == "fp16":
        raise UsageError(f"--engine {options.engine} computes in fp32, so it cannot take --precision fp16")
    if not isinstance(model.body, Chain):
        if options.engine not in ("auto", *GRAPH_ENGINES):
            raise UsageError(f"--engine {options.engine} runs plain patch classifiers; give graph or onnxruntime")
    elif options.engine in GRAPH_ENGINES:
        raise UsageError(
            f"--engine {options.engine} is for general networks; this patch classifier takes dense, fused or sgemm"
        )
    elif options.engine == "dense" and (obstacle := model.body.dense_obstacle):
        raise UsageError(f"--engine dense would change this model's answer: {obstacle}")


def _option_that_needs_gpu(options: EngineOptions) -> str | None:
    """The first option that the CPU cannot honour, as the user typed it."""
    if options.engine in ("fused", "graph"):
        return f"--engine {options.engine}"
    if options.precision == "fp16":
        return "--precision fp16"
    if options.driver != "auto":
        return f"--driver {options.driver}"
    return None


def select_driver(model: Model, options: EngineOptions) -> Driver | None:
    """Check the options, and open the GPU that they ask for. None means the CPU, or ONNX Runtime's own driver."""
    _check(model, options)
    if options.engine == "onnxruntime":
        return None
    needs_gpu = _option_that_needs_gpu(options)
    if options.device == "cpu":
        if needs_gpu:
            raise UsageError(f"{needs_gpu} needs a GPU, so it cannot go with --device cpu")
        return None

    card = None
    try:
        card = find_card(options.device)
        return open_driver(card, options.driver)
    except DeviceError as error:
        if options.device != "auto" or needs_gpu:
            wish = needs_gpu if options.device == "auto" else f"--device {options.device}"
            raise DeviceError(f"{wish} cannot be used: {error}") from None
        _tell_of_no_gpu(card, error)
        return None


def _tell_of_no_gpu(card: Card | None, error: DeviceError) -> None:
    """Say why the CPU does the work. It is a warning only if a card is there and does not work."""
    if card:
        log.warning("%s cannot be used: %s", card, error)
    elif has_nvidia_driver():
        log.info("No GPU was found, so the CPU does the work: %s", error)
    else:
        log.info("This machine has no NVIDIA driver, so the CPU does the work")


def open_engine(model: Model, options: EngineOptions) -> Engine:
    """Stage a model on one device, and log what was chosen and why."""
    driver = select_driver(model, options)
    choice = best_engines(model)["gpu"]
    if not driver and isinstance(model.body, Graphs):
        device = options.device if options.engine == "onnxruntime" else "cpu"
        return _open_onnxruntime(model, replace(options, device=device), NO_CHAIN)
    if not driver:
        return _open_on_cpu(model, options)

    from gpuclassify.engines.cuda.choose import open_on_gpu

    try:
        engine, reason = open_on_gpu(model, driver, options, choice["engine"], choice["reason"])
    except Unsupported as obstacle:
        if options.engine != "auto" or not isinstance(model.body, Graphs):
            raise DeviceError(f"--engine {options.engine} cannot be used: {obstacle}") from None
        log.warning("the graph engine cannot run this network, so ONNX Runtime does, which is slower: %s", obstacle)
        return _open_onnxruntime(model, options, str(obstacle))
    if reason != choice["reason"]:
        log.warning("the GPU's tensor cores cannot be used, so the work is slower: %s", reason)
    return _announce(engine, reason if options.engine == "auto" else None)


def _open_onnxruntime(model: Model, options: EngineOptions, reason: str) -> Engine:
    """ONNX Runtime's engine: on the GPU if the device allows it and ONNX Runtime can, and else on the CPU."""
    from gpuclassify.engines.cpu.runtime import OnnxRuntime

    card = None
    engine = None
    try:
        if options.device != "cpu":
            card = find_card(options.device)
            engine = OnnxRuntime(model, card)
    except DeviceError as error:
        if options.device != "auto":
            raise DeviceError(f"--device {options.device} cannot be used: {reason}, and {error}") from None
        _tell_of_no_gpu(card, error)
    return _announce(engine or OnnxRuntime(model), reason if options.engine == "auto" else None)


def _open_on_cpu(model: Model, options: EngineOptions) -> Engine:
    from gpuclassify.engines.cpu.chains import CpuDense, CpuSgemm

    choice = best_engines(model)["cpu"]
    name = choice["engine"] if options.engine == "auto" else options.engine
    reason = choice["reason"] if options.engine == "auto" else None
    return _announce(CpuDense(model) if name == "dense" else CpuSgemm(model), reason)


def _announce(engine: Engine, reason: str | None) -> Engine:
    engine.info = replace(engine.info, reason=reason)
    info = engine.info
    log.info("Running on %s", info.device)
    through = f", through {info.driver}" if info.driver else ""
    because = f": {reason}" if reason else ""
    log.debug("The %s engine runs in %s%s%s", info.engine, info.precision, through, because)
    return engine
