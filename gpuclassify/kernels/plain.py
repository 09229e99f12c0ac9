"""Launchers of the tensor-core engines' two kernels that run on the ordinary cores: first.cu and pool.cu."""

from collections.abc import Callable

from gpuclassify.kernels.finish import Finish, conv_constants
from gpuclassify.kernels.maps import Map, ceil_div, map_constants, take_channels
from gpuclassify.kernels.packing import conv_flops, filters_of
from gpuclassify.kernels.source import assemble
from gpuclassify.kernels.step import Grid, Step
from gpuclassify.model.layers import Conv

THREADS = 128
FIRST_RUN, POOL_RUN = 4, 2
"""Sites for each thread. They share the loads of weights and biases."""


def _grid(result: Map, run: int) -> Callable[[int, int], Grid]:
    return lambda count, pitch: Grid(ceil_div(count, run * THREADS) * result.positions[0] * result.chunks)


def first(name: str, conv: Conv, finish: Finish, source: Map, result: Map) -> Step:
    weights, bias = filters_of(conv, source, result, finish.pieces, 8)
    constants = map_constants(source, result) | conv_constants(conv)
    constants |= {"PIECES": finish.pieces, "RUN": FIRST_RUN, "THREADS": THREADS}
    arrays = {"weights": weights, "bias": bias}
    return Step(
        f"{name} (first)",
        assemble("first.cu", constants, finish.functions),
        result,
        source.span(conv.size if result.shared else source.extent),
        {key: array.reshape(result.chunks, 8 * finish.pieces, -1).transpose(0, 2, 1) for key, array in arrays.items()},
        _grid(result, FIRST_RUN),
        THREADS,
        flops=conv_flops(conv, result),
    )


def pool(name: str, finish: Finish, source: Map, result: Map) -> Step:
    constants = map_constants(source, result) | finish.constants | {"RUN": POOL_RUN, "THREADS": THREADS}
    return Step(
        f"{name} (pool)",
        assemble("pool.cu", constants, finish.functions),
        result,
        source.span(finish.pool.size if result.shared else source.extent),
        {} if finish.bias is None else {"bias": take_channels(finish.bias, source.order).transpose(1, 2, 0)},
        _grid(result, POOL_RUN),
        THREADS,
    )
