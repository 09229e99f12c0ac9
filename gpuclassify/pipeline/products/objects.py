"""A tile's objects, as the decoder gives them and as they are written.

An object's *name* is 1 + the flat index of its seed in the whole input, so all tiles agree on it without any talk.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from gpuclassify.box import Box, Halo, Triple, triple
from gpuclassify.pipeline.tiles.frame import Frame

BACKGROUND, OUTLINE, INSIDE = range(3)
OUTLINE_CLASSES = ("background", "outline", "object")
"""The outline has the brighter colour."""
ONE_PIXEL = Halo((1, 1, 1), (1, 1, 1))
"""What an outline or a seam depends on."""


class ObjectRuns(NamedTuple):
    """A tile's objects, as runs of equal pixels. That takes little room, and is quickly renumbered."""

    names: np.ndarray
    """Uint64, with 0 for the background."""
    lengths: np.ndarray
    shape: Triple
    seams: tuple[tuple[Box, "ObjectRuns"], ...] = ()
    """The tile's first layer along each axis, and the layer past its last, as this tile sees them."""

    @classmethod
    def of(cls, names: np.ndarray) -> "ObjectRuns":
        """The runs of an array (z, y, x)."""
        flat = names.ravel()
        starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
        return cls(flat[starts].astype(np.uint64), np.diff(starts, append=flat.size), triple(names.shape))

    def strips(self, rows: int) -> Iterator["ObjectRuns"]:
        """Its parts of one plane and so many rows, in their order."""
        _, _, cols = self.shape
        ends = self.lengths.cumsum()
        for strip in Box((0, 0, 0), self.shape).split((1, rows, cols)):
            start = np.ravel_multi_index(strip.start, self.shape)
            stop = start + strip.pixels
            touched = slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1)
            yield ObjectRuns(self.names[touched], np.diff(ends[touched].clip(max=stop), prepend=start), strip.shape)

    def expand(self, dtype: np.dtype | str = "uint64") -> np.ndarray:
        """(1, z, y, x) of names."""
        return np.repeat(self.names.astype(dtype), self.lengths).reshape(1, *self.shape)


class Seams:
    """Finds the objects that two tiles name differently.

    The tiles' maps may differ in their last bits, as when one is redone in fp32, and that can move a seed.
    """

    def __init__(self) -> None:
        self._waiting: dict[Box, ObjectRuns] = {}
        self.synonyms: list[tuple[int, int]] = []
        """Pairs of names of one object."""

    def add(self, views: Iterable[tuple[Box, ObjectRuns]]) -> None:
        """Take one tile's views of some layers."""
        for layer, view in views:
            other_view = self._waiting.pop(layer, None)
            if other_view is None:
                self._waiting[layer] = view
            elif not np.array_equal(view.names, other_view.names):
                self._compare(view.expand().ravel(), other_view.expand().ravel())

    def _compare(self, first: np.ndarray, second: np.ndarray) -> None:
        """Two names are of one object if they share most of their pixels in a layer."""
        differs = (first != second) & (first > 0) & (second > 0)
        pairs, shared_counts = np.unique([first[differs], second[differs]], axis=1, return_counts=True)
        for (name, other_name), shared in zip(pairs.T, shared_counts, strict=True):
            if 2 * shared > max(np.count_nonzero(first == name), np.count_nonzero(second == other_name)):
                self.synonyms.append((int(name), int(other_name)))


class Renaming:
    """Gives each object the least of its names. `synonyms` are pairs of names of one object."""

    def __init__(self, synonyms: Sequence[tuple[int, int]]) -> None:
        self._names, ends = np.unique(np.array([(0, 0), *synonyms], np.uint64), return_inverse=True)
        self._least_names = self._names
        if synonyms:  # SciPy is slow to import.
            first, second = ends.reshape(-1, 2).T
            links = scipy.sparse.coo_array((np.ones(len(first)), (first, second)), (len(self._names),) * 2)
            _, objects = scipy.sparse.csgraph.connected_components(links, directed=False)
            _, first_of_each = np.unique(objects, return_index=True)
            self._least_names = self._names[first_of_each[objects]]
        self.second_names = self._names[self._names != self._least_names]

    def apply(self, names: np.ndarray) -> np.ndarray:
        is_second = np.isin(names, self.second_names)
        renamed = names.copy()
        renamed[is_second] = self._least_names[self._names.searchsorted(names[is_second])]
        return renamed


class Numbering:
    """Numbers the objects of some tiles from 1 to N, in the order of their names."""

    def __init__(self, names: Iterable[np.ndarray], seams: Seams) -> None:
        self._renaming = Renaming(seams.synonyms)
        self._names = np.unique(self._renaming.apply(np.concatenate([np.zeros(1, np.uint64), *names])))
        self.count = len(self._names) - 1
        self.dtype = np.promote_types(np.min_scalar_type(self.count), np.uint16)

    def apply(self, runs: ObjectRuns) -> np.ndarray:
        """(1, z, y, x) of numbers."""
        numbers = self._names.searchsorted(self._renaming.apply(runs.names))
        return runs._replace(names=numbers).expand(self.dtype)


def name_type(frame: Frame) -> str:
    """The type that holds the name of any object of an input."""
    return "uint32" if math.prod(frame.grid.shape) < 2**32 else "uint64"


class FoundObjects(NamedTuple):
    """What a decoder has found in a box of an input."""

    seeds: np.ndarray
    """Uint32 (z, y, x): 1 + the flat index, in the box, of each pixel's seed, or 0."""
    box: Box

    @classmethod
    def none(cls, place: Box) -> "FoundObjects":
        return cls(np.zeros(place.shape, np.uint32), place)

    def runs(self, place: Box, frame: Frame, outside: np.ndarray | None) -> ObjectRuns:
        """The objects in a part of the input, but for the pixels `outside` a mask."""
        seams = tuple((layer, self._runs(layer, frame)) for layer in seam_layers(place, frame.extent))
        return self._runs(place, frame, outside)._replace(seams=seams)

    def _runs(self, place: Box, frame: Frame, outside: np.ndarray | None = None) -> ObjectRuns:
        seeds = self._moved(self.seeds, place)
        runs = ObjectRuns.of(seeds if outside is None else seeds * ~outside)
        is_object = runs.names > 0

        in_box = np.unravel_index(runs.names[is_object].astype(np.int64) - 1, self.box.shape)
        z, y, x = np.add(in_box, np.reshape(self.box.start, (3, 1)))
        depth, height, width = frame.extent.shape
        volume = int(np.ravel_multi_index(place.index, frame.loops)) if frame.loops else 0
        runs.names[is_object] = 1 + ((volume * depth + z) * height + y) * width + x
        return runs

    def outlines(self, place: Box) -> np.ndarray:
        """Uint8 (z, y, x) of `OUTLINE_CLASSES`. An outline is an object's pixels beside anything else in a plane."""
        padded = np.pad(self.seeds, ((0, 0), (1, 1), (1, 1)), "edge")
        neighbours = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
        is_edge = np.any([neighbour != self.seeds for neighbour in neighbours], 0)
        classes = np.where(is_edge, np.uint8(OUTLINE), np.uint8(INSIDE)) * (self.seeds > 0)
        return self._moved(classes, place)

    def _moved(self, array: np.ndarray, place: Box) -> np.ndarray:
        """An array that lies at the box, as one that lies at `place`. It is 0 where the box does not reach."""
        shared = place.intersect(self.box)
        if shared == place:
            return array[place.within(self.box)]
        moved = np.zeros(place.shape, array.dtype)
        moved[shared.within(place)] = array[shared.within(self.box)]
        return moved


def seam_layers(place: Box, image: Box) -> Iterator[Box]:
    """The layers of pixels just past each cut between this part of an image and the rest."""
    for axis in range(3):
        for position in (place.start[axis], place.stop[axis]):
            if 0 < position < image.stop[axis]:
                start = list(place.start)
                stop = list(place.stop)
                start[axis] = position
                stop[axis] = position + 1
                yield place.between(start, stop)
