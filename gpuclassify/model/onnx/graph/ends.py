"""Rewrites a file's graph so that it takes float32 (batch, channel, [z,] y, x) and gives scores in that order."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.onnx import large
from gpuclassify.model.onnx.budget import MAX_NODES, ReadingBudget
from gpuclassify.model.onnx.file import checked_opset, decode, number_type, parse_apart
from gpuclassify.model.onnx.graph.trace import Trace
from gpuclassify.model.onnx.node import Sides
from gpuclassify.model.onnx.structure import STANDARD_DOMAINS, declared_sides, graphs_in, needed, only_input, tensors_in

OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)
MOVES = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
ENDINGS = {"LogSoftmax": "softmax", "Sigmoid": "sigmoid", "Softmax": "softmax"}
READINGS = {3: ("byx",), 4: ("bcyx", "byxc"), 5: ("bczyx", "bzyxc")}
"""The orders of axes that an input may have, by its number of axes."""
OLDEST_RESIZE_OPSET = 11
"""Before this one, Resize cannot work between pixel centres."""
OLDEST_IR = 4
"""From this IR version on, weights need not be listed as inputs."""
NEWEST_IR = 10
"""Every supported ONNX Runtime reads this IR version."""


def simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with one input, its first output, no functions, nothing unused, and float32 as its only float."""
    checked_opset(model)
    if any(tensor.data_location for tensor in tensors_in(model)):
        raise InvalidModel("some of its weights lie in another file")
    if model.functions:
        limits.check("the number of nodes", _inlined_nodes(model), MAX_NODES)
        try:
            model = inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError):
            raise InvalidModel("its functions are damaged") from None
        checked_opset(model)

    graph = model.graph
    source = onnx.ValueInfoProto()
    source.CopyFrom(only_input(model))
    del graph.input[:]
    del graph.output[1:]
    del model.training_info[:]
    graph.input.append(source)
    model.ir_version = min(max(model.ir_version, OLDEST_IR), NEWEST_IR)
    drop_unused(graph)
    standard_opsets = [index for index, entry in enumerate(model.opset_import) if entry.domain in STANDARD_DOMAINS]
    _keep(model.opset_import, standard_opsets[:1])

    for inner in graphs_in(graph):
        _refuse_sparse_tensors(inner)
        del inner.value_info[:]  # Sizes that held at the export.
        for result in inner.output:
            result.ClearField("type")
    _convert_to_float32(model)
    return model


def _refuse_sparse_tensors(graph: onnx.GraphProto) -> None:
    attributes = (attribute for node in graph.node for attribute in node.attribute)
    if graph.sparse_initializer or any(attribute.HasField("sparse_tensor") for attribute in attributes):
        raise InvalidModel("it holds sparse tensors; export it with dense ones")


def _convert_to_float32(model: onnx.ModelProto) -> None:
    """Put float32 in place of float16 and float64, in casts and in stored tensors."""
    for graph in graphs_in(model.graph):
        casts = [node for node in graph.node if node.op_type == "Cast"]
        for cast in casts:
            for attribute in cast.attribute:
                if attribute.name == "to" and attribute.i in OTHER_FLOATS:
                    attribute.i = TensorProto.FLOAT

    for tensor in tensors_in(model):
        if tensor.data_type in OTHER_FLOATS:
            with np.errstate(over="ignore"):
                values = decode(tensor, ReadingBudget(tensor.ByteSize())).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _inlined_nodes(model: onnx.ModelProto) -> int:
    """The number of nodes that inlining the functions would give, counted without inlining them."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}

    @cache
    def count(key: tuple[str, str, str] | None, depth: int) -> int:
        limits.check("the nesting of functions", depth, limits.MAX_NESTING)
        outer = model.graph if key is None else functions[key]
        calls = [(node.domain, node.op_type, node.overload) for graph in graphs_in(outer) for node in graph.node]
        stored = 0 if key is None else outer.ByteSize() // 2**14  # Each call copies the constants in a function.
        return stored + sum(count(call, depth + 1) if call in functions else 1 for call in calls)

    return count(None, 0)


def _keep(entries: Any, positions: Sequence[int]) -> None:
    """Delete all entries of a repeated protobuf field but those at these positions."""
    for position in sorted(set(range(len(entries))).difference(positions), reverse=True):
        del entries[position]


def drop_unused(graph: onnx.GraphProto) -> None:
    """Delete the nodes and weights that the outputs do not depend on."""
    _keep(graph.node, [position for position, _ in needed(graph)])
    read = {name for inner in graphs_in(graph) for node in inner.node for name in node.input}
    read.update(result.name for inner in graphs_in(graph) for result in inner.output)
    _keep(graph.initializer, [position for position, tensor in enumerate(graph.initializer) if tensor.name in read])


def with_zero_channels(file: bytes, used: int, channels: int) -> bytes:
    """A rewritten graph that takes only its first channels. A convolution adds zeros for the others."""
    model, weights = parse_apart(file)
    graph = model.graph
    source = graph.input[0]
    sides = source.type.tensor_type.shape.dim
    identity = np.eye(channels, used, dtype=np.float32).reshape(channels, used, *[1] * (len(sides) - 2))
    graph.initializer.append(numpy_helper.from_array(identity, f"{source.name}/padding"))
    graph.node.insert(0, helper.make_node("Conv", [f"{source.name}/used", f"{source.name}/padding"], [source.name]))
    source.name = f"{source.name}/used"
    sides[1].dim_value = used
    return large.join(model, weights)


def enlarged(file: bytes, factors: tuple[int, ...]) -> tuple[onnx.ModelProto, large.Weights]:
    """A graph whose output, (batch, score, [z,] y, x), is that of this file, resized linearly between pixel centres."""
    model, weights = parse_apart(file)
    if model.opset_import[0].version < OLDEST_RESIZE_OPSET:
        raise InvalidModel(f"its output is coarser than its input; export it with opset {OLDEST_RESIZE_OPSET} or later")
    graph = model.graph
    scores = graph.output[0].name
    region, scales, result = (f"{scores}/{part}" for part in ("no region", "factors", "enlarged"))
    graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.float32), region))
    graph.initializer.append(numpy_helper.from_array(np.array([1, 1, *factors], np.float32), scales))
    graph.node.append(helper.make_node("Resize", [scores, region, scales], [result], mode="linear"))
    graph.output[0].name = result
    return model, weights


def readings(model: onnx.ModelProto) -> list[str]:
    """The orders of axes that the input may have, likeliest first: channels are the shorter axis."""
    sides = declared_sides(model.graph.input[0])
    if len(sides) not in READINGS:
        raise InvalidModel(f"its input has {len(sides)} axes; a batch of images has 3 or 4, and one of volumes 5")
    if len(sides) == 3:
        return [*READINGS[3]]
    fixed = [axes for axes in READINGS[len(sides)] if 0 < sides[axes.index("c")] <= limits.MAX_INPUT_CHANNELS]
    return sorted(fixed, key=lambda axes: sides[axes.index("c")]) or [*READINGS[len(sides)]]


def usual_order(axes: str) -> str:
    return "bczyx" if "z" in axes else "bcyx"


class Ends:
    """Adds nodes before and after a graph. Their names and order count in a model's digest."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        self.opset = model.opset_import[0].version
        self._names = {name for graph in graphs_in(self.graph) for node in graph.node for name in node.output}
        self._names.update(entry.name for entry in (*self.graph.initializer, *self.graph.input))

    def new_name(self) -> str:
        number = 0
        while f"end{number}" in self._names:
            number += 1
        name = f"end{number}"
        self._names.add(name)
        return name

    def constant(self, values: Sequence[float], dtype: type = np.int64) -> str:
        name = self.new_name()
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def _axes_nodes(self, kind: str, axes: list[int]) -> list[onnx.NodeProto]:
        """A Squeeze or Unsqueeze of these axes, if there are any. `_link` fills in its input and output."""
        if not axes:
            return []
        if self.opset < 13:
            return [helper.make_node(kind, [""], [""], axes=axes)]
        return [helper.make_node(kind, ["", self.constant(axes)], [""])]

    def _transpose_nodes(self, have: str, want: str) -> list[onnx.NodeProto]:
        if have == want:
            return []
        permutation = [have.index(axis) for axis in want]
        return [helper.make_node("Transpose", [""], [""], perm=permutation)]

    def _link(self, nodes: Sequence[onnx.NodeProto], name: str) -> str:
        """Feed a value through the nodes in turn, and give the name of the result."""
        for node in nodes:
            node.input[0] = name
            node.output[0] = name = self.new_name()
        return name

    def open(self, axes: str, channels: int) -> None:
        """Make the input float32, in the usual order and of any size."""
        source = self.graph.input[0]
        order = usual_order(axes)
        element = source.type.tensor_type.elem_type
        nodes = self._axes_nodes("Squeeze", [index for index, axis in enumerate(order) if axis not in axes])
        nodes += self._transpose_nodes("".join(axis for axis in order if axis in axes), axes)
        if number_type(element).kind != "f" and not self._only_cast(source.name):
            nodes.append(helper.make_node("Cast", [""], [""], to=element))

        name = source.name
        if nodes:
            name = self.new_name()
            self._link(nodes, name)
            nodes[-1].output[0] = source.name
        for node in reversed(nodes):
            self.graph.node.insert(0, node)
        source.CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", channels, *order[2:]]))

    def _only_cast(self, name: str) -> bool:
        """Whether whole numbers are only rearranged and then made floats, so that floats can stand for them."""
        integer_values = {name}
        for node in self.graph.node:
            if integer_values.intersection(node.input) and node.op_type not in ("Cast", "Shape"):
                if node.op_type not in MOVES:
                    return False
                integer_values.update(node.output)
        return True

    def free_batch(self, trace: Trace) -> None:
        """Let each Reshape that keeps the batch of the export keep any."""
        batch = trace.shapes[trace.input][0]
        steps = {step.outputs[0]: step for step in trace.steps}
        for node in self.graph.node:
            if node.op_type == "Reshape" and node.output[0] in steps and node.input[1] in trace.fixed:
                wanted = trace.constants[node.input[1]].tolist()
                keeps_batch = wanted[:1] == [batch] and trace.shapes[node.input[0]][:1] == (batch,)
                if keeps_batch and 0 not in wanted:  # In a Reshape, 0 copies the input's side.
                    node.input[1] = self.constant([0, *wanted[1:]])
                    del node.attribute[:]

    def split_ending(self, trace: Trace, scores: int, wanted: str | None) -> str | None:
        """Take out a softmax or sigmoid after which values are only rearranged, and say which it was."""
        producers = {node.output[0]: node for node in self.graph.node if node.output}
        steps = {step.outputs[0]: step for step in trace.steps}
        readers = Counter(name for step in trace.steps for name in step.live)

        # Walk back from the output to the last node that computes anything but a logarithm.
        name = trace.output
        logarithms = []
        while name in producers and producers[name].op_type in (*MOVES, "Cast", "Log") and readers[name] < 2:
            if producers[name].op_type == "Log":
                logarithms = [producers[name]]
            name = producers[name].input[0]
        if name not in producers or name not in steps:
            return None

        last = producers[name]
        ending = ENDINGS.get(last.op_type)
        if not ending or wanted not in (None, ending):
            return None
        if ending == "softmax":
            shape = trace.shapes[name]
            axis = steps[name].node.get("axis", -1 if self.opset >= 13 else 1)
            classes = shape[axis] if self.opset >= 13 else math.prod(shape[axis:])
            if classes != scores or scores <= 1:
                return None
        if logarithms and last.op_type != "Softmax":
            return None

        for node in (last, *logarithms):
            node.op_type = "Identity"
            del node.attribute[:]
        return ending

    def close(self, axes: str, order: str, shape: Sides) -> None:
        """Rearrange the output from `axes` to `order`: `bc` for a patch model, and else the usual order."""
        result = self.graph.output[0]
        if order == "bc":
            flat = helper.make_node("Reshape", ["", self.constant([-1, math.prod(shape)])], [""])
            nodes = [flat] if len(shape) != 2 or shape[0] != 1 else []
        else:
            nodes = self._transpose_nodes(axes, "".join(axis for axis in order if axis in axes))
            nodes += self._axes_nodes("Unsqueeze", [index for index, axis in enumerate(order) if axis not in axes])
        name = self._link(nodes, result.name)
        result.CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        self.graph.node.extend(nodes)
        drop_unused(self.graph)
