import numpy as np
import pytest

from gpuclassify.box import Box
from gpuclassify.pipeline.tiles.frame import Frame
from gpuclassify.pipeline.tiles.statistics import population
from gpuclassify.pipeline.tiles.statistics.background import Background
from tests.pipeline.tiles.statistics.sources import InMemory


@pytest.mark.parametrize("seed", range(30))
def test_holes_are_filled_as_scipy_fills_them(monkeypatch, seed):
    ndimage = pytest.importorskip("scipy.ndimage")
    monkeypatch.setattr(population, "PART_BYTES", 100)
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 18, 3))
    filled = rng.random((2, *shape)) < rng.choice([0, 0.3, 0.45, 0.6, 1], p=[0.05, 0.3, 0.3, 0.3, 0.05])
    pixels = np.pad(filled.astype("u1"), [(0, 0), (1, 2), (2, 1), (3, 1)])
    source = InMemory(pixels, (4, 5), (2,))
    frame = Frame(source.grid, 0)
    background = Background(population.Population(source, frame, Box((1, 2, 3), shape)))
    expected = ~ndimage.binary_fill_holes(pixels.any(0))
    for box in frame.extent.split((4, 7, 9)):
        assert np.array_equal(background(box, frame.read(source, box)), expected[box.within(frame.extent)])
