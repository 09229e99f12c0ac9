"""The plain data that pass between a run and its workers. None of it holds pixels."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpuclassify.engines.base.interface import EngineInfo
from gpuclassify.pipeline.plan.identity import Identity
from gpuclassify.pipeline.plan.settings import Settings
from gpuclassify.pipeline.plan.shards import ALONE, Shard
from gpuclassify.storage.location import Location


@dataclass(frozen=True)
class Item:
    """One input and where its results go."""

    number: int
    path: Location
    outputs: tuple[Location, ...]
    """A path for each of `Products.outputs`."""
    format: str
    work: int
    """A guess at its share of the run, made without opening it."""
    shard: Shard = ALONE
    """Which blocks of its stores are this job's."""
    run_work: int = 0
    """The `work` of all the run's inputs."""


@dataclass(frozen=True, eq=False)
class Unit:
    """Work for one worker. Doing it twice, even at the same time, does no harm."""

    item: Item
    settings: Settings
    mask_identity: Identity | None = None
    blocks: np.ndarray | None = None
    """The numbers of some blocks of stores that exist already, or None for all that is left to do of the input."""
    identity: Identity | None = None
    """The input's, once the run has made its stores. Then those stores are never replaced."""
    began: int | None = None
    """When the run did, by the file system's clock. `--overwrite` does not reach what has been put there since."""


@dataclass
class Outcome:
    """How a unit ended."""

    number: int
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
    """Of the input."""
    device_seconds: float = 0.0


@dataclass(frozen=True)
class Notice:
    """What the user should hear of an input before its work. Its `Outcome` has it too."""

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


Event = Outcome | Advance | Notice | Ready | Message | Breakdown
Emit = Callable[[Event], None]
