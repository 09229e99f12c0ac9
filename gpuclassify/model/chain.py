"""The body of a patch classifier that is a plain chain of layers: one 2-D window in, class scores out.

Neighbouring windows overlap, so they can share work. A layer can run once over the whole image, dilated by the strides
before it, only if it treats every position in the window alike. Untied biases, padding and overhanging pools do not.
"""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np

from gpuclassify.box import Halo
from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel, in_layer
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.layers import (
    NO_PADDING,
    STORED_FIELDS,
    Activation,
    ConvLayer,
    Layer,
    MaxoutLayer,
    Pair,
    PoolLayer,
    Shape,
    SoftmaxLayer,
    describe_layer,
    layer_name,
)
from gpuclassify.model.network import Body, Head, Model

UNTIED = "untied biases"


@dataclass(frozen=True, eq=False)
class Chain(Body):
    """Layers that end in a softmax."""

    layers: tuple[Layer, ...]
    window: Pair
    channels: int

    error_bounds: ClassVar = {"fp32": 1e-5, "fp16": 4e-3}

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The input of each layer, then the last one's output."""
        shapes = [Shape(self.channels, *self.window)]
        for index, layer in enumerate(self.layers):
            with in_layer(index, layer_name(layer)):
                shapes.append(layer.output(shapes[-1]))
        return tuple(shapes)

    @property
    def parameters(self) -> int:
        return sum(map(_parameters, self.layers))

    @property
    def folds(self) -> tuple[str, ...]:
        return ()

    def with_folds(self, folds: tuple[str, ...]) -> Self:
        return self

    @property
    def layer_flops(self) -> tuple[int, ...]:
        """Each layer's multiplications and additions for one window, counting convolutions alone."""
        return tuple(
            2 * layer.weights.size * result.rows * result.cols if isinstance(layer, ConvLayer) else 0
            for layer, result in zip(self.layers, self.shapes[1:], strict=True)
        )

    @property
    def flops_per_result(self) -> int:
        return sum(self.layer_flops) if self.dense_obstacle else 2 * self.parameters

    @property
    def window_sharing(self) -> Literal["all", "some"]:
        return "some" if self.dense_obstacle else "all"

    @property
    def used_extents(self) -> list[Pair]:
        """For each of `shapes`, the rows and columns, from the top left, that the answer depends on."""
        extents = [(1, 1)]
        for layer, source in zip(self.layers[::-1], self.shapes[-2::-1], strict=True):
            rows, cols = _reach(layer, extents[0])
            extents.insert(0, (max(min(rows, source.rows), 1), max(min(cols, source.cols), 1)))
        return extents

    @cached_property
    def position_dependence(self) -> list[str | None]:
        """For each layer, what ties it to a position in the window, or None."""
        return list(map(_position_dependence, self.layers, self.shapes, self.used_extents[1:]))

    @property
    def dense_obstacle(self) -> str | None:
        """Why sharing all the work would change the answer, or None if it would not."""
        for index, reason in enumerate(self.position_dependence):
            if reason:
                return f"layer {index} has {reason}"
        return None

    def dilated_layers(self) -> list[tuple[Layer, Pair]]:
        """Each layer as all windows share it, with its dilation in the image. This holds up to the `dense_obstacle`.

        Run each at stride 1, whatever its own: it shrinks the map by (size - 1) * dilation. The top left of the last
        map holds every window's answer.
        """
        dilated: list[tuple[Layer, Pair]] = []
        dilation = 1, 1
        for layer in self.layers:
            if isinstance(layer, ConvLayer) and layer.bias.ndim == 3:
                layer = replace(layer, bias=layer.bias[:, 0, 0])
            if isinstance(layer, ConvLayer | PoolLayer):
                dilated.append((replace(layer, padding=NO_PADDING), dilation))
                dilation = dilation[0] * layer.stride[0], dilation[1] * layer.stride[1]
            else:
                dilated.append((layer, dilation))
        return dilated

    def reference(self, windows: np.ndarray) -> np.ndarray:
        """Probabilities (window, class) for (window, channel, y, x), with each window by itself, in float64.

        `bench` and the tests hold the engines to it.
        """
        x = np.asarray(windows, np.float64)
        for layer in self.layers[:-1]:
            x = _reference(layer, x)
        scores = x[:, :, 0, 0]
        powers = np.exp(scores - scores.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    def check_limits(self, footprint: Footprint) -> None:
        limits.check("the number of parameters", self.parameters, limits.MAX_PARAMETERS)
        limits.check_input(self.shapes[0])
        limits.check("the number of layers", len(self.layers), limits.MAX_LAYERS)
        operations = 0
        dilation = 1, 1
        shared_map = self.window
        for index, (layer, source, result) in enumerate(zip(self.layers, self.shapes, self.shapes[1:], strict=False)):
            name = f"layer {index} ({layer_name(layer)})"
            operations += _checked_operations(name, layer, source, result)
            if isinstance(layer, ConvLayer | PoolLayer):
                shared_map = _shrunk(shared_map, layer.size, dilation)
                dilation = dilation[0] * layer.stride[0], dilation[1] * layer.stride[1]
                limits.check(f"{name}: the product of the strides so far", max(dilation), limits.MAX_TOTAL_STRIDE)
                shared = result.channels * math.prod(shared_map)
                limits.check(f"{name}: the size of its output at stride 1", shared, limits.MAX_GATHERED_VALUES)
        limits.check("the number of operations for one window", operations, limits.MAX_OPERATIONS)

    def digest(self, model: Model) -> str:
        digest = hashlib.sha256(json.dumps([int(side) for side in self.shapes[0]]).encode())
        for layer in self.layers:
            digest.update(layer_name(layer).encode())
            for name in STORED_FIELDS[type(layer)]:
                value = getattr(layer, name)
                if isinstance(value, str):
                    digest.update(value.encode())
                else:
                    array = np.asarray(value, "<f4") + np.float32(0)  # Adding zero turns -0.0 into 0.0.
                    digest.update(json.dumps(array.shape).encode() + array.tobytes())
        if any(model.pixel_size):
            digest.update(json.dumps(model.pixel_size).encode())
        return digest.hexdigest()

    def facts(self) -> dict[str, Any]:
        layers = list(map(_layer_facts, self.layers, self.shapes[1:], self.layer_flops))
        return {"flops_per_pixel": int(sum(self.layer_flops)), "layers": layers, "operators": {}}


def chain_model(layers: tuple[Layer, ...], window: Pair, channels: int = 1, **description: Any) -> Model:
    """The model of these layers. The description holds fields of `Model`. Raises `InvalidModel`."""
    softmaxes = [index for index, layer in enumerate(layers) if isinstance(layer, SoftmaxLayer)]
    if softmaxes != [len(layers) - 1]:
        raise InvalidModel("a model has one softmax, at its end")
    if min(channels, *window) < 1:
        raise InvalidModel(f"an input of {Shape(channels, *window)} is empty")
    chain = Chain(layers, window, channels)
    classes = chain.shapes[-1].channels
    names = description.get("class_names", ())
    if len(names) not in (0, classes):
        raise InvalidModel(f"{len(names)} class names for {classes} classes")
    rows, cols = window
    halo = Halo((0, rows // 2, cols // 2), (0, (rows - 1) // 2, (cols - 1) // 2))
    footprint = Footprint(
        "windows", 2, halo, halo, min_input=(1, rows, cols), window=(1, rows, cols), is_fixed_size=True
    )
    return Model(chain, Head(classes, "softmax", is_fixed=True), footprint, channels, **description)


def _parameters(layer: Layer) -> int:
    return layer.weights.size + layer.bias.size if isinstance(layer, ConvLayer) else 0


def _layer_facts(layer: Layer, result: Shape, flops: int) -> dict[str, Any]:
    facts = describe_layer(layer)
    facts |= {"output": [int(side) for side in result], "parameters": _parameters(layer), "flops": int(flops)}
    if isinstance(layer, ConvLayer):
        facts |= {"size": list(layer.size), "tied_bias": layer.bias.size == result.channels}
    return facts


def _position_dependence(layer: Layer, source: Shape, used: Pair) -> str | None:
    """What ties a layer to a position in the window, if only so many rows and columns of its output are used."""
    if not isinstance(layer, ConvLayer | PoolLayer):
        return None
    if layer.padding[0] or layer.padding[2]:
        return "padding inside the window"
    bottom, right = _reach(layer, used)
    if bottom > source.rows or right > source.cols:
        return "a pool that overhangs" if isinstance(layer, PoolLayer) else "padding inside the window"
    if isinstance(layer, ConvLayer) and layer.bias.ndim == 3:
        is_untied = (layer.bias[:, : used[0], : used[1]] != layer.bias[:, :1, :1]).any()
        return UNTIED if is_untied else None
    return None


def _reach(layer: Layer, results: Pair) -> Pair:
    """How far into its input, and past it, a layer reads for these many results."""
    if not isinstance(layer, ConvLayer | PoolLayer):
        return results
    rows, cols = ((results[i] - 1) * layer.stride[i] + layer.size[i] - layer.padding[2 * i] for i in (0, 1))
    return rows, cols


def _reference(layer: Layer, x: np.ndarray) -> np.ndarray:
    """Any layer but the softmax, on float64 (window, channel, y, x)."""
    match layer:
        case ConvLayer():
            products = np.tensordot(_boxes(x, layer, 0), layer.weights.astype(np.float64), ((1, 4, 5), (1, 2, 3)))
            return products.transpose(0, 3, 1, 2) + (layer.bias if layer.bias.ndim == 3 else layer.bias[:, None, None])
        case Activation():
            return layer.reference(x)
        case MaxoutLayer():
            return x.reshape(len(x), -1, layer.pieces, *x.shape[2:]).max(2)
        case PoolLayer(kind="max"):
            return _boxes(x, layer, -np.inf).max((4, 5))
        case PoolLayer():
            counted = _boxes(np.ones_like(x[:1, :1]), layer, float(layer.count_padding))
            return _boxes(x, layer, 0).sum((4, 5)) / counted.sum((4, 5))
    raise TypeError(layer)


def _boxes(x: np.ndarray, layer: ConvLayer | PoolLayer, fill: float) -> np.ndarray:
    """The box under each result, as (window, channel, row, column, box row, box column)."""
    x = np.pad(x, ((0, 0), (0, 0), layer.padding[:2], layer.padding[2:]), constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(x, layer.size, (2, 3))
    return view[:, :, :: layer.stride[0], :: layer.stride[1]]


def _shrunk(sides: Pair, size: Pair, dilation: Pair) -> Pair:
    """The pixels that one window's map covers when windows share work, which strides do not thin out."""
    rows, cols = (max(sides[axis] - (size[axis] - 1) * dilation[axis], 1) for axis in (0, 1))
    return rows, cols


def _checked_operations(name: str, layer: Layer, source: Shape, result: Shape) -> int:
    limits.check(f"{name}: the size of its output", result.size, limits.MAX_MAP_VALUES)
    if not isinstance(layer, ConvLayer | PoolLayer):
        return source.size
    padded = source.channels * (source.rows + sum(layer.padding[:2])) * (source.cols + sum(layer.padding[2:]))
    limits.check(f"{name}: the size of its padded input", padded, limits.MAX_MAP_VALUES)
    gathered = source.channels * math.prod(layer.size) * result.rows * result.cols
    limits.check(f"{name}: the number of values that it gathers", gathered, limits.MAX_GATHERED_VALUES)
    return 2 * gathered * result.channels if isinstance(layer, ConvLayer) else gathered
