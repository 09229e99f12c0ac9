"""Tiles that are alike share a recording of their launches, which changes no pixel."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Draw, Pass, Request, Tile
from gpuclassify.engines.cuda import engine as gpu_engine
from gpuclassify.engines.cuda.choose import make_engine
from gpuclassify.errors import DeviceError
from gpuclassify.gpu import libcuda
from gpuclassify.model.normalization import Stretch, between
from gpuclassify.pipeline.tiles import symmetries
from gpuclassify.pipeline.tiles.cover import Patches
from tests import reference
from tests.engines.cuda.checks import drivers, valid_tile
from tests.engines.cuda.test_engine import everywhere, two_layers
from tests.networks import maxout_model, noise
from tests.tiles import every_class, plane_tile, probabilities_of


@pytest.fixture
def calls(driver, monkeypatch):
    """Counts the driver's launches and captures."""
    counts = Counter()

    def counted(name, method):
        return lambda *arguments: counts.update([name]) or method(*arguments)

    for name in ("launch", "capture"):
        monkeypatch.setattr(driver, name, counted(name, getattr(driver, name)))
    return counts


def one_by_one(engine, cases):
    """The results with no recording."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_engine.Replays, "find", lambda *_: None)
        return [engine.run(*case) for case in cases]


def assert_same(results, right):
    for result, expected in zip(results, right, strict=True):
        assert result.scaling == expected.scaling
        np.testing.assert_equal(result.arrays, expected.arrays)


def part(model, pixels, results, views=symmetries.VIEWS[:1], scaling=None):
    """The tile for some of a plane's results."""
    whole = plane_tile(model, pixels, scaling, "mirror")
    cover = Patches(model.footprint, whole.box, views)
    box = cover.needs(pass_groups := cover.pass_groups(results))
    return replace(
        whole, pixels=whole.pixels[:, *box.within(whole.box)], box=box, results=results, pass_groups=pass_groups
    )


@everywhere
def test_like_tiles_launch_nothing_of_their_own_wherever_they_lie(driver, calls):
    model, pixels = two_layers(), noise((1, 30, 40))
    tiles = [part(model, pixels, Box((0, 1 + 4 * n, 2 + 5 * n), (1, 6, 9))) for n in range(5)]
    cases = [(tile, every_class(model, labels=True)) for tile in tiles]
    with make_engine(model, driver, "dense", "fp16") as engine:
        results = [engine.run(*case) for case in cases[:2]]
        assert calls["capture"] == 1
        calls.clear()
        results += [engine.run(*case) for case in cases[2:]]
        assert not calls
        assert_same(results, one_by_one(engine, cases))
    assert len({result.scaling for result in results}) > 1


@everywhere
def test_tiles_that_differ_in_any_way_keep_their_own_launches(driver, calls):
    model, pixels, inner = two_layers(), noise((1, 12, 12)), Box((0, 3, 3), (1, 5, 5))
    tile, request = part(model, pixels, inner), Request((0,), "uint8")
    tiles = [
        part(model, pixels, inner, symmetries.VIEWS[:2]),
        tile,
        replace(tile, pixels=tile.pixels.astype(np.uint16) * 99),
        replace(tile, scaling=between(9, 99)),
        replace(tile, inside=inner),
        part(model, pixels, inner, symmetries.VIEWS[1:2]),
        *(part(model, pixels, Box((0, top, 3), (1, 5, 5))) for top in (0, 7)),
    ]
    wishes = {"classes": (1,)}, {"dtype": "uint16"}, *({"draw": Draw((5,), top, 0, 1)} for top in (0, 1))
    cases = [(each, request) for each in tiles] + [(tile, replace(request, **wish)) for wish in wishes]
    with make_engine(model, driver, "dense", "fp16") as engine:
        right = one_by_one(engine, cases)
        assert_same([engine.run(*case) for case in cases * 3], right * 3)
    assert calls["capture"] == len(cases)


def wait_for_the_whole_card(driver):
    if driver.name == "emulator":
        raise DeviceError("operation not permitted when stream is capturing")
    libcuda.library().cuCtxSynchronize()


@everywhere
def test_a_recording_that_another_program_spoils_is_made_again(driver, monkeypatch):
    model = two_layers()
    cases = [(valid_tile(model, (6, 9), seed), every_class(model)) for seed in range(4)]
    capture = driver.capture
    attempts = []

    def spoil_the_first(launches, stream):
        attempts.append(launches)
        if len(attempts) > 1:
            return capture(launches, stream)
        return capture(lambda: (wait_for_the_whole_card(driver), launches()), stream)

    monkeypatch.setattr(driver, "capture", spoil_the_first)
    with make_engine(model, driver, "dense", "fp16") as engine:
        assert_same([engine.run(*case) for case in cases], one_by_one(engine, cases))
    assert len(attempts) == 2


@everywhere
@pytest.mark.overflows
def test_only_the_tile_that_overflows_is_redone(driver, calls):
    model = two_layers()
    quiet = plane_tile(model, noise((1, 6, 9), np.float32), (Stretch(),))
    loud = replace(quiet, pixels=quiet.pixels.copy())
    loud.pixels[0, 0, 5, 8] = 3e6
    with make_engine(model, driver, "dense", "fp16") as engine:
        before = probabilities_of(engine, quiet)
        for _ in range(3):
            redone = probabilities_of(engine, loud)
            assert reference.worst_error(redone, reference.probabilities(model, loud.pixels[0], "valid")) <= 1e-5
            np.testing.assert_array_equal(probabilities_of(engine, quiet), before)
        calls.clear()
        probabilities_of(engine, quiet)
    assert not calls and "overflow" in engine.info.precision


@everywhere
def test_threads_record_and_forget_while_buffers_grow(driver, calls, monkeypatch):
    monkeypatch.setattr(gpu_engine, "MAX_RECORDINGS", 5)
    model, count = two_layers(), 32 if driver.name == "emulator" else 600
    cases = [(valid_tile(model, (2, 9) if n % 4 else (n + 1, n + 1), n), every_class(model)) for n in range(count)]
    with make_engine(model, driver, "dense", "fp16") as engine, ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda case: engine.run(*case), cases))
        assert_same(results, one_by_one(engine, cases))
    assert calls["capture"]


@everywhere
def test_a_u_net_is_replayed_while_its_tables_come_and_go(driver, calls, monkeypatch):
    model = pytest.importorskip("tests.engines.cuda.test_stages").tiny().model()
    monkeypatch.setattr("gpuclassify.engines.cuda.graph_program.BINDINGS_KEPT", 2)
    boxes = [Box((0, 0, 0), (1, 4, width)) for width in (8, 8, 8, 8, 6, 4, 8, 8, 8, 8)]
    tiles = [Tile(noise((1, *box.shape), seed=n), box, box, ((Pass(box, box),),)) for n, box in enumerate(boxes)]
    cases = [(tile, every_class(model)) for tile in tiles]
    with make_engine(model, driver, "graph", "plain" if driver.name == "emulator" else "fp16") as engine:
        assert_same([engine.run(*case) for case in cases], one_by_one(engine, cases))
    assert calls["capture"] == 2


@everywhere
def test_one_batch_of_patches_is_replayed_and_several_are_not(driver, calls, monkeypatch):
    model = pytest.importorskip("tests.engines.cuda.test_stages").patch(2)
    monkeypatch.setattr("gpuclassify.engines.cuda.graph_plan.BATCH_PIXELS", 6 * 4 * 5)

    def column(patches, seed):
        source = Box((0, 0, 0), (1, 4 * patches, 5))
        target = Box((0, 0, 0), (1, patches, 1))
        tile = Tile(noise((1, *source.shape), seed=seed), source, target, ((Pass(source, target),),), step=4)
        return tile, every_class(model)

    cases = [column(patches, seed) for seed, patches in enumerate([6, 6, 6, 7, 7, 7])]
    with make_engine(model, driver, "graph", "plain" if driver.name == "emulator" else "fp16") as engine:
        assert_same([engine.run(*case) for case in cases], one_by_one(engine, cases))
    assert calls["capture"] == 1


@drivers("cupy", "pycuda")
@pytest.mark.parametrize(("untied", "name"), [(True, "fused"), (False, "dense")])
def test_a_large_network_is_replayed(driver, calls, untied, name):
    model = maxout_model(untied=untied)
    cases = [(valid_tile(model, (256, 256), seed), every_class(model)) for seed in range(4)]
    with make_engine(model, driver, name, "fp16") as engine:
        assert_same([engine.run(*case) for case in cases], one_by_one(engine, cases))
    assert (calls["capture"], engine.info.precision) == (1, "fp16")
