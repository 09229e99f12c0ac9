"""A stored array as the planes that a viewer shows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

import numpy as np

from gpuclassify.errors import ImageError
from gpuclassify.images.base.channels import Brightness, Component
from gpuclassify.images.base.chunk_cache import IMAGE_SLAB_FRACTION, LABELS_SLAB_FRACTION, ChunkCache
from gpuclassify.images.base.labels import LabelValues
from gpuclassify.images.base.raw import GAP_BYTES
from gpuclassify.images.base.source import Grid, Source
from gpuclassify.images.base.specimen import OutsideGaps, SpecimenMask
from gpuclassify.images.base.stored import (
    MAX_PLANES,
    PART_PIXELS,
    Header,
    Rectangle,
    Stored,
    Unreadable,
    explain,
)
from gpuclassify.images.base.whole import WholePicture
from gpuclassify.storage.location import Location

ORIENTATIONS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
"""By orientation tag: whether stored rows are shown as columns, whether they run backwards, and whether columns do."""
USUAL_TILE = 2048, 2048
RAW_RUN_PIXELS = 4096
"""How many unencoded pixels in a row cost about as much to read as one."""
MAX_ALPHA_SEARCHED = 2**27
"""The most pixels that are searched for a transparent one. A larger image with alpha is taken to have some."""


@contextmanager
def as_image_error(path: Location) -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except Exception as error:  # The libraries raise every kind of exception on a damaged file.
        raise ImageError(path, explain(error)) from error


def _raw_chunks(stored: Stored, axes: str) -> list[int]:
    """What is best read together of unencoded pixels: a run along the fastest axis, with any faster components."""
    shape = stored.header.shape
    chunks = [1] * len(shape)
    run_bytes = stored.header.dtype.itemsize
    fastest_first = range(len(shape)) if stored.is_reversed else reversed(range(len(shape)))
    for axis in fastest_first:
        if axes[axis] in "YX":
            spans_planes = any(side > 1 for letter, side in zip(axes, chunks, strict=True) if letter not in "CS")
            # Shorter gaps would be read too.
            chunks[axis] = math.ceil(4 * GAP_BYTES / run_bytes) if spans_planes else RAW_RUN_PIXELS
            break
        chunks[axis] = min(shape[axis], RAW_RUN_PIXELS)
        run_bytes *= chunks[axis]
    return chunks


def _along_shown_axes(stated: dict[str, float], header: Header, axes: str, shown: dict[str, str]) -> dict[str, float]:
    """A header's spacing or origin, by the axes as they are shown. It does not hold for one that `--axes` has moved.

    `shown` gives the stored axis's letter for each shown one.
    """
    file_axes = header.axes or axes
    return {
        shown_letter: stated[letter]
        for shown_letter, letter in shown.items()
        if letter in stated and file_axes.find(letter) == axes.find(letter)
    }


class Planes(Source):
    """A stored array as the planes that a viewer shows. `converter` makes their values from its components."""

    def __init__(
        self, path: Location, stored: Stored, axes: str, converter: Brightness | LabelValues, opened: ExitStack
    ) -> None:
        header = stored.header
        self._stored = stored
        self._axes = axes
        self._converter = converter

        shape = header.shape
        self._stack_axes = [axis for axis, letter in enumerate(axes) if letter not in "YXCS" and shape[axis] > 1]
        planes = math.prod(shape[axis] for axis in self._stack_axes)
        if planes > MAX_PLANES:
            raise Unreadable(f"the header claims {planes:,} planes, past the limit of {MAX_PLANES:,}")

        self._is_transposed, *self._backwards = ORIENTATIONS.get(header.orientation, (False, False, False))
        if header.orientation in ORIENTATIONS:
            header.notices.append(
                f"it is turned as its orientation tag ({header.orientation}) says, and so is the result"
            )
        y, x = map(axes.index, "XY" if self._is_transposed else "YX")
        self.grid = self._shown_grid(y, x)

        chunks = header.chunks or _raw_chunks(stored, axes)
        decodes_chunks = header.chunks and not isinstance(stored, WholePicture)
        chunks_span_planes = any(chunks[axis] > 1 for axis in self._stack_axes)
        if decodes_chunks or chunks_span_planes:
            self._add_cache(chunks, (y, x), opened)

        self.path = path
        self.files = (path, *header.other_files)
        self.notices = tuple(header.notices)
        self.recorded = header.recorded
        self.channels = converter.channels
        self.dtype = converter.dtype
        self.chunk = min(chunks[y], shape[y]), min(chunks[x], shape[x])
        self.chunk_planes = tuple(min(chunks[axis], shape[axis]) for axis in self._stack_axes)
        self._opened = opened.pop_all()

    def _shown_grid(self, y: int, x: int) -> Grid:
        """The grid, if these stored axes are shown as Y and X."""
        header = self._stored.header
        axes = self._axes
        stack = tuple(header.shape[axis] for axis in self._stack_axes)
        letters = "".join(axes[axis] for axis in self._stack_axes)
        shown = {"Y": axes[y], "X": axes[x]} | {letter: letter for letter in letters}
        origin = {} if header.orientation in ORIENTATIONS else header.origin

        # What the file says of its planes or its volume holds only while `--axes` leaves them as they are.
        keeps_plane = all((header.axes or axes).find(letter) == axes.find(letter) for letter in "YX")
        keeps_volume = keeps_plane and ("Z" in letters) == (header.space is not None and header.space.sides[0] > 1)
        is_turned = header.space is not None and header.space.directions != header.space.stored_directions
        blank = header.blank if keeps_plane and isinstance(self._converter, Brightness) else ()
        pyramid = header.pyramid if keeps_plane else None
        if pyramid and self._is_transposed:
            pyramid = pyramid._replace(finest=pyramid.finest[::-1])

        return Grid(
            header.shape[y],
            header.shape[x],
            stack,
            letters,
            spacing=_along_shown_axes(header.spacing, header, axes, shown),
            origin=_along_shown_axes(origin, header, axes, shown),
            model_spacing=_along_shown_axes(header.model_spacing, header, axes, shown),
            blank=tuple(map(self._as_shown, blank)),
            space=header.space if keeps_volume or is_turned else None,
            pyramid=pyramid,
        )

    def _as_shown(self, stored: Rectangle) -> Rectangle:
        shape = self._stored.header.shape
        top, left, bottom, right = stored
        if self._backwards[0]:
            height = shape[self._axes.index("Y")]
            top, bottom = height - bottom, height - top
        if self._backwards[1]:
            width = shape[self._axes.index("X")]
            left, right = width - right, width - left
        return Rectangle(left, top, right, bottom) if self._is_transposed else Rectangle(top, left, bottom, right)

    @cached_property
    def specimen(self) -> Source | None:
        if self._stored.header.gaps is not None:
            return self._outside_gaps(self._stored.header.gaps)
        if self._has_transparency():
            return SpecimenMask(self, self._read_alpha)
        return SpecimenMask(self) if self.grid.blank else None

    def _outside_gaps(self, gaps: np.ndarray) -> Source | None:
        """A mask of the pixels that no channel in use lacks."""
        shape = list(self._stored.header.shape)
        channels, samples, _ = zip(*self._converter.components, strict=True)
        for letter, positions in (("C", channels), ("S", samples)):
            if letter in self._axes:
                axis = self._axes.index(letter)
                starts, stops = gaps[:, :, axis, np.newaxis].swapaxes(0, 1)
                gaps = gaps[((starts <= positions) & (positions < stops)).any(axis=1)]
                gaps[:, :, axis] = 0, 1
                shape[axis] = 1
        if not len(gaps):
            return None
        inside = OutsideGaps(tuple(shape), gaps)
        inside.header.orientation = self._stored.header.orientation
        return Planes(self.path, inside, self._axes, LabelValues(inside.header, self._axes, True), ExitStack())

    def _has_transparency(self) -> bool:
        """Whether alpha hides some pixels, but not all: some programs leave the channel empty."""
        if not self._converter.alpha:
            return False
        any_shown = False
        any_hidden = math.prod(self.grid.shape) > MAX_ALPHA_SEARCHED
        for alpha in map(self._opacity, self.stored_parts(self._converter.alpha)):
            any_shown = any_shown or bool(alpha.any())
            any_hidden = any_hidden or not alpha.all()
            if any_shown and any_hidden:
                return True
        return False

    def _read_alpha(self, plane: tuple[int | slice, ...], rows: slice, cols: slice) -> np.ndarray:
        return self._opacity(self._read_shown(self._converter.alpha, plane, rows, cols))

    def _opacity(self, components: np.ndarray) -> np.ndarray:
        """(1, ..., y, x) that is 0 where a pixel is transparent."""
        transparent = self._stored.header.transparent
        if not transparent:
            return components
        is_shown = np.ones(components.shape[1:], bool)
        for samples in transparent:
            is_shown &= (np.moveaxis(components, 0, -1) != samples).any(-1)
        return is_shown[np.newaxis]

    def _add_cache(self, chunks: Sequence[int], plane_axes: tuple[int, int], opened: ExitStack) -> None:
        """Read through a cache from now on, with a notice if it is too small to spare repeated decoding."""
        components = self._converter.components + self._converter.alpha
        used_positions = {}
        if "C" in self._axes:
            used_positions[self._axes.index("C")] = {component.channel for component in components}
        if "S" in self._axes:
            used_positions[self._axes.index("S")] = {component.sample for component in components}

        part = LABELS_SLAB_FRACTION if isinstance(self._converter, LabelValues) else IMAGE_SLAB_FRACTION
        cache = ChunkCache(self._stored, chunks, self._stack_axes, plane_axes, used_positions, part)
        opened.callback(cache.release)
        self._stored = cache
        self.chunk_cache = cache

        if cache.decodings(USUAL_TILE) > 2:
            chunk_planes = math.prod(chunks[axis] for axis in self._stack_axes)
            cache.header.notices.append(
                f"{chunk_planes:,} of its planes are stored together, too many to "
                "hold, so they may be read several times, which is slow; flat chunks or tiles are read fastest"
            )

    def close(self) -> None:
        self._opened.close()
        self.content = None

    def read(self, plane: tuple[int | slice, ...], rows: slice, cols: slice) -> np.ndarray:
        pixels = self._read_shown(self._converter.components, plane, rows, cols)
        with as_image_error(self.path):
            return self._converter(pixels)

    def stored_parts(self, components: list[Component]) -> Iterator[np.ndarray]:
        """Some components of all pixels, a few rows at a time."""
        rows = max(PART_PIXELS // self.grid.width, 1)
        for plane in np.ndindex(self.grid.stack):
            for top in range(0, self.grid.height, rows):
                yield self._read_shown(components, plane, slice(top, top + rows), slice(None))

    def _read_shown(
        self, components: list[Component], plane: tuple[int | slice, ...], rows: slice, cols: slice
    ) -> np.ndarray:
        """The components, turned as they are shown."""
        shape = self._stored.header.shape
        index = [slice(0, 1)] * len(self._axes)
        depth_axes = []
        for axis, position, size in zip(self._stack_axes, plane, self.grid.stack, strict=True):
            if isinstance(position, slice):
                depth_axes.append(axis)
            start, stop, step = position.indices(size) if isinstance(position, slice) else (position, position + 1, 1)
            if not 0 <= start < stop <= size or step != 1:
                raise IndexError(f"there is no plane {plane} in a stack of {self.grid.stack}")
            index[axis] = slice(start, stop)

        spans = rows.indices(self.grid.height)[:2], cols.indices(self.grid.width)[:2]
        stored_spans = spans[::-1] if self._is_transposed else spans
        plane_axes = self._axes.index("Y"), self._axes.index("X")
        for axis, (start, stop), backwards in zip(plane_axes, stored_spans, self._backwards, strict=True):
            index[axis] = slice(shape[axis] - stop, shape[axis] - start) if backwards else slice(start, stop)

        with as_image_error(self.path):
            pixels = self._read_components(components, index, [*depth_axes, *plane_axes])

        row_step, column_step = (-1 if backwards else 1 for backwards in self._backwards)
        pixels = pixels[..., ::row_step, ::column_step]
        return pixels.swapaxes(-1, -2) if self._is_transposed else pixels

    def _read_components(self, components: list[Component], index: list[slice], kept_axes: list[int]) -> np.ndarray:
        """An axis of components, then the `kept_axes`. A pixel's samples lie together, so they are read together."""
        axes = self._axes
        samples = [component.sample for component in components]
        first_sample = min(samples)
        if "S" in axes:
            index[axes.index("S")] = slice(first_sample, max(samples) + 1)

        order = [axis for axis in range(len(axes)) if axis not in kept_axes] + kept_axes
        by_channel = {}
        for channel in {component.channel for component in components}:
            if "C" in axes:
                index[axes.index("C")] = slice(channel, channel + 1)
            part = self._stored.read(tuple(index)).transpose(order)
            by_channel[channel] = part.reshape(-1, *part.shape[-len(kept_axes) :])

        is_as_stored = len(by_channel) == 1 and samples == list(range(first_sample, first_sample + len(samples)))
        if is_as_stored:
            return by_channel[components[0].channel]
        return np.stack([by_channel[component.channel][component.sample - first_sample] for component in components])
