"""Lets the sides of a benchmark compile at once, each in its own process, and then have the card in turn."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuclassify.diagnostics.benchmark import SECONDS


class Timing(NamedTuple):
    rate: float
    """Pixels a second, or a classifier's windows."""
    note: str = ""
    launches: dict[str, float] | None = None
    """The seconds of each."""


@dataclass
class Turn:
    """One process's turn on the card."""

    ready: Any
    """A barrier for all the processes."""
    card: Any
    """A lock."""
    is_taken: bool = False

    def take(self) -> None:
        if not self.is_taken:
            self.ready.wait()
            self.card.acquire()
            self.is_taken = True

    def run(self, measure: Callable[..., Timing], *arguments: object) -> Timing:
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False
        try:
            return measure(self, *arguments)
        finally:
            self.take()  # After a failure too, or the others would wait for ever.
            torch.cuda.empty_cache()
            self.card.release()

    def compile(self, function: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
        """`torch.compile`. The first run waits for its turn, as cuDNN and Triton then time kernels to choose them."""

        def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            compiled: Any = torch._inductor.compile(graph, inputs, options=options)

            def run(*arguments: Tensor) -> Any:
                self.take()
                return compiled(*arguments)

            return run

        return torch.compile(function, backend=inductor, fullgraph=True, dynamic=False)


@contextmanager
def in_turns(processes: int) -> Iterator[Callable[..., Future[Timing]]]:
    """A function that starts `measure(turn, *arguments)` in a new process. It must be called `processes` times."""
    threads = str(max(2 * (os.cpu_count() or 1) // processes, 1))
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS=threads, OMP_NUM_THREADS=threads)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        turn = Turn(manager.Barrier(processes), manager.Lock())
        yield lambda measure, *arguments: pool.submit(turn.run, measure, *arguments)


def median_seconds(run: Callable[[], object]) -> float:
    """The median time of PyTorch's work, by device events."""
    run()
    run()
    times = list[float]()
    end = time.perf_counter() + SECONDS
    while not times or time.perf_counter() < end:
        start = torch.cuda.Event(enable_timing=True)
        stop = torch.cuda.Event(enable_timing=True)
        run()  # The card is then busy while the timed run is launched, as it is for ours.
        start.record()
        run()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3)
    return float(np.median(times))
