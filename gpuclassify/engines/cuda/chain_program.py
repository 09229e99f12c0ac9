"""A chain's steps on a GPU: the memory that they need, and the launches that take an image to class scores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpuclassify.box import Triple
from gpuclassify.engines.cuda.chain_plans import plan_sgemm
from gpuclassify.engines.cuda.plan import Mark, Plan, Program, Schedule, Scores
from gpuclassify.gpu.cache import compile_all
from gpuclassify.gpu.cards import Card
from gpuclassify.gpu.driver import Driver, Stream
from gpuclassify.kernels.chain.launch import ARRAYS, JOB, ChainLaunch
from gpuclassify.kernels.chain.maps import BUNDLE
from gpuclassify.kernels.operands import ceil_div, round_up
from gpuclassify.model.chain import Chain
from gpuclassify.model.network import Model

SGEMM_BATCH = 8192
"""The windows that cuBLAS takes at once if they fit, or more where they are small."""
MAX_CACHED_SCHEDULES = 64


@dataclass(frozen=True)
class ChainSchedule(Schedule):
    """Shared steps run once, between the first two buffers. The others run for each batch, between the last two."""

    across: int
    """Sites in a row of the scores."""
    sites: int
    """Sites that are scored."""
    batch: int
    counts: tuple[int, ...]
    """The sites of the image, then of each shared step's result."""
    step: int


class ChainPlan(Plan):
    """A chain as a list of steps. The first `shared` of them make maps that all windows share."""

    addressable_bytes = 6 << 30

    def __init__(
        self, model: Model, chain: Chain, steps: Sequence[ChainLaunch], instructions: str | None = None
    ) -> None:
        self.model = model
        self.steps = steps
        self.instructions = instructions
        self._chain = chain
        self.shared = sum(step.result.shared for step in steps)
        self.is_dense = self.shared == len(steps)
        self.batch = BUNDLE
        """Windows for each launch."""
        self._schedule = lru_cache(MAX_CACHED_SCHEDULES)(self._make_schedule)

    def suit(self, card: Card, max_buffer_bytes: int) -> None:
        super().suit(card, max_buffer_bytes)
        max_flops_per_window = max([1, *(step.flops for step in self.steps[self.shared :])])
        windows_per_second = int(self.max_flops_per_launch / max_flops_per_window)
        limit_by_time = max(windows_per_second // BUNDLE, 1) * BUNDLE
        limit_by_memory = self.best_batch(max_buffer_bytes // 2, card.multiprocessors)
        self.batch = min(limit_by_memory, limit_by_time)

    def can_record(self, schedule: Schedule) -> bool:
        return self.instructions is not None  # The others call cuBLAS.

    def flops(self) -> dict[str, float]:
        return {step.name: step.flops for step in self.steps}

    def sources(self) -> list[str]:
        return [step.source for step in self.steps if step.source]

    def exact(self) -> Plan:
        """The `sgemm` plan. Its windows share nothing, so that it fits any tile that this plan does."""
        return ChainPlan(self.model, self._chain, plan_sgemm(self._chain, share=False))

    def load(self, driver: Driver, stream: Stream) -> Program:
        return ChainProgram(driver, self, stream)

    def slot(self, index: int) -> int:
        """The buffer of a step's result. That of the image, step -1, is 0."""
        return (index + 1) % 2 + 2 * (index >= self.shared)

    def bytes_for(self, results: Triple) -> float:
        if any(step.flops * math.prod(results) > self.max_flops_per_launch for step in self.steps[: self.shared]):
            return math.inf
        return sum(self._schedule(*results[1:], 1, self.batch).sizes)

    def schedule(self, source: Triple, step: int, passes: int) -> ChainSchedule:
        window_rows, window_cols = self._chain.window
        rows = source[1] - window_rows + 1
        cols = source[2] - window_cols + 1
        return self._schedule(rows, cols, step, self.batch)

    def _make_schedule(self, rows: int, cols: int, stride: int, batch: int) -> ChainSchedule:
        """The schedule for so many windows. With a stride, unshared steps compute the wanted rows alone."""
        cols = round_up(cols, 8)
        pitch = round_up(cols + self._chain.window[1] - 1, 8)

        # Working backwards, each shared map needs the sites of the next, and those that its reader reaches.
        counts = [(rows - 1) * pitch + cols]
        for step in reversed(self.steps[: self.shared + 1]):
            counts.insert(0, round_up(counts[0] + step.reach[0] * pitch + step.reach[1], 8))

        if self.is_dense:
            across = pitch
            sites = counts[-1]
            batch = sites
        else:
            across = cols
            sites = ceil_div(rows, stride) * cols
            batch = min(batch, sites)

        sizes = [4 * self.model.channels * counts[0], 0, 0, 0]
        for index, step in enumerate(self.steps):
            size = step.result.size(counts[index + 1] if index < self.shared else batch)
            is_last = index == len(self.steps) - 1
            overrun = 0 if is_last else self.steps[index + 1].overrun
            slot = self.slot(index)
            sizes[slot] = max(sizes[slot], size + overrun)

        return ChainSchedule(
            passes=1,
            pitch=pitch,
            rows=counts[0],
            count=counts[0],
            sizes=tuple(sizes),
            across=across,
            sites=sites,
            batch=batch,
            counts=tuple(counts[: self.shared + 1]),
            step=stride,
        )

    def best_batch(self, max_bytes: int, multiprocessors: int) -> int:
        """The most windows worth taking at once that fit in `max_bytes`. It may be too many if none does."""
        bundle_bytes = sum(self._schedule(1, BUNDLE, 1, BUNDLE).sizes[2:])
        window_bytes = max(bundle_bytes // BUNDLE, 1)
        fitting = max_bytes // window_bytes

        uses_cublas = any(step.product for step in self.steps)
        if uses_cublas:
            wanted = max(SGEMM_BATCH, (256 << 20) // window_bytes)
            windows = min(wanted, fitting)
            multiple = 128 if windows >= 128 else 8
            return max(windows // multiple * multiple, 8)

        # Whole rounds for all multiprocessors leave none idle at the end of a launch.
        windows = min(fitting // BUNDLE * BUNDLE, 8 * 256 * multiprocessors)
        for multiple in (256 * multiprocessors, 16 * multiprocessors):
            if multiple <= windows:
                return windows // multiple * multiple
        return max(windows, BUNDLE)


class ChainProgram(Program):
    """A chain's kernels and weights, on a GPU."""

    def __init__(self, driver: Driver, plan: ChainPlan, stream: Stream) -> None:
        self._driver = driver
        self._plan = plan
        self._stream = stream
        codes = iter(compile_all(driver, plan.sources()))
        self._kernels = [
            driver.load(next(codes), "layer", step.shared_bytes) if step.source else None for step in plan.steps
        ]
        self._arrays = []
        for step in plan.steps:
            self._arrays.append({name: driver.stage(array, stream) for name, array in step.arrays.items()})

    def scores(
        self, fold: int, schedule: Schedule, buffers: Sequence[int], overflow: int, mark: Mark
    ) -> Iterator[Scores]:
        assert isinstance(schedule, ChainSchedule)
        plan = self._plan
        counts = schedule.counts
        pitch = schedule.pitch
        across = schedule.across

        def launch(index: int, count: int, in_count: int, first: int) -> None:
            step = plan.steps[index]
            arrays = self._arrays[index]
            source = buffers[plan.slot(index - 1)]
            result = buffers[plan.slot(index)]
            if step.product:
                product = step.product._replace(m=step.product.m * count)
                self._driver.sgemm(product, source, arrays["weights"].address, result, self._stream)
            else:
                blocks, *work_items = step.launch(count, pitch)
                constants = (arrays[name].address if name in arrays else 0 for name in ARRAYS)
                addresses = (source, result, *constants, overflow)
                sizes = (count, in_count, first, across, pitch, pitch * schedule.step)
                job = np.array((*addresses, *sizes, *work_items), JOB)
                shape = (blocks, step.threads, step.shared_bytes)
                self._driver.launch(self._kernels[index], shape, job, self._stream)
            mark(step.name)

        for index in range(plan.shared):
            launch(index, counts[index + 1], counts[index], 0)

        scores_address = buffers[plan.slot(len(plan.steps) - 1)]
        thin = (schedule.step if plan.is_dense else 1, schedule.step)
        for first in range(0, schedule.sites, schedule.batch):
            count = min(schedule.batch, schedule.sites - first)
            for index in range(plan.shared, len(plan.steps)):
                launch(index, count, counts[-1], first)
            yield Scores(scores_address, first, count, across, schedule.sites, count, thin=thin)
