"""Operators that rearrange values, and those with which exporters work out shapes and prepare weights."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.onnx.chain.traced import TRAINING_MODE, Operand, Traced, on_one_map
from gpuclassify.model.onnx.file import number_type
from gpuclassify.model.onnx.node import Node

CONSTANT_TYPES = {"value": None, "value_int": "i8", "value_ints": "i8", "value_float": "f4", "value_floats": "f4"}
"""The attributes in which a Constant may hold numbers, with their types. A tensor has its own."""


def literal(node: Node) -> Operand:
    """The value of a Constant node."""
    for name, value in node.attributes.items():
        if name in CONSTANT_TYPES:
            array = np.asarray(value, CONSTANT_TYPES[name])
            if array.dtype.kind in "biuf":
                return array
    raise InvalidModel("it holds no numbers")


def constant_of_shape(node: Node) -> Operand:
    shape = node.integers("shape", 0)
    value = node.get("value", np.zeros(1, "f4"))
    node.budget.spend_on_constant(shape, value.itemsize)
    return np.full(shape, value.reshape(()))


def number_range(node: Node) -> Operand:
    start, limit, step = (node.constant(position).item() for position in range(3))
    node.budget.spend_on_constant([max(math.ceil((limit - start) / step), 0)], 8)
    return np.arange(start, limit, step).astype(node.constant().dtype)


def cast(node: Node) -> Operand:
    """Cast or CastLike. The window's data may only become floats, which changes nothing."""
    if node.kind == "Cast":
        dtype = number_type(node.get("to", 0))
    else:
        dtype = np.dtype("f4") if isinstance(node.value(1), Traced) else node.constant(1).dtype

    value = node.value()
    if not isinstance(value, Traced):
        node.budget.spend_on_constant(value.shape, dtype.itemsize)
        return value.astype(dtype)
    if dtype.kind != "f":
        raise InvalidModel(f"rounding the window's data to {dtype} is not supported")
    return value


def _reserve(node: Node, shape: Sequence[int]) -> None:
    """Charge for an array that may be larger than the input, before it is made."""
    if isinstance(node.value(), Traced):
        node.budget.spend_on_map(shape)
    else:
        node.budget.spend_on_constant(shape, node.constant().itemsize)


def _target_shape(node: Node) -> list[int]:
    """The shape that a node asks for, for one window."""
    shape = node.integers("shape", 1)
    if isinstance(node.value(), Traced) and shape[:1] == [node.batch]:
        shape[0] = 1
    return shape


def _reshape(node: Node, x: np.ndarray) -> np.ndarray:
    shape = _target_shape(node)
    if not node.flag("allowzero"):
        shape = [side or x.shape[axis] for axis, side in enumerate(shape)]
    if min(shape, default=0) < -1:
        raise InvalidModel(f"the shape {shape} has a negative size")
    return x.reshape(shape)


def _flatten(node: Node, x: np.ndarray) -> np.ndarray:
    return x.reshape(math.prod(x.shape[: node.get("axis", 1)]), -1)


def _slice(node: Node, x: np.ndarray) -> np.ndarray:
    starts = node.integers("starts", 1)
    ends = node.integers("ends", 2)
    axes = node.integers("axes", 3, list(range(len(starts))))
    steps = node.integers("steps", 4, [1] * len(starts))
    ranges = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        ranges[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(ranges)]


def _gather(node: Node, x: np.ndarray) -> np.ndarray:
    axis = node.get("axis", 0)
    places = node.constant(1)
    _reserve(node, (x.size // max(x.shape[axis], 1), places.size))
    return x.take(places, axis)


def _expand(node: Node, x: np.ndarray) -> np.ndarray:
    shape = np.broadcast_shapes(x.shape, tuple(_target_shape(node)))
    _reserve(node, shape)
    return np.broadcast_to(x, shape)


def _tile(node: Node, x: np.ndarray) -> np.ndarray:
    repeats = node.integers("repeats", 1)
    _reserve(node, [side * count for side, count in zip(x.shape, repeats, strict=True)])
    return np.tile(x, repeats)


def _dropout(node: Node, x: np.ndarray) -> np.ndarray:
    if node.has(2) and node.constant(2).any():
        raise InvalidModel(TRAINING_MODE)
    return x


MOVES: dict[str, Callable[[Node, np.ndarray], np.ndarray]] = {
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda node, x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda node, x: x.squeeze(tuple(node.integers("axes", 1, [])) or None),
    "Tile": _tile,
    "Transpose": lambda node, x: x.transpose(node.integers("perm", None, []) or None),
    "Unsqueeze": lambda node, x: np.expand_dims(x, node.integers("axes", 1)),
}


def _elements(value: Operand) -> np.ndarray:
    """The array to move: a constant's values, or a traced tensor's index."""
    return value.index if isinstance(value, Traced) else value


def _like(value: Operand, elements: np.ndarray) -> Operand:
    """Moved elements, as the same kind of operand as `value`."""
    return value.arranged(np.asarray(elements)) if isinstance(value, Traced) else np.asarray(elements)


def move(node: Node) -> Operand:
    """Apply one of `MOVES`."""
    return _like(node.value(), MOVES[node.kind](node, _elements(node.value())))


def split(node: Node) -> list[Operand]:
    x = _elements(node.value())
    axis = node.get("axis", 0)
    length = x.shape[axis]
    part_length = -(-length // node.outputs)
    last_length = length - part_length * (node.outputs - 1)
    sizes = node.integers("split", 1, [part_length] * (node.outputs - 1) + [last_length])
    if sum(sizes) != length or min(sizes) < 0:
        raise InvalidModel(f"parts of {sizes} do not fit an axis of {length}")
    return [_like(node.value(), part) for part in np.split(x, np.cumsum(sizes)[:-1], axis)]


def concat(node: Node) -> Operand:
    parts = node.values()
    traced = [part for part in parts if isinstance(part, Traced)]
    if len(traced) not in (0, len(parts)):
        raise InvalidModel("joining a constant to the window's data is not supported")
    _reserve(node, [sum(_elements(part).size for part in parts)])
    joined: Sequence[Operand] = on_one_map(traced) if traced else parts
    return _like(joined[0], np.concatenate([_elements(part) for part in joined], node.get("axis", 0)))
