"""The GPU engines. They differ only in their plans.

All kernels run on one stream and share one set of buffers. Each call of `run` takes a lane of its own, so one
tile's transfers overlap another's kernels. The kernels of a tile that is like an earlier one go as one launch.
"""

import logging
import math
import queue
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from gpuclassify.box import Triple
from gpuclassify.engines.base.decoders.decode import decode
from gpuclassify.engines.base.decoders.search import ObjectCut
from gpuclassify.engines.base.interface import Engine, EngineInfo, Request, Result, Tile
from gpuclassify.engines.base.pixels import NOT_FINITE, measure, stretch
from gpuclassify.engines.cuda.decoders import CARD_DECODERS
from gpuclassify.engines.cuda.edge_windows import EdgeWindows
from gpuclassify.engines.cuda.lane import Lane
from gpuclassify.engines.cuda.passes import Launcher
from gpuclassify.engines.cuda.plan import Mark, Plan
from gpuclassify.engines.cuda.stages import Stages
from gpuclassify.errors import DeviceError, GpuClassifyError
from gpuclassify.gpu.driver import NO_BUFFER, Buffer, Driver, Event, Stream
from gpuclassify.kernels.pixels import TYPES, PixelKernels
from gpuclassify.model.normalization import Stretch, between

log = logging.getLogger(__name__)

MAX_RECORDINGS = 64
"""An image has up to nine kinds of tile, with those at its edges, and each lane has its own addresses."""


class Replays:
    """The most recently used recordings of tiles' launches. Tiles that are alike share one. One thread at a time.

    A small tile's kernels take less time than Python does to launch them one by one. Between two of them the thread may
    also lose the interpreter, and the process its turn on the card. A recording is queued by one call.
    """

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver = driver
        self._stream = stream
        self._recordings: dict[Hashable, Callable[[], None] | None] = {}
        """The recordings by key, oldest first. A key that was seen only once has None."""

    def find(self, key: Hashable, launches: Callable[[], None]) -> Callable[[], None] | None:
        """A recording of `launches`, which depend on the key alone. A new key gets none, as it may never come again.

        A drain makes all keys new: a graph's program may then have freed its tables, and would stage them again.
        """
        key = (key, self._driver.drains)
        replay = None
        if key in self._recordings:
            replay = self._recordings.pop(key) or self._record(launches)
        elif len(self._recordings) == MAX_RECORDINGS:
            least_recently_used = next(iter(self._recordings))
            del self._recordings[least_recently_used]
        self._recordings[key] = replay
        return replay

    def _record(self, launches: Callable[[], None]) -> Callable[[], None] | None:
        """A new recording, or None if it was spoilt. The tile's launches then go one by one, with the same result.

        Any thread spoils it by waiting for the whole card meanwhile, as PyTorch's `synchronize` and cuBLAS's end do.
        """
        errors: tuple[type[Exception], ...] = (DeviceError, *self._driver.errors)
        try:
            return self._driver.capture(launches, self._stream)
        except errors as error:
            log.debug("A tile's launches could not be recorded: %s", error)
            return None

    def clear(self) -> None:
        self._recordings.clear()


MAX_PATCH_LANE_BYTES = 160 << 20
"""The limit on a patch model's pixels and results in one lane, counted as if all were floats."""
MAX_LANE_BYTES = 6 << 30
"""The same limit for an image model. Its halo is wide, so its tiles are as large as the host has room for."""
SIDES = (2048, 1536, 1024, 768, 512, 384, 256, 128, 64, 32, 16, 8)
"""The sides of tiles to try, largest first."""
LANES = 4
MAX_SCALED_VALUE = 16
"""Pixels beyond this are taken for raw values, and not for z-scores or the like."""


def _ignore(name: str) -> None:
    """The `Mark` of a run that is not profiled."""


def _kind_of_values(pixels: np.ndarray) -> str:
    """`raw` or `scaled`, judged by every eighth row."""
    rows = pixels[:, :, ::8]
    is_scaled = rows.min() >= -MAX_SCALED_VALUE and rows.max() <= MAX_SCALED_VALUE
    return "scaled" if is_scaled else "raw"


class Overflow(Exception):
    """A value did not fit fp16."""


class GpuEngine(Engine):
    """Runs a plan on one card. A tile that overflows fp16 is redone in fp32."""

    concurrency = LANES

    def __init__(self, driver: Driver, plan: Plan, engine: str, precision: str) -> None:
        self.model = plan.model
        self.driver = driver
        self.plan = plan
        self.info = EngineInfo(str(driver.card), engine, precision, driver.name, driver.versions)
        self._lock = threading.Lock()  # Held while launching, so that one tile's kernels stay together.
        self._lanes: queue.LifoQueue[Lane] = queue.LifoQueue()
        self._buffers: list[Buffer] = []
        self._events: list[Event] = []  # Kept between profiles: making one would delay the next launch.
        self._fp32_values: str | None = None  # The kind of pixel values that needs fp32, if only one does.
        with driver.current():
            self._stream = driver.stream()
            self._pixels: PixelKernels | None = PixelKernels(driver, self._stream)
            self._programs = {plan: plan.load(driver, self._stream)}
            self._decoder = None
            if decoder := self.model.decoder:
                self._decoder = CARD_DECODERS[type(decoder)](driver, self._stream, decoder, self.model.classes)
            self._replays = Replays(driver, self._stream)
            self._edges = EdgeWindows(driver)
            for _ in range(LANES):
                self._lanes.put(Lane(driver))
            self._free_bytes = driver.free_bytes()
        self.share(1)
        self.tile_side = self._largest_side() if self.model.footprint.tiling == "windows" else SIDES[0]

    def share(self, engines: int) -> None:
        free_bytes = self._free_bytes // engines
        max_lane_bytes = MAX_PATCH_LANE_BYTES if self.model.footprint.tiling == "windows" else MAX_LANE_BYTES
        # The other half is for cuBLAS, and for other programs on the card.
        max_plan_bytes = min(free_bytes // 2, self.plan.addressable_bytes)
        with self._lock:
            self._max_lane_bytes = min(free_bytes // (4 * LANES), max_lane_bytes)
            self._edges.max_bytes = free_bytes // 8
            self.plan.suit(self.driver.card, max_plan_bytes)

    @cached_property
    def exact_plan(self) -> Plan:
        """The model in plain fp32."""
        plan = self.plan.exact()
        plan.suit(self.driver.card, self.plan.max_buffer_bytes)
        return plan

    def keep_fp32_for(self, values: str, make_plan: Callable[[], Plan]) -> None:
        """Run the tiles of `raw` values, or those of `scaled` ones, by another plan. It is made when one comes."""
        self._fp32_values = values
        self._make_fp32_plan = make_plan

    @cached_property
    def _fp32_plan(self) -> Plan:
        log.info("This model needs fp32 for %s pixel values, so such tiles get it", self._fp32_values)
        self.info = replace(self.info, precision=f"{self.info.precision}, but fp32 for {self._fp32_values} values")
        plan = self._make_fp32_plan()
        plan.suit(self.driver.card, self.plan.max_buffer_bytes)
        return plan

    def fits(self, shape: Triple) -> bool:
        model = self.model
        footprint = model.footprint
        results = math.prod(shape)
        margin = footprint.window if footprint.tiling == "blended" and footprint.window else np.sum(footprint.halo, 0)
        input_pixels = math.prod(np.add(shape, margin).tolist())
        lane_bytes = 4 * model.channels * input_pixels + (4 * model.classes + 2) * results

        buffer_bytes = self.plan.bytes_for(shape)
        if footprint.tiling != "windows":  # A redo in fp32 takes twice the maps, and there are sums and totals.
            buffer_bytes = 2 * buffer_bytes + 4 * (2 * model.classes + 1) * results
        if self._decoder:
            buffer_bytes += 4 * max(model.maps, model.classes) * results + self._decoder.scratch_bytes(results)
            lane_bytes += 4 * results
            if (model.maps + 1) * results >= 2**31:  # The kernels count in 32 bits.
                return False
        return buffer_bytes <= self.plan.max_buffer_bytes and lane_bytes <= self._max_lane_bytes

    def _largest_side(self) -> int:
        """The side of the largest tile that fits the memory, and is either small or done in about a second."""
        flops = sum(self.plan.flops().values())
        axes = self.model.footprint.axes
        for side in SIDES:
            is_small = side <= 64 // 2 ** (axes - 2)
            is_quick = side**axes * flops <= self.plan.max_flops_per_launch
            if self.fits((1, side, side)) and (is_small or is_quick):
                return side
        raise DeviceError(
            f"{self.info.device} has too little free memory for this model: the smallest tile takes "
            f"{self.plan.bytes_for((1, side, side)) / 2**20:.0f} MiB, "
            f"and {self.plan.max_buffer_bytes >> 20} MiB can be used"
        )

    def run(self, tile: Tile, request: Request) -> Result:
        if tile.pixels.dtype not in TYPES:
            return self._run_stretched(tile, request)
        plan = self.plan
        if self._fp32_values and self._fp32_values == _kind_of_values(tile.pixels):
            with self._lock:
                plan = self._fp32_plan
        if self._fp32_values and tile.volume is not None:
            tile = replace(tile, volume=(tile.volume, plan is self.plan))  # The two plans share no scores.
        try:
            return self.run_plan(plan, tile, request)
        except Overflow:
            with self._lock:
                if "overflow" not in self.info.precision:
                    log.warning("values overflowed fp16 on %s. Such tiles are redone in fp32", self.info.device)
                    how = "in fp32" if self.info.engine == "graph" else "by sgemm"
                    self.info = replace(self.info, precision=f"{self.info.precision}, redone {how} after overflow")
                exact = self.exact_plan
            return self.run_plan(exact, replace(tile, volume=None), request)

    def _run_stretched(self, tile: Tile, request: Request) -> Result:
        """Run a tile whose pixels are of a type that the kernels cannot read, by stretching them on the host."""
        scaling = tile.scaling or between(*measure(tile.pixels))
        stretched = replace(tile, pixels=stretch(tile.pixels, scaling), scaling=(Stretch(),))
        result = self.run(stretched, replace(request, overlay=None))
        return replace(result, scaling=scaling)

    def run_plan(self, plan: Plan, tile: Tile, request: Request, mark: Mark = _ignore) -> Result:
        """Run any plan of this model, on pixels of one of `TYPES`. Raises `Overflow`."""
        result = self._run_stages(plan, tile, request, mark)
        if not request.search:
            return result

        outcome = result.arrays.pop("outcome")
        if outcome["is_cut"]:
            raise ObjectCut
        if outcome["is_unfinished"]:
            maps = self._run_stages(plan, tile, request, mark, gives_maps=True).arrays["maps"]
            result.arrays["seeds"] = decode(maps, request.search)
        return result

    def _run_stages(self, plan: Plan, tile: Tile, request: Request, mark: Mark, gives_maps: bool = False) -> Result:
        stages = Stages(plan, tile, request, gives_maps)
        outputs = stages.outputs
        with self._lane() as lane:
            parcel = lane.pack(stages.inputs, outputs)
            lane.upload(parcel)
            with self._lock:
                if mark is not _ignore:  # As in a real run, the card is then busy while the host launches.
                    self._launch(plan, stages, lane, parcel.addresses, _ignore)
                self._launch(plan, stages, lane, parcel.addresses, mark)
            seconds = lane.download(parcel)

            state = parcel.arrays["state"]
            if state["overflow"]:
                raise Overflow
            if not state["not_finite"]:
                scaling = tile.scaling or between(*state["range"].tolist())
                # The lane's memory is reused.
                arrays = {name: parcel.arrays[name].copy() for name in outputs if name != "probabilities"}
                arrays["probabilities"] = request.keep(parcel.arrays["probabilities"])
                return Result(arrays, scaling, seconds)

        if tile.volume is None:
            raise GpuClassifyError(NOT_FINITE)
        # An earlier tile may have overflowed.
        return self._run_stages(plan, replace(tile, volume=None), request, mark, gives_maps)

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        lane = self._lanes.get()
        try:
            with self.driver.current():
                yield lane
        finally:
            self._lanes.put(lane)

    def _launch(self, plan: Plan, stages: Stages, lane: Lane, addresses: dict[str, int], mark: Mark) -> None:
        """Queue a tile's kernels, as one recording if there is one. The caller holds the lock."""
        driver = self.driver
        stream = self._stream
        if not self._pixels:
            raise DeviceError(f"{self.info.device} has been closed")
        if plan not in self._programs:
            self._programs[plan] = plan.load(driver, stream)
        buffers = self._reserve(stages.sizes())
        driver.follow(stream, lane.uploaded)
        driver.record(lane.begun, stream)
        mark("")

        launcher = Launcher(self._pixels, self._programs[plan], self._edges, mark, self._decoder)
        launch = partial(stages.launch, launcher, addresses, buffers)
        prepared = partial(driver.record, lane.prepared, stream)
        replay = None
        if mark is _ignore and stages.signature:
            key = (stages.signature, *addresses.values(), *buffers)
            replay = self._replays.find(key, launch)
        if replay:
            prepared()  # A recording is timed as a whole.
            replay()
        else:
            launch(prepared)
        driver.record(lane.computed, stream)

    def _reserve(self, sizes: Sequence[int]) -> list[int]:
        """The buffers' addresses, with at least these sizes."""
        allocated = [buffer.size for buffer in self._buffers]
        wanted = list(map(max, allocated or sizes, sizes))
        if wanted != allocated:
            self.driver.drain(self._stream)
            self._buffers = []
            if sum(wanted) > self.plan.max_buffer_bytes:
                wanted = list(sizes)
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
            self._replays.clear()
            self._pixels = None
            self._decoder = None
            self._programs = {}
            self._buffers = []
            self._edges = EdgeWindows(self.driver)
            for lane in self._lanes.queue:
                lane.release()
