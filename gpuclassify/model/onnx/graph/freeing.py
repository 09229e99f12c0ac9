"""Frees a graph from the one size at which it was exported, which its exporter has written into its constants."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper

from gpuclassify.model.onnx.graph.ends import Ends, drop_unused
from gpuclassify.model.onnx.graph.trace import Trace, TracedNode
from gpuclassify.model.onnx.node import POOLS, Sides

MAX_LOCAL_POOL = 3
"""A larger pool that covers its whole map was written for a global or adaptive one."""


def pools_a_whole_map(trace: Trace) -> bool:
    """Whether a pool's size came from that of the export. At another size, the network would have had another pool."""
    pools = (step for step in trace.steps if step.kind in POOLS)
    return any(
        max(pool.node.integers("kernel_shape")) > MAX_LOCAL_POOL and set(trace.shapes[pool.outputs[0]][2:]) == {1}
        for pool in pools
    )


def free_sizes(model: onnx.ModelProto, trace: Trace) -> None:
    """Respell the nodes that hold sizes of this trace, so that they follow their inputs. It gives the same there."""
    editor = Ends(model)
    steps = {step.outputs[0]: step for step in trace.steps}
    nodes = []
    for original in model.graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        if step := steps.get(node.output[0]):
            nodes += _freed(node, step, trace, editor)
        else:
            nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    drop_unused(model.graph)


def _freed(node: onnx.NodeProto, step: TracedNode, trace: Trace, editor: Ends) -> list[onnx.NodeProto]:
    """The nodes that take the place of one."""
    source = trace.shapes[step.inputs[0]]
    result = trace.shapes[step.outputs[0]]
    if step.kind == "Reshape":
        return _reshape_by_input(node, source, result, editor)
    if step.kind == "Slice" and source == result and min(step.node.integers("steps", 4, [1])) > 0:
        return [helper.make_node("Identity", node.input[:1], node.output, node.name)]

    if step.kind == "Resize" and step.node.has(3):
        axes = step.node.integers("axes", default=list(range(len(source))))
        factors = np.divide(result, source)[axes]
        del node.input[2:]
        node.input.append(editor.constant(factors.tolist(), np.float32))
    elif step.kind == "Concat":
        del node.input[:]
        node.input.extend(name for name in step.inputs if math.prod(trace.shapes[name]))
    return [node]


def _reshape_by_input(node: onnx.NodeProto, source: Sides, result: Sides, editor: Ends) -> list[onnx.NodeProto]:
    """A Reshape that works out each side which is a product of its input's, and keeps the others."""
    shape = editor.new_name()
    nodes = [helper.make_node("Shape", node.input[:1], [shape])]
    sides = []
    for side, axes in zip(result, _merged_axes(source, result), strict=True):
        if axes:
            factors = editor.new_name()
            sides.append(editor.new_name())
            nodes.append(helper.make_node("Gather", [shape, editor.constant(axes)], [factors]))
            nodes.append(helper.make_node("ReduceProd", [factors], sides[-1:]))
        else:
            sides.append(editor.constant([side]))
    node.input[1] = editor.new_name()
    return [*nodes, helper.make_node("Concat", sides, node.input[1:], axis=0), node]


def _merged_axes(source: Sides, result: Sides) -> Iterator[list[int]]:
    """For each axis of a Reshape's result, the input's axes that make it up. There are none for a part of an axis."""
    source_ends = np.cumprod(source)
    start = 1
    for end in np.cumprod(result):
        is_whole = start in (1, *source_ends) and end in source_ends
        inside = (start < source_ends) & (source_ends <= end)
        yield np.flatnonzero(inside).tolist() if is_whole else []
        start = end
