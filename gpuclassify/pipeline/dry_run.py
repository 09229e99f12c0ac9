"""What a run would do, found from headers alone."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpuclassify.model.adaptation import AnyModel
from gpuclassify.pipeline.outputs.open_image import OpenImage
from gpuclassify.pipeline.plan.identity import UNREAD
from gpuclassify.pipeline.plan.shards import own_blocks
from gpuclassify.pipeline.plan.work import Unit
from gpuclassify.pipeline.workers.task import failure
from gpuclassify.storage.location import Location, Url

THREADS = 4


@dataclass(frozen=True)
class Preview:
    """What a run would do with one input. Where shards share its blocks, the amounts are this shard's."""

    path: Location
    shape: tuple[int, ...] = ()
    pixels: int = 0
    pixels_done: int = 0
    output_bytes: int = 0
    """Before compression, without overlays and reduced levels."""
    notices: Sequence[str] = ()
    error: str | None = None


def preview(units: Sequence[Unit], model: AnyModel) -> Iterator[Preview]:
    threads = ThreadPoolExecutor(THREADS)
    try:
        yield from threads.map(partial(_preview, model=model), units)
    finally:
        threads.shutdown(cancel_futures=True)


def _preview(unit: Unit, model: AnyModel) -> Preview:
    item = unit.item
    # Then the input need not be read for its fingerprint.
    is_new = not any(isinstance(path, Url) or os.path.lexists(path) for path in item.outputs)
    try:
        with OpenImage(replace(unit, identity=UNREAD) if is_new else unit, model) as image:
            sizes = image.blocks.sizes()
            own = own_blocks(sizes, item.shard, item.number)
            left = np.zeros_like(own)
            for target in image.unfinished():
                left |= image.blocks_left(target) if target.resumes(image.chunking) else own
            pixels = int(sizes[own].sum())
            layouts = [target.layout for target in image.targets if target.layout.content != "overlay"]
            size = pixels * sum(layout.pixel_bytes for layout in layouts)
            done = pixels - int(sizes[left].sum())
            return Preview(item.path, image.geometry.output.grid.shape, pixels, done, size, image.notices)
    except Exception as error:
        return Preview(item.path, error=failure(unit, error).error)
