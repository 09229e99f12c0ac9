"""Puts tiles of results into one output, so that its name never stands for less than it seems to."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from gpuclassify.box import Box
from gpuclassify.errors import OutputError
from gpuclassify.images.base.sink import writing
from gpuclassify.images.write import create_sink
from gpuclassify.images.writers import zarr as zarr_sink
from gpuclassify.pipeline.outputs.journal import Journal
from gpuclassify.pipeline.outputs.open_image import OpenImage, Target
from gpuclassify.storage.atomic import Temporary

CLAIM_SECONDS = 10.0
"""A claim to replace a store that has stood this long is a dead job's."""


class Writer(ABC):
    """One output, being written. Threads may write different tiles at once."""

    @abstractmethod
    def write(self, block: int, box: Box, array: np.ndarray | None) -> None:
        """Take one tile of a block. None stands for zeros."""

    @abstractmethod
    def finish(self) -> bool:
        """Whether the output is now complete."""

    @abstractmethod
    def close(self) -> None:
        """Let go of it, finished or not. It never raises."""


class FileWriter(Writer):
    """Writes a file, which gets its name when it is whole."""

    def __init__(self, target: Target) -> None:
        self._final, self._temporary, self._finished = target.path, Temporary(target.path), False
        try:
            with self._writing():
                self._sink = create_sink(self._temporary.path, target.format, target.layout)
        except BaseException:
            self._temporary.discard()
            raise

    def write(self, block: int, box: Box, array: np.ndarray | None) -> None:
        if array is not None:
            with self._writing():
                self._sink.write(box.index, *box.start[1:], array[:, 0])

    def finish(self) -> bool:
        with self._writing():
            self._sink.finish()
            self._temporary.commit()
        self._finished = True
        return True

    def close(self) -> None:
        if not self._finished:
            self._temporary.discard()
            self._sink.abandon()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Errors give the name that the user knows."""
        try:
            with writing(self._final):
                yield
        except OutputError as error:
            raise OutputError(self._final, error.cause, error.errno) from error.__cause__


@dataclass
class _Gathering:
    missing: int
    """Pixels."""
    array: np.ndarray | None = None


class StoreWriter(Writer):
    """Writes a Zarr store, a block at a time. It has its name from the start, and says that it is incomplete."""

    def __init__(self, image: OpenImage, target: Target) -> None:
        self._path, self._blocks, self._lock = target.path, image.blocks, threading.Lock()
        self._gathering: dict[int, _Gathering] = {}
        self._sink = zarr_sink.ZarrSink(target.path, target.layout)
        self.journal, self.left = Journal(target.path), image.blocks_left(target)
        with self._writing():
            self.journal.open()

    def write(self, block: int, box: Box, array: np.ndarray | None) -> None:
        if not self.left[block]:
            return
        whole = self._blocks[block]
        if box != whole:
            with self._lock:
                parts = self._gathering.setdefault(block, _Gathering(whole.pixels))
                if array is not None:
                    if parts.array is None:
                        parts.array = np.zeros((len(array), *whole.shape), array.dtype)
                    parts.array[:, *box.within(whole)] = array
                parts.missing -= box.pixels
                if parts.missing:
                    return
                array = self._gathering.pop(block).array
        with self._writing():
            if array is not None:
                self._sink.write(whole.index, *whole.start[1:], array[:, 0])
            self.journal.add(block)

    def finish(self) -> bool:
        self.journal.close()  # Over NFS, others see the list once it is closed.
        with self._writing():
            if self.journal.done(len(self._blocks)).all():
                self._sink.finish()
        return zarr_sink.is_complete(self._path)

    def close(self) -> None:
        self.journal.close()
        self._sink.abandon()
        if zarr_sink.is_complete(self._path):
            self.journal.remove()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with writing(self._path):
                yield
        except (OutputError, ValueError, AssertionError):
            if not zarr_sink.is_complete(self._path):  # Else a twin has finished it, and removed the lists.
                raise


def prepare_store(image: OpenImage, target: Target) -> None:
    """Make sure that the store under an unfinished output's name is this result's. Any number of jobs may race."""
    with writing(target.path):
        if os.path.lexists(target.path) and image.unit.settings.overwrite:
            _clear(target, even_if_wanted=image.may_replace(target))
    with Temporary(target.path) as staging:
        zarr_sink.create_store(target.path, target.layout, staging.path, image.blocks.shape[1])


def _clear(target: Target, even_if_wanted: bool) -> None:
    """Of several shards, one removes the old store. The others must not go on to remove the new one."""
    claim, deadline = target.path / ".replacing", time.monotonic() + CLAIM_SECONDS
    while os.path.lexists(target.path) and (even_if_wanted or target.difference()):
        try:
            if target.path.is_dir() and not target.path.is_symlink() and time.monotonic() < deadline:
                claim.mkdir()
        except (FileExistsError, FileNotFoundError):
            time.sleep(0.05)
            continue
        if even_if_wanted or target.difference():
            old = Temporary(target.path)
            with suppress(FileNotFoundError):
                target.path.rename(old.path)  # At once, so that a kill leaves no half of it under its name.
            old.discard()
        else:
            claim.rmdir()
        return
