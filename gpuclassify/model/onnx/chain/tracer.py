"""Folds an ONNX graph into a chain, by following one window through it, operator by operator."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.layers import SoftmaxLayer
from gpuclassify.model.onnx.budget import MAX_INPUTS, ReadingBudget
from gpuclassify.model.onnx.chain import arrange, elementwise, operators
from gpuclassify.model.onnx.chain.formulas import Formula
from gpuclassify.model.onnx.chain.traced import NEEDS_CONSTANTS, Operand, Traced
from gpuclassify.model.onnx.elementwise import ACTIVATION_OPERATORS, ARITHMETIC
from gpuclassify.model.onnx.file import File
from gpuclassify.model.onnx.node import MEASURES, Node, measure
from gpuclassify.model.onnx.structure import STANDARD_DOMAINS, attributes_of, needed, node_label, reads, text

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

CASTS = ("Cast", "CastLike")
OPERATORS: dict[str, Callable[[Node], Operand | list[Operand]]] = {
    **dict.fromkeys(arrange.MOVES, arrange.move),
    **dict.fromkeys(operators.REDUCTIONS, operators.reduce),
    **dict.fromkeys(("AveragePool", "MaxPool"), operators.pool),
    **dict.fromkeys(CASTS, arrange.cast),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), operators.global_pool),
    **dict.fromkeys(("LogSoftmax", "Softmax"), operators.softmax),
    "BatchNormalization": operators.batch_normalization,
    "Concat": arrange.concat,
    "Constant": arrange.literal,
    "ConstantOfShape": arrange.constant_of_shape,
    "Conv": operators.conv,
    "Gemm": operators.gemm,
    "MatMul": operators.matmul,
    "Pad": operators.pad,
    "Range": arrange.number_range,
    "Split": arrange.split,
}
ELEMENTWISE = {*ARITHMETIC, *ACTIVATION_OPERATORS}
SUPPORTED = {*OPERATORS, *MEASURES, *ELEMENTWISE, "If"}
TAKE_INFINITY = {"Cast", "CastLike", "Clip", "Identity"}
"""The operators whose constant inputs may be infinite."""


@contextmanager
def _blaming(position: int, node: "NodeProto") -> Iterator[None]:
    """Name the node in any complaint, NumPy's about shapes and axes included."""
    label = node_label(position, node)
    try:
        yield
    except InvalidModel as error:
        raise InvalidModel(f"{label}: {error}") from None
    except (ValueError, IndexError, TypeError, ArithmeticError) as error:
        raise InvalidModel(f"{label}: its inputs and attributes do not fit together ({str(error)[:200]})") from None


class ChainTracer:
    """One pass through a graph. Its values are constants, traced tensors, or formulas not yet recognised."""

    def __init__(self, file: File, budget: ReadingBudget, batch: int, integers: bool) -> None:
        self.file = file
        self.budget = budget
        self.batch = batch
        self.integers = integers
        """Whether the window is still of a whole-number type, whose arithmetic rounds and wraps."""
        self.constants: dict[str, np.ndarray] = {}
        self.live: dict[str, Traced | Formula] = {}
        """What depends on the window, until its last reader has run."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.readers: Counter[str] = Counter()
        """How many more times each value will be read."""
        self.kinds: dict[int, str] = {}
        """The operator at each position, for messages."""
        self.nodes_done = 0
        """The number of nodes that have been traced."""
        self.input_gain = 1.0
        """The smallest factor by which the graph scales its input before any layer."""

    def run(self, name: str, window: Traced) -> Traced:
        """Trace the graph whose input of this name is the window, and return its output."""
        self._count_readers(self.file.graph)
        self._store(name, window)
        (result,) = self._trace_graph(self.file.graph)
        result = self._resolved(result)
        if not isinstance(result, Traced):
            raise InvalidModel("its output does not depend on its input")
        return result

    def _count_readers(self, graph: "GraphProto") -> None:
        self.readers.update(result.name for result in graph.output)
        for _, node in needed(graph):
            if node.op_type not in MEASURES:
                self.readers.update(reads(node))

    def _trace_graph(self, graph: "GraphProto") -> list[Operand | Formula]:
        for tensor in graph.initializer:
            self._store(tensor.name, self.file.array(tensor, self.budget))
        for position, node in needed(graph):
            with _blaming(position, node):
                if node.op_type not in SUPPORTED or node.domain not in STANDARD_DOMAINS:
                    raise InvalidModel("this operator is not supported")
                limits.check("the number of its inputs and outputs", len(node.input) + len(node.output), MAX_INPUTS)
                self.kinds[position] = node.op_type
                for name, value in zip(node.output, self._trace_node(position, node), strict=False):
                    self._store(name, value)
            self.nodes_done += 1
        return [self._load(result.name) for result in graph.output]

    def _store(self, name: str, value: Operand | Formula) -> None:
        if name in self.shapes:
            raise InvalidModel(f"the name {quote(text(name))} is given to two values")
        if isinstance(value, np.ndarray):
            self.constants[name] = value
            self.shapes[name] = value.shape
            return
        if self.batch > 1 and value.shape[:1] != (1,):
            raise InvalidModel("it works across the batch; export the network with a batch of 1 or a dynamic batch")
        self.shapes[name] = (self.batch, *value.shape[1:]) if self.batch > 1 else value.shape
        if isinstance(value, Traced) and not value.map.layers:
            self.input_gain = min(self.input_gain, float(np.abs(value.map.scale).max()))
        if self.readers[name]:
            self.live[name] = value
            limits.check("the number of tensors in use at once", len(self.live), MAX_INPUTS)

    def _load(self, name: str) -> Operand | Formula:
        if name in self.constants:
            return self.constants[name]
        if name not in self.live:
            raise InvalidModel(f"nothing that is supported gives the value {quote(text(name))} before it is used")
        self.readers[name] -= 1
        return self.live[name] if self.readers[name] else self.live.pop(name)

    def _trace_node(self, position: int, proto: "NodeProto") -> Sequence[Operand | Formula]:
        kind = proto.op_type
        attributes = attributes_of(proto, lambda tensor: self.file.array(tensor, self.budget))

        def node(inputs: Sequence[Operand | None]) -> Node:
            return Node(kind, [*inputs], len(proto.output), attributes, self.file.opset, self.batch, self.budget)

        if kind in MEASURES:
            shape = self.shapes.get(proto.input[0])
            if shape is None:
                raise InvalidModel("its input is not defined")
            return [measure(node([]), shape)]

        inputs = [self._load(name) if name else None for name in proto.input]
        self._check_constants(kind, inputs)
        self._track_integers(kind, inputs)

        if kind in ELEMENTWISE:
            operands = inputs[:1] if kind in ACTIVATION_OPERATORS else inputs
            parameters = inputs[len(operands) :]
            if not operands or any(isinstance(value, Traced | Formula) for value in parameters):
                raise InvalidModel("its parameters must be constants")
            constant_node = node([value if isinstance(value, np.ndarray) else None for value in inputs])
            # `Node.value` raises the error for an operand that is left out.
            present = [constant_node.value(index) if x is None else x for index, x in enumerate(operands)]
            return [self._elementwise(constant_node, position, present)]

        # Moving a formula's values leaves its function as it is, so it need not be recognised yet.
        formula = inputs[0] if inputs else None
        if kind in (*arrange.MOVES, *CASTS) and isinstance(formula, Formula):
            bases = [None if value is None else _base(value) for value in inputs]
            moved = OPERATORS[kind](node(bases))
            assert isinstance(moved, Traced)
            return [formula.over(moved)]

        if kind == "CastLike":  # It needs only the type of its second input.
            inputs[1] = None if inputs[1] is None else _base(inputs[1])
        resolved_node = node([None if value is None else self._resolved(value) for value in inputs])
        if kind == "If":
            taken = "then_branch" if resolved_node.constant().item() else "else_branch"
            branch = resolved_node.get(taken, type(self.file.graph)())
            return self._trace_graph(branch)
        result = OPERATORS[kind](resolved_node)
        return result if isinstance(result, list) else [result]

    def _track_integers(self, kind: str, inputs: Sequence[Operand | Formula | None]) -> None:
        """Refuse arithmetic on a window of whole numbers, and note when a cast has made them floats."""
        if not self.integers or not any(isinstance(value, Traced) for value in inputs):
            return
        if kind not in (*arrange.MOVES, *CASTS):
            raise InvalidModel("it computes on whole numbers; cast the input to float first")
        casts_a_constant = kind == "CastLike" and not isinstance(inputs[0], Traced)
        self.integers = kind in arrange.MOVES or casts_a_constant

    def _check_constants(self, kind: str, inputs: Sequence[Operand | Formula | None]) -> None:
        for value in inputs:
            if isinstance(value, np.ndarray):
                self.budget.spend_steps(value.size // 16)
                if kind not in TAKE_INFINITY and not np.isfinite(value).all():
                    raise InvalidModel("some weights are not finite")
            elif value is not None:
                self.budget.spend_steps(math.prod(value.shape))

    def _elementwise(self, node: Node, position: int, operands: list[Operand | Formula]) -> Operand | Formula:
        """The result of an elementwise operator: a constant, more layers, or a longer formula."""
        arrays = [x for x in operands if isinstance(x, np.ndarray)]
        if len(arrays) == len(operands):
            shape = np.broadcast_shapes(*(x.shape for x in arrays))
            erf_cost = 16 if node.kind in ("Erf", "Gelu") else 0
            self.budget.spend_on_constant(shape, 8)
            self.budget.spend_steps(math.prod(shape) * (len(arrays) + erf_cost) // 4)
            return elementwise.evaluate(node, arrays)
        if node.kind in elementwise.ONLY_ON_CONSTANTS:
            raise InvalidModel(NEEDS_CONSTANTS)

        operands = self._broadcast(operands)
        bases = [_base(x) for x in operands]
        traced = [base for base in bases if isinstance(base, Traced)]
        # While another node has yet to read the same tensor, both may be parts of one activation.
        is_last_reader = not any(traced[0].is_same(_traced_base(x)) for x in self.live.values())
        is_simple = len(traced) == 1 and not any(isinstance(x, Formula) for x in operands)
        if is_simple and (is_last_reader or isinstance(traced[0].map.last, SoftmaxLayer)):
            result = elementwise.as_layers(node, bases)
            if result is not None:
                return result

        formula = elementwise.as_formula(node, position, operands)
        if formula is not None:
            recognised = formula.recognised() if is_last_reader else None
            return formula if recognised is None else recognised

        result = elementwise.as_layers(node, [self._resolved(x) for x in operands])
        if result is None:
            raise InvalidModel("its constant differs between positions, which is supported only in + - * /")
        return result

    def _broadcast(self, operands: list[Operand | Formula]) -> list[Operand | Formula]:
        """Give every traced operand the result's shape, and fit constants to one window."""
        rank = max(len(x.shape) for x in operands)
        for index, x in enumerate(operands):
            if isinstance(x, np.ndarray) and x.ndim == rank and x.shape[:1] == (self.batch,) and (x == x[:1]).all():
                operands[index] = x[:1]

        shape = np.broadcast_shapes(*(x.shape for x in operands))
        self.budget.spend_on_map(shape)
        for index, x in enumerate(operands):
            if not isinstance(x, np.ndarray) and x.shape != shape:
                base = _traced_base(x)
                base = base.arranged(np.broadcast_to(base.index, shape))
                operands[index] = x.over(base) if isinstance(x, Formula) else base
        return operands

    def _resolved(self, value: Operand | Formula) -> Operand:
        """A value with any formula turned into layers. Raises `InvalidModel` if no activation matches the formula."""
        if not isinstance(value, Formula):
            return value
        result = value.recognised()
        if result is None:
            noun = "nodes" if len(value.nodes) > 1 else "node"
            parts = ", ".join(f"{position} ({self.kinds[position]})" for position in sorted(value.nodes))
            raise InvalidModel(f"no supported activation gives the result of {noun} {parts}")
        return result


def _base(value: Operand | Formula) -> Operand:
    """The tensor that a formula is a function of. Any other value is returned as it is."""
    return value.base if isinstance(value, Formula) else value


def _traced_base(value: Traced | Formula) -> Traced:
    return value.base if isinstance(value, Formula) else value
