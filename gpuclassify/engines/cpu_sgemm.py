"""Every window by itself, on the CPU."""

import numpy as np

from gpuclassify.engines.base import EngineInfo
from gpuclassify.engines.cpu_layers import apply
from gpuclassify.engines.host import HostEngine
from gpuclassify.model.network import Model


class CpuSgemm(HostEngine):
    def __init__(self, model: Model) -> None:
        self.model, self.info = model, EngineInfo("cpu", "sgemm", "fp32")
        self.tile_side, self.concurrency = 64, 1

    def evaluate(self, image: np.ndarray) -> np.ndarray:
        rows = []
        for maps in np.lib.stride_tricks.sliding_window_view(image, self.model.window, (1, 2)).transpose(1, 2, 3, 4, 0):
            for layer in self.model.layers:
                maps = apply(layer, maps)
            rows.append(maps[:, 0, 0].T)
        return np.stack(rows, 1)
