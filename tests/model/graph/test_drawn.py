"""Seeded networks: their footprints, their lowered graphs and ONNX Runtime, against their own float64 values."""

from itertools import product

import numpy as np
import pytest
from onnx import numpy_helper

from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.engines.choose import open_engine
from gpuclassify.model.onnx.graph.lower import Unlowerable, lower
from tests import graphs

WAYS = {"padded": "tiles", "valid": "tiles", "global": "blended", "patch": "windows"}


def check_values(net, model):
    first = net.size((1, 2, 3)[-net.axes :])
    graph = lower(model.body.files["0"], model.footprint, model.channels, first)
    with open_engine(model, EngineOptions("cpu")) as engine:
        assert engine.info.engine == "onnxruntime"
        for size in (first, net.size(0)) if model.footprint.tiling == "tiles" else (first,):
            image = net.rng.normal(size=(net.channels, *size)).astype("f4")
            expected = net.scores(image)
            assert graph.shapes(size)[-1] == (len(expected), expected.shape[1:])
            np.testing.assert_allclose(graph.reference(image), expected, 0, 2e-5)
            np.testing.assert_allclose(engine.scores(image, 1), expected, 0, 1e-4)


def check_tiles(net, footprint):
    """Along each axis, a part of the input gives the whole's values, but for a halo at its cut edges."""
    for axis in range(3 - net.axes, 3):
        before, after = (side[axis] for side in footprint.halo)
        step, lost = footprint.alignment[axis], footprint.rim.before[axis]
        more = np.where(np.arange(3) == axis, (before + after) // step + 5, 0)[-net.axes :]
        image = net.rng.normal(size=(net.channels, *net.size(more)))
        whole = np.moveaxis(net.scores(image), 1 + axis, 0)
        part = net.scores(image.take(range(step, image.shape[1 + axis] - 2 * step), 1 + axis))
        kept = np.arange(before, image.shape[1 + axis] - 3 * step - after) - lost
        assert len(kept) >= step
        np.testing.assert_allclose(np.moveaxis(part, 1 + axis, 0)[kept], whole[kept + step], 0, 1e-12)


def check(seed, axes, kind):
    net = graphs.draw(seed, axes, kind)
    model = net.model()
    footprint = model.footprint
    assert (footprint.tiling, footprint.axes, model.head.ending) == (
        WAYS[kind],
        axes,
        net.ending and net.ending.lower(),
    )
    if kind != "patch":
        assert (footprint.alignment[-axes:], footprint.rim.before[-axes:]) == (net.stride, net.rim)
        assert not footprint.is_fixed_size and not any(
            np.subtract(net.size(), footprint.min_input) % footprint.alignment
        )
        assert all(np.less_equal(footprint.min_input, net.size()))
    check_values(net, model)
    if footprint.tiling == "tiles":
        check_tiles(net, footprint)


@pytest.mark.parametrize(("seed", "axes", "kind"), list(product(range(3), (2, 3), WAYS)))
def test_a_drawn_network(seed, axes, kind):
    check(seed * 8 + axes + 2 * graphs.KINDS.index(kind), axes, kind)


@pytest.mark.parametrize("seed", range(16))
def test_a_drawn_transformer(seed):
    net = graphs.draw(seed, 2 + seed % 2, "transformer")
    model = net.model()
    assert model.footprint.tiling in ("blended", "windows") and model.footprint.window == net.size()
    check_values(net, model)


def test_a_query_with_every_key_masked_is_left_to_onnx_runtime():
    net = graphs.draw(10, 2, "transformer", levels=1)
    (mask,) = (tensor for tensor in net.tensors if np.isneginf(numpy_helper.to_array(tensor)).any())
    values = numpy_helper.to_array(mask).copy()
    values[0] = -np.inf
    mask.raw_data = values.tobytes()
    model = net.model()
    with pytest.raises(Unlowerable, match="Add"):
        lower(model.body.files["0"], model.footprint, model.channels, net.size())
