"""Threads that keep one engine busy. Each reads, classifies and writes a tile, so those stages overlap."""

import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from gpuclassify.engines.base.interface import Engine
from gpuclassify.pipeline.plan.work import Emit, Ready, Unit
from gpuclassify.pipeline.workers.task import Task

log = logging.getLogger(__name__)

GPU_SPARE_THREADS = 8
"""Beyond the engine's own concurrency: a GPU is done with a tile sooner than a disk is."""

TILE_BYTES = 640 * 2**20
"""For the tiles in all threads' hands together."""

HELD_BYTES = 384 * 2**20
"""For the images that have to be decoded whole, together. A single one may take more."""

STOP_SECONDS = 2.0


class Worker:
    """Works through units in order. All threads join in on the oldest that has tiles left, so few are open at once."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Unit, Emit]] = deque()
        self._started: dict[Task, int] = {}
        """How many threads are at work on each."""
        self._open: list[Task] = []
        self._reading: set[Task] = set()
        self._closed = False
        count = engine.concurrency + (GPU_SPARE_THREADS if engine.info.driver else 1)
        self._threads: list[threading.Thread] = []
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

    def submit(self, units: Iterable[Unit], emit: Emit) -> None:
        """Queue units and return at once. Each emits its progress, and lastly one `Outcome`."""
        with self._changed:
            self._waiting.extend((unit, emit) for unit in units)
            self._changed.notify()

    def withdraw(self, emit: Emit) -> None:
        """Stop the units that were submitted with this `emit`."""
        with self._changed:
            self._waiting = deque(entry for entry in self._waiting if entry[1] != emit)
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
        for task in self._open:
            if not self._admit(task):
                return None
            if (step := task.next_step()) is not None:
                self._started[task] += 1
                return partial(self._run_step, task, step)
            if not self._started[task]:
                self._open.remove(task)
                return partial(self._finish, task)
        if not self._waiting or self._closed:
            return None
        unit, emit = self._waiting.popleft()
        task = Task(unit, self.engine, TILE_BYTES // len(self._threads), emit)
        self._started[task] = 0
        return partial(self._start, task)

    def _admit(self, task: Task) -> bool:
        if task not in self._reading:
            held = sum(other.held_bytes for other in self._reading)
            if held and held + task.held_bytes > HELD_BYTES and not self._closed:
                return False
            self._reading.add(task)
        return True

    def _start(self, task: Task) -> None:
        task.start()
        with self._changed:
            self._open.append(task)

    def _run_step(self, task: Task, step: Callable[[], None]) -> None:
        step()
        with self._changed:
            self._started[task] -= 1

    def _finish(self, task: Task) -> None:
        task.finish()
        with self._changed:
            del self._started[task]
            self._reading.remove(task)
