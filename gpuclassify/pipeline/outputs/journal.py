"""Which blocks of an incomplete store are done. Chunk files cannot tell: a chunk of zeros leaves none.

Each writer appends to a file of its own, which needs no lock on any file system. A block is listed after its data
are on disk. The brackets keep a number that was cut short from being read as another.
"""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from gpuclassify.storage.atomic import process_name, write_whole

FOLDER = ".progress"


class Journal:
    """The resume records of one store."""

    def __init__(self, store: Path) -> None:
        self._folder = store / FOLDER
        self._file: IO[bytes] | None = None

    def done(self, blocks: int) -> np.ndarray:
        """Whether each block has been written, by any process."""
        done = np.zeros(blocks, bool)
        with suppress(FileNotFoundError):  # Another job has finished the store and removed the lists.
            for path in self._folder.glob("*.blocks"):
                numbers = np.array(re.findall(rb"\[([0-9]{1,18})\]", path.read_bytes()), "S18").astype(np.int64)
                done[numbers[numbers < blocks]] = True
        return done

    def open(self) -> None:
        """Call this before writing blocks. The list then stays with this very store, even if another takes its name."""
        self._folder.mkdir(exist_ok=True)
        self._file = (self._folder / f"{process_name()}.blocks").open("ab", buffering=0)

    def add(self, block: int) -> None:
        assert self._file is not None
        self._file.write(b"[%d]\n" % block)

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    def recall_range(self, plane: tuple[int, ...]) -> tuple[float, float] | None:
        """A plane's percentiles, if any process has measured them: that takes a pass over the whole plane."""
        try:
            low, high = json.loads(self._range_file(plane).read_bytes())
        except (OSError, ValueError):
            return None
        return low, high

    def keep_range(self, plane: tuple[int, ...], found: tuple[float, float]) -> None:
        with suppress(OSError):  # It only saves time.
            write_whole(self._range_file(plane), json.dumps(found).encode())

    def _range_file(self, plane: tuple[int, ...]) -> Path:
        return self._folder / ("-".join(map(str, ("plane", *plane))) + ".range")

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
