"""One unit of work as steps that threads can share: start, a step for each tile, finish."""

import errno
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Engine
from gpuclassify.errors import DeviceError, GpuClassifyError, ImageError, OutputError, printable, system_cause
from gpuclassify.images.writers.overlay import LONGEST_SIDE, shown_plane
from gpuclassify.pipeline.outputs.open_image import OpenImage
from gpuclassify.pipeline.outputs.target import Target
from gpuclassify.pipeline.outputs.walk import Walk
from gpuclassify.pipeline.outputs.writers import FileWriter, StoreWriter, Writer, prepare_store
from gpuclassify.pipeline.plan.work import Advance, Emit, Notice, Outcome, Unit
from gpuclassify.pipeline.tiles.loop import TileLoop

OVERLAY_BYTES = 9
"""For each of its pixels, while it gets its legend and is encoded."""

_NO_ROOM = [getattr(errno, name) for name in ("ENOSPC", "EDQUOT", "EROFS") if hasattr(errno, name)]


def failure(unit: Unit, error: Exception) -> Outcome:
    """How a unit ends on an error. The message names a file."""
    name = printable(str(unit.item.path))
    if isinstance(error, GpuClassifyError):
        text = str(error) if hasattr(error, "path") else f"{name}: {error}"
    elif isinstance(error, MemoryError):
        text = f"{name}: out of memory; try a smaller --tile"
    else:
        text = f"{name}: " + (system_cause(error) or f"unexpected {type(error).__name__}: {error}")
    fatal = isinstance(error, DeviceError) or (isinstance(error, OutputError) and error.errno in _NO_ROOM)
    return Outcome(unit.item.number, "failed", error=text, fatal=fatal)


def held_bytes(image: OpenImage) -> int:
    """What an input takes from its first tile to its end: a chunk, whatever the cache's share, and any overlay."""
    source, grid = image.source, image.geometry.output.grid
    pictures = sum(target.layout.content == "overlay" for target in image.targets)
    picture = OVERLAY_BYTES * min(grid.height * grid.width, LONGEST_SIDE**2)
    return math.prod(source.chunk) * source.channels * source.dtype.itemsize + pictures * picture


def storing_bytes(block: int) -> int:
    """What it takes to write a block of this many bytes: itself, and a part of it at each level and compressed."""
    return block + 3 * min(block, 2**27)


class Allowance(NamedTuple):
    """The most bytes that a task may take for each of these."""

    tile: int
    file: int
    """An input that is held whole."""
    chunks: int
    """Decoded ones, besides the cache's share."""


class Step(NamedTuple):
    """A piece of a task, and the memory that it takes. It may return a further one, which waits for the disk."""

    run: Callable[[], "Step | None"]
    size: int
    pinned: int = 0
    """What a GPU's lane takes besides, and keeps."""


class Task:
    """A unit in progress. No method raises: the first error ends the task, and is in its `Outcome`."""

    def __init__(self, unit: Unit, engine: Engine, allowance: Allowance, emit: Emit) -> None:
        self._unit, self._engine, self._allowance, self.emit = unit, engine, allowance, emit
        self._lock, self._stopped = threading.Lock(), False
        self._error: Exception | None = None
        self._image: OpenImage | None = None
        self._loop: TileLoop | None = None
        self._writers: dict[int, Writer] = {}
        """By place among the image's targets."""
        self._tiles: Iterator[tuple[int, Box]] = iter(())
        self._stages: Counter[str] = Counter()
        self._pixels = self._stored_bytes = self.held_bytes = 0
        self._gathering, self._gathered = threading.Lock(), Counter[int]()
        """The pixels that each unfinished block of the stores has."""

    def start(self) -> None:
        """Open the input and the outputs that need work."""
        self._started = time.perf_counter()
        with self._stage("open"):
            image = self._image = OpenImage(self._unit, self._engine.model, self._allowance.file)
            unfinished = [target for target in image.unfinished() if target.is_store or self._writes_files]
            for target in unfinished:
                self._writers[image.targets.index(target)] = self._open(image, target)
            if not unfinished:
                return
            for notice in image.notices:
                self.emit(Notice(self._unit.item.number, notice))
            stores = [writer for writer in self._writers.values() if isinstance(writer, StoreWriter)]
            journal, loop = stores[0].journal if stores else None, self._unit.settings.loop
            self._loop = loop(self._engine, image.source, image.geometry, image.mask, journal, lambda: self._stopped)
            self._tiles = self._cut(image, stores, self._loop)
            self.held_bytes += held_bytes(image) + len(image.source.content or b"")
            self._stored_bytes = sum(target.layout.pixel_bytes for target in unfinished if target.is_store)

    @property
    def _writes_files(self) -> bool:
        """A file has one writer, also where it is the overlay of a store that has many."""
        return self._unit.blocks is None and self._unit.item.shard.number == 0

    def _open(self, image: OpenImage, target: Target) -> Writer:
        if not target.is_store:
            return FileWriter(image, target)
        prepare_store(image, target)
        return StoreWriter(image, target)

    def _cut(self, image: OpenImage, stores: list[StoreWriter], loop: TileLoop) -> Iterator[tuple[int, Box]]:
        """The tiles to do, each with the number of its block."""
        frame = image.geometry.output
        walk = Walk(image.source, image.geometry, image.blocks if stores else None, self._allowance.chunks)
        blocks, self.held_bytes = walk.blocks, walk.borrowed
        left = np.any([store.left for store in stores], 0) if stores else np.zeros(len(blocks), bool)
        files = {image.targets[at].layout.content for at, one in self._writers.items() if isinstance(one, FileWriter)}
        left |= bool(files - {"overlay"})
        self._area = math.prod(frame.grid.shape) / self._unit.item.shard.total
        if self._unit.identity is None and stores:
            self.emit(Advance(self._unit.item.number, 0, image.part_done(left)))
        boxes: Iterator[tuple[int, Box]] = ((int(at), blocks[int(at)]) for at in walk.order(np.flatnonzero(left)))
        if "overlay" in files:
            numbers, plane = blocks.with_plane(shown_plane(frame.grid))
            boxes = chain(boxes, ((at, blocks[at].intersect(plane)) for at in numbers if not left[at]))
        side = self._unit.settings.tile
        return ((number, tile) for number, box in boxes for tile in loop.cut(box, self._allowance.tile, side))

    def next_step(self) -> Step | None:
        """The next tile's work, if there is more. One thread at a time may ask."""
        with self._guard():
            if not self._stopped and self._loop and (tile := next(self._tiles, None)):
                size, stored = tile[1].pixels * self._loop.bytes_per_pixel, tile[1].pixels * self._stored_bytes
                return Step(partial(self._classify, *tile), max(size, storing_bytes(stored)), size)
        return None

    def _classify(self, block: int, box: Box) -> Step | None:
        assert self._loop is not None
        if self._stopped:
            return None
        with self._guard():
            arrays, seconds = self._loop.classify(box)
            self._add(seconds)
            write = partial(self._write, block, box, arrays, seconds["classify"])
            if not (self._image and self._stored_bytes):
                write()
                return None
            with self._gathering:  # So that the tile that is counted last is the one that stores its block.
                self._gathered[block] += box.pixels
                if self._gathered[block] == self._image.blocks[block].pixels:
                    return Step(write, storing_bytes(self._gathered.pop(block) * self._stored_bytes))
                write()
        return None

    def _write(self, block: int, box: Box, arrays: list[np.ndarray] | None, device_seconds: float) -> None:
        with self._stage("write"):
            if self._stopped:
                return
            for index, writer in self._writers.items():
                writer.write(block, box, arrays[index] if arrays else None)
            pixels = box.pixels if arrays else 0
            with self._lock:
                self._pixels += pixels
            self.emit(Advance(self._unit.item.number, pixels, box.pixels / self._area, device_seconds))

    def finish(self) -> None:
        """Complete the outputs, if every step has run, and emit the outcome."""
        complete = False
        with self._stage("write"):
            if not self._stopped and self._writers and self._unit.blocks is None:
                self._check_inputs()
                # The probabilities come last: whoever waits for them finds the rest there too.
                writers = reversed(self._writers.values())
                complete = all([writer.finish() for writer in writers])  # noqa: C419
        was_stopped = self._stopped and not complete
        self.close_outputs()
        if self._image:
            with self._guard():
                self._image.close()
        if self._error:
            outcome = failure(self._unit, self._error)
        else:
            status = "unfinished" if was_stopped else "done" if complete else "shared"
            outcome = Outcome(self._unit.item.number, status if self._writers or was_stopped else "skipped")
        if self._image and self._loop:
            outcome.notices = [*self._image.notices, *self._loop.reader.notices()]
        outcome.pixels, outcome.stages = self._pixels, dict(self._stages)
        outcome.seconds = time.perf_counter() - self._started
        self._image, self._loop, self._tiles, self._error, self._writers = None, None, iter(()), None, {}
        self.emit(outcome)

    def _check_inputs(self) -> None:
        """A change deep in a Zarr input shows only now, and nobody knows which blocks it went into."""
        assert self._image is not None
        try:
            self._image.check_inputs(thoroughly=True)
        except ImageError:
            self._image.check_inputs()  # Any other change has kept its blocks out of the journals.
            for writer in self._writers.values():
                if isinstance(writer, StoreWriter):
                    writer.journal.remove()
            raise

    def stop(self) -> None:
        self._stopped = True

    def close_outputs(self) -> None:
        for writer in list(self._writers.values()):
            writer.close()

    def _add(self, seconds: Mapping[str, float]) -> None:
        with self._lock:
            self._stages.update(seconds)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            pass
        except Exception as error:
            self._error, self._stopped = self._error or error, True

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with self._guard():
            yield
        self._add({name: time.perf_counter() - start})
