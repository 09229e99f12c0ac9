"""One unit of work in parts that threads can share: start, a job for each tile, finish."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Engine
from gpuclassify.images.writers.overlay import MAX_PICTURE_SIDE
from gpuclassify.pipeline.loop import TileLoop, TileOutcome
from gpuclassify.pipeline.run.events import Advance, Emit, Notice, Outcome, failure
from gpuclassify.pipeline.run.outputs.block_order import BlockOrder
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.run.outputs.open_outputs import OpenOutputs
from gpuclassify.pipeline.run.plan.work import Unit, UnitKind
from gpuclassify.pipeline.tiles.sizing import pinned_bytes

PICTURE_BYTES = 9
"""The memory for each pixel of a picture, while it gets its legend and is encoded."""


def resident_bytes(image: OpenImage) -> int:
    """The memory that an input takes from its first tile to its end: a chunk, whatever the cache, and any picture."""
    source = image.source
    chunk_bytes = math.prod(source.chunk) * source.channels * source.dtype.itemsize

    grid = image.geometry.output.grid
    pictures = sum(target.is_picture for target in image.targets)
    picture_bytes = PICTURE_BYTES * min(grid.height * grid.width, MAX_PICTURE_SIDE**2)
    return chunk_bytes + pictures * picture_bytes


def storing_bytes(block_bytes: int) -> int:
    """The memory that it takes to write a block: the block, and a part of it at each level and compressed."""
    return block_bytes + 3 * min(block_bytes, 2**27)


class TaskMemory(NamedTuple):
    """A task's limits on memory."""

    max_tile_bytes: int
    max_file_bytes: int
    """The largest input that is read into memory whole."""
    max_chunk_bytes: int
    """What decoded chunks may take besides the cache's share."""


class TileJob(NamedTuple):
    """The work on one tile, and the memory that it takes. It may return a further job, which waits for the disk."""

    run: Callable[[], "TileJob | None"]
    host_bytes: int
    pinned_bytes: int = 0
    """The pinned memory that a GPU's lane takes besides, and keeps."""


class _Logbook:
    """A task's seconds, its pixels and its first error, from any threads."""

    def __init__(self) -> None:
        self.is_stopped = False
        self.error: Exception | None = None
        self.pixels = 0
        self.stages: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, seconds: Mapping[str, float], pixels: int = 0) -> None:
        with self._lock:
            self.stages.update(seconds)
            self.pixels += pixels

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error inside stops the task, and is kept."""
        try:
            yield
        except CancelledError:
            pass
        except Exception as error:
            self.error = self.error or error
            self.is_stopped = True

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with self.guard():
            yield
        self.add({name: time.perf_counter() - start})


class Task:
    """A unit in progress. No method raises: the first error ends the task, and is in its `Outcome`."""

    def __init__(self, unit: Unit, engine: Engine, memory: TaskMemory, emit: Emit) -> None:
        self.emit = emit
        self.resident_bytes = 0
        self._unit = unit
        self._engine = engine
        self._memory = memory
        self._log = _Logbook()
        self._image: OpenImage | None = None
        self._outputs: OpenOutputs | None = None
        self._loop: TileLoop | None = None
        self._tiles: Iterator[tuple[int, Box]] = iter(())
        """The tiles still to do, each with the number of its block."""

    def start(self) -> None:
        """Open the input and the outputs that need work."""
        self._started = time.perf_counter()
        with self._log.stage("open"):
            self._image = OpenImage(self._unit, self._engine.model, self._memory.max_file_bytes)
            self._outputs = OpenOutputs(self._image)
            self._outputs.open()
            if self._outputs.have_work:
                self._plan_tiles(self._image, self._outputs)

    def _plan_tiles(self, image: OpenImage, outputs: OpenOutputs) -> None:
        unit = self._unit
        for notice in image.notices:
            self.emit(Notice(unit.item.number, notice))

        loop = unit.settings.loop(
            self._engine, image.source, image.geometry, image.mask, outputs.journal, lambda: self._log.is_stopped
        )
        self._loop = loop

        store_blocks = image.blocks if outputs.stores else None
        order = BlockOrder(image.source, image.geometry, store_blocks, self._memory.max_chunk_bytes)
        left = outputs.blocks_left(order)
        if outputs.stores and not unit.has_stores:
            self.emit(Advance(unit.item.number, 0, image.part_done(left)))

        self._tiles = (
            (block, tile)
            for block, box in outputs.boxes(order, left)
            for tile in loop.cut(box, self._memory.max_tile_bytes, unit.settings.tile)
        )
        self._shard_pixels = math.prod(image.geometry.output.grid.shape) / unit.item.shard.total
        self.resident_bytes = order.borrowed_bytes + resident_bytes(image) + len(image.source.content or b"")

    def next_job(self) -> TileJob | None:
        """The next tile's work, if there is more. One thread at a time may ask."""
        if self._log.is_stopped or not self._loop or not self._outputs:
            return None

        with self._log.guard():
            if tile := next(self._tiles, None):
                block, box = tile
                if self._unit.only_measures:
                    return TileJob(partial(self._measure, self._loop, box), 0)
                classify = partial(self._classify, self._loop, self._outputs, block, box)
                result_bytes = self._loop.host_bytes(box)
                write_bytes = storing_bytes(box.pixels * self._outputs.stored_bytes)
                pinned = pinned_bytes(self._loop.reader.geometry, result_bytes)
                return TileJob(classify, max(result_bytes, write_bytes), pinned)
        return None

    def _measure(self, loop: TileLoop, box: Box) -> None:
        """Leave the statistics of a tile's plane in the journal. A recipe asks for them to read, or else to scale."""
        with self._log.stage("normalise"):
            pixel = replace(loop.reader.geometry.locate(box), shape=(1, 1, 1))
            loop.reader.measured(pixel)
            loop.reader.read(pixel)

    def _classify(self, loop: TileLoop, outputs: OpenOutputs, block: int, box: Box) -> TileJob | None:
        """Classify a tile and write it. If that would wait for a store's disk, the writing is returned instead."""
        if self._log.is_stopped:
            return None
        with self._log.guard():
            tile = loop.classify(box)
            self._log.add(tile.seconds)
            write = partial(self._write, outputs, block, box, tile)
            if not (self._image and outputs.stores):
                write()
                return None
            with outputs.gathering(block, box) as is_last:
                if is_last:
                    block_bytes = self._image.blocks[block].pixels * outputs.stored_bytes
                    return TileJob(write, storing_bytes(block_bytes))
                write()
        return None

    def _write(self, outputs: OpenOutputs, block: int, box: Box, tile: TileOutcome) -> None:
        with self._log.stage("write"):
            if self._log.is_stopped:
                return
            outputs.write(block, box, tile.parts)
            self._log.add({}, tile.results)
            share = box.pixels / self._shard_pixels
            self.emit(Advance(self._unit.item.number, tile.results, share, tile.seconds["classify"]))

    def finish(self) -> None:
        """Complete the outputs, if every job has run, and emit the outcome."""
        status = "unfinished"
        with self._log.stage("write"):
            status = self._complete()
        self.close_outputs()
        if self._image:
            with self._log.guard():
                self._image.close()

        outcome = failure(self._unit, self._log.error) if self._log.error else Outcome(self._unit.item.number, status)
        if self._image and self._loop:
            outcome.notices = [*self._image.notices, *self._loop.reader.notices()]
            has_stores = self._outputs and self._outputs.stores  # Their blocks may have been done by others.
            is_empty = status == "done" and not self._log.pixels and not has_stores
            if is_empty and self._unit.settings.finds_tissue:
                outcome.notices.append("no tissue was found, so its results are empty")
        outcome.pixels = self._log.pixels
        outcome.stages = dict(self._log.stages)
        outcome.seconds = time.perf_counter() - self._started

        # All of these hold pixels: an error does through its traceback.
        self._image = None
        self._outputs = None
        self._loop = None
        self._log.error = None
        self._tiles = iter(())
        self.emit(outcome)

    def _complete(self) -> str:
        """Complete the outputs, if that is this unit's to do, and return the unit's status."""
        if self._log.is_stopped or not self._outputs:
            return "unfinished"
        if not self._outputs.have_work:
            return "skipped"
        if self._unit.kind is not UnitKind.BLOCKS and self._outputs.finish():
            return "done"
        return "shared"

    def stop(self) -> None:
        self._log.is_stopped = True

    def close_outputs(self) -> None:
        if outputs := self._outputs:
            outputs.close()
