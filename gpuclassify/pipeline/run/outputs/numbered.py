"""Writes objects into a file of one writer, numbered from 1 to N."""

import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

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


class NumberedWriter(Writer):
    """Numbers and their type are known only at the end, so the tiles wait until then, as runs."""

    def __init__(self, image: OpenImage, target: Target) -> None:
        self._image = image
        self._target = target
        self._path = Path(target.path)
        self._lock = threading.Lock()
        self._tiles: list[tuple[Box, int]] = []
        """Each tile in the spool, with its number of runs."""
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
            self._spool.write(np.array([runs.names, runs.lengths], np.uint64).tobytes())
            self._tiles.append((box, len(runs.names)))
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
            self._spool.seek(0)
            for box, count in self._tiles:
                names, lengths = np.frombuffer(self._spool.read(16 * count), np.uint64).reshape(2, count)
                self._file.write(0, box, numbering.apply(ObjectRuns(names, lengths.astype(np.int64), box.shape)))
        return self._file.finish()

    def close(self) -> None:
        close_unwanted(self._spool)
        if self._file:
            self._file.close()
