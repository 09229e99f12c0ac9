"""Chooses one of a network's outputs."""

from collections.abc import Sequence

import onnx

from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.onnx.structure import text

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
