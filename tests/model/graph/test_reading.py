"""What is read from a graph's operators: that it takes any size, and that it gives probabilities."""

import json

import numpy as np
import onnxruntime
import pytest
import tifffile

from gpuclassify import Classifier
from gpuclassify.model.load import load_model
from gpuclassify.model.onnx.graph import build
from gpuclassify.model.onnx.graph.lower import lower
from tests.model.onnx.graphs import save

DOWN = "c = Conv<pads=[3,3,3,3]>(x, w); p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)"
UP = {
    "a resize": 'u = Resize<mode="linear">(p, , , whole)',
    "a repeat": "a = Unsqueeze(p, axes); t = Tile(a, twice); u = Reshape(t, whole)",
    "a shuffle": "a = Reshape(c, groups); t = Transpose<perm=[0,2,1,3,4]>(a); u = Reshape(t, whole)",
    "an empty skip": "r = Resize(p, , , whole); e = ConstantOfShape(empty); u = Concat<axis=1>(r, e)",
    "a crop of nothing": "r = Resize(p, , , whole); u = Slice(r, zeros, whole)",
}


def exported(path, up, rows, cols):
    """A small U-Net, as an exporter writes it for one size."""
    sizes = {"whole": [1, 4, rows, cols], "groups": [1, 2, 2, rows, cols], "empty": [1, 0, rows, cols]}
    others = {"axes": [3, 5], "twice": [1, 1, 1, 2, 1, 2], "zeros": [0] * 4}
    body = f"{DOWN}; {up}; j = Concat<axis=1>(u, c); y = Conv<pads=[1,1,1,1]>(j, v)"
    return save(path, body, f"1,1,{rows},{cols}", w=(4, 1, 7, 7), v=(3, 8, 3, 3), **sizes, **others)


def as_written(path, image):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options).run(None, {"x": image[None, None]})[0][0]


@pytest.mark.parametrize("name", UP)
def test_a_local_network_that_was_exported_at_one_size_gets_exact_tiles(name, cli, tmp_path):
    small = exported(tmp_path / "small.onnx", UP[name], 8, 8)
    image = np.random.default_rng(0).normal(size=(40, 52)).astype("f4")
    expected = as_written(exported(tmp_path / "whole.onnx", UP[name], 40, 52), image)
    with Classifier(small, device="cpu", normalize="none", activation="none", border="valid", tile=16) as classifier:
        np.testing.assert_allclose(classifier.predict(image), expected, 0, 1e-5)

    model = load_model(small)
    assert (model.footprint.tiling, model.footprint.is_fixed_size) == ("tiles", False)
    graph = lower(model.body.files["0"], model.footprint, 1, (1, 40, 52))
    np.testing.assert_allclose(graph.reference(image[None, None])[:, 0], expected, 0, 1e-5)
    cli("convert", small, tmp_path / "small.h5")
    assert load_model(tmp_path / "small.h5").digest == model.digest


def test_a_pool_over_the_whole_export_stays_one_over_a_window(tmp_path):
    up = "g = AveragePool<kernel_shape=[4,4], strides=[4,4]>(p); u = Resize(g, , , whole)"
    footprint = load_model(exported(tmp_path / "m.onnx", up, 8, 8)).footprint
    assert (footprint.tiling, footprint.window) == ("blended", (1, 8, 8))


POOL = 'c = Conv(x, w); y = MaxPool<kernel_shape=[3,3], dilations=[2,2], auto_pad="SAME_UPPER">(c)'


@pytest.mark.parametrize("step", ["_freed", "_corrections"])
def test_results_from_before_a_correction_are_not_done(step, classify, tmp_path, monkeypatch):
    if step == "_freed":
        model = exported(tmp_path / "m.onnx", UP["a resize"], 8, 8)
    else:
        model = save(tmp_path / "m.onnx", POOL, "N,1,H,W", w=(2, 1, 1, 1))
    tifffile.imwrite(tmp_path / "a.tif", np.random.default_rng(0).integers(0, 255, (16, 16), "u1"))
    with monkeypatch.context() as earlier:
        earlier.setattr(build, step, lambda *_: {})
        classify("--normalize", "0:255", inputs=["a.tif"], model=model)
    assert "was made with another" in classify("--normalize", "0:255", inputs=["a.tif"], model=model, status=1).output


SOFTMAXES = "p = Softmax<axis=1>(a); q = Softmax<axis=1>(b)"
ENDS = {  # Whether they give probabilities, and whether those sum to 1.
    f"{SOFTMAXES}; s = Add(p, q); y = Mul(s, half)": (True, True),
    f"{SOFTMAXES}; s = Concat<axis=0>(p, q); y = ReduceMean(s, first)": (True, True),
    "e = Exp(a); s = ReduceSum(e, second); y = Div(e, s)": (True, True),
    "l = LogSoftmax<axis=1>(a); y = Exp(l)": (True, True),
    "p = Sigmoid(a); q = Sigmoid(b); y = Mean(p, q)": (True, False),
    "p = Softmax<axis=1>(a); y = Gather<axis=1>(p, second)": (True, False),
    "p = Sigmoid(a); y = Mul(p, b)": (False, False),
    f"{SOFTMAXES}; y = Sub(p, q)": (False, False),
}


@pytest.mark.parametrize("end", ENDS)
def test_probabilities_get_no_second_activation(end, tmp_path):
    body = f"a = Conv(x, v); b = Conv(x, w); {end}"
    path = save(tmp_path / "m.onnx", body, "1,1,H,W", v=(3, 1, 1, 1), w=(3, 1, 1, 1), half=0.5, first=[0], second=[1])
    head = load_model(path).head
    assert (head.gives_probabilities, head.sums_to_one) == ENDS[end]
    if head.gives_probabilities:
        image = np.random.default_rng(0).normal(size=(8, 8)).astype("f4")
        with Classifier(path, device="cpu", normalize="none") as classifier:
            np.testing.assert_allclose(classifier.predict(image), as_written(path, image), 0, 1e-6)


@pytest.mark.parametrize(("operator", "engine"), [("Relu", "graph"), ("Hardmax", "onnxruntime")])
def test_inspect_names_the_engine_and_the_operator_that_decides_it(operator, engine, cli, tmp_path):
    path = save(tmp_path / "m.onnx", f"c = Conv(x, w); y = {operator}(c)", "N,1,H,W", w=(2, 1, 3, 3))
    engines = json.loads(cli("inspect", path, "--json").stdout)["engines"]
    assert [engines[device]["engine"] for device in ("gpu", "older gpu", "cpu")] == [engine, engine, "onnxruntime"]
    assert ("node 1 (Hardmax)" in engines["gpu"]["reason"]) == (engine == "onnxruntime")
