"""Writes an ONNX graph node by node, for networks that come as weights alone."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

OPSET, IR_VERSION = 17, 8


class Map(NamedTuple):
    name: str
    channels: int


class GraphWriter:
    """A float32 graph from one map to another, each (batch, channel, [z,] y, x)."""

    def __init__(self, name: str) -> None:
        self._model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])
        self._graph = self._model.graph
        self._graph.name = name

    def constant(self, values: np.ndarray, name: str | None = None) -> str:
        """Add weights, and return their name."""
        name = name or f"weights{len(self._graph.initializer)}"
        content = values.astype("<f4", copy=False).tobytes()
        self._graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=values.shape, raw_data=content)
        return name

    def node(self, operator: str, inputs: list[str], name: str | None = None, **attributes: Any) -> str:
        """Add an operator, and return the name of its result."""
        name = name or f"{operator}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def finish(self, image: Map, scores: Map, axes: int) -> onnx.ModelProto:
        for ends, end in ((self._graph.input, image), (self._graph.output, scores)):
            shape: list[str | int] = ["batch", end.channels, *"zyx"[-axes:]]
            ends.append(helper.make_tensor_value_info(end.name, onnx.TensorProto.FLOAT, shape))
        return self._model
