"""Convolution, dense layers, batch normalisation, pooling and softmax."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np

from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.layers import NO_PADDING, Padding, Pair, PoolLayer, SoftmaxLayer, ceil_cells
from gpuclassify.model.onnx.chain.maps import PartialChain
from gpuclassify.model.onnx.chain.traced import NEEDS_CONSTANTS, TRAINING_MODE, Operand, Traced, first_input
from gpuclassify.model.onnx.node import Node

REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "ReduceL2": lambda x, **options: np.sqrt(np.square(x).sum(**options)),
    "ReduceMax": np.max,
    "ReduceMean": np.mean,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
}


def _positive_integers(node: Node, name: str, count: int) -> list[int]:
    values = node.integers(name, None, [1] * count)
    if len(values) != count or min(values, default=0) < 1:
        raise InvalidModel(f"its {name} {values} are out of range")
    return values


def _pair(node: Node, name: str) -> Pair:
    rows, cols = _positive_integers(node, name, 2)
    return rows, cols


def _padding(node: Node, source: PartialChain, size: Pair, stride: Pair) -> Padding:
    """A node's padding, with `auto_pad` worked out."""
    mode = node.get("auto_pad", "NOTSET")
    if mode == "VALID":
        return NO_PADDING
    if mode == "NOTSET":
        top, left, bottom, right = node.integers("pads", None, [0] * 4)
        return top, bottom, left, right
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        raise InvalidModel(f"the padding {quote(mode)} is unknown")
    rows, cols = (max(size[i] - 1 - (source.shape[1 + i] - 1) % stride[i], 0) for i in (0, 1))
    top, left = ((total + (mode == "SAME_LOWER")) // 2 for total in (rows, cols))
    return top, rows - top, left, cols - left


def conv(node: Node) -> Operand:
    """A convolution. Groups and dilation become zeros in one ordinary kernel."""
    source = first_input(node).image()
    weights = node.constant(1)
    groups = node.get("group", 1)
    if weights.ndim != 4 or not weights.size or weights.shape[1] * groups != source.shape[0] or len(weights) % groups:
        raise InvalidModel(f"weights of shape {weights.shape} do not fit its input of {source.shape}")

    outputs, inputs, rows, cols = weights.shape
    row_dilation, col_dilation = _pair(node, "dilations")
    if node.integers("kernel_shape", None, [rows, cols]) != [rows, cols]:
        raise InvalidModel(f"weights of shape {weights.shape} contradict its kernel_shape")
    size = ((rows - 1) * row_dilation + 1, (cols - 1) * col_dilation + 1)
    stride = _pair(node, "strides")

    shape = (groups, outputs // groups, groups, inputs, *size)
    node.budget.spend_on_constant(shape)
    full = np.zeros(shape, np.float32)
    group = np.arange(groups)
    full[group, :, group, :, ::row_dilation, ::col_dilation] = weights.reshape(groups, -1, inputs, rows, cols)

    padding = _padding(node, source, size, stride)
    result = source.convolve(full.reshape(outputs, -1, *size), stride, padding)
    if node.has(2):
        result = result.affine(1.0, node.constant(2).reshape(outputs, 1, 1))
    return Traced.whole(result)


def gemm(node: Node) -> Operand:
    x = first_input(node)
    weights = node.constant(1)
    if node.flag("transA"):
        x = x.arranged(x.index.swapaxes(-1, -2))
    result = x.dense(weights.T if node.flag("transB") else weights)
    alpha = node.get("alpha", 1.0)
    bias = node.get("beta", 1.0) * node.constant(2) if node.has(2) else 0.0
    return result.affine(alpha, bias)


def matmul(node: Node) -> Operand:
    x = first_input(node)
    weights = node.constant(1)
    if weights.ndim != 1:
        return x.dense(weights)
    result = x.dense(weights[:, None])
    return result.arranged(result.index[..., 0])


def batch_normalization(node: Node) -> Operand:
    if node.flag("training_mode") or node.outputs > 1:
        raise InvalidModel(TRAINING_MODE)
    x = first_input(node)
    parts = [node.constant(position) for position in range(1, 5)]
    if any(part.shape != x.shape[1:2] for part in parts):
        raise InvalidModel(f"its statistics do not fit its input of shape {x.shape}")
    gain, bias, mean, variance = (part.astype(float).reshape(-1, *[1] * (x.ndim - 2)) for part in parts)
    scale = gain / np.sqrt(variance + node.get("epsilon", 1e-5))
    if not np.isfinite(scale).all():
        raise InvalidModel("a variance is negative or zero")
    return x.affine(scale, bias - mean * scale)


def pad(node: Node) -> Operand:
    x = first_input(node)
    widths = node.integers("pads", 1)
    axes = node.integers("axes", 3, list(range(x.ndim)))
    sides = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, widths[: len(axes)], widths[len(axes) :], strict=True):
        sides[axis] = before, after
    if not any(widths):
        return x

    mode = node.get("mode", "constant")
    if mode == "edge":  # Only a max pool will take the result.
        node.budget.spend_on_map([side + sum(pair) for side, pair in zip(x.shape, sides, strict=True)])
        return x.arranged(np.pad(x.index, sides, "edge"))
    if mode != "constant":
        raise InvalidModel(f"padding in mode {quote(mode)} is not supported, only with a constant")

    orders = [(0, 1, 2, 3), (0, 3, 1, 2)] if x.ndim == 4 else []  # Channels first, and channels last.
    for order in orders:
        image = x.arranged(x.index.transpose(order))
        batch_pads, channel_pads, row_pads, col_pads = (sides[axis] for axis in order)
        if batch_pads == channel_pads == (0, 0) and image.is_image():
            padded = image.image().padded(row_pads + col_pads, node.number("value", 2, 0.0))
            result = Traced.whole(padded)
            return result.arranged(result.index.transpose(np.argsort(order)))
    raise InvalidModel("only the rows and columns of a map can be padded")


def pool(node: Node) -> Operand:
    x = first_input(node)
    kind: Literal["max", "mean"] = "max" if node.kind == "MaxPool" else "mean"
    if "kernel_shape" not in node.attributes or set(_positive_integers(node, "dilations", x.ndim - 2)) != {1}:
        raise InvalidModel("a pool needs a kernel_shape and no dilation")
    inner, edges = x.without_edges() if kind == "max" and x.ndim == 4 else (x, NO_PADDING)
    if not inner.is_image():
        return _pool_of_other_axes(node, x, kind)

    source = inner.image()
    size = _pair(node, "kernel_shape")
    stride = _pair(node, "strides")
    if any(edges):  # A copy of the edge never changes a maximum.
        _check_unpadded(node, x)
        return Traced.whole(source.then(PoolLayer(kind, size, stride, edges)))

    padding = _padding(node, source, size, stride)
    overhang = _overhang(source, size, stride, padding) if node.flag("ceil_mode") else [0, 0]
    count_padding = kind == "mean" and node.flag("count_include_pad") and any(padding)
    if count_padding and any(overhang):
        # The padding counts and the overhang does not, so the padding becomes real zeros.
        source = source.padded(padding)
        padding = NO_PADDING
        count_padding = False
    padding = padding[0], padding[1] + overhang[0], padding[2], padding[3] + overhang[1]
    return Traced.whole(source.then(PoolLayer(kind, size, stride, padding, count_padding)))


def _overhang(source: PartialChain, size: Pair, stride: Pair, padding: Padding) -> list[int]:
    """The rows and columns by which a pool in `ceil_mode` reaches past its padding."""
    overhang = []
    for axis in (0, 1):
        before, after = padding[2 * axis : 2 * axis + 2]
        end = before + source.shape[1 + axis]
        cells = ceil_cells(end + after, size[axis], stride[axis])
        if (cells - 1) * stride[axis] >= end:  # The last cell would start in the padding.
            cells -= 1
        overhang.append(max((cells - 1) * stride[axis] + size[axis] - end - after, 0))
    return overhang


def _check_unpadded(node: Node, x: Traced) -> None:
    size = _positive_integers(node, "kernel_shape", x.ndim - 2)
    stride = _positive_integers(node, "strides", x.ndim - 2)
    padded = any(node.integers("pads", None, [])) or node.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID")
    if padded or (node.flag("ceil_mode") and (np.subtract(x.shape[2:], size) % stride).any()):
        raise InvalidModel("only a pool over a map's own rows and columns may have padding or overhang")


def _pool_of_other_axes(node: Node, x: Traced, kind: Literal["max", "mean"]) -> Operand:
    """A pool that is not over rows and columns, such as a maxout that is written as a 1-D or 3-D pool."""
    _check_unpadded(node, x)
    size = _positive_integers(node, "kernel_shape", x.ndim - 2)
    stride = _positive_integers(node, "strides", x.ndim - 2)
    boxes = np.lib.stride_tricks.sliding_window_view(x.index, (1, 1, *size))
    boxes = boxes[tuple(slice(None, None, step) for step in (1, 1, *stride))]
    node.budget.spend_on_map(boxes.shape)
    return x.arranged(boxes.reshape(*boxes.shape[: x.ndim], -1)).reduce(kind)


def global_pool(node: Node) -> Operand:
    x = first_input(node)
    kind = "ReduceMax" if node.kind == "GlobalMaxPool" else "ReduceMean"
    return _reduced(x, kind, list(range(2, x.ndim)), keep_axes=True)


def reduce(node: Node) -> Operand:
    x = node.value()
    axes = node.integers("axes", 1, [])
    keep_axes = node.flag("keepdims", 1)
    if not axes and node.flag("noop_with_empty_axes"):
        return x
    axes = axes or list(range(x.ndim))
    if isinstance(x, Traced):
        return _reduced(x, node.kind, axes, keep_axes)
    node.budget.spend_on_constant(x.shape, 8)
    return np.asarray(REDUCTIONS[node.kind](x, axis=tuple(axes), keepdims=keep_axes), x.dtype)


def _reduced(x: Traced, kind: str, axes: list[int], keep_axes: bool) -> Traced:
    """Reduce these axes, by moving them to the end as one."""
    moved = np.moveaxis(x.index, axes, range(x.ndim - len(axes), x.ndim))
    x = x.arranged(moved.reshape(*moved.shape[: x.ndim - len(axes)], -1))
    if kind in ("ReduceMax", "ReduceMean"):
        result = x.reduce("max" if kind == "ReduceMax" else "mean")
    elif kind == "ReduceMin":
        result = x.affine(-1.0).reduce("max").affine(-1.0)
    elif kind == "ReduceSum":
        result = x.reduce("mean").affine(x.shape[-1])
    else:
        raise InvalidModel(NEEDS_CONSTANTS)
    return result.arranged(np.expand_dims(result.index, axes)) if keep_axes else result


def scores(x: Traced) -> PartialChain:
    """The 1 x 1 map whose channels are this tensor's elements."""
    if x.area == 1:
        return x.map.select(x.index.ravel())
    if np.ptp(x.index % x.area):
        raise InvalidModel(
            f"it gives a map of {x.map.shape} for each window; a patch classifier gives one score for each class"
        )
    x.map.budget.spend_on_constant([x.index.size] * 2)
    return x.arranged(x.index.ravel()).dense(np.eye(x.index.size, dtype=np.float32)).map


def softmax(node: Node) -> Operand:
    x = first_input(node)
    axis = node.get("axis", -1 if node.opset >= 13 else 1)
    classes = x.shape[axis] if node.opset >= 13 else math.prod(x.shape[axis:])
    if x.map.logarithm:  # Log-probabilities differ from the scores by a constant.
        x = x.on(x.map.before_last())
    source = scores(x)
    if classes != x.index.size:
        raise InvalidModel(f"its axis {axis} does not hold all the classes of its input of shape {x.shape}")
    result = replace(source.then(SoftmaxLayer()), logarithm=node.kind == "LogSoftmax")
    return Traced(result, np.arange(classes, dtype=np.int32).reshape(x.shape))
