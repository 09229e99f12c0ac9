"""Writes one multiscale OME-Zarr image, block by block, from many processes.

A block is a box of one plane or volume, in all bands. It covers whole files of the finest levels, and is written to
all of those at once, so every file has one writer and no locks are needed. `finish` makes the coarser levels, which
hold under 1% of the pixels, and only then adds the attributes by which viewers know an image.

Every file lands whole, with contents that do not depend on who wrote it. Doing anything twice is harmless.
"""

import contextlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import imagecodecs
import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.errors import OutputError
from gpuclassify.images.base.record import KEY
from gpuclassify.images.base.sink import Layout, writing
from gpuclassify.images.writers import ome_zarr, zarr
from gpuclassify.images.writers.chunking import Chunking, at_level, halve
from gpuclassify.storage.folder import TEMPORARY_SUFFIX, LocalFolder, open_folder, tensorstore
from gpuclassify.storage.location import Location

MAX_ENCODING_BYTES = 2**27
"""The most of a block that is encoded at once."""
MAX_THREADS = 8
BLOSC_BLOCK_BYTES = 2**17
"""Blosc sets Zstandard up anew for each of its blocks. Left to itself, it makes them a quarter of this size."""


def _encode_chunk(pixels: np.ndarray, shape: Triple) -> bytes | None:
    """The file of one band's chunk, or None for zeros. At the image's edge it is filled up with zeros."""
    if pixels.shape != shape:
        pixels = np.pad(pixels, [(0, side - length) for side, length in zip(shape, pixels.shape, strict=True)])
    data: Any = np.ascontiguousarray(pixels).view(np.uint8)
    if not data.max():
        return None
    encoded = imagecodecs.blosc_encode(
        data,
        level=ome_zarr.BLOSC_LEVEL,
        compressor=ome_zarr.BLOSC_CODEC,
        shuffle=imagecodecs.BLOSC.SHUFFLE.SHUFFLE,
        typesize=pixels.itemsize,
        blocksize=BLOSC_BLOCK_BYTES,
        numthreads=1,
    )
    return bytes(encoded)


class ZarrSink:
    """A writer to the store that lies under a name now. It takes whole blocks."""

    def __init__(self, path: Location, layout: Layout, chunking: Chunking) -> None:
        self._path = path
        self._layout = layout
        self._chunking = chunking
        self.folder = open_folder(path)
        with writing(path):
            if isinstance(self.folder, LocalFolder):
                self.folder.hold()
            self._attributes = zarr.read_attributes(self.folder.path)

    def check_name(self) -> bool:
        """Whether the store is complete. Raises `OutputError` if it has gone from under its name."""
        attributes = zarr.read_attributes(self._path)
        if KEY not in self._attributes or attributes.get(KEY) != self._attributes[KEY]:
            raise OutputError(self._path, "was removed or replaced while it was being written")
        # By now the name may lead to another job's store of the same output, so ours is asked too.
        return attributes.get("complete") is True and zarr.is_complete(self.folder.path)

    def write(self, block: Box, pixels: np.ndarray | None) -> int | None:
        """Store (band, z, y, x), or zeros, durably, and return the weight of the files.

        Returns None if another job has completed the store: its pixels may be rounded otherwise, and have been weighed.
        """
        shape = (len(self._layout.bands), *block.shape)
        dtype = self._layout.dtype
        is_misfit = pixels is not None and (pixels.shape != shape or pixels.dtype != dtype)
        if is_misfit or not self._chunking.is_block(block):
            raise ValueError(f"what is given for {block} does not fit blocks of {self._chunking.block}")
        if self.check_name():
            return None

        with writing(self._path, ValueError):
            if pixels is None:
                names = ome_zarr.block_files(self._layout, self._chunking, block)
                return self.folder.write(dict.fromkeys(names))  # Zeros are stored as no files.

            pieces = list(block.split(self._chunking.piece))
            parts = [pixels[:, *piece.within(block)] for piece in pieces]
            thread_count = min(len(pieces), MAX_ENCODING_BYTES // parts[0].nbytes, MAX_THREADS)
            if thread_count < 2:
                return sum(map(self._write_levels, pieces, parts))
            with ThreadPoolExecutor(thread_count, "pieces") as threads:
                return sum(threads.map(self._write_levels, pieces, parts))

    def read(self, box: Box, level: int = 0) -> np.ndarray:
        """The (band, z, y, x) that are stored in a box of one level."""
        with self.folder.translating():
            return self._view(self.folder.keys, level, box).read().result()

    def finish(self, confirm: Callable[[], None] = lambda: None) -> None:
        """Make it an image, once every block is in. `confirm` raises if one is not, after the chunks are weighed."""
        self.check_name()
        folder = self.folder
        levels = self._chunking.levels
        with writing(self._path, ValueError):
            for level in range(self._chunking.block_levels, levels):
                self._fill_from_finer(level)
            weight, temporary = zarr.weigh_chunks(folder, levels)
            ending = {"complete": True, f"chunk_{folder.unit}": weight}
            confirm()
            image = ome_zarr.image_attributes(self._layout, self._chunking)
            folder.write(zarr.attributes_file(self._layout, self._attributes | image | ending))

        if isinstance(folder, LocalFolder):
            with contextlib.suppress(OSError):
                for path in (*map(folder.path.joinpath, temporary), *folder.path.glob(f"*{TEMPORARY_SUFFIX}")):
                    path.unlink(missing_ok=True)  # A killed writer's.

    def _view(self, keys: Any, level: int, box: Box) -> Any:
        """A box of one level, as a (band, z, y, x) view of the array in the key-value store `keys`."""
        driver = "zarr" if self._layout.packing.zarr_version == 2 else "zarr3"
        spec = {"driver": driver, "metadata": ome_zarr.array_metadata(self._layout, self._chunking, level)}
        array = tensorstore().open(spec, kvstore=keys / f"{level}/", open=True, assume_metadata=True).result()

        places = ome_zarr.places(self._layout, self._chunking, box.index)
        letters = [place for place in places if isinstance(place, str)]
        # Pick the plane or volume, put the remaining axes in order, and add those that the array lacks.
        array = array[tuple(slice(None) if isinstance(place, str) else place for place in places)]
        array = array.transpose([letters.index(axis) for axis in "CZYX" if axis in letters])
        array = array[tuple(slice(None) if axis in letters else np.newaxis for axis in "CZYX")]
        return array[:, *box.within(self._chunking.whole(level))]

    def _write_levels(self, box: Box, pixels: np.ndarray) -> int:
        parts = [(0, box, pixels)]
        for level in range(1, self._chunking.block_levels):
            pixels = halve(pixels, self._layout.holds_classes)
            parts.append((level, at_level(box, level), pixels))
        return self._store(parts)

    def _store(self, parts: list[tuple[int, Box, np.ndarray]]) -> int:
        """Write whole files of some levels, and return their weight. Zeros alone leave no file.

        They are encoded in memory, so their weight is known without asking the disk or the server.
        """
        encode = self._encode_shards if self._chunking.is_sharded else self._encode_chunks
        files: dict[str, bytes | None] = {}
        for level, box, pixels in parts:
            files |= encode(level, box, pixels)
        return self.folder.write(files)

    def _encode_chunks(self, level: int, box: Box, pixels: np.ndarray) -> dict[str, bytes | None]:
        """The files of Zarr 2, which are plain Blosc. Through tensorstore they would take nearly twice the time."""
        shape = self._chunking.chunk(level)
        files = {}
        for part in box.split(shape):
            names = ome_zarr.files(self._layout, self._chunking, level, part)
            for name, band in zip(names, pixels[:, *part.within(box)], strict=True):
                files[name] = _encode_chunk(band, shape)
        return files

    def _encode_shards(self, level: int, box: Box, pixels: np.ndarray) -> dict[str, bytes | None]:
        memory = tensorstore().KvStore.open("memory://").result()
        self._view(memory, level, box).write(pixels, can_reference_source_data_indefinitely=True).result()
        names = ome_zarr.files(self._layout, self._chunking, level, box)
        return {name: memory.read(name).result().value or None for name in names}

    def _fill_from_finer(self, level: int) -> None:
        chunking = self._chunking
        loops = (side for axis, side in enumerate(self._layout.grid.stack) if axis != chunking.depth_axis)
        wholes = (replace(chunking.whole(level), index=index) for index in np.ndindex(*loops))
        boxes = (box for whole in wholes for box in whole.split(chunking.file(level)))
        finer_bytes = 4 * math.prod(chunking.file(level)) * self._layout.pixel_bytes
        thread_count = min(max(MAX_ENCODING_BYTES // finer_bytes, self.folder.threads), MAX_THREADS)
        with ThreadPoolExecutor(thread_count) as threads:
            while batch := list(islice(boxes, 8 * thread_count)):
                list(threads.map(partial(self._fill, level), batch))

    def _fill(self, level: int, box: Box) -> None:
        z, y, x = box.start
        depth, rows, cols = box.shape
        finer = Box((z, 2 * y, 2 * x), (depth, 2 * rows, 2 * cols), box.index)
        pixels = self.read(finer.intersect(self._chunking.whole(level - 1)), level - 1)
        self._store([(level, box, halve(pixels, self._layout.holds_classes))])
