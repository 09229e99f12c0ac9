"""Writes objects into a file of one writer, numbered from 1 to N."""

import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuclassify.box import Box
from gpuclassify.errors import OutputError
from gpuclassify.images.base.sink import close_unwanted, writing
from gpuclassify.pipeline.products.objects import Numbering, ObjectRuns, Seams
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.run.outputs.target import Target
from gpuclassify.pipeline.run.outputs.writers import FileWriter, Writer

MAX_HELD_BYTES = 2**23
"""More runs than this wait in a temporary file beside the result."""
FORMATS_OF_16_BITS = {"png": "PNG", "mrc": "MRC"}
STRIP_PIXELS = 2**22
"""The most that are written at once."""


class _SpooledTile(NamedTuple):
    box: Box
    position: int
    run_count: int


class NumberedWriter(Writer):
    """Numbers and their type are known only at the end, so the tiles wait until then, as runs."""

    def __init__(self, image: OpenImage, target: Target) -> None:
        self._image = image
        self._target = target
        self._path = Path(target.path)
        self._lock = threading.Lock()
        self._tile_rows = defaultdict[object, list[_SpooledTile]](list)
        """The tiles in the spool. Those that lie side by side are together."""
        self._names: list[np.ndarray] = []
        self._seams = Seams()
        self._file: FileWriter | None = None
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._spool = tempfile.SpooledTemporaryFile(MAX_HELD_BYTES, dir=str(self._path.parent))  # noqa: SIM115

    def write(self, block: int, box: Box, array: Any) -> None:
        runs: ObjectRuns | None = array
        if runs is None:
            return
        names = np.unique(runs.names)
        with self._lock, writing(self._path):
            row = box.index, box.start[:2], box.shape[:2]
            self._tile_rows[row].append(_SpooledTile(box, self._spool.tell(), len(runs.names)))
            self._spool.write(np.array([runs.names, runs.lengths], np.uint64).tobytes())
            self._names.append(names)
            self._seams.add(runs.seams)

    def finish(self) -> bool:
        numbering = Numbering(self._names, self._seams)
        if numbering.dtype != np.uint16 and (format := FORMATS_OF_16_BITS.get(self._target.format)):
            cause = f"{format} holds ids up to 65,535, and there are {numbering.count:,} objects"
            raise OutputError(self._path, f"{cause}: use --format tif, h5 or zarr")

        layout = replace(self._target.layout, dtype=numbering.dtype.name)
        self._file = FileWriter(self._image, replace(self._target, layout=layout))
        with writing(self._path):
            for tiles in self._tile_rows.values():
                for strip, ids in self._strips(tiles, numbering):
                    self._file.write(0, strip, ids)
        return self._file.finish()

    def _strips(self, tiles: list[_SpooledTile], numbering: Numbering) -> Iterator[tuple[Box, np.ndarray]]:
        """The ids of a row of tiles, in strips across all of it. A file takes those far sooner than tiles."""
        boxes = [tile.box for tile in tiles]
        whole = boxes[0].between(min(box.start for box in boxes), max(box.stop for box in boxes))
        _, _, cols = whole.shape
        rows = max(STRIP_PIXELS // cols, 1)
        tiles_strips = [self._runs(tile).strips(rows) for tile in tiles]
        for strip, *parts in zip(whole.split((1, rows, cols)), *tiles_strips, strict=True):
            ids = np.zeros((1, *strip.shape), numbering.dtype)
            for box, runs in zip(boxes, parts, strict=True):
                ids[:, *box.intersect(strip).within(strip)] = numbering.apply(runs)
            yield strip, ids

    def _runs(self, tile: _SpooledTile) -> ObjectRuns:
        self._spool.seek(tile.position)
        names, lengths = np.frombuffer(self._spool.read(16 * tile.run_count), np.uint64).reshape(2, -1)
        return ObjectRuns(names, lengths.astype(np.int64), tile.box.shape)

    def close(self) -> None:
        close_unwanted(self._spool)
        if self._file:
            self._file.close()
