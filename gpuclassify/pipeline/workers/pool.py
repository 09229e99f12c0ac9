"""Where units of work run: in this process, in a process for each GPU, or on Dask."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from gpuclassify import __version__
from gpuclassify.engines import choose
from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.errors import GpuClassifyError, ModelError
from gpuclassify.model.adaptation import Adaptation, AnyModel
from gpuclassify.model.load import load_model
from gpuclassify.pipeline.plan.work import Emit, Message, Unit
from gpuclassify.pipeline.workers.worker import Worker

LARGEST_BATCH = 16


class Pool(ABC):
    """Some workers. It reports from any thread, through the `emit` that it was made with."""

    width: int = 1
    """How many workers there are."""
    is_local = False

    @abstractmethod
    def submit(self, units: Sequence[Unit]) -> None:
        """Return at once. Each unit ends in one `Outcome`, unless a `Breakdown` comes first."""

    @abstractmethod
    def close(self) -> None:
        """Stop all work promptly."""


class LocalPool(Pool):
    is_local = True

    def __init__(self, model: AnyModel, options: EngineOptions, emit: Emit) -> None:
        self._worker, self._emit = Worker(choose.open_engine(model, options)), emit
        emit(self._worker.ready())

    def submit(self, units: Sequence[Unit]) -> None:
        self._worker.submit(units, self._emit)

    def close(self) -> None:
        self._emit(self._worker.ready())  # The precision may have changed.
        self._worker.close()


@dataclass(frozen=True)
class Staging:
    """What another process needs to set up a worker. It reads the weights itself."""

    model: str
    digest: str
    adaptation: Adaptation
    options: EngineOptions
    version: str = __version__

    def start(self) -> Worker:
        if self.version != __version__:
            raise GpuClassifyError(f"a worker has gpuclassify {__version__}, and this command {self.version}")
        model = load_model(self.model)
        if model.digest != self.digest:
            raise ModelError(self.model, "a worker finds another model under this name")
        return Worker(choose.open_engine(self.adaptation.apply(model), self.options))


class Forward(logging.Handler):
    """Sends a worker process's messages to the run, until it is closed."""

    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self._emit, self._logger = emit, logging.getLogger("gpuclassify")
        self._logger.addHandler(self)
        self._logger.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self._emit(Message(record.levelno, record.getMessage()))

    def close(self) -> None:
        self._logger.removeHandler(self)
        super().close()


def batches(units: Sequence[Unit], workers: int) -> list[Sequence[Unit]]:
    """Files travel several at a time, as long as that leaves enough batches to even the workers out."""
    files = [unit for unit in units if unit.blocks is None]
    size = min(max(len(files) // (16 * workers), 1), LARGEST_BATCH)
    parts: list[Sequence[Unit]] = [[unit] for unit in units if unit.blocks is not None]
    return parts + [files[first : first + size] for first in range(0, len(files), size)]
