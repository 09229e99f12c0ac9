"""What every input format gives: planes that are read by region."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from gpuclassify.errors import UsageError
from gpuclassify.images.base.chunk_cache import ChunkCache
from gpuclassify.images.base.stored import UNKNOWN, Pyramid, Rectangle, Space
from gpuclassify.storage.location import Location

UNNAMED_AXES = UNKNOWN + "I"
"""The letters of stack axes of which a file says nothing. I is tifffile's, for a run of pages."""


@dataclass(frozen=True)
class Grid:
    """A stack of planes, and how far apart its samples are."""

    height: int
    width: int
    stack: tuple[int, ...] = ()
    axes: str = ""
    """A letter for each stack axis, in the file's order: T (time), Z (depth), or another for anything else."""
    spacing: dict[str, float] = field(default_factory=dict)
    """Micrometres along X, Y and Z, and seconds along T, for the axes whose file states a valid one."""
    origin: dict[str, float] = field(default_factory=dict)
    """Where the first sample lies along each axis, in samples: times the spacing, its position. 0 if left out."""
    model_spacing: dict[str, float] = field(default_factory=dict)
    """The spacing to resample by, where the model's own reader takes the file's otherwise. No result states it."""
    blank: tuple[Rectangle, ...] = ()
    """The parts of the input's planes that its file marks as no specimen. See also `Source.specimen`."""
    space: Space | None = None
    positions: tuple[range, ...] = ()
    """For a result, the input's positions that it has, along each axis of `shape`. Empty stands for all."""
    pyramid: Pyramid | None = None
    """For a level of a pyramid in a TIFF, a slide or OME-Zarr, and for an input that has been resampled."""

    @property
    def in_pyramid(self) -> Pyramid:
        """`pyramid`, or one of this level alone."""
        return self.pyramid or Pyramid((self.height, self.width))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stack, self.height, self.width

    @property
    def input_positions(self) -> tuple[range, ...]:
        return self.positions or tuple(map(range, self.shape))

    @property
    def depth_axis(self) -> int | None:
        """The stack axis that is depth: Z, or else the only one, if it is unnamed. Time and tiles never are."""
        if "Z" in self.axes:
            return self.axes.rindex("Z")
        long_axes = [axis for axis, size in enumerate(self.stack) if size > 1]
        if len(long_axes) == 1 and self.axes[long_axes[0]] in UNNAMED_AXES:
            return long_axes[0]
        return None


@dataclass(frozen=True)
class ReadOptions:
    """Which pixels of a file are meant. The fields up to `stack` are the command-line options of the same names."""

    dataset: str | None = None
    series: int | None = None
    channel: str | None = None
    axes: str | None = None
    invert: bool = False
    mask_dataset: str | None = None
    stack: bool = False
    reader: str | None = None
    """For an nnU-Net, the class with which it reads its images, such as SimpleITKIO. They are read alike here."""
    model_channels: int = 1
    colour_as_grey: bool = True
    """Whether colour is read as grey for a model of one channel. If not, it needs `channel`."""

    def __post_init__(self) -> None:
        """Check the values, and give each the one spelling under which a result records it."""
        if self.series is not None:
            if not isinstance(self.series, Integral) or self.series < 0:
                raise UsageError(f"--series {self.series!r} is not a number, 0 or more")
            object.__setattr__(self, "series", int(self.series))
        if self.channel is not None:
            parts = self.channel if isinstance(self.channel, list | tuple) else [self.channel]
            object.__setattr__(self, "channel", ",".join(map(str, parts)))
        if self.axes is not None:
            axes = str(self.axes).upper()
            are_distinct_letters = re.fullmatch("[A-Z]+", axes) and len(set(axes)) == len(axes)
            if not (are_distinct_letters and "Y" in axes and "X" in axes):
                raise UsageError(f"--axes {self.axes!r} needs a different letter for each axis, Y and X among them")
            object.__setattr__(self, "axes", axes)

    def at_level(self, pyramid: Pyramid, level: int) -> Self:
        """The options that read one level of the image's pyramid. A level's path tells its series too."""
        if len(pyramid.levels) == 1:
            return self
        return replace(self, dataset=pyramid.datasets[level], series=None if pyramid.paths else self.series)


class Source(ABC):
    """An open image, with brightness or labels as its values. Thread-safe."""

    path: Location
    files: tuple[Location, ...]
    """`path`, then any other file that holds some of its pixels. At a URL, those that describe it."""
    content: memoryview | None = None
    """All of the file at `path`, if that was read when it was opened."""
    grid: Grid
    channels: int
    dtype: np.dtype
    chunk: tuple[int, int]
    """The rows and columns that are decoded together: reading less costs as much."""
    chunk_planes: tuple[int, ...] = ()
    """The planes that are decoded together, along each stack axis."""
    chunk_cache: ChunkCache | None = None
    """The cache of its decoded chunks. None if reading again costs no more than a copy."""
    notices: tuple[str, ...] = ()
    """Conversions and guesses that the user should hear of."""
    recorded: Mapping[str, Any] = {}
    """Settings for a result's record, where its pixels differ from those that earlier releases read of this file."""

    @property
    def specimen(self) -> "Source | None":
        """A mask that is 0 where the file marks pixels as no specimen, or None if it marks none.

        It is closed with its image. To tell, an alpha channel is decoded. Raises `ImageError`.
        """
        return None

    @abstractmethod
    def read(self, plane: tuple[int | slice, ...], rows: slice, cols: slice) -> np.ndarray:
        """(channel, y, x) of one plane, in native byte order, and maybe read-only. Raises `ImageError`.

        One entry of `plane` may be a slice of consecutive planes, which are read at once, as (channel, z, y, x).
        """

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class DerivedSource(Source):
    """Another source's pixels on a grid of its own. It has that one's files, channels and chunks."""

    def __init__(self, original: Source, grid: Grid) -> None:
        self.original = original
        self.grid = grid
        self.path = original.path
        self.files = original.files
        self.content = original.content
        self.channels = original.channels
        self.dtype = original.dtype
        self.chunk = original.chunk
        self.chunk_planes = original.chunk_planes
        self.chunk_cache = original.chunk_cache
        self.notices = original.notices
        self.recorded = original.recorded

    def close(self) -> None:
        self.original.close()
