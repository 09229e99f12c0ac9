"""Launcher of resident.cu: whether a convolution suits it, and in which shape."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from gpuclassify.kernels.finish import Finish, conv_constants
from gpuclassify.kernels.maps import Map, ceil_div, map_constants, round_up, take_channels
from gpuclassify.kernels.packing import bias_pairs, filters_of, to_half
from gpuclassify.kernels.source import activation, assemble, wgmma_operands
from gpuclassify.kernels.step import Grid, Step, Target
from gpuclassify.model.layers import Conv, Pair

REGISTERS = 228
"""Of a thread's 255, those that filters, sums and a pool's earlier rows may take."""
ROW_OVERHEAD = 100
"""What a row costs besides its products, in products of one cell."""
MOST_LOAD_TAPS = 18
STAGED_AHEADS = (2, 1)
FEWEST_CELLS = 4


@dataclass(frozen=True, eq=False)
class Task:
    """A convolution, with what it does to its input (`load`) and to its sums (`finish`)."""

    load: Finish
    conv: Conv
    finish: Finish
    source: Map
    result: Map

    @property
    def chunks(self) -> int:
        return self.source.chunks // self.load.pieces

    @property
    def products(self) -> int:
        return self.conv.size[0] * self.conv.size[1] * self.chunks // 2

    @property
    def blocks(self) -> int:
        return ceil_div(len(self.result.order) * self.finish.pieces, 64)

    @property
    def sums(self) -> Pair:
        """The rows and columns of sums that a window needs."""
        (rows, cols), (pool_y, pool_x) = self.result.positions, self.finish.pool.size
        return rows * pool_y, cols * pool_x

    @property
    def load_taps(self) -> int:
        return self.load.pool.size[0] * self.load.pieces * self.load.pool.size[1]

    @property
    def possible(self) -> bool:
        load, pool = self.load, self.finish.pool
        simple_load = not (load.before or any(load.pool.padding) or any(self.conv.padding)) and load.pool.kind == "max"
        simple_pool = pool.size == pool.stride and pool.kind == "max" and not any(pool.padding)
        return (
            self.source.format == "half"
            and (self.blocks == 1 or self.conv.size != (1, 1))  # Each block reads the whole input, for one tap.
            and (load.empty or (simple_load and self.load_taps <= MOST_LOAD_TAPS and (not load.after or self.biased)))
            and (not self.finish.pools or (simple_pool and not self.result.shared and self.result.format == "half"))
        )

    @property
    def biased(self) -> bool:
        return self.load.bias is not None


@dataclass(frozen=True, eq=False)
class Tiling:
    """A task in tiles of `cells` cells. Lengths are in vectors, and names are those of resident.cu."""

    task: Task
    cells: int
    ahead: int

    @cached_property
    def constants(self) -> dict[str, int]:
        task, (load_h, load_w), load_sx = self.task, self.task.load.pool.size, self.task.load.pool.stride[1]
        staged, dense, (kh, kw) = not task.load.empty, task.result.shared, task.conv.size
        raw_tap = task.source.spacing[1] if task.source.spacing else 8
        tap, cell_step = (raw_tap * load_sx, 8) if dense else (8, 8 * task.conv.stride[1])
        ring_cells = ceil_div((self.cells - 1) * cell_step + (kw - 1) * tap + 8, 8)
        raw_cell = 8 if dense else load_sx * raw_tap
        span = (ring_cells - 1) * raw_cell + (load_w - 1) * raw_tap + 8 if staged else 8 * ring_cells
        line, raw_line = 8 * ring_cells + staged, round_up(span - 1, 8) + 1
        biases = ring_cells * round_up(task.load_taps, 4) * task.chunks * task.biased
        ring = (kh if staged else kh + self.ahead) * task.chunks * line
        landing = self.ahead * (load_h * task.source.chunks * raw_line + biases) * staged
        landing += (self.ahead if staged else kh + self.ahead) * 16 * self.cells * (task.conv.bias.ndim == 3)
        common = math.gcd(tap, cell_step)
        return {
            "STAGED": staged, "AHEAD": self.ahead, "CELLS": self.cells, "TILES": ceil_div(task.sums[1], self.cells),
            "TAP": tap, "CELL_STEP": cell_step, "REUSE_CELLS": tap // common, "REUSE_TAPS": cell_step // common,
            "LINE": line, "RING_CELLS": ring_cells, "WORKER_VECTORS": round_up(ring + landing, 8),
            "RAW_TAP": raw_tap, "RAW_CELL": raw_cell, "RAW_LINE": raw_line, "LANDING_SPAN": span,
        }  # fmt: skip

    @property
    def shared_bytes(self) -> int:
        return 2 * 16 * self.constants["WORKER_VECTORS"]

    @property
    def registers(self) -> int:
        task = self.task
        above = self.cells // task.finish.pool.size[1] * 2 // task.finish.pieces if task.finish.pool.size[0] > 1 else 0
        return 4 * task.products + 4 * self.cells + above

    @property
    def cost(self) -> float:
        """Of a window's row, or of a cell of a shared map."""
        row = self.cells * self.task.products + ROW_OVERHEAD
        return row / self.cells if self.task.result.shared else row * self.constants["TILES"]


def choose_tiling(task: Task, target: Target) -> Tiling | None:
    """The cheapest tiling that fits, or None."""
    if not task.possible:
        return None
    pool_x, widest = task.finish.pool.size[1], 32 if task.result.shared else min(task.sums[1], 32)
    # Rows are fetched as far ahead as a new item needs before its first product. Finishing a row outlasts a fetch.
    aheads = range(max(task.conv.size[0], 2), 0, -1) if task.load.empty else STAGED_AHEADS
    tilings = [Tiling(task, cells, ahead) for cells in range(pool_x, widest + 1, pool_x) for ahead in aheads]
    fitting = [t for t in tilings if t.registers <= REGISTERS and t.shared_bytes <= target.shared_bytes]
    wide = [t for t in fitting if t.cells >= FEWEST_CELLS]  # Below that, the products cannot hide a row's other work.
    return min(wide, key=lambda tiling: tiling.cost, default=None)


@lru_cache(maxsize=256)
def _strip(rows: int, across: int, workers: int, taps: int) -> int:
    """The length of strips that share out evenly, without starting a new one too often."""
    lengths = {ceil_div(rows, strips) for strips in range(1, min(rows, 2 * workers) + 1)}
    return min(lengths, key=lambda n: (ceil_div(ceil_div(rows, n) * across, workers) * (n + taps / 2), n))


def _load_bias(task: Task, bias: np.ndarray) -> np.ndarray:
    """As `finish_row` reads it: (row, col, 4 taps, chunk, channel pair, tap, channel)."""
    pool, stored = task.load.pool, to_half(take_channels(bias, task.source.order))
    boxes = np.lib.stride_tricks.sliding_window_view(stored, pool.size, (1, 2))[:, :: pool.stride[0], :: pool.stride[1]]
    rows, cols = boxes.shape[1:3]
    # (piece, channel, row, col, dy, dx) -> (row, col, tap = (dy, piece, dx), channel)
    taps = boxes.reshape(task.load.pieces, -1, *boxes.shape[1:]).transpose(2, 3, 4, 0, 5, 1)
    taps = taps.reshape(rows, cols, task.load_taps, -1)
    taps = np.pad(taps, ((0, 0), (0, 0), (0, -task.load_taps % 4), (0, 0)))
    return taps.reshape(rows, cols, -1, 4, task.chunks, 4, 2).transpose(0, 1, 2, 4, 5, 3, 6)


def _arrays(task: Task) -> dict[str, np.ndarray]:
    conv, (rows, cols) = task.conv, task.sums
    if conv.bias.ndim == 3:
        conv = replace(conv, bias=conv.bias[:, :rows, :cols])
    first_pieces = task.source.order[: 8 * task.chunks]
    inputs = replace(task.source, order=np.where(first_pieces < 0, -1, first_pieces // task.load.pieces))
    weights, bias = filters_of(conv, inputs, task.result, task.finish.pieces, 64)
    # Each thread's share of a product's 64 x 16 filters is one vector:
    # (block, warp, half, row, k16, k8, quad, pair, ky, kx) -> (block, ky, k16, kx, warp, row, quad, k8, half, pair)
    fragments = to_half(weights).reshape(task.blocks, 4, 2, 8, -1, 2, 4, 2, *conv.size)
    arrays = {"weights": fragments.transpose(0, 8, 4, 9, 1, 3, 6, 5, 2, 7), "bias": bias_pairs(bias)}
    return arrays if task.load.bias is None else arrays | {"load_bias": _load_bias(task, task.load.bias)}


def resident(name: str, tiling: Tiling, target: Target) -> Step:
    task, source, result = tiling.task, tiling.task.source, tiling.task.result
    load, conv, arrays = task.load.pool, task.conv, _arrays(task)
    constants = map_constants(source, result) | conv_constants(conv) | tiling.constants
    constants |= {
        "CHUNKS": task.chunks, "BLOCKS": task.blocks, "SUM_ROWS": task.sums[0], "SUM_COLS": task.sums[1],
        "PIECES": task.finish.pieces, "POOL_Y": task.finish.pool.size[0], "POOL_X": task.finish.pool.size[1],
        "LOAD_H": load.size[0], "LOAD_W": load.size[1], "LOAD_SY": load.stride[0], "LOAD_SX": load.stride[1],
        "LOAD_PIECES": task.load.pieces, "LOAD_BIAS": task.biased, "LOAD_ACTIVATION": bool(task.load.after),
        "LOAD_COLS": arrays["load_bias"].shape[1] if task.biased else 0, "TURNS": target.wgmma,
    }  # fmt: skip
    if result.shared:
        constants |= {"SY": 1, "SX": 1}  # The stride has gone into the result's spacing.
    functions = task.finish.functions + activation("after_load", task.load.after)
    # Workers come in twos, and must be a multiple of the blocks of filters.
    unit = math.lcm(2, task.blocks)
    workers = max(2 * target.multiprocessors // unit, 1) * unit // task.blocks

    def grid(count: int, pitch: int) -> Grid:
        items, across, strip = count // 8 * constants["TILES"], 0, 0
        if source.spacing and result.shared:
            walk = load.stride[0] * source.spacing[0] * pitch
            rows, across = ceil_div(count, walk), ceil_div(walk, 8 * tiling.cells)
            strip = _strip(rows, across, workers, conv.size[0])
            items = ceil_div(rows, strip) * across
        return Grid(round_up(min(items, workers) * task.blocks, unit) // 2, items, across, strip)

    taps = [(conv.size[axis] - 1) * load.stride[axis] + load.size[axis] for axis in (0, 1)]
    return Step(
        f"{name} (resident)",
        assemble("resident.cu", constants, functions + (wgmma_operands(tiling.cells) if target.wgmma else "")),
        result,
        source.span((taps[0], taps[1]) if result.shared else source.extent),
        arrays,
        grid,
        shared_bytes=tiling.shared_bytes,
        overrun=16 * constants["LANDING_SPAN"] * result.shared,
        flops=2 * conv.weights.size * task.sums[0] * task.sums[1],
    )
