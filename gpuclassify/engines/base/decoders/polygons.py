"""Objects from star-shaped polygons, as StarDist defines them: the likeliest, less those that overlap a likelier one.

Polygons are chosen among the network's own pixels, and drawn on the input's.
A polygon is *in doubt* if what lies beyond the rim might change whether it is kept.
"""

import math
from typing import NamedTuple

import numpy as np
import skimage

from gpuclassify.engines.base.decoders.search import ObjectCut, Search
from gpuclassify.errors import GpuClassifyError
from gpuclassify.model.decoders import Polygons

BORDER_SITES = 2
"""So many rows and columns of the grid, at the image's edge, have no polygons."""
MIN_RAY = 1e-3
MAX_RAY = 1024
"""Rays are cut to this many of the network's pixels."""
FAINT_LOGIT = -2.0
"""Sites over this score tell how large objects are, even where only the fringe of one lies in the box."""
FREE_WORK = 2**24
WORK_PER_PIXEL = 512
"""The limit on the work of a search, in pairs of polygons that are looked at. Tiny nuclei take a tenth of it."""
KEEPING_WORK = 4096
INTERSECTING_WORK = 256
"""What it counts as to keep a polygon, and to intersect two exactly."""
PAIRS_AT_ONCE = 2**20
"""The limit on the pairs of edges that are held at once."""
SLACK = 1e-4
"""Bounds on an area must clear the threshold by this share, so that their rounding decides nothing."""


def sites(decoder: Polygons, search: Search) -> list[range]:
    """The rows and the columns of the maps at which polygons may have their centres."""
    image = search.in_maps.image
    ranges = []
    for axis, step, alignment in zip((1, 2), decoder.grid, decoder.alignment, strict=True):
        padded_length = math.ceil(image.shape[axis] / alignment) * alignment
        origin = image.start[axis]
        first = max(origin + BORDER_SITES * step, origin % step)
        stop = min(origin + padded_length - BORDER_SITES * step, search.in_maps.shape[axis])
        ranges.append(range(first, stop, step))
    return ranges


def drawn_at(positions: np.ndarray | range, axis: int, search: Search) -> np.ndarray:
    """Where some rows or columns of the maps lie in the box. As in StarDist, the images' first pixels coincide."""
    in_image = np.subtract(positions, search.in_maps.image.start[axis]) / search.zoom[axis]
    return in_image + search.image.start[axis]


def directions(decoder: Polygons) -> np.ndarray:
    """Float32 (ray, 2): the unit vector of each ray, along y and x."""
    angles = np.arange(decoder.rays) * (2 * np.pi / decoder.rays)
    return np.stack([np.sin(angles), np.cos(angles)], 1).astype(np.float32)


def min_area(search: Search) -> np.float32:
    """The least size of an object, in the maps' pixels."""
    return np.float32(search.decoder.min_size * math.prod(search.zoom))


def max_work(search: Search) -> int:
    return FREE_WORK + WORK_PER_PIXEL * math.prod(search.shape)


class Candidates(NamedTuple):
    """Polygons, in the order of their sites."""

    centres: np.ndarray
    """(polygon, 2)."""
    vertices: np.ndarray
    """Float32 (polygon, ray, 2), counted from the centre."""
    areas: np.ndarray
    lowest: np.ndarray
    """(polygon, 4): the least y, x, y + x and y - x of its vertices, in the box. With `highest` that is an octagon."""
    highest: np.ndarray

    @classmethod
    def of(cls, centres: np.ndarray, vertices: np.ndarray) -> "Candidates":
        y, x = np.moveaxis(vertices, 2, 0)
        areas = (x * np.roll(y, -1, 1) - y * np.roll(x, -1, 1)).sum(1) / 2
        shifts = centres @ [[1, 0, 1, 1], [0, 1, 1, -1]]
        projections = (y, x, y + x, y - x)
        lowest = np.stack([values.min(1) for values in projections], 1) + shifts
        highest = np.stack([values.max(1) for values in projections], 1) + shifts
        return cls(centres, vertices, areas, lowest, highest)


def decode(maps: np.ndarray, decoder: Polygons, search: Search) -> np.ndarray:
    """Uint32 (y, x): 1 + the flat index of the centre of each pixel's polygon, or 0. Raises `ObjectCut`."""
    rows, cols = sites(decoder, search)
    on_grid = maps[:, np.array(rows, int)[:, None], np.array(cols, int)]
    logits = on_grid[0]
    rays = on_grid[1:].clip(np.float32(MIN_RAY), np.float32(MAX_RAY))
    threshold = np.float32(decoder.threshold_logit)

    in_maps = search.in_maps
    reach = float(rays.max(0)[logits > min(threshold, FAINT_LOGIT)].max(initial=0))
    if in_maps.is_near_rim(np.array(in_maps.wanted.start), np.array(in_maps.wanted.stop), reach):
        raise ObjectCut

    is_candidate = logits > threshold
    centres = np.argwhere(is_candidate) * (rows.step, cols.step) + (rows.start, cols.start)
    candidates = Candidates.of(centres, rays[:, is_candidate].T[..., None] * directions(decoder))
    suppression = _Suppression(candidates, is_candidate, decoder, in_maps, reach)
    kept = np.array(suppression.run(np.argsort(logits[is_candidate], kind="stable")[::-1]), int)
    kept = kept[candidates.areas[kept] >= min_area(search)]
    return _draw(centres[kept], candidates.vertices[kept], search)


def _draw(centres: np.ndarray, vertices: np.ndarray, search: Search) -> np.ndarray:
    """The seeds of some polygons, of which the earlier lie on top."""
    shape = search.shape[1:]
    places = np.stack([drawn_at(centres[:, 0], 1, search), drawn_at(centres[:, 1], 2, search)], 1)
    names = 1 + np.ravel_multi_index(tuple(places.astype(int).T), shape, mode="clip")
    outlines = vertices / search.zoom[1:] + places[:, None]

    seeds = np.zeros(shape, np.uint32)
    for name, outline in zip(names[::-1], outlines[::-1], strict=True):
        seeds[skimage.draw.polygon(outline[:, 0], outline[:, 1], shape)] = name
    return seeds


class _Suppression:
    """Greedy non-maximum suppression. `reach` is the longest ray, in the maps' pixels."""

    def __init__(
        self, candidates: Candidates, is_candidate: np.ndarray, decoder: Polygons, search: Search, reach: float
    ) -> None:
        steps = decoder.grid
        self._candidates = candidates
        self._threshold = decoder.nms_threshold
        self._search = search
        self._reach = reach
        self._work_left = max_work(search)

        self._number_at = np.full(is_candidate.shape, -1, np.int32)
        self._number_at[is_candidate] = np.arange(len(candidates.areas))
        to_sites = np.argwhere(is_candidate) - candidates.centres / steps
        self._window_starts = np.ceil((candidates.lowest[:, :2] - reach) / steps + to_sites).astype(int).clip(0)
        self._window_stops = np.floor((candidates.highest[:, :2] + reach) / steps + to_sites).astype(int) + 1

    def run(self, best_first: np.ndarray) -> list[int]:
        """The polygons that are kept, best first."""
        starts = self._candidates.lowest[:, :2]
        stops = self._candidates.highest[:, :2] + 1
        is_near_rim = self._search.is_near_rim(starts, stops, self._reach)
        ranks = np.argsort(best_first)
        is_open = np.ones(len(best_first), bool)
        in_doubt = np.zeros(len(best_first), bool)

        kept = []
        for number in best_first.tolist():
            if not is_open[number]:
                continue
            is_open[number] = False
            kept.append(number)
            near = self._near(number)
            doubtful_betters = near[in_doubt[near] & (ranks[near] < ranks[number])]
            in_doubt[number] = is_near_rim[number] or self._overlapping(number, doubtful_betters).size
            dropped = self._overlapping(number, near[is_open[near]])
            is_open[dropped] = False
            in_doubt[dropped] = in_doubt[number]

        if (in_doubt & self._search.is_wanted(starts, stops)).any():
            raise ObjectCut
        return kept

    def _near(self, number: int) -> np.ndarray:
        """The polygons whose centres are near enough for them to touch this one."""
        top, left = self._window_starts[number]
        bottom, right = self._window_stops[number]
        window = self._number_at[top:bottom, left:right]
        self._spend(KEEPING_WORK + window.size // 16)
        return window[window >= 0]

    def _overlapping(self, number: int, others: np.ndarray) -> np.ndarray:
        """Those of the others that share too much with this polygon. Bounds on the shared area settle most."""
        if not others.size:
            return others
        centres, vertices, areas, lowest, highest = self._candidates
        allowed = self._threshold * np.minimum(areas[others], areas[number])
        shared_box = np.minimum(highest[others, :2], highest[number, :2])
        shared_box -= np.maximum(lowest[others, :2], lowest[number, :2])
        hull = _octagon_areas(np.minimum(lowest[others], lowest[number]), np.maximum(highest[others], highest[number]))

        overlaps = areas[others] + areas[number] - hull > allowed * (1 + SLACK)
        unsettled = np.flatnonzero(~overlaps & (shared_box.clip(0).prod(1) > allowed * (1 - SLACK)))
        self._spend(len(others) + INTERSECTING_WORK * len(unsettled))
        at_once = max(PAIRS_AT_ONCE // vertices.shape[1] ** 2, 1)
        for first in range(0, len(unsettled), at_once):
            part = unsettled[first : first + at_once]
            shifts = (centres[others[part]] - centres[number]).astype(np.float32)
            shared = shared_areas(vertices[number], vertices[others[part]] + shifts[:, None])
            overlaps[part] = shared > allowed[part] + SLACK
        return others[overlaps]

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise GpuClassifyError(
                f"the network gives {len(self._candidates.areas):,} polygons in one tile, which are too scattered to "
                "be objects: check the image and --normalize, or raise --threshold"
            )


def _octagon_areas(lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """A box's area, less the triangles that the bounds on y + x and y - x cut from its corners."""
    top, left, least_sum, least_difference = lowest.T
    bottom, right, most_sum, most_difference = highest.T
    corners = (least_sum - top - left) ** 2 + (bottom + right - most_sum) ** 2
    corners += (least_difference - top + right) ** 2 + (bottom - left - most_difference) ** 2
    return (bottom - top) * (right - left) - corners / 2


def shared_areas(polygon: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The area that a polygon (vertex, 2) has in common with each of some others (polygon, vertex, 2).

    A polygon is the signed sum of the regions under its edges. So the common area is the signed sum, over the pairs of
    an edge of each, of the area under the lower of the two.
    """
    own = _Edges.of(polygon)
    their = _Edges.of(others)
    other, j, i = np.nonzero((their.left[..., None] < own.right) & (their.right[..., None] > own.left))
    own = _Edges(*(values[i] for values in own))
    their = _Edges(*(values[other, j] for values in their))

    span = np.stack([np.maximum(own.left, their.left), np.minimum(own.right, their.right)])
    own_heights = own.at(span)
    their_heights = their.at(span)
    # The lower of two is their mean, less half the gap between them.
    first_gap, last_gap = own_heights - their_heights
    total_gap = abs(first_gap) + abs(last_gap)
    mean_gap = total_gap / 2 + np.minimum(first_gap * last_gap, 0) / np.maximum(total_gap, 1e-30)
    mean_height = (own_heights + their_heights).sum(0) / 4 - mean_gap / 2
    return np.bincount(other, own.sign * their.sign * (span[1] - span[0]) * mean_height, len(others))


class _Edges(NamedTuple):
    left: np.ndarray
    right: np.ndarray
    x: np.ndarray
    y: np.ndarray
    slope: np.ndarray
    sign: np.ndarray

    @classmethod
    def of(cls, vertices: np.ndarray) -> "_Edges":
        y = vertices[..., 0]
        x = vertices[..., 1]
        following = np.concatenate([vertices[..., 1:, :], vertices[..., :1, :]], -2)
        next_x = following[..., 1]
        run = next_x - x
        slope = (following[..., 0] - y) / np.where(run, run, 1)
        return cls(np.minimum(x, next_x), np.maximum(x, next_x), x, y, slope, np.sign(run))

    def at(self, x: np.ndarray) -> np.ndarray:
        return self.y + self.slope * (x - self.x)
