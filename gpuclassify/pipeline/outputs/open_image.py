"""An open input, the outputs that it should have, and what lies under their names now."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from gpuclassify.errors import OutputError
from gpuclassify.images.base.sink import Layout, writing
from gpuclassify.images.read import open_source
from gpuclassify.images.write import check_layout, read_record
from gpuclassify.images.writers import zarr as zarr_sink
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.pipeline.outputs import provenance
from gpuclassify.pipeline.outputs.blocks import BlockGrid
from gpuclassify.pipeline.outputs.journal import Journal
from gpuclassify.pipeline.plan.shards import own_blocks
from gpuclassify.pipeline.plan.work import Unit
from gpuclassify.pipeline.tiles.mask import Mask


@dataclass(frozen=True)
class Target:
    """One output."""

    path: Path
    format: str
    layout: Layout

    @property
    def is_store(self) -> bool:
        return self.format == "zarr"

    def difference(self) -> str | None:
        """Why what lies under its name is not this result. None if it is, complete or not."""
        try:
            return provenance.difference(read_record(self.path, self.format), self.layout.record)
        except OutputError as error:
            return error.cause

    def is_complete(self) -> bool:
        return not self.is_store or zarr_sink.is_complete(self.path)


class OpenImage:
    """An open input and its targets. Making one reads headers alone, and writes nothing."""

    def __init__(self, unit: Unit, model: AnyModel) -> None:
        item, settings = unit.item, unit.settings
        self.unit = unit
        with ExitStack() as opened:
            self.source = opened.enter_context(open_source(item.path, settings.read, model.channels))
            self.geometry = settings.geometry(self.source, model)
            self.mask = None if settings.mask is None else Mask(settings.mask, item.path, self.geometry.input)
            if self.mask:
                opened.enter_context(self.mask.source)
            self.identity = unit.identity or provenance.identify(self.source.files)
            record = provenance.make_record(self.identity, unit.mask_identity, model, settings.recorded())
            outputs = settings.products.outputs(model, self.geometry.output.grid, record)
            self.targets = [
                Target(path, "png" if layout.content == "overlay" else item.format, layout)
                for path, layout in zip(item.outputs, outputs, strict=True)
            ]
            for target in self.targets:
                check_layout(target.path, target.format, target.layout)
            self._opened = opened.pop_all()
        self.blocks = BlockGrid(self.geometry.output, (1, zarr_sink.BLOCK_SIDE, zarr_sink.BLOCK_SIDE))
        """What a store is written, resumed and shared out by."""

    def unfinished(self) -> list[Target]:
        """The outputs that need work. Raises `OutputError` if something else lies under a name, and must stay."""
        return [target for target in self.targets if not self._is_finished(target)]

    def _is_finished(self, target: Target) -> bool:
        if not os.path.lexists(target.path):
            return False
        if self.may_replace(target):
            return False
        difference = target.difference()
        if difference and not self.unit.settings.overwrite:
            raise OutputError(target.path, f"{difference}; give --overwrite to replace it")
        return not difference and target.is_complete()

    def may_replace(self, target: Target) -> bool:
        """Whether to do again even a finished result that is the wanted one. Never one that other workers fill."""
        shared = self.unit.item.shard.total > 1 or (target.is_store and self.unit.identity is not None)
        return self.unit.settings.overwrite and not shared and target.is_complete()

    def blocks_left(self, store: Target) -> np.ndarray:
        """Whether each block of an incomplete store is this unit's to write."""
        count = len(self.blocks)
        if self.unit.blocks is not None:
            left = np.zeros(count, bool)
            left[self.unit.blocks] = True
            return left
        with writing(store.path):
            done = Journal(store.path).done(count)
        return own_blocks(self.blocks.sizes(), self.unit.item.shard, self.unit.item.number) & ~done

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
