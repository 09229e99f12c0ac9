"""An open input, the outputs that it should have, and what lies under their names now."""

import errno
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from gpuclassify.box import triple
from gpuclassify.errors import OutputError, printable
from gpuclassify.images.base.sink import Layout, writing
from gpuclassify.images.read import open_source
from gpuclassify.images.write import check_layout, is_whole, read_record
from gpuclassify.images.writers import zarr as zarr_sink
from gpuclassify.images.writers.chunking import PLANE_BLOCK, Chunking, volume_block
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.pipeline.outputs import provenance
from gpuclassify.pipeline.outputs.blocks import BlockGrid
from gpuclassify.pipeline.outputs.journal import Journal
from gpuclassify.pipeline.plan.identity import identify, stamp
from gpuclassify.pipeline.plan.shards import own_blocks
from gpuclassify.pipeline.plan.work import Unit
from gpuclassify.pipeline.tiles.mask import Mask

CLOCK_SKEW_SECONDS = 60
"""A file whose date lies further in the future was made by a wrong clock, and not during this run."""


@dataclass(frozen=True)
class Target:
    """One output."""

    path: Path
    format: str
    layout: Layout

    @property
    def is_store(self) -> bool:
        return self.format == "zarr"

    def is_vacant(self) -> bool:
        """Whether nothing has its name, or for a store an empty folder."""
        if self.is_store and self.path.is_dir():
            with writing(self.path, doing="read"):
                return not any(self.path.iterdir())
        return not os.path.lexists(self.path)

    def is_whole(self) -> bool:
        return is_whole(self.path, self.format, self.layout)

    def is_complete(self) -> bool:
        return not self.is_store or zarr_sink.is_complete(self.path)


class OpenImage:
    """An open input and its targets. Making one reads headers alone, and writes nothing."""

    def __init__(self, unit: Unit, model: AnyModel) -> None:
        item, settings = unit.item, unit.settings
        self.unit, self._model = unit, model
        known, masked = (identity and identity.renewed() for identity in (unit.identity, unit.mask_identity))
        before = stamp(item.path)
        with ExitStack() as opened:
            self.source = opened.enter_context(open_source(item.path, settings.read, model.channels))
            self.geometry = settings.geometry(self.source, model)
            self.mask = (
                None
                if settings.mask is None
                else Mask(settings.mask, item.path, self.geometry.input, settings.read.mask_dataset)
            )
            if self.mask:
                opened.enter_context(self.mask.source)
            self.identity = known or identify(self.source.files, before)
            self._identities = [self.identity, masked] if masked else [self.identity]
            record = provenance.make_record(
                self.identity.record, masked.record if masked else None, model, settings.recorded(item.path)
            )
            outputs = settings.products.outputs(model, self.geometry.output.grid, record)
            self.targets = [
                Target(path, "png" if layout.content == "overlay" else item.format, layout)
                for path, layout in zip(item.outputs, outputs, strict=True)
            ]
            for target in self.targets:
                check_layout(target.path, target.format, target.layout)
            self._opened = opened.pop_all()
        self.notices = [*self.source.notices, *self.geometry.scale.notices]
        """What is known before the work."""

    @cached_property
    def chunking(self) -> Chunking:
        """Of every store. A volume keeps the blocks that it was begun with, whichever outputs are added."""
        frame, footprint = self.geometry.output, self._model.footprint
        if frame.depth_axis is None:
            return Chunking(frame.extent.shape, PLANE_BLOCK)
        begun = [target for target in self.targets if target.is_store and not self._other_record(target)]
        for target in sorted(begun, key=Target.is_complete):
            if block := zarr_sink.stored_block(target.path):
                return Chunking(frame.extent.shape, block, frame.depth_axis)
        window = (footprint.window or frame.extent.shape) if footprint.way == "blended" else None
        margin = window or triple(map(sum, zip(*footprint.halo, strict=True)))
        size = sum(target.layout.pixel_bytes for target in self.targets)
        return Chunking(frame.extent.shape, volume_block(frame.extent.shape, margin, size), frame.depth_axis)

    @cached_property
    def blocks(self) -> BlockGrid:
        """What a store is written, resumed and shared out by."""
        return BlockGrid(self.geometry.output, self.chunking.block)

    def check_inputs(self, thoroughly: bool = False) -> None:
        """Raise `ImageError` if the input or the mask is no longer what the records say."""
        for identity in self._identities:
            identity.check(thoroughly)

    def difference(self, target: Target) -> str | None:
        """Why what lies under an output's name is not this result. None if it is, complete or not."""
        if (found := self._other_record(target)) or not target.is_store or target.is_complete():
            return found
        return None if zarr_sink.fits(target.path, target.layout, self.chunking) else "has other arrays or blocks"

    def _other_record(self, target: Target) -> str | None:
        aliases = [(identity.former, identity.fingerprint) for identity in self._identities]
        try:
            return provenance.difference(read_record(target.path, target.format), target.layout.record, aliases)
        except OutputError as error:
            if error.errno and not (self.unit.settings.overwrite and error.errno == errno.EACCES):
                raise
            return error.cause

    def unfinished(self) -> list[Target]:
        """The outputs that need work. Raises `OutputError` if something else lies under a name, and must stay."""
        self._found = {target.path: stamp(target.path, follow=False) for target in self.targets}
        return [target for target in self.targets if not self._is_finished(target)]

    def is_as_found(self, target: Target) -> bool:
        """Whether an output's name stands for what it did when `unfinished` looked."""
        return stamp(target.path, follow=False) == self._found[target.path]

    def _is_finished(self, target: Target) -> bool:
        if target.is_vacant() or self.may_replace(target):
            return False
        difference = self.difference(target)
        if difference and not self.overwrites(target):
            if target.is_vacant() or not self.difference(target):  # Another shard is replacing a damaged store.
                return False
            raise self.refusal(target, difference)
        if not difference and not target.is_whole():
            self.notices.append(f"{target.path.name} has lost a part, and is made again")
            return False
        return not difference and target.is_complete()

    def resumes(self, target: Target) -> bool:
        return target.is_store and not target.is_complete() and not self.difference(target) and target.is_whole()

    def overwrites(self, target: Target) -> bool:
        """Whether `--overwrite` holds for what lies under a name. It does not for what came after the run began."""
        if self.unit.began is None:
            return self.unit.settings.overwrite
        made = stamp(target.path / ".zgroup" if target.is_store else target.path)
        return not (made and self.unit.began < made.written <= time.time_ns() + CLOCK_SKEW_SECONDS * 10**9)

    def refusal(self, target: Target, difference: str) -> OutputError:
        advice = (
            "it came after this run began, and stays"
            if self.unit.settings.overwrite
            else "give --overwrite to replace it"
        )
        return OutputError(target.path, f"{printable(difference)}; {advice}")

    def may_replace(self, target: Target) -> bool:
        """Whether to do again even a finished result that is the wanted one. Never one that other workers fill."""
        shared = self.unit.item.shard.total > 1 or (target.is_store and self.unit.identity is not None)
        return not shared and self.overwrites(target) and target.is_complete()

    def blocks_left(self, store: Target) -> np.ndarray:
        """Whether each block of an incomplete store is this unit's to write."""
        count = len(self.blocks)
        if self.unit.blocks is not None:
            left = np.zeros(count, bool)
            left[self.unit.blocks] = True
            return left
        own = own_blocks(self.blocks.sizes(), self.unit.item.shard, self.unit.item.number)
        return own & ~self.intact_blocks(store, own)

    def intact_blocks(self, store: Target, wanted: np.ndarray) -> np.ndarray:
        """Whether each block is a wanted one that is done, and has lost no chunk since."""

        def measure(number: int) -> int:
            return zarr_sink.block_bytes(store.path, store.layout, self.chunking, self.blocks[number])

        with writing(store.path, doing="read"):
            return Journal(store.path).intact(wanted, measure)

    def part_done(self, left: np.ndarray) -> float:
        """How much of this shard's work lies outside these blocks."""
        sizes = self.blocks.sizes()
        return max(1 - float(sizes[left].sum() / sizes.sum()) * self.unit.item.shard.total, 0)

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
