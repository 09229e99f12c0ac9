"""Small U-Nets in NumPy, and an engine that runs them, so that the tests of tiles need no other engine to be right."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.box import Halo
from gpuclassify.engines import choose
from gpuclassify.engines.base.host import HostEngine
from gpuclassify.engines.base.interface import EngineInfo
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.graphs import Graphs
from gpuclassify.model.network import Head, Model
from gpuclassify.model.normalization import Normalization


class UNet:
    """Of one level, in float64. Its convolutions pad with zeros unless it is `valid`."""

    def __init__(self, stride, scores=3, valid=False, norm=False, seed=0):
        self.stride, self.scores, self.valid, self.norm = np.array(stride), scores, valid, norm
        random, self.axes = np.random.default_rng(seed), len(stride)
        shapes = [(2, 1, *[3] * self.axes), (2, 2, *[3] * self.axes), (scores, 2, *[3] * self.axes)]
        self.weights = [random.normal(0, 2 / np.prod(shape[1:]) ** 0.5, shape) for shape in shapes]
        self.rim = (2 + self.stride) * valid
        self.least = 2 + self.stride * (2 - (-3 // self.stride)) if valid else self.stride

    def _convolve(self, maps, weights):
        maps = maps if self.valid else np.pad(maps, [(0, 0)] + [(1, 1)] * self.axes)
        windows = sliding_window_view(maps, weights.shape[2:], range(1, self.axes + 1))
        return np.tensordot(weights, windows, (range(1, self.axes + 2), [0, *range(-self.axes, 0)])) + 0.3

    def __call__(self, image):
        assert (np.array(image.shape[1:]) >= self.least).all()
        assert not ((image.shape[1:] - self.least) % self.stride).any()
        fine = np.tanh(self._convolve(np.float64(image), self.weights[0]))
        if self.norm:
            fine -= 3 * fine.mean(tuple(range(1, fine.ndim)), keepdims=True)
        coarse = np.tanh(self._convolve(fine[:, *(slice(None, None, by) for by in self.stride)], self.weights[1]))
        for axis, by in enumerate(self.stride, 1):
            coarse = coarse.repeat(by, axis)
        skip = fine[:, *(slice(by, -by) for by in self.stride)] if self.valid else fine
        return self._convolve(coarse + skip, self.weights[2])

    def model(self, window=None, bound=False, **description):
        def deep(sides, depth):
            return (depth, *map(int, sides))[-3:]

        halo, rim = Halo(deep(2 * self.stride + 1, 0), deep(self.stride + 2, 0)), deep(self.rim, 0)
        footprint = Footprint(
            "blended" if self.norm else "tiles",
            self.axes,
            Halo(rim, rim) if self.norm else halo,
            Halo(rim, rim),
            deep(self.stride, 1),
            deep(self.least, 1),
            window and deep(window, 1),
            bound,
        )
        body = Graphs(description.pop("graphs", {"0": self}))
        head = Head(self.scores, description.pop("ending", None), description.pop("region_labels", ()))
        description = {"normalization": Normalization.parse("none"), "original_digest": "0" * 64} | description
        return Model(body, head, footprint, 1, **description)


class StandIn(HostEngine):
    """Runs a model whose graphs are functions, and lists the shapes that it was given."""

    info, tile_side, concurrency, room = EngineInfo("cpu", "stand-in", "fp64"), 64, 1, 2**24

    def __init__(self, model, seen):
        self.model, self._seen = model, seen

    def fits(self, shape):
        return np.prod(shape) <= self.room

    def scores(self, image, step):
        self._seen.append(image.shape[1:])
        footprint = self.model.footprint
        assert image.shape[1:] == footprint.window or not footprint.is_fixed_size
        given = image if footprint.axes == 3 else image[:, 0]
        mean = np.mean([network(given) for network in self.model.body.files.values()], 0, np.float64)
        return np.float32(mean if footprint.axes == 3 else mean[:, None])


@contextmanager
def standing_in():
    """Gives the shapes that networks are run on."""
    seen = []
    with patch.object(choose, "open_engine", lambda model, _: StandIn(model, seen)):
        yield seen
