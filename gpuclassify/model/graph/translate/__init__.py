"""Turns each traced ONNX operator into operations, and notes whether the graph is local."""

from collections.abc import Callable

import numpy as np

from gpuclassify.model.graph.trace import POOLS, Trace
from gpuclassify.model.graph.translate import arrange, layers, norms, values
from gpuclassify.model.graph.translate.state import Translation
from gpuclassify.model.graph.translate.views import Opaque, View
from gpuclassify.model.layers import InvalidModel
from gpuclassify.model.onnx import elementwise

UNARY = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh IsInf IsNaN Round Shrink Sign Sin Sinh Softsign Tan ThresholdedRelu"
VALUE_BY_VALUE = {*elementwise.ARITHMETIC, *UNARY.split(), "Mean", "Xor", "QuantizeLinear", "DequantizeLinear"}
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")

OPERATORS: dict[str, Callable[[Translation, View], View | list[View]]] = {
    **dict.fromkeys((*RESHAPES, "Identity", "Dropout"), arrange.reshape),
    **dict.fromkeys(("Cast", "CastLike"), arrange.cast),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), arrange.shuffle),
    **dict.fromkeys(("Resize", "Upsample"), arrange.resize),
    **dict.fromkeys(("Conv", "ConvTranspose"), layers.convolve),
    **dict.fromkeys(POOLS, layers.pool),
    **dict.fromkeys(("Gemm", "MatMul"), layers.dense),
    **dict.fromkeys([f"Global{kind}" for kind in POOLS], layers.reduce),
    **dict.fromkeys([*(f"Reduce{kind}" for kind in REDUCTIONS.split()), "ArgMax", "ArgMin"], layers.reduce),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), norms.group_norm),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), norms.layer_norm),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "LRN"), norms.across),
    **dict.fromkeys(VALUE_BY_VALUE, values.arithmetic),
    **dict.fromkeys(elementwise.ACTIVATIONS, values.activate),
    "BatchNormalization": norms.batch_norm,
    "Concat": arrange.concat,
    "Expand": arrange.expand,
    "Gather": arrange.gather,
    "Pad": arrange.pad,
    "Slice": arrange.crop,
    "Split": arrange.split,
    "Tile": arrange.tile,
    "Transpose": arrange.transpose,
}


def translate(trace: Trace, outline: bool = False) -> Translation:
    """A trace as operations, up to any operator whose work on positions cannot be followed.

    In an outline, the weights that we spell out have their shapes but not their values.
    """
    state = Translation(trace, outline)
    try:
        with np.errstate(all="ignore"):
            for step in trace.steps:
                state.step = step
                _add_step(state)
            view = state.views[trace.output]
            state.result = state.as_map(view.reshaped(view.shape + (1,) * (len(state.first) - len(view.dims))))
    except (Opaque, InvalidModel, ValueError, IndexError, KeyError):  # Arguments that only ONNX Runtime can judge.
        state.obstacle = state.step.label
        state.make_global("may mix distant pixels")
    return state


def _add_step(state: Translation) -> None:
    step = state.step
    if step.kind not in (*VALUE_BY_VALUE, "Concat", "CastLike") and step.live != [step.inputs[0]]:
        raise Opaque
    results = OPERATORS[step.kind](state, state.views[step.live[0]])
    for name, view in zip(step.outputs, results if isinstance(results, list) else [results], strict=False):
        if view.shape != state.trace.shapes[name]:
            raise Opaque
        state.views[name] = view
    state.labels += [step.label] * (len(state.shapes) - len(state.labels))
