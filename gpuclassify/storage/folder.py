"""A folder of many small files, on a disk or on a server. Each file lands whole. Methods raise `OSError`."""

import functools
import io
import json
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpuclassify.errors import GpuClassifyError, require
from gpuclassify.storage.atomic import sync, sync_file
from gpuclassify.storage.location import Location, Url, failure, kvstore

TEMPORARY_SUFFIX = ".__lock"
"""What tensorstore calls a local file until it is whole."""
MAX_REMOVALS_AT_ONCE = 1000


def tensorstore() -> Any:
    return require("tensorstore", "zarr", "--format zarr")


class Folder(ABC):
    """A folder whose files have relative names, with `/`. A file's *weight* shows its loss without reading it."""

    path: Location
    unit: str
    """The unit of weights: `bytes`, or `files` on a server, which lists no sizes and cuts nothing off."""
    threads: int
    """The fewest threads to work on the folder with, if each waits for one file at a time."""

    @property
    @abstractmethod
    def keys(self) -> Any:
        """The folder as tensorstore's key-value store. Use it within `translating`."""

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Turn tensorstore's errors into `OSError`. Those of a disk pass as they are, since they hold its `errno`."""
        yield

    @abstractmethod
    def read(self, *names: str) -> list[bytes | None]:
        """The content of each file, or None for one that is not there."""

    def write(self, files: Mapping[str, bytes | None]) -> int:
        """Store files durably, remove those that are None, and return the weight of what was stored."""
        with self.translating():
            wait([self.keys.write(name, content) for name, content in files.items()])
        sizes = [len(content) for content in files.values() if content is not None]
        return sum(sizes) if self.unit == "bytes" else len(sizes)

    @abstractmethod
    def names(self, subfolder: str = "") -> Iterable[str]:
        """The names of all files below a subfolder, at any depth."""

    @abstractmethod
    def scales(self) -> Callable[[str], int]:
        """A function that gives a file's weight, or 0. On a server it knows only the files of its first call's time."""


class LocalFolder(Folder):
    path: Path
    unit = "bytes"
    threads = 1

    def __init__(self, path: Path) -> None:
        self.path = path
        self._can_sync_folders = True

    def hold(self) -> None:
        """Hold the folder open. On Linux `path` then leads to this very folder, even after another takes its name."""
        self.path = self.path.resolve()
        if sys.platform != "win32":
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            # Not closed while anyone can use `path`, which would then lead to whatever got the number next.
            weakref.finalize(self, os.close, descriptor).atexit = False
            self._can_sync_folders = sync(descriptor)  # Some file systems refuse to sync a folder.
            descriptor_path = Path(f"/proc/self/fd/{descriptor}")
            if descriptor_path.is_dir():
                self.path = descriptor_path

    @functools.cached_property
    def keys(self) -> Any:
        locking = {"mode": "none"}  # Network file systems often have no locks.
        spec = {
            "driver": "file",
            "path": f"{self.path}/",
            "file_io_sync": self._can_sync_folders,
            "file_io_locking": locking,
        }
        return tensorstore().KvStore.open(spec).result()

    def read(self, *names: str) -> list[bytes | None]:
        def content(name: str) -> bytes | None:
            absent = FileNotFoundError, NotADirectoryError, IsADirectoryError
            with suppress(*absent), io.FileIO(f"{self.path}/{name}") as file:
                return file.readall()
            return None

        return list(map(content, names))

    def write(self, files: Mapping[str, bytes | None]) -> int:
        files = {name: data for name, data in files.items() if data is not None or (self.path / name).exists()}
        weight = super().write(files)
        for name, content in files.items():
            # The library syncs a file and its folder, or neither.
            if content is not None and not self._can_sync_folders:
                sync_file(self.path / name)
        return weight

    def names(self, subfolder: str = "") -> Iterator[str]:
        folders = [f"{subfolder}/" if subfolder else ""]
        while folders:  # With plain strings and no call to `stat`, since a store has thousands of folders.
            folder = folders.pop()
            with suppress(FileNotFoundError), os.scandir(f"{self.path}/{folder}") as entries:
                for entry in list(entries):
                    if not entry.is_dir():
                        yield folder + entry.name
                    elif not entry.is_symlink():
                        folders.append(f"{folder}{entry.name}/")

    def scales(self) -> Callable[[str], int]:
        def size(name: str) -> int:
            try:
                return os.stat(f"{self.path}/{name}").st_size  # noqa: PTH116 (several times as fast)
            except (FileNotFoundError, NotADirectoryError):
                return 0

        return size


class RemoteFolder(Folder):
    path: Url
    unit = "files"
    threads = 8

    def __init__(self, path: Url) -> None:
        self.path = path

    @functools.cached_property
    def keys(self) -> Any:
        spec = kvstore(self.path)
        prefix = spec.pop("path")
        credentials = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_")))
        return _bucket(json.dumps(spec), credentials) / prefix

    @contextmanager
    def translating(self) -> Iterator[None]:
        tensorstore()
        try:
            yield
        except (MemoryError, GpuClassifyError):
            raise
        except Exception as error:  # tensorstore's kinds of exception follow the server's status.
            raise failure(error) from None

    def read(self, *names: str) -> list[bytes | None]:
        with self.translating():
            answers = wait([self.keys.read(name) for name in names])
            return [answer.value if answer.state == "value" else None for answer in answers]

    def names(self, subfolder: str = "") -> list[str]:
        prefix = f"{subfolder}/" if subfolder else ""
        with self.translating():
            return [prefix + os.fsdecode(key) for key in (self.keys / prefix).list().result()]

    def scales(self) -> Callable[[str], int]:
        listing = functools.cache(lambda: frozenset(self.names()))
        return lambda name: int(name in listing())

    def remove(self, names: list[str], meanwhile: Callable[[], object] = lambda: None) -> None:
        """Remove files in batches, and call `meanwhile` after each batch."""
        for first in range(0, len(names), MAX_REMOVALS_AT_ONCE):
            self.write(dict.fromkeys(names[first : first + MAX_REMOVALS_AT_ONCE]))
            meanwhile()


@functools.lru_cache(8)
def _bucket(spec: str, credentials: object) -> Any:
    """Open a bucket. It is cached while the credentials stay, since each opening asks for the region and the keys."""
    return tensorstore().KvStore.open(json.loads(spec)).result()


def open_folder(path: Location) -> Folder:
    return RemoteFolder(path) if isinstance(path, Url) else LocalFolder(path)


def wait(futures: list[Any]) -> list[Any]:
    """The results of tensorstore's futures. A failure is raised only once none is still under way."""
    for future in futures:
        future.exception()
    return [future.result() for future in futures]
