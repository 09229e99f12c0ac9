"""Threads that keep one engine busy. Each reads, classifies and writes a tile, so those stages overlap."""

import logging
import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from gpuclassify.engines.base.interface import Engine
from gpuclassify.engines.cpu.machine import usable_cores
from gpuclassify.pipeline.run.events import Emit, Ready
from gpuclassify.pipeline.run.plan.work import Unit
from gpuclassify.pipeline.run.pools.task import Task, TaskMemory, TileJob
from gpuclassify.pipeline.tiles.sizing import TileLimits, wants_large_tiles

log = logging.getLogger(__name__)

GPU_SPARE_THREADS = 8
"""Feeders beyond the engine's own concurrency: a GPU is done with a tile sooner than a decoder is."""

MAX_SLIDE_FEEDERS = 17
"""A network that shares no work between patches runs on slides. Their decoding takes a feeder for each core, and one
more, up to so many. Further ones would only fight for the GIL."""

DISK_THREADS = 8
"""Threads beyond the feeders. So many may wait for the disk before the feeders have to."""

TILE_BYTES = 640 * 2**20
"""The memory for the tiles of all feeders together."""

LARGE_TILE_BYTES = 1400 * 10**6
"""The same, for an engine that wants large tiles, or large batches of a slide's patches."""

STORING_BYTES = 2**29
"""Once several blocks that wait for the disk take this much, the feeders wait too."""

OPEN_SLIDES = 3
"""So many slides are open at once, so that the next ones' tissue is found while the device works on the first."""

STOP_SECONDS = 2.0
"""How long closing waits for the threads."""


class DeviceShare(NamedTuple):
    """What a worker has to itself on a device that it shares."""

    pixel_bytes: int
    engines: int
    """The engines on the device, including those that are still starting."""
    working: int
    """The engines on the device that are ready."""


def _feeders_and_tile_bytes(engine: Engine, pixel_bytes: int) -> tuple[int, int]:
    """How many threads feed an engine, and the memory for their tiles."""
    model = engine.model
    usual_share = pixel_bytes * 2 // 5
    if not engine.info.on_card:
        return engine.concurrency + 1, min(TILE_BYTES, usual_share)
    if wants_large_tiles(model.footprint, on_card=True):
        return 2, min(LARGE_TILE_BYTES, usual_share)
    if model.footprint.tiling == "windows" and model.body.window_sharing == "none":
        feeders = min(max(usable_cores() + 1, engine.concurrency + 2), MAX_SLIDE_FEEDERS)
        return feeders, min(LARGE_TILE_BYTES, pixel_bytes // 2)
    return engine.concurrency + GPU_SPARE_THREADS, min(TILE_BYTES, usual_share)


class Worker:
    """Works through units in order. All threads join in on the oldest that has tiles left, so few are open at once.

    A thread is a *feeder* while it opens a unit or classifies a tile. It gives up that place to wait for the disk.
    """

    def __init__(self, engine: Engine, pixel_bytes: int) -> None:
        """Tiles are sized to `pixel_bytes`, the memory for pixels, and keep that size if it is shared later."""
        self.engine = engine
        self._pixel_bytes = pixel_bytes

        self._changed = threading.Condition()
        """Guards the state of the tasks and the counts below."""
        self._waiting: deque[tuple[Unit, Emit]] = deque()
        self._started: dict[Task, int] = {}
        """The unfinished tasks, each with the number of threads that are at work on its tiles."""
        self._open: dict[Task, TileJob | None] = {}
        """The tasks that have opened their files, each with its next job if that has had to wait."""
        self._admitted: set[Task] = set()
        """The open tasks whose resident memory is counted, and which may therefore read tiles."""
        self._storing_bytes: list[int] = []
        """The memory of each job that waits for the disk."""
        self._feeding = 0
        self._bytes_in_use = 0
        self._max_pinned_bytes = 0
        self._closed = False

        self._feeders, tile_bytes = _feeders_and_tile_bytes(engine, pixel_bytes)
        self.tile_limits = TileLimits.of(engine, tile_bytes // self._feeders)

        self._threads: list[threading.Thread] = []
        self._start_threads(self._feeders + DISK_THREADS)

    def _start_threads(self, count: int) -> None:
        try:
            while len(self._threads) < count:
                thread = threading.Thread(target=self._work, name="gpuclassify-worker", daemon=True)
                thread.start()
                self._threads.append(thread)
        except RuntimeError:
            if not self._threads:
                raise
            log.warning("only %d of %d threads can be started, so the work is slower", len(self._threads), count)

    def ready(self) -> Ready:
        return Ready(f"{socket.gethostname()}:{os.getpid()}", self.engine.info)

    def share(self, share: DeviceShare) -> None:
        """Keep to a part of the memory and the cores from now on."""
        self._pixel_bytes = share.pixel_bytes
        fair_threads = math.ceil(len(self._threads) / share.working)
        useful_feeders = max(self.engine.concurrency, fair_threads)  # More would only fight for the GIL.
        self._feeders = min(self._feeders, useful_feeders)
        self.engine.share(share.engines)

    def submit(self, units: Iterable[Unit], emit: Emit) -> None:
        """Queue units and return at once. Each emits its progress, and lastly one `Outcome`."""
        with self._changed:
            self._waiting.extend((unit, emit) for unit in units)
            self._changed.notify()

    def withdraw(self, emit: Emit) -> None:
        """Stop the units that were submitted with this `emit`."""
        with self._changed:
            self._waiting = deque((unit, other) for unit, other in self._waiting if other != emit)
            for task in self._started:
                if task.emit == emit:
                    task.stop()
            self._changed.notify_all()

    def close(self) -> None:
        """Stop after the tiles in hand, leave no temporary file, and close the engine."""
        with self._changed:
            self._closed = True
            for task in self._started:
                task.stop()
            self._changed.notify_all()

        deadline = time.monotonic() + STOP_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if not any(thread.is_alive() for thread in self._threads):
            self.engine.close()

        with self._changed:
            stuck = list(self._started)  # In a read, or in the engine.
        for task in stuck:
            task.close_outputs()

    def _work(self) -> None:
        while True:
            with self._changed:
                while (action := self._next_action()) is None:
                    if self._closed:
                        return
                    self._changed.wait()
                self._changed.notify()  # There may be more where that came from.
            action()

    def _next_action(self) -> Callable[[], None] | None:
        """Choose a thread's next work, under the lock: a tile, the end of a task, or a new task. None means wait."""
        is_disk_behind = len(self._storing_bytes) > 1 and sum(self._storing_bytes) > STORING_BYTES
        may_feed = self._feeding < self._feeders and not is_disk_behind

        if may_feed and self._should_open_ahead():
            return self._take_unit()

        for task, waiting_job in self._open.items():
            if not self._admit(task):
                return None

            job = waiting_job or task.next_job()
            if job:
                self._open[task] = job
                if may_feed and self._fits(job.host_bytes):
                    return self._take(task, job)
                return None

            if not self._started[task]:  # No tile is left, and no thread is at work on one.
                del self._open[task]
                self._admitted.remove(task)
                self._bytes_in_use += task.resident_bytes
                return partial(self._finish, task)

        if self._waiting and may_feed and not self._closed:
            return self._take_unit()
        return None

    def _should_open_ahead(self) -> bool:
        if self._closed or not self._waiting or len(self._started) >= OPEN_SLIDES:
            return False
        unit, _ = self._waiting[0]
        return unit.settings.finds_tissue

    def _take_unit(self) -> Callable[[], None]:
        unit, emit = self._waiting.popleft()
        memory = TaskMemory(
            max_tile_bytes=self.tile_limits.host_bytes,
            max_file_bytes=self._pixel_bytes // (2 * self._feeders),
            max_chunk_bytes=self._pixel_bytes * 3 // 4,
        )
        task = Task(unit, self.engine, memory, emit)
        self._started[task] = 0
        self._feeding += 1
        return partial(self._start, task)

    def _admit(self, task: Task) -> bool:
        """Let a task read tiles, if its resident memory fits. Return whether it may."""
        if task not in self._admitted:
            if not self._fits(task.resident_bytes):
                return False
            self._admitted.add(task)
        return True

    def _fits(self, host_bytes: int) -> bool:
        """Whether so much more memory may be taken. With none in use it always may, so that the work goes on."""
        if not self._bytes_in_use:
            return True

        lanes = min(self.engine.concurrency, self._feeders) if self.engine.info.on_card else 0
        pinned = lanes * self._max_pinned_bytes  # A GPU keeps a pinned copy of the largest tile for each lane.
        resident = sum(task.resident_bytes for task in self._admitted)
        return pinned + resident + self._bytes_in_use + host_bytes <= self._pixel_bytes

    def _take(self, task: Task, job: TileJob) -> Callable[[], None]:
        self._open[task] = None
        self._max_pinned_bytes = max(self._max_pinned_bytes, job.pinned_bytes)
        self._started[task] += 1
        self._feeding += 1
        self._bytes_in_use += job.host_bytes
        return partial(self._run_job, task, job)

    def _start(self, task: Task) -> None:
        task.start()
        with self._changed:
            self._open[task] = None
            self._feeding -= 1

    def _run_job(self, task: Task, job: TileJob) -> None:
        disk_job = job.run()
        with self._changed:
            self._feeding -= 1
            if disk_job:
                self._bytes_in_use += disk_job.host_bytes - job.host_bytes
                self._storing_bytes.append(disk_job.host_bytes)
                self._changed.notify()

        if disk_job:
            disk_job.run()

        with self._changed:
            self._started[task] -= 1
            if disk_job:
                self._bytes_in_use -= disk_job.host_bytes
                self._storing_bytes.remove(disk_job.host_bytes)
            else:
                self._bytes_in_use -= job.host_bytes

    def _finish(self, task: Task) -> None:
        task.finish()
        with self._changed:
            del self._started[task]
            self._bytes_in_use -= task.resident_bytes
