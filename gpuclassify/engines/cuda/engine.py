"""The GPU engines. They differ only in their plans.

All kernels run on one stream and share one set of buffers. Each call of `run` takes a lane of its own, so one
tile's transfers overlap another's kernels.
"""

import logging
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gpuclassify.box import Triple
from gpuclassify.engines.base.interface import Engine, EngineInfo, Request, Result, Tile
from gpuclassify.engines.base.pixels import NOT_FINITE, measure, stretch
from gpuclassify.engines.cuda.chain_plans import plan_sgemm
from gpuclassify.engines.cuda.chain_program import Mark, Plan, Program, Schedule
from gpuclassify.engines.cuda.lane import Lane, Parcel
from gpuclassify.errors import DeviceError, GpuClassifyError
from gpuclassify.gpu.driver import NO_BUFFER, Driver, Event
from gpuclassify.kernels.pixels import PixelKernels, placed
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Stretch, between

log = logging.getLogger(__name__)

MOST_BYTES = 6 << 30
"""For maps. Below 8 GiB, every index in the kernels fits 32 bits."""
MOST_LANE_BYTES = 96 << 20
SIDES = (2048, 1536, 1024, 768, 512, 384, 256, 128, 64, 32, 16, 8)
LANES = 4
BUFFERS = 5
"""A schedule's, and one for the totals of several passes."""


def _ignore(name: str) -> None:
    """The `Mark` of a run that is not profiled."""


class Overflow(Exception):
    """A value did not fit fp16."""


class GpuEngine(Engine):
    model: Model
    concurrency = LANES

    def __init__(self, driver: Driver, plan: Plan, engine: str, precision: str) -> None:
        self.model, self.driver, self.plan = plan.model, driver, plan
        self.info = EngineInfo(str(driver.card), engine, precision, driver.name, driver.versions)
        self._lock = threading.Lock()  # Held while launching, so that one tile's kernels stay together.
        self._lanes: queue.LifoQueue[Lane] = queue.LifoQueue()
        self._buffers = [NO_BUFFER] * BUFFERS
        self._events: list[Event] = []  # Kept between profiles: making one would delay the next launch.
        with driver.current():
            self._stream = driver.stream()
            self._pixels: PixelKernels | None = PixelKernels(driver, self._stream)
            self._programs = {plan: Program(driver, plan, self._stream)}
            self._fp32_plan: Plan | None = None
            for _ in range(LANES):
                self._lanes.put(Lane(driver))
            free = driver.free_bytes()
        # The rest is for cuBLAS, and for others who use the card.
        self._room, self._lane_room = min(free // 2, MOST_BYTES), min(free // (8 * LANES), MOST_LANE_BYTES)
        self.batch = plan.best_batch(self._room // 2, driver.card.multiprocessors)
        """Windows for each launch."""
        self.tile_side = self._largest_side()

    def _schedule(self, plan: Plan, shape: Triple) -> Schedule:
        batch = self.batch if plan is self.plan else plan.best_batch(self._room // 2, self.driver.card.multiprocessors)
        return plan.schedule(shape[1:], batch)

    def fits(self, shape: Triple) -> bool:
        model, (_, rows, cols) = self.model, shape
        read = (rows + model.window[0]) * (cols + model.window[1])
        carried = 4 * model.channels * read + (4 * model.classes + 2) * rows * cols
        return sum(self._schedule(self.plan, shape).sizes) <= self._room and carried <= self._lane_room

    def _largest_side(self) -> int:
        flops = self.driver.card.multiprocessors * (3e11 if self.info.engine == "sgemm" else 4e12)  # In a second.
        for side in SIDES:
            if self.fits((1, side, side)) and (side <= 64 or side**2 * self.plan.flops <= flops):
                return side
        raise DeviceError(
            f"{self.info.device} has too little free memory for this model: the smallest tile takes "
            f"{sum(self._schedule(self.plan, (1, side, side)).sizes) >> 20} MiB, and {self._room >> 20} MiB can be used"
        )

    def run(self, tile: Tile, request: Request) -> Result:
        if tile.pixels.dtype in (np.uint8, np.uint16):
            return self._run_guarded(tile, request)
        applied = tile.scaling or between(*measure(tile.pixels))
        stretched = replace(tile, pixels=stretch(tile.pixels, applied), scaling=(Stretch(),))
        return replace(self._run_guarded(stretched, request), scaling=applied)

    def _run_guarded(self, tile: Tile, request: Request) -> Result:
        try:
            return self.run_plan(self.plan, tile, request)
        except Overflow:
            with self._lock:
                if not self._fp32_plan:
                    log.warning("values overflowed fp16 on %s. Such tiles are redone in fp32", self.info.device)
                    self._fp32_plan = Plan(self.model, plan_sgemm(self.model))
                    self.info = replace(self.info, precision=f"{self.info.precision}, redone by sgemm after overflow")
            return self.run_plan(self._fp32_plan, tile, request)

    def run_plan(self, plan: Plan, tile: Tile, request: Request, mark: Mark = _ignore) -> Result:
        """Run any plan of this model on uint8, uint16 or normalised float32. Raises `Overflow`."""
        with self._lane() as lane:
            parcel = lane.pack(tile, request, self.model)
            lane.upload(parcel)
            with self._lock:
                self._launch(plan, tile, lane, parcel, mark)
            seconds, state = lane.download(parcel), parcel.state
            if state["overflow"]:
                raise Overflow
            if state["not_finite"]:
                raise GpuClassifyError(NOT_FINITE)
            applied = tile.scaling or between(float(state["low"]), float(state["high"]))
            return Result(
                parcel.probabilities.copy(), parcel.labels.copy() if request.labels else None, applied, seconds
            )

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        lane = self._lanes.get()
        try:
            with self.driver.current():
                yield lane
        finally:
            self._lanes.put(lane)

    def _launch(self, plan: Plan, tile: Tile, lane: Lane, parcel: Parcel, mark: Mark) -> None:
        """With one pass, its scores are encoded as they come. Otherwise they are added up first."""
        driver, pixels, source, result = self.driver, self._pixels, parcel.input, parcel.output
        if not pixels:
            raise DeviceError(f"{self.info.device} has been closed")
        if plan not in self._programs:
            self._programs[plan] = Program(driver, plan, self._stream)
        passes = [one for (one,) in tile.votes]
        schedules = [self._schedule(plan, one.view.order(tile.results.shape)) for one in passes]
        totals = 4 * self.model.classes * tile.results.pixels if len(passes) > 1 else 0
        *buffers, result["totals"] = self._reserve((*np.max([each.sizes for each in schedules], 0).tolist(), totals))
        driver.follow(self._stream, lane.uploaded)
        driver.record(lane.begun, self._stream)
        mark("")
        if not tile.scaling:
            pixels.measure(source)
        for number, (one, schedule) in enumerate(zip(passes, schedules, strict=True)):
            source["image"], source["pitch"], source["count"] = buffers[0], schedule.pitch, schedule.counts[0]
            source["view"] = placed(one.source, tile.box, *one.view)
            result["view"] = placed(tile.results, tile.results, *one.view)
            pixels.prepare(source)
            if not number:
                driver.record(lane.prepared, self._stream)
            mark("stretch and border")
            result["pass"], result["across"] = number, schedule.across
            for batch in self._programs[plan].scores(schedule, buffers, int(source["state"]), mark):
                result["scores"], result["first"], result["count"] = batch
                pixels.softmax(result)
                mark("softmax")
        driver.record(lane.computed, self._stream)

    def _reserve(self, sizes: tuple[int, ...]) -> list[int]:
        """The buffers' addresses, with at least these sizes."""
        held = [buffer.size for buffer in self._buffers]
        wanted = list(map(max, held, sizes))
        if wanted != held:
            idle = self.driver.event()
            self.driver.record(idle, self._stream)
            self.driver.finish(idle)
            self._buffers = [NO_BUFFER] * BUFFERS
            wanted = wanted if sum(wanted) <= self._room else list(sizes)
            self._buffers = [self.driver.allocate(size) if size else NO_BUFFER for size in wanted]
        return [buffer.address for buffer in self._buffers]

    def profile(self, tile: Tile, request: Request) -> dict[str, float]:
        """The seconds that each kernel takes on a tile, by device events."""
        names: list[str] = []

        def mark(name: str) -> None:
            if len(self._events) == len(names):
                self._events.append(self.driver.event())
            self.driver.record(self._events[len(names)], self._stream)
            names.append(name)

        self.run_plan(self.plan, tile, request, mark)
        seconds: dict[str, float] = {}
        with self.driver.current():
            for name, (start, end) in zip(names[1:], pairwise(self._events), strict=False):
                if name:
                    seconds[name] = seconds.get(name, 0) + self.driver.seconds(start, end)
        return seconds

    def close(self) -> None:
        with self._lock, self.driver.current():
            self._pixels, self._programs, self._buffers = None, {}, []
            for lane in self._lanes.queue:
                lane.release()
