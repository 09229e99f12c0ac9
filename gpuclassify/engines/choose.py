"""Which device and engine run a model."""

from gpuclassify.engines.base import Engine, EngineOptions
from gpuclassify.engines.sharing import dense_obstacle
from gpuclassify.errors import DeviceError, UsageError
from gpuclassify.model.network import Model


def gpu_count() -> int:
    """How many GPUs this process can see. It creates no CUDA context."""
    return 0


def explain(model: Model) -> dict[str, dict[str, str]]:
    """The engine that `auto` takes, and why, for each kind of device: {kind: {"engine", "reason"}}."""
    obstacle = dense_obstacle(model)
    return {
        "cpu": {
            "engine": "sgemm" if obstacle else "dense",
            "reason": obstacle or "windows can share all work",
        }
    }


def open_engine(model: Model, options: EngineOptions) -> Engine:
    """Stage a model on one device, and log what was chosen and why."""
    if options.device not in ("auto", "cpu"):
        raise DeviceError("no GPU can be used")
    obstacle = dense_obstacle(model)
    if options.engine == "dense" and obstacle:
        raise UsageError(f"--engine dense would change this model's answer: {obstacle}")
    if options.engine == "sgemm" or obstacle:
        from gpuclassify.engines.cpu_sgemm import CpuSgemm

        return CpuSgemm(model)
    from gpuclassify.engines.cpu_dense import CpuDense

    return CpuDense(model)
