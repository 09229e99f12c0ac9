"""A worker process for each device of this machine. They are spawned: neither CUDA nor tensorstore survives a fork."""

import multiprocessing
import signal
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from gpuclassify.errors import DeviceError, GpuClassifyError, system_cause
from gpuclassify.pipeline.plan.work import Breakdown, Emit, Event, Outcome, Unit
from gpuclassify.pipeline.workers.pool import Forward, Pool, Staging, batches
from gpuclassify.pipeline.workers.worker import STOP_SECONDS


@dataclass
class _Child:
    device: str
    process: BaseProcess
    orders: Connection
    events: Connection
    held: int = 0
    """Units that it has not finished."""


class ProcessPool(Pool):
    def __init__(self, staging: Staging, devices: Sequence[str], emit: Emit) -> None:
        self.width, self._emit = len(devices), emit
        self._lock, self._closed = threading.Lock(), False
        self._waiting: deque[Sequence[Unit]] = deque()
        self._children = [_spawn(replace(staging, options=replace(staging.options, device=d))) for d in devices]
        for child in self._children:
            threading.Thread(target=self._listen, args=(child,), daemon=True).start()

    def submit(self, units: Sequence[Unit]) -> None:
        with self._lock:
            self._waiting.extend(batches(units, self.width))
            self._deal()

    def _deal(self) -> None:
        """Each child holds the batch that it works on and the next, so that it never waits for one."""
        while self._waiting and not self._closed:
            child = min(self._children, key=lambda child: child.held)
            if child.held > len(self._waiting[0]):
                return
            batch = self._waiting.popleft()
            child.held += len(batch)
            with suppress(OSError):  # Its listener reports the death.
                child.orders.send(batch)

    def _listen(self, child: _Child) -> None:
        with suppress(EOFError, OSError), child.events:
            while True:
                event = child.events.recv()
                self._emit(event)
                if isinstance(event, Outcome):
                    with self._lock:
                        child.held -= 1
                        self._deal()
        if not self._closed:
            self._emit(Breakdown(DeviceError(f"the worker process for {child.device} died")))

    def close(self) -> None:
        self._closed = True
        with self._lock:
            for child in self._children:
                child.orders.close()
        deadline = time.monotonic() + STOP_SECONDS + 1
        for child in self._children:
            child.process.join(max(deadline - time.monotonic(), 0))
            child.process.kill()
            child.process.join()


def _spawn(staging: Staging) -> _Child:
    context = multiprocessing.get_context("spawn")
    (their_orders, orders), (events, their_events) = context.Pipe(duplex=False), context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(staging, their_orders, their_events), daemon=True)
    with their_orders, their_events:
        process.start()
    return _Child(staging.options.device, process, orders, events)


def _serve(staging: Staging, orders: Connection, events: Connection) -> None:
    """Work until the orders end, as they also do when the parent is killed."""
    for number in (signal.SIGINT, signal.SIGTERM):  # These reach whole process groups. The parent acts on them.
        signal.signal(number, signal.SIG_IGN)
    lock = threading.Lock()

    def emit(event: Event) -> None:
        with lock, suppress(OSError):
            events.send(event)

    Forward(emit)
    try:
        worker = staging.start()
    except Exception as error:
        if not (isinstance(error, GpuClassifyError) or system_cause(error)):
            raise
        emit(Breakdown(error if isinstance(error, GpuClassifyError) else GpuClassifyError(system_cause(error))))
        return
    emit(worker.ready())
    with suppress(EOFError, OSError):
        while True:
            worker.submit(orders.recv(), emit)
    emit(worker.ready())  # The precision may have changed.
    worker.close()
