"""Puts tiles of results into one output, so that its name never stands for less than it seems to."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from gpuclassify.box import Box
from gpuclassify.errors import OutputError
from gpuclassify.images.base.sink import writing
from gpuclassify.images.write import create_sink
from gpuclassify.images.writers import zarr
from gpuclassify.images.writers.overlay import OverlaySink
from gpuclassify.images.writers.tint import Tinted
from gpuclassify.images.writers.zarr_sink import ZarrSink
from gpuclassify.pipeline.run.outputs.gatherer import Gatherer
from gpuclassify.pipeline.run.outputs.journal import open_journal
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.run.outputs.target import Target
from gpuclassify.storage.atomic import Temporary
from gpuclassify.storage.folder import RemoteFolder
from gpuclassify.storage.location import Url

CLAIM = ".replacing"
"""The name inside a store by which one job claims the right to replace it."""

CLAIM_SECONDS = 10.0
"""A claim that has stood this long is a dead job's."""

REMOTE_CLAIM_SECONDS = 60.0
"""The same, on a server."""

SETTLING_SECONDS = 1.0
"""How long a claim on a server must stay before it counts."""

_LOST = "has lost blocks while it was being written: the same command makes them again"


class Writer(ABC):
    """One output, being written. Threads may write different tiles at once."""

    @abstractmethod
    def write(self, block: int, box: Box, array: np.ndarray | None) -> None:
        """Take one tile of a block. None stands for zeros."""

    @abstractmethod
    def finish(self) -> bool:
        """Complete the output if all its parts are in, and return whether it is complete."""

    @abstractmethod
    def close(self) -> None:
        """Close the output, finished or not. It never raises."""


class FileWriter(Writer):
    """Writes a file, which gets its name when it is whole."""

    def __init__(self, image: OpenImage, target: Target) -> None:
        self._image = image
        self._target = target
        self._finished = False
        self._gatherer = Gatherer()
        self._final = Path(target.path)
        self._temporary = Temporary(self._final)
        try:
            with self._writing():
                if not self._final.parent.is_dir():
                    self._final.parent.mkdir(parents=True, exist_ok=True)
                self._sink = create_sink(self._temporary.path, target.format, target.layout)
        except BaseException:
            self._temporary.discard()
            raise

    def write(self, block: int, box: Box, array: np.ndarray | Tinted | None) -> None:
        if isinstance(array, Tinted):
            assert isinstance(self._sink, OverlaySink)
            self._sink.add(*box.start[1:], array)
        elif self._image.geometry.packs_patches:  # Each row of a narrow tile would take a call of the system.
            _, top, _ = box.start
            whole_rows = Box((0, top, 0), (1, box.shape[1], self._target.layout.grid.width))
            self._gatherer.add(whole_rows, box, array, partial(self._write_planes, whole_rows))
        else:
            self._write_planes(box, array)

    def _write_planes(self, box: Box, array: np.ndarray | None) -> None:
        if array is not None:
            with self._writing():
                for z, plane in enumerate(self._image.geometry.output.planes(box)):
                    self._sink.write(plane, *box.start[1:], array[:, z])

    def finish(self) -> bool:
        with self._writing():
            self._sink.finish()
            self._image.check_inputs()
            self._sink.accompany(self._final)
            self._temporary.commit(self._may_replace)
        self._finished = True
        return True

    def _may_replace(self) -> bool:
        """Whether the name still has what this run found. The same result from another job stays there."""
        if self._target.is_as_found():
            return True
        if self._target.difference() or not self._target.is_whole():
            raise OutputError(self._final, "something else was put under this name during the work, and is left there")
        return False

    def close(self) -> None:
        if not self._finished:
            self._sink.abandon()  # Windows removes no file that is open.
            self._temporary.discard()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Make errors name the final file, which the user knows, and not the temporary one."""
        try:
            with writing(self._final):
                yield
        except OutputError as error:
            raise OutputError(self._final, error.cause, error.errno) from error.__cause__


class StoreWriter(Writer):
    """Writes a Zarr store, a block at a time. It has its name from the start, and says that it is incomplete."""

    def __init__(self, image: OpenImage, target: Target) -> None:
        self._image = image
        self._target = target
        self._path = target.path
        self._blocks = image.blocks
        self._gatherer = Gatherer()
        self._sink = ZarrSink(target.path, target.layout, image.chunking)
        if difference := target.difference(image.chunking):
            raise target.refusal(difference)
        self._sink.check_name()
        self.journal = open_journal(self._sink.folder.path, image.check_inputs)
        self.left = image.blocks_left(target)
        with self._writing():
            self.journal.open()

    def write(self, block: int, box: Box, array: np.ndarray | None) -> None:
        if self.left[block]:
            self._gatherer.add(self._blocks[block], box, array, partial(self._write_block, block))

    def _write_block(self, block: int, array: np.ndarray | None) -> None:
        with self._writing():
            self._image.check_inputs()  # Before the write too, so that no chunk holds what a changed input gave.
            weight = self._sink.write(self._blocks[block], array)
            if weight is not None:
                self.journal.add(block, weight)

    def finish(self) -> bool:
        self.journal.close()  # Over NFS, others see the list once it is closed.
        self._sink.check_name()
        with self._writing():
            listed = self.journal.listed(len(self._blocks))
            if listed.all():
                self._complete()
            elif self._image.unit.item.shard.total == 1 or not listed[self.left].all():
                raise OutputError(self._path, _LOST)
        return self._is_complete()

    def _complete(self) -> None:
        """Make it an image, now that every block is in."""
        self._sink.finish(self._confirm)

    def _confirm(self) -> None:
        """Raise `OutputError` unless every block is still as it was written."""
        everything = np.ones(len(self._blocks), bool)
        if not (self._image.intact_blocks(self._target, everything).all() and self._target.is_whole()):
            raise OutputError(self._path, _LOST)

    def _is_complete(self) -> bool:
        return zarr.is_complete(self._sink.folder.path)

    def close(self) -> None:
        self.journal.close()
        with suppress(OutputError):
            if self._is_complete():
                self.journal.remove()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with writing(self._path):
                yield
        except (OutputError, ValueError, AssertionError):
            # Another job that has finished a local store has removed the lists and our temporary files.
            if isinstance(self._path, Url) or not self._sink.check_name():
                raise


def prepare_store(image: OpenImage, target: Target) -> None:
    """Make sure that an unfinished output has a store. Any number of jobs may race."""
    if image.unit.has_stores:
        return  # The run has made it. Whatever else lies there now is another's.
    image.check_inputs()
    must_go = partial(target.must_go, image.chunking)
    create = partial(zarr.create_store, target.path, target.layout, image.chunking)
    with writing(target.path):
        if isinstance(target.path, Url):
            _replace_remote(RemoteFolder(target.path), must_go, create)
        else:
            target.path.parent.mkdir(parents=True, exist_ok=True)
            _clear_local(target.path, must_go)
    create()


def _replace_remote(folder: RemoteFolder, must_go: Callable[[], bool], create: Callable[[], None]) -> None:
    """Replace a store on a server, in one job of several. The claim is renewed until the new store stands.

    Servers differ on conditional writes. So of jobs that claim at once, the one whose claim stays for a while has it.
    """
    last_claim = None
    since = time.monotonic()
    while must_go():
        (claim,) = folder.read(CLAIM)
        token = secrets.token_bytes(8)
        if claim != last_claim:
            last_claim = claim
            since = time.monotonic()
        if claim is None or time.monotonic() - since > REMOTE_CLAIM_SECONDS:
            folder.write({CLAIM: token})
        time.sleep(SETTLING_SECONDS)
        if folder.read(CLAIM) != [token]:
            continue

        if must_go():
            folder.remove(list(zarr.ATTRIBUTES.values()))  # First, so that no half of it passes for a result.
            names = [name for name in folder.names() if name != CLAIM]
            folder.remove(names, lambda: folder.write({CLAIM: secrets.token_bytes(8)}))
            create()
        folder.remove([CLAIM])
        return


def _clear_local(path: Path, must_go: Callable[[], bool]) -> None:
    """Remove an old store, in one job of several. The others must not go on to remove the new one."""
    claim = path / CLAIM
    deadline = time.monotonic() + CLAIM_SECONDS
    while must_go():
        try:
            if path.is_dir() and not path.is_symlink() and time.monotonic() < deadline:
                claim.mkdir()
        except (FileExistsError, FileNotFoundError):
            time.sleep(0.05)
            continue
        if must_go():
            with Temporary(path) as old, suppress(FileNotFoundError):
                path.rename(old.path)  # At once, so that a kill leaves no half of it under its name.
        else:
            claim.rmdir()
        return
