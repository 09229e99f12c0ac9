"""ONNX tensors as views of maps, so that reshaping and transposing cost nothing until an operator needs a map."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuclassify.box import Triple, triple
from gpuclassify.model import limits
from gpuclassify.model.graph import operations as ops
from gpuclassify.model.graph.shapes import MapShape, result_shape

REPEAT, CHANNEL = -1, 0
"""What a `Part` may run along, besides z, y and x, which are 1, 2 and 3."""


class Opaque(Exception):
    """What an operator does with positions cannot be followed."""


@dataclass(frozen=True, eq=False)
class Foreign(ops.Operation):
    """Outside the GPU's vocabulary, unless it proves to be part of an activation or a norm. It mixes no sites."""

    label: str
    function: Callable[..., np.ndarray] | None = None
    """Of its sources and then its `constants`, each (channel, ...), if it works value by value."""
    constants: tuple[np.ndarray, ...] = ()


class Part(NamedTuple):
    """A factor of a tensor's axis: `size` places along an axis of the map, `stride` apart."""

    axis: int
    size: int
    stride: int

    @property
    def spatial(self) -> bool:
        return self.axis > CHANNEL


Dim = tuple[Part, ...]
"""A tensor's axis, slowest part first. One of length 1 has none."""


def joined(parts: Iterable[Part]) -> Dim:
    """The same order of places, in the fewest parts."""
    result: list[Part] = []
    for part in (part for part in parts if part.size > 1):
        if result and result[-1].axis == part.axis and result[-1].stride == part.size * part.stride:
            part = part._replace(size=result.pop().size * part.size)
        result.append(part)
    return tuple(result)


def length(parts: Iterable[Part]) -> int:
    return math.prod(part.size for part in parts)


def is_spatial(dim: Dim) -> bool:
    return any(part.spatial for part in dim)


@dataclass(frozen=True)
class View:
    map: int
    dims: tuple[Dim, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(length, self.dims))

    def on(self, other: int) -> "View":
        return View(other, self.dims)

    def with_dim(self, index: int, parts: Iterable[Part]) -> "View":
        return View(self.map, (*self.dims[:index], joined(parts), *self.dims[index + 1 :]))

    def transposed(self, order: Iterable[int]) -> "View":
        return View(self.map, tuple(self.dims[index] for index in order))

    def reshaped(self, shape: Iterable[int]) -> "View":
        parts, dims = list(joined(part for dim in self.dims for part in dim)), []
        for side in shape:
            dim: list[Part] = []
            while (rest := side // length(dim)) > 1:
                axis, size, stride = part = parts.pop(0)
                if max(size, rest) % min(size, rest):
                    raise Opaque
                if size > rest:
                    part = Part(axis, rest, stride * size // rest)
                    parts.insert(0, Part(axis, size // rest, stride))
                dim.append(part)
            dims.append(tuple(dim))
        return View(self.map, tuple(dims))

    def expanded(self, shape: Sequence[int]) -> "View":
        """Broadcast."""
        dims = ((),) * (len(shape) - len(self.dims)) + self.dims
        return View(self.map, tuple(dim or joined([Part(REPEAT, n, 0)]) for dim, n in zip(dims, shape, strict=True)))

    @property
    def table(self) -> np.ndarray:
        """The map's channel at each place of the tensor, leaving out the spatial parts."""
        dims = [[part for part in dim if not part.spatial] for dim in self.dims]
        if length(part for dim in dims for part in dim) > limits.MAX_MAP_VALUES:
            raise Opaque
        table = np.zeros((), int)
        for part in (part for dim in dims for part in dim):
            table = np.add.outer(table, np.arange(part.size) * part.stride)
        return table.reshape([length(dim) for dim in dims])

    @property
    def places(self) -> tuple[tuple[Part | int, ...], ...]:
        """Equal for views that have each site at the same places."""
        return tuple(tuple(p if p.spatial else p.size for p in dim) if is_spatial(dim) else () for dim in self.dims)

    def in_order(self, other: int) -> "View":
        """The same tensor on a map whose channels are in the order of `table`."""
        stride, dims = 1, []
        for dim in reversed(self.dims):
            parts = []
            for part in reversed(dim):
                parts.append(part if part.spatial else Part(CHANNEL, part.size, stride))
                stride *= 1 if part.spatial else part.size
            dims.append(joined(reversed(parts)))
        return View(other, tuple(reversed(dims)))


class Maps:
    """The operations so far, and those that turn a view into a map."""

    def __init__(self, channels: int, size: Triple, axes: int, outline: bool) -> None:
        self.operations: list[ops.Operation] = []
        self.shapes: list[MapShape] = [(channels, size)]
        self.axes, self.outline = axes, outline
        """In an outline, weights have their shapes but not their values."""
        self.first = (CHANNEL, CHANNEL, *range(4 - axes, 4))
        """The roles of (batch, channel, [z,] y, x). A role is the axis of the map that a tensor's axis stands for."""
        self.spelled_out = 0

    def add(self, operation: ops.Operation) -> int:
        self.shapes.append(result_shape(operation, [self.shapes[source] for source in operation.sources]))
        self.operations.append(operation)
        return len(self.operations)

    def whole(self, index: int) -> View:
        """A map as (batch, channel, [z,] y, x)."""
        sides = (self.shapes[index][0], *self.shapes[index][1])
        return View(index, ((), *(joined([Part(axis, sides[axis], 1)]) for axis in self.first[1:])))

    def moved(self, view: View, index: int, roles: Sequence[int]) -> View:
        """An `arranged` view, on a map of another size."""
        sides = (0, *self.shapes[index][1])
        dims = (joined([Part(axis, sides[axis], 1)]) if axis else d for axis, d in zip(roles, view.dims, strict=True))
        return View(index, tuple(dims))

    def weights(self, shape: Sequence[int], fill: Callable[[np.ndarray], object]) -> np.ndarray:
        """Weights that are mostly zeros, which `fill` completes."""
        if self.outline:
            return np.broadcast_to(np.float32(0), shape)
        self.spelled_out += math.prod(shape)
        if self.spelled_out > 2 * limits.MAX_PARAMETERS:
            raise Opaque
        fill(weights := np.zeros(shape, np.float32))
        return weights

    def mix(self, index: int, table: np.ndarray, weight: float = 1.0) -> int:
        """A map whose channel i is `weight` times the sum of the channels table[i]. Channel -1 is 0."""
        channels, table = self.shapes[index][0], table.reshape(len(table), -1)
        if weight == 1 and np.array_equal(table, np.arange(channels)[:, None]):
            return index
        rows, cols = np.nonzero(table >= 0)
        shape = (len(table), channels, 1, 1, 1)
        weights = self.weights(shape, lambda zeros: np.add.at(zeros, (rows, table[rows, cols]), weight))
        return self.add(ops.Convolve((index,), weights, np.zeros(len(table), np.float32)))

    def ordered(self, view: View) -> View:
        """The same tensor, with each channel of its map once and in order."""
        return view.in_order(self.mix(view.map, view.table.ravel()))

    def take(self, view: View, dim: int, table: np.ndarray) -> View:
        """The tensor with another `table`, which differs from its own along an axis that is not spatial."""
        if is_spatial(view.dims[dim]):
            raise Opaque
        return view.with_dim(dim, [Part(CHANNEL, table.shape[dim], 1)]).in_order(self.mix(view.map, table.ravel()))

    def roles(self, *views: View) -> tuple[int, ...] | None:
        """The roles of the axes of tensors of one rank, or None if they cannot be told."""
        roles = [CHANNEL] * len(views[0].dims)
        for view in views:
            for index, dim in enumerate(view.dims):
                for part in dim:
                    if part.spatial and part.size * part.stride == self.shapes[view.map][1][part.axis - 1]:
                        if part != dim[0] or roles[index] not in (CHANNEL, part.axis):
                            return None
                        roles[index] = part.axis
        holds_channels = [any(p.axis == CHANNEL for view in views for p in view.dims[i]) for i in range(len(roles))]
        for usual in (self.first, (*self.first[1:], CHANNEL)):  # These also name the axes that have one site.
            found = zip(roles, usual, holds_channels, strict=False)
            if len(usual) == len(roles) and all(role == axis or not (role or held) for role, axis, held in found):
                return usual
        return tuple(roles) if len(set(filter(None, roles))) == len(list(filter(None, roles))) else None

    def without_cells(self, view: View, dims: Iterable[int]) -> tuple[Triple, View]:
        """The cell of sites that these axes run over, and the view of a map with one site for each cell.

        The cell's parts become channels, as in (channel, z, y, x) flattened.
        """
        chosen = set(dims)
        inner = [part for index in chosen for part in view.dims[index] if part.spatial]
        cell = triple(length(part for part in inner if part.axis == axis) for axis in (1, 2, 3))
        if any(part.size * part.stride > cell[part.axis - 1] for part in inner):
            raise Opaque

        def changed(part: Part, inside: bool) -> Part:
            if part.spatial and not inside:
                return part._replace(stride=part.stride // cell[part.axis - 1])
            return Part(min(part.axis, CHANNEL), part.size, part.stride * math.prod(cell[max(part.axis, 0) :]))

        parts = (joined(changed(part, index in chosen) for part in dim) for index, dim in enumerate(view.dims))
        return cell, View(view.map, tuple(parts))

    def arranged(self, view: View, roles: Sequence[int]) -> View:
        """The same tensor on a map whose spatial axes are the tensor's with those roles, and `ordered`."""
        if len(roles) != len(view.dims):
            raise Opaque
        channels = self.shapes[view.map][0]
        cell, view = self.without_cells(view, (index for index, axis in enumerate(roles) if not axis))
        if cell != (1, 1, 1):
            count = channels * math.prod(cell)
            weights = self.weights((count, channels, *cell), lambda w: np.fill_diagonal(w.reshape(count, -1), 1))
            view = view.on(self.add(ops.Convolve((view.map,), weights, np.zeros(count, np.float32), cell)))
        return self.ordered(self._spread(view, roles))

    def _spread(self, view: View, roles: Sequence[int]) -> View:
        """Turn the repeats and channels that follow a spatial part into sites."""
        channels, size = self.shapes[view.map]
        factors, rests = [1, 1, 1], list[Part]()
        for axis, dim in zip(roles, view.dims, strict=True):
            if axis:
                own = joined([Part(axis, size[axis - 1], 1)])
                if dim[: len(own)] != own or is_spatial(rest := dim[len(own) :]):
                    raise Opaque
                factors[axis - 1] = length(rest)
                rests += rest
        if not rests:
            return view
        if all(part.axis == REPEAT for part in rests):
            resize = ops.Resize((view.map,), "nearest", (factors[0], factors[1], factors[2]), "asymmetric")
            return self.moved(view, self.add(resize), roles)
        table = view.transposed(np.argsort(roles, kind="stable")).table.reshape(-1, *factors)
        outputs, z, y, x = np.indices(table.shape)
        weights = self.weights((len(table), channels, *factors), lambda w: np.add.at(w, (outputs, table, z, y, x), 1))
        index = self.add(ops.Spread((view.map,), weights, np.zeros(len(table), np.float32), triple(factors)))
        return self.moved(view, index, roles).in_order(index)

    def as_map(self, view: View) -> int:
        """The map that a tensor of (batch, channel, [z,] y, x) is."""
        if view.dims[0]:
            raise Opaque
        return self.arranged(view, self.first).map

    def alike(self, views: Sequence[View]) -> list[View]:
        """Tensors of one rank, with their sites arranged alike where their axes can be told."""
        roles = self.roles(*views)
        return list(views) if roles is None else [self.arranged(view, roles) for view in views]
