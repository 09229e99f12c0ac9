"""One multiscale OME-Zarr image that many processes write, block by block.

A block is a box of one plane or volume, in all bands. It covers whole chunks of the finest levels, and is written to
all of those at once, so every chunk has one writer and no locks are needed. `finish` makes the coarser levels, which
hold under 1% of the pixels, and only then adds the attributes by which viewers know an image.

Every file lands whole, with contents that do not depend on who wrote it. Doing anything twice is harmless.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify.box import Box, Triple, triple
from gpuclassify.errors import OutputError, require
from gpuclassify.images.base.record import KEY, describe
from gpuclassify.images.base.sink import Layout, time_and_depth, writing
from gpuclassify.images.writers import ome_zarr
from gpuclassify.images.writers.chunking import Chunking, at_level, count_levels
from gpuclassify.storage.atomic import sync_file, write_whole
from gpuclassify.storage.folder import HeldFolder

RESUME_VERSION = 2
"""The newest of the resume records. Blocks of one plane are version 1, and deep ones version 2."""

TEMPORARY_SUFFIX = ".__lock"
"""What tensorstore calls a file until it is whole."""


def _tensorstore() -> Any:
    return require("tensorstore", "zarr", "--format zarr")


def check(path: Path, layout: Layout) -> None:
    _tensorstore()
    real = Path(os.path.realpath(path)).as_posix()
    if re.search("[\ud800-\udfff\\\\]", real):
        cause = "the Zarr library takes only paths in UTF-8 without a backslash"
        raise OutputError(path, f"{cause}: rename it, or use --format tif or h5")
    if time_and_depth(layout.grid) is None:
        raise OutputError(
            path, f"OME-Zarr holds two stack axes, not the {layout.grid.axes} of this one: use --format h5"
        )


def create_store(path: Path, layout: Layout, chunking: Chunking, staging: Path) -> None:
    """Make an empty store, unless something is there. It is built at `staging`, an unused name beside it."""
    check(path, layout)
    if _attributes(path):
        return
    with writing(path):
        try:
            _write_skeleton(staging, layout, chunking)
            with contextlib.suppress(OSError):
                path.rmdir()  # Workflow engines make an output's folder beforehand.
            staging.rename(path)  # Only the first of several gets through: the others meet a full folder.
        except OSError:
            if not path.exists():
                raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def is_complete(path: Path) -> bool:
    return _attributes(path).get("complete") is True


def read_document(path: Path) -> object:
    return json.dumps(json.loads((path / ".zattrs").read_bytes()).get(KEY))


def stored_block(path: Path) -> Triple | None:
    """The shape of the blocks that a store was begun with."""
    attributes = _attributes(path)
    if (version := attributes.get("resume_version", 1)) not in range(1, RESUME_VERSION + 1):
        raise OutputError(path, f"has resume records of version {version!r}: update gpuclassify")
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        block = triple(attributes["block_shape"] if version == 2 else (1, *[attributes["block_side"]] * 2))
        return Chunking(block, block).block
    return None


def fits(path: Path, layout: Layout, chunking: Chunking) -> bool:
    """Whether a store has this output's blocks and, unless it has lost it, its array."""
    wanted = ome_zarr.array_metadata(layout, chunking, 0)
    return stored_block(path) == chunking.block and _read_json(path / "0/.zarray") in ({}, wanted)


def is_whole(path: Path, layout: Layout) -> bool:
    """Whether a store has all its arrays and, if it is complete, as many bytes of chunks as it ended with."""
    levels = count_levels(layout.grid.height, layout.grid.width)
    if not all(_read_json(path / f"{level}/.zarray") for level in range(levels)):
        return False
    size = _attributes(path).get("chunk_bytes")
    return (path / ".zgroup").exists() and (size is None or size == _chunk_bytes(path))


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if there is none. Where the system will not tell, that is an error."""
    with writing(path.parent, doing="read"):
        try:
            content = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
            return {}
    return content if isinstance(content, dict) else {}


def _attributes(path: Path) -> dict[str, Any]:
    return _read_json(path / ".zattrs")


def _write_skeleton(folder: Path, layout: Layout, chunking: Chunking) -> None:
    files: dict[str, dict[str, Any]] = {".zgroup": {"zarr_format": 2}}
    for level in range(chunking.levels):
        files[f"{level}/.zarray"] = ome_zarr.array_metadata(layout, chunking, level)
    deep = {"resume_version": 2, "block_shape": chunking.block}
    blocks = {"block_side": chunking.block[1]} if chunking.depth_axis is None else deep
    files[".zattrs"] = {"complete": False, **blocks, KEY: json.loads(describe(layout))}
    folder.mkdir()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_whole(folder / name, json.dumps(content, indent=1).encode())


def block_bytes(path: Path, layout: Layout, chunking: Chunking, block: Box) -> int:
    """The size of a block's chunks as they lie in a store now."""
    names = (
        name
        for level in range(chunking.block_levels)
        for _, _, name in ome_zarr.chunks_in(layout, chunking, level, at_level(block, level))
    )
    return sum(_size(path / name) for name in names)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _stated_size(chunk: Path) -> int:
    """The size that a chunk was written with, by Blosc's header, even if it has been cut off since. 0 if it is gone."""
    try:
        with chunk.open("rb", buffering=0) as file:
            header = file.read(16)
    except (FileNotFoundError, NotADirectoryError):
        return 0
    return int.from_bytes(header[12:], "little") if len(header) == 16 else 0


def _files(path: Path) -> Iterator[Path]:
    """Those of the levels. Other programs may add folders, such as `labels`."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for folder, folders, names in os.walk(path, onerror=fail):
        folders[:] = filter(str.isdigit, folders)
        yield from (Path(folder, name) for name in names)


def _chunk_bytes(path: Path) -> int:
    return sum(_size(file) for file in _files(path) if file.name.isdigit())


class ZarrSink:
    """A writer to the store that lies under a name now. It takes whole blocks, from any process."""

    def __init__(self, path: Path, layout: Layout, chunking: Chunking) -> None:
        self._path, self._layout, self._chunking = path, layout, chunking
        with writing(path, ValueError):
            self._held = HeldFolder(path)
            self.folder = self._held.path
            """Where to write to this store, and to no later one of its name."""
            self._attributes = _attributes(self.folder)
            self._levels = [self._open_level(level) for level in range(chunking.levels)]

    def _files_in(self, folder: Path) -> dict[str, Any]:
        locking = {"mode": "none"}  # Network file systems often have no locks.
        return {"driver": "file", "path": f"{folder}/", "file_io_sync": self._held.syncs, "file_io_locking": locking}

    def _open_level(self, level: int) -> Any:
        metadata = ome_zarr.array_metadata(self._layout, self._chunking, level)
        spec = {"driver": "zarr", "kvstore": self._files_in(self.folder / str(level)), "metadata": metadata}
        return _tensorstore().open(spec, open=True, assume_metadata=True).result()

    def check_name(self) -> None:
        """Raise `OutputError` if the store has gone from under its name."""
        if KEY not in self._attributes or _attributes(self._path).get(KEY) != self._attributes[KEY]:
            raise OutputError(self._path, "was removed or replaced while it was being written")

    def write(self, block: Box, pixels: np.ndarray | None) -> int:
        """Store (band, z, y, x), or zeros. They are on the disk when this returns their `block_bytes`."""
        shape, dtype = (len(self._layout.bands), *block.shape), self._layout.dtype
        if pixels is None:
            if not block_bytes(self.folder, self._layout, self._chunking, block):
                return 0
            pixels = np.zeros(shape, dtype)
        if not self._chunking.is_block(block) or pixels.shape != shape or pixels.dtype != dtype:
            raise ValueError(f"{pixels.dtype} {pixels.shape} at {block} does not fit blocks of {self._chunking.block}")
        self.check_name()
        pieces = block.split(self._chunking.piece)
        with writing(self._path, ValueError):
            return sum(self._write_levels(piece, pixels[:, *piece.within(block)]) for piece in pieces)

    def finish(self, confirm: Callable[[], None] = lambda: None) -> None:
        """Make it an image, once every block is in. `confirm` raises if one is not, after the chunks are measured."""
        self.check_name()
        with writing(self._path, ValueError):
            for level in range(self._chunking.block_levels, self._chunking.levels):
                self._fill_from_finer(level)
            size = _chunk_bytes(self.folder)
            confirm()
            image = ome_zarr.image_attributes(self._layout, self._chunking)
            attributes = self._attributes | image | {"complete": True, "chunk_bytes": size}
            files = _tensorstore().KvStore.open(self._files_in(self.folder)).result()
            files.write(".zattrs", json.dumps(attributes, indent=1)).result()
            if not self._held.syncs:
                sync_file(self.folder / ".zattrs")
        with contextlib.suppress(OSError):
            for file in _files(self.folder):
                if file.name.endswith(TEMPORARY_SUFFIX):  # A killed writer's.
                    file.unlink(missing_ok=True)

    def _view(self, level: int, box: Box) -> Any:
        """(band, z, y, x)."""
        array, places = self._levels[level], ome_zarr.places(self._layout, self._chunking, box.index)
        kept = [place for place in places if isinstance(place, str)]
        array = array[tuple(slice(None) if isinstance(place, str) else place for place in places)]
        array = array.transpose([kept.index(axis) for axis in "CZYX" if axis in kept])
        array = array[tuple(slice(None) if axis in kept else np.newaxis for axis in "CZYX")]
        return array[:, *box.within(self._chunking.whole(level))]

    def _write_levels(self, box: Box, pixels: np.ndarray) -> int:
        parts = [(0, box, pixels)]
        for level in range(1, self._chunking.block_levels):
            parts.append((level, at_level(box, level), ome_zarr.halve(parts[-1][2], self._layout.holds_classes)))
        return self._store(parts)

    def _store(self, parts: list[tuple[int, Box, np.ndarray]]) -> int:
        """Write whole chunks of some levels, and return their size. A chunk of zeros leaves no file."""
        _wait([self._view(level, box).write(pixels) for level, box, pixels in parts])
        total = 0
        for level, box, pixels in parts:
            for band, chunk, name in ome_zarr.chunks_in(self._layout, self._chunking, level, box):
                total += (size := _stated_size(self.folder / name))
                if not size and pixels[band][chunk.within(box)].any():
                    raise OutputError(self._path, "was changed while it was being written")
                if size and not self._held.syncs:  # The library syncs a file and its folder, or neither.
                    sync_file(self.folder / name)
        return total

    def _fill_from_finer(self, level: int) -> None:
        chunking = self._chunking
        loops = (side for axis, side in enumerate(self._layout.grid.stack) if axis != chunking.depth_axis)
        for index in np.ndindex(*loops):
            for chunk in replace(chunking.whole(level), index=index).split(chunking.chunk(level)):
                (z, y, x), (depth, rows, cols) = chunk.start, chunk.shape
                finer = Box((z, 2 * y, 2 * x), (depth, 2 * rows, 2 * cols), index).intersect(chunking.whole(level - 1))
                pixels = ome_zarr.halve(self._view(level - 1, finer).read().result(), self._layout.holds_classes)
                self._store([(level, chunk, pixels)])


def _wait(writes: list[Any]) -> None:
    """Raise the first failure, but only once no write is still under way."""
    failures = [failure for failure in (write.exception() for write in writes) if failure]
    if failures:
        raise failures[0]
