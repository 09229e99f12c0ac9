"""What the readers of chains and of graphs both ask of a parsed ONNX model."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.onnx.node import POOLS

if TYPE_CHECKING:
    from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

STANDARD_DOMAINS = ("", "ai.onnx")
LOST_MEAN = "; Keras exports the mean of a Normalization layer as an input, without its value: use Rescaling"


def text(value: str | bytes) -> str:
    """A string field as text. Protocol buffers give bytes where it is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def graphs_in(graph: "GraphProto | FunctionProto", depth: int = 0) -> Iterator[Any]:
    """A graph and the graphs in its nodes."""
    limits.check("the nesting of graphs", depth, limits.MAX_NESTING // 2)
    yield graph
    for node in graph.node:
        for subgraph in _subgraphs(node):
            yield from graphs_in(subgraph, depth + 1)


def _subgraphs(node: "NodeProto") -> list["GraphProto"]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def tensors_in(model: "ModelProto") -> Iterator["TensorProto"]:
    """Every stored tensor."""
    for outer in (model.graph, *model.functions):
        for graph in graphs_in(outer):
            yield from getattr(graph, "initializer", ())  # A function has none.
            for node in graph.node:
                yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def only_input(model: "ModelProto") -> "ValueInfoProto":
    """The graph's one input. Old files list their weights as inputs too, and those do not count."""
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [entry for entry in model.graph.input if entry.name not in stored]
    if len(inputs) != 1:
        names = ", ".join(quote(text(entry.name)) for entry in inputs[:5])
        advice = LOST_MEAN if inputs and model.producer_name == "tf2onnx" else ""
        raise InvalidModel(
            f"it has {len(inputs)} inputs ({names}), and only the image can be given; export a wrapper that takes "
            f"the image alone, with other images as its channels{advice}"
        )
    return inputs[0]


def declared_sides(source: "ValueInfoProto") -> list[int]:
    """An input's shape, with 0 where it is dynamic."""
    return [max(side.dim_value, 0) for side in source.type.tensor_type.shape.dim]


def reads(node: "NodeProto") -> list[str]:
    """The names whose values a node needs, with those of any graphs in it."""
    names = [name for name in node.input if name]
    for graph in _subgraphs(node):
        for inner in graph.node:
            names += reads(inner)
        names += [result.name for result in graph.output]
    return names


def needed(graph: "GraphProto") -> list[tuple[int, "NodeProto"]]:
    """The nodes that the outputs depend on, with their positions."""
    wanted = {result.name for result in graph.output}
    nodes = []
    for position, node in reversed(list(enumerate(graph.node))):
        if wanted.intersection(node.output):
            wanted.update(reads(node))
            nodes.append((position, node))
    return nodes[::-1]


def node_label(position: int, node: "NodeProto") -> str:
    """A node as messages name it."""
    operator = quote(text(node.op_type))[1:-1]
    name = f", {quote(text(node.name))}" if node.name else ""
    return f"node {position} ({operator}{name})"


def attributes_of(node: "NodeProto", decode: Callable[["TensorProto"], np.ndarray]) -> dict[str, Any]:
    """A node's attributes as Python's values. `decode` reads those that are tensors."""
    from onnx.helper import get_attribute_value

    attributes = {}
    for attribute in node.attribute:
        value = decode(attribute.t) if attribute.type == attribute.TENSOR else get_attribute_value(attribute)
        attributes[attribute.name] = text(value) if isinstance(value, bytes) else value
    return attributes


def has_dilated_same_padding(proto: "NodeProto") -> bool:
    """Whether it is a dilated convolution or pool whose auto_pad is SAME. ONNX Runtime pads those as if undilated."""
    attributes = {attribute.name: attribute for attribute in proto.attribute}
    if proto.op_type not in ("Conv", *POOLS) or not {"auto_pad", "dilations"} <= attributes.keys():
        return False
    return attributes["auto_pad"].s.startswith(b"SAME") and max(attributes["dilations"].ints, default=1) > 1
