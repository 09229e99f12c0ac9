"""Transformers on the `graph` engine, against float64."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from gpuclassify.engines.cuda.graph_rewrites import rewritten
from gpuclassify.model.load import load_model
from gpuclassify.model.onnx.graph.lower import Unlowerable, lower
from gpuclassify.model.token_operations import Attention
from tests import graphs
from tests.engines.cuda.checks import drivers, on
from tests.engines.cuda.test_graph import WAYS, check, launch_names, run
from tests.reference import worst_error
from tests.transformers import sam, swin, vit

BACKBONES = [
    "timm_vit",
    "timm_vit_attention_op",
    "hf_dinov2_embed",
    "monai_unetr2d",
    "monai_swinunetr2d",
    "sam_vit_relpos",
]


def lowered(model):
    return lower(model.body.files["0"], model.footprint, model.channels, model.footprint.window)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("build", [vit, swin, sam])
def test_a_transformer_lowers(build, seed):
    net = build(seed)
    image = net.rng.normal(size=(3, *net.size())).astype("f4")
    right = net.scores(image)
    as_written = onnxruntime.InferenceSession(net.proto().SerializeToString()).run(None, {"x": image.swapaxes(0, 1)})
    np.testing.assert_allclose(as_written[0].ravel(), right.ravel(), 0, 1e-5)
    np.testing.assert_allclose(lowered(net.model()).reference(image), right, 0, 1e-5)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_softmax_along_another_axis_is_no_attention(axis):
    net = vit(0)
    (softmax,) = (node for node in net.nodes if node.op_type == "Softmax")
    softmax.attribute.extend(graphs.helper.make_node("Softmax", [], [], axis=axis).attribute)
    with pytest.raises(Unlowerable, match="Softmax"):
        lowered(net.model())


def wide_vit():
    """Wide enough for matmul.cu, which it leaves with a last group of filters and a last stage that are not full."""
    return vit(0, heads=5, head_size=40, cols=11, blocks=2)


def test_a_block_takes_few_launches():
    block = ["conv", "attention", "conv + sum", "conv + layernorm", "conv + sum"]
    assert launch_names(wide_vit())[:10] == ["input", "conv", "rearrange", "layernorm", *block, "conv + layernorm"]


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_last_block_makes_the_class_token_alone(has_bias):
    net = vit(2, blocks=2, has_bias=has_bias)
    image = net.rng.normal(size=(3, *net.size())).astype("f4")
    graph = rewritten(lowered(net.model()), net.size())
    queries = [operation.query_sites.size for operation in graph.operations if isinstance(operation, Attention)]
    assert queries == [20, 1]
    np.testing.assert_allclose(graph.reference(image), net.scores(image), 0, 1e-5)


@pytest.mark.parametrize(
    ("driver", "build", "way"),
    [on("cupy", build, way) for build in (vit, swin, sam) for way in WAYS]
    + [
        on("pycuda", vit, "fp16"),
        on("emulator", sam, "sm_86 fp16"),
        on("emulator", swin, "fp16"),
        on("emulator", sam, "plain"),
    ],
    indirect=["driver"],
)
def test_a_transformer_on_an_odd_size(driver, build, way):
    check(build(0), driver, way, 0, count=3)


@drivers("cupy", "pycuda", "emulator")
def test_a_wide_transformer_on_an_odd_size(driver):
    """Tiles lie across items, and each block takes several."""
    driver.card = replace(driver.card, multiprocessors=2)
    check(wide_vit(), driver, "fp16", 0, count=2 if driver.name == "emulator" else 9)


@drivers("cupy")
@pytest.mark.parametrize("way", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("heads", "head_size", "cols"), [(5, 64, 65), (2, 80, 43), (1, 128, 90), (3, 4, 20), (1, 200, 30)]
)
def test_long_sequences_and_other_heads(driver, way, heads, head_size, cols):
    check(vit(1, heads, head_size, 3, cols, blocks=2), driver, way, 0)


def backbone(data, name):
    """The model, an input, and its scores."""
    arrays = np.load(data / f"backbones/{name}.npz")
    image, scores = (
        x.reshape(len(x), *[1] * (4 - x.ndim), *x.shape[1:]) for (x,) in (arrays["input"], arrays["expected"])
    )
    return load_model(data / f"backbones/{name}.onnx"), image, scores


@pytest.mark.parametrize("name", BACKBONES)
def test_other_peoples_transformers_lower(data, name):
    model, image, scores = backbone(data, name)
    np.testing.assert_allclose(lowered(model).reference(image), scores, 0, 1e-4)


@drivers("cupy")
@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("way", ["fp16", "fp32"])
def test_other_peoples_transformers(driver, data, name, way):
    model, image, scores = backbone(data, name)
    assert worst_error(run(model, driver, way, [image]), graphs.softmax(scores)) <= WAYS[way][2]
