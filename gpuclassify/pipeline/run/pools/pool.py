"""Where units of work run: in processes of this machine, or on Dask."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuclassify import __version__
from gpuclassify.engines import choose
from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.errors import GpuClassifyError, ModelError
from gpuclassify.images.base import chunk_cache
from gpuclassify.model.load import load_model
from gpuclassify.model.network import Adaptation, Model
from gpuclassify.pipeline.run.events import Emit, Message
from gpuclassify.pipeline.run.plan.work import Unit
from gpuclassify.pipeline.run.pools.worker import Worker


class WorkerPool(ABC):
    """A set of workers. It reports from any thread, through the `emit` that it was made with."""

    width: int = 1
    """How many workers there are."""
    is_local = False
    """Whether all of them are in this process."""

    @abstractmethod
    def submit(self, units: Sequence[Unit]) -> None:
        """Return at once. Each unit ends in one `Outcome`, unless a `Breakdown` comes first."""

    def review(self, seconds_left: float | None) -> None:  # noqa: B027 (a pool may be of a fixed size)
        """Adjust the number of workers. The run calls this now and then, with the time that is left."""

    @abstractmethod
    def close(self) -> None:
        """Stop all work promptly."""


@dataclass(frozen=True)
class WorkerSetup:
    """What another process needs to set up a worker. It reads the weights itself."""

    model: str
    digest: str
    adaptation: Adaptation
    options: EngineOptions
    pixel_bytes: int = 2**31
    """The memory for pixels of a worker that has its device to itself."""
    cache_bytes: int = chunk_cache.DEFAULT_SHARE_BYTES
    """The memory for decoded chunks."""
    version: str = __version__
    head: int | str | None = None

    def on(self, device: str) -> "WorkerSetup":
        return replace(self, options=replace(self.options, device=device))

    def start(self) -> Worker:
        """Read the model, check that it and the software are the command's own, and start a worker."""
        if self.version != __version__:
            raise GpuClassifyError(f"a worker has gpuclassify {__version__}, and this command {self.version}")
        model = load_model(self.model, self.head)
        if model.digest != self.digest:
            raise ModelError(self.model, "a worker finds another model under this name")
        return self.start_with(self.adaptation.apply(model))

    def start_with(self, model: Model) -> Worker:
        """Start a worker for a model that has been read and adapted."""
        chunk_cache.set_share(self.cache_bytes)
        return Worker(choose.open_engine(model, self.options), self.pixel_bytes)


class LogForwarder(logging.Handler):
    """Sends a worker process's messages to the run, until it is closed."""

    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self._emit = emit
        self._logger = logging.getLogger("gpuclassify")
        self._logger.addHandler(self)
        self._logger.setLevel(logging.DEBUG)

    def emit(self, record: logging.LogRecord) -> None:
        self._emit(Message(record.levelno, record.getMessage()))

    def close(self) -> None:
        self._logger.removeHandler(self)
        super().close()
