"""One unit of work as steps that threads can share: start, a step for each tile, finish."""

import errno
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from gpuclassify.engines.base.interface import Engine
from gpuclassify.errors import DeviceError, GpuClassifyError, OutputError
from gpuclassify.images.base.sink import writing
from gpuclassify.images.writers.overlay import shown_plane
from gpuclassify.model.layers import Pair
from gpuclassify.pipeline.outputs.open_image import Job, Target
from gpuclassify.pipeline.outputs.writers import FileWriter, StoreWriter, Writer, prepare_store
from gpuclassify.pipeline.plan.work import Advance, Emit, Outcome, Unit
from gpuclassify.pipeline.tiles.geometry import BlockGrid, Box, tile_shape
from gpuclassify.pipeline.tiles.products import Place
from gpuclassify.pipeline.tiles.reader import Planes, Stopped

_NO_ROOM = [getattr(errno, name) for name in ("ENOSPC", "EDQUOT", "EROFS") if hasattr(errno, name)]

ROWS_PER_WINDOW = 16
"""Tiles are at least this many windows tall, where memory allows, so that little of them is halo."""

MASKED_SIDE = 512
"""Under a mask tiles are small, so that many are empty."""


def failure(unit: Unit, error: Exception) -> Outcome:
    """How a unit ends on an error. The message names a file."""
    if isinstance(error, GpuClassifyError):
        text = str(error) if hasattr(error, "path") else f"{unit.item.path}: {error}"
    elif isinstance(error, MemoryError):
        text = f"{unit.item.path}: out of memory; try a smaller --tile"
    else:
        text = f"{unit.item.path}: unexpected {type(error).__name__}: {error}"
    fatal = isinstance(error, DeviceError) or (isinstance(error, OutputError) and error.errno in _NO_ROOM)
    return Outcome(unit.item.number, "failed", error=text, fatal=fatal)


class Task:
    """No method raises: the first error ends the task, and is in the `Outcome` that `finish` emits."""

    def __init__(self, unit: Unit, engine: Engine, tile_bytes: int, emit: Emit) -> None:
        self._unit, self._engine, self._tile_bytes, self._emit = unit, engine, tile_bytes, emit
        self._lock, self._stopped = threading.Lock(), False
        self._error: Exception | None = None
        self._job: Job | None = None
        self._planes: Planes | None = None
        self._writers: dict[int, Writer] = {}
        """By place among the job's targets."""
        self._tiles: Iterator[tuple[int, Box]] = iter(())
        self._stages: Counter[str] = Counter()
        self._pixels = 0
        self.held_bytes = 0
        """What the source keeps in memory once it is read from."""

    def start(self) -> None:
        """Open the input and the outputs that need work."""
        self._started = time.perf_counter()
        with self._stage("open"):
            job = self._job = Job(self._unit, self._engine.model)
            unfinished = [target for target in job.unfinished() if target.is_store or self._writes_files]
            for target in unfinished:
                self._writers[job.targets.index(target)] = self._open(job, target)
            if not unfinished:
                return
            stores = [writer for writer in self._writers.values() if isinstance(writer, StoreWriter)]
            journal, normalization = stores[0].journal if stores else None, self._unit.settings.normalization
            self._planes = Planes(job.source, job.geometry, normalization, journal, lambda: self._stopped)
            self._tiles = self._cut(job, stores)
            self.held_bytes = math.prod(job.source.chunk) * job.source.channels * job.source.dtype.itemsize

    @property
    def _writes_files(self) -> bool:
        """A file has one writer, also where it is the overlay of a store that has many."""
        return self._unit.blocks is None and self._unit.item.shard.number == 0

    def _open(self, job: Job, target: Target) -> Writer:
        with writing(target.path):
            if not target.path.parent.is_dir():
                target.path.parent.mkdir(parents=True, exist_ok=True)
        if not target.is_store:
            return FileWriter(target)
        prepare_store(job, target)
        return StoreWriter(job, target)

    def _cut(self, job: Job, stores: list[StoreWriter]) -> Iterator[tuple[int, Box]]:
        """The tiles to do, each with the number of its block. For files, a block is a plane."""
        grid = job.geometry.output
        blocks = job.blocks if stores else BlockGrid(grid, (grid.height, grid.width))
        left = np.any([store.left for store in stores], 0) if stores else np.zeros(len(blocks), bool)
        for index, writer in self._writers.items():
            if isinstance(writer, FileWriter):
                planes = shown_plane(grid) if job.targets[index].layout.content == "overlay" else ()
                left.reshape(*grid.stack, -1)[planes] = True
        self._area = math.prod(grid.stack) * grid.height * grid.width / self._unit.item.shard.total
        if self._unit.identity is None and stores:
            self._emit(Advance(self._unit.item.number, 0, job.part_done(left)))
        boxes = ((int(number), blocks[int(number)]) for number in np.flatnonzero(left))
        return ((number, tile) for number, box in boxes for tile in box.split(self._tile_shape(job, box)))

    def _tile_shape(self, job: Job, box: Box) -> Pair:
        settings, model = self._unit.settings, self._engine.model
        if settings.tile:
            return settings.tile, settings.tile
        per_pixel = 2 * job.source.channels * job.source.dtype.itemsize + settings.products.bytes_per_pixel(model)
        side = min(self._engine.tile_side, max(math.isqrt(self._tile_bytes // per_pixel), 1))
        if job.mask:
            side = min(side, MASKED_SIDE)
        return tile_shape((box.height, box.width), side, side if job.mask else ROWS_PER_WINDOW * model.window[0])

    def next_step(self) -> Callable[[], None] | None:
        """The next tile's work, if there is more. One thread at a time may ask."""
        tile = None if self._stopped else next(self._tiles, None)
        return tile and partial(self._step, *tile)

    def _step(self, block: int, box: Box) -> None:
        arrays = self._classify(box)
        with self._stage("write"):
            if self._stopped:
                return
            for index, writer in self._writers.items():
                writer.write(block, box, arrays[index] if arrays else None)
            pixels = box.pixels if arrays else 0
            with self._lock:
                self._pixels += pixels
            self._emit(Advance(self._unit.item.number, pixels, box.pixels / self._area))

    def _classify(self, box: Box) -> list[np.ndarray] | None:
        """None if the mask leaves nothing of this tile, or the task has stopped."""
        assert self._job is not None
        assert self._planes is not None
        with self._guard():
            place, outside = self._job.geometry.locate(box), None
            start = time.perf_counter()
            if self._job.mask and (outside := self._job.mask.outside(place)).all():
                return None
            masked = time.perf_counter()
            normalization = self._planes.normalization(place)
            measured = time.perf_counter()
            tile = self._planes.read(place, normalization)
            self._add({"read": time.perf_counter() - measured + masked - start, "normalise": measured - masked})
            blocks = self._unit.settings.products.compute(self._engine, tile, Place(*place[:3]))
            self._add(blocks.seconds)
            self._planes.examine(place, tile.pixels, blocks.normalization)
            if outside is not None and outside.any():
                return [array * ~outside for array in blocks.arrays]
            return list(blocks.arrays)
        return None

    def finish(self) -> None:
        """Complete the outputs, if every step has run, and emit the outcome."""
        complete = False
        with self._stage("write"):
            if not self._stopped:
                # The probabilities come last: whoever waits for them finds the rest there too.
                writers = reversed(self._writers.values())
                complete = self._unit.blocks is None and all([writer.finish() for writer in writers])  # noqa: C419
        was_stopped = self._stopped and not complete
        self.close_outputs()
        if self._job:
            with self._guard():
                self._job.close()
        if self._error:
            outcome = failure(self._unit, self._error)
        else:
            status = "unfinished" if was_stopped else "done" if complete else "shared"
            outcome = Outcome(self._unit.item.number, status if self._writers or was_stopped else "skipped")
        if self._job and self._planes:
            outcome.notices = [*self._job.source.notices, *self._planes.notices()]
        outcome.pixels, outcome.stages = self._pixels, dict(self._stages)
        outcome.seconds = time.perf_counter() - self._started
        self._job, self._planes, self._tiles, self._error, self._writers = None, None, iter(()), None, {}
        self._emit(outcome)

    def stop(self) -> None:
        self._stopped = True

    def close_outputs(self) -> None:
        for writer in list(self._writers.values()):
            writer.close()

    def _add(self, seconds: dict[str, float]) -> None:
        with self._lock:
            self._stages.update(seconds)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            pass
        except Exception as error:
            self._error, self._stopped = self._error or error, True

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with self._guard():
            yield
        self._add({name: time.perf_counter() - start})
