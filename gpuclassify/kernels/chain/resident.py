"""Launcher of resident.cu: whether a convolution suits it, and in which shape."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from gpuclassify.kernels.architecture import Architecture
from gpuclassify.kernels.chain.epilogue import Epilogue, conv_constants
from gpuclassify.kernels.chain.launch import ChainLaunch, Launch
from gpuclassify.kernels.chain.maps import MapLayout, map_constants
from gpuclassify.kernels.chain.packing import bias_pairs, filters_of
from gpuclassify.kernels.operands import ceil_div, round_up, split, take_channels, to_half
from gpuclassify.kernels.source import activation, assemble
from gpuclassify.model.layers import ConvLayer, Pair

REGISTERS = 228
"""How many of a thread's 255 registers the filters, accumulators and a pool's earlier rows may take."""
ROW_OVERHEAD = 100
"""What a row costs besides its products, in products of one cell."""
MAX_LOAD_TAPS = 18
"""The most values that an epilogue which is done while loading may compare for one input."""
STAGED_AHEADS = (2, 1)
"""The choices of how many rows are fetched early, where they pass through such an epilogue."""
MIN_CELLS = 4
"""In a narrower tile, the products cannot hide a row's other work."""


@dataclass(frozen=True, eq=False)
class Fusion:
    """A convolution, with what it does to its input (`load`) and to its accumulators (`epilogue`)."""

    load: Epilogue
    conv: ConvLayer
    epilogue: Epilogue
    source: MapLayout
    result: MapLayout

    @property
    def chunks(self) -> int:
        """The chunks that the convolution reads, after the load's maxout."""
        return self.source.chunks // self.load.pieces

    @property
    def parts(self) -> int:
        """The fp16 parts of a value, which is also the number of workers in a team."""
        return 2 if self.source.format == "split" else 1

    @property
    def products(self) -> int:
        """The tensor-core products for one cell: one for each tap and 16 channels."""
        return self.conv.size[0] * self.conv.size[1] * self.chunks // 2

    @property
    def slabs(self) -> int:
        """The filters, in groups of 64."""
        return ceil_div(len(self.result.order) * self.epilogue.pieces, 64)

    @property
    def acc_extent(self) -> Pair:
        """The rows and columns of accumulators that a window needs."""
        rows, cols = self.result.positions
        pool_y, pool_x = self.epilogue.pool.size
        return rows * pool_y, cols * pool_x

    @property
    def load_taps(self) -> int:
        return self.load.pool.size[0] * self.load.pieces * self.load.pool.size[1]

    @property
    def possible(self) -> bool:
        """Whether resident.cu can do all of this, in some tiling."""
        has_whole_products = self.chunks % (2 * self.parts) == 0
        rereads_for_one_tap = self.slabs != 1 and self.conv.size == (1, 1)  # Each slab reads the whole input.
        return has_whole_products and not rereads_for_one_tap and self._load_is_possible and self._pool_is_possible

    @property
    def _load_is_possible(self) -> bool:
        load = self.load
        if load.empty:
            return True
        if load.before or load.pool.kind != "max":
            return False
        if any(load.pool.padding) or any(self.conv.padding):
            return False
        if load.after and not self.biased:
            return False
        return self.load_taps <= MAX_LOAD_TAPS

    @property
    def _pool_is_possible(self) -> bool:
        if not self.epilogue.pools:
            return True
        pool = self.epilogue.pool
        is_simple = pool.size == pool.stride and pool.kind == "max" and not any(pool.padding)
        return is_simple and not self.result.shared and self.result.format != "float"

    @property
    def biased(self) -> bool:
        """Whether the load adds the previous layer's untied bias."""
        return self.load.bias is not None


@dataclass(frozen=True, eq=False)
class ResidentTiling:
    """A fusion in tiles of `cells` cells. Lengths are in vectors, and names are those of resident.cu."""

    fusion: Fusion
    cells: int
    ahead: int
    turing: bool
    """Whether the card is Turing, whose copies do not run in the background, so biases are read where they lie."""

    @cached_property
    def constants(self) -> dict[str, int]:
        fusion = self.fusion
        load_h, load_w = fusion.load.pool.size
        load_sx = fusion.load.pool.stride[1]
        staged = not fusion.load.empty
        dense = fusion.result.shared
        kh, kw = fusion.conv.size

        # Distances between taps and between cells: in the source ("raw"), and in the ring.
        raw_tap = fusion.source.dilation[1] if fusion.source.dilation else 8
        tap = raw_tap * load_sx if dense else 8
        cell_step = 8 if dense else 8 * fusion.conv.stride[1]
        ring_cells = ceil_div((self.cells - 1) * cell_step + (kw - 1) * tap + 8, 8)
        raw_cell = 8 if dense else load_sx * raw_tap
        span = (ring_cells - 1) * raw_cell + (load_w - 1) * raw_tap + 8 if staged else 8 * ring_cells

        # A worker's shared memory: the ring, and the place where rows and biases land.
        line = 8 * ring_cells + staged
        raw_line = round_up(span - 1, 8) + 1
        biases = ring_cells * round_up(fusion.load_taps, 4) * fusion.chunks * fusion.biased
        ring = (kh if staged else kh + self.ahead) * fusion.chunks * line
        landing = self.ahead * (load_h * fusion.source.chunks * raw_line + biases) * staged
        row_bias = 16 * self.cells * (fusion.conv.bias.ndim == 3 and not self.turing)
        landing += (self.ahead if staged else kh + self.ahead) * row_bias

        common = math.gcd(tap, cell_step)
        tiles = ceil_div(fusion.acc_extent[1], self.cells)
        return {
            "STAGED": staged,
            "AHEAD": self.ahead,
            "CELLS": self.cells,
            "TILES": tiles,
            "ROW_BIAS": row_bias,
            "TAP": tap,
            "CELL_STEP": cell_step,
            "REUSE_CELLS": tap // common,
            "REUSE_TAPS": cell_step // common,
            "LINE": line,
            "RING_CELLS": ring_cells,
            "WORKER_VECTORS": round_up(ring + landing, 8),
            "RAW_TAP": raw_tap,
            "RAW_CELL": raw_cell,
            "RAW_LINE": raw_line,
            "LANDING_SPAN": span,
        }

    @property
    def above(self) -> int:
        """The pairs of values that a thread keeps of a pool's earlier rows."""
        epilogue = self.fusion.epilogue
        pool_y, pool_x = epilogue.pool.size
        return self.cells // pool_x * 2 // epilogue.pieces if pool_y > 1 else 0

    @property
    def shared_bytes(self) -> int:
        """Both workers' own memory, and with split operands the sums that they hand over and a pool's earlier rows."""
        team = 128 * self.cells + 64 * self.above if self.fusion.parts == 2 else 0
        return 16 * (2 * self.constants["WORKER_VECTORS"] + team)

    @property
    def registers(self) -> int:
        return 4 * self.fusion.products + 4 * self.cells + (self.above if self.fusion.parts == 1 else 0)

    @property
    def cost(self) -> float:
        """The time, in products of one cell, of a window's row or of a cell of a shared map."""
        row = self.cells * self.fusion.products + ROW_OVERHEAD
        return row / self.cells if self.fusion.result.shared else row * self.constants["TILES"]


def choose_tiling(fusion: Fusion, target: Architecture) -> ResidentTiling | None:
    """The cheapest tiling that fits, or None."""
    if not fusion.possible:
        return None
    pool_x = fusion.epilogue.pool.size[1]
    widest = 32 if fusion.result.shared else min(fusion.acc_extent[1], 32)
    # Rows are fetched as far ahead as a new item needs before its first product. A staged row outlasts a fetch.
    aheads = range(max(fusion.conv.size[0], 2), 0, -1) if fusion.load.empty else STAGED_AHEADS
    widths = range(pool_x, widest + 1, pool_x)
    tilings = [ResidentTiling(fusion, cells, ahead, target.turing) for cells in widths for ahead in aheads]
    fitting = [
        tiling for tiling in tilings if tiling.registers <= REGISTERS and tiling.shared_bytes <= target.shared_bytes
    ]
    wide = [tiling for tiling in fitting if tiling.cells >= MIN_CELLS]
    return min(wide, key=lambda tiling: tiling.cost, default=None)


@lru_cache(maxsize=256)
def _strip(rows: int, across: int, workers: int, taps: int) -> int:
    """The length of strips that share out evenly, without starting a new one too often."""

    def cost(length: int) -> tuple[float, int]:
        items = ceil_div(rows, length) * across
        rounds = ceil_div(items, workers)
        return rounds * (length + taps / 2), length

    lengths = {ceil_div(rows, strips) for strips in range(1, min(rows, 2 * workers) + 1)}
    return min(lengths, key=cost)


def _load_bias(fusion: Fusion, bias: np.ndarray) -> np.ndarray:
    """The previous layer's bias as `load_epilogue` reads it: a vector has a thread's biases for 4 taps."""
    pool = fusion.load.pool
    stored = take_channels(bias, fusion.source.order)
    boxes = np.lib.stride_tricks.sliding_window_view(stored, pool.size, (1, 2))[:, :: pool.stride[0], :: pool.stride[1]]
    rows, cols = boxes.shape[1:3]
    # (piece, channel, row, col, dy, dx) -> (row, col, tap = (dy, piece, dx), channel)
    taps = boxes.reshape(fusion.load.pieces, -1, *boxes.shape[1:]).transpose(2, 3, 4, 0, 5, 1)
    taps = taps.reshape(rows, cols, fusion.load_taps, -1)
    taps = np.pad(taps, ((0, 0), (0, 0), (0, -fusion.load_taps % 4), (0, 0)))
    # (row, col, 4 taps, tap, worker, chunk, pair, channel) -> (row, worker, col, 4 taps, ...)
    taps = taps.reshape(rows, cols, -1, 4, fusion.parts, fusion.chunks // fusion.parts, 4, 2)
    if fusion.parts == 2:
        return taps.transpose(0, 4, 1, 2, 7, 5, 6, 3)  # (..., channel, chunk, pair, tap), in fp32
    return to_half(taps).transpose(0, 4, 1, 2, 5, 6, 3, 7)  # (..., chunk, pair, tap, channel)


def _arrays(fusion: Fusion) -> dict[str, np.ndarray]:
    """The weights and biases, packed as resident.cu reads them."""
    conv = fusion.conv
    rows, cols = fusion.acc_extent
    if conv.bias.ndim == 3:
        conv = replace(conv, bias=conv.bias[:, :rows, :cols])
    first_pieces = fusion.source.order[: 8 * fusion.chunks]
    inputs = replace(fusion.source, order=np.where(first_pieces < 0, -1, first_pieces // fusion.load.pieces))
    weights, bias = filters_of(conv, inputs, fusion.result, fusion.epilogue.pieces, 64)
    # Each thread's share of a product's 64 x 16 filters is one vector:
    # (part, slab, warp, half, row, worker, k16, k8, quad, pair, ky, kx)
    # -> (slab, worker, ky, part, k16, kx, warp, row, quad, k8, half, pair)
    parts = fusion.parts
    halves = split(weights) if parts == 2 else to_half(weights)
    fragments = halves.reshape(parts, fusion.slabs, 4, 2, 8, parts, -1, 2, 4, 2, *conv.size)
    arrays = {"weights": fragments.transpose(1, 5, 10, 0, 6, 11, 2, 4, 8, 7, 3, 9), "bias": bias_pairs(bias / parts)}
    if fusion.load.bias is not None:
        arrays["load_bias"] = _load_bias(fusion, fusion.load.bias)
    return arrays


def resident(name: str, tiling: ResidentTiling, target: Architecture) -> ChainLaunch:
    """The step that runs resident.cu in this tiling."""
    fusion = tiling.fusion
    source = fusion.source
    result = fusion.result
    load = fusion.load.pool
    conv = fusion.conv
    pool = fusion.epilogue.pool
    arrays = _arrays(fusion)
    acc_rows, acc_cols = fusion.acc_extent
    constants = map_constants(source, result) | conv_constants(conv) | tiling.constants
    constants |= {
        "CHUNKS": fusion.chunks,
        "SLABS": fusion.slabs,
        "ACC_ROWS": acc_rows,
        "ACC_COLS": acc_cols,
        "PIECES": fusion.epilogue.pieces,
        "POOL_Y": pool.size[0],
        "POOL_X": pool.size[1],
        "LOAD_H": load.size[0],
        "LOAD_W": load.size[1],
        "LOAD_SY": load.stride[0],
        "LOAD_SX": load.stride[1],
        "LOAD_PIECES": fusion.load.pieces,
        "LOAD_BIAS": fusion.biased,
        "LOAD_ACTIVATION": bool(fusion.load.after),
        "LOAD_COLS": arrays["load_bias"].shape[2] if fusion.biased else 0,
        "TURNS": target.wgmma,
    }
    if result.shared:
        constants |= {"SY": 1, "SX": 1}  # The stride has gone into the result's dilation.
    functions = fusion.epilogue.functions + activation("after_load", fusion.load.after)

    # Workers come in twos, and must be a multiple of those that one item takes.
    workers_per_item = fusion.slabs * fusion.parts
    worker_multiple = math.lcm(2, workers_per_item)
    workers = max(2 * target.multiprocessors // worker_multiple, 1) * worker_multiple // workers_per_item

    def launch(count: int, pitch: int) -> Launch:
        items = count // 8 * constants["TILES"]
        across = 0
        strip = 0
        if source.dilation and result.shared:
            row_step = load.stride[0] * source.dilation[0] * pitch
            rows = ceil_div(count, row_step)
            across = ceil_div(row_step, 8 * tiling.cells)
            strip = _strip(rows, across, workers, conv.size[0])
            items = ceil_div(rows, strip) * across
        return Launch(round_up(min(items, workers) * workers_per_item, worker_multiple) // 2, items, across, strip)

    taps = [(conv.size[axis] - 1) * load.stride[axis] + load.size[axis] for axis in (0, 1)]
    return ChainLaunch(
        f"{name} (resident)",
        assemble("chain/resident.cu", constants, functions + target.definitions(tiling.cells)),
        result,
        source.span((taps[0], taps[1]) if result.shared else source.extent),
        arrays,
        launch,
        shared_bytes=tiling.shared_bytes,
        overrun=16 * constants["LANDING_SPAN"] * result.shared,
        flops=2 * conv.weights.size * acc_rows * acc_cols,
    )
