"""What the translation of an operator reads and adds to, and the table of translations."""

from collections.abc import Callable
from typing import TypeVar

from gpuclassify.box import in_depth
from gpuclassify.model.onnx.graph.trace import Trace, TracedNode
from gpuclassify.model.onnx.graph.translate.maps import Foreign, Maps
from gpuclassify.model.onnx.graph.translate.views import TensorView
from gpuclassify.model.onnx.node import Node, Sides


class Translation(Maps):
    """A trace's operations so far, and what they have shown of the graph."""

    step: TracedNode
    """The operator whose turn it is."""
    result: int
    """The map of the scores, unless there is an `obstacle`."""

    def __init__(self, trace: Trace, outline: bool) -> None:
        super().__init__(trace.shapes[trace.input][1], in_depth(trace.size, 1), len(trace.size), outline)
        self.trace = trace
        self.views = {trace.input: self.whole(0)}
        self.reason = ""
        """Why the graph is global, if it is."""
        self.obstacle = ""
        """The operator at which the translation stopped, if it did."""
        self.labels = [""]
        """The operator that made each map."""

    @property
    def node(self) -> Node:
        return self.step.node

    @property
    def output_shape(self) -> Sides:
        """The shape of this operator's first output."""
        return self.trace.shapes[self.step.outputs[0]]

    def make_global(self, cause: str) -> None:
        self.reason = self.reason or f"{self.step.label} {cause}"

    def foreign(self, view: TensorView) -> TensorView:
        """The tensor after work of this operator that the GPU's vocabulary lacks."""
        return view.on(self.add(Foreign((view.map,), self.step.label)))


Translator = Callable[[Translation, TensorView], TensorView | list[TensorView]]
"""Adds the operations of one ONNX operator, given its first input, and returns its outputs."""
SomeTranslator = TypeVar("SomeTranslator", bound=Translator)
TRANSLATORS: dict[str, Translator] = {}
"""The translator of each type of operator. A network with any other is global, and runs on ONNX Runtime."""


def translates(*operators: str) -> Callable[[SomeTranslator], SomeTranslator]:
    """Enters a function in `TRANSLATORS` for these ONNX operators."""

    def enter(translator: SomeTranslator) -> SomeTranslator:
        TRANSLATORS.update(dict.fromkeys(operators, translator))
        return translator

    return enter
