"""The one cache of decoded pixels. All open images of a process share one budget of memory, called its share.

An entry holds a *piece*: one chunk, or several small ones joined. The least recently used piece is evicted first.
"""

import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np

from gpuclassify.images.base.stored import Index, Stored, lengths, overlaps

DEFAULT_SHARE_BYTES = 2**29
"""The default share, in bytes."""
IMAGE_SLAB_FRACTION = 3 / 4
"""The fraction of the share that an image's slab may take. The rest bridges the step from one slab to the next."""
LABELS_SLAB_FRACTION = 1 / 8
"""The same fraction for a label image or a mask."""
PIECE_BYTES = 2**22
"""Small chunks are joined up to this size, so that a tile takes few steps."""
PIECE_PIXELS = 2**20
"""The largest area that small chunks are joined to."""
LARGE_PIECE_FACTOR = 16
"""A column of deep chunks has small pieces at its corners, and inside it pieces of this many times their area."""
MIN_PIECES = 3
"""The pieces that an image keeps however large they are: one for each colour."""
MIN_PLANES = 16
"""The planes that an image may always keep, since each thread may be at a different one."""
REMOTE_THREADS = 32
"""The pieces of a tile that are requested from a server at once."""
MAX_LOCAL_THREADS = 6
THREAD_BYTES = 2**25
"""A large tile, for which a device may be waiting, is put together by a thread for each so many bytes."""

Area = tuple[int, int]
"""Rows and columns."""
_Key = tuple[tuple[int, int], ...]
"""A piece's start and stop on every axis."""
_Part = tuple[tuple[Any, ...], ...]
"""A piece's key, the part of it that is wanted, and where that goes."""

_share = DEFAULT_SHARE_BYTES
_lock = threading.Lock()
_caches: "weakref.WeakSet[ChunkCache]" = weakref.WeakSet()


def set_share(size: int) -> None:
    """Set the bytes that this process may keep, before it opens images."""
    global _share
    _share = size


def join_chunks(chunk: Area, plane: Area, max_pixels: int) -> Area:
    """A squarish area of whole chunks, of at most `max_pixels` or else one chunk. Smaller ones nest in larger."""
    sides = list(map(min, chunk, plane))
    while 2 * math.prod(sides) <= max_pixels:
        growable = [axis for axis in (1, 0) if sides[axis] < plane[axis]]
        if not growable:
            break
        shortest = min(growable, key=sides.__getitem__)
        sides[shortest] = min(2 * sides[shortest], plane[shortest])
    return sides[0], sides[1]


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


class _CacheEntry:
    """Some whole chunks, decoded. Threads that want the same piece wait for the first to decode it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pixels: np.ndarray | None = None


class ChunkCache(Stored):
    """A stored array whose chunks are decoded once, as far as memory allows.

    A slab is the planes that are kept together: those of a chunk, or a half or quarter of them if that is too much.
    """

    def __init__(
        self,
        stored: Stored,
        chunks: Sequence[int],
        stack: Sequence[int],
        plane: Area,
        used: dict[int, set[int]],
        part: float,
    ) -> None:
        """`stack` and `plane` are axis numbers. `used` has the positions that are read on the channel and sample axes.

        `part` is `IMAGE_SLAB_FRACTION` or `LABELS_SLAB_FRACTION`.
        """
        self.header = stored.header
        self._stored = stored
        self._stack_axes = stack
        self._plane_axes = plane
        shape = stored.header.shape
        self._chunks = list(map(min, chunks, shape))

        self._part = part
        self._base_share_bytes = _share
        self.borrow(0)

        self._bounds = [(0, side) for side in shape]
        """The start and stop of what is ever read on each axis."""
        self._pixel_bytes = self.header.dtype.itemsize
        for axis, positions in used.items():
            start = min(positions)
            stop = max(positions) + 1
            self._bounds[axis] = start, stop
            self._pixel_bytes *= min(stop - start, len(positions) * chunks[axis])

        other_axes = [axis for axis in range(len(shape)) if axis not in stack]
        self._memory_order = [*stack, *other_axes]
        self._file_order = np.argsort(self._memory_order).tolist()
        self._chunk_depths = tuple(self._chunks[axis] for axis in stack)
        chunk_planes = math.prod(self._chunk_depths)
        self._max_planes = max(MIN_PLANES, math.ceil(chunk_planes / IMAGE_SLAB_FRACTION))
        self._rereads_planes = part != IMAGE_SLAB_FRACTION or chunk_planes > 1
        """Whether a plane that is read whole may be wanted again, as a mask's is."""

        self.is_bypassed = False

        self._entries: OrderedDict[_Key, _CacheEntry] = OrderedDict()
        """The most recently used comes last."""
        self._loading: dict[_Key, _CacheEntry] = {}
        self._cached_bytes = 0
        self._plane_area: Area = shape[plane[0]], shape[plane[1]]
        self._plane_bytes = self._pixel_bytes * math.prod(self._plane_area)
        self.follow(self._plane_area)
        with _lock:
            _caches.add(self)

    def borrow(self, size: float) -> int:
        """Add up to `size` bytes to the share, which may at most double. Returns the bytes added."""
        borrowed = int(min(size, self._base_share_bytes))
        self._share = self._base_share_bytes + borrowed
        self._max_slab_bytes = int(self._part * self._share)
        self._max_bytes = self._share if self._part == IMAGE_SLAB_FRACTION else 2 * self._max_slab_bytes
        return borrowed

    def follow(self, area: Area, has_deep_tiles: bool = False) -> None:
        """Expect an area of this size to be read through all the planes of a slab before the next one is."""
        self.is_by_columns = not self._covers_plane(area)
        self._keeps_deep_reads = has_deep_tiles or not self.is_by_columns
        """If not, several planes are read at once only in a pass over all of them, which the cache cannot hold."""

        row_axis, column_axis = self._plane_axes
        self._deep_piece_shape = list(self._chunks)
        self._deep_piece_shape[row_axis], self._deep_piece_shape[column_axis] = self._piece_area(area)

        slab_depths = dict(zip(self._stack_axes, self.slab(area), strict=True))
        self._slab_piece_shape = [slab_depths.get(axis, side) for axis, side in enumerate(self._deep_piece_shape)]

    def keep(self, planes: int) -> None:
        """Expect so many planes to be read again."""
        self._max_planes = max(self._max_planes, planes)
        self._rereads_planes = True

    def expect_large_reads(self) -> None:
        """Expect reads of many chunks that hardly overlap. Where it is quicker, they then go past the cache."""
        self.is_bypassed = self._stored.decodes_in_bulk

    def fits(self, area: Area, planes: int) -> bool:
        """Whether there is room for an area, wherever it lies, through so many planes."""
        return self._cached_bytes_for(area, planes) <= self._max_slab_bytes

    def share_for(self, area: Area) -> int:
        """The share with which each chunk is decoded once if this area is followed."""
        return math.ceil(self._cached_bytes_for(area, math.prod(self._chunk_depths)) / self._part)

    def _cached_bytes_for(self, area: Area, planes: int) -> int:
        """The size of the pieces that an area may touch, through so many planes."""
        pixels = 1
        for side, piece_side, plane_side in zip(area, self._piece_area(area), self._plane_area, strict=True):
            pieces_touched = math.ceil(side / piece_side) + 1
            pixels *= min(pieces_touched * piece_side, plane_side)
        return pixels * planes * self._pixel_bytes

    def slab(self, area: Area) -> tuple[int, ...]:
        """The slab's planes along each stack axis, if this area is followed."""
        depths = list(self._chunk_depths)
        while math.prod(depths) > 1 and not self.fits(area, math.prod(depths)):
            deepest = depths.index(max(depths))
            depths[deepest] -= depths[deepest] // 2
        return tuple(depths)

    def decodings(self, area: Area) -> int:
        """How often each chunk is decoded if this area is followed."""
        depths = zip(self._chunk_depths, self.slab(area), strict=True)
        return math.prod(math.ceil(chunk_depth / slab_depth) for chunk_depth, slab_depth in depths)

    def _covers_plane(self, area: Area) -> bool:
        return area[0] >= self._plane_area[0] and area[1] >= self._plane_area[1]

    def _piece_area(self, area: Area) -> Area:
        """A piece's area. It is smaller unless whole planes are cached, as a tile's rim may be decoded again."""
        max_bytes = min(PIECE_BYTES, self._share // 128)
        bytes_through_chunk = math.prod(self._chunk_depths) * self._pixel_bytes
        max_pixels = min(max_bytes // bytes_through_chunk, PIECE_PIXELS)
        caches_planes = self._covers_plane(area) and self._plane_bytes <= self._max_slab_bytes
        if not caches_planes:
            max_pixels //= 4

        row_axis, column_axis = self._plane_axes
        chunk = self._chunks[row_axis], self._chunks[column_axis]
        return join_chunks(chunk, self._plane_area, max_pixels)

    def read(self, index: Index) -> np.ndarray:
        if self.is_bypassed:
            return self._stored.read(index)
        shape = lengths(index)
        planes = math.prod(shape[axis] for axis in self._stack_axes)
        is_whole_plane = math.prod(shape) * self.header.dtype.itemsize == self._plane_bytes
        if planes > 1 and not self._keeps_deep_reads and self._is_whole_chunks(index):
            return self._stored.read(index)
        if planes > 1:
            self.keep(2 * (planes + math.prod(self._chunk_depths)))
        elif is_whole_plane and not self._rereads_planes:
            return self._stored.read(index)

        piece_shape = self._slab_piece_shape if planes == 1 else self._deep_piece_shape
        if self.is_by_columns and math.prod(self._chunk_depths) > 1:
            wanted = self._parts_of_column(index, piece_shape)
        else:
            wanted = self._parts(index, piece_shape)
        with _lock:  # What is cached is taken first, before anything can evict it.
            cached = [self._touch(key) for key, _, _ in wanted]

        out = self._empty(shape)
        waiting = []

        def take(part: _Part, entry: _CacheEntry | None, waits: bool = False) -> None:
            key, source, target = part
            entry = entry or self._claim(key)
            if waits or entry.pixels is not None or not entry.lock.locked():
                out[target] = self._decode_once(key, entry)[source]
            else:
                waiting.append((part, entry))  # Meanwhile this thread decodes another.

        if self._stored.is_remote and cached.count(None) > 1:
            threads = REMOTE_THREADS
        else:
            threads = min(out.nbytes // THREAD_BYTES, MAX_LOCAL_THREADS)
        if threads > 1:
            with ThreadPoolExecutor(threads, "pieces") as pool:
                list(pool.map(take, wanted, cached))
        else:
            for part, entry in zip(wanted, cached, strict=True):
                take(part, entry)

        for part, entry in waiting:
            take(part, entry, waits=True)
        return out

    def _is_whole_chunks(self, index: Index) -> bool:
        axes = zip(index, self._chunks, self.header.shape, strict=True)
        return all(end % chunk == 0 or end == side for span, chunk, side in axes for end in (span.start, span.stop))

    def _parts(self, index: Index, piece_shape: Sequence[int]) -> list[_Part]:
        overlaps_by_axis = map(overlaps, index, piece_shape, self._bounds)
        return [tuple(zip(*part, strict=True)) for part in product(*overlaps_by_axis)]

    def _parts_of_column(self, index: Index, piece_shape: Sequence[int]) -> list[_Part]:
        """Large pieces where all their area is wanted or they are cached, and at the rim strips of those.

        Each piece costs every plane a copy, after which the thread has to wait for the GIL.
        """
        row_axis, column_axis = self._plane_axes
        area = piece_shape[row_axis], piece_shape[column_axis]
        large_area = join_chunks(area, self._plane_area, LARGE_PIECE_FACTOR * math.prod(area))
        large_shape = list(piece_shape)
        large_shape[row_axis], large_shape[column_axis] = large_area

        parts: list[_Part] = []
        for key, source, target in self._parts(index, large_shape):
            cut_axes = [
                axis for axis in self._plane_axes if key[axis][0] < index[axis].start or index[axis].stop < key[axis][1]
            ]
            if not cut_axes or key in self._entries:
                parts.append((key, source, target))
                continue

            strip_shape = [piece_shape[axis] if axis in cut_axes else side for axis, side in enumerate(large_shape)]
            rim = tuple(_shifted(span, whole.start) for span, whole in zip(target, index, strict=True))
            corner = [span.start for span in target]
            for small_key, small_source, place in self._parts(rim, strip_shape):
                parts.append((small_key, small_source, tuple(map(_shifted, place, corner))))
        return parts

    def _empty(self, shape: Sequence[int]) -> np.ndarray:
        """An array in which each plane lies in one run, however the file orders its axes."""
        in_memory = np.empty([shape[axis] for axis in self._memory_order], self.header.dtype)
        return in_memory.transpose(self._file_order)

    def _touch(self, key: _Key) -> _CacheEntry | None:
        """A cached entry, now the most recently used. The caller holds the lock."""
        if entry := self._entries.get(key):
            self._entries.move_to_end(key)
        return entry

    def _claim(self, key: _Key) -> _CacheEntry:
        """The one entry for a key that all threads share, whether cached, being decoded or new."""
        with _lock:
            return self._touch(key) or self._loading.setdefault(key, _CacheEntry())

    def _decode_once(self, key: _Key, entry: _CacheEntry) -> np.ndarray:
        with entry.lock:
            if entry.pixels is None:
                pixels = self._stored.read(tuple(slice(*ends) for ends in key))
                in_memory = np.ascontiguousarray(pixels.transpose(self._memory_order))
                entry.pixels = in_memory.transpose(self._file_order)
                with _lock:
                    self._entries[key] = self._loading.pop(key)
                    self._cached_bytes += pixels.nbytes
                    self._evict()
            return entry.pixels

    def _evict(self) -> None:
        """Drop what this image will not read again. Then, while the share is exceeded, drop from the largest cache."""
        max_bytes = min(self._max_planes * self._plane_bytes, self._max_bytes)
        while self._cached_bytes > max_bytes and len(self._entries) > MIN_PIECES:
            self._drop_oldest()

        share = max((cache._share for cache in _caches), default=0)
        while sum(cache._cached_bytes for cache in _caches) > share:
            shrinkable = [cache for cache in _caches if len(cache._entries) > MIN_PIECES]
            if not shrinkable:
                return
            largest = max(shrinkable, key=lambda cache: cache._cached_bytes)
            largest._drop_oldest()

    def _drop_oldest(self) -> None:
        _, oldest = self._entries.popitem(last=False)
        assert oldest.pixels is not None
        self._cached_bytes -= oldest.pixels.nbytes

    def release(self) -> None:
        with _lock:
            _caches.discard(self)
            self._entries.clear()
            self._cached_bytes = 0
