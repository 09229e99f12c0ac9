"""One multiscale OME-Zarr image that many processes write, block by block.

A block is a square of one plane, in all bands. It covers whole chunks of the finest levels, and is written to all
of those at once, so every chunk has one writer and no locks are needed. `finish` makes the coarser levels, which
hold under 1% of the pixels, and only then adds the attributes by which viewers know an image.

Every file lands by rename, with contents that do not depend on who wrote it. Doing anything twice is harmless.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify.errors import OutputError, require
from gpuclassify.images.base.record import KEY, describe
from gpuclassify.images.base.sink import Layout, Sink, time_and_depth, writing
from gpuclassify.images.writers import ome_zarr
from gpuclassify.storage.atomic import write_whole

BLOCK_SIDE = 2048

CONTEXT = {"file_io_locking": {"mode": "none"}}
"""tensorstore's settings. Network file systems often have no locks."""

TEMPORARY_SUFFIX = ".__lock"
"""What tensorstore calls a file until it is whole."""

Plane = tuple[int, ...]


def _tensorstore() -> Any:
    return require("tensorstore", "zarr", "--format zarr")


def check(path: Path, layout: Layout) -> None:
    _tensorstore()
    if re.search("[\ud800-\udfff]", str(path.resolve())):
        raise OutputError(path, "the Zarr library takes only paths in UTF-8: rename it, or use --format tif or h5")
    if time_and_depth(layout.grid) is None:
        raise OutputError(
            path, f"OME-Zarr holds two stack axes, not the {layout.grid.axes} of this one: use --format h5"
        )


def create_store(path: Path, layout: Layout, staging: Path, block_side: int = BLOCK_SIDE) -> None:
    """Make an empty store, unless this very one is there. It is built at `staging`, an unused name beside it."""
    check(path, layout)
    if block_side < 2 ** (ome_zarr.BLOCK_LEVELS - 1) or block_side.bit_count() != 1:
        raise ValueError(f"blocks of {block_side} pixels cannot be halved for every level")
    if not _attributes(path):
        with writing(path):
            try:
                _write_skeleton(staging, layout, block_side)
                staging.rename(path)  # Only the first of several gets through: the others meet a full folder.
            except OSError:
                if not path.exists():
                    raise
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    stored = _attributes(path)
    same_arrays = _read_json(path / "0/.zarray") == ome_zarr.array_metadata(layout, 0, block_side)
    if not same_arrays or (stored.get(KEY), stored.get("block_side")) != (json.loads(describe(layout)), block_side):
        raise OutputError(path, "holds something other than this result: use --overwrite to replace it")


def is_complete(path: Path) -> bool:
    return _attributes(path).get("complete") is True


def read_document(path: Path) -> object:
    return json.dumps(_attributes(path).get(KEY))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _attributes(path: Path) -> dict[str, Any]:
    return _read_json(path / ".zattrs")


def _write_skeleton(folder: Path, layout: Layout, block_side: int) -> None:
    files: dict[str, dict[str, Any]] = {".zgroup": {"zarr_format": 2}}
    for level in range(len(ome_zarr.level_shapes(layout))):
        files[f"{level}/.zarray"] = ome_zarr.array_metadata(layout, level, block_side)
    files[".zattrs"] = {"complete": False, "block_side": block_side, KEY: json.loads(describe(layout))}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, json.dumps(content, indent=1).encode())


class ZarrSink(Sink):
    """A writer to a store that exists. It takes whole blocks, from any process."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout, self._attributes = path, layout, _attributes(path)
        if "block_side" not in self._attributes:
            raise OutputError(path, "is gone, or is no longer the result that was being written")
        self._side: int = self._attributes["block_side"]
        self._roles, self._shapes = time_and_depth(layout.grid) or {}, ome_zarr.level_shapes(layout)
        self._last_block_level = min(ome_zarr.BLOCK_LEVELS, len(self._shapes)) - 1
        with writing(path, ValueError):
            self._files = _tensorstore().KvStore.open(self._folder(path)).result()
            self._levels = [self._open_level(level) for level in range(len(self._shapes))]

    @staticmethod
    def _folder(path: Path) -> dict[str, Any]:
        return {"driver": "file", "path": f"{path.resolve()}/", **CONTEXT}

    def _open_level(self, level: int) -> Any:
        metadata = ome_zarr.array_metadata(self._layout, level, self._side)
        spec = {"driver": "zarr", "kvstore": self._folder(self._path / str(level)), "metadata": metadata}
        return _tensorstore().open(spec, open=True, assume_metadata=True).result()

    def write(self, plane: Plane, top: int, left: int, block: np.ndarray) -> None:
        """Store one block, which is on the disk when this returns."""
        self._layout.check_block(plane, top, left, block)
        side, (height, width) = self._side, self._shapes[0]
        if top % side or left % side or block.shape[1:] != (min(side, height - top), min(side, width - left)):
            raise ValueError(f"{block.shape[1:]} at {top, left} does not fit the store's blocks of {side}")
        with self._writing():
            self._write_levels(plane, top, left, block)

    def finish(self) -> None:
        if is_complete(self._path):
            return
        with self._writing():
            for level in range(self._last_block_level + 1, len(self._levels)):
                self._fill_from_finer(level)
            attributes = self._attributes | ome_zarr.image_attributes(self._layout) | {"complete": True}
            self._files.write(".zattrs", json.dumps(attributes, indent=1)).result()
        _remove_temporary_files(self._path)

    def abandon(self) -> None:
        """Nothing is held open."""

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with writing(self._path, ValueError):
                yield
        except OutputError:
            if not is_complete(self._path):  # Else a twin has finished, and has swept our temporary file away.
                raise

    def _region(self, level: int, plane: Plane, top: int, left: int, rows: int, cols: int) -> Any:
        """A (band, y, x) view of one level, clipped to its edges."""
        height, width = self._shapes[level]
        time, depth = ([plane[self._roles[role]]] if role in self._roles else [] for role in "TZ")
        bands = slice(None) if len(self._layout.bands) > 1 else np.newaxis
        return self._levels[level][*time, bands, *depth, top : min(top + rows, height), left : min(left + cols, width)]

    def _write_levels(self, plane: Plane, top: int, left: int, block: np.ndarray) -> None:
        writes = []
        for level in range(self._last_block_level + 1):
            if level:
                block = ome_zarr.halve(block, self._layout.holds_classes)
            writes.append(self._region(level, plane, top >> level, left >> level, *block.shape[1:]).write(block))
        _wait(writes)

    def _fill_from_finer(self, level: int) -> None:
        side, (height, width) = ome_zarr.CHUNK_SIDE, self._shapes[level]
        for plane in np.ndindex(self._layout.grid.stack):
            for top, left in itertools.product(range(0, height, side), range(0, width, side)):
                finer = self._region(level - 1, plane, 2 * top, 2 * left, 2 * side, 2 * side).read().result()
                chunk = ome_zarr.halve(finer, self._layout.holds_classes)
                self._region(level, plane, top, left, side, side).write(chunk).result()


def _wait(writes: list[Any]) -> None:
    """Raise the first failure, but only once no write is still under way."""
    failures = [failure for failure in (write.exception() for write in writes) if failure]
    if failures:
        raise failures[0]


def _remove_temporary_files(path: Path) -> None:
    """Remove the files that killed writers left."""
    for folder, _, names in os.walk(path):
        for name in names:
            if name.endswith(TEMPORARY_SUFFIX):
                with contextlib.suppress(OSError):
                    Path(folder, name).unlink()
