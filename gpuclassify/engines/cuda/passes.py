"""Runs the network on a tile's passes: in batches, and only those whose scores no earlier tile has left."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby, pairwise, product
from operator import itemgetter

import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.engines.base.interface import Pass, Tile
from gpuclassify.engines.cuda.decoders import CardDecoder
from gpuclassify.engines.cuda.edge_windows import CachedWindow, EdgeWindows
from gpuclassify.engines.cuda.plan import Mark, Plan, Program, Schedule, Scores
from gpuclassify.kernels import pixels

PassBatch = tuple[Schedule, list[int]]
"""A schedule, and the numbers of the passes that it runs at once."""
NumberedScores = Iterator[tuple[int, Scores]]
"""Scores, each with the number in the tile of its first pass. The numbers of its other passes follow that."""


def _consecutive(numbers: list[int]) -> Iterator[tuple[int, int, int]]:
    """The runs of numbers that follow each other, as the index of the first, its number, and their count."""
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = list(pairs)
        for start in range(0, len(run), pixels.MAX_BLENDED_PASSES):
            index, number = run[start]
            yield index, number, min(len(run) - start, pixels.MAX_BLENDED_PASSES)


@dataclass(frozen=True)
class Launcher:
    """What an engine lends a tile for its launches."""

    kernels: pixels.PixelKernels
    program: Program
    edges: EdgeWindows
    mark: Mark
    decoder: CardDecoder | None


class Passes:
    """The passes of all a tile's pass groups, numbered in a row. `scored` is the box that their scores go into."""

    def __init__(self, plan: Plan, tile: Tile, scored: Box) -> None:
        self._plan = plan
        self._tile = tile
        self._scored = scored
        self.all = list(chain(*tile.pass_groups))
        group_starts = accumulate(map(len, tile.pass_groups), initial=0)
        self._pass_groups = [range(start, stop) for start, stop in pairwise(group_starts)]
        self._batches = [list(self._in_batches(numbers)) for numbers in self._pass_groups]
        self.schedules = tuple(schedule for batches in self._batches for schedule, _ in batches)

    def _input_shape(self, number: int) -> Triple:
        """The shape of a pass's input, as the network sees it."""
        network_pass = self.all[number]
        return network_pass.view.order(network_pass.source.shape)

    def _in_batches(self, numbers: Iterable[int]) -> Iterator[PassBatch]:
        """Batches of neighbouring passes whose inputs have the same shape."""
        for shape, same_shape in groupby(numbers, self._input_shape):
            remaining = list(same_shape)
            while remaining:
                schedule = self._plan.schedule(shape, self._tile.step, len(remaining))
                yield schedule, remaining[: schedule.passes]
                remaining = remaining[schedule.passes :]

    def begin(
        self, launcher: Launcher, source: np.ndarray, views: int, buffers: Sequence[int], prepared: Callable[[], None]
    ) -> None:
        """Get ready to cut passes from the `INPUT` `source`, by the `VIEW`s at `views`. `buffers` are the plan's."""
        self._launcher = launcher
        self._source = source
        self._views = views
        self._buffers = buffers
        self._prepared = prepared
        self._state = int(source["state"])

        volume = self._tile.volume
        keys = product(range(self._plan.folds), self.all)
        self._cached = launcher.edges.take(volume, keys) if volume else {}
        if self._cached:
            prepared()  # The first pass may not run.

    def scores(self, pass_group: int, step: str) -> NumberedScores:
        """The scores of a group's passes, which last until the next are asked for.

        `step` names what the caller does with the scores, for the profile.
        """
        numbers = self._pass_groups[pass_group]
        for fold in range(self._plan.folds):  # Outermost, so that the order of the sums does not depend on batches.
            cached = [number for number in numbers if self._cached and (fold, self.all[number]) in self._cached]
            batches = self._batches[pass_group]
            if cached:
                to_run = sorted(set(numbers) - set(cached))
                batches = list(self._in_batches(to_run))

            yield from heapq.merge(self._from_cache(fold, cached), self._run(fold, batches, step), key=itemgetter(0))

    def _from_cache(self, fold: int, numbers: list[int]) -> NumberedScores:
        for number in numbers:
            key = (fold, self.all[number])
            window = self._cached[key]
            yield number, window.scores
            self._launcher.edges.put(key, self._scored, window)

    def _run(self, fold: int, batches: list[PassBatch], step: str) -> NumberedScores:
        program = self._launcher.program
        mark = self._launcher.mark
        for schedule, numbers in batches:
            self._prepare(schedule, numbers)
            mark("stretch and border")
            if (numbers[0], fold) == (0, 0):
                self._prepared()
            for scores in program.scores(fold, schedule, self._buffers, self._state, mark):
                for index, number, count in _consecutive(numbers):
                    yield number, scores.of_passes(index, count)
                    for offset in range(count if self._tile.volume else 0):
                        self._add_to_cache(fold, self.all[number + offset], scores.of_passes(index + offset, 1))
                mark(step)

    def _prepare(self, schedule: Schedule, numbers: list[int]) -> None:
        """Make a batch's inputs in the first buffer. One launch takes the passes whose numbers follow each other."""
        source = self._source
        input_bytes = 4 * self._plan.model.channels * schedule.count
        source["pitch"] = schedule.pitch
        source["rows"] = schedule.rows
        source["count"] = schedule.count
        for index, number, count in _consecutive(numbers):
            source["views"] = self._views + number * pixels.VIEW.itemsize
            source["image"] = self._buffers[0] + index * input_bytes
            self._launcher.kernels.prepare(source, count)

    def _add_to_cache(self, fold: int, network_pass: Pass, scores: Scores) -> None:
        """Copy a pass's scores for later tiles, if one needs them and the cache has room."""
        count = self._plan.model.maps * scores.sites
        edges = self._launcher.edges
        if buffer := edges.make_room(network_pass.target, self._scored, 4 * count):
            self._launcher.kernels.keep(scores.scores, buffer.address, count, self._state)
            window = CachedWindow(scores._replace(scores=buffer.address), buffer)
            edges.put((fold, network_pass), self._scored, window)
