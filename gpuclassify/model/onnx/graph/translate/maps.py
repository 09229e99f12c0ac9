"""Collects operations, and adds those that turn a view into a map."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuclassify.box import Triple, triple
from gpuclassify.model import limits
from gpuclassify.model import operations as ops
from gpuclassify.model.onnx.graph.translate.views import (
    CHANNEL,
    REPEAT,
    Opaque,
    Part,
    TensorView,
    is_spatial,
    joined,
    length,
)
from gpuclassify.model.operations import MapShape


@dataclass(frozen=True, eq=False)
class Foreign(ops.SiteBySite):
    """Work that mixes no sites, and that the GPU lacks unless it proves to be part of an activation or a norm."""

    label: str
    function: Callable[..., np.ndarray] | None = None
    """The work, if it goes value by value. It takes the sources and then the `constants`, each (channel, ...)."""
    constants: tuple[np.ndarray, ...] = ()

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        raise TypeError(f"{self.label} is outside the vocabulary, so no lowered graph holds it")


@dataclass(frozen=True, eq=False)
class Select(ops.SiteBySite):
    """Some channels of a map. It is lowered to a convolution: where it can be, to part of the one before it."""

    channels: np.ndarray

    def result_shape(self, source: MapShape, *others: MapShape) -> MapShape:
        return len(self.channels), source[1]

    def reference(self, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return x[self.channels]


class Maps:
    """The operations so far, and the shape of each one's map."""

    def __init__(self, channels: int, size: Triple, axes: int, outline: bool) -> None:
        self.operations: list[ops.Operation] = []
        self.shapes: list[MapShape] = [(channels, size)]
        self.axes = axes
        self.outline = outline
        self.map_roles = (CHANNEL, CHANNEL, *range(4 - axes, 4))
        """The roles of (batch, channel, [z,] y, x). A role is the axis of the map that a tensor's axis stands for."""
        self.spelled_out = 0
        """How many values `weights` has made."""

    def add(self, operation: ops.Operation) -> int:
        self.shapes.append(operation.result_shape(*(self.shapes[source] for source in operation.sources)))
        self.operations.append(operation)
        return len(self.operations)

    def whole(self, index: int) -> TensorView:
        """A map as (batch, channel, [z,] y, x)."""
        channels, size = self.shapes[index]
        sides = (channels, *size)
        dims = [joined([Part(axis, sides[axis], 1)]) for axis in self.map_roles[1:]]
        return TensorView(index, ((), *dims))

    def moved(self, view: TensorView, index: int, roles: Sequence[int]) -> TensorView:
        """An `arranged` view, on a map of another size."""
        size = self.shapes[index][1]
        dims = []
        for role, dim in zip(roles, view.dims, strict=True):
            dims.append(dim if role == CHANNEL else joined([Part(role, size[role - 1], 1)]))
        return TensorView(index, tuple(dims))

    def weights(self, shape: Sequence[int], fill: Callable[[np.ndarray], object]) -> np.ndarray:
        """Weights that are mostly zeros, which `fill` completes. An outline has only their shape."""
        if self.outline:
            return np.broadcast_to(np.float32(0), shape)
        self.spelled_out += math.prod(shape)
        if self.spelled_out > 2 * limits.MAX_PARAMETERS:
            raise Opaque
        weights = np.zeros(shape, np.float32)
        fill(weights)
        return weights

    def mix(self, index: int, table: np.ndarray, weight: float = 1.0) -> int:
        """A map whose channel i is `weight` times the sum of the channels table[i]. Channel -1 is 0."""
        channels = self.shapes[index][0]
        table = table.reshape(len(table), -1)
        if weight == 1 and np.array_equal(table, np.arange(channels)[:, None]):
            return index
        rows, cols = np.nonzero(table >= 0)
        shape = (len(table), channels, 1, 1, 1)
        weights = self.weights(shape, lambda zeros: np.add.at(zeros, (rows, table[rows, cols]), weight))
        return self.add(ops.Conv((index,), weights, np.zeros(len(table), np.float32)))

    def ordered(self, view: TensorView) -> TensorView:
        """The same tensor, with each channel of its map once and in order."""
        return view.in_order(self.mix(view.map, view.table.ravel()))

    def take(self, view: TensorView, dim: int, table: np.ndarray) -> TensorView:
        """The tensor with another `table`, which differs from its own along an axis that is not spatial."""
        if is_spatial(view.dims[dim]):
            raise Opaque
        channels = table.ravel()
        is_selection = 0 < len(channels) < self.shapes[view.map][0] and channels.min() >= 0
        index = self.add(Select((view.map,), channels)) if is_selection else self.mix(view.map, channels)
        return view.with_dim(dim, [Part(CHANNEL, table.shape[dim], 1)]).in_order(index)

    def roles(self, *views: TensorView) -> tuple[int, ...] | None:
        """The roles of the axes of tensors of one rank, or None if they cannot be told."""
        roles = [CHANNEL] * len(views[0].dims)
        holds_channels = [False] * len(roles)
        for view in views:
            size = self.shapes[view.map][1]
            for index, dim in enumerate(view.dims):
                for part in dim:
                    if part.axis == CHANNEL:
                        holds_channels[index] = True
                    elif part.spatial and part.size * part.stride == size[part.axis - 1]:  # It spans the map.
                        if part != dim[0] or roles[index] not in (CHANNEL, part.axis):
                            return None
                        roles[index] = part.axis

        def may_play(index: int, role: int) -> bool:
            is_unknown = roles[index] == CHANNEL and not holds_channels[index]
            return roles[index] == role or is_unknown

        channels_last = (*self.map_roles[1:], CHANNEL)
        for usual in (self.map_roles, channels_last):  # These also name the axes that have one site.
            if len(usual) == len(roles) and all(may_play(index, role) for index, role in enumerate(usual)):
                return usual
        spatial = [role for role in roles if role != CHANNEL]
        return tuple(roles) if len(set(spatial)) == len(spatial) else None

    def without_cells(self, view: TensorView, dims: Iterable[int]) -> tuple[Triple, TensorView]:
        """The cell of sites that these axes run over, and the view of a map with one site for each cell.

        The cell's parts become channels, as in (channel, z, y, x) flattened.
        """
        chosen = set(dims)
        inner = [part for index in chosen for part in view.dims[index] if part.spatial]
        cell = triple(length(part for part in inner if part.axis == axis) for axis in (1, 2, 3))
        if any(part.size * part.stride > cell[part.axis - 1] for part in inner):
            raise Opaque

        def changed(part: Part, in_cell: bool) -> Part:
            if part.spatial and not in_cell:
                return part._replace(stride=part.stride // cell[part.axis - 1])
            axis = REPEAT if part.axis == REPEAT else CHANNEL
            faster_sides = cell[max(part.axis, 0) :]
            return Part(axis, part.size, part.stride * math.prod(faster_sides))

        new_dims = []
        for index, dim in enumerate(view.dims):
            new_dims.append(joined(changed(part, index in chosen) for part in dim))
        return cell, TensorView(view.map, tuple(new_dims))

    def arranged(self, view: TensorView, roles: Sequence[int]) -> TensorView:
        """The same tensor on a map whose spatial axes are the tensor's with those roles, and `ordered`."""
        if len(roles) != len(view.dims):
            raise Opaque
        channels = self.shapes[view.map][0]
        channel_dims = [index for index, role in enumerate(roles) if role == CHANNEL]
        cell, view = self.without_cells(view, channel_dims)
        if cell != (1, 1, 1):  # A strided convolution turns each cell's sites into channels.
            count = channels * math.prod(cell)
            shape = (count, channels, *cell)
            weights = self.weights(shape, lambda zeros: np.fill_diagonal(zeros.reshape(count, -1), 1))
            view = view.on(self.add(ops.Conv((view.map,), weights, np.zeros(count, np.float32), cell)))
        return self.ordered(self._upsampled(view, roles))

    def _upsampled(self, view: TensorView, roles: Sequence[int]) -> TensorView:
        """The same tensor, with the repeats and channels that follow a spatial part turned into sites."""
        channels, size = self.shapes[view.map]
        factors = [1, 1, 1]
        finer_parts = list[Part]()
        for role, dim in zip(roles, view.dims, strict=True):
            if role == CHANNEL:
                continue
            whole_axis = joined([Part(role, size[role - 1], 1)])
            finer = dim[len(whole_axis) :]
            if dim[: len(whole_axis)] != whole_axis or is_spatial(finer):
                raise Opaque
            factors[role - 1] = length(finer)
            finer_parts += finer
        if not finer_parts:
            return view

        if all(part.axis == REPEAT for part in finer_parts):
            resize = ops.Resize((view.map,), "nearest", (factors[0], factors[1], factors[2]), "asymmetric")
            return self.moved(view, self.add(resize), roles)

        table = view.transposed(np.argsort(roles, kind="stable")).table.reshape(-1, *factors)
        outputs, z, y, x = np.indices(table.shape)
        shape = (len(table), channels, *factors)
        weights = self.weights(shape, lambda zeros: np.add.at(zeros, (outputs, table, z, y, x), 1))
        index = self.add(ops.ConvTranspose((view.map,), weights, np.zeros(len(table), np.float32), triple(factors)))
        return self.moved(view, index, roles).in_order(index)

    def as_map(self, view: TensorView) -> int:
        """The map that a tensor of (batch, channel, [z,] y, x) is."""
        if view.dims[0]:
            raise Opaque
        return self.arranged(view, self.map_roles).map

    def alike(self, views: Sequence[TensorView]) -> list[TensorView]:
        """Tensors of one rank, with their sites arranged alike where their axes can be told."""
        roles = self.roles(*views)
        return list(views) if roles is None else [self.arranged(view, roles) for view in views]
