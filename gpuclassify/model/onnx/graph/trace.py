"""Follows an ONNX graph for one input shape. `onnx` works out every shape and constant, and no map is computed."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.onnx.budget import ReadingBudget
from gpuclassify.model.onnx.file import decode, decode_among
from gpuclassify.model.onnx.graph import checks
from gpuclassify.model.onnx.graph.checks import Misfit
from gpuclassify.model.onnx.large import Weights, join_in_place
from gpuclassify.model.onnx.node import MEASURES, POOLS, Node, Sides, measure
from gpuclassify.model.onnx.structure import STANDARD_DOMAINS, attributes_of, needed, node_label, text
from gpuclassify.model.onnx.writer import IR_VERSION

COSTLY = "Conv|Pool|Einsum|Upsample|Sample|Roi|Attention|RNN|GRU|LSTM|DFT|STFT|Det|Col2Im|LRN"
"""Operators in which each result may read all of an input."""
COSTLY_READ_STEPS = 64
"""The steps for each such read, which `onnx` does in Python."""
FLOPS_PER_STEP = 64
VALUES_PER_STEP = 16
"""What NumPy multiplies, and what it reads, in one step."""
RESIZE_STEPS = 16
"""The steps that resizing a constant takes for each value that it reads or gives."""
WEIGHTED = {"Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "InstanceNormalization", "MatMul", "Mul"}
"""Operators whose constant inputs are weights, and never shapes."""
MAX_SHAPE_CONSTANT_VALUES = 1024
"""Shape inference is not shown larger constants, since they cannot decide a shape."""


@dataclass(frozen=True)
class TracedNode:
    """An operator whose result depends on the pixels."""

    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    node: Node
    """The operator's attributes and constant inputs."""

    @property
    def kind(self) -> str:
        return self.node.kind

    @property
    def live(self) -> list[str]:
        """The inputs that depend on the pixels."""
        return [name for name, value in zip(self.inputs, self.node.inputs, strict=True) if name and value is None]


@dataclass
class Trace:
    """A graph at one input shape. After a `failure` it holds the steps up to there."""

    input: str
    output: str
    budget: ReadingBudget
    shapes: dict[str, Sides] = field(default_factory=dict)
    types: dict[str, int] = field(default_factory=dict)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    steps: list[TracedNode] = field(default_factory=list)
    failure: str = ""
    fixed: frozenset[str] = frozenset()
    """The constants that are the same for every input shape."""

    @property
    def size(self) -> Sides:
        """The input's spatial sides."""
        return self.shapes[self.input][2:]

    def store(self, name: str, value: np.ndarray) -> None:
        self.constants[name] = value
        self.shapes[name] = value.shape
        self.types[name] = helper.np_dtype_to_tensor_dtype(value.dtype)

    @property
    def flops(self) -> int:
        """The multiplications and additions of convolutions and matrix products, and what pools read."""
        return sum(_flops(step.node, self.shapes, step.inputs, self.shapes[step.outputs[0]]) for step in self.steps)

    @property
    def peak_values(self) -> int:
        """The most values that are alive at once."""
        last_use = {name: index for index, step in enumerate(self.steps) for name in step.live}
        alive = peak = math.prod(self.shapes[self.input])
        for index, step in enumerate(self.steps):
            alive += sum(math.prod(self.shapes[name]) for name in step.outputs if name)
            peak = max(peak, alive)
            alive -= sum(math.prod(self.shapes[name]) for name in set(step.live) if last_use[name] == index)
        return peak


def _flops(node: Node, shapes: dict[str, Sides], inputs: tuple[str, ...], result: Sides) -> int:
    if node.kind in ("Conv", "ConvTranspose"):
        sites = result if node.kind == "Conv" else shapes[inputs[0]]
        return 2 * math.prod(sites) * math.prod(shapes[inputs[1]][1:])
    if node.kind in ("MatMul", "Gemm"):
        inner_axis = 0 if node.attributes.get("transA") else -1
        return 2 * math.prod(result) * shapes[inputs[0]][inner_axis]
    if node.kind in POOLS:
        return math.prod(result) * math.prod(node.attributes["kernel_shape"])
    return 0


@lru_cache(4096)
def _tensor_type(element: int, shape: Sides) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(element, shape)


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    """Name the node in any complaint. `onnx` raises errors of many types."""
    try:
        yield
    except InvalidModel as error:
        raise type(error)(f"{label}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        raise Misfit(f"{label}: its inputs and attributes do not fit together ({str(error)[:200]})") from None


class Tracer:
    """Traces a graph of one input and one output. It decodes the weights once, and caches each trace."""

    def __init__(self, model: onnx.ModelProto, weights: Weights | None = None) -> None:
        self.model = model
        self.weights = weights or {}
        self.opset = next(entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
        stored_values = sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
        self._budget = ReadingBudget(min(max(stored_values, 0), limits.MAX_GRAPH_PARAMETERS))
        self._fixed: dict[str, np.ndarray] = {}
        """The constants that do not depend on the input's shape."""
        self._finite: set[str] = set()
        """Those of them that are known to be finite."""
        self._evaluators: dict[bytes, ReferenceEvaluator] = {}
        self._traces: dict[Sides, Trace] = {}

    @property
    def parameters(self) -> int:
        stored = [tensor.name for tensor in self.model.graph.initializer]
        stored += [node.output[0] for node in self.model.graph.node if node.op_type == "Constant"]
        arrays = [self._fixed[name] for name in stored if name in self._fixed]
        return sum(array.size for array in arrays if array.dtype == "f")

    def forget_traces(self) -> None:
        """To be called when the graph's nodes have changed."""
        self._traces.clear()
        self._evaluators.clear()

    def to_file(self, source: bytes) -> bytes:
        """The graph's file, in which its large weights lie from now on. See `join_in_place`."""
        self.forget_traces()
        shapes = {name: self._fixed.pop(name).shape for name in self.weights if name in self._fixed}
        file = join_in_place(self.model, self.weights, source)
        self._fixed |= {name: self.weights[name].reshape(shape) for name, shape in shapes.items()}
        return file

    def trace(self, shape: Sides) -> Trace:
        """The graph at this input shape. Raises `InvalidModel` for what no other shape would mend."""
        if shape not in self._traces:
            graph = self.model.graph
            trace = Trace(graph.input[0].name, graph.output[0].name, ReadingBudget(self._budget.spent_bytes // 4))
            trace.shapes[trace.input] = shape
            trace.types[trace.input] = onnx.TensorProto.FLOAT
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    self._follow(graph, trace)
                _drop_unused(trace)
            except Misfit as error:
                trace.failure = str(error)
            trace.fixed = frozenset(self._fixed)
            self._traces[shape] = trace
        return self._traces[shape]

    def _follow(self, graph: onnx.GraphProto, trace: Trace, cache: bool = True) -> None:
        """Add a graph's nodes to the trace. With `cache`, its constants serve later traces too."""
        for tensor in graph.initializer:
            if cache and tensor.name not in self._fixed:
                self._fixed[tensor.name] = decode_among(tensor, self._budget, self.weights)
            trace.store(tensor.name, self._fixed[tensor.name] if cache else decode(tensor, trace.budget))
        for position, proto in needed(graph):
            if cache and all(name in self._fixed for name in proto.output):
                for name in proto.output:
                    trace.store(name, self._fixed[name])
                continue
            label = node_label(position, proto)
            with _blaming(label):
                self._trace_node(label, proto, trace, cache)

    def _trace_node(self, label: str, proto: onnx.NodeProto, trace: Trace, cache: bool) -> None:
        """Add a node to the trace: as a step if it depends on the pixels, and else as the constants that it gives."""
        checks.check_operator(proto, self.opset)
        inputs = tuple(proto.input)
        outputs = tuple(proto.output)
        for name in inputs:
            if name and name not in trace.shapes:
                raise InvalidModel(f"nothing gives the value {quote(text(name))} before it is used")
        for name in outputs:
            if name in trace.shapes:
                raise InvalidModel(f"the name {quote(text(name))} is given to two values")

        fixed = cache and all(name in self._fixed for name in inputs if name)
        budget = self._budget if fixed else trace.budget
        attributes = attributes_of(proto, lambda tensor: decode(tensor, budget))
        values = [trace.constants.get(name) for name in inputs]
        node = Node(proto.op_type, [*values], len(outputs), attributes, self.opset, 1, budget)
        step = TracedNode(label, inputs, outputs, node)

        if node.kind == "If":
            self._follow_branch(step, trace)
        elif node.kind in MEASURES:
            trace.store(outputs[0], measure(node, trace.shapes[inputs[0]]))
        elif step.live:
            self._check_finite(step, trace)
            checks.check_constants(node)
            for name, (element, shape) in self._infer(proto, step, trace).items():
                trace.types[name] = element
                trace.shapes[name] = shape
            shapes = [trace.shapes[name] for name in inputs if name]
            checks.check_fit(node, shapes, trace.shapes[outputs[0]], math.prod(trace.size))
            trace.steps.append(step)
        else:
            for name, value in zip(outputs, self._evaluate(proto, step, trace), strict=True):
                trace.store(name, value)
                if fixed:
                    self._fixed[name] = value

    def _follow_branch(self, step: TracedNode, trace: Trace) -> None:
        if step.live:
            raise InvalidModel("it branches on the pixels' values; export the network by tracing it")
        is_true = step.node.constant().item()
        taken = "then_branch" if is_true else "else_branch"
        skipped = "else_branch" if is_true else "then_branch"
        with suppress(Misfit):  # ONNX Runtime folds the constants of both, so the limits hold for both.
            copy = Trace(trace.input, "", trace.budget, dict(trace.shapes), dict(trace.types), dict(trace.constants))
            self._follow(step.node.attributes[skipped], copy, cache=False)

        branch = step.node.attributes[taken]
        self._follow(branch, trace, cache=False)
        for name, result in zip(step.outputs, branch.output, strict=True):
            self._trace_node(step.label, helper.make_node("Identity", [result.name], [name]), trace, cache=False)
        trace.budget.spend_steps(len(trace.shapes) * 16)

    def _infer(self, proto: onnx.NodeProto, step: TracedNode, trace: Trace) -> dict[str, tuple[int, Sides]]:
        """The type and shape of each output."""
        checks.check_geometry(step.node)
        if step.kind in ("GroupNormalization", "MeanVarianceNormalization"):  # `onnx` has no rule for them.
            return {step.outputs[0]: (trace.types[step.inputs[0]], trace.shapes[step.inputs[0]])}
        opset = max(self.opset, 22) if step.kind in POOLS else self.opset  # Older rules round up wrongly.
        types = {name: _tensor_type(trace.types[name], trace.shapes[name]) for name in step.inputs if name}
        data = {}
        if step.kind not in WEIGHTED:
            for name in types:
                constant = trace.constants.get(name)
                if constant is not None and constant.size <= MAX_SHAPE_CONSTANT_VALUES:
                    data[name] = numpy_helper.from_array(constant)

        imports = [helper.make_opsetid("", opset)]
        if step.kind in ("GreaterOrEqual", "LessOrEqual"):
            opset = max(opset, 16)
        schema = onnx.defs.get_schema(step.kind, opset)
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)

        results = {}
        for name in filter(None, step.outputs):
            tensor = inferred.get(name, onnx.TypeProto()).tensor_type
            if not tensor.HasField("shape") or not all(side.HasField("dim_value") for side in tensor.shape.dim):
                raise InvalidModel("the size of its output does not follow from the input's; export the scores alone")
            shape = tuple(side.dim_value for side in tensor.shape.dim)
            if step.kind == "ConvTranspose":
                shape = _conv_transpose_shape(step.node, trace.shapes[step.inputs[0]], shape)
            results[name] = tensor.elem_type, shape
        return results

    def _evaluate(self, proto: onnx.NodeProto, step: TracedNode, trace: Trace) -> list[np.ndarray]:
        """Compute a node whose inputs are all constants, after charging its memory and time to the budget."""
        node = step.node
        if node.kind == "Constant" and "value" in node.attributes:
            return [node.attributes["value"]]
        feeds = {name: trace.constants[name] for name in step.inputs if name}
        largest = max((value.size for value in feeds.values()), default=1)
        if node.kind == "NonZero":  # Old exporters count with it. Its size is known only afterwards.
            results: dict[str, tuple[int, Sides]] = {"": (onnx.TensorProto.INT64, (node.constant().ndim, largest))}
        else:
            results = self._infer(proto, step, trace)
        for element, shape in results.values():
            node.budget.spend_on_constant(shape, helper.tensor_dtype_to_np_dtype(element).itemsize)
            node.budget.spend_steps(_flops(node, trace.shapes, step.inputs, shape) // FLOPS_PER_STEP)
            if re.search(COSTLY, node.kind):
                reads = max(largest, *node.attributes.get("kernel_shape", [1]))
                node.budget.spend_steps(COSTLY_READ_STEPS * reads * math.prod(shape))
        node.budget.spend_steps(largest // VALUES_PER_STEP)
        if node.kind == "Resize":
            node.budget.spend_steps(RESIZE_STEPS * (largest + math.prod(results[step.outputs[0]][1])))
            return _resized(proto, feeds, self.opset)

        key = proto.SerializeToString()
        if key not in self._evaluators:
            inputs = [helper.make_empty_tensor_value_info(name) for name in feeds]
            outputs = [helper.make_empty_tensor_value_info(name) for name in step.outputs]
            graph = helper.make_graph([proto], "node", inputs, outputs)
            self._evaluators[key] = ReferenceEvaluator(graph, opsets={"": self.opset})
        return [np.asarray(value) for value in self._evaluators[key].run(None, feeds)]

    def _check_finite(self, step: TracedNode, trace: Trace) -> None:
        if step.kind not in WEIGHTED:
            return
        for name in step.inputs:
            if name in self._finite or name not in trace.constants:
                continue
            weights = trace.constants[name]
            if not np.isfinite(weights).all():
                if not (_adds_to_attention(step, trace) and (weights < np.inf).all()):  # A mask has minus infinity.
                    raise InvalidModel("some weights are not finite")
            elif name in self._fixed:
                self._finite.add(name)


def _adds_to_attention(step: TracedNode, trace: Trace) -> bool:
    """Whether a step adds a constant to the products of queries and keys."""
    sources = set(step.live)
    for earlier in reversed(trace.steps):
        if sources.isdisjoint(earlier.outputs):
            continue
        if earlier.kind in ("MatMul", "Einsum") and len(earlier.live) == 2:
            return step.kind == "Add"
        if earlier.kind in ("Add", "Cast", "Div", "Mul", "Reshape"):
            sources.update(earlier.live)
    return False


def _resized(proto: onnx.NodeProto, feeds: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    """The result of a Resize of constants, such as a transformer's table of positions. `onnx` would take minutes."""
    import onnxruntime

    constants = [numpy_helper.from_array(value, name) for name, value in feeds.items()]
    graph = helper.make_graph([proto], "node", [], [helper.make_empty_tensor_value_info(proto.output[0])], constants)
    imports = [helper.make_opsetid("", onnx.defs.get_schema("Resize", opset).since_version)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {})


def _conv_transpose_shape(node: Node, source: Sides, inferred: Sides) -> Sides:
    """The output's shape as the standard defines it. `onnx` is wrong where the padding follows from the sizes."""
    axes = len(source) - 2
    if "output_shape" in node.attributes:
        sides = node.integers("output_shape")[-axes:]
    elif node.get("auto_pad", "").startswith("SAME"):
        sides = np.multiply(source[2:], node.integers("strides", default=[1])).tolist()
    else:
        return inferred
    if len(sides) != axes or len(inferred) < 2:
        raise Misfit(f"its output_shape does not fit its input of {source}")
    return (*inferred[:2], *sides)


def _drop_unused(trace: Trace) -> None:
    """Drop the steps of which only the shape counts."""
    if trace.output in trace.constants or trace.output not in trace.shapes:
        raise InvalidModel("its output does not depend on its input")
    wanted = {trace.output}
    steps = []
    for step in reversed(trace.steps):
        if wanted.intersection(step.outputs):
            wanted.update(step.live)
            steps.append(step)
    trace.steps = steps[::-1]
