"""The outputs of one input that a unit has work on, while they are being written."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from gpuclassify.box import Box
from gpuclassify.errors import ImageError
from gpuclassify.images.writers.overlay import shown_plane
from gpuclassify.pipeline.run.outputs.block_order import BlockOrder
from gpuclassify.pipeline.run.outputs.journal import Journal
from gpuclassify.pipeline.run.outputs.named import NamedWriter
from gpuclassify.pipeline.run.outputs.numbered import NumberedWriter
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.run.outputs.target import Target
from gpuclassify.pipeline.run.outputs.writers import FileWriter, StoreWriter, Writer, prepare_store
from gpuclassify.pipeline.run.plan.work import UnitKind


class OpenOutputs:
    """The writers of one input. Threads may write different tiles at once. Close it even if `open` has failed."""

    def __init__(self, image: OpenImage) -> None:
        self._image = image
        self._writers: dict[Target, Writer] = {}
        self.stores: list[StoreWriter] = []
        self.stored_bytes = 0
        """The bytes of one pixel, in all the stores together."""
        self._gathering = threading.Lock()
        self._gathered = Counter[int]()
        """The pixels that each unfinished block of the stores has."""

    def open(self) -> None:
        """Open the outputs that need work."""
        unit = self._image.unit
        # A file has one writer, also where it is the picture of a store that has many.
        writes_files = unit.kind is not UnitKind.BLOCKS and unit.item.shard.number == 0

        unfinished = self._image.unfinished()
        for target in unfinished:
            if target.is_store:
                prepare_store(self._image, target)
                store = (NamedWriter if target.layout.values == "ids" else StoreWriter)(self._image, target)
                self._writers[target] = store
                self.stores.append(store)
                self.stored_bytes += target.layout.pixel_bytes
            elif writes_files:
                writer = NumberedWriter if target.layout.values == "ids" else FileWriter
                self._writers[target] = writer(self._image, target)
        self._image.check_earlier_work(unfinished)

    @property
    def have_work(self) -> bool:
        return bool(self._writers)

    @property
    def journal(self) -> Journal | None:
        """Where statistics can be kept for a later run."""
        return self.stores[0].journal if self.stores else None

    def blocks_left(self, order: BlockOrder) -> np.ndarray:
        """Whether each block is to be classified whole. A file needs all of them."""
        if any(not (target.is_store or target.is_picture) for target in self._writers):
            return np.ones(len(order.blocks), bool)

        left = np.zeros(len(order.blocks), bool)
        for store in self.stores:
            left |= store.left
        return left

    def boxes(self, order: BlockOrder, left: np.ndarray) -> Iterator[tuple[int, Box]]:
        """The blocks that are left, then what a picture needs of the others, each with its block's number."""
        # Sorted now: the iterator is advanced under the worker's lock, and there may be millions of blocks.
        numbers = order.order(np.flatnonzero(left))
        whole_blocks = ((number, order.blocks[number]) for number in map(int, numbers))
        if not any(target.is_picture for target in self._writers):
            return whole_blocks

        in_plane, plane = order.blocks.with_plane(shown_plane(self._image.geometry.output.grid))
        for_picture = ((number, order.blocks[number].intersect(plane)) for number in in_plane if not left[number])
        return chain(whole_blocks, for_picture)

    @contextmanager
    def gathering(self, block: int, box: Box) -> Iterator[bool]:
        """Count a tile in, and say whether it completes its block of the stores, which then goes to the disk.

        Any other tile must be written inside, so that the one that is counted last is the last to be written.
        """
        with self._gathering:
            self._gathered[block] += box.pixels
            is_last = self._gathered[block] == self._image.blocks[block].pixels
            if is_last:
                del self._gathered[block]
            yield is_last

    def write(self, block: int, box: Box, parts: Sequence[Any] | None) -> None:
        """Take each product's part of a tile. None stands for zeros."""
        for index, target in enumerate(self._image.targets):
            if writer := self._writers.get(target):
                writer.write(block, box, parts[index] if parts else None)

    def finish(self) -> bool:
        """Return whether all are complete. The probabilities come last, so whoever waits for them finds the rest."""
        self._check_inputs()
        completed = [writer.finish() for writer in reversed(self._writers.values())]
        return all(completed)

    def _check_inputs(self) -> None:
        """A change deep in a Zarr input shows only now, and nobody knows which blocks it went into."""
        try:
            self._image.check_inputs(thoroughly=True)
        except ImageError:
            self._image.check_inputs()  # Any other change has kept its blocks out of the journals.
            for store in self.stores:
                store.journal.remove()
            raise

    def close(self) -> None:
        """Close the writers, finished or not. It never raises."""
        for writer in list(self._writers.values()):
            writer.close()
