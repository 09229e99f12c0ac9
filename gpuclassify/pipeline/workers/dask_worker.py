"""What runs inside a Dask worker process. All its tasks of one run share one engine, and so overlap."""

import asyncio
import pickle
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpuclassify.engines import choose
from gpuclassify.pipeline.plan.work import Event, Outcome, Unit
from gpuclassify.pipeline.workers.pool import Forward, Staging
from gpuclassify.pipeline.workers.worker import Worker

NEWS_SECONDS = 0.5
IDLE_SECONDS = 60.0
"""An engine that has had no task for this long is a killed run's, and makes room for the next."""


class _Guest:
    """A run's engine in this process."""

    def __init__(self, staging: Staging) -> None:
        self.messages: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._forward = Forward(self.messages.put)
        try:
            self.worker: Worker = _insisting(staging).start()
        except BaseException:
            self._forward.close()
            raise
        self.last_used = time.monotonic()

    def close(self) -> None:
        self.worker.close()
        self._forward.close()


def _insisting(staging: Staging) -> Staging:
    """A worker that has a GPU must use it: on its CPU it would hold the whole run up."""
    if staging.options.device == "auto" and staging.options.engine != "onnxruntime" and choose.gpu_count():
        return staging.on("cuda")
    return staging


_lock = threading.Lock()
_guests: dict[str, _Guest] = {}
_ended: set[str] = set()


def run_batch(run: str, staging: Staging, units: Sequence[Unit]) -> list[Event]:
    """A Dask task. Outcomes are its result, so that a task that runs twice counts once."""
    with _lock:
        if run in _ended:
            return []
        if run not in _guests:
            for other in [name for name, old in _guests.items() if time.monotonic() - old.last_used > IDLE_SECONDS]:
                _guests.pop(other).close()
            _guests[run] = _Guest(staging)
            _send(run, [_guests[run].worker.ready(), *_drain(_guests[run].messages)])
        guest = _guests[run]
        guest.last_used = sent = time.monotonic()
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    guest.worker.submit(units, events.put)
    outcomes: list[Event] = []
    news: list[Event] = []
    while len(outcomes) < len(units) and run not in _ended:
        with suppress(queue.Empty):
            event = events.get(timeout=NEWS_SECONDS)
            (outcomes if isinstance(event, Outcome) else news).append(event)
        if _is_cancelled():
            guest.worker.withdraw(events.put)
            raise RuntimeError("nobody waits for this task any more")
        guest.last_used = time.monotonic()
        if guest.last_used - sent > NEWS_SECONDS and news:
            _send(run, news)
            news, sent = [], guest.last_used
    return [guest.worker.ready(), *_drain(guest.messages), *news, *outcomes]


async def end_run(run: str) -> None:
    """Stop a run's tasks and give its GPU memory back, without holding up the worker's event loop."""
    _ended.add(run)
    await asyncio.to_thread(_close, run)


def _close(run: str) -> None:
    with _lock:
        if run in _guests:
            _guests.pop(run).close()


def _drain(events: "queue.SimpleQueue[Event]") -> list[Event]:
    found = []
    with suppress(queue.Empty):
        while True:
            found.append(events.get_nowait())
    return found


def _is_cancelled() -> bool:
    """Whether the scheduler has let go of this thread's task, as it does when the client dies."""
    from distributed import get_worker

    worker: Any = get_worker()
    return getattr(worker.state.tasks.get(worker.get_current_task()), "state", None) == "cancelled"


def _send(run: str, events: list[Event]) -> None:
    from distributed import get_worker

    worker: Any = get_worker()
    worker.log_event(run, pickle.dumps(events))
