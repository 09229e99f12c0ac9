"""All windows at once, on the CPU, for models whose windows can share all their work."""

import numpy as np

from gpuclassify.engines.base import EngineInfo
from gpuclassify.engines.cpu_layers import apply
from gpuclassify.engines.host import HostEngine
from gpuclassify.engines.sharing import dilated_layers
from gpuclassify.model.network import Model


class CpuDense(HostEngine):
    def __init__(self, model: Model) -> None:
        self.model, self.info = model, EngineInfo("cpu", "dense", "fp32")
        self.tile_side, self.concurrency = 256, 1

    def evaluate(self, image: np.ndarray) -> np.ndarray:
        maps = image.transpose(1, 2, 0)[None]
        for layer, spacing in dilated_layers(self.model):
            maps = apply(layer, maps, spacing)
        rows, cols = (image.shape[1 + i] - self.model.window[i] + 1 for i in (0, 1))
        return maps[0, :rows, :cols].transpose(2, 0, 1)
