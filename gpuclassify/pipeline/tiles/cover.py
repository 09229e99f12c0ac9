"""How the passes of a network cover an image: a window for each pixel, tiles with halos, or blended windows.

With none of them does a result depend on the tile that it lies in.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from gpuclassify.box import Box, Halo, Triple, triple
from gpuclassify.engines.base.interface import Pass, PassGroup, Symmetry
from gpuclassify.errors import UsageError
from gpuclassify.model.decoders import Flows
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.network import Model
from gpuclassify.pipeline.tiles.symmetries import widest

OVERLAP = 0.5
"""The default share of a blended window that its neighbour covers too."""
CELLPOSE_WINDOW = 224
CELLPOSE_MULTIPLE = 16
"""Cellpose pads an image with zeros to a multiple of this, and then by as much again."""
MAX_WINDOW_PIXELS = {2: 2**22, 3: 2**23}
"""By the number of axes: the most pixels that a global network with no window takes at once."""


def group_passes(passes_by_symmetry: Iterable[Iterable[Pass]], together: bool) -> tuple[PassGroup, ...]:
    """The passes in a group for each symmetry, or all `together` in one if scores are to be averaged."""
    if together:
        return (tuple(chain(*passes_by_symmetry)),)
    return tuple(map(tuple, passes_by_symmetry))


@dataclass(frozen=True)
class Cover(ABC):
    """A network's passes over one plane or volume."""

    footprint: Footprint
    extent: Box
    views: tuple[Symmetry, ...] = (Symmetry(),)
    border: str = "mirror"
    overlap: float = OVERLAP

    @abstractmethod
    def passes(self, results: Box, view: Symmetry) -> Iterable[Pass]:
        """The passes that touch a box of results, in an order that does not depend on the box."""

    def pass_groups(self, results: Box, together: bool = False) -> tuple[PassGroup, ...]:
        return group_passes((self.passes(results, view) for view in self.views), together)

    def needs(self, pass_groups: Iterable[PassGroup]) -> Box:
        """The pixels that the passes read, with those whose mirror images they read."""
        sources = [network_pass.source for network_pass in chain(*pass_groups)]
        start = np.min([box.start for box in sources], 0)
        stop = np.max([box.stop for box in sources], 0)

        # What overhangs one edge of the image is reflected there, and may reach past the other end of the sources.
        reflected_start = 2 * np.array(self.extent.stop) - stop
        reflected_stop = 2 * np.array(self.extent.start) - start
        needed = sources[0].between(np.minimum(start, reflected_start), np.maximum(stop, reflected_stop))
        return needed.intersect(self.extent)

    @property
    def weights(self) -> tuple[np.ndarray, ...] | None:
        """The blending weights of a window along z, y and x, if windows are blended."""
        return None

    @property
    def inside(self) -> Box | None:
        """The box outside which the network sees zeros."""
        return None


class Patches(Cover):
    """A window around each pixel."""

    def passes(self, results: Box, view: Symmetry) -> Iterable[Pass]:
        halo = view.halo_before_turning(self.footprint.halo)
        return [Pass(results.grow(halo), results, view)]


class WholePatches(Cover):
    """The same window under every symmetry, though one of even size has no middle pixel to turn about."""

    def passes(self, results: Box, view: Symmetry) -> Iterable[Pass]:
        return [Pass(results.grow(self.footprint.halo), results, view)]


class _Axis(NamedTuple):
    """One axis of a whole image, as a local network sees it."""

    start: int
    stop: int
    """The end of the image, before it is mirrored out to a length that the network takes."""
    min_length: int
    """The shortest input that the network takes. Longer ones grow in steps of `alignment`."""
    alignment: int
    before: int
    """The halo that a result needs before it."""
    after: int
    """The halo that a result needs after it."""

    def end(self, start: int, stop: int) -> int:
        """The first end, from `stop` on, of an input that the network takes."""
        excess = max(stop - start - self.min_length, 0)
        steps = -(-excess // self.alignment)  # Rounded up.
        return start + self.min_length + steps * self.alignment

    def around(self, start: int, stop: int) -> range:
        """The smallest aligned input that holds these results' halo, but for what lies outside the image."""
        padded_stop = self.end(self.start, self.stop)
        offset = max(start - self.before - self.start, 0)
        aligned_start = self.start + offset // self.alignment * self.alignment

        input_start = min(aligned_start, padded_stop - self.min_length)
        input_stop = min(self.end(input_start, stop + self.after), padded_stop)
        return range(input_start, input_stop)

    def windows(self, start: int, stop: int) -> Iterator[tuple[range, range]]:
        """Aligned inputs of the one length that the network takes, each with those of the results that it gives."""
        last_start = self.end(self.start, self.stop) - self.min_length
        step = self.min_length - self.before - self.after
        if step >= self.alignment:
            step -= step % self.alignment
        if step < 1 and last_start > self.start:
            raise UsageError(
                f"this network takes {self.min_length} pixels a side and no other size, "
                f"too few for a halo of {self.before} around each tile: export it with free sizes"
            )

        window_starts = [*range(self.start, last_start, max(step, 1)), last_start]
        # Each window takes over from the one before at the first result whose halo it holds.
        handovers = [window_start + self.before for window_start in window_starts[1:]]
        edges = np.clip([start, *handovers, stop], start, stop)
        for number in np.flatnonzero(np.diff(edges)):
            window = range(window_starts[number], window_starts[number] + self.min_length)
            yield window, range(edges[number], edges[number + 1])


class Halos(Cover):
    """Parts of one run on the whole image, which is mirrored out by the rim, and at its far ends to fit."""

    def passes(self, results: Box, view: Symmetry) -> Iterable[Pass]:
        rim = view.halo_before_turning(self.footprint.rim)
        axes = list(zip(self._axes(view, rim), results.start, results.stop, strict=True))
        if not self.footprint.is_fixed_size:
            source = _box([axis.around(start, stop) for axis, start, stop in axes], results)
            yield Pass(source, source.shrink(rim), view)
            return

        # The network takes one size only, so several windows may be needed.
        windows_by_axis = [axis.windows(start, stop) for axis, start, stop in axes]
        for spans in product(*windows_by_axis):
            source_spans, result_spans = zip(*spans, strict=True)
            source = _box(source_spans, results)
            yield Pass(source, source.shrink(rim), view, _box(result_spans, results))

    def _axes(self, view: Symmetry, rim: Halo) -> Iterator[_Axis]:
        footprint = self.footprint
        whole = self.extent.grow(rim) if self.border == "mirror" else self.extent
        min_shape = footprint.window if footprint.is_fixed_size and footprint.window else footprint.min_input
        alignment = view.order(footprint.alignment)
        before, after = np.maximum(self._reach(view, whole), rim).tolist()
        return map(_Axis, whole.start, whole.stop, view.order(min_shape), alignment, before, after)

    def _reach(self, view: Symmetry, whole: Box) -> Halo:
        return view.halo_before_turning(self.footprint.halo)


class OneWindow(Halos):
    """A global network with no window of its own sees the whole image."""

    def _reach(self, view: Symmetry, whole: Box) -> Halo:
        return Halo(whole.shape, whole.shape)


class Blend(Cover):
    """Windows that are spread evenly from end to end, and weighed by a Gaussian, as nnU-Net does."""

    @cached_property
    def _answered(self) -> Box:
        """The part of the image that gets results."""
        if self.border == "mirror":
            return self.extent
        return self.extent.shrink(widest(self.footprint.rim, self.views))

    @cached_property
    def _target_shape(self) -> Triple:
        """The shape of one window's results."""
        assert self.footprint.window is not None
        return Box((0, 0, 0), self.footprint.window).shrink(self.footprint.rim).shape

    @cached_property
    def _starts(self) -> list[np.ndarray]:
        """Where the windows' results start, along z, y and x."""
        sides = zip(self._answered.start, self._answered.shape, self._target_shape, strict=True)
        return [first + _window_starts(length, window, self.overlap) for first, length, window in sides]

    def passes(self, results: Box, view: Symmetry) -> Iterable[Pass]:
        sides = zip(self._starts, self._target_shape, results.start, results.stop, strict=True)
        touching = [starts[(starts > start - side) & (starts < stop)] for starts, side, start, stop in sides]
        rim = view.halo_before_turning(self.footprint.rim)
        targets = (Box(triple(start), self._target_shape, results.index) for start in product(*touching))
        return (Pass(target.grow(rim), target, view) for target in targets)

    @property
    def weights(self) -> tuple[np.ndarray, ...]:
        return tuple(_gaussian(length) for length in self._target_shape)

    @property
    def inside(self) -> Box | None:
        is_small = np.less(self._answered.shape, self._target_shape).any()
        return self._answered.grow(widest(self.footprint.rim, self.views)) if is_small else None


@dataclass(frozen=True)
class CellposeBlend(Blend):
    """Windows that lie and are weighed as Cellpose's are. Its network sees each window whole, so their places count."""

    overlap: float = 0.1

    @cached_property
    def _padded(self) -> Box:
        """The image in the middle of its zeros."""
        multiples = np.lcm(self.footprint.alignment, (1, CELLPOSE_MULTIPLE, CELLPOSE_MULTIPLE))
        padding = np.negative(self._answered.shape) % multiples + multiples * (0, 1, 1)
        if self.footprint.is_fixed_size:  # Cellpose-SAM takes only whole windows.
            lacking = np.subtract(self.footprint.min_input, self._answered.shape)
            padding = np.where(lacking > 0, np.maximum(lacking, CELLPOSE_MULTIPLE), padding)
        return self._answered.grow(Halo(triple(padding // 2), triple(padding - padding // 2)))

    @cached_property
    def _target_shape(self) -> Triple:
        assert self.footprint.window is not None
        return triple(map(min, self.footprint.window, self._padded.shape))

    @cached_property
    def _starts(self) -> list[np.ndarray]:
        starts = []
        for first, length, window in zip(self._padded.start, self._padded.shape, self._target_shape, strict=True):
            count = 1 if length == window else math.ceil((1 + 2 * self.overlap) * length / window)
            starts.append(first + np.linspace(0, length - window, count).astype(np.int64))
        return starts

    @property
    def weights(self) -> tuple[np.ndarray, ...]:
        return tuple(_taper(length) for length in self._target_shape)

    @property
    def inside(self) -> Box:
        return self._answered


def _taper(length: int) -> np.ndarray:
    """Flat in the middle, and falling along a sigmoid to a half at 20 pixels from the ends of a full window."""
    distances = abs(np.arange(length) - (length - 1) / 2)
    half_way = max(length, CELLPOSE_WINDOW) / 2 - 20
    return (1 / (1 + np.exp((distances - half_way) / 7.5))).astype(np.float32)


def _gaussian(length: int) -> np.ndarray:
    distances = np.arange(length) - length // 2
    sigma = length / 8
    return np.exp(-0.5 * (distances / sigma) ** 2).astype(np.float32)


def _window_starts(length: int, window: int, overlap: float) -> np.ndarray:
    """Where windows start along one axis. A single one that is too long is centred."""
    if length <= window:
        return np.array([-((window - length) // 2)])

    max_step = max(window * round(1 - overlap, 12), 1)
    steps = math.ceil((length - window) / max_step)
    even_step = (length - window) / steps
    return np.round(even_step * np.arange(steps + 1)).astype(np.int64)


def _box(spans: Sequence[range], like: Box) -> Box:
    return like.between((span.start for span in spans), (span.stop for span in spans))


def cover_class_for(model: Model) -> type[Cover]:
    footprint = model.footprint
    if footprint.tiling == "blended" and footprint.window and isinstance(model.decoder, Flows):
        return CellposeBlend
    if footprint.tiling == "blended":
        return Blend if footprint.window else OneWindow
    return Patches if footprint.tiling == "windows" else Halos
