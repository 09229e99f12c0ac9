"""Objects from the probabilities of classes, in 2-D or 3-D.

Pixels merge into *regions*, each named by 1 + the flat index of one of its pixels. An *edge* lies between two pixels
that share a face, and is as high as the lower of them. In each round, every region joins the neighbour across the
highest edge that it may cross. No two edges rank alike, so no order of work changes the result.

With a boundary class, seeds join nothing, and any other region may join any. That is a watershed: the maximum spanning
forest that is rooted in the seeds. Without one, a pixel's height is its distance from the background, and a region may
join one with a higher top, unless a neck parts them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from gpuclassify.engines.base.decoders.search import FAR, ObjectCut, Search
from gpuclassify.model.decoders import Watershed

MIN_SEED_SIZE = 4
"""A smaller speck of the objects' class is no seed, unless `min_size` is smaller still."""
MAX_GROWTH = 8
"""If a model has no class for the background, objects grow so many pixels into the boundary class."""
MAX_LEVEL = 2**16 - 1
"""Heights are whole levels, from 0 to this."""
PIXEL_LEVELS = 16
"""The levels for each pixel of a distance."""
NECK_PERCENT = 85
NECK_LEVELS = 8
"""An edge is a neck if it is lower than this share of a region's top, less these levels."""

MayJoin = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Whether some regions may join others, across edges of these levels."""


class _Edges(NamedTuple):
    """Edges, each with the regions on its two sides."""

    first: np.ndarray
    second: np.ndarray
    ranks: np.ndarray
    """Uint64: the lower pixel's level, the higher one's, and a number that rises with the edge's place in any box."""


def axis_weights(search: Search) -> np.ndarray:
    """The square of the levels that a step along z, y and x is long."""
    steps = PIXEL_LEVELS * np.divide(search.spacing, min(search.spacing))
    return np.rint(steps.clip(max=MAX_LEVEL) ** 2)


def has_background(classes: int, search: Search) -> bool:
    """Whether a pixel can be of neither the objects' class nor the boundary's."""
    return classes > 2 or search.classes_overlap


def decode(probabilities: np.ndarray, decoder: Watershed, search: Search) -> np.ndarray:
    """Uint32 (z, y, x): the name of each pixel's object, or 0. Raises `ObjectCut`."""
    if decoder.boundary is None:
        regions = _split_by_shape(probabilities[decoder.objects] > np.float32(decoder.threshold), search)
    else:
        regions = _grow_seeds(probabilities, decoder, search)
    return np.where(_is_small(regions, decoder.min_size), 0, regions).astype(np.uint32)


def _split_by_shape(foreground: np.ndarray, search: Search) -> np.ndarray:
    """Regions that are named by their tops."""
    patches = _patches(foreground)
    at_rim = patches[foreground & _near_rim(search, 1)]
    if np.isin(patches[search.wanted_slices], at_rim).any():
        raise ObjectCut

    levels = np.sqrt(_squared_distances(~foreground, search)).astype(np.int32)
    tops = np.pad(levels.ravel(), (1, 0))  # By name.

    def may_join(own: np.ndarray, other: np.ndarray, edge_levels: np.ndarray) -> np.ndarray:
        is_lower = (tops[own] < tops[other]) | ((tops[own] == tops[other]) & (own < other))
        return is_lower & (100 * (edge_levels + NECK_LEVELS) >= NECK_PERCENT * tops[own])

    return _merge(_own_names(foreground), foreground, levels, may_join)


def _grow_seeds(probabilities: np.ndarray, decoder: Watershed, search: Search) -> np.ndarray:
    """Regions that are named by the first pixels of their seeds."""
    boundary = probabilities[decoder.boundary]
    inside = probabilities[decoder.objects] - boundary if search.classes_overlap else probabilities[decoder.objects]
    is_inside = inside > np.float32(decoder.threshold)
    seeds = _patches(is_inside)
    seeds[_is_small(seeds, min(MIN_SEED_SIZE, decoder.min_size))] = 0

    if has_background(len(probabilities), search):
        foreground = is_inside | (inside + boundary > 0.5)
        is_unknown = foreground & _near_rim(search, MIN_SEED_SIZE)
    else:
        foreground = _squared_distances(seeds > 0, search) <= (MAX_GROWTH * PIXEL_LEVELS) ** 2
        is_unknown = _near_rim(search, MIN_SEED_SIZE + MAX_GROWTH)

    # Each pixel near the rim is a seed too, which stands for all that may come from beyond.
    is_open = foreground & ~is_unknown & (seeds == 0)
    regions = np.where(seeds, seeds, _own_names(is_open | is_unknown))
    is_seed = _is_among(regions[~is_open], regions.size)
    in_doubt = _is_among(regions[is_unknown], regions.size)

    levels = ((inside.clip(-1, 1) + 1) * (MAX_LEVEL // 2)).astype(np.int32)
    regions = _merge(regions, is_open, levels, lambda own, *_: ~is_seed[own])
    regions *= is_seed[regions]

    if is_unknown.any():
        # A small object beside one in doubt might be large enough without that.
        is_beside = scipy.ndimage.binary_dilation(in_doubt[regions]) & (regions > 0)
        in_doubt[regions[is_beside & _is_small(regions, decoder.min_size)]] = True
        if in_doubt[regions[search.wanted_slices]].any():
            raise ObjectCut
    return regions


def _merge(regions: np.ndarray, is_open: np.ndarray, levels: np.ndarray, may_join: MayJoin) -> np.ndarray:
    """The regions after all rounds. Only open pixels can change their region."""
    edges = [_edges_along(axis, regions, is_open, levels) for axis in range(3)]
    parents = np.arange(regions.size + 1, dtype=np.int32)
    while (joining := _join_once(edges, parents, may_join)).size:
        _point_to_roots(parents, joining)
        for axis, (first, second, ranks) in enumerate(edges):
            is_between = parents[first] != parents[second]
            edges[axis] = _Edges(parents[first[is_between]], parents[second[is_between]], ranks[is_between])

    _point_to_roots(parents, regions[is_open])
    return parents[regions]


def _edges_along(axis: int, regions: np.ndarray, is_open: np.ndarray, levels: np.ndarray) -> _Edges:
    """The edges between an open pixel and any region."""
    before = (slice(None),) * axis + (slice(None, -1),)
    after = (slice(None),) * axis + (slice(1, None),)
    has_edge = np.zeros(regions.shape, bool)
    has_edge[before] = (is_open[before] | is_open[after]) & (regions[before] > 0) & (regions[after] > 0)
    first = np.flatnonzero(has_edge)
    second = first + math.prod(regions.shape[axis + 1 :])

    ranks = np.minimum(levels.take(first), levels.take(second)).astype(np.uint64) << 48
    ranks |= np.maximum(levels.take(first), levels.take(second)).astype(np.uint64) << 32
    ranks |= (1 + 3 * first + axis).astype(np.uint64)
    return _Edges(regions.take(first), regions.take(second), ranks)


def _join_once(edges: list[_Edges], parents: np.ndarray, may_join: MayJoin) -> np.ndarray:
    """Make each region's parent the neighbour across the highest edge that it may cross. Returns those regions."""
    both_ways = [*edges, *(_Edges(second, first, ranks) for first, second, ranks in edges)]
    best = np.zeros(len(parents), np.uint64)
    for own, other, ranks in both_ways:
        is_allowed = may_join(own, other, (ranks >> 48).astype(np.int32))
        np.maximum.at(best, own[is_allowed], ranks[is_allowed])

    for own, other, ranks in both_ways:
        # Of two regions that choose each other, the first stays.
        is_chosen = (best[own] == ranks) & ((best[other] != ranks) | (own > other))
        parents[own[is_chosen]] = other[is_chosen]
    return np.flatnonzero(best)


def _point_to_roots(parents: np.ndarray, names: np.ndarray) -> None:
    while names.size:
        grandparents = parents[parents[names]]
        parents[names] = grandparents
        names = names[parents[grandparents] != grandparents]


def _own_names(is_named: np.ndarray) -> np.ndarray:
    """Each true pixel as a region of its own."""
    return np.arange(1, is_named.size + 1, dtype=np.int32).reshape(is_named.shape) * is_named


def _patches(is_inside: np.ndarray) -> np.ndarray:
    """The connected parts, as regions that are named by their first pixels."""
    numbers, count = scipy.ndimage.label(is_inside)
    pixels = np.flatnonzero(is_inside)
    names = np.full(count + 1, is_inside.size)
    np.minimum.at(names, numbers.take(pixels), pixels + 1)
    names[0] = 0
    return names.astype(np.int32)[numbers]


def _is_small(regions: np.ndarray, min_size: int) -> np.ndarray:
    """Whether each pixel's region has fewer pixels than this."""
    return (np.bincount(regions.ravel()) < min_size)[regions]


def _is_among(names: np.ndarray, last_name: int) -> np.ndarray:
    """Whether each name, from 0 to the last, is one of these."""
    is_among = np.zeros(last_name + 1, bool)
    is_among[names] = True
    return is_among


def _near_rim(search: Search, width: int) -> np.ndarray:
    """Whether each pixel is within so many of the rim."""
    starts, stops = search.rim
    is_near = np.ones(search.shape, bool)
    is_near[tuple(map(slice, (starts + width).clip(0), (stops - width).clip(0, FAR)))] = False
    return is_near


def _squared_distances(is_target: np.ndarray, search: Search) -> np.ndarray:
    """The square of the levels from each pixel to the nearest target. It is a whole number, and so exact."""
    if not is_target.any():
        return np.full(search.shape, float(MAX_LEVEL**2))
    axes = 3 if search.shape[0] > 1 else 2
    steps = np.sqrt(axis_weights(search))[-axes:]
    distances = scipy.ndimage.distance_transform_edt(~is_target.reshape(search.shape[-axes:]), steps)
    return np.rint(distances.clip(max=MAX_LEVEL) ** 2).reshape(search.shape)
