"""Estimates a run's time and size by giving its own workers ever larger samples, until one takes some seconds."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuclassify.engines.base.interface import EngineInfo
from gpuclassify.errors import GpuClassifyError
from gpuclassify.images.base.sink import writing
from gpuclassify.model.network import Model
from gpuclassify.pipeline.products.catalogue import HeatMap
from gpuclassify.pipeline.run.cost.dry_run import Preview
from gpuclassify.pipeline.run.cost.sample import SamplePiece, Sampler
from gpuclassify.pipeline.run.cost.sizes import Size
from gpuclassify.pipeline.run.events import TICK_SECONDS, Breakdown, Inbox, Message, Outcome, Ready, RunEvent
from gpuclassify.pipeline.run.pools.process_pool import WATCH_SECONDS, ProcessPool

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 6.0
"""What the last sample is meant to take."""
ENOUGH_SECONDS = 4.0
"""The least that the last sample takes."""
PATIENCE_SECONDS = 15.0
"""For so long, a sample is drawn again if a worker has joined meanwhile."""
FIRST_PIXELS = 2**10
FIRST_PATCHES = 2**4
MAX_GROWTH = 32
MIN_PIECES = 8
PIECES_PER_WORKER = 4
OPENING_SHARE = 0.1
"""Each piece opens its input again. Where that is slow there are fewer, so that it takes this share of the time."""


@dataclass(frozen=True)
class Estimate:
    """What a sample has shown."""

    startup_seconds: float
    pixels: int
    seconds: float
    workers: Sequence[EngineInfo]
    headers: Mapping[str, int]
    """The bytes of an output without its pixels, by content."""
    ratios: Mapping[str, float]
    """The bytes on the disk for each byte of pixels, by content."""

    def bytes(self, sizes: Mapping[str, Size]) -> int:
        """What one input's outputs come to."""
        return sum(round(self.headers[key] + self.ratios.get(key, 1) * size.bytes) for key, size in sizes.items())


class Estimator:
    """A pool at work on samples. It writes only in `folder`, which holds one sample at a time."""

    def __init__(self, pool: ProcessPool, events: Inbox, folder: Path, check: Callable[[], None]) -> None:
        self._pool = pool
        self._events = events
        self._folder = folder
        self._check = check
        self._workers: dict[str, EngineInfo] = {}
        self._opening_seconds = 0.0
        """The seconds that a piece last took to open its input and outputs."""
        self._header_bytes: dict[str, int] = {}
        self._written_bytes = Counter[str]()
        """The bytes of all samples' pixels on the disk, by content."""
        self._raw_bytes = Counter[str]()
        """The bytes of the same pixels before compression."""
        for event in events.drain():
            self._take(event)

    def estimate(self, previews: Sequence[Preview], model: Model, startup_seconds: float) -> Estimate:
        """Time and weigh samples of these inputs, which have work left."""
        began = time.perf_counter()
        limits = self._pool.tile_limits
        sampler = Sampler(previews, model, limits)
        left = sum(preview.pixels_left for preview in previews)

        # As in the real run: one unit of work calls no helper, and nothing is classified while a file is compressed.
        may_grow = len(previews) > 1 or not self._pool.is_local
        is_spooled = any(size.spool_bytes for size in previews[0].sizes.values())
        in_turn = limits.on_card and len(previews) == 1 and is_spooled

        warm_up = sampler.smallest(self._folder)
        self._run([warm_up], None)  # Kernels are compiled, and libraries loaded.
        self._header_bytes = self._weigh(warm_up)
        opening_seconds = self._opening_seconds

        worth = float(FIRST_PATCHES if previews[0].unit.settings.covering.patches else FIRST_PIXELS)
        seconds_left = None
        while True:
            workers = len(self._workers)
            count = _count_pieces(max(workers, self._pool.width), opening_seconds)
            pieces = sampler.draw(worth, count, self._folder)
            turns = [[piece] for piece in pieces] if in_turn else [pieces]
            seconds = sum(self._run(turn, seconds_left) for turn in turns)
            seconds -= min(opening_seconds, seconds / 2)  # That counts as start-up.
            self._note_sizes(pieces)

            done = sum(piece.worth for piece in pieces)
            is_steady = len(self._workers) == workers or time.perf_counter() - began > PATIENCE_SECONDS
            if worth >= left or (seconds >= ENOUGH_SECONDS and is_steady):
                break
            worth = min(done / seconds * SAMPLE_SECONDS, MAX_GROWTH * max(done, worth), left)
            seconds_left = left / done * seconds if may_grow else None

        ratios = {
            content: max(self._written_bytes[content], 0) / size for content, size in self._raw_bytes.items() if size
        }
        for product in previews[0].unit.settings.products:
            if isinstance(product, HeatMap):  # The warm-up has drawn all of the thumbnail, so the header holds it.
                ratios[product.name] = 0
        used = list(self._workers.values())
        return Estimate(startup_seconds + opening_seconds, round(done), seconds, used, self._header_bytes, ratios)

    def _run(self, pieces: Sequence[SamplePiece], seconds_left: float | None) -> float:
        """Classify pieces, and return their seconds. The pool adds workers by the whole run's `seconds_left`."""
        began = time.perf_counter()
        self._pool.submit([piece.unit for piece in pieces])
        for event in self._events.until_done(len(pieces)):
            self._check()
            self._take(event)
            # The pause before this sample must not pass for a device that waits for the host.
            is_past_pause = time.perf_counter() - began > WATCH_SECONDS + TICK_SECONDS
            self._pool.review(seconds_left if is_past_pause else None)
        return time.perf_counter() - began

    def _take(self, event: RunEvent | None) -> None:
        match event:
            case Ready():
                self._workers[event.worker] = event.info
            case Outcome() if event.error:
                raise GpuClassifyError(f"the sample for the estimate has failed: {event.error}")
            case Outcome():
                self._opening_seconds = event.stages["open"]
            case Message():
                log.log(event.level, "%s", event.text)
            case Breakdown():
                raise event.error

    def _note_sizes(self, pieces: Sequence[SamplePiece]) -> None:
        """Add up how well their outputs were compressed.

        A cutout tells nothing of an uncompressed output, whose tables and padding follow from its shape.
        """
        for piece in pieces:
            for content, written in self._weigh(piece).items():
                if piece.sizes[content].is_compressed or not piece.is_cutout:
                    self._written_bytes[content] += written - self._header_bytes[content]
                    self._raw_bytes[content] += piece.sizes[content].bytes

    def _weigh(self, piece: SamplePiece) -> dict[str, int]:
        """Remove a piece's outputs, and return the bytes that they took, by content."""
        written = {}
        with writing(self._folder):
            for content, path in zip(piece.sizes, map(Path, piece.unit.item.outputs), strict=True):
                files = *path.parent.glob(f"{path.name}*"), *path.rglob("*")  # A table has its record beside it.
                written[content] = sum(file.stat().st_size for file in files if file.is_file())
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        return written


def _count_pieces(workers: int, opening_seconds: float) -> int:
    """The pieces in a sample."""
    affordable = int(OPENING_SHARE * SAMPLE_SECONDS * workers / opening_seconds)
    wanted = max(MIN_PIECES, PIECES_PER_WORKER * workers)
    return max(min(wanted, affordable), 1)
