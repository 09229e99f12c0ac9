"""Operators that work on each element: arithmetic, comparisons and activations."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuclassify.model import limits
from gpuclassify.model.layers import Activation, InvalidModel, Layer, Maxout, Softmax
from gpuclassify.model.onnx.allowance import MAX_FORMULA_NODES
from gpuclassify.model.onnx.formulas import PROBES, Formula, curve, erf, line_of
from gpuclassify.model.onnx.maps import AFTER_SOFTMAX, BRANCHES, Map, is_tied
from gpuclassify.model.onnx.node import Node, Value
from gpuclassify.model.onnx.traced import Traced, on_one_map

LARGEST = float(np.finfo(np.float32).max)
MAX_CLUES = 6


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """ONNX's division, in which whole numbers round towards zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": lambda a: np.abs(a),
    "Add": lambda a, b: a + b,
    "And": lambda a, b: np.logical_and(a, b),
    "Ceil": lambda a: np.ceil(a),
    "Div": _divide,
    "Equal": lambda a, b: a == b,
    "Erf": lambda a: erf(a),
    "Erfc": lambda a: 1 - erf(a),  # Not in the standard, but Keras writes it.
    "Exp": lambda a: np.exp(a),
    "Expm1": lambda a: np.expm1(a),
    "Floor": lambda a: np.floor(a),
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Log": lambda a: np.log(a),
    "Log1p": lambda a: np.log1p(a),
    "Max": lambda *parts: functools.reduce(np.maximum, parts),
    "Min": lambda *parts: functools.reduce(np.minimum, parts),
    "Mod": lambda a, b: np.mod(a, b),
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Not": lambda a: np.logical_not(a),
    "Or": lambda a, b: np.logical_or(a, b),
    "PRelu": lambda a, slope: np.where(a > 0, a, slope * a),
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "Reciprocal": lambda a: 1 / a,
    "Sqrt": lambda a: np.sqrt(a),
    "Sub": lambda a, b: a - b,
    "Sum": lambda *parts: functools.reduce(np.add, parts),
    "Where": lambda test, a, b: np.where(test, a, b),
}
ONLY_ON_CONSTANTS = {"Ceil", "Equal", "Floor", "Mod"}


def clip(low: float, high: float) -> Activation:
    if np.isnan([low, high]).any():
        raise InvalidModel("its bounds are not numbers")
    low, high = (float(np.clip(bound, -LARGEST, LARGEST)) for bound in (min(low, high), high))
    return Activation("relu") if (low, high) == (0, LARGEST) else Activation("clip", low, high)


ACTIVATIONS: dict[str, Callable[[Node], Activation]] = {
    "Celu": lambda node: Activation("elu", 1.0, node.get("alpha", 1.0)),
    "Clip": lambda node: clip(node.number("min", 1, -LARGEST), node.number("max", 2, LARGEST)),
    "Elu": lambda node: Activation("elu", node.get("alpha", 1.0), 1.0),
    "Gelu": lambda node: Activation("gelu_tanh" if node.get("approximate", "none") == "tanh" else "gelu"),
    "HardSigmoid": lambda node: Activation("hard_sigmoid", node.get("alpha", 0.2), node.get("beta", 0.5)),
    "HardSwish": lambda node: Activation("hard_swish"),
    "LeakyRelu": lambda node: Activation("relu", node.get("alpha", 0.01)),
    "Mish": lambda node: Activation("mish"),
    "Relu": lambda node: Activation("relu"),
    "Selu": lambda node: Activation(
        "elu", node.get("alpha", 1.6732632423543772), node.get("gamma", 1.0507009873554805)
    ),
    "Sigmoid": lambda node: Activation("sigmoid"),
    "Softplus": lambda node: Activation("softplus"),
    "Swish": lambda node: Activation("silu"),
    "Tanh": lambda node: Activation("tanh"),
}


def as_activation(node: Node) -> tuple[float, Activation, float]:
    """The node as gain * activation(slope * x): slope, activation, gain."""
    alpha = node.get("alpha", 1.0)
    if node.kind == "Celu" and alpha <= 0:
        raise InvalidModel("its alpha is not positive")
    slope = 1 / alpha if node.kind == "Celu" else alpha if node.kind == "Swish" else 1.0
    return slope, ACTIVATIONS[node.kind](node), 1 / alpha if node.kind == "Swish" else 1.0


def evaluate(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    if node.kind in ACTIVATIONS:
        slope, activation, gain = as_activation(node)
        return np.asarray(gain * curve(activation, slope * operands[0]), operands[0].dtype)
    if node.kind == "Mod" and node.flag("fmod"):
        return np.asarray(np.fmod(operands[0], operands[1]))
    return np.asarray(ARITHMETIC[node.kind](*operands))


def directly(node: Node, operands: Sequence[Value]) -> Traced | None:
    """The node as layers, or None if it can only be part of a formula. The operands have the result's shape."""
    traced = [operand for operand in operands if isinstance(operand, Traced)]
    constants = [operand.astype(float) for operand in operands if not isinstance(operand, Traced)]
    x, kind, first = traced[0], node.kind, operands[0] is traced[0]
    if isinstance(x.map.last, Softmax):
        if kind != ("Exp" if x.map.logarithm else "Log"):
            raise InvalidModel(AFTER_SOFTMAX)
        return x.on(replace(x.map, logarithm=kind == "Log"))
    if kind in ACTIVATIONS:
        slope, activation, gain = as_activation(node)
        return x.on(_activated(x.map.affine(slope), activation).affine(gain))
    if len(traced) > 1:
        return _combined(kind, traced, constants)
    if kind == "Log" and x.map.last == Activation("sigmoid") and x.map.plain:
        return x.on(x.map.before_last().affine(-1.0).then(Activation("softplus")).affine(-1.0))
    if len(operands) == 1:
        return x.affine(-1.0) if kind == "Neg" else None
    if len(operands) > 2:
        return None
    (constant,) = constants
    if kind in ("Add", "Sum"):
        return x.affine(1.0, constant)
    if kind == "Sub":
        return x.affine(1.0, -constant) if first else x.affine(-1.0, constant)
    if kind == "Mul" or (kind == "Div" and first):
        return x.affine(constant if kind == "Mul" else 1 / constant)
    if kind in ("Max", "Min") and constant.min() == constant.max():
        bound = float(constant.flat[0])
        return x.on(_activated(x.map, clip(bound, LARGEST) if kind == "Max" else clip(-LARGEST, bound)))
    return None


def _bounds(layer: Layer | None) -> tuple[float, float] | None:
    if isinstance(layer, Activation) and layer.kind == "clip":
        return layer.alpha, layer.beta
    return (0.0, LARGEST) if layer == Activation("relu") else None


def _activated(source: Map, activation: Activation) -> Map:
    """Append an activation. Two clips in a row become one."""
    if (earlier := _bounds(source.last)) and (later := _bounds(activation)) and source.plain:
        return source.before_last().then(clip(*np.clip(earlier, *later)))
    return source.then(activation)


def _combined(kind: str, traced: list[Traced], constants: list[np.ndarray]) -> Traced:
    """Join the pieces of a maxout or a sum: different parts of one map, or parallel convolutions."""
    if kind not in ("Max", "Min", "Add", "Sum") or constants:
        raise InvalidModel(BRANCHES)
    parts = on_one_map([_pieces(x) if kind == "Max" else x.arranged(x.index[..., None]) for x in traced])
    parts[0].map.allowance.map([sum(part.index.size for part in parts)])
    pieces = parts[0].arranged(np.concatenate([part.index for part in parts], -1))
    if kind in ("Add", "Sum"):
        return pieces.reduce("mean").affine(len(parts))
    return pieces.reduce("max") if kind == "Max" else pieces.affine(-1.0).reduce("max").affine(-1.0)


def _pieces(x: Traced) -> Traced:
    """The values that each element is the largest of, on a last axis, so that max(max(a, b), c) is one maxout."""
    if not (isinstance(maxout := x.map.last, Maxout) and x.map.plain):
        return x.arranged(x.index[..., None])
    x.map.allowance.map((*x.shape, maxout.pieces))
    units, pixels = np.divmod(x.index[..., None], x.area)
    return Traced(x.map.before_last(), (units * maxout.pieces + np.arange(maxout.pieces)) * x.area + pixels)


def as_formula(node: Node, position: int, operands: Sequence[Value | Formula]) -> Formula | None:
    """The node as a step of a formula. None if it joins different tensors, or has a constant for each position."""
    formulas = [Formula.of(x) if isinstance(x, Traced) else x for x in operands if not isinstance(x, np.ndarray)]
    base, queue, samples = formulas[0].base, iter(formulas), []
    if not all(base.same(formula.base) for formula in formulas):
        return None
    for operand in operands:
        if not isinstance(operand, np.ndarray):
            samples.append(next(queue).samples)
        elif (table := base.spread(operand)) is not None and is_tied(table):
            samples.append(table[:, 0])
        else:
            return None
    nodes = frozenset([position]).union(*(formula.nodes for formula in formulas))
    limits.check("the number of operators in one activation", len(nodes), MAX_FORMULA_NODES)
    node.allowance.map((max(map(len, samples)), len(PROBES), 8))
    result = np.asarray(evaluate(node, samples), float)
    lines = [line for formula in formulas for line in formula.lines] + list(line_of(result))
    seen = [activation for formula in formulas for activation in formula.activations]
    if node.kind in ACTIVATIONS:
        slope, activation, _ = as_activation(node)
        lines += line_of(slope * samples[0])
        seen.append(activation)
    return Formula(base, result, nodes, _first_few(lines), _first_few(seen))


def _first_few(clues: list[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(clues))[:MAX_CLUES]
