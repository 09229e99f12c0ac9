"""One launch of a plan, as plain data: it takes no GPU to make or to test."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpuclassify.kernels.maps import Map
from gpuclassify.model.layers import Pair

ARRAYS = ("weights", "bias", "load_bias")
JOB = np.dtype(
    [(name, np.uint64) for name in ("in", "out", *ARRAYS, "overflow")]
    + [(name, np.int32) for name in ("count", "in_count", "first", "width", "pitch", "strip")]
)
"""The twin of `Job` in job.cuh."""


class Unsupported(Exception):
    """The tensor-core engines cannot run a model, for the reason in the message."""


@dataclass(frozen=True)
class Target:
    """What the choice of shapes depends on."""

    wgmma: bool
    shared_bytes: int
    multiprocessors: int


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    source: str | None
    """None for a cuBLAS product of the input with `weights`."""
    result: Map
    reach: Pair = (0, 0)
    """How many pixels down and to the right of its own a site reads, in a shared input."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """Some of `ARRAYS`, packed for the kernel."""
    grid: Callable[[int, int], tuple[int, int]] = lambda count, pitch: (1, 0)
    """The number of blocks and `Job.strip`, from `Job.count` and `Job.pitch`."""
    threads: int = 256
    shared_bytes: int = 0
    overrun: int = 0
    """Bytes past the end of its input that it may read, and ignore."""
    flops: int = 0
    """The model's multiplications and additions that it does for one site."""
