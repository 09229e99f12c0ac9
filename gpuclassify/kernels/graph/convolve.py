"""Launchers of the convolutions: convolve.cu, depthwise.cu and direct.cu, each with its weights in its own order."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclassify.box import Triple
from gpuclassify.kernels.architecture import Architecture
from gpuclassify.kernels.graph.filters import Filters
from gpuclassify.kernels.graph.launch import (
    GraphLaunch,
    Output,
    Packed,
    Shapes,
    Slot,
    Value,
    divisor,
    divisors,
    ends,
    kernel,
)
from gpuclassify.kernels.graph.norm import Moments
from gpuclassify.kernels.graph.tiling import CONSUMER_THREADS, WIDTHS, GraphTiling, Workload, choose_tiling
from gpuclassify.kernels.operands import ceil_div, natural_order, round_up, split, take_channels, to_half
from gpuclassify.model.layers import Activation
from gpuclassify.model.operations import Conv

HEAD_SCORES = 8
HEAD_CHANNELS = 128
"""The most that a fused last layer may give and take."""

DEPTHWISE_THREADS = 128
STRIP_ROWS = (8, 7, 4, 2, 1)
MAX_STRIP_REGISTERS = 164
SMALL_STRIP_REGISTERS = 104
"""For the data of a thread, if a multiprocessor is to hold 3 blocks, or 4."""
MAX_DEPTHWISE_TAP_ROWS = 11
MAX_DEPTHWISE_REACH = 64
"""Along y, where the loops of depthwise.cu are unrolled."""

DIRECT_THREADS = 128
DIRECT_SITES = 4


@dataclass(frozen=True)
class Batch:
    """The inputs that tiles are chosen for."""

    shapes: Shapes
    items: int
    is_fixed: bool
    """Whether the launches will meet no other shapes."""


@dataclass
class Epilogue:
    """What a convolution does with its results, besides the output's activations."""

    residual: Value | None = None
    """A map to add, after the activations `before_sum`."""
    before_sum: tuple[Activation, ...] = ()
    pooled: Output | None = None
    """Where the maxima of 2 x 2 sites go."""
    moments: bool = False
    site_moments: bool = False
    """Whether a layer norm could use the moments of each site. Only matmul.cu adds those up."""
    head: Conv | None = None
    """A last layer. The output is then that layer's, and the output's activations come before it."""


def workload(
    filters: Filters, source: Value, epilogue: Epilogue, is_split: bool, batch: Batch, target: Architecture
) -> Workload:
    can_count_padding = batch.is_fixed and filters.stride[1:] == (1, 1)
    return Workload(
        target,
        len(filters.bias),
        filters.size,
        filters.stride,
        filters.dilation,
        left_padding=filters.before[2],
        piece_chunks=tuple(piece.chunks for piece in source.pieces),
        band_chunks=tuple(map(filters.band_chunks, WIDTHS)) if filters.groups > 1 else (),
        items=batch.items,
        grid=filters.grid(batch.shapes),
        padded_grid=filters.padded_grid(batch.shapes) if can_count_padding else None,
        is_split=is_split,
        is_pending=source.pending,
        is_resampled=source.resampled,
        is_per_item=epilogue.moments or any(isinstance(piece.affine, Slot) for piece in source.pieces),
        has_residual=epilogue.residual is not None,
        has_pool=epilogue.pooled is not None,
        has_moments=epilogue.moments,
        has_head=epilogue.head is not None,
    )


def filter_columns(width: int) -> np.ndarray:
    """The filter in each column of a product, such that a lane gets runs of consecutive ones."""
    # (set, lane, cell, pair) -> (set, cell, lane, pair)
    return np.arange(width).reshape(-1, 4, min(width, 32) // 8, 2).transpose(0, 2, 1, 3).ravel()


def _stage_weights(filters: Filters, source: Value, tiling: GraphTiling) -> np.ndarray:
    """(group, stage, fp16 values): each stage's weights, and after them its group's biases, which stay floats."""
    weights = filters.arranged(source, tiling.width, tiling.depth)
    halves = split(weights)[[0, 1, 0]] if tiling.work.is_split else to_half(weights)[None]
    planes, rows, cols = filters.size
    taps = planes, rows // tiling.tap_rows, tiling.tap_rows, cols // tiling.tap_cols, tiling.tap_cols
    halves = halves.reshape(len(halves), tiling.groups, tiling.width, tiling.slices, tiling.depth, 8, *taps)

    # (product, group, filter, slice, chunk, channel, z, rows, row, cols, col)
    # -> (group, product, z, rows, cols, slice, row, col, chunk, filter, channel)
    halves = halves[:, :, filter_columns(tiling.width)].transpose(1, 0, 6, 7, 9, 3, 8, 10, 4, 2, 5)
    halves = halves.reshape(tiling.groups, tiling.stages, -1)
    biases = filters.padded_bias(tiling.width).view(np.float16).reshape(tiling.groups, 1, -1).repeat(tiling.stages, 1)
    return np.concatenate([halves, biases], 2)


def _head_weights(head: Conv, width: int) -> np.ndarray:
    """A last layer's weights and biases, as `store_head` reads them."""
    scores = natural_order(len(head.bias), HEAD_SCORES)
    weights = take_channels(np.asarray(head.weights)[:, :, 0, 0, 0], natural_order(head.weights.shape[1], width), 1)
    weights = to_half(take_channels(weights, scores)[:, filter_columns(width)])
    # (score, 16 channels, 8 channels, lane, pair) -> (16 channels, score, lane, 8 channels, pair)
    fragments = weights.reshape(HEAD_SCORES, -1, 2, 4, 2).transpose(1, 0, 3, 2, 4)
    bias = take_channels(head.bias, scores).astype(np.float32)
    return np.concatenate([fragments.ravel(), bias.view(np.float16)])


def _constants(filters: Filters, tiling: GraphTiling, epilogue: Epilogue) -> dict[str, int]:
    rows, cols = tiling.staged
    residual_timing = 2 if tiling.loads_residual_early else 1
    return filters.constants | {
        "CELLS": tiling.width // 8,
        "LINEAR": tiling.is_linear,
        "DOWN": tiling.down,
        "ACROSS": tiling.across,
        "DEPTH": tiling.depth,
        "TAP_ROWS": tiling.tap_rows,
        "TAP_COLS": tiling.tap_cols,
        "SLOTS": tiling.slots,
        "SLOT_BYTES": tiling.slot_bytes,
        "SY": filters.stride[1],
        "SX": filters.stride[2],
        "DY": filters.dilation[1],
        "DX": filters.dilation[2],
        "ROWS": rows,
        "COLS": cols,
        "PITCH": tiling.pitch,
        "MARGIN": tiling.margin,
        "THROUGH_CACHE": tiling.copies_through_cache,
        "PRODUCERS": tiling.producer_threads,
        "IN_REGISTERS": tiling.in_registers,
        "DRIFT": tiling.drifts,
        "RESIDUAL": residual_timing if epilogue.residual else 0,
        "POOL": epilogue.pooled is not None,
        "MOMENTS": epilogue.moments,
        "HEAD": epilogue.head is not None,
    }


def convolve(
    name: str, filters: Filters, source: Value, output: Output, epilogue: Epilogue, batch: Batch, target: Architecture
) -> tuple[GraphLaunch, Moments | None]:
    """A convolution on the tensor cores, and the moments that it adds up. A grouped one's source is one piece."""
    tiling = choose_tiling(workload(filters, source, epilogue, output.format == "split", batch, target))

    def grid_of(shapes: Shapes) -> Triple:
        return filters.padded_grid(shapes) if tiling.counts_padding else filters.grid(shapes)

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        grid = grid_of(shapes)
        tiles = tiling.tiles(grid, items)
        fields = {
            "blocks": min(tiles, target.multiprocessors),
            "tiles": tiles,
            "counts": divisors(tiling.counts(grid, items)),
            "grid": divisors(grid),
            "run_items": tiling.run_items(items),
            "out_shape": shapes[output.map],
        }
        if tiling.counts_padding:  # The padding before a tile is then staged as the sites before it.
            z, y, x = filters.before
            fields |= {"first": y * grid[2] + x, "before": (z, 0, 0)}
        return fields

    fields = ends(source, output) | filters.fields
    fields["weights"] = Packed(lambda: _stage_weights(filters, source, tiling))
    fields |= {"groups": divisor(tiling.groups), "stages": tiling.stages, "slices": tiling.slices}
    if epilogue.residual:
        fields["other"] = epilogue.residual
    if epilogue.pooled:
        fields["pooled"] = epilogue.pooled.slot
    if epilogue.head:
        fields["head"] = _head_weights(epilogue.head, tiling.width)
    moments = None
    if epilogue.moments:  # Each consumer of each tile makes a portion.
        moments = Moments(lambda shapes: 2 * math.prod(tiling.counts(grid_of(shapes), 1)), tiling.groups * tiling.width)
        fields["moments"] = moments.slot

    constants = _constants(filters, tiling, epilogue)
    definitions = target.definitions(tiling.width // 8)
    text = kernel("convolve.cu", source, output, constants, definitions, epilogue.residual, epilogue.before_sum)
    threads = CONSUMER_THREADS + tiling.producer_threads
    return GraphLaunch(name, text, fields, sized, threads, tiling.shared_bytes, flops=filters.flops), moments


def is_depthwise(filters: Filters) -> bool:
    """Whether depthwise.cu takes these filters. Any others run as a grouped convolution."""
    tap_rows = filters.size[1]
    reach = max((tap_rows - 1) * filters.dilation[1], filters.stride[1])
    is_small = tap_rows <= MAX_DEPTHWISE_TAP_ROWS and reach <= MAX_DEPTHWISE_REACH
    return 1 < filters.groups == len(filters.bias) and filters.weights.shape[1] == 1 and is_small


def _strip_registers(filters: Filters, rows: int, parts: int) -> tuple[int, int]:
    """The vectors that a strip of so many rows loads for one column of taps, and about the registers that it takes."""
    tap_rows = filters.size[1]
    loads = len({row * filters.stride[1] + tap * filters.dilation[1] for row in range(rows) for tap in range(tap_rows)})
    return loads, 8 * rows + 4 * parts * loads + 8 * tap_rows


def _strip_rows(filters: Filters, height: int, parts: int) -> int:
    """The height of the strips that take the fewest instructions, of those that fit the registers."""

    def instructions(rows: int) -> int:
        loads, _ = _strip_registers(filters, rows, parts)
        return ceil_div(height, rows) * (8 * rows * filters.size[1] + 14 * loads + 40)

    fitting = [rows for rows in STRIP_ROWS if _strip_registers(filters, rows, parts)[1] <= MAX_STRIP_REGISTERS]
    if filters.stride[1] > 1:  # Such strips share few rows, and wait for memory: more blocks are worth more.
        fitting = [rows for rows in fitting if rows <= 4]
    return min(fitting or [1], key=instructions)


def depthwise(
    name: str, filters: Filters, source: Value, output: Output, wants_moments: bool, batch: Batch
) -> tuple[GraphLaunch, Moments | None]:
    """A depthwise convolution, and the moments that it adds up. Its source has no gaps, and lacks nothing."""
    parts = 1 if output.format == "half" else 2
    rows = _strip_rows(filters, batch.shapes[filters.result][1], parts)

    def strips(shapes: Shapes) -> Triple:
        planes, height, width = shapes[filters.result]
        return planes, ceil_div(height, rows), width

    lanes = 32 if math.prod(strips(batch.shapes)) > 24 else 8

    def chunk_threads(shapes: Shapes) -> int:
        return round_up(math.prod(strips(shapes)), lanes if wants_moments else 1)

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        return {
            "blocks": ceil_div(items * source.chunks * chunk_threads(shapes), DEPTHWISE_THREADS),
            "grid": divisors(strips(shapes)),
            "counts": divisor(chunk_threads(shapes)),
            "out_shape": shapes[output.map],
        }

    order = source.order()
    # (chunk, channel, z, y, x) -> (chunk, z, x, y, channel)
    weights = take_channels(filters.values(), order).reshape(-1, 8, *filters.size).transpose(0, 2, 4, 3, 1)
    fields = ends(source, output) | filters.fields
    fields |= {"weights": weights, "bias": take_channels(filters.bias, order), "groups": divisor(source.chunks)}
    moments = None
    if wants_moments:
        moments = Moments(lambda shapes: chunk_threads(shapes) // lanes, len(order))
        fields["moments"] = moments.slot

    constants = {
        "THREADS": DEPTHWISE_THREADS,
        "BLOCKS": 4 if _strip_registers(filters, rows, parts)[1] <= SMALL_STRIP_REGISTERS else 3,
        "ROWS": rows,
        "TAP_ROWS": filters.size[1],
        "SY": filters.stride[1],
        "DY": filters.dilation[1],
        "MOMENTS": wants_moments,
        "LANES": lanes,
    }
    text = kernel("depthwise.cu", source, output, constants)
    return GraphLaunch(name, text, fields, sized, DEPTHWISE_THREADS, flops=filters.flops), moments


def direct(name: str, filters: Filters, source: Value, output: Output) -> GraphLaunch:
    """A convolution in plain fp32."""
    bias = filters.padded_bias(8)
    groups = len(bias) // 8
    slices = source.chunks if filters.groups == 1 else filters.band_chunks(8)

    def packed() -> np.ndarray:
        # (chunk, filter, channel, tap) -> (chunk, tap, channel, filter)
        return filters.arranged(source, 8, 1).reshape(groups, 8, 8 * slices, -1).transpose(0, 3, 2, 1)

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        grid = filters.grid(shapes)
        blocks = groups * ceil_div(items * math.prod(grid), DIRECT_SITES * DIRECT_THREADS)
        return {"blocks": blocks, "grid": divisors(grid), "out_shape": shapes[output.map]}

    fields = ends(source, output) | filters.fields
    fields |= {"weights": Packed(packed), "bias": bias, "groups": divisor(groups), "slices": slices}
    text = kernel("direct.cu", source, output, filters.constants | {"THREADS": DIRECT_THREADS, "SITES": DIRECT_SITES})
    return GraphLaunch(name, text, fields, sized, DIRECT_THREADS, flops=filters.flops)
