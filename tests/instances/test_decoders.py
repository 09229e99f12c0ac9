"""The decoders on the CPU: against known objects, against plain versions of their steps, and on noise."""

import heapq

import numpy as np
import pytest
from scipy import ndimage
from skimage import measure

from gpuclassify.box import Box, Halo, triple
from gpuclassify.engines.base.decoders import polygons
from gpuclassify.engines.base.decoders.decode import decode
from gpuclassify.engines.base.decoders.search import ObjectCut, Search
from gpuclassify.errors import GpuClassifyError
from gpuclassify.model.decoders import Watershed
from tests.instances.scenes import DECODERS, RAYS, balls, decoded, f1, maps_of, numbered, whole_search


@pytest.mark.parametrize("kind", ["flows", "polygons", "boundary", "shape"])
def test_touching_objects_are_told_apart_and_keep_their_size(kind):
    truth = balls((150, 170), 0)
    assert ndimage.label(truth)[1] < 0.8 * truth.max()
    found = decoded(kind, maps_of(kind, truth))
    assert f1(found, truth, 0.75) > 0.9
    assert np.count_nonzero(found) == pytest.approx(np.count_nonzero(truth), rel=0.04)


@pytest.mark.parametrize("kind", ["boundary", "shape"])
def test_the_watershed_splits_volumes(kind):
    truth = balls((36, 44, 48), 1, (6, 9))
    found = decoded(kind, maps_of(kind, truth))
    assert f1(found, truth, 0.75) > 0.85
    assert np.count_nonzero(found) == pytest.approx(np.count_nonzero(truth), rel=0.02)


@pytest.mark.parametrize("shape", [(1, 40, 44), (9, 12, 14)])
def test_each_pixel_gets_the_seed_that_a_flood_from_it_meets_first(shape):
    random = np.random.default_rng(0)
    inside = np.float32(random.permutation(np.prod(shape)).reshape(shape) / np.prod(shape))
    foreground = (random.random(shape) < 0.7) | (inside > 0.95)
    decoder = Watershed(threshold=0.95, min_size=0, objects=1, boundary=2)
    probabilities = np.stack([0 * inside, inside, np.where(foreground, 1, -1) - inside], dtype="f4")
    seeds, count = ndimage.label(inside > np.float32(0.95))

    def first_seed(start):
        edges, reached = [((), start)], set()
        while edges and not seeds[edges[0][1]]:
            pixel = heapq.heappop(edges)[1]
            reached.add(pixel)
            for other in map(tuple, np.clip(pixel + np.r_[np.eye(3), -np.eye(3)], 0, np.add(shape, -1)).astype(int)):
                if foreground[other] and other not in reached:
                    heapq.heappush(edges, (sorted([-inside[pixel], -inside[other]], reverse=True), other))
        return seeds[edges[0][1]] if edges else 0

    found = numbered(decode(probabilities, whole_search(decoder, shape))[0])
    pixels = [tuple(pixel) for pixel in np.argwhere(foreground)[::7]]
    assert [found[pixel] for pixel in pixels] == list(map(first_seed, pixels))
    assert count == found.max() > 20 and not found[~foreground].any()


def test_flows_that_do_not_fit_their_shape_are_dropped_and_holes_are_filled():
    y, x = np.indices((40, 80))
    ids = 1 * (np.hypot(y - 18, x - 20) < 12) + 2 * (np.hypot(y - 22, x - 60) < 12)
    maps = maps_of("flows", ids)
    maps[1:, ids == 2] *= 0.3
    maps[0, 12, 23] = -4
    np.testing.assert_array_equal(numbered(decoded("flows", maps, flow_threshold=0)), ids)
    np.testing.assert_array_equal(numbered(decoded("flows", maps)), ids == 1)
    assert not decoded("flows", maps, min_size=500).any()
    assert not decoded("flows", maps[:, 4:32, 6:34]).any()  # It covers over 40% of this image.


def test_shared_areas_are_those_of_fine_rasters():
    random = np.random.default_rng(0)
    units = polygons.directions(DECODERS["polygons"])
    first, *others = np.float32(random.uniform(2, 9, (7, RAYS, 1)) * units + random.uniform(-5, 5, (7, 1, 2)))
    points = np.mgrid[-14:14:0.1, -14:14:0.1].reshape(2, -1).T
    in_first = points[measure.points_in_poly(points, first)]
    counted = [measure.points_in_poly(in_first, other).sum() / 100 for other in [first, *others]]
    np.testing.assert_allclose(polygons.shared_areas(first, np.array([first, *others])), counted, atol=0.3)


@pytest.mark.parametrize("limit", [0.1, 0.4, 0.8])
def test_suppression_is_that_of_a_plain_greedy_loop(limit):
    random = np.random.default_rng(1)
    maps = np.float32(random.uniform(2, 7, (1, 30, 34)) * random.uniform(0.8, 1.2, (1 + RAYS, 30, 34)))
    maps[0] = random.normal(0, 1, (30, 34))
    units = polygons.directions(DECODERS["polygons"])

    def shared(a, b):
        return polygons.shared_areas(a, b[None])[0]

    expected = np.zeros((30, 34), int)
    kept = []
    for _, y, x in sorted(
        (-maps[0, y, x], y, x) for y in range(4, 26, 2) for x in range(4, 30, 2) if maps[0, y, x] > 0
    ):
        own = maps[1:, y, x, None] * units + (y, x)
        if all(shared(own, other) <= limit * min(shared(own, own), shared(other, other)) for other in kept):
            kept.append(own)
            expected[measure.grid_points_in_poly(expected.shape, own) & (expected == 0)] = 1 + y * 34 + x
    assert len(kept) > 5
    np.testing.assert_array_equal(decoded("polygons", maps, nms_threshold=limit), expected)


def smooth_noise(kind, shape, seed):
    """Maps whose objects have any shape, and depend on each other in chains."""
    count = len(maps_of(kind, np.ones((3,) * len(shape), int)))
    maps = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(count, *shape)), (0, *[2.5] * len(shape)))
    maps *= 3 / maps.std()
    if kind == "polygons":
        maps[1:] = 4 + maps[1:] / 4
    if kind == "flows":
        maps[1:] = 6 * np.array(np.gradient(maps[0]))
    return np.float32(maps - 2 * (kind == "shape") * (np.arange(count) == 1).reshape(-1, *[1] * len(shape)))


def search_in_part(kind, shape, random):
    """A search in a random box of an image, and that box."""
    image = Box((0, 0, 0), (1, *shape)[-3:])
    start = random.integers(0, np.maximum(np.subtract(image.shape, 8), 1))
    wanted = image.between(start, start + random.integers(1, 24, 3)).intersect(image)
    box = wanted.grow(Halo(*map(triple, random.integers(1, 45 if len(shape) == 2 else 25, (2, 3))))).intersect(image)
    moved = [Box(triple(np.subtract(each.start, box.start)), each.shape) for each in (wanted, image)]
    return Search(DECODERS[kind], box.shape, *moved), box


@pytest.mark.parametrize(
    ("kind", "shape"), [*((kind, (110, 120)) for kind in DECODERS), ("boundary", (30, 34, 40)), ("shape", (20, 34, 40))]
)
@pytest.mark.parametrize("is_noise", [False, True])
def test_a_box_gives_the_whole_images_objects_or_asks_for_more(kind, shape, is_noise):
    maps = smooth_noise(kind, shape, 2) if is_noise else maps_of(kind, balls(shape, 2, (4, 8)))
    whole = decoded(kind, maps).reshape((1, *shape)[-3:])
    assert len(np.unique(whole)) > 1
    if not DECODERS[kind].shape_maps:
        maps = np.exp(maps) / np.exp(maps).sum(0)
    maps = maps.reshape(len(maps), *whole.shape)

    random = np.random.default_rng(3)
    cuts = 0
    for _ in range(25):
        search, box = search_in_part(kind, shape, random)
        in_image = box.within(Box((0, 0, 0), whole.shape))
        try:
            (seeds,) = decode(maps[:, *in_image], search)
        except ObjectCut:
            cuts += 1
            continue
        names = np.append(0, 1 + np.arange(whole.size).reshape(whole.shape)[in_image])
        wanted = search.wanted.within(Box((0, 0, 0), box.shape))
        np.testing.assert_array_equal(names[seeds][wanted], whole[in_image][wanted])
    assert cuts > 0
    assert is_noise or cuts < 25


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (40, 30)])
@pytest.mark.parametrize("value", [-9, 0, 9])
def test_flat_maps_of_any_size_give_no_more_than_they_hold(kind, shape, value):
    maps = np.zeros_like(maps_of(kind, np.ones(shape, int)))
    maps[0] = value
    has_one_object = kind in ("shape", "boundary", "membranes") and np.prod(shape) > 16
    found = decoded(kind, maps, min_size=16)
    assert len(np.unique(found[found > 0])) <= has_one_object


def test_polygons_of_noise_end_at_a_limit(monkeypatch):
    monkeypatch.setattr(polygons, "FREE_WORK", 2**18)
    maps = np.random.default_rng(0).normal(0, 10, (1 + RAYS, 100, 100)).astype("f4")
    with pytest.raises(GpuClassifyError, match="too scattered to be objects"):
        decoded("polygons", maps)
