"""What workers tell a run, and the one loop in which it listens."""

import errno
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from gpuclassify.engines.base.interface import EngineInfo
from gpuclassify.errors import DeviceError, GpuClassifyError, OutputError, printable, system_cause, with_file_name
from gpuclassify.pipeline.run.plan.work import Unit

TICK_SECONDS = 0.2
"""The longest that a listener waits for an event before it gets a turn anyway."""
GATHER_SECONDS = 0.005
"""How long events pile up before they are read. To wake for each would take the GIL from this process's worker."""


@dataclass
class Outcome:
    """How a unit ended."""

    number: int
    """The input's number in the run."""
    status: str = "done"
    """`done`, `skipped` (done before), `shared` (other shards have blocks left), `failed` or `unfinished`."""
    pixels: int = 0
    seconds: float = 0.0
    stages: dict[str, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    fatal: bool = False
    """Whether the error would meet every other input too."""


@dataclass(frozen=True)
class Advance:
    """Some more of an input is done."""

    number: int
    pixels: int
    fraction: float
    """The share of the input that these pixels are."""
    device_seconds: float = 0.0


@dataclass(frozen=True)
class Notice:
    """What the user should hear about an input before its work begins. The input's `Outcome` repeats it."""

    number: int
    text: str


@dataclass(frozen=True)
class Ready:
    """A worker has staged the weights, or its engine has changed since."""

    worker: str
    info: EngineInfo


@dataclass(frozen=True)
class Message:
    """What another process logged."""

    level: int
    text: str


@dataclass(frozen=True)
class Breakdown:
    """The workers cannot go on."""

    error: Exception


RunEvent = Outcome | Advance | Notice | Ready | Message | Breakdown


Emit = Callable[[RunEvent], None]


class Inbox:
    """Events from any threads, for one thread to read."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[RunEvent] = queue.SimpleQueue()

    def put(self, event: RunEvent) -> None:
        self._queue.put(event)

    def until_done(self, units: int) -> Iterator[RunEvent | None]:
        """Each event, until so many units have had their `Outcome`. None comes after each tick of silence."""
        while units:
            if self._queue.empty():
                time.sleep(GATHER_SECONDS)
            event = None
            with suppress(queue.Empty):
                event = self._queue.get(timeout=TICK_SECONDS)
            if isinstance(event, Outcome):
                units -= 1
            yield event

    def drain(self) -> Iterator[RunEvent]:
        """The events that are waiting."""
        with suppress(queue.Empty):
            while True:
                yield self._queue.get_nowait()


_DISK_ERRNOS = [getattr(errno, name) for name in ("ENOSPC", "EDQUOT", "EROFS") if hasattr(errno, name)]
"""A full or read-only disk, which would fail every other input too."""


def failure(unit: Unit, error: Exception) -> Outcome:
    """How a unit ends on an error. The message names a file."""
    name = printable(str(unit.item.path))
    if isinstance(error, GpuClassifyError):
        text = with_file_name(error, unit.item.path)
    elif isinstance(error, MemoryError):
        text = f"{name}: out of memory; try a smaller --tile"
    else:
        text = f"{name}: " + (system_cause(error) or f"unexpected {type(error).__name__}: {error}")

    is_disk_unusable = isinstance(error, OutputError) and error.errno in _DISK_ERRNOS
    fatal = isinstance(error, DeviceError) or is_disk_unusable
    return Outcome(unit.item.number, "failed", error=text, fatal=fatal)
