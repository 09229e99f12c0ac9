"""Transformers, and networks whose weights are too large for protocol buffers. Small ones stand in for those."""

import random
import tracemalloc
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest

from gpuclassify import Classifier
from gpuclassify.engines.cpu.runtime import OnnxRuntime
from gpuclassify.engines.cuda.choose import make_plan
from gpuclassify.errors import ModelError
from gpuclassify.kernels.architecture import Architecture
from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.formats import native
from gpuclassify.model.load import load_model
from gpuclassify.model.onnx import large
from gpuclassify.model.onnx.file import parse_apart
from gpuclassify.model.onnx.read import read
from tests.graphs import softmax
from tests.model.onnx.graphs import save

BODY = "c = Conv(x, w); f = Flatten(c); m = MatMul(f, a); r = Add(m, f); y = Gemm(r, b)"
IMAGE = np.random.default_rng(0).normal(size=(6, 6)).astype("f4")


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.setattr(large, "MAX_PLAIN_VALUES", 1000)
    monkeypatch.setattr(large, "MIN_LARGE_VALUES", 100)
    return save(tmp_path / "m.onnx", BODY, "1,1,6,6", w=(2, 1, 1, 1), a=(72, 72), b=(72, 3))


def as_written(file):
    return onnxruntime.InferenceSession(file).run(None, {"x": IMAGE[None, None]})[0][0]


def predicted(path):
    with Classifier(path, device="cpu", normalize="none", activation="none", border="valid") as classifier:
        return classifier.predict(IMAGE)[:, 0, 0]


def test_a_large_network_is_the_same_from_one_file_from_two_and_converted(network, cli, tmp_path):
    external = tmp_path / "external.onnx"
    onnx.save(onnx.load(network), external, save_as_external_data=True, size_threshold=0)
    assert cli("convert", external, tmp_path / "m.h5").exit_code == 0
    paths = network, external, tmp_path / "m.h5"
    assert len({load_model(path).digest for path in paths}) == 1
    for path in paths:
        np.testing.assert_allclose(predicted(path), as_written(network), 0, 1e-5)


def test_its_file_is_still_onnx_and_its_weights_are_not_copied(network):
    file = load_model(network).body.files["0"]
    np.testing.assert_allclose(as_written(file), as_written(network), 0, 1e-6)
    model, weights = parse_apart(file)
    assert list(weights) == ["a", "b"] and model.ByteSize() < 1000
    for values in weights.values():
        assert values.flags.aligned and np.shares_memory(values, np.frombuffer(file, "u1"))


def test_a_large_network_is_read_and_sent_to_a_card_in_little_more_than_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(large, "MAX_PLAIN_VALUES", 1000)
    monkeypatch.setattr(native, "GRAPH_CHUNK_BYTES", 2**18)
    monkeypatch.setattr("gpuclassify.engines.cuda.graph_program.compile_all", lambda driver, sources: sources)
    layers = "".join(f"c{n} = Conv(h{n}, w{n}); s{n} = Mul(c{n}, gain); h{n + 1} = Relu(s{n});" for n in range(16))
    body = f"h0 = Conv(x, w); {layers} g = GlobalAveragePool(h16); y = Flatten(g)"
    shapes = {f"w{n}": (576, 576, 1, 1) for n in range(16)}
    path = save(tmp_path / "m.onnx", body, "1,1,6,6", w=(576, 1, 1, 1), gain=(576, 1, 1), **shapes)
    native.write(read(path, as_graph=True), tmp_path / "m.h5")
    driver = Mock(stage=lambda array, stream: None)

    tracemalloc.start()
    try:
        model = load_model(tmp_path / "m.h5")
        _, reading_peak = tracemalloc.get_traced_memory()
        plan = make_plan(model, "fp16", Architecture(True, 227 << 10, 132))
        plan.load(driver, None)
        plan.exact().load(driver, None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    weight_bytes = 4 * model.body.parameters
    assert reading_peak < 1.3 * weight_bytes
    assert peak < 1.5 * weight_bytes


def test_a_large_network_that_gets_fewer_channels_keeps_its_weights_in_place(network, tmp_path):
    path = save(tmp_path / "two.onnx", BODY, "1,2,6,6", w=(2, 2, 1, 1), a=(72, 72), b=(72, 3))
    file = load_model(path).body.with_zero_channels(1, 2).files["0"]
    assert [values.flags.aligned for values in parse_apart(file)[1].values()] == [True, True]
    (scores,) = onnxruntime.InferenceSession(file).run(None, {"x/used": IMAGE[None, None]})
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": np.stack([IMAGE, 0 * IMAGE])[None]})
    np.testing.assert_allclose(scores, expected, 0, 1e-5)


def test_unused_weights_do_not_change_the_digest_of_a_small_network(network, tmp_path, monkeypatch):
    path = save(tmp_path / "unused.onnx", BODY, "1,1,6,6", w=(2, 1, 1, 1), a=(72, 72), b=(72, 3), unused=(99, 99))
    digests = set()
    for plain_values in (6000, 2**27):
        monkeypatch.setattr(large, "MAX_PLAIN_VALUES", plain_values)
        digests.add(load_model(path).digest)
    assert len(digests) == 1


def test_a_damaged_large_file_gives_a_model_or_a_clear_error(network, tmp_path):
    content = network.read_bytes()
    refused = 0
    for seed in range(60):
        rng = random.Random(seed)
        damaged = bytearray(content[: rng.randrange(len(content))] if seed % 4 == 0 else content)
        damaged[rng.randrange(min(500, len(damaged)))] = rng.randrange(256)
        (tmp_path / "damaged.onnx").write_bytes(damaged)
        try:
            load_model(tmp_path / "damaged.onnx")
        except ModelError:
            refused += 1
    assert 15 <= refused < 60


def test_too_many_parameters_are_refused_before_any_is_read(network, tmp_path):
    onnx.save(onnx.load(network), network, save_as_external_data=True, size_threshold=0)
    model = onnx.load(network, load_external_data=False)
    model.graph.initializer[1].dims[:] = [2**16, 2**15]
    network.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="number of parameters is 2,147,483,866; the limit is 1,610,612,736"):
        load_model(network)


@pytest.mark.parametrize(("parameters", "flops"), [(86e6, 35e9), (304e6, 123e9), (1.14e9, 3.6e12), (4e5, 37e9)])
def test_the_work_for_a_window_may_grow_with_the_weights(parameters, flops):
    limits.check_graph(True, int(parameters), int(flops), 2**24)
    with pytest.raises(InvalidModel, match="operations for one window"):
        limits.check_graph(True, int(parameters), int(100 * flops), 2**24)


def test_a_table_of_positions_is_resized_as_onnx_runtime_does(tmp_path):
    body = 'c = Conv(x, w); p = Resize<mode="cubic">(table, , , size); s = Add(c, p); t = Mul(s, c);'
    body += "g = GlobalAveragePool(t); y = Flatten(g)"
    path = save(tmp_path / "m.onnx", body, "1,1,6,6", w=(96, 1, 1, 1), table=(1, 96, 37, 37), size=[1, 96, 6, 6])
    np.testing.assert_allclose(predicted(path), as_written(path), 0, 1e-5)


BACKBONES = "hf_dinov2_embed monai_mednext3d_grn monai_swinunetr2d monai_unetr2d sam_vit_relpos smp_unet_convnext"
BACKBONES += " timm_convnext timm_efficientnet timm_vit timm_vit_attention_op"


@pytest.mark.parametrize("name", BACKBONES.split())
def test_other_peoples_backbones_run_on_the_cpu(data, name):
    model = load_model(data / f"backbones/{name}.onnx")
    stored = np.load(data / f"backbones/{name}.npz")
    image = stored["input"][0].astype("f4")
    expected = stored["expected"][0]
    with OnnxRuntime(model) as engine:
        scores = engine.scores(image if model.footprint.axes == 3 else image[:, None], 1).reshape(expected.shape)
    np.testing.assert_allclose(softmax(scores) if model.head.ending == "softmax" else scores, expected, 0, 1e-4)
    assert (model.footprint.tiling == "tiles") == (name == "smp_unet_convnext")
