"""Preprocessing becomes a normalisation, and postprocessing the end of the graph."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gpuclassify.errors import UsageError
from gpuclassify.model.errors import InvalidModel, quote, within
from gpuclassify.model.formats.bioimageio.description import ProcessingStep, Tensor
from gpuclassify.model.normalization import Normalization, NormalizationStep
from gpuclassify.model.onnx.structure import STANDARD_DOMAINS

EPSILON = 1e-6
MEASURED = ("zero_mean_unit_variance", "scale_range")


def _is_float_cast(operation: ProcessingStep) -> bool:
    return operation.name == "ensure_dtype" and operation.arguments["dtype"].startswith("float")


def normalization(tensor: Tensor) -> Normalization:
    """The input's preprocessing, as a normalisation."""
    operations = [operation for operation in tensor.operations if not _is_float_cast(operation)]
    while operations and operations[0].name == "ensure_dtype":  # This only states the type of the images.
        del operations[0]
    channels = tensor.sizes["c"]
    steps_by_operation = []
    scopes = set()
    for operation in operations:
        with within(f"the preprocessing {quote(operation.name)}"):
            steps_by_operation.append(_steps(operation, tensor, channels))
            if operation.name in MEASURED:
                scopes.add(_statistics_scope(operation.arguments, tensor.axes))
    if len(scopes) > 1:
        raise InvalidModel("preprocessing that measures both planes and volumes is not supported")
    chains = []
    for channel in range(channels):
        chains.append([steps[channel] for steps in steps_by_operation])
    return Normalization.of(*chains, over=scopes.pop() if scopes else None)


def _steps(operation: ProcessingStep, tensor: Tensor, channels: int) -> list[NormalizationStep]:
    """An operation as a step for each channel."""
    arguments = operation.arguments
    try:
        if operation.name in MEASURED:
            if arguments.get("reference_tensor", tensor.name) != tensor.name:
                raise InvalidModel("statistics of another tensor are not supported")
            is_joint = channels > 1 and "c" in arguments.get("axes", "c")
            epsilon = arguments.get("eps", EPSILON)
            if operation.name == "scale_range":
                percentiles = float(arguments["min_percentile"]), float(arguments["max_percentile"])
                return [NormalizationStep("percentiles", percentiles, joint=is_joint, epsilon=epsilon)] * channels
            return [NormalizationStep("zscore", joint=is_joint, epsilon=epsilon)] * channels
        name, first, second = _pointwise(operation)
        if {len(first), len(second)} - {1, channels}:
            raise InvalidModel(f"its lists do not have a value for each of {channels} channels")
        pairs = zip(np.broadcast_to(first, channels).tolist(), np.broadcast_to(second, channels).tolist(), strict=True)
        return [NormalizationStep(name, pair) for pair in pairs]
    except UsageError as error:
        raise InvalidModel(str(error)) from None


def _pointwise(operation: ProcessingStep) -> tuple[str, np.ndarray, np.ndarray]:
    """The step `linear`, `moments` or `clip`, with its two numbers for each channel or for all."""
    arguments = operation.arguments
    match operation.name:
        case "scale_linear":
            name = "linear"
            pair = (arguments["gain"], arguments["offset"])
        case "fixed_zero_mean_unit_variance":
            name = "moments"
            pair = (arguments["mean"], np.add(arguments["std"], arguments.get("eps", EPSILON)))
        case "clip" if not arguments.keys() & {"min_percentile", "max_percentile"}:
            name = "clip"
            pair = (arguments.get("min", -math.inf), arguments.get("max", math.inf))
        case "clip":
            raise InvalidModel("clipping at percentiles is not supported")
        case "ensure_dtype":
            raise InvalidModel(f"rounding to {arguments['dtype']} between other steps is not supported")
        case _:
            raise InvalidModel("this operation is not supported")
    first, second = (np.atleast_1d(np.asarray(values, float)) for values in pair)
    if max(len(first), len(second)) > 1 and arguments.get("axis") != "c":
        raise InvalidModel("values along another axis than the channels are not supported")
    return name, first, second


def _statistics_scope(arguments: dict[str, Any], axes: str) -> str | None:
    """`plane` if a volume's statistics are taken plane by plane, and else None."""
    reduced = arguments.get("axes", axes)
    if not {"y", "x"} <= set(reduced):
        raise InvalidModel("statistics of single rows, columns or pixels are not supported")
    return "plane" if "z" in axes and "z" not in reduced else None


def split_rounding(tensor: Tensor) -> tuple[list[ProcessingStep], list[ProcessingStep]]:
    """The output's postprocessing in two parts: what the model runs, and the closing thresholds and rounding."""
    operations = [operation for operation in tensor.operations if not _is_float_cast(operation)]
    closing: list[ProcessingStep] = []
    while operations and operations[-1].name in ("binarize", "ensure_dtype"):
        closing.insert(0, operations.pop())
    return operations, closing


def append_postprocessing(model: onnx.ModelProto, tensor: Tensor) -> None:
    """Make a graph with one output end in the postprocessing of this tensor."""
    extender = _OutputExtender(model, tensor.axes)
    for operation in split_rounding(tensor)[0]:
        with within(f"the postprocessing {quote(operation.name)}"):
            extender.append(operation)


class _OutputExtender:
    """Adds nodes after a graph's output."""

    def __init__(self, model: onnx.ModelProto, axes: str) -> None:
        self._graph = model.graph
        self._axes = axes
        self._opset = max(entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)

    def append(self, operation: ProcessingStep) -> None:
        if operation.name == "sigmoid":
            self._node("Sigmoid")
        elif operation.name == "softmax":
            self._softmax(operation.arguments["axis"])
        else:
            name, first, second = _pointwise(operation)
            operators = {"linear": ("Mul", "Add"), "moments": ("Sub", "Div"), "clip": ("Max", "Min")}[name]
            for operator, values in zip(operators, (first, second), strict=True):
                if np.isfinite(values).all():
                    self._node(operator, values)

    def _softmax(self, axis: str) -> None:
        if axis != "c":
            raise InvalidModel("a softmax along another axis than the channels is not supported")
        channel_axis = self._axes.index("c")
        last = len(self._axes) - 1
        if self._opset >= 13 or channel_axis == last:
            self._node("Softmax", axis=channel_axis)
            return

        # Older operator sets take all the axes from `axis` on together, so the channels must come last.
        swapped = list(range(last + 1))
        swapped[channel_axis] = last
        swapped[last] = channel_axis
        self._node("Transpose", perm=swapped)
        self._node("Softmax", axis=last)
        self._node("Transpose", perm=swapped)

    def _node(self, operator: str, values: np.ndarray | None = None, **attributes: Any) -> None:
        output = self._graph.output[0]
        name = f"postprocessing/{len(self._graph.node)}"
        inputs = [output.name]
        if values is not None:
            shape = [-1 if letter == "c" else 1 for letter in self._axes] if len(values) > 1 else []
            inputs.append(f"{name}/values")
            self._graph.initializer.append(numpy_helper.from_array(values.astype("f4").reshape(shape), inputs[1]))
        self._graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        output.name = name
