"""Makes a `Model` of ONNX graphs and their description."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from gpuclassify.box import Triple, in_depth
from gpuclassify.errors import printable
from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.footprint import Footprint, with_window
from gpuclassify.model.formats.hints import WINDOW_ADVICE
from gpuclassify.model.graphs import Graphs
from gpuclassify.model.network import Head, Model
from gpuclassify.model.onnx import large
from gpuclassify.model.onnx.file import parse_apart
from gpuclassify.model.onnx.graph import ends, freeing, sizes
from gpuclassify.model.onnx.graph.probabilities import gives_probabilities, sums_to_one
from gpuclassify.model.onnx.graph.trace import Trace, Tracer
from gpuclassify.model.onnx.node import POOLS, Sides
from gpuclassify.model.onnx.structure import declared_sides, has_dilated_same_padding, text

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Folds(Mapping[str, Any]):
    """Graphs by name, each read when it is asked for and not kept: together they can take gigabytes."""

    names: tuple[str, ...]
    read: Callable[[str], Any]

    def __getitem__(self, name: str) -> Any:
        return self.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


Source = onnx.ModelProto | bytes | tuple[onnx.ModelProto, large.Weights]
"""A graph: parsed, as a file, or parsed apart from its large weights."""
ROUND_SIDE = 256
"""A side that the usual strides divide."""
SIZE_KEY = "gpuclassify.size"
"""The metadata key that marks a graph as rewritten by `ends`. Its value is a size at which it runs."""


@dataclass(frozen=True)
class _Fold:
    """One graph, whose input and output are in the form that `ends` gives them."""

    data: bytes
    tracer: Tracer
    channels: int
    size: Sides
    """An input size at which the graph runs."""
    declared: bool
    """Whether the file fixed that size."""
    ending: str | None

    def trace(self, size: np.ndarray | Sides) -> Trace:
        return self.tracer.trace((1, self.channels, *map(int, size)))


def graph_model(
    graphs: Mapping[str, Source],
    *,
    axes: str | None = None,
    output_axes: str | None = None,
    window: Triple | None = None,
    ending: str | None = None,
    region_labels: tuple[int, ...] = (),
    **description: Any,
) -> Model:
    """The model of these folds, which share one form. Raises `InvalidModel`.

    `axes` and `output_axes` spell the graphs' tensors with b, c, z, y and x, and are guessed where None. `window` is
    what a global network or a patch model sees at once. The description holds fields of `Model`.
    A `ModelProto` and its weights are changed in place.
    """
    folds = (_read_fold(graph, axes, output_axes, window, ending) for graph in graphs.values())
    first = next(folds)
    trace = first.trace(first.size)
    data = [first.data]
    for fold in folds:
        if _form(fold.trace(fold.size)) != _form(trace) or fold.ending != first.ending:
            raise InvalidModel("its folds are not the same network")
        data.append(fold.data)

    output = trace.shapes[trace.output]
    is_patch = len(output) == 2
    if is_patch:
        footprint = sizes.patch_footprint(first.size)
        pixels = 1
    else:
        try:
            footprint = sizes.image_footprint(first.trace, trace, first.size if first.declared else None)
        except InvalidModel:
            if not (factors := _coarsening(first)):
                raise
            return graph_model(
                {name: ends.enlarged(file, factors) for name, file in zip(graphs, data, strict=True)},
                axes="bc" + "zyx"[-len(factors) :],
                window=window or (in_depth(first.size, 1) if first.declared else None),
                ending=ending or first.ending,
                region_labels=region_labels,
                **description,
            )
        pixels = math.prod(first.size)
    if footprint.reason == sizes.FILLED_BY_REACH and len(data) == 1 and (freed := _freed(first)):
        data[0], footprint = freed
    if window and (is_patch or footprint.tiling == "blended") and tuple(window) != footprint.window:
        footprint = with_window(footprint, window)

    files = dict(zip(graphs, data, strict=True))
    flops_per_pixel = trace.flops // pixels
    values_per_pixel = -(-trace.peak_values // pixels)
    body = Graphs(files, first.tracer.parameters, flops_per_pixel, values_per_pixel)
    head = Head(output[1], ending or first.ending, region_labels)
    if first.ending is None and gives_probabilities(trace):
        head = replace(head, gives_probabilities=True, sums_to_one=sums_to_one(trace))
    corrections = _corrections(first.tracer.model, trace, footprint)
    model = Model(body, head, footprint, first.channels, corrections=corrections, **description)
    model.check_limits()
    return model


def _freed(fold: _Fold) -> tuple[bytes, Footprint] | None:
    """A graph that is bound to one size, respelled for every size, and its footprint. None unless that is local."""
    trace = fold.trace(fold.size)
    if freeing.pools_a_whole_map(trace):
        return None
    model, weights = parse_apart(fold.data)
    freeing.free_sizes(model, trace)
    freed = replace(fold, data=large.join(model, weights), tracer=Tracer(model, weights))
    with suppress(InvalidModel):
        freed_trace = freed.trace(fold.size)
        if all(freed_trace.shapes.get(step.outputs[0]) == trace.shapes[step.outputs[0]] for step in trace.steps):
            footprint = sizes.image_footprint(freed.trace, freed_trace, None)
            if footprint.tiling == "tiles" and not footprint.is_fixed_size:
                return freed.data, footprint
    return None


def _corrections(model: onnx.ModelProto, trace: Trace, footprint: Footprint) -> dict[str, str]:
    """See `Model.corrections`."""
    corrections = {}
    if any(node.op_type in POOLS and has_dilated_same_padding(node) for node in model.graph.node):
        corrections["padding"] = "standard"
    joined = (name for step in trace.steps if step.kind == "Concat" for name in step.inputs)
    if footprint.tiling == "tiles" and any(0 in trace.shapes[name] for name in joined):
        corrections["tiling"] = "exact"
    return corrections


def _coarsening(fold: _Fold) -> tuple[int, ...] | None:
    """The whole factors by which a graph's output is coarser than its input, if it is."""
    for size in (fold.size, (ROUND_SIDE,) * len(fold.size)):
        trace = fold.trace(size)
        if trace.failure:
            continue
        factors, remainders = np.divmod(size, trace.shapes[trace.output][2:])
        doubled = fold.trace(np.multiply(size, 2))
        is_steady = doubled.failure or (factors * doubled.shapes[doubled.output][2:] == doubled.size).all()
        if factors.max() > 1 and not remainders.any() and is_steady:
            return tuple(factors.tolist())
    return None


def _form(trace: Trace) -> list[object]:
    """A graph's structure: all but the values of its weights."""
    return [
        (step.kind, step.inputs, str(step.node.attributes), [trace.shapes.get(name) for name in step.outputs])
        for step in trace.steps
    ]


def _read_fold(
    graph: Source, axes: str | None, output_axes: str | None, window: Triple | None, ending: str | None
) -> _Fold:
    """Rewrite one graph so that its input and output are in the usual form, and check that it runs."""
    parsed = parse_apart(graph) if isinstance(graph, bytes) else graph
    model, weights = parsed if isinstance(parsed, tuple) else (parsed, {})
    outputs = model.graph.output
    if len(outputs) > 1:
        first = quote(text(outputs[0].name))
        log.warning("The network has %d outputs. The first, %s, is used; --head chooses another.", len(outputs), first)
    model = ends.simplified(model)

    failures = []
    choices = [axes] if axes else ends.readings(model)
    for reading in choices:
        # A try changes the graph, so a copy is needed if another try may follow.
        is_last = reading == choices[-1]
        backup = None if is_last else onnx.GraphProto(node=model.graph.node, input=model.graph.input)
        try:
            tracer, trace, declared = _open_input(model, weights, reading, window)
            break
        except InvalidModel as error:
            failures.append(error)
            if backup is None:
                raise failures[0] from None
            del model.graph.node[:]
            del model.graph.input[:]
            model.graph.MergeFrom(backup)

    if trace.types[trace.output] != onnx.TensorProto.FLOAT:
        raise InvalidModel("its output holds whole numbers; export the network's scores, not its labels")
    shape = trace.shapes[trace.output]
    output_axes = _output_axes(trace, reading, output_axes)
    is_patch = output_axes == "bc"
    if is_patch and not (declared or window):
        raise InvalidModel(f"it gives one answer for a window, and does not store the window's size; {WINDOW_ADVICE}")
    if is_patch:
        scores = math.prod(shape)
    elif "c" in output_axes:
        scores = shape[output_axes.index("c")]
    else:
        scores = 1

    editor = ends.Ends(model)
    is_rewritten = _stored_size(model) is not None
    split_ending = None if is_rewritten else editor.split_ending(trace, scores, ending)
    if not is_rewritten and is_patch:
        editor.free_batch(trace)
    editor.close(output_axes, "bc" if is_patch else ends.usual_order(reading), shape)
    if not is_rewritten:
        model.metadata_props.add(key=SIZE_KEY, value=" ".join(map(str, trace.size)))

    channels = trace.shapes[trace.input][1]
    size = trace.size
    del trace  # It holds the weights, which are about to move.
    file = tracer.to_file(graph if isinstance(graph, bytes) else b"")
    fold = _Fold(file, tracer, channels, size, declared, split_ending)
    if failure := fold.trace(fold.size).failure:
        raise InvalidModel(failure)
    return fold


def _stored_size(model: onnx.ModelProto) -> Sides | None:
    """The size under `SIZE_KEY`, or None if the graph has not been rewritten yet."""
    for entry in model.metadata_props:
        if entry.key != SIZE_KEY:
            continue
        sides = text(entry.value).split()
        if all(side.isdecimal() and len(side) < 7 for side in sides):
            return tuple(map(int, sides))
    return None


def _open_input(
    model: onnx.ModelProto, weights: large.Weights, axes: str, window: Triple | None
) -> tuple[Tracer, Trace, bool]:
    """Rewrite the graph's input. Returns its tracer, a trace that succeeds, and whether the file fixes that size."""
    sides = declared_sides(model.graph.input[0]) or [0] * len(axes)
    order = ends.usual_order(axes)
    if len(sides) != len(axes) or len(set(axes)) < len(axes) or not {"y", "x"} <= set(axes) <= set(order):
        raise InvalidModel(f"its input has {len(sides)} axes, which cannot be {printable(axes)}")
    batch, channels, *declared = (sides[axes.index(axis)] if axis in axes else 1 for axis in order)
    channels = channels or _first_channels(model)
    limits.check("the number of input channels", channels, limits.MAX_INPUT_CHANNELS)
    limits.check("the side of its input", max(declared), 4 * limits.MAX_REACH)
    ends.Ends(model).open(axes, channels)
    tracer = Tracer(model, weights)
    if batch > 1 and all(declared):
        ends.Ends(model).free_batch(tracer.trace((batch, channels, *declared)))
        tracer.forget_traces()

    def trace_at(size: np.ndarray) -> Trace:
        return tracer.trace((1, channels, *map(int, size)))

    window_sides = window[-len(declared) :] if window else None
    for hint in (_stored_size(model), window_sides):
        if hint and len(hint) == len(declared) and min(hint) > 0:
            trace = trace_at(np.where(declared, declared, hint))
            if not trace.failure:
                return tracer, trace, all(declared)
    return tracer, sizes.first_fit(trace_at, tuple(declared)), all(declared)


def _first_channels(model: onnx.ModelProto) -> int:
    """The input channels of the first convolution."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Conv" and len(node.input) > 1:
            weights_shape = shapes.get(node.input[1], ())
            if len(weights_shape) > 2:
                return max(weights_shape[1], 1)
    raise InvalidModel("its number of input channels is dynamic; export it with a fixed one")


def _output_axes(trace: Trace, axes: str, given: str | None) -> str:
    """The output's axes: `bc` for one answer, and else the order whose sides are nearest to the input's."""
    shape = trace.shapes[trace.output]
    spatial = "".join(axis for axis in axes if axis in "zyx")
    sides = dict(zip(ends.usual_order(axes)[2:], trace.size, strict=True))
    is_vector = sum(side > 1 for side in shape) < 2
    may_be_answer = not set(given) & set("zyx") if given else math.prod(trace.size) > 1
    if given == "bc" or (is_vector and may_be_answer):
        return "bc"

    def is_possible(order: str) -> bool:
        if not len(set(order)) == len(order) == len(shape):
            return False
        if set(order) - set("bc") != set(spatial):
            return False
        return "b" not in order or shape[order.index("b")] == 1

    def distance_from_input(order: str) -> float:
        return sum(abs(math.log(shape[order.index(axis)] / sides[axis])) for axis in sides)

    usual = [f"b{spatial}c", f"bc{spatial}"] if axes.endswith("c") else [f"bc{spatial}", f"b{spatial}c"]
    candidates = [given] if given else [*usual, f"b{spatial}", f"c{spatial}", spatial]
    orders = [order for order in candidates if is_possible(order)]
    if not orders:
        raise InvalidModel(
            f"an input of {trace.shapes[trace.input]} gives an output of {shape}, which is neither a map of it nor "
            "one score for each class; export the network so that it gives (batch, class, [z,] y, x) or (batch, class)"
        )
    return min(orders, key=distance_from_input)
