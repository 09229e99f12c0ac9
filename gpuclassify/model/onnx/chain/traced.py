"""Tensors that depend on the window.

Each is a feature map and an array that says which of the map's values stands where. Reshaping, transposing and
slicing only move that array about, so every spelling of a flatten, a maxout or a reordering of axes comes out alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.layers import NO_PADDING, MaxoutLayer, Padding, PoolLayer
from gpuclassify.model.onnx.chain.maps import PartialChain, concatenate_branches
from gpuclassify.model.onnx.node import Node

SCRAMBLED = "its input mixes channels and positions in a way that no supported layer does"
TRAINING_MODE = "it is in training mode; export the network in evaluation mode"
NEEDS_CONSTANTS = "this operator is supported only on constants"
COPIED_EDGES = "its input is padded with copies of the edge, which is supported only before a max pool"


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor whose elements are values of one feature map."""

    map: PartialChain
    index: np.ndarray
    """For each element, its place in the flattened (channel, row, column) map."""

    @classmethod
    def whole(cls, source: PartialChain) -> "Traced":
        """All of a map, as (1, channel, row, column)."""
        return cls(source, np.arange(source.shape.size, dtype=np.int32).reshape(1, *source.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @property
    def ndim(self) -> int:
        return self.index.ndim

    @property
    def area(self) -> int:
        return self.map.shape.rows * self.map.shape.cols

    def on(self, source: PartialChain) -> "Traced":
        """The same arrangement of another map."""
        return Traced(source, self.index)

    def arranged(self, index: np.ndarray) -> "Traced":
        """Another arrangement of the same map."""
        return Traced(self.map, index)

    def is_same(self, other: "Traced") -> bool:
        """Whether both tensors are the same arrangement of the same map."""
        if self.map is not other.map:
            return False
        if self.index is other.index:
            return True
        self.map.budget.spend_steps(self.index.size // 8)
        return np.array_equal(self.index, other.index)

    def is_image(self) -> bool:
        """Whether this is (1, channel, row, column): some of the map's channels, over a rectangle."""
        if self.ndim != 4 or self.shape[0] != 1:
            return False
        _, rows, cols = self.map.shape
        top, left = divmod(int(self.index.flat[0]) % self.area, cols)
        if top + self.shape[2] > rows or left + self.shape[3] > cols:
            return False
        pixels = np.arange(self.area, dtype=np.int32).reshape(rows, cols)
        rectangle = pixels[top : top + self.shape[2], left : left + self.shape[3]]
        channel_starts = self.index[..., :1, :1] // self.area * self.area
        return bool((self.index == channel_starts + rectangle).all())

    def without_edges(self) -> tuple["Traced", Padding]:
        """Undo any padding of the last two axes with copies of the edge, and say how wide it was."""
        plane = self.index[(0,) * (self.ndim - 2)]
        top = _copies(plane[:, 0], 0)
        left = _copies(plane[0], 0)
        bottom = _copies(plane[top:, 0], -1)
        right = _copies(plane[0, left:], -1)

        inner = self.index[..., top : len(plane) - bottom, left : plane.shape[1] - right]
        widths = [(0, 0)] * (self.ndim - 2) + [(top, bottom), (left, right)]
        if inner.size and np.array_equal(np.pad(inner, widths, "edge"), self.index):
            return self.arranged(inner), (top, bottom, left, right)
        return self, NO_PADDING

    def image(self) -> PartialChain:
        """The map that has exactly this tensor's channels, rows and columns."""
        if self.ndim != 4:
            raise InvalidModel(f"only 2-D maps are supported, and its input has the shape {self.shape}")
        if not self.is_image():
            raise InvalidModel(COPIED_EDGES if any(self.without_edges()[1]) else SCRAMBLED)
        result = self.map.select(self.index[0, :, 0, 0] // self.area)
        if self.shape[2:] == result.shape[1:]:
            return result
        corner = divmod(int(self.index.flat[0]) % self.area, result.shape.cols)
        return result.crop(corner, (self.shape[2], self.shape[3]))

    def broadcast_to_map(self, constant: np.ndarray) -> np.ndarray | None:
        """A constant that broadcasts to this tensor, laid out as the map; None if one value would need two."""
        constant = np.asarray(constant, float)
        if np.broadcast_shapes(constant.shape, self.shape) != self.shape:
            raise InvalidModel(f"a constant of shape {constant.shape} does not fit its input of shape {self.shape}")
        if (constant == constant.flat[0]).all():
            return np.full((1, 1, 1), constant.flat[0])
        self.map.budget.spend_steps(self.index.size)
        per_channel = (self.index // self.area, (self.map.shape.channels, 1, 1))
        per_element = (self.index, self.map.shape)
        for places, shape in (per_channel, per_element):
            table = np.full(shape, constant.flat[0])
            table.reshape(-1)[places] = constant
            if (table.reshape(-1)[places] == constant).all():
                return table
        return None

    def affine(self, scale: np.ndarray | float, shift: np.ndarray | float = 0.0) -> "Traced":
        """Multiply by one constant and add another."""
        factor = self.broadcast_to_map(np.asarray(scale))
        term = self.broadcast_to_map(np.asarray(shift))
        if factor is None or term is None:
            return self._without_repeats().affine(scale, shift)
        return self.on(self.map.affine(factor, term))

    def _without_repeats(self) -> "Traced":
        """Give each copy of a repeated channel, as of grey made into colour, a channel of its own."""
        self.map.budget.spend_steps(16 * self.index.size)
        channels, pixels = np.divmod(self.index, self.area)
        for axis in range(self.ndim):
            if (pixels != pixels.take([0], axis)).any():
                channels = channels.take([0], axis)
        if (channels != self.index // self.area).any():
            raise InvalidModel(SCRAMBLED)
        numbers = np.arange(channels.size, dtype=np.int32).reshape(channels.shape)
        result = Traced(self.map.select(channels.ravel()), numbers * self.area + pixels)
        if _repeats(result.index):
            raise InvalidModel(SCRAMBLED)
        return result

    def two_slopes(self, above: np.ndarray, below: np.ndarray) -> "Traced":
        """above * x where x is positive, else below * x, with slopes for each channel: the larger or smaller line."""
        sign = np.where(above >= below, 1.0, -1.0)
        count = self.map.shape.channels
        slopes = np.stack([np.broadcast_to(sign * slope, (count, 1, 1)) for slope in (above, below)], 1)
        lines = self.map.select(np.arange(count).repeat(2)).affine(slopes.reshape(-1, 1, 1))
        return self.on(lines.then(MaxoutLayer(2)).affine(sign))

    def dense(self, weights: np.ndarray) -> "Traced":
        """Multiply the last axis by (inputs, outputs) weights: a dense layer, or the same one at every position."""
        if weights.ndim != 2 or self.shape[-1:] != weights.shape[:1]:
            raise InvalidModel(f"weights of shape {weights.shape} do not fit its input of shape {self.shape}")
        outputs = weights.shape[1]
        self.map.budget.spend_on_map((*self.shape[:-1], outputs))

        if self.index.size == len(weights):  # A dense layer: one kernel covers the whole map.
            places = self.index.ravel()
            box = self.map.shape
            pixels = np.zeros_like(self.index[..., :1])
        else:
            channels, pixels = np.divmod(self.index, self.area)
            places = channels.reshape(-1, len(weights))[0]  # A 1 x 1 convolution over these channels.
            box = self.map.shape._replace(rows=1, cols=1)
            if (channels != places).any() or (pixels != pixels[..., :1]).any():
                raise InvalidModel(SCRAMBLED)

        self.map.budget.spend_on_constant((box.size, outputs))
        filters = np.zeros((box.size, outputs), np.result_type(weights, np.float32))
        if _repeats(places):
            np.add.at(filters, places, weights)
        else:
            filters[places] = weights
        result = self.map.convolve(filters.T.reshape(outputs, *box))
        channel_starts = np.arange(outputs, dtype=np.int32) * (result.shape.size // outputs)
        return Traced(result, channel_starts + pixels[..., :1])

    def reduce(self, kind: Literal["max", "mean"]) -> "Traced":
        """The maximum or mean of the last axis, which runs over channels or over a box of positions."""
        if self.shape[-1] == 1:
            return self.arranged(self.index[..., 0])
        self.map.budget.spend_steps(4 * self.index.size)
        channels, pixels = np.divmod(self.index, self.area)
        if (channels == channels[..., :1]).all() and (pixels != pixels[..., :1]).any():
            return self._pool(kind, channels[..., 0], np.sort(pixels))
        if (pixels != pixels[..., :1]).any():
            raise InvalidModel(SCRAMBLED)

        # Each distinct group of channels becomes one unit.
        groups = channels.reshape(-1, self.shape[-1])
        _, first, units = np.unique(groups[:, 0], return_index=True, return_inverse=True)
        if (groups[first][units] != groups).any():
            raise InvalidModel(SCRAMBLED)
        if kind == "max":
            result = self.map.select(groups[first].ravel()).then(MaxoutLayer(self.shape[-1]))
        else:
            shape = (len(first), self.map.shape.channels)
            self.map.budget.spend_on_constant(shape, 8)
            weights = np.zeros(shape)
            np.add.at(weights, (np.arange(len(first))[:, None], groups[first]), 1 / self.shape[-1])
            result = self.map.convolve(weights[:, :, None, None])
        new_channels = units.astype(np.int32).reshape(self.shape[:-1])
        return Traced(result, np.asarray(new_channels * self.area + pixels[..., 0]))

    def _pool(self, kind: Literal["max", "mean"], channels: np.ndarray, pixels: np.ndarray) -> "Traced":
        """A pool, if the last axis of `pixels` runs over boxes of one size on a regular grid."""
        width = self.map.shape.cols
        tops, lefts = np.divmod(pixels[..., 0], width)
        bottom, right = divmod(int(pixels[..., -1].flat[0]), width)
        size = bottom - int(tops.flat[0]) + 1, right - int(lefts.flat[0]) + 1
        box = (np.arange(size[0])[:, None] * width + np.arange(size[1])).ravel()
        if len(box) != self.shape[-1] or (pixels != pixels[..., :1] + box).any() or lefts.max() + size[1] > width:
            raise InvalidModel(SCRAMBLED)
        row_stride = int(np.gcd.reduce(tops, None)) or size[0]
        col_stride = int(np.gcd.reduce(lefts, None)) or size[1]
        result = self.map.then(PoolLayer(kind, size, (row_stride, col_stride)))
        _, rows, cols = result.shape
        return Traced(result, np.asarray((channels * rows + tops // row_stride) * cols + lefts // col_stride))


def _copies(line: np.ndarray, end: int) -> int:
    """How many further times the element at one end of a line occurs in it."""
    return int((line == line[end]).sum()) - 1


def _repeats(places: np.ndarray) -> bool:
    """Whether any place occurs twice."""
    return bool(np.bincount(places.ravel()).max() > 1)


def on_one_map(parts: Sequence[Traced]) -> list[Traced]:
    """The same tensors, as arrangements of a single map."""
    maps = list(dict.fromkeys(part.map for part in parts))
    if len(maps) == 1:
        return list(parts)
    joined = concatenate_branches(maps)
    offsets = np.cumsum([0] + [source.shape.size for source in maps]).tolist()
    starts = dict(zip(maps, offsets, strict=False))
    return [Traced(joined, np.asarray(part.index + starts[part.map])) for part in parts]


Operand = np.ndarray | Traced
"""What an operator takes or gives: a constant, or a tensor that depends on the window."""


def first_input(node: Node) -> Traced:
    value = node.value()
    if not isinstance(value, Traced):
        raise InvalidModel("it is supported only with the window's data as its first input")
    return value
