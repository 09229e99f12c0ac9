"""A plan loaded on a GPU: its kernels and weights, and the launches that take an image to class scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpuclassify.gpu.cache import compile_all
from gpuclassify.gpu.driver import Driver, Product, Stream
from gpuclassify.kernels.chain.maps import BUNDLE
from gpuclassify.kernels.chain.step import ARRAYS, JOB, Step
from gpuclassify.kernels.operands import round_up
from gpuclassify.model.layers import Pair
from gpuclassify.model.network import Model

SGEMM_BATCH = 2048

Mark = Callable[[str], None]
"""A callback that is told a step's name just after its launch."""


@dataclass(frozen=True)
class Schedule:
    """How a tile of results is computed. Shared steps run once; the others run for each batch of windows."""

    pitch: int
    across: int
    """Sites in a row of the scores."""
    sites: int
    """Sites that are scored."""
    batch: int
    counts: tuple[int, ...]
    """The sites of the image, then of each shared step's result."""
    sizes: tuple[int, ...]
    """The bytes of four buffers: shared maps alternate between two, and maps of windows between the others."""


class Plan:
    """Steps, and the memory that they need."""

    def __init__(self, model: Model, steps: Sequence[Step], instructions: str | None = None) -> None:
        self.model, self.steps, self.instructions = model, steps, instructions
        self.shared = sum(step.result.shared for step in steps)
        self.flops = sum(step.flops for step in steps)

    def slot(self, index: int) -> int:
        """The buffer of a step's result. That of the image, step -1, is 0."""
        return (index + 1) % 2 + 2 * (index >= self.shared)

    def schedule(self, shape: Pair, batch: int) -> Schedule:
        rows, cols = shape[0], round_up(shape[1], 8)
        pitch = round_up(cols + self.model.window[1] - 1, 8)
        dense = self.shared == len(self.steps)
        counts = [(rows - 1) * pitch + cols]
        for step in reversed(self.steps[: self.shared + 1]):
            counts.insert(0, round_up(counts[0] + step.reach[0] * pitch + step.reach[1], 8))
        across, sites = (pitch, counts[-1]) if dense else (cols, rows * cols)
        batch = sites if dense else min(batch, sites)
        sizes = [4 * self.model.channels * counts[0], 0, 0, 0]
        for index, step in enumerate(self.steps):
            size = step.result.size(counts[index + 1] if index < self.shared else batch)
            overrun = sum(reader.overrun for reader in self.steps[index + 1 : index + 2])
            sizes[self.slot(index)] = max(sizes[self.slot(index)], size + overrun)
        return Schedule(pitch, across, sites, batch, tuple(counts[: self.shared + 1]), tuple(sizes))

    def best_batch(self, room: int, multiprocessors: int) -> int:
        """The most windows worth taking at once that fit in `room` bytes. It may be too many if none does."""
        each = max(sum(self.schedule((1, BUNDLE), BUNDLE).sizes[2:]) // BUNDLE, 1)
        if any(step.source is None for step in self.steps):
            wanted = max(SGEMM_BATCH, (256 << 20) // each)
            fitting = min(wanted, room // each)
            return max(fitting // 128 * 128 or fitting // 8 * 8, 8)
        # Whole rounds for all multiprocessors leave none idle at the end of a launch.
        fitting = min(room // each // BUNDLE * BUNDLE, 8 * 256 * multiprocessors)
        units = [unit for unit in (256 * multiprocessors, 16 * multiprocessors) if unit <= fitting]
        return fitting // units[0] * units[0] if units else max(fitting, BUNDLE)


class Program:
    def __init__(self, driver: Driver, plan: Plan, stream: Stream) -> None:
        self._driver, self.plan, self._stream = driver, plan, stream
        codes = iter(compile_all(driver, [step.source for step in plan.steps if step.source]))
        self._kernels = [step.source and driver.load(next(codes), "layer", step.shared_bytes) for step in plan.steps]
        self._arrays = [{name: driver.stage(array, stream) for name, array in s.arrays.items()} for s in plan.steps]

    def scores(
        self, schedule: Schedule, buffers: Sequence[int], overflow: int, mark: Mark
    ) -> Iterator[tuple[int, int, int]]:
        """Launch all steps on the image in buffer 0. Yields each batch's scores: address, first site and count."""
        plan, counts = self.plan, schedule.counts

        def launch(index: int, count: int, in_count: int, first: int) -> None:
            step, arrays = plan.steps[index], self._arrays[index]
            source, result = buffers[plan.slot(index - 1)], buffers[plan.slot(index)]
            if step.source is None:
                (filters, taps), (rows, cols) = step.arrays["weights"].shape, step.result.extent
                product = Product(count, filters, taps, rows * cols)
                self._driver.sgemm(product, source, arrays["weights"].address, result, self._stream)
            else:
                blocks, *shares = step.launch(count, schedule.pitch)
                constants = (arrays[name].address if name in arrays else 0 for name in ARRAYS)
                job = (source, result, *constants, overflow, count, in_count, first, schedule.across)
                job += (schedule.pitch, schedule.pitch)
                shape = (blocks, step.threads, step.shared_bytes)
                self._driver.launch(self._kernels[index], shape, np.array((*job, *shares), JOB), self._stream)
            mark(step.name)

        for index in range(plan.shared):
            launch(index, counts[index + 1], counts[index], 0)
        for first in range(0, schedule.sites, schedule.batch):
            count = min(schedule.batch, schedule.sites - first)
            for index in range(plan.shared, len(plan.steps)):
                launch(index, count, counts[-1], first)
            yield buffers[plan.slot(len(plan.steps) - 1)], first, count
