"""A graph model as launches: its steps for each fold and shape, and where their maps lie in memory."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from gpuclassify.box import Triple, triple
from gpuclassify.engines.cuda.graph_program import GraphProgram, GraphSchedule, Lowered
from gpuclassify.engines.cuda.graph_rewrites import rewritten
from gpuclassify.engines.cuda.graph_steps import Planner
from gpuclassify.engines.cuda.plan import Plan, Program, Schedule
from gpuclassify.gpu.driver import Driver, Stream
from gpuclassify.kernels.architecture import Architecture, Unsupported
from gpuclassify.kernels.graph.launch import MapFormat
from gpuclassify.model.graphs import Graphs
from gpuclassify.model.network import Model
from gpuclassify.model.onnx.graph.lower import Unlowerable, lower
from gpuclassify.model.operations import Graph

TYPICAL_SHAPES = {2: (1, 1024, 1024), 3: (64, 256, 256)}
"""The input that the tiles of a network with no window are chosen for, by its axes."""
BATCH_PIXELS = 2**24
"""The pixels of the inputs that are taken at once. So many keep the card busy in a network's smallest maps too."""
CACHED_SHAPES = 4


def usual_items(shape: Triple) -> int:
    """How many inputs of this shape a batch has, if memory allows."""
    return max(BATCH_PIXELS // math.prod(shape), 1)


class GraphPlan(Plan):
    """A graph model's launches. Making one raises `Unsupported` for an operator outside the vocabulary."""

    addressable_bytes = 30 << 30

    def __init__(
        self,
        model: Model,
        graphs: Graphs,
        format: MapFormat,
        target: Architecture | None = None,
        sibling: "GraphPlan | None" = None,
    ) -> None:
        """A `sibling` is another plan of the model. The two share their operations, and so a copy of the weights."""
        self.model = model
        self._format = format
        self._target = target
        self._graphs = graphs
        self.folds = len(graphs.files)
        self.instructions = target.instructions if target else None
        self._shape = model.footprint.window or model.footprint.fitted(TYPICAL_SHAPES[model.footprint.axes])
        self._operations: Callable[[int, Triple], Graph] = (
            sibling._operations if sibling else lru_cache(CACHED_SHAPES * self.folds)(self._rewritten)
        )
        self._lowered = lru_cache(CACHED_SHAPES * self.folds)(self._lower)
        self._typical = self.lowered(0, self._shape)

    def _rewritten(self, fold: int, shape: Triple) -> Graph:
        file = list(self._graphs.files.values())[fold]
        try:
            graph = lower(file, self.model.footprint, self.model.channels, shape)
        except Unlowerable as error:
            raise Unsupported(str(error)) from None
        return rewritten(graph, shape)

    def _lower(self, fold: int, shape: Triple) -> Lowered:
        graph = self._operations(fold, shape)
        is_fixed = self.model.footprint.tiling != "tiles"
        steps, scores = Planner(graph, shape, self._format, self._target, usual_items(shape), is_fixed).plan()
        return Lowered(graph, steps, scores)

    def lowered(self, fold: int, shape: Triple) -> Lowered:
        """A fold's steps. A local network's serve all shapes, so a site's arithmetic does not depend on its tile."""
        is_local = self.model.footprint.tiling == "tiles"
        return self._lowered(fold, self._shape if is_local else shape)

    def can_record(self, schedule: Schedule) -> bool:
        """A tile of blended windows, or of several batches of patches, has too many launches."""
        assert isinstance(schedule, GraphSchedule)
        return self.model.footprint.tiling != "blended" and math.prod(schedule.windows) <= schedule.items

    def flops(self) -> dict[str, float]:
        shapes = self._typical.memory(self._shape).shapes
        is_patch = self.model.footprint.tiling == "windows"
        results = 1 if is_patch else math.prod(self._shape)
        return {step.name: self.folds * step.flops(shapes) / results for step in self._typical.steps}

    def sources(self) -> list[str]:
        return [step.source for step in self._typical.steps]

    def exact(self) -> Plan:
        return GraphPlan(self.model, self._graphs, "float", sibling=self)

    def load(self, driver: Driver, stream: Stream) -> Program:
        program = GraphProgram(driver, stream, self.lowered, CACHED_SHAPES * self.folds)
        for fold in range(self.folds):
            program.staged(self.lowered(fold, self._shape))
        return program

    def _costs(self, shape: Triple) -> tuple[float, float]:
        """About the bytes of an item of this shape, and the share of a second that its longest launch takes."""
        memory = self._typical.memory(self._shape)
        scale = math.prod(shape) / math.prod(self._shape)
        image_bytes = 4 * self.model.channels * math.prod(shape)
        longest = max(step.flops(memory.shapes) for step in self._typical.steps)
        return scale * memory.size + image_bytes, scale * longest / self.max_flops_per_launch

    def bytes_for(self, results: Triple) -> float:
        footprint = self.model.footprint
        source = np.add(results, np.sum(footprint.halo, 0))
        if footprint.tiling == "tiles":
            source += 2 * np.subtract(footprint.alignment, 1)
        item_bytes, seconds = self._costs(footprint.window or footprint.fitted(source))

        can_shrink = footprint.tiling == "tiles" and not footprint.is_fixed_size
        if seconds > 1 and can_shrink:
            return math.inf
        if footprint.tiling == "windows":  # The windows are cut from an image of their own.
            return item_bytes + 4 * self.model.channels * int(source.prod())
        return item_bytes

    def schedule(self, source: Triple, step: int, passes: int) -> GraphSchedule:
        footprint = self.model.footprint
        is_patch = footprint.tiling == "windows"
        item = footprint.window if is_patch and footprint.window else source
        windows = triple(np.subtract(source, item) // step + 1)

        item_bytes, seconds = self._costs(item)
        max_items = min(usual_items(item), self.max_buffer_bytes / 2 // item_bytes, 1 // max(seconds, 1e-9))
        wanted_items = math.prod(windows) if is_patch else passes
        items = max(min(int(max_items), wanted_items), 1)
        passes = 1 if is_patch else items

        sites = math.prod(source)
        image_bytes = 4 * self.model.channels * passes * sites
        map_bytes = items * self.lowered(0, item).memory(item).size
        return GraphSchedule(passes, source[2], source[1], sites, (image_bytes, map_bytes), item, items, windows, step)
