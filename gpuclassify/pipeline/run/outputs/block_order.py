"""The order in which an image's blocks are done, so that its input's chunks are decoded as seldom as can be.

Planes are done one by one if the planes that share their chunks, a slab, fit the cache. Otherwise a column of blocks
is followed through the slab before the next one is begun.
"""

import math

import numpy as np

from gpuclassify.box import Triple
from gpuclassify.images.base.chunk_cache import Area, ChunkCache
from gpuclassify.images.base.source import Source
from gpuclassify.pipeline.run.outputs.blocks import BlockGrid
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.pipeline.tiles.packed import band_rows
from gpuclassify.pipeline.tiles.sizing import margins

COLUMN_SIDES = (2048, 1024, 512)
"""The sides of column to try for a file, which has no blocks of its own, and for a volume, whose blocks are small."""
MIN_CHUNKS_IN_BAND = 4
"""Where a band of patches is so many chunks tall, few chunks lie in two of them."""
SLIDE_CACHE_BYTES = 2**27
"""The cache for the masks and thumbnails of slides whose own pixels go past it."""


class BlockOrder:
    """The order of one image's blocks. Making one tells the source's cache what to keep."""

    def __init__(
        self, source: Source, geometry: Geometry, blocks: BlockGrid | None = None, spare_bytes: float = math.inf
    ) -> None:
        """`blocks` are a store's. Those of a file are whole planes or volumes, or else columns.

        The source borrows from the `spare_bytes` if its chunks are then decoded less often.
        """
        self.borrowed_bytes = 0
        self.useful_cache_bytes = math.inf
        """A larger share of the cache would spare these planes' chunks no decoding."""
        self._geometry = geometry
        frame = geometry.output
        self.blocks = blocks or BlockGrid(frame, frame.extent.shape)
        self._slab: tuple[int, ...] = (1,) * len(frame.loops)
        self._column: Area | None = None
        """The number of blocks in a column along y and x, if the image is done by columns."""
        self._caches_planes = False
        if source.chunk_cache and geometry.packs_patches:
            self._plan_patches(source.chunk_cache, source.chunk[0])
        elif source.chunk_cache and frame.depth_axis is None:
            self._plan_planes(source.chunk_cache, spare_bytes, has_blocks=blocks is not None)
        elif source.chunk_cache and frame.depth_axis is not None and blocks is not None:
            self._plan_volume(source.chunk_cache, source.chunk_planes[frame.depth_axis])

    @property
    def has_planes_by_columns(self) -> bool:
        """Whether a 2-D network's planes are done a column at a time."""
        return self._column is not None and self._geometry.output.depth_axis is None

    def _plan_patches(self, cache: ChunkCache, chunk_height: int) -> None:
        """The many threads that read a slide would evict each other's chunks, and decode more than with no cache."""
        band_height = band_rows(self._geometry, chunk_height) * self._geometry.covering.stride
        if band_height >= MIN_CHUNKS_IN_BAND * chunk_height:
            cache.expect_large_reads()
        if cache.is_bypassed:
            self.useful_cache_bytes = SLIDE_CACHE_BYTES

    def _plan_planes(self, cache: ChunkCache, spare_bytes: float, has_blocks: bool) -> None:
        area = self._geometry.input.extent.shape[1:]
        shapes = [self.blocks.shape] if has_blocks else [(1, side, side) for side in COLUMN_SIDES]

        def decodings(column: Triple | None) -> int:
            """How often a chunk is decoded if the work goes by such columns, or for None by whole planes."""
            if column is None:
                return cache.decodings(area)
            return cache.decodings(self._input_shape(column)[1:]) + 1  # The statistics take a pass of their own.

        choices = [None, *shapes]
        fewest_unaided = min(map(decodings, choices))
        self.borrowed_bytes = cache.borrow(spare_bytes)
        if min(map(decodings, choices)) >= fewest_unaided:  # The memory is of no use, so it goes back.
            self.borrowed_bytes = cache.borrow(0)

        shape = min(choices, key=decodings)
        if shape:
            area = self._input_shape(shape)[1:]
            self._column = (1, 1)
            self.blocks = BlockGrid(self.blocks.frame, shape)
            self.useful_cache_bytes = cache.share_for(area)
        cache.follow(area)
        self._slab = cache.slab(area)
        self._caches_planes = cache.fits(area, 1)

    def _plan_volume(self, cache: ChunkCache, chunk_planes: int) -> None:
        """Cache the chunks that each layer of blocks shares with the next, for the widest column that fits."""
        depth, rows, cols = self.blocks.shape
        extent = self._geometry.input.extent.shape
        planes = min(self._input_shape(self.blocks.shape)[0] + 2 * (chunk_planes - 1), extent[0])
        cache.keep(planes)
        if cache.fits(extent[1:], planes):
            return
        for side in (*COLUMN_SIDES, 1):
            down = max(side // rows, 1)
            across = max(side // cols, 1)
            area = self._input_shape((depth, down * rows, across * cols))[1:]
            if cache.fits(area, planes):
                self._column = down, across
                cache.follow(area, has_deep_tiles=True)
                return

    def _input_shape(self, shape: Triple) -> Triple:
        """About how much of the input is read for so many results."""
        geometry = self._geometry
        footprint = geometry.model.footprint
        extent = geometry.input.extent.shape
        if footprint.tiling == "blended" and not footprint.window:
            return extent

        margin = np.divide(margins(footprint), geometry.scale.factors)
        if footprint.tiling == "blended":
            margin = 2 * margin
        z, y, x = map(math.ceil, np.minimum(margin + geometry.span(shape), extent))
        return z, y, x

    def order(self, numbers: np.ndarray) -> np.ndarray:
        """Sort ascending numbers of blocks into the order in which to do them: by slab, then by column."""
        if len(numbers) <= 1:
            return numbers
        slabs, columns = self._slabs_and_columns(numbers)
        return numbers[np.lexsort((columns, slabs))]

    def runs(self, numbers: np.ndarray, size: int, workers: int) -> list[np.ndarray]:
        """The blocks in runs of about `size` for workers to share. Few slabs or columns are split between runs."""
        if not len(numbers):
            return []
        numbers = self.order(numbers)
        slabs, columns = self._slabs_and_columns(numbers)

        # A run may start where a slab or a column does, or anywhere if no chunks are cached between blocks.
        starts = np.flatnonzero(np.diff(slabs, prepend=-1) | np.diff(columns, prepend=-1))
        if self._column is None and not self._caches_planes:
            starts = np.arange(len(numbers))
        _, first_of_each = np.unique(starts // size, return_index=True)
        starts = starts[first_of_each]

        runs = np.split(numbers, starts[1:])
        if self._column is not None:  # Workers begin in different slabs, in case those have yet to be measured.
            run_slabs = slabs[starts]
            rank_in_slab = np.arange(len(starts)) - run_slabs.searchsorted(run_slabs)
            runs = [runs[index] for index in rank_in_slab.argsort(kind="stable")]

        if left_over := len(runs) % workers:  # The last runs are shared out evenly, so that no worker ends idle.
            runs[-left_over:] = np.array_split(np.concatenate(runs[-left_over:]), workers)
        return [run for run in runs if len(run)]

    def _slabs_and_columns(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each block's slab, and of its column in that."""
        counts = self.blocks.counts
        *index, _, y, x = np.unravel_index(numbers, counts)

        first = self._geometry.corner.index
        slabs = np.zeros(len(numbers), int)
        for position, start, depth, count in zip(index, first, self._slab, counts, strict=False):
            slabs = slabs * count + (position + start % depth) // depth

        down, across = self._column or counts[-2:]
        columns = y // down * counts[-1] + x // across
        return slabs, columns
