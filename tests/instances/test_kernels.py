"""The decoders' kernels against the decoders on the CPU, through a real engine."""

from dataclasses import replace

import numpy as np
import pytest

from gpuclassify import Classifier
from gpuclassify.box import Box
from gpuclassify.engines import choose
from gpuclassify.engines.base.decoders.decode import decode
from gpuclassify.engines.base.decoders.search import ObjectCut
from gpuclassify.engines.base.interface import Pass, Request, Tile
from gpuclassify.engines.cuda import decoders
from gpuclassify.engines.cuda import engine as engine_module
from gpuclassify.engines.cuda.choose import make_plan
from gpuclassify.engines.cuda.engine import GpuEngine
from gpuclassify.model.normalization import Stretch
from gpuclassify.pipeline import margins
from tests.engines.cuda.checks import drivers
from tests.instances.scenes import DECODERS, balls, maps_of, passing_model, whole_search
from tests.instances.test_decoders import search_in_part, smooth_noise

EVERYWHERE = drivers("emulator", "cupy", "pycuda")
SHAPE = (52, 60)
VOLUME = (14, 22, 26)
WATERSHEDS = [("boundary", SHAPE), ("membranes", SHAPE), ("shape", SHAPE), ("boundary", VOLUME), ("shape", VOLUME)]


@pytest.fixture(autouse=True)
def few_blocks(monkeypatch):
    monkeypatch.setattr(decoders, "BLOCKS_PER_MULTIPROCESSOR", 1)


def open_engine(driver, kind, axes=2):
    return GpuEngine(driver, make_plan(passing_model(kind, axes), "fp32", None), "graph", "fp32")


def run(engine, maps, search):
    box = Box((0, 0, 0), search.shape)
    tile = Tile(maps.reshape(-1, *box.shape), box, box, ((Pass(box, box),),), (Stretch(),))
    return engine.run(tile, Request(tuple(range(engine.model.classes)), search=search))


def on_host(engine, maps, search):
    """A watershed gets the card's own probabilities, whose last bits may differ from the host's."""
    if search.decoder.reads == "probabilities":
        maps = run(engine, maps, whole_search(search.decoder, search.shape)).probabilities
    return decode(maps.reshape(-1, *search.shape), search)


def outcome(find):
    try:
        return find().tolist()
    except ObjectCut:
        return "cut"


@EVERYWHERE
@pytest.mark.parametrize("kind", ["flows", "polygons"])
def test_a_card_finds_the_hosts_objects(driver, kind, monkeypatch):
    monkeypatch.setattr(engine_module, "decode", None)  # The host must not stand in.
    scene = maps_of(kind, balls(SHAPE, 0, (4, 8)))
    scene[0, 8::9, 4::7] = -4  # Holes.
    decoder = DECODERS[kind]
    other = replace(decoder, min_size=40, **{"flow_threshold": 0} if kind == "flows" else {"nms_threshold": 0.1})
    with open_engine(driver, kind) as engine:
        for maps, search in (
            (scene, whole_search(decoder, SHAPE)),
            (scene, replace(whole_search(decoder, SHAPE), zoom=(1, 0.8, 0.7))),
            (smooth_noise(kind, SHAPE, 1), whole_search(other, SHAPE)),
        ):
            result = run(engine, maps, search)
            expected = decode(maps[:, None], search)
            assert len(np.unique(expected)) > 3
            np.testing.assert_array_equal(result.arrays["seeds"], expected)
            np.testing.assert_allclose(result.probabilities[1, 0], 1 / (1 + np.exp(-maps[0])), atol=1e-5)


@EVERYWHERE
@pytest.mark.parametrize(("kind", "shape"), WATERSHEDS)
def test_a_cards_watershed_is_the_hosts(driver, kind, shape, monkeypatch):
    monkeypatch.setattr(engine_module, "decode", None)
    search = whole_search(DECODERS[kind], shape)
    other = replace(whole_search(replace(DECODERS[kind], min_size=2, threshold=0.7), shape), spacing=(2.3, 1, 1.2))
    scene = maps_of(kind, balls(shape, 0, (3, 6)))
    noise = smooth_noise(kind, shape, 1) + np.random.default_rng(0).normal(0, 1, scene.shape).astype("f4")
    with open_engine(driver, kind, len(shape)) as engine:
        for maps, each in ((scene, search), (scene.round(), other), (noise, replace(other, classes_overlap=True))):
            result = run(engine, maps, each)
            expected = decode(result.probabilities, each)
            assert len(np.unique(expected)) > 3
            np.testing.assert_array_equal(result.arrays["seeds"], expected)


@EVERYWHERE
@pytest.mark.parametrize(("kind", "shape"), [("flows", SHAPE), ("polygons", SHAPE), *WATERSHEDS])
def test_a_card_asks_for_a_margin_where_the_host_does(driver, kind, shape):
    maps = maps_of(kind, balls(shape, 1, (3, 5)))
    whole = Box((0, 0, 0), (1, *shape)[-3:])
    random = np.random.default_rng(0)
    cuts = []
    with open_engine(driver, kind, len(shape)) as engine:
        while len(cuts) < 5 or len(set(cuts)) < 2:
            search, box = search_in_part(kind, shape, random)
            part = maps.reshape(-1, *whole.shape)[:, *box.within(whole)]
            expected = outcome(lambda: on_host(engine, part, search))  # noqa: B023
            assert outcome(lambda: run(engine, part, search).arrays["seeds"]) == expected  # noqa: B023
            cuts.append(expected == "cut")
            assert len(cuts) < 30


@EVERYWHERE
@pytest.mark.parametrize("kind", ["polygons", "boundary"])
def test_the_host_finishes_what_the_rounds_leave_open(driver, kind, monkeypatch):
    monkeypatch.setattr(decoders, "ROUNDS", 1)
    maps = smooth_noise(kind, SHAPE, 1)
    search = whole_search(DECODERS[kind], SHAPE)
    with open_engine(driver, kind) as engine:
        np.testing.assert_array_equal(run(engine, maps, search).arrays["seeds"], on_host(engine, maps, search))


@EVERYWHERE
@pytest.mark.parametrize(
    ("kind", "options"),
    [("polygons", {"rescale": 0.7}), ("polygons", {"rescale": 1.3}), ("boundary", {"rescale": 0.8, "symmetries": 4})],
)
def test_a_card_finds_the_hosts_objects_in_resampled_tiles(driver, kind, options, monkeypatch):
    monkeypatch.setattr(margins, "FIRST_MARGINS", {DECODERS[kind].name: 16})
    maps = maps_of(kind, balls((40, 70), 0, (4, 7)))
    with Classifier(passing_model(kind), device="cpu", **options) as classifier:
        expected = classifier.instances(maps)
    monkeypatch.setattr(choose, "open_engine", lambda *_: open_engine(driver, kind))
    with Classifier(passing_model(kind), tile=40, **options) as classifier:
        np.testing.assert_array_equal(classifier.instances(maps), expected)
    assert expected.max() > 5
