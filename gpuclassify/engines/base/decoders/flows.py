"""Objects from flows, as Cellpose defines them: the pixels that drift to one place are one object."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # Its parts are slow to import, and load when they are first used.

from gpuclassify.engines.base.decoders.search import ObjectCut, Search
from gpuclassify.model.decoders import Flows

FLOW_GAIN = 5
"""The network gives unit vectors times this."""
MAX_SPEED = 2
"""The most pixels that a step goes along an axis. It bounds an object's size, whatever the network gives."""
STEPS = 200
STEPS_BETWEEN_CHECKS = 8
RESTING_SPEED = 1e-3
"""A point that is slower than this at a check has arrived."""
SEED_POINTS = 10
"""A seed is a pixel at which more points than this arrive, and no fewer than at any within `SEED_RADIUS`."""
SEED_RADIUS = 2
GROWTH_POINTS = 2
"""A seed grows `GROWTH_STEPS` times, through pixels at which more points than this arrive."""
GROWTH_STEPS = 5
RIM_WIDTH = SEED_RADIUS + GROWTH_STEPS + 1
"""So far from the rim, seeds may depend on what lies beyond it."""
MAX_IMAGE_SHARE = 0.4
"""An object that covers more of the image is dropped."""
POINTS_AT_ONCE = 2**14


class Groups(NamedTuple):
    """Pixels, sorted by the object that they belong to."""

    numbers: np.ndarray
    """Each pixel's object, counted from 0."""
    firsts: np.ndarray
    """Where each object's pixels begin."""
    sizes: np.ndarray

    @classmethod
    def of(cls, sorted_names: np.ndarray) -> "Groups":
        _, firsts, numbers, sizes = np.unique(sorted_names, True, True, True)
        return cls(numbers, firsts, sizes)

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """The sum, minimum or the like of each object's values."""
        return operation.reduceat(values, self.firsts)


def step_count(search: Search) -> int:
    """The steps that a point takes: more in an image that was scaled down for the network."""
    return max(int(STEPS / math.sqrt(search.zoom[1] * search.zoom[2])), 1)


def max_size(search: Search) -> int:
    return int(min(MAX_IMAGE_SHARE * search.image.pixels, math.prod(search.shape)))


def decode(maps: np.ndarray, decoder: Flows, search: Search) -> np.ndarray:
    """Uint32 (y, x): 1 + the flat index of each pixel's seed, or 0. `maps` is (3, y, x). Raises `ObjectCut`."""
    is_inside = maps[0] > np.float32(decoder.threshold_logit)
    points = np.argwhere(is_inside)
    ends = _follow(maps[1:], is_inside, points, step_count(search))
    if (search.is_wanted(points, points + 1) & search.is_near_rim(ends, ends + 1, RIM_WIDTH)).any():
        raise ObjectCut

    seeds = _seeds_of(ends, is_inside.shape)
    order = np.argsort(seeds, kind="stable")[np.count_nonzero(seeds == 0) :]
    points = points[order]
    seeds = seeds[order]
    result = np.zeros(is_inside.shape, np.uint32)
    if not seeds.size:
        return result

    objects = Groups.of(seeds)
    starts = objects.reduce(np.minimum, points)
    stops = objects.reduce(np.maximum, points) + 1
    if (search.is_wanted(starts, stops) & search.is_near_rim(starts, stops, RIM_WIDTH)).any():
        raise ObjectCut

    is_kept = (objects.sizes >= decoder.min_size) & (objects.sizes <= max_size(search))
    if decoder.flow_threshold:
        iterations = np.where(is_kept, 2 * ((stops - starts).sum(1) + 2), 0)
        expected = _flows_of_shapes(points, objects, iterations, is_inside.shape)
        squares = ((expected - maps[1:, *points.T].T / FLOW_GAIN) ** 2).sum(1)
        is_kept &= objects.reduce(np.add, squares) <= decoder.flow_threshold * objects.sizes
    result[*points.T] = seeds * is_kept[objects.numbers]
    _fill_holes(result)
    return result


def _follow(flows: np.ndarray, is_inside: np.ndarray, points: np.ndarray, steps: int) -> np.ndarray:
    """The pixel at which each point ends."""
    height, width = is_inside.shape
    velocities = np.zeros((height + 1, width + 1, 2), np.float32)
    velocities[*points.T] = (flows[:, *points.T].T / np.float32(FLOW_GAIN)).clip(-MAX_SPEED, MAX_SPEED)
    ends = np.empty_like(points)
    for first in range(0, len(points), POINTS_AT_ONCE):
        part = slice(first, first + POINTS_AT_ONCE)
        ends[part] = points[part] + np.floor(_travel(velocities, points[part], steps)).astype(np.int64)
    return ends


def _travel(velocities: np.ndarray, points: np.ndarray, steps: int) -> np.ndarray:
    """How far each point goes. Counted from its own start, its rounding does not depend on where the box begins."""
    rows, pitch, _ = velocities.shape
    field = velocities.view(np.complex64).ravel()  # One look-up fetches dy and dx.
    travelled = np.zeros(points.shape, np.float32)

    moving = np.arange(len(points))
    for done in range(0, steps, STEPS_BETWEEN_CHECKS):
        starts = points[moving]
        origins = starts[:, 0] * pitch + starts[:, 1]
        lowest = (-starts).astype(np.float32)
        highest = ((rows - 2, pitch - 2) - starts).astype(np.float32)
        offsets = travelled[moving]
        for _ in range(min(STEPS_BETWEEN_CHECKS, steps - done)):
            whole = np.floor(offsets)
            down, right = (offsets - whole).T
            corner = origins + whole[:, 0].astype(np.int64) * pitch + whole[:, 1].astype(np.int64)
            upper = _between(field.take(corner), field[1:].take(corner), right)
            lower = _between(field[pitch:].take(corner), field[pitch + 1 :].take(corner), right)
            step = _between(upper, lower, down)
            offsets += step.view(np.float32).reshape(-1, 2)
            np.minimum(np.maximum(offsets, lowest, out=offsets), highest, out=offsets)
        travelled[moving] = offsets
        moving = moving[abs(step.real) + abs(step.imag) >= RESTING_SPEED]
        if not moving.size:
            break
    return travelled


def _between(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    return first + (second - first) * share


def _neighbourhood(radius: int, pitch: int) -> np.ndarray:
    """The flat offsets of a square around a pixel, row by row."""
    side = np.arange(-radius, radius + 1)
    return (side[:, None] * pitch + side).ravel()


def _seeds_of(ends: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """For each point, 1 + the flat index of the seed that has grown over its end, or 0."""
    rows, pitch = np.add(shape, 2 * SEED_RADIUS)
    bins = (ends[:, 0] + SEED_RADIUS) * pitch + ends[:, 1] + SEED_RADIUS
    counts = np.bincount(bins, minlength=rows * pitch)

    peaks = np.flatnonzero(counts > SEED_POINTS)
    peaks = peaks[counts[peaks] == counts[peaks[:, None] + _neighbourhood(SEED_RADIUS, pitch)].max(1)]
    peaks = peaks[np.argsort(counts[peaks], kind="stable")]

    # Where seeds meet, the one with more points wins, and of equals the later one.
    ranks = np.zeros(len(counts), np.int32)
    ranks[peaks] = np.arange(1, len(peaks) + 1)
    busy = np.flatnonzero(counts > GROWTH_POINTS)
    around_busy = busy[:, None] + _neighbourhood(1, pitch)
    for _ in range(GROWTH_STEPS):
        ranks[busy] = ranks[around_busy].max(1)

    names = (peaks // pitch - SEED_RADIUS) * shape[1] + peaks % pitch - SEED_RADIUS + 1
    return np.append(0, names)[ranks[bins]]


def _flows_of_shapes(points: np.ndarray, objects: Groups, iterations: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(point, 2): the unit vectors up the slope of heat that has spread through each object from its middle."""
    count = len(points)
    pitch = shape[1] + 2
    places = (points[:, 0] + 1) * pitch + points[:, 1] + 1
    point_at = np.full((shape[0] + 2) * pitch, count, np.int32)
    point_at[places] = np.arange(count)

    # A neighbour outside the object is the extra point `count`, which stays cold.
    neighbours = point_at[places[:, None] + _neighbourhood(1, pitch)]
    neighbours[np.append(objects.numbers, -1)[neighbours] != objects.numbers[:, None]] = count
    heat = _diffuse(neighbours, _middles(points, objects), iterations, iterations[objects.numbers])

    _, above, _, left, _, right, _, below, _ = neighbours.T
    slopes = np.stack([heat[below] - heat[above], heat[right] - heat[left]], 1)
    return slopes / (np.hypot(*slopes.T)[:, None] + 1e-60)


def _middles(points: np.ndarray, objects: Groups) -> np.ndarray:
    """Each object's first point among those nearest to its centroid. Whole numbers keep that exact."""
    sums = objects.reduce(np.add, points)
    offsets = (points * objects.sizes[objects.numbers, None] - sums[objects.numbers]).astype(np.float64)
    distances = (offsets**2).sum(1).astype(np.float32)
    return np.lexsort((distances, objects.numbers))[objects.firsts]


def _diffuse(
    neighbours: np.ndarray, middles: np.ndarray, iterations: np.ndarray, point_iterations: np.ndarray
) -> np.ndarray:
    """Each point's heat. An iteration warms the middle by 1, and then takes the mean over each point's nine."""
    count = len(neighbours)
    row_starts = np.arange(0, neighbours.size + 1, 9)
    weights = np.full(neighbours.size, 1 / 9)
    means = scipy.sparse.csr_array((weights, neighbours.ravel(), row_starts), (count, count + 1))
    heat = np.zeros(count + 1)
    final = np.zeros(count + 1)
    active = np.arange(count)
    done = 0
    for until in np.unique(iterations[iterations > 0]):
        is_active = point_iterations[active] >= until
        if is_active.mean() < 0.75:  # Finished objects are carried along until it pays to cut them out.
            active = active[is_active]
            means = means[is_active]
        for _ in range(until - done):
            heat[middles] += 1
            heat[active] = means @ heat
        done = until
        finished = active[point_iterations[active] == until]
        final[finished] = heat[finished]
    return final


def _fill_holes(seeds: np.ndarray) -> None:
    """Give each object the patches of background that touch nothing else."""
    patches, count = scipy.ndimage.label(seeds == 0)
    lowest = np.full(count + 1, np.iinfo(np.uint32).max, np.uint32)
    highest = np.zeros(count + 1, np.uint32)
    for patch_view, seed_view in ((patches, seeds), (patches.T, seeds.T)):
        lowest[patch_view[[0, -1]]] = 0
        for patch, seed in ((patch_view[1:], seed_view[:-1]), (patch_view[:-1], seed_view[1:])):
            touches = (patch > 0) & (seed > 0)
            np.minimum.at(lowest, patch[touches], seed[touches])
            np.maximum.at(highest, patch[touches], seed[touches])
    seeds += np.where(lowest == highest, highest, 0)[patches]
