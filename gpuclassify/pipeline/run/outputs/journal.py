"""Which blocks of an incomplete store are done. Chunk files cannot tell: a chunk of zeros leaves none.

Each writer appends to a file of its own, which needs no lock on any file system. A block is listed after its data
are on disk, as `[NUMBER] BYTES;`. The marks keep a number that was cut short from being read as another. The bytes,
by which a lost chunk shows, may be missing.

Nothing can be appended on a server. There each block is an empty object, `NUMBER-FILES.block`, and one listing
reads them all.
"""

import json
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpuclassify.storage.atomic import Temporary, process_name
from gpuclassify.storage.folder import RemoteFolder
from gpuclassify.storage.location import Location, Url

FOLDER = ".progress"
_ENTRY = re.compile(rb"\[([0-9]{1,18})\](?: ([0-9]{1,18});)?")
_OBJECT = re.compile(r"([0-9]{1,18})-([0-9]{1,18})\.block")


class Journal(ABC):
    """The resume records of one store."""

    def __init__(self, check_input: Callable[[], None]) -> None:
        """Nothing is recorded unless `check_input` passes."""
        self._check_input = check_input

    @abstractmethod
    def _entries(self) -> np.ndarray:
        """Rows of a block's number and the weight of its files, or -1 for that."""

    @abstractmethod
    def _read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def _write(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def add(self, block: int, weight: int) -> None:
        """Record a block as done, with the weight of its files. Its data must be on disk already."""

    @abstractmethod
    def remove(self) -> None:
        """Delete all the records. It never raises."""

    def open(self) -> None:  # noqa: B027
        """Get ready for `add`. Call this before writing blocks."""

    def close(self) -> None:  # noqa: B027
        """Let go of what `open` took. It never raises."""

    def listed(self, blocks: int) -> np.ndarray:
        """Whether each block has been written, by any process."""
        return np.isin(np.arange(blocks), self._entries()[:, 0])

    def intact(self, wanted: np.ndarray, measure: Callable[[int], int]) -> np.ndarray:
        """Whether each block is a wanted one that has been written, and still weighs as much."""
        intact = np.zeros_like(wanted)
        for number, weight in self._entries():
            if number < len(wanted) and wanted[number] and not intact[number]:
                intact[number] = weight < 0 or weight == measure(int(number))
        return intact

    def load_statistics(self, name: str) -> Any:
        """What any process has measured, or None. To measure takes a pass over a whole plane or volume."""
        return self._recall(f"{name}.statistics")

    def save_statistics(self, name: str, statistics: Any) -> None:
        self._keep(f"{name}.statistics", statistics)

    def load_range(self, plane: tuple[int, ...]) -> tuple[float, float] | None:
        """A plane's percentiles, as version 1 keeps them."""
        match self._recall(_range_file(plane)):
            case [int() | float() as low, int() | float() as high]:
                return low, high
        return None

    def save_range(self, plane: tuple[int, ...], percentiles: tuple[float, float]) -> None:
        self._keep(_range_file(plane), percentiles)

    def load_seams(self, block: int) -> Any:
        """What a block of objects has left for its neighbours, or None."""
        return self._recall(f"{block}.seams")

    def save_seams(self, block: int, seams: Any) -> None:
        self._write(f"{block}.seams", json.dumps(seams).encode())

    def _recall(self, name: str) -> Any:
        try:
            return json.loads(self._read(name) or b"null")
        except (OSError, ValueError, RecursionError):
            return None

    def _keep(self, name: str, value: Any) -> None:
        self._check_input()
        with suppress(OSError):  # It only saves time.
            self._write(name, json.dumps(value).encode())


class _LocalJournal(Journal):
    def __init__(self, store: Path, check_input: Callable[[], None]) -> None:
        super().__init__(check_input)
        self._folder = store / FOLDER
        self._file: IO[bytes] | None = None

    def _entries(self) -> np.ndarray:
        matches = []
        with suppress(FileNotFoundError):  # Another job has finished the store and removed the lists.
            for path in self._folder.iterdir():
                if path.suffix == ".blocks":
                    matches += _ENTRY.findall(path.read_bytes())

        entries = np.array(matches, "S18").reshape(-1, 2)
        entries[entries == b""] = b"-1"  # The weight is missing.
        return entries.astype(np.int64)

    def _read(self, name: str) -> bytes:
        return (self._folder / name).read_bytes()

    def _write(self, name: str, content: bytes) -> None:
        with Temporary(self._folder / name) as temporary:  # Not synced: what a power cut spoils is measured again.
            temporary.path.write_bytes(content)
            temporary.path.replace(temporary.final)

    def open(self) -> None:
        """Open this process's list. It stays with this very store, even if another takes its name."""
        self._folder.mkdir(exist_ok=True)
        self._file = (self._folder / f"{process_name()}.blocks").open("ab", buffering=0)

    def add(self, block: int, weight: int) -> None:
        assert self._file is not None
        self._check_input()
        entry = b"[%d] %d;\n" % (block, weight)
        while entry:  # On a full disk a write may stop short, and only the next one fails.
            entry = entry[self._file.write(entry) :]

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class _RemoteJournal(Journal):
    def __init__(self, store: Url, check_input: Callable[[], None]) -> None:
        super().__init__(check_input)
        self._folder = RemoteFolder(store / FOLDER)

    def _entries(self) -> np.ndarray:
        matches = filter(None, map(_OBJECT.fullmatch, self._folder.names()))
        return np.array([entry.groups() for entry in matches], np.int64).reshape(-1, 2)

    def _read(self, name: str) -> bytes | None:
        return self._folder.read(name)[0]

    def _write(self, name: str, content: bytes) -> None:
        self._folder.write({name: content})

    def add(self, block: int, weight: int) -> None:
        self._check_input()
        self._write(f"{block}-{weight}.block", b"")

    def remove(self) -> None:
        with suppress(OSError):
            self._folder.remove(self._folder.names())


def open_journal(store: Location, check_input: Callable[[], None] = lambda: None) -> Journal:
    return _RemoteJournal(store, check_input) if isinstance(store, Url) else _LocalJournal(store, check_input)


def _range_file(plane: tuple[int, ...]) -> str:
    return "-".join(map(str, ("plane", *plane))) + ".range"
