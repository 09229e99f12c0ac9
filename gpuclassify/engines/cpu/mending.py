"""Respells what ONNX Runtime would refuse or get wrong. A model keeps its own graphs, since its digest hashes them."""

import numpy as np
import onnx
from onnx import helper

from gpuclassify.model.network import Model
from gpuclassify.model.onnx.file import parse_apart
from gpuclassify.model.onnx.graph.trace import Trace, TracedNode, Tracer
from gpuclassify.model.onnx.large import Weights
from gpuclassify.model.onnx.structure import graphs_in, has_dilated_same_padding

COMMON_OPSET = 22
"""Every supported ONNX Runtime loads the operator sets up to this one."""


def mended(file: bytes, model: Model) -> tuple[bytes, Weights]:
    """One of a model's graphs, spelled so that ONNX Runtime follows the standard, and its large weights."""
    proto, weights = parse_apart(file)
    nodes = [node for graph in graphs_in(proto.graph) for node in graph.node]
    opset = proto.opset_import[0]
    needs_pads = [node for node in nodes if has_dilated_same_padding(node)]
    if opset.version <= COMMON_OPSET and not needs_pads and not weights:
        return file, weights

    if needs_pads:
        # Every input differs from the smallest by whole strides, so the same pads serve all.
        footprint = model.footprint
        trace = Tracer(proto, weights).trace((1, model.channels, *footprint.min_input[-footprint.axes :]))
        steps = {step.outputs[0]: step for step in trace.steps}
        for node in needs_pads:
            if node.output[0] in steps:
                _spell_out_pads(node, _same_pads(steps[node.output[0]], trace))

    if opset.version > COMMON_OPSET:
        # Exporters stamp their newest operator set, even if no operator of the graph has changed in it.
        known = [node.op_type for node in nodes if onnx.defs.has(node.op_type, opset.version)]
        last_changes = [onnx.defs.get_schema(kind, opset.version).since_version for kind in known]
        opset.version = max(COMMON_OPSET, *last_changes)

    for tensor in proto.graph.initializer:
        if tensor.name in weights:  # ONNX Runtime takes from memory only what is said to lie in another file.
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
    return proto.SerializeToString(), weights


def _same_pads(step: TracedNode, trace: Trace) -> list[int]:
    """The pads that a convolution's or pool's auto_pad stands for: before each axis, and then after each."""
    node = step.node
    source = trace.shapes[step.inputs[0]][2:]
    result = trace.shapes[step.outputs[0]][2:]
    kernel = trace.shapes[step.inputs[1]][2:] if step.kind == "Conv" else node.integers("kernel_shape")
    span = np.subtract(kernel, 1) * node.integers("dilations") + 1
    covered = np.subtract(result, 1) * node.integers("strides", default=[1]) + span
    total = np.maximum(covered - source, 0)
    before = total // 2 if node.get("auto_pad", "") == "SAME_UPPER" else total - total // 2
    return [*before.tolist(), *(total - before).tolist()]


def _spell_out_pads(node: onnx.NodeProto, pads: list[int]) -> None:
    others = [attribute for attribute in node.attribute if attribute.name not in ("auto_pad", "pads", "ceil_mode")]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute("pads", pads)])
