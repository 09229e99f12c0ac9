"""Chooses one of a network's outputs, and brings scores on a coarser grid to the input's."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.onnx.file import parse_apart
from gpuclassify.model.onnx.large import Weights
from gpuclassify.model.onnx.structure import text

OLDEST_OPSET = 11
"""Before this one, Resize cannot work between pixel centres."""
MAX_LISTED = 20


def choose_head(model: onnx.ModelProto, head: str) -> None:
    """Leave the model only the output that `--head` names."""
    keep_output(model, head_number(head, [text(output.name) for output in model.graph.output]))


def head_number(head: str, names: Sequence[str]) -> int:
    """The number of the output with this name, or else with this number from 0."""
    if head in names:
        return names.index(head)
    if head.isdecimal() and len(head) < 10 and int(head) < len(names):
        return int(head)
    listed = ", ".join(f"{number} {quote(name)}" for number, name in enumerate(names[:MAX_LISTED]))
    raise InvalidModel(f"--head: it has no output {quote(head)}. It has {listed}")


def keep_output(model: onnx.ModelProto, number: int) -> None:
    outputs = model.graph.output
    if number >= len(outputs):
        raise InvalidModel(f"its network has no output {number}")
    del outputs[number + 1 :]
    del outputs[:number]


def enlarged(file: bytes, factors: tuple[int, ...]) -> tuple[onnx.ModelProto, Weights]:
    """A graph whose output, (batch, score, [z,] y, x), is that of this file, resized linearly between pixel centres."""
    model, weights = parse_apart(file)
    if model.opset_import[0].version < OLDEST_OPSET:
        raise InvalidModel(f"its output is coarser than its input; export it with opset {OLDEST_OPSET} or later")
    graph = model.graph
    scores = graph.output[0].name
    region, scales, result = (f"{scores}/{part}" for part in ("no region", "factors", "enlarged"))
    graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.float32), region))
    graph.initializer.append(numpy_helper.from_array(np.array([1, 1, *factors], np.float32), scales))
    graph.node.append(helper.make_node("Resize", [scores, region, scales], [result], mode="linear"))
    graph.output[0].name = result
    return model, weights
