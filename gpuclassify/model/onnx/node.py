"""One operator of the graph, with its inputs' values and checked access to its attributes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.onnx.budget import ReadingBudget

Sides = tuple[int, ...]
POOLS = ("AveragePool", "LpPool", "MaxPool")


@dataclass(frozen=True)
class Node:
    """An operator with its inputs. Each accessor raises `InvalidModel` for what is missing or of the wrong type."""

    kind: str
    inputs: list[Any]
    """A constant is an array. None stands for an optional input that is left out, or in a graph for a map."""
    outputs: int
    attributes: dict[str, Any]
    opset: int
    batch: int
    """The batch size that the file's constants assume. We follow one window, whatever it is."""
    budget: ReadingBudget

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def value(self, position: int = 0) -> Any:
        value = self.inputs[position] if position < len(self.inputs) else None
        if value is None:
            raise InvalidModel(f"it lacks input {position}")
        return value

    def values(self) -> list[Any]:
        return [self.value(position) for position in range(max(len(self.inputs), 1))]

    def constant(self, position: int = 0) -> np.ndarray:
        value = self.value(position)
        if not isinstance(value, np.ndarray | np.generic):
            raise InvalidModel(f"it is supported only with a constant as input {position}, not the window's data")
        return np.asarray(value)

    def get(self, name: str, default: Any) -> Any:
        """An attribute, which must be of its default's type."""
        value = self.attributes.get(name, default)
        if type(value) is not type(default):
            raise InvalidModel(f"its attribute {name} has the wrong type")
        return value

    def flag(self, name: str, default: int = 0) -> bool:
        value = self.get(name, default)
        if value not in (0, 1):
            raise InvalidModel(f"its attribute {name} is neither 0 nor 1")
        return bool(value)

    def number(self, name: str, position: int, default: float) -> float:
        """A number that older operator sets hold in an attribute, and newer ones in an input."""
        return float(self.constant(position).item()) if self.has(position) else self.get(name, default)

    def integers(self, name: str, position: int | None = None, default: list[int] | None = None) -> list[int]:
        """A short list, from an input or an attribute."""
        if position is not None and self.has(position):
            values = self.constant(position)
        elif name in self.attributes or default is not None:
            values = np.asarray(self.attributes.get(name, default))
        else:
            raise InvalidModel(f"it lacks its {name}")
        limits.check(f"the length of its {name}", values.size, max(2 * limits.MAX_NESTING, self.outputs))
        if values.size and values.dtype.kind not in "iu":
            raise InvalidModel(f"its {name} must be whole numbers")
        return values.ravel().tolist()


MEASURES = {"Shape", "Size"}
"""The operators that read only their input's shape."""


def measure(node: Node, shape: Sides) -> np.ndarray:
    """The result of one of `MEASURES`, for an input of this shape."""
    sides = shape[node.get("start", 0) : node.get("end", len(shape))]
    return np.array(sides if node.kind == "Shape" else math.prod(shape), np.int64)
