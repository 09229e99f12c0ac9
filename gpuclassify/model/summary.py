"""A model's facts as plain data."""

from typing import Any

from gpuclassify.model.layers import Conv, Layer, Shape
from gpuclassify.model.native import describe_layer
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization


def summarise(model: Model) -> dict[str, Any]:
    """A model's facts, ready for JSON. Operations are those of one window by itself."""
    return {
        "hash": model.digest,
        "window": [int(side) for side in model.window],
        "channels": int(model.channels),
        "class_names": list(model.names),
        "normalization": str(model.normalization or Normalization()),
        "normalization_stored": model.normalization is not None,
        "parameters": model.parameters,
        "flops_per_pixel": int(sum(model.flops)),
        "layers": [_layer(*facts) for facts in zip(model.layers, model.shapes[1:], model.flops, strict=True)],
        "provenance": dict(model.provenance),
    }


def _layer(layer: Layer, result: Shape, flops: int) -> dict[str, Any]:
    facts = describe_layer(layer) | {"output": [int(side) for side in result], "parameters": 0, "flops": int(flops)}
    if isinstance(layer, Conv):
        parameters = layer.weights.size + layer.bias.size
        facts |= {"size": list(layer.size), "tied_bias": layer.bias.size == result.channels, "parameters": parameters}
    return facts
