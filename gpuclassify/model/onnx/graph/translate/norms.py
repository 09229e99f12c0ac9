"""Norms, softmax and the like, which keep a tensor's shape."""

import math

import numpy as np

from gpuclassify.model import operations as ops
from gpuclassify.model.onnx.graph.translate.state import Translation, translates
from gpuclassify.model.onnx.graph.translate.values import affine
from gpuclassify.model.onnx.graph.translate.views import Opaque, TensorView, is_spatial


@translates("BatchNormalization")
def batch_norm(state: Translation, view: TensorView) -> TensorView:
    node = state.node
    scale, shift, mean, variance = (_along_channels(state, view, position) for position in range(1, 5))
    gain = scale / np.sqrt(variance + node.get("epsilon", 1e-5))
    return affine(state, view, gain, shift - mean * gain)


def _along_channels(state: Translation, view: TensorView, position: int) -> np.ndarray:
    return state.node.constant(position).astype(float).reshape(-1, *[1] * (len(view.dims) - 2))


def _normalized(state: Translation, view: TensorView, first: int, centred: bool = True) -> TensorView:
    """The tensor with mean 0, if `centred`, and a mean square of 1, over the axes from `first` on."""
    view = state.ordered(view)
    channels = state.shapes[view.map][0]
    epsilon = state.node.get("epsilon", 1e-5)
    if any(map(is_spatial, view.dims[first:])):
        state.make_global("takes statistics of the whole map")
    elif norm := ops.norm_of_channels(view.map, channels, math.prod(view.shape[first:]), centred, epsilon):
        return view.on(state.add(norm))

    if any(map(is_spatial, view.dims[:first])) or not centred:
        return state.foreign(view)
    ones = np.ones(channels, np.float32)
    return view.on(state.add(ops.Normalize((view.map,), math.prod(view.shape[:first]), epsilon, ones, 0 * ones)))


@translates("GroupNormalization", "InstanceNormalization")
def group_norm(state: Translation, view: TensorView) -> TensorView:
    (view,) = state.alike([view])
    groups = state.node.get("num_groups", view.shape[1])
    result = _normalized(state, view.reshaped((view.shape[0], groups, math.prod(view.shape[1:]) // groups)), 2)
    scale, shift = (_along_channels(state, view, position) for position in (1, 2))
    repeats = view.shape[1] // len(scale)
    return affine(state, result.reshaped(view.shape), scale.repeat(repeats, 0), shift.repeat(repeats, 0))


@translates("LayerNormalization", "RMSNormalization")
def layer_norm(state: Translation, view: TensorView) -> TensorView:
    node = state.node
    first = view.dim(node.get("axis", -1))
    if any(map(is_spatial, view.dims[:first])) and any(map(is_spatial, view.dims[first:])):
        (view,) = state.alike([view])  # Each cell of sites becomes channels, as where Swin merges patches.
    view = _normalized(state, view, first, node.kind == "LayerNormalization")
    return affine(state, view, node.constant(1), node.constant(2) if node.has(2) else 0.0)


@translates("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "LRN")
def across(state: Translation, view: TensorView) -> TensorView:
    """Softmax, and other operators that keep the shape and mix the values along one axis."""
    node = state.node
    flattens = node.opset < 13 and node.kind.endswith("max")
    dim = view.dim(node.get("axis", 1 if flattens or node.kind == "LRN" else -1))
    (view,) = state.alike([view])
    dims = range(dim, len(view.dims) if flattens else dim + 1)
    if any(is_spatial(view.dims[index]) for index in dims):
        raise Opaque
    view = state.ordered(view)
    channels = state.shapes[view.map][0]
    width = math.prod(view.shape[index] for index in dims)

    if node.kind == "Softmax" and width == channels:
        return view.on(state.add(ops.Softmax((view.map,))))
    are_consecutive = width == channels or dim == len(view.dims) - 1
    is_unit_length = node.kind == "LpNormalization" and node.get("p", 2) == 2
    norm = ops.norm_of_channels(view.map, channels, width, False, ops.MIN_EPSILON)
    if is_unit_length and are_consecutive and norm:
        return affine(state, view.on(state.add(norm)), width**-0.5, 0.0)
    return state.foreign(view)
