"""Launchers of the `sgemm` engine: im2col.cu, cuBLAS and pool.cu."""

from collections.abc import Callable

import numpy as np

from gpuclassify.kernels.chain.epilogue import Epilogue, conv_constants
from gpuclassify.kernels.chain.maps import Map, map_constants
from gpuclassify.kernels.chain.packing import conv_flops
from gpuclassify.kernels.chain.step import Launch, Step
from gpuclassify.kernels.operands import ceil_div, natural_order
from gpuclassify.kernels.source import assemble
from gpuclassify.model.layers import Conv

THREADS = 128


def _launch(lines: int) -> Callable[[int, int], Launch]:
    return lambda count, pitch: Launch(ceil_div(count, 4 * THREADS) * lines)


def convolution(name: str, conv: Conv, source: Map, result: Map) -> list[Step]:
    """A convolution without its bias. A fully connected layer's input already is its matrix."""
    weights = conv.weights.transpose(0, 2, 3, 1).reshape(len(conv.weights), -1)
    product = Step(f"{name} (sgemm)", None, result, arrays={"weights": weights}, flops=conv_flops(conv, result))
    if not source.shared and conv.size == source.extent and not any(conv.padding):
        return [product]
    matrix = Map(natural_order(weights.shape[1]), result.extent, None, "float")
    code = assemble("sgemm/im2col.cu", map_constants(source, matrix) | conv_constants(conv) | {"THREADS": THREADS})
    launch = _launch(result.extent[0] * result.extent[1] * conv.size[0])
    return [Step(f"{name} (im2col)", code, matrix, source.span(source.extent), {}, launch, THREADS), product]


def pool(name: str, epilogue: Epilogue, source: Map, result: Map) -> Step:
    bias = np.zeros(source.channels, np.float32) if epilogue.bias is None else epilogue.bias
    constants = map_constants(source, result) | epilogue.constants | {"THREADS": THREADS}
    code = assemble("sgemm/pool.cu", constants, epilogue.functions)
    launch = _launch(result.extent[0] * result.extent[1] * result.channels)
    return Step(f"{name} (pool)", code, result, (0, 0), {"bias": np.moveaxis(bias, 0, -1)}, launch, THREADS)
