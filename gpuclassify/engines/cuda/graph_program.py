"""A graph's steps on a GPU: their memory, their arguments and their launches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpuclassify.box import Triple
from gpuclassify.engines.cuda.plan import Mark, Program, Schedule, Scores
from gpuclassify.gpu.cache import compile_all
from gpuclassify.gpu.driver import Buffer, Driver, Kernel, Stream
from gpuclassify.kernels.graph.launch import (
    AFFINE_CHUNK_BYTES,
    JOB,
    GraphLaunch,
    Packed,
    Piece,
    Shapes,
    Slot,
    Value,
    divisors,
)
from gpuclassify.kernels.operands import round_up
from gpuclassify.model.operations import Graph

BINDINGS_KEPT = 32

Constant = Packed | np.ndarray
"""What the host copies to the card for a step."""


class Memory(NamedTuple):
    """Where a graph's slots lie, for one item of one shape. A batch takes each offset as many times over."""

    shapes: Shapes
    offsets: dict[Slot, int]
    size: int


class Lowered:
    """One fold's steps."""

    def __init__(self, graph: Graph, steps: list[GraphLaunch], scores: Slot) -> None:
        self.graph = graph
        self.steps = steps
        self.scores = scores
        self.memory = lru_cache(BINDINGS_KEPT)(self._place)

    def _lives(self) -> dict[Slot, tuple[int, int]]:
        """The first and the last step that needs each slot. The scores outlast all."""
        lives: dict[Slot, tuple[int, int]] = {}
        for number, step in enumerate(self.steps):
            for slot in step.memory():
                if isinstance(slot, Slot):
                    first = lives[slot][0] if slot in lives else number
                    last = len(self.steps) if slot is self.scores else number
                    lives[slot] = first, last
        return lives

    def _place(self, shape: Triple) -> Memory:
        """From the largest down, each slot takes the lowest place that is free for all its life."""
        shapes = [size for _, size in self.graph.shapes(shape)]
        lives = self._lives()
        spans: dict[Slot, tuple[int, int]] = {}
        for slot in sorted(lives, key=lambda slot: -slot.size(shapes)):
            first, last = lives[slot]
            taken = [span for other, span in spans.items() if lives[other][0] <= last and first <= lives[other][1]]
            start = 0
            size = round_up(slot.size(shapes), 256)
            for begin, end in sorted(taken):
                if begin < start + size:
                    start = max(start, end)
            spans[slot] = start, start + size

        offsets = {slot: start for slot, (start, _) in spans.items()}
        return Memory(shapes, offsets, max(end for _, end in spans.values()))


@dataclass(frozen=True)
class GraphSchedule(Schedule):
    """How a graph's items are batched. The second buffer holds all the maps."""

    item: Triple
    """The shape of what the network takes: a pass, or one of a patch model's windows."""
    items: int
    """How many it takes at once."""
    windows: Triple
    """How many items a pass has."""
    step: int


class _Binding:
    """The arguments of a graph's steps for one shape, batch and place in memory."""

    def __init__(self, lowered: Lowered, shape: Triple, items: int, base: int, stage: Callable[[Constant], int]):
        self._memory = lowered.memory(shape)
        self._items = items
        self._base = base
        self._stage = stage
        self.jobs = [self._job(step) for step in lowered.steps]
        self.scores = self._address(lowered.scores)
        self.scores_shape = self._memory.shapes[-1]
        del self._stage  # Its owner holds this binding. Such a cycle would keep the weights on the card.

    def _address(self, memory: Slot | Constant) -> int:
        if isinstance(memory, Slot):
            return self._base + self._items * self._memory.offsets[memory]
        return self._stage(memory)

    def _source(self, piece: Piece) -> tuple[Any, ...]:
        """The fields of a `SOURCE`."""
        shape = self._memory.shapes[piece.map]
        first_vector = piece.first_part * math.prod(shape) + int(np.ravel_multi_index(piece.corner, shape))
        start = self._address(piece.slot) + 16 * first_vector
        item_step = piece.slot.size(self._memory.shapes) // 16
        site_steps = np.multiply((shape[1] * shape[2], shape[2], 1), piece.stride)
        steps = item_step, math.prod(shape), *site_steps

        first_chunk, item_chunks = piece.affine_chunks
        affine = 0 if piece.affine is None else self._address(piece.affine) + AFFINE_CHUNK_BYTES * first_chunk
        affine_step = 16 * item_chunks if isinstance(piece.affine, Slot) else 0
        return start, affine, piece.chunks, *steps, affine_step, piece.doublings

    def _job(self, step: GraphLaunch) -> tuple[int, np.ndarray]:
        """The blocks of a step's launch, and its `JOB`."""
        shapes = self._memory.shapes
        fields: dict[str, Any] = {"items": self._items, **step.fields, **step.sized(shapes, self._items)}
        blocks = fields.pop("blocks")

        job = np.zeros((), JOB)
        for name, value in fields.items():
            if name == "in":
                for number, piece in enumerate(value.pieces):
                    job["in"][number] = self._source(piece)
                job["in_shape"] = shapes[value.map]
                job["in_chunks"] = value.chunks
            elif name in ("taps", "tables"):
                job[name][: len(value)] = [self._stage(table) for table in value]
            elif isinstance(value, Value):
                job[name] = self._source(value.pieces[0])
            elif isinstance(value, Slot | Constant):
                job[name] = self._address(value)
            else:
                job[name] = value
        return blocks, job


class _Staged:
    """One fold's kernels and weights, on the card."""

    def __init__(self, driver: Driver, stream: Stream, lowered: Lowered) -> None:
        self._driver = driver
        self._stream = stream
        self._lowered = lowered
        self._weights: dict[int, Buffer] = {}
        for step in lowered.steps:
            for array in step.memory():
                if isinstance(array, Constant) and id(array) not in self._weights:
                    values = array.make() if isinstance(array, Packed) else array
                    self._weights[id(array)] = driver.stage(values, stream)
        self.kernels = self._load_kernels()
        """The kernel of each step."""
        self._tables: dict[bytes, Buffer] = {}
        """The arrays that depend on a shape, by their contents."""
        self._bindings: dict[tuple[Triple, int, int], _Binding] = {}

    def _load_kernels(self) -> list[Kernel]:
        keys = [(step.source, step.entry, step.shared_bytes) for step in self._lowered.steps]
        sources = list(dict.fromkeys(source for source, _, _ in keys))
        codes = dict(zip(sources, compile_all(self._driver, sources), strict=True))
        kernels = {}
        for source, entry, shared_bytes in dict.fromkeys(keys):
            kernels[source, entry, shared_bytes] = self._driver.load(codes[source], entry, shared_bytes)
        return [kernels[key] for key in keys]

    def _stage(self, array: Constant) -> int:
        """An array's address on the card."""
        if id(array) in self._weights:
            return self._weights[id(array)].address
        assert isinstance(array, np.ndarray)
        contents = array.tobytes()
        if contents not in self._tables:
            self._tables[contents] = self._driver.stage(array, self._stream)
        return self._tables[contents].address

    def bind(self, shape: Triple, items: int, base: int) -> _Binding:
        key = shape, items, base
        if key not in self._bindings:
            if len(self._bindings) == BINDINGS_KEPT:
                self._driver.drain(self._stream)  # Queued launches may still read the tables.
                self._bindings = {}
                self._tables = {}
            self._bindings[key] = _Binding(self._lowered, shape, items, base, self._stage)
        return self._bindings[key]


class GraphProgram(Program):
    """Launches a graph model. The kernels and weights of the last `max_staged` folds and shapes stay on the card."""

    def __init__(
        self, driver: Driver, stream: Stream, lowered: Callable[[int, Triple], Lowered], max_staged: int
    ) -> None:
        self._driver = driver
        self._stream = stream
        self._lowered = lowered
        self._max_staged = max_staged
        self._staged: dict[Lowered, _Staged] = {}

    def staged(self, lowered: Lowered) -> _Staged:
        if lowered not in self._staged:
            if len(self._staged) == self._max_staged:
                self._driver.drain(self._stream)
                del self._staged[next(iter(self._staged))]
            self._staged[lowered] = _Staged(self._driver, self._stream, lowered)
        return self._staged[lowered]

    def scores(
        self, fold: int, schedule: Schedule, buffers: Sequence[int], overflow: int, mark: Mark
    ) -> Iterator[Scores]:
        assert isinstance(schedule, GraphSchedule)
        lowered = self._lowered(fold, schedule.item)
        windows = schedule.windows
        plane = schedule.rows * schedule.pitch
        staged = self.staged(lowered)

        # The items are the windows of one pass, or else whole passes.
        is_cut = math.prod(windows) > 1
        if is_cut:
            boxes = windows
            steps = np.multiply((plane, schedule.pitch, 1), schedule.step)
        else:
            boxes = (schedule.passes, 1, 1)
            steps = np.array([lowered.graph.channels * schedule.count, 0, 0])
        image = buffers[0], 0, 0, 0, schedule.count, plane, schedule.pitch, 1, 0, (0, 0, 0)

        for first in range(0, math.prod(boxes), schedule.items):
            items = min(schedule.items, math.prod(boxes) - first)
            binding = staged.bind(schedule.item, items, buffers[1])
            for step, kernel, (blocks, job) in zip(lowered.steps, staged.kernels, binding.jobs, strict=True):
                job["overflow"] = overflow
                if step.reads_image:
                    job["other"] = image
                    job["first"] = first
                    job["counts"] = divisors(boxes)
                    job["size"] = steps
                self._driver.launch(kernel, (blocks, step.threads, step.shared_bytes), job, self._stream)
                mark(step.name)

            shape = binding.scores_shape
            size = lowered.scores.size(lowered.memory(schedule.item).shapes)
            if is_cut:
                yield Scores(binding.scores, first, items, windows[2], windows[1], 1, size // 4)
            else:
                sites = math.prod(shape)
                yield Scores(binding.scores, 0, sites, shape[2], shape[1], sites, passes=items, pass_step=size // 4)
