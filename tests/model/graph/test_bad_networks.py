"""Networks that must be refused, with the cause and the way round."""

import random
import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest

from gpuclassify.errors import ModelError
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.footprint import with_window
from gpuclassify.model.load import load_model
from gpuclassify.model.onnx.graph.build import graph_model
from tests import graphs
from tests.model.onnx.graphs import save
from tests.model.onnx.test_fuzz import damage_graph

HUGE = [2**20, 2**20]
BRANCH = "then_branch = a () => (float[] a) {{ a = Relu(c) }}, else_branch = b () => (float[] b) {{ b = {} }}"
BAD = {
    r"\(Mine\): it is a custom operator; export": ("y = Mine(c)", {}),
    r"\(Relu\): it is a custom operator": ("y = other.Relu(c)", {}),
    "256 x 256 gives 192 x 192.*resize the output": ("y = Resize(c, , s)", {"s": [1.0, 1, 0.75, 0.75]}),
    "256 x 256 gives 512 x 512": ("y = Resize(c, , s)", {"s": [1.0, 1, 2, 2]}),
    r"\(NonZero\): the size of its output does not follow": ("y = NonZero(c)", {}),
    "neither a map of it nor one score for each class": ("y = Reshape(c, s)", {"s": [1, 2, 2, 2, -1]}),
    "scores, not its labels": ("y = ArgMax<axis=1>(c)", {}),
    "does not store the window's size.*--window": ("y = GlobalMaxPool(c)", {}),
    r"it is random.*eval\(\)": ("n = RandomNormalLike(c); y = Add(c, n)", {}),
    "training mode": ("y = Dropout(c, p, on)", {"p": 0.5, "on": True}),
    "not finite": ("y = Add(c, k)", {"k": np.nan}),
    r"\(Add\): some weights are not finite": ("y = Add(c, k)", {"k": -np.inf}),
    "a variance is negative": ("y = BatchNormalization(c, k, k, k, k)", {"k": [-1.0] * 2}),
    "do not fit its input": ("y = Conv(c, w)", {}),
    "branches on the pixels": (f"m = ReduceMax(c); t = Cast<to=9>(m); y = If<{BRANCH.format('Neg(c)')}>(t)", {}),
    "ConstantOfShape.*limit": ("k = ConstantOfShape(s); y = Add(c, k)", {"s": HUGE}),
    "If.*ConstantOfShape.*limit": (f"y = If<{BRANCH.format('ConstantOfShape(s)')}>(t)", {"s": HUGE, "t": True}),
    "Tile.*limit": ("t = Tile(c, s); y = ReduceMax(t, a)", {"s": [1, 2**20, 1, 1], "a": [1]}),
    "its padding.*limit": ("y = MaxPool<kernel_shape=[2,2], pads=[99999,0,0,0]>(c)", {}),
    "operations for one pixel.*limit": (
        "t = Tile(c, s); y = MaxPool<kernel_shape=[999,999], pads=[499,499,499,499]>(t)",
        {"s": [1, 500, 1, 1]},
    ),
    "the side of its input.*limit": ("y = Relu(c)", {"window": "1,1,99999,99999"}),
}


@pytest.mark.parametrize("complaint", BAD)
def test_it_is_refused_in_little_memory(tmp_path, complaint):
    body, options = BAD[complaint]
    path = save(tmp_path / "m.onnx", f"c = Conv(x, w); {body}", **{"window": "N,1,H,W", "w": (2, 1, 1, 1)} | options)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=rf"m\.onnx: .*{complaint}"):
            load_model(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_several_inputs(tmp_path):
    model = graphs.draw(0).proto()
    model.graph.input.append(onnx.helper.make_tensor_value_info("prompt", 1, [2]))
    onnx.save(model, path := tmp_path / "m.onnx")
    with pytest.raises(ModelError, match=r"2 inputs \('x', 'prompt'\).*export a wrapper"):
        load_model(path)


def test_no_graph_that_is_kept_names_another_file(tmp_path):
    net = graphs.draw(0)
    onnx.save(net.proto(), path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert load_model(path).digest == net.model().digest
    with pytest.raises(InvalidModel, match="another file"):
        graph_model({"0": path.read_bytes()})


def test_functions_are_inlined_within_the_limit():
    def nested(depth):
        header = '<ir_version: 9, opset_import: ["": 18, "f": 1]> net (float[N,1,H,W] x) => (float y) { y = f.F0(x) }'
        bodies = [f"b = f.F{n + 1}(a) c = f.F{n + 1}(b)" for n in range(depth)] + ["c = Relu(a)"]
        start = '<domain: "f", opset_import: ["": 18, "f": 1]>'
        return onnx.parser.parse_model(
            header + "".join(f"{start} F{n} (a) => (c) {{ {body} }}" for n, body in enumerate(bodies))
        )

    assert graph_model({"0": nested(2)}).footprint.tiling == "tiles"
    with pytest.raises(InvalidModel, match=r"number of nodes.*limit"):
        graph_model({"0": nested(30)})


def test_folds_must_be_one_network():
    with pytest.raises(InvalidModel, match="not the same network"):
        graph_model({"0": graphs.draw(0).proto(), "1": graphs.draw(1).proto()})


def test_a_window_must_fit_the_stride():
    footprint = graphs.draw(0, kind="global", levels=2).model().footprint
    assert with_window(footprint, (1, 32, 36)).window == (1, 32, 36)
    with pytest.raises(InvalidModel, match="32x36 would do"):
        with_window(footprint, (1, 30, 33))


def test_the_digest_covers_the_description_and_not_the_provenance():
    model = graphs.draw(0, scores=2).model()
    assert replace(model, provenance={"a": "b"}).digest == model.digest
    assert replace(model, class_names=("a", "b")).digest != model.digest


@pytest.mark.filterwarnings("error")
def test_damaged_graphs_give_a_model_or_a_clear_error(seeds=range(120)):
    read = 0
    for seed in seeds:
        model = graphs.draw(seed, 2 + seed % 2, graphs.KINDS[seed // 2 % 4], levels=1).proto()
        damage_graph(random.Random(seed), model.graph)
        try:
            read += bool(graph_model({"0": model}))
        except InvalidModel:
            continue
    assert 10 < read < len(seeds) - 10
