"""Files of one plane each as one volume. Few of them are open at a time."""

import math
import re
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import numpy as np

from gpuclassify.images.base.axes import choose_axes
from gpuclassify.images.base.sandboxed_source import SandboxedSource
from gpuclassify.images.base.stored import (
    UNKNOWN,
    Header,
    Index,
    Stored,
    Unreadable,
    explain,
    format_shape,
    gather,
)
from gpuclassify.images.base.whole import WholePicture
from gpuclassify.storage.location import Location

MAX_OPEN = 64
MAX_SANDBOXES = 2
WHOLE_NUMBER = "([0-9]+)"
DECIMAL_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
SPACING_TOLERANCE = 0.01
"""The fraction by which slices may differ in their pixel size."""


class Slices(Stored):
    """A stack whose first axis, Z, counts files. Their names and all their headers are checked when it is made."""

    def __init__(
        self, files: Sequence[Path], open_slice: Callable[[Path, ExitStack], Stored], opened: ExitStack
    ) -> None:
        files, notices = _in_order(files)
        self._files = files
        self._open_slice = open_slice
        self._lock = threading.Lock()
        self._open: OrderedDict[int, _OpenSlice] = OrderedDict()
        """The open slices by number. The most recently used comes last."""
        self._max_open = MAX_OPEN
        opened.callback(self._close_beyond, 0)

        headers = [self._survey(file) for file in files]
        _check_alike(files, headers)

        slice_notices = []
        all_files: list[Location] = list(files)
        for header in headers:
            slice_notices += header.notices
            all_files += header.other_files

        first = headers[0]
        chunks = max((header.chunks or () for header in headers), key=math.prod)
        self.header = replace(
            first,
            shape=(len(files), *first.shape),
            axes=f"Z{first.axes}",
            full_shapes=(),
            chunks=(1, *chunks) if chunks else None,
            spacing={axis: step for axis, step in first.spacing.items() if axis in "YX"},
            origin={},
            space=None,
            lossy=any(header.lossy for header in headers),
            notices=notices + list(dict.fromkeys(slice_notices)),
            other_files=tuple(dict.fromkeys(all_files)),
        )

        if any(header.blank != first.blank for header in headers):
            self.header.blank = ()
            self.header.gaps = _blank_as_gaps(headers)

        for file, header in zip(files, headers, strict=True):
            if any(_differs(header.spacing.get(axis), step) for axis, step in self.header.spacing.items()):
                self.header.spacing = {}
                self.header.recorded = {"reading": "slices of several pixel sizes have none"}
                self.header.notices.append(f"{file.name!r} and the first slice differ in pixel size, so it has none")
                break

    def _survey(self, file: Path) -> Header:
        """A slice's header, with its axes. Lowers the limit on open slices if this one is costly to keep open."""
        with _naming_errors(file), ExitStack() as opened:
            stored = self._open_slice(file, opened)
            if stored.header.gaps is not None:
                raise Unreadable("it is a virtual dataset with gaps, which cannot be a slice: give it by itself")
            header = replace(stored.header, notices=list(stored.header.notices))
            if header.axes is None and sum(side > 1 for side in header.shape) <= 2:
                header.axes = choose_axes(header, None, 1)
            header.axes = re.sub("[^YXCS]", UNKNOWN, header.axes or UNKNOWN * len(header.shape))
            if any(side > 1 for axis, side in zip(header.axes, header.shape, strict=True) if axis == UNKNOWN):
                raise Unreadable(f"it is a stack of {format_shape(header.shape)} itself, which needs no --stack")

        if isinstance(stored, SandboxedSource):
            self._max_open = min(self._max_open, MAX_SANDBOXES)
        elif isinstance(stored, WholePicture):  # It would keep a second copy of what the chunk cache has.
            self._max_open = 0
        return header

    def read(self, index: Index) -> np.ndarray:
        return gather(index, 1, self.header.dtype, self._read_slice)

    def _read_slice(self, position: tuple[int, ...], part: Index) -> np.ndarray:
        (number,) = position
        file = self._files[number]
        with self._lock:
            entry = self._open.setdefault(number, _OpenSlice())
            self._open.move_to_end(number)
            entry.readers += 1

        try:
            with _naming_errors(file):
                with entry.lock:
                    if entry.stored is None:
                        entry.stored = self._open_slice(file, entry.opened)
                    stored = entry.stored
                if stored.header.shape != self.header.shape[1:]:
                    raise Unreadable("it was changed during the run")
                return stored.read(part)
        finally:
            with self._lock:
                entry.readers -= 1
            self._close_beyond(self._max_open)

    def _close_beyond(self, count: int) -> None:
        """Close the least recently used slices that nobody is reading, down to `count` open ones."""
        with self._lock:
            idle = [number for number, entry in self._open.items() if not entry.readers]
            excess = max(len(self._open) - count, 0)
            surplus = [self._open.pop(number) for number in idle[:excess]]
        for entry in surplus:
            entry.opened.close()


class _OpenSlice:
    """A slice that its first reader opens."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.opened = ExitStack()
        self.readers = 0
        self.stored: Stored | None = None


@contextmanager
def _naming_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise every kind of exception on a damaged file.
        raise Unreadable(f"the slice {file.name!r}: {explain(error)}") from error


def _blank_as_gaps(headers: Sequence[Header]) -> np.ndarray:
    """The stack's `Header.gaps`, from the parts of each slice that hold no specimen."""
    boxes = []
    for number, header in enumerate(headers):
        assert header.axes is not None
        for part in header.blank:
            in_plane = {"Y": (part.top, part.bottom), "X": (part.left, part.right)}
            spans = [in_plane.get(axis, (0, side)) for axis, side in zip(header.axes, header.shape, strict=True)]
            boxes.append([(number, number + 1), *spans])
    return np.array(boxes).swapaxes(1, 2)


def _differs(step: float | None, first_step: float) -> bool:
    return step is not None and not math.isclose(step, first_step, rel_tol=SPACING_TOLERANCE)


def _in_order(files: Sequence[Path]) -> tuple[Sequence[Path], list[str]]:
    """The slices by their numbers, and any notices. A point parts two numbers, unless only decimals count evenly."""
    try:
        return files, _check_numbers([file.name for file in files], WHOLE_NUMBER)
    except Unreadable:
        if not any(re.search(r"[0-9]\.[0-9]", file.stem) for file in files):
            raise
    files = sorted(files, key=lambda file: list(map(Decimal, re.findall(DECIMAL_NUMBER, file.stem))))
    return files, _check_numbers([file.name for file in files], DECIMAL_NUMBER)


def _check_numbers(names: Sequence[str], number_pattern: str) -> list[str]:
    """The names must differ in nothing but numbers, of which the first to vary counts evenly. Returns notices."""
    if len(names) == 1:
        return []

    # Each stem is split into text and numbers in turn.
    split_stems = [re.split(number_pattern, name.casefold().rpartition(".")[0]) for name in names]
    if all(len(parts) == 1 for parts in split_stems):
        return ["its slices have no numbers, and are taken in the order of their names"]

    patterns = [tuple(parts[::2]) for parts in split_stems]
    usual = Counter(patterns).most_common(1)[0][0]
    example = names[patterns.index(usual)]
    for name, pattern in zip(names, patterns, strict=True):
        if pattern != usual:
            raise Unreadable(f"{name!r} is not named like the slice {example!r}: move it out of the folder")

    numbers_by_name = [list(map(Decimal, parts[1::2])) for parts in split_stems]
    varying = [column for column in zip(*numbers_by_name, strict=True) if len(set(column)) > 1]
    return _check_steps(names, varying[0] if varying else [Decimal(0)] * len(names))


def _check_steps(names: Sequence[str], numbers: Sequence[Decimal]) -> list[str]:
    """Refuse slices whose numbers repeat or have a gap. Returns notices."""
    step = min(after - before for before, after in pairwise(numbers))
    for (before, low), (after, high) in pairwise(zip(names, numbers, strict=True)):
        if low == high:
            raise Unreadable(f"{before!r} and {after!r} are both slice {low}: keep one volume in each folder")
        if step and high - low != step:
            lost = f"slice {low + step} is" if high - low <= 2 * step else f"slices {low + step} to {high - step} are"
            raise Unreadable(f"{lost} missing, between {before!r} and {after!r}")
    return [f"its slices are numbered in steps of {step}"] if step != 1 else []


def _check_alike(files: Sequence[Path], headers: Sequence[Header]) -> None:
    """Refuse slices that differ in shape, type or colours. The odd one out is named, even if it is the first."""
    kinds = [(f"{format_shape(header.shape)} of {header.dtype.name}", _interpretation(header)) for header in headers]
    usual = Counter(kinds).most_common(1)[0][0]
    example = files[kinds.index(usual)].name
    for file, kind in zip(files, kinds, strict=True):
        if kind[0] != usual[0]:
            raise Unreadable(f"the slice {file.name!r} is {kind[0]}, but {example!r} is {usual[0]}")
        if kind != usual:
            raise Unreadable(f"the slice {file.name!r} has other colours, bits or orientation than {example!r}")


def _interpretation(header: Header) -> tuple[object, ...]:
    """What a header says of how its values are to be understood."""
    palette = None if header.palette is None else header.palette.tobytes()
    return (
        header.axes,
        header.rgb,
        header.alpha,
        header.transparent,
        header.bits,
        header.min_is_white,
        header.orientation,
        palette,
    )
