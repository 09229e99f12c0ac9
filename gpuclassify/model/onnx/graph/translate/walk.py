"""Turns each traced ONNX operator into operations, and notes whether the graph is local."""

import numpy as np

from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.onnx.graph.trace import Trace
from gpuclassify.model.onnx.graph.translate import arrange, attention, layers, norms, values  # noqa: F401 (they fill the table)
from gpuclassify.model.onnx.graph.translate.scores import Followed
from gpuclassify.model.onnx.graph.translate.state import TRANSLATORS, Translation
from gpuclassify.model.onnx.graph.translate.views import Opaque


def translate(trace: Trace, outline: bool = False) -> Translation:
    """A trace as operations, up to any operator whose work on positions cannot be followed.

    In an outline, the weights that we spell out have their shapes but not their values.
    """
    state = Translation(trace, outline)
    followed: dict[str, Followed] = {}
    try:
        with np.errstate(all="ignore"):
            for step in trace.steps:
                state.step = step
                if not attention.follow(state, followed):
                    _add_step(state)
                state.labels += [step.label] * (len(state.shapes) - len(state.labels))
            view = state.views[trace.output]
            missing_axes = len(state.map_roles) - len(view.dims)  # A patch model's answer has no spatial ones.
            state.result = state.as_map(view.reshaped(view.shape + (1,) * missing_axes))
    except (Opaque, InvalidModel, ValueError, IndexError, KeyError):  # Arguments that only ONNX Runtime can judge.
        state.obstacle = state.step.label
        state.make_global("may mix distant pixels")
    return state


def _add_step(state: Translation) -> None:
    step = state.step
    takes_several_maps = step.kind in (*values.VALUE_BY_VALUE, "Attention", "Concat", "CastLike")
    if not takes_several_maps and step.live != [step.inputs[0]]:
        raise Opaque

    results = TRANSLATORS[step.kind](state, state.views[step.live[0]])
    views = results if isinstance(results, list) else [results]
    for name, view in zip(step.outputs, views, strict=False):
        if view.shape != state.trace.shapes[name]:
            raise Opaque
        state.views[name] = view
