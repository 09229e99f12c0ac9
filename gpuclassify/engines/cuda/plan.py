"""What the GPU engine needs of a network, whether that is a chain or a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuclassify.box import Triple
from gpuclassify.gpu.cards import Card
from gpuclassify.gpu.driver import Driver, Stream
from gpuclassify.model.network import Model

Mark = Callable[[str], None]
"""A profiler's callback, which is given a step's name just after its launch."""

# The operations a second of one multiprocessor, by compute capability, on tensor cores and in plain fp32.
TENSOR_RATES = {80: 2e12, 90: 4e12, 100: 4e12}
PLAIN_RATES = {90: 3e11, 100: 3e11}
SLOWEST_TENSOR_RATE = 5e11
SLOWEST_PLAIN_RATE = 1e11


@dataclass(frozen=True)
class Schedule:
    """How passes of one shape are computed. Their inputs fill the first buffer, as floats of [pass][channel][site]."""

    passes: int
    """How many passes run at once."""
    pitch: int
    """The sites in a row of an input."""
    rows: int
    """The rows in a plane of an input."""
    count: int
    """The sites of one channel of an input."""
    sizes: tuple[int, ...]
    """The bytes of each buffer."""


class Scores(NamedTuple):
    """The scores of some sites, for each pass of a batch."""

    scores: int
    """The scores' address on the device."""
    first: int
    """The first site that these scores are for."""
    sites: int
    across: int
    """The sites in a row."""
    rows: int
    """The rows in a plane."""
    score_step: int
    """The floats from one score of a site to its next."""
    site_step: int = 1
    """The floats from one site to the next."""
    thin: tuple[int, int] = (1, 1)
    """The stride of the rows and of the columns that are results."""
    passes: int = 1
    pass_step: int = 0
    """The floats from one pass's scores to the next one's."""

    @property
    def layout(self) -> tuple[object, ...]:
        """The first pass's `ScoreLayout`, of view.cuh."""
        return self.scores, self.first, self.sites, self.across, self.rows, self.score_step, self.site_step, self.thin

    def of_passes(self, first: int, count: int) -> "Scores":
        return self._replace(scores=self.scores + 4 * first * self.pass_step, passes=count)


class Program(ABC):
    """A plan's kernels and weights, on a GPU."""

    @abstractmethod
    def scores(
        self, fold: int, schedule: Schedule, buffers: Sequence[int], overflow: int, mark: Mark
    ) -> Iterator[Scores]:
        """Launch the network on the first buffer. Each of the scores lasts until the next is asked for."""


class Plan(ABC):
    """A network as launches. It takes no GPU to make one."""

    model: Model
    instructions: str | None
    """The tensor cores' instructions that it uses, or None for plain fp32."""
    folds = 1
    addressable_bytes: int
    """The most that its buffers may take: with no more, every index in its kernels fits 32 bits."""

    def suit(self, card: Card, max_buffer_bytes: int) -> None:
        """Fit the plan to a card and a limit on its buffers. This comes before any schedule."""
        if self.instructions:
            rate = TENSOR_RATES.get(card.capability, SLOWEST_TENSOR_RATE)
        else:
            rate = PLAIN_RATES.get(card.capability, SLOWEST_PLAIN_RATE)
        self.max_buffer_bytes = max_buffer_bytes
        self.max_flops_per_launch = card.multiprocessors * rate
        """About a second of work: on a card with a display, Windows ends a launch after two."""

    @abstractmethod
    def can_record(self, schedule: Schedule) -> bool:
        """Whether a schedule's launches may be replayed as a CUDA graph."""

    @abstractmethod
    def flops(self) -> dict[str, float]:
        """The model's operations for one result, by the name of the step that does them."""

    @abstractmethod
    def sources(self) -> list[str]:
        """The text of its kernels."""

    @abstractmethod
    def bytes_for(self, results: Triple) -> float:
        """The least that its buffers take for so many results. It is infinite if a launch would take too long."""

    @abstractmethod
    def schedule(self, source: Triple, step: int, passes: int) -> Schedule:
        """How to compute at most this many passes at once, whose inputs have this shape."""

    @abstractmethod
    def exact(self) -> "Plan":
        """The same network in plain fp32."""

    @abstractmethod
    def load(self, driver: Driver, stream: Stream) -> Program: ...
