"""The GPU engines. They differ only in their plans.

All kernels run on one stream and share one set of buffers. Each call of `run` takes a lane of its own, so one
tile's transfers overlap another's kernels.
"""

import logging
import math
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gpuclassify.engines.base.interface import Engine, EngineInfo, Request, Result, Tile
from gpuclassify.engines.base.pixels import NOT_FINITE, measure, stretch
from gpuclassify.engines.cuda.lane import Lane, Parcel, parts_of
from gpuclassify.engines.cuda.pieces import in_pieces
from gpuclassify.engines.cuda.plans import plan_sgemm
from gpuclassify.engines.cuda.program import Mark, Plan, Program, Schedule
from gpuclassify.errors import DeviceError, GpuClassifyError
from gpuclassify.gpu.driver import NO_BUFFER, Driver, Event
from gpuclassify.kernels.pixels import PixelKernels
from gpuclassify.model.layers import Pair
from gpuclassify.model.normalization import Normalization

log = logging.getLogger(__name__)

MOST_BYTES = 6 << 30
"""For maps. Below 8 GiB, every index in the kernels fits 32 bits."""
MOST_LANE_BYTES = 96 << 20
SIDES = (2048, 1536, 1024, 768, 512, 384, 256, 128, 64, 32, 16, 8)
LANES = 4


def _ignore(name: str) -> None:
    """The `Mark` of a run that is not profiled."""


class Overflow(Exception):
    """A value did not fit fp16."""


class GpuEngine(Engine):
    concurrency = LANES

    def __init__(self, driver: Driver, plan: Plan, engine: str, precision: str) -> None:
        self.model, self.driver, self.plan = plan.model, driver, plan
        self.info = EngineInfo(str(driver.card), engine, precision, driver.name, driver.versions)
        self._lock = threading.Lock()  # Held while launching, so that one tile's kernels stay together.
        self._lanes: queue.LifoQueue[Lane] = queue.LifoQueue()
        self._buffers = [NO_BUFFER] * 4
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
        self.tile_side = self._largest_side(plan)

    def _schedule(self, plan: Plan, shape: Pair) -> Schedule:
        batch = self.batch if plan is self.plan else plan.best_batch(self._room // 2, self.driver.card.multiprocessors)
        return plan.schedule(shape, batch)

    def _largest_side(self, plan: Plan) -> int:
        model = self.model
        flops = self.driver.card.multiprocessors * (3e11 if self.info.engine == "sgemm" else 4e12)  # In a second.
        for side in SIDES:
            halo = (side + model.window[0]) * (side + model.window[1])
            lane = 4 * model.channels * halo + (4 * model.classes + 2) * side**2
            needed = sum(self._schedule(plan, (side, side)).sizes)
            if needed <= self._room and lane <= self._lane_room and (side <= 64 or side**2 * plan.flops <= flops):
                return side
        raise DeviceError(
            f"{self.info.device} has too little free memory for this model: the smallest tile takes "
            f"{needed >> 20} MiB, and {self._room >> 20} MiB can be used"
        )

    def run(self, tile: Tile, request: Request) -> Result:
        if tile.pixels.dtype not in (np.uint8, np.uint16):
            applied = measure(tile.pixels, tile.normalization)
            stretched = Tile(stretch(tile.pixels, applied), Normalization("none"), tile.mirror)
            return replace(self._run_guarded(stretched, request), normalization=applied)
        return self._run_guarded(tile, request)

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
        schedule = self._schedule(plan, tile.result_shape(self.model.window))
        carried = sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts_of(tile, request, self.model))
        if sum(schedule.sizes) > self._room or carried > self._lane_room:
            side = self._largest_side(plan)
            return in_pieces(tile, self.model.window, side, lambda piece: self.run_plan(plan, piece, request, mark))
        with self._lane() as lane:
            parcel = lane.pack(tile, request, self.model)
            lane.upload(parcel)
            with self._lock:
                self._launch(plan, schedule, lane, parcel, mark)
            seconds, state = lane.download(parcel), parcel.state
            if state["overflow"]:
                raise Overflow
            if state["not_finite"]:
                raise GpuClassifyError(NOT_FINITE)
            applied = tile.normalization
            if applied.kind == "percentile":
                applied = Normalization("range", float(state["low"]), float(state["high"]))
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

    def _launch(self, plan: Plan, schedule: Schedule, lane: Lane, parcel: Parcel, mark: Mark) -> None:
        driver, source, result = self.driver, parcel.input, parcel.output
        if not self._pixels:
            raise DeviceError(f"{self.info.device} has been closed")
        if plan not in self._programs:
            self._programs[plan] = Program(driver, plan, self._stream)
        buffers = self._reserve(schedule.sizes)
        driver.follow(self._stream, lane.uploaded)
        driver.record(lane.begun, self._stream)
        mark("")
        source["image"], source["pitch"], source["count"] = buffers[0], schedule.pitch, schedule.counts[0]
        self._pixels.prepare(source)
        driver.record(lane.prepared, self._stream)
        mark("stretch and border")
        for scores, first, count in self._programs[plan].scores(schedule, buffers, int(source["state"]), mark):
            result["scores"], result["first"], result["count"], result["across"] = scores, first, count, schedule.across
            self._pixels.softmax(result)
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
            self._buffers = [NO_BUFFER] * 4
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
