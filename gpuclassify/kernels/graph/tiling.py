"""The tiles of convolve.cu, chosen for each layer by a model of the cycles that it takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product

from gpuclassify.box import Triple
from gpuclassify.kernels.architecture import Architecture
from gpuclassify.kernels.operands import ceil_div, round_up

WIDTHS = (16, 32, 64, 96, 128, 192, 256)
BOXES = ((1, 1), (2, 1), (4, 1), (4, 2))
"""A consumer's patches, down and across."""
LINEAR_PATCHES = (1, 2, 4, 8)
DEPTHS = (2, 4, 8)
MAX_SLOTS = 4
MAX_PRODUCTS = 27
"""For one patch in one stage."""
MAX_PENDING_SITES = 32
"""For one producer thread in one stage."""
CONSUMER_THREADS = 256

MAX_ACCUMULATORS = 128
MAX_FRAGMENT_REGISTERS = 36
WGMMA_DATA_REGISTERS = {128: 192, 256: 160}
"""What a consumer thread has for accumulators, fragments and a residual, by the number of producer threads."""
MMA_DATA_REGISTERS = 112


@dataclass(frozen=True)
class Workload:
    """All that the choice of a convolution's tiles depends on."""

    target: Architecture
    filters: int
    size: Triple
    stride: Triple
    dilation: Triple
    left_padding: int
    piece_chunks: tuple[int, ...]
    """The chunks of each source."""
    band_chunks: tuple[int, ...]
    """For a grouped convolution, the chunks that a group of each of `WIDTHS` reads. Otherwise it is empty."""
    items: int
    """How many a batch usually has."""
    grid: Triple
    """The usual size of the result."""
    padded_grid: Triple | None
    """`Filters.padded_grid`, if linear tiles can have several taps: the stride is 1, and the size never changes."""
    is_split: bool
    is_pending: bool
    is_resampled: bool
    is_per_item: bool
    """Whether a tile must lie in one item, for the sake of its affine map or its moments."""
    has_residual: bool
    has_pool: bool
    has_moments: bool
    has_head: bool


@dataclass(frozen=True)
class GraphTiling:
    """The parameters of convolve.cu for one layer."""

    work: Workload
    width: int
    """The filters of a group."""
    is_linear: bool
    down: int
    across: int
    depth: int
    tap_rows: int
    tap_cols: int
    in_registers: bool
    slots: int = MAX_SLOTS
    alignment: int = 8
    """The staged rows start at multiples of so many vectors: whole lines of the cache, or at least whole sectors."""

    # Tiles and stages

    @property
    def groups(self) -> int:
        return ceil_div(self.work.filters, self.width)

    @property
    def taps(self) -> int:
        return self.tap_rows * self.tap_cols

    @property
    def patches(self) -> int:
        return self.down * self.across

    @cached_property
    def slices(self) -> int:
        """The stages that cover the channels."""
        if self.work.band_chunks:
            return ceil_div(self.work.band_chunks[WIDTHS.index(self.width)], self.depth)
        return sum(ceil_div(chunks, self.depth) for chunks in self.work.piece_chunks)

    @property
    def stages(self) -> int:
        products = 3 if self.work.is_split else 1
        return products * math.prod(self.work.size) // self.taps * self.slices

    @property
    def counts_padding(self) -> bool:
        """Whether its sites are those of the padded grid."""
        return self.is_linear and self.taps > 1

    def run_items(self, items: int) -> int:
        """How many items of a batch share their tiles."""
        return items if self.is_linear and not self.work.is_per_item else 1

    def counts(self, grid: Triple, items: int) -> Triple:
        """The tiles of a run of items along z, y and x, for one group."""
        if self.is_linear:
            return 1, 1, ceil_div(self.run_items(items) * math.prod(grid), 128 * self.down)
        return grid[0], ceil_div(grid[1], 8 * self.down), ceil_div(grid[2], 16 * self.across)

    def tiles(self, grid: Triple, items: int) -> int:
        runs = items // self.run_items(items)
        return runs * math.prod(self.counts(grid, items)) * self.groups

    @property
    def drifts(self) -> bool:
        """Whether the consumers may run apart. That gains nothing on maps of one site, where a block has one tile."""
        return self.work.target.wgmma and math.prod(self.work.grid) > 1

    # Registers, for each consumer thread

    @property
    def accumulators(self) -> int:
        return self.patches * self.width // 2

    @property
    def fragments(self) -> int:
        """How many patches' worth of input one column of taps reads for one column of patches."""
        separate = self.down * self.tap_rows
        if self.in_registers and not self.is_linear and self.work.dilation[1] == 1:
            return min((self.down - 1) * self.row_stride + self.tap_rows, separate)
        return separate

    @property
    def registers_with_residual(self) -> int:
        residual = self.patches * max(self.width, 32) // 4
        return self.accumulators + residual + (4 * self.fragments if self.in_registers else 0)

    @cached_property
    def producer_threads(self) -> int:
        """Two warpgroups are faster, but only Hopper can pass their registers on, and some consumers need them all."""
        work = self.work
        if not work.target.wgmma or self.width > 192:
            return 128
        if work.has_residual and not work.is_pending and not work.is_split:
            return 256 if self.registers_with_residual <= WGMMA_DATA_REGISTERS[256] else 128
        return 256

    @property
    def loads_residual_early(self) -> bool:
        """Whether a consumer can hold the residual during the products."""
        limit = WGMMA_DATA_REGISTERS[self.producer_threads] if self.work.target.wgmma else MMA_DATA_REGISTERS
        return not self.work.is_split and self.registers_with_residual <= limit

    # Shared memory

    @property
    def row_stride(self) -> int:
        return self.work.stride[1] if self.tap_rows > 1 else 1

    @property
    def col_stride(self) -> int:
        return self.work.stride[2] if self.tap_cols > 1 else 1

    @cached_property
    def staged(self) -> tuple[int, int]:
        """The rows and columns of input that a stage loads."""
        work = self.work
        row_reach = (self.tap_rows - 1) * work.dilation[1]
        col_reach = (self.tap_cols - 1) * work.dilation[2]
        if self.is_linear:
            pitch = work.padded_grid[2] if work.padded_grid else 0
            return 1, round_up(128 * self.down + row_reach * pitch + col_reach, 32)  # Similar sizes share a kernel.
        rows = (8 * self.down - 1) * self.row_stride + row_reach + 1
        cols = (16 * self.across - 1) * self.col_stride + col_reach + 1
        return rows, cols

    @property
    def pitch(self) -> int:
        return round_up(self.staged[1], self.alignment)

    @property
    def margin(self) -> int:
        """The staged columns to the left of the tile's own."""
        outer_cols = 0 if self.is_linear else self.staged[1] - 16 * self.across * self.col_stride
        return max(min(self.work.left_padding, outer_cols), 0)

    @property
    def copies_through_cache(self) -> bool:
        """Whether neighbours in shared memory are often not the two halves of a sector in device memory."""
        work = self.work
        skips_columns = work.stride[2] > self.col_stride
        has_odd_planes = self.is_linear and self.taps == 1 and math.prod(work.grid) % 2 == 1
        return work.is_resampled or skips_columns or has_odd_planes

    @property
    def team_threads(self) -> int:
        return self.producer_threads // 32 // self.slots * 32

    @property
    def weight_vectors(self) -> int:
        """The weights and biases of a stage."""
        return self.taps * self.depth * self.width + self.width // 4

    @cached_property
    def slot_bytes(self) -> int:
        affines = self.team_threads // 32 * 4 * self.depth if self.work.is_pending else 0
        input_vectors = -self.margin % 8 + self.depth * self.staged[0] * self.pitch
        return 16 * (round_up(self.weight_vectors + affines, 8) + round_up(input_vectors, 8))

    @property
    def shared_bytes(self) -> int:
        warp_moments = 8 * 8 * self.width if self.work.has_moments else 0
        return self.slots * self.slot_bytes + warp_moments

    def fits(self) -> bool:
        if self.work.is_pending and math.prod(self.staged) > MAX_PENDING_SITES * self.team_threads:
            return False
        return self.shared_bytes <= self.work.target.shared_bytes


def _stage_cycles(tiling: GraphTiling) -> float:
    work = tiling.work
    wgmma = work.target.wgmma
    sites = math.prod(tiling.staged)
    input_vectors = tiling.depth * sites
    weights_stay = tiling.slots % tiling.stages == 0 and work.target.multiprocessors % tiling.groups == 0
    weight_vectors = 0 if weights_stay else tiling.weight_vectors

    # The tensor cores, shared memory and the copies work at the same time.
    columns = tiling.depth // 2 * tiling.tap_cols * tiling.across
    products = 2 * columns * tiling.tap_rows * tiling.down
    multiplying = products * tiling.width / 2 * (1 if wgmma else 2)
    if wgmma and tiling.in_registers:
        multiplying += 96 * columns
    reading = 2 * columns * tiling.fragments * 16.0 * min(tiling.col_stride, 8)
    reading += products * tiling.width / 4 * (1 if wgmma else 4 / tiling.down)
    reading += (input_vectors * (3 if work.is_pending else 1) + weight_vectors) / 8
    shifts_sectors = tiling.tap_cols < work.size[2]  # Each tap is then staged apart, at its own column.
    is_slow = tiling.copies_through_cache or shifts_sectors
    copying = 0.19 * weight_vectors + input_vectors * (0.6 if is_slow else 0.19)
    busy = max(multiplying, reading, copying)

    # A slot is refilled while the others are used.
    site_cycles = 68 + tiling.depth * (63 if work.is_pending else 5)
    refilling = 1280 + (sites * site_cycles + 7 * weight_vectors) / tiling.team_threads
    cycles = max(busy, (busy + refilling) / tiling.slots)

    cycles += 0.4 * copying + (75 if wgmma else 300)
    cycles += 0.27 * input_vectors * work.is_pending + 2.7 * tiling.accumulators * work.is_split
    if wgmma:
        cycles *= 1 + 0.02 * (MAX_SLOTS - tiling.slots) + 0.05 * (tiling.producer_threads == 128)
    return cycles


def cycles(tiling: GraphTiling) -> float:
    """A guess at a batch's time, apart from device memory. Its numbers are fitted to layers timed on an H100."""
    work = tiling.work
    accumulator_cycles = 21.0
    if work.has_residual:
        accumulator_cycles += tiling.accumulators / 3 + (0 if tiling.loads_residual_early else 15)
    tile_cycles = tiling.stages * _stage_cycles(tiling) + tiling.accumulators * accumulator_cycles + 200

    grid = work.padded_grid if tiling.counts_padding and work.padded_grid else work.grid
    return ceil_div(tiling.tiles(grid, work.items), work.target.multiprocessors) * tile_cycles


def _tile_shapes(work: Workload) -> Iterator[tuple[bool, int, int, tuple[int, int]]]:
    """Whether a tile is linear, its patches down and across, and the taps of a stage."""
    _, rows, cols = work.size
    for (down, across), taps in product(BOXES, dict.fromkeys([(rows, cols), (1, cols), (1, 1)])):
        yield False, down, across, taps
    if not work.has_pool:
        linear_taps = dict.fromkeys([(rows, cols), (1, 1)] if work.padded_grid else [(1, 1)])
        for down, taps in product(LINEAR_PATCHES, linear_taps):
            yield True, down, 1, taps


def _is_possible(tiling: GraphTiling) -> bool:
    """Whether the kernel can be built so, whatever its slots."""
    work = tiling.work
    if tiling.taps * tiling.depth > 2 * MAX_PRODUCTS or (work.has_head and tiling.width < work.filters):
        return False
    if not work.target.wgmma:  # The operands of mma.sync are always in registers.
        return tiling.in_registers and tiling.patches <= 4
    if not tiling.in_registers:
        return tiling.col_stride == 1  # In shared memory, a cell's sites must lie together.
    saves_reads = tiling.fragments < tiling.down * tiling.tap_rows and tiling.width <= 64
    return (saves_reads or tiling.col_stride > 1) and 4 * tiling.fragments <= MAX_FRAGMENT_REGISTERS


def candidates(work: Workload) -> Iterator[GraphTiling]:
    """The tilings that fit the card, each with as many slots as it can have. With one tap a stage, some always do."""
    widths = [width for width in WIDTHS if width < 2 * work.filters] or WIDTHS[:1]
    for width, (is_linear, down, across, taps) in product(widths, _tile_shapes(work)):
        if down * across * width // 2 * (2 if work.is_split else 1) <= MAX_ACCUMULATORS:
            yield from _with_stages(work, width, is_linear, down, across, taps)


def _with_stages(
    work: Workload, width: int, is_linear: bool, down: int, across: int, taps: tuple[int, int]
) -> Iterator[GraphTiling]:
    for depth, in_registers in product(DEPTHS, (False, True)):
        tiling = GraphTiling(work, width, is_linear, down, across, depth, *taps, in_registers)
        if not _is_possible(tiling):
            continue
        most_slots = 3 if tiling.stages == 3 and tiling.taps > 1 else MAX_SLOTS  # So that each slot keeps its weights.
        for slots, alignment in product(range(most_slots, 1, -1), (8, 2)):
            if (slots, alignment) != (tiling.slots, tiling.alignment):
                tiling = replace(tiling, slots=slots, alignment=alignment)
            if tiling.fits():
                yield tiling
                break


@lru_cache(1024)
def choose_tiling(work: Workload) -> GraphTiling:
    return min(candidates(work), key=cycles)
