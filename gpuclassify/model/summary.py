"""A model's facts as plain data."""

from collections import Counter
from typing import Any

from gpuclassify.model.adaptation import AnyModel
from gpuclassify.model.graph.network import GraphModel
from gpuclassify.model.layers import Conv, Layer, Shape
from gpuclassify.model.native import describe_layer
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization


def summarise(model: AnyModel) -> dict[str, Any]:
    """A model's facts, ready for JSON. Sizes run along its own axes: y and x, or z, y and x."""
    footprint = model.footprint

    def along(sides: Any) -> list[int]:
        return [int(side) for side in sides][-footprint.axes :]

    return {
        "hash": model.digest,
        "axes": "zyx"[-footprint.axes :],
        "way": footprint.way,
        "reason": footprint.reason or "it gives one answer for each window",
        "window": footprint.window and along(footprint.window),
        "reach": None if footprint.way == "blended" else along(map(max, footprint.halo.before, footprint.halo.after)),
        "stride": along(footprint.alignment),
        "rim": along(map(max, footprint.rim.before, footprint.rim.after)),
        "channels": int(model.channels),
        "class_names": list(model.names),
        "activation": model.activation,
        "normalization": str(model.normalization or Normalization()),
        "normalization_stored": model.normalization is not None,
        "pixel_size": list(model.pixel_size[-footprint.axes :]) if any(model.pixel_size) else None,
        "pixel_size_range": model.pixel_size_range and list(model.pixel_size_range),
        **(_of_chain(model) if isinstance(model, Model) else _of_graphs(model)),
        "provenance": dict(model.provenance),
    }


def _of_chain(model: Model) -> dict[str, Any]:
    """A chain's own facts. Operations are those of one window by itself."""
    return {
        "activation_stored": True,
        "folds": [],
        "mirror_axes": "",
        "parameters": model.parameters,
        "flops_per_pixel": int(sum(model.flops)),
        "layers": [_layer(*facts) for facts in zip(model.layers, model.shapes[1:], model.flops, strict=True)],
        "operators": {},
    }


def _of_graphs(model: GraphModel) -> dict[str, Any]:
    """A graph model's own facts. Parameters, operations and operators are those of one fold."""
    from gpuclassify.model.onnx.file import parse

    graph = parse(next(iter(model.graphs.values()))).graph
    return {
        "activation_stored": model.ending is not None,
        "folds": list(model.graphs) if model.averages_scores or len(model.graphs) > 1 else [],
        "mirror_axes": "".join("zyx"[axis] for axis in model.mirror_axes),
        "parameters": int(model.parameters),
        "flops_per_pixel": int(model.flops),
        "layers": [],
        "operators": dict(Counter(node.op_type for node in graph.node).most_common()),
    }


def _layer(layer: Layer, result: Shape, flops: int) -> dict[str, Any]:
    facts = describe_layer(layer) | {"output": [int(side) for side in result], "parameters": 0, "flops": int(flops)}
    if isinstance(layer, Conv):
        parameters = layer.weights.size + layer.bias.size
        facts |= {"size": list(layer.size), "tied_bias": layer.bias.size == result.channels, "parameters": parameters}
    return facts
