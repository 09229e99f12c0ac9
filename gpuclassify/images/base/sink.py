"""The interface of every output format: a layout that describes the output, and a sink that takes its tiles."""

import errno
import math
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from gpuclassify.errors import OutputError, UsageError
from gpuclassify.images.base.source import Grid
from gpuclassify.images.base.stored import Rectangle
from gpuclassify.storage.location import Location, Url

Values = Literal["probabilities", "measurements", "classes", "flags", "ids", "picture", "table", "features"]
"""What an output's pixels are. Measurements have no known range, and flags are a band of 0 and 1 for each class.

A table has the probabilities of patches, and features are their embeddings.
"""


class Backdrop(NamedTuple):
    """What a heat map is drawn over."""

    shape: tuple[int, ...]
    cell: float
    """The side of one of its pixels, in those of the input's finest level."""
    read_colours: Callable[[], np.ndarray]
    """Gives 8-bit (y, x, RGB)."""
    read_mask: Callable[[], np.ndarray | None]


@dataclass(frozen=True)
class Packing:
    """How pixels are stored, which changes none of them. Each field is the command-line option of the same name."""

    compress: bool = False
    chunks: tuple[int, ...] | None = None
    zarr_version: int = 2

    def __post_init__(self) -> None:
        sides = self.chunks or ()
        are_powers_of_two = all(side.bit_count() == 1 for side in sides)
        are_in_range = all(16 <= side <= 4096 for side in sides[-2:])
        if not (are_powers_of_two and are_in_range):
            raise UsageError("--chunks takes powers of two, along Y and X from 16 to 4096, such as 256 or 32x128x128")

    def plane_chunk(self, default: tuple[int, int]) -> tuple[int, int]:
        """A chunk's size along y and x. A single number serves for both."""
        sides = self.chunks or default
        if len(sides) == 1:
            return sides[0], sides[0]
        return sides[-2], sides[-1]

    def recorded(self, format: str) -> dict[str, Any]:
        """The settings that differ from this format's defaults, for the output's record."""
        settings: dict[str, Any] = {}
        if format == "ome-tiff":  # An ImageJ TIFF may have the same file name.
            settings["format"] = format
        if self.compress and format in ("tif", "h5"):
            settings["compress"] = self.compress
        if self.chunks:
            settings["chunks"] = "x".join(map(str, self.chunks))
        if self.zarr_version != Packing.zarr_version:
            settings["zarr_version"] = self.zarr_version
        return settings

    def check(self, format: str, is_3d: bool) -> None:
        """Raise `UsageError` for what the format cannot do."""
        if self.compress and format == "mrc":
            raise UsageError("MRC has no compression: leave out --compress, or choose another --format")
        if self.zarr_version != Packing.zarr_version and format != "zarr":
            raise UsageError("--zarr-version needs --format zarr")
        if not self.chunks:
            return

        if format not in ("zarr", "h5", "ome-tiff"):
            raise UsageError("--chunks needs --format zarr, h5 or ome-tiff")
        is_cube = is_3d and len(self.chunks) == 1
        sides = self.chunks * 3 if is_cube else self.chunks
        if math.prod(sides) > 2**24:
            raise UsageError(f"--chunks may hold at most {2**24:,} pixels, and N is a cube for a 3-D model")
        depth = math.prod(self.chunks[:-2])
        if depth > 1 and not (is_3d and format == "zarr"):
            raise UsageError("--chunks deeper than one plane need a 3-D model and --format zarr: give YxX")


@dataclass(frozen=True)
class Layout:
    """One output. Its axes are the grid's stack axes, band (dropped if there is one), y and x."""

    grid: Grid = field(hash=False)
    bands: tuple[str, ...]
    """A name for each class, rank or other band."""
    dtype: str
    record: dict[str, Any] = field(hash=False)
    """JSON data on how it was made, stored in the file."""
    content: str = "probabilities"
    """The product's name, which is the HDF5 dataset's too."""
    class_names: tuple[str, ...] = ()
    """The names of all the model's classes, by class number."""
    values: Values = "probabilities"
    packing: Packing = Packing()
    patch: Rectangle | None = None
    """Under `--patches`, the window of the result at position 0, 0."""
    backdrop: Backdrop | None = field(default=None, compare=False)
    """For a picture that is a heat map."""

    @property
    def shape(self) -> tuple[int, ...]:
        bands = (len(self.bands),) if len(self.bands) > 1 else ()
        return (*self.grid.stack, *bands, self.grid.height, self.grid.width)

    @property
    def axes(self) -> str:
        return self.grid.axes + ("CYX" if len(self.bands) > 1 else "YX")

    @property
    def pages(self) -> int:
        """The number of grey images in it: one for each band of each plane."""
        return math.prod(self.shape[:-2])

    @property
    def pixel_bytes(self) -> int:
        return len(self.bands) * np.dtype(self.dtype).itemsize

    @property
    def holds_classes(self) -> bool:
        """Whether the values are numbers of classes or objects, which must never be averaged."""
        return self.values not in ("probabilities", "measurements")

    @property
    def value_range(self) -> tuple[int, int] | None:
        """What a viewer should show, if that is known."""
        match self.values:
            case "probabilities":
                return 0, (1 if self.dtype == "float32" else int(np.iinfo(self.dtype).max))
            case "flags":
                return 0, 1
            case "classes":
                return 0, max(len(self.class_names) - 1, 1)
        return None

    def check_tile(self, plane: tuple[int, ...], top: int, left: int, tile: np.ndarray) -> None:
        """Refuse a tile that is out of place, which would silently land on other pixels."""
        grid = self.grid
        bands, rows, cols = tile.shape
        in_stack = all(0 <= index < size for index, size in zip(plane, grid.stack, strict=True))
        in_plane = 0 <= top <= grid.height - rows and 0 <= left <= grid.width - cols
        if not (in_stack and in_plane and bands == len(self.bands) and tile.dtype == self.dtype):
            place = f"{tile.dtype} {tile.shape} at {(*plane, top, left)}"
            raise ValueError(f"a tile of {place} does not fit {self.dtype} {self.shape}")


def check_one_band(path: Path, layout: Layout, format: str) -> None:
    if len(layout.bands) > 1:
        remedy = "choose one with --classes, or use" if layout.content == "probabilities" else "use"
        raise OutputError(path, f"{format} cannot hold {len(layout.bands)} classes: {remedy} --format tif, h5 or zarr")


def check_two_stack_axes(path: Location, layout: Layout, format: str) -> None:
    if stack_roles(layout.grid) is None:
        cause = f"{format} holds two stack axes, not the {layout.grid.axes} of this one"
        raise OutputError(path, f"{cause}: use --format h5")


def stack_roles(grid: Grid) -> dict[str, int] | None:
    """Which stack axis serves as T and which as Z, in that order, in formats that know no others.

    An axis of another kind takes a free role, Z first. None if there are more axes than roles.
    """
    axes = [axis for axis, size in enumerate(grid.stack) if size > 1 or len(grid.stack) <= 2]
    if len(axes) > 2:
        return None

    roles = {grid.axes[axis]: axis for axis in axes if grid.axes[axis] in "TZ"}
    free_roles = [role for role in "ZT" if role not in roles]
    other_axes = [axis for axis in reversed(axes) if axis not in roles.values()]
    roles.update(zip(free_roles, other_axes, strict=False))
    return dict(sorted(roles.items()))


def stack_sizes(grid: Grid) -> dict[str, int]:
    """The length of each axis that `stack_roles` gives a role."""
    roles = stack_roles(grid) or {}
    return {role: grid.stack[axis] for role, axis in roles.items()}


_WINDOWS_ERRORS = {
    2: errno.ENOENT,
    3: errno.ENOENT,
    4: errno.EMFILE,
    5: errno.EACCES,
    19: errno.EROFS,
    39: errno.ENOSPC,
    112: errno.ENOSPC,
    1295: errno.ENOSPC,
}
"""The `errno` for each of Windows' own error codes."""


def _error_number(error: BaseException | None) -> int | None:
    """The `errno` behind an error. tensorstore gives only text, and on Windows with that system's own number."""
    match = re.search(r"\[os_error_code='([0-9]+)'\]", str(error))
    if not match:
        return getattr(error, "errno", None)
    code = int(match[1])
    return _WINDOWS_ERRORS.get(code) if sys.platform == "win32" else code


@contextmanager
def writing(path: Location, *others: type[Exception], doing: str = "written") -> Iterator[None]:
    """Report the system's errors, and a library's `others`, as an `OutputError`."""
    kinds: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except kinds as error:
        number = _error_number(error)
        cause = os.strerror(number) if number and not isinstance(path, Url) else getattr(error, "strerror", None)
        raise OutputError(path, f"cannot be {doing}: {cause or error}", number) from error


def close_unwanted(file: IO[Any]) -> None:
    """Close a file whose content is no longer wanted. After a failed write, closing tries that write again."""
    with suppress(OSError):
        file.close()


class Sink(ABC):
    """An output being written. Threads may write different tiles at once, in any order."""

    @abstractmethod
    def write(self, plane: tuple[int, ...], top: int, left: int, tile: np.ndarray) -> None:
        """Store (band, y, x). Raises `OutputError`."""

    @abstractmethod
    def finish(self) -> None:
        """Complete the file and close it. Pixels never written are 0."""

    def accompany(self, final: Path) -> None:  # noqa: B027
        """Write anything that lies beside the finished file, which is about to get this name."""

    @abstractmethod
    def abandon(self) -> None:
        """Close without completing. It never raises."""
