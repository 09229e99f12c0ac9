"""What a traced operator is held to, beyond what `onnx` checks."""

import math
import re
from collections.abc import Sequence

import numpy as np
import onnx

from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.onnx.budget import MAX_INPUTS
from gpuclassify.model.onnx.node import POOLS, Node, Sides
from gpuclassify.model.onnx.structure import STANDARD_DOMAINS, text

REFUSED = {
    "Random|Bernoulli|Multinomial|ReverseSequence": (
        "it is random; export the network without its augmentation layers, and after eval(), which turns dropout off"
    ),
    "Loop|Scan|Sequence|Optional": "loops and sequences are not supported; export the network by tracing it",
}


class Misfit(InvalidModel):
    """The graph cannot take an input of this size."""


def check_operator(proto: onnx.NodeProto, opset: int) -> None:
    kind = text(proto.op_type)
    if proto.domain not in STANDARD_DOMAINS or not onnx.defs.has(kind, opset):
        raise InvalidModel("it is a custom operator; export the network with ONNX's standard operators alone")
    for pattern, complaint in REFUSED.items():
        if re.search(pattern, kind):
            raise InvalidModel(complaint)
    limits.check("the number of its inputs and outputs", len(proto.input) + len(proto.output), MAX_INPUTS)


def check_geometry(node: Node) -> None:
    for name in ("kernel_shape", "strides", "dilations", "blocksize", "group", "num_groups", "num_outputs"):
        if name in node.attributes:
            values = node.integers(name)
            if min(values, default=0) < 1:
                raise InvalidModel(f"its attribute {name} is out of range")
            limit = 16 * limits.MAX_REACH if name == "group" else limits.MAX_REACH
            limits.check(f"its attribute {name}", max(values), limit)
    for name in ("pads", "output_padding"):
        limits.check("its padding", max(node.integers(name, default=[0]), default=0), limits.MAX_REACH)
    node.flag("ceil_mode")


def check_fit(node: Node, inputs: Sequence[Sides], result: Sides, image_pixels: int) -> None:
    """Raise `Misfit` unless the operator takes inputs of these shapes."""
    source = inputs[0]
    max_values = max(limits.MAX_MAP_VALUES, limits.MAX_VALUES_FOR_A_PIXEL * image_pixels)
    if min(result, default=1) < 1:
        raise Misfit(f"its input of {source} is too small")
    if math.prod(result) > max_values:
        raise Misfit(f"the size of its output is {math.prod(result):,}; the limit is {max_values:,}")
    if node.kind == "Reshape" and math.prod(source) != math.prod(result):
        raise Misfit(f"its inputs and attributes do not fit together: {source} cannot become {result}")
    if node.kind == "Pad" and node.get("mode", "") == "reflect" and not node.has(3):
        pads = np.reshape(node.integers("pads", 1), (2, -1))
        if (pads >= source).any():
            raise Misfit(f"its input of {source} is too small to reflect")
    if node.kind in ("Conv", "ConvTranspose"):
        _check_weights_fit(node, inputs, result)
    if node.kind in ("Conv", *POOLS) and not node.get("auto_pad", "").startswith("SAME"):
        _check_kernel_fits(node, inputs)


def _check_weights_fit(node: Node, inputs: Sequence[Sides], result: Sides) -> None:
    source, weights, *biases = inputs
    channels = weights[1] * node.get("group", 1) if node.kind == "Conv" else weights[0]
    kernel = weights[2:]
    if channels != source[1] or tuple(node.integers("kernel_shape", default=[*kernel])) != kernel:
        raise Misfit(f"weights of shape {weights} do not fit its input of {source}")
    if any(bias != result[1:2] for bias in biases):
        raise Misfit(f"its bias does not fit its output of {result}")


def _check_kernel_fits(node: Node, inputs: Sequence[Sides]) -> None:
    source = inputs[0]
    kernel = inputs[1][2:] if node.kind == "Conv" else node.integers("kernel_shape")
    spans = (np.array(kernel) - 1) * node.integers("dilations", default=[1]) + 1
    limits.check("the side of its kernel", int(spans.max()), limits.MAX_REACH)

    padding = np.reshape(node.integers("pads", default=[0, 0]), (2, -1)).sum(0)
    if (spans > padding + source[2:]).any() and not node.flag("ceil_mode"):
        raise Misfit(f"{' x '.join(map(str, spans))} does not fit its input of {source}")


def check_constants(node: Node) -> None:
    """Refuse constants and attributes that a trained network does not have."""
    if node.kind == "Div" and node.has(1) and not (np.abs(node.constant(1)) > 0).all():
        raise InvalidModel("some weights are not finite: it divides by 0")
    if node.kind == "BatchNormalization" and node.has(4) and (node.constant(4) < 0).any():
        raise InvalidModel("a variance is negative")
    if node.attributes.get("training_mode") or (node.kind == "Dropout" and node.number("", 2, 0.0)):
        raise InvalidModel("it is in training mode; call eval() before the export")
