import numpy as np
import pytest

from gpuclassify.engines.base.pixels import measure
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.read import open_source
from gpuclassify.model.normalization import between
from tests.pipeline.tiles.statistics.sources import InMemory, reader_of

MEASURED = ["percentile", "zscore", "minmax", "1%:99.8%"]


def heard(plane, recipe, side=10_000):
    reader = reader_of(InMemory(plane[None]), recipe)
    for box in reader.geometry.input.extent.split((1, side, side)):
        pixels = reader.read(box)
        reader.examine(box, pixels, reader.scaling(box) or between(*measure(pixels)))
    return " ".join(reader.notices())


def specimen(dtype="u2", seed=0):
    return np.random.default_rng(seed).normal(125, 20, (400, 500)).clip(60, 190).astype(dtype)


def painted(where, values, dtype="u2"):
    plane = specimen(dtype)
    plane[where] = values
    return plane


BAR = np.where(np.arange(500) % 5, 0, 255)


@pytest.mark.parametrize("side", [10_000, 150])
@pytest.mark.parametrize(
    ("plane", "recipes", "words"),
    [
        (painted(np.s_[-30:], BAR, "u1"), MEASURED, "data bar"),
        (painted(np.s_[:, :20], -9999, "f4"), MEASURED, "marker"),
        (painted(np.s_[:5], 65535), MEASURED, "marker"),
        (painted(np.s_[:90], 0) + painted(np.s_[:90], 0).astype(bool) * np.uint16(3000), MEASURED, "border"),
        (painted(np.s_[7, 7], 60000), ["minmax"], "a few extreme values"),
        (painted(np.s_[:20, :20], specimen()[:20, :20] * 40), ["percentile"], "is clipped"),
        (specimen() * 16, ["0:255", "moments=0:25"], "100% of the pixels out of range"),
        (-specimen("f4"), ["0:255"], "100% of the pixels out of range"),
        (specimen().clip(100, 150) * 16, ["0:65535"], "nearly flat: a sample of the pixels runs from 1600 to 2400"),
        (specimen("f4") / 255, ["0:255", "moments=0:255"], "nearly flat"),
    ],
)
def test_a_stretch_that_spoils_the_specimen_is_told(plane, recipes, words, side):
    for recipe in recipes:
        assert words in heard(plane, recipe, side), recipe


@pytest.mark.parametrize("seed", range(5))
def test_sound_images_get_no_notice(seed):
    rng = np.random.default_rng(seed)
    spots = rng.poisson(100 + (rng.random((300, 400)) < 0.03) * rng.exponential(800, (300, 400))).astype("u2")
    saturated, drawing = specimen(seed=seed).clip(100, 150), rng.choice([0, 127, 255], (99, 99)).astype("u1")
    for plane in (specimen(seed=seed), spots, saturated, drawing, rng.poisson(2, (99, 99)).astype("u1")):
        assert not any(heard(plane, recipe) for recipe in [*MEASURED, "none", f"{plane.min()}:{plane.max()}"])
    assert not heard(spots, "120:2000", 64)


def test_real_micrographs_get_no_notice(data):
    paths = [*(data / "sem/images").iterdir(), *(data / "rhoana").glob("example-input*.tif")]
    assert len(paths) == 11
    for path in paths:
        with open_source(path, ReadOptions(), 1) as source:
            plane = source.read((), slice(0, source.grid.height), slice(0, source.grid.width))[0]
        assert not any(heard(plane, recipe) for recipe in [*MEASURED, "0:255"]), path
