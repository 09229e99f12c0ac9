"""The many ways to write one thing in ONNX, against ONNX Runtime on the file as it was written."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest

from gpuclassify.engines.cpu.runtime import OnnxRuntime
from gpuclassify.model.load import load_model
from gpuclassify.model.onnx.graph.build import graph_model
from gpuclassify.model.onnx.graph.lower import (
    Unlowerable,
    lower,
)
from tests.model.onnx.graphs import save

CONSTANTS = {
    **{"w": (4, 4, 3, 3), "w1": (4, 4, 1, 1), "dw": (4, 2, 3, 3), "m": (4, 4), "k": (4, 1, 1), "v": (4,)},
    **{"wide": (16, 4, 1, 1), "narrow": (4, 16, 1, 1), "positive": [1.0, 2, 3, 4], "two": [1.0, 1.5]},
    **{"up": [1.0, 1, 2, 2], "down": [1, 1, 0.5, 0.5], "odd": [1, 1, 1.5, 1.5], "back": [1, 1, 0.667, 0.667]},
    **{"zero": 0.0, "one": 1.0, "half": 0.5, "three": 3.0, "six": 6.0, "root2": 2**0.5, "eps": 1e-3, "square": 2.0},
    **{
        "tiny": 1e-12,
        "no_channels": [1, 0, 1, 1],
        "i0": [0],
        "i1": [1],
        "i2": [2],
        "i3": [3],
        "back1": [-1],
        "yx": [2, 3],
        "far": [2**31] * 2,
        "never": [-(2**31)],
    },
    **{"ring": [0, 0, 1, 1] * 2, "crop": [0, 0, -1, -1] * 2, "zeros": [0, 0], "twos": [2, 2], "groups": [0, 2, -1]},
    **{"more": [0, 1, 0, 0] * 2, "order": [3, 0, 0, 1], "five": [5], "tiles": [1, 1, 1, 2, 1, 2], "new": [3, 5]},
}
POOL = "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)"
CENTRED = "u = ReduceMean({0}, {1}); a = Sub({0}, u); b = Pow(a, square); e = ReduceMean(b, {1}); f = Add(e, eps)"
LOCAL = {
    "silu": ("s = Sigmoid(c); d = Mul(c, s)", "Activate"),
    "gelu": ("a = Div(c, root2); b = Erf(a); e = Add(b, one); f = Mul(c, e); d = Mul(f, half)", "Activate"),
    "mish": ("a = Exp(c); b = Add(a, one); e = Log(b); f = Tanh(e); d = Mul(f, c)", "Activate"),
    "hard swish": ("a = Add(c, three); b = Clip(a, zero, six); e = Mul(c, b); d = Div(e, six)", "Activate"),
    "prelu": ("a = Relu(c); b = Neg(c); e = Relu(b); f = Mul(e, k); d = Sub(a, f)", "Activate"),
    "where": ("a = Greater(c, zero); b = Mul(c, half); d = Where(a, c, b)", "Activate"),
    "batch norm": ("a = BatchNormalization(c, v, v, v, positive); b = Mul(a, k); d = Sub(k, b)", ""),
    "slopes": ("a = PRelu(c, k); b = Conv(a, w1); e = Abs(b); d = Sub(e, k)", "Activate Conv Activate Affine"),
    "smaller": ("a = Conv(c, w1); d = Min(a, c)", "Conv Affine Combine Affine"),
    "zero pad": ("a = Pad(c, ring); d = Conv(a, w)", "Conv"),
    "reflect": ('a = Pad<mode="reflect">(c, ring); d = Conv<group=2>(a, dw)', "Pad Conv"),
    "negative pad": ("a = Pad(c, crop); d = Relu(a)", "Pad Activate"),
    "same": (
        'a = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(c, w); '
        'd = ConvTranspose<auto_pad="SAME_LOWER", strides=[2,2]>(a, w)',
        "Conv ConvTranspose",
    ),
    "dilated groups": ("d = ConvTranspose<group=2, dilations=[2,2], pads=[2,2,2,2]>(c, dw)", "ConvTranspose"),
    "ceil": ("a = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c); d = Resize(a, , up)", "Pool Resize"),
    "shrink": ('a = Resize<mode="linear">(c, , down); d = Resize<mode="linear">(a, , up)', "Resize Resize"),
    "half pixel": (
        'a = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(c, , down); '
        'd = Resize<mode="linear", coordinate_transformation_mode="half_pixel_symmetric">(a, , up)',
        "Resize Resize",
    ),
    "sizes": (f'{POOL}; s = Shape(c); d = Resize<mode="linear">(p, , , s)', "Pool Resize"),
    "tile": (f"{POOL}; a = Unsqueeze(p, new); b = Tile(a, tiles); s = Shape(c); d = Reshape(b, s)", "Pool Resize"),
    "every other": ("a = Slice(c, zeros, far, yx, twos); d = Resize(a, , up)", "Pad Pool Pad Pool Resize"),
    "depth": (f"{POOL}; a = Conv(p, wide); d = DepthToSpace<blocksize=2>(a)", "Pool Conv ConvTranspose"),
    "space": ("a = SpaceToDepth<blocksize=2>(c); b = Conv(a, narrow); d = Resize(b, , up)", "Conv Conv Resize"),
    "channels": ("a = Pad(c, more); b = Slice(a, i0, five, i1); d = Gather<axis=1>(b, order)", "Conv"),
    "channel mean": ("a = ReduceMean(c, i1); d = Mul(a, c)", "Conv Combine"),
    "split": ("a, b = Split<axis=1, num_outputs=2>(c); d = Concat<axis=1>(b, a)", "Conv Concat"),
    "last": (
        "a = Transpose<perm=[0,2,3,1]>(c); b = MatMul(a, m); e = Add(b, v); f = Softmax(e); "
        "d = Transpose<perm=[0,3,1,2]>(f)",
        "Conv Softmax",
    ),
    "stack": (
        "a = Unsqueeze(c, i0); b = Relu(a); e = Concat<axis=0>(a, b); d = ReduceMean<keepdims=0>(e, i0)",
        "Activate Concat Conv",
    ),
    "if": (
        "s = Size(c); t = Cast<to=9>(s); "
        "d = If<then_branch = a () => (float[] a) { a = Relu(c) }, "
        "else_branch = b () => (float[] b) { b = Neg(c) }>(t)",
        "Activate",
    ),
    "LRN": ("d = LRN<size=3>(c)", None),
    "Sin": ("d = Sin(c)", None),
    "Celu": ("d = Celu<alpha=-0.5>(c)", None),
    "Pad": ("a = Pad(c, ring, one); d = Conv(a, w)", None),
    "MaxPool": ("d = MaxPool<kernel_shape=[3,3], dilations=[2,2], pads=[2,2,2,2]>(c)", None),
    "Resize": (f'{POOL}; d = Resize<mode="cubic">(p, , up)', None),
    "ReduceL2": ("a = ReduceL2(c, i1); d = Add(a, c)", None),
    "layer norm": (
        "a = Transpose<perm=[0,2,3,1]>(c); b = LayerNormalization(a, v); d = Transpose<perm=[0,3,1,2]>(b)",
        "LayerNorm Affine",
    ),
    "spelled layer norm": (
        CENTRED.format("c", "i1") + "; g = Sqrt(f); h = Div(a, g); i = Mul(h, k); d = Add(i, k)",
        "LayerNorm Affine",
    ),
    "unit length": ("d = LpNormalization<axis=1>(c)", "LayerNorm Affine"),
    "clipped length": ("a = ReduceL2(c, i1); b = Clip(a, tiny); d = Div(c, b)", "LayerNorm Affine"),
    "Div": ("a = ReduceSumSquare(c, i1); b = Add(a, one); d = Div(c, b)", None),
    "empty skip": (
        "s = Shape(c); t = Mul(s, no_channels); e = ConstantOfShape(t); a = Concat<axis=1>(e, c); d = Relu(a)",
        "Activate",
    ),
}
GLOBAL = {
    "group norm": (
        "a = Reshape(c, groups); b = InstanceNormalization(a, two, two); s = Shape(c); "
        "e = Reshape(b, s); d = Mul(e, k)",
        "Normalize",
    ),
    "spelled": (CENTRED.format("c", "yx") + "; g = Sqrt(f); h = Div(a, g); d = Add(h, k)", "Normalize"),
    "spelled groups": (
        "r = Reshape(c, groups); " + CENTRED.format("r", "i2") + "; g = Sqrt(f); h = Reciprocal(g); i = Mul(h, r); "
        "j = Mul(h, u); l = Sub(i, j); s = Shape(c); d = Reshape(l, s)",
        "Normalize",
    ),
    "squeeze": (
        "a = ReduceMax<keepdims=0>(c, yx); b = Gemm(a, m); e = Unsqueeze(b, yx); d = Mul(e, c)",
        "Pool Conv Combine",
    ),
    "style": (
        "a = GlobalAveragePool(c); b = Flatten(a); e = Pow(b, square); f = ReduceSum(e, i1); g = Pow(f, half); "
        "h = Div(b, g); i = Gemm(h, m); j = Unsqueeze(i, yx); d = Add(c, j)",
        "Pool LayerNorm Affine Conv Combine",
    ),
    "response norm": (
        "a = ReduceL2(c, yx); b = ReduceMean(a, i1); e = Add(b, eps); f = Div(a, e); g = Mul(c, f); d = Add(g, c)",
        "Pool DivideByMean Combine Combine",
    ),
    "corners": (
        f'{POOL}; d = Resize<mode="linear", coordinate_transformation_mode="align_corners">(p, , up)',
        "Pool Resize",
    ),
    "wrap": ('a = Pad<mode="wrap">(c, ring); d = Conv(a, w)', "Pad Conv"),
    "by size": ("s = Size(c); t = Cast<to=1>(s); r = Log(t); d = Div(c, r)", ""),
    "Slice": ("d = Slice(c, back1, never, i3, back1)", None),
    "CumSum": ("a = Mul(c, eps); d = CumSum(a, axis)", None),
    "Softmax": ("d = Softmax<axis=2>(c)", None),
    "MatMul": ("a = Transpose<perm=[0,1,3,2]>(c); b = MatMul(a, c); e = Mul(b, eps); d = MatMul(c, e)", None),
}


def between(path, body):
    body = f"c = Conv<pads=[1,1,1,1]>(x, first); {body}; y = Conv(d, last)"
    return save(path, body, "N,1,H,W", 19, first=(4, 1, 3, 3), last=(3, 4, 1, 1), axis=2, **CONSTANTS)


def as_written(path, image):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(path, options).run(None, {"x": image})[0]


@pytest.mark.parametrize("name", LOCAL | GLOBAL)
def test_a_spelling(tmp_path, name):
    body, kinds = (LOCAL | GLOBAL)[name]
    model = load_model(path := between(tmp_path / "m.onnx", body))
    footprint, image = model.footprint, np.random.default_rng(0).normal(size=(1, 1, 32, 40)).astype("f4")
    assert (footprint.tiling, footprint.is_fixed_size) == ("tiles" if name in LOCAL else "blended", False)
    expected = as_written(path, image)[0][:, None]
    with OnnxRuntime(model) as engine:
        np.testing.assert_allclose(engine.scores(image, 1), expected, 0, 1e-5)
        if name in LOCAL:
            lost, before, after = footprint.rim.before[2], footprint.halo.before[2], footprint.halo.after[2]
            kept = np.arange(before, 24 - after) - lost
            part = engine.scores(image[..., 8:32], 1)
            np.testing.assert_allclose(part[..., kept], expected[..., kept + 8], 0, 1e-5)
    if kinds is None:
        with pytest.raises(Unlowerable, match=name):
            lower(model.body.files["0"], footprint, 1, (1, 32, 40))
        return
    graph = lower(model.body.files["0"], footprint, 1, (1, 32, 40))
    assert [type(operation).__name__ for operation in graph.operations[1:-1]] == kinds.split()
    np.testing.assert_allclose(graph.reference(image), expected, 0, 1e-5)


RESIDUAL = "c = Conv<pads=[1,1,1,1]>({}, w); r = Relu(c); {} = Add(c, r)"
FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
ENDS = {
    "fixed size": (RESIDUAL.format("x", "y"), {"window": "1,2,10,12"}, None),
    "any channels": (RESIDUAL.format("x", "y"), {"window": "N,C,H,W"}, None),
    "fixed batch": (RESIDUAL.format("x", "y"), {"window": "4,2,H,W"}, None),
    "last": (
        f"t = {FIRST}(x); {RESIDUAL.format('t', 'a')}; b = {LAST}(a); y = Softmax(b)",
        {"window": "N,H,W,2"},
        "softmax",
    ),
    "bytes": (f"t = Cast<to=1>(x); {RESIDUAL.format('t', 'a')}; y = Sigmoid(a)", {"dtype": "uint8"}, "sigmoid"),
    "doubles": (
        RESIDUAL.format("x", "a").replace("c = ", "v = Cast<to=11>(w); c = ").replace(", w)", ", v)")
        + "; y = LogSoftmax<axis=1>(a)",
        {"dtype": "double"},
        "softmax",
    ),
    "old softmax": (
        f"{RESIDUAL.format('x', 'a')}; b = {LAST}(a); e = Softmax<axis=3>(b); y = {FIRST}(e)",
        {"opset": 9},
        "softmax",
    ),
    "logarithm": (f"{RESIDUAL.format('x', 'a')}; b = Softmax<axis=1>(a); y = Log(b)", {}, "softmax"),
    "two outputs": (f"{RESIDUAL.format('x', 'y')}; z = Neg(y)", {"outputs": "float[N] y, float[N] z"}, None),
}


@pytest.mark.parametrize("name", ENDS)
def test_any_ends_give_the_same_scores(tmp_path, caplog, name):
    body, options, ending = ENDS[name]
    plain = save(tmp_path / "plain.onnx", RESIDUAL.format("x", "y"), "N,2,H,W", w=(3, 2, 3, 3))
    with caplog.at_level(logging.WARNING, "gpuclassify"):
        model = load_model(save(tmp_path / "m.onnx", body, **{"window": "N,2,H,W", "w": (3, 2, 3, 3)} | options))
    assert ("The first, 'y', is used" in caplog.text) == (name == "two outputs")
    assert (model.head.ending, model.channels, model.head.scores, model.footprint.tiling) == (ending, 2, 3, "tiles")
    image = np.random.default_rng(0).normal(size=(1, 2, 7, 9)).astype("f4")
    with OnnxRuntime(model) as engine:
        np.testing.assert_allclose(engine.scores(image[0, :, None], 1)[:, 0], as_written(plain, image)[0], 0, 1e-5)


def test_axes_in_any_order(tmp_path):
    body = "t = Transpose<perm=[2,1,0]>(x); u = Unsqueeze(t, first); c = Conv(u, w); s = Squeeze(c, first); y = Relu(s)"
    path = save(tmp_path / "m.onnx", body, "W,H,2", w=(3, 2, 1, 3), first=[0])
    model = graph_model({"0": onnx.load(path)}, axes="xyc", output_axes="cyx")
    image = np.random.default_rng(0).normal(size=(2, 1, 5, 9)).astype("f4")
    assert model.footprint.rim == ((0, 0, 1), (0, 0, 1))
    with OnnxRuntime(model) as engine:
        np.testing.assert_allclose(engine.scores(image, 1)[:, 0], as_written(path, image[:, 0].T.copy()), 0, 1e-5)


def test_constants_bind_a_size(tmp_path):
    body = "c = Conv<pads=[2,2,2,2]>(x, w); y = Reshape(c, s)"
    footprint = load_model(save(tmp_path / "m.onnx", body, "1,1,16,16", w=(2, 1, 5, 5), s=[1, 2, 16, 16])).footprint
    assert (footprint.tiling, footprint.is_fixed_size, footprint.window) == ("tiles", True, (1, 16, 16))
