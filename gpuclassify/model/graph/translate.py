"""Turns each traced ONNX operator into operations, and notes whether the graph is local."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal

import numpy as np

from gpuclassify.box import NO_HALO, Halo, Triple, triple
from gpuclassify.model.graph import operations as ops
from gpuclassify.model.graph.trace import POOLS, Trace
from gpuclassify.model.graph.views import CHANNEL, REPEAT, Foreign, Maps, Opaque, Part, View, is_spatial
from gpuclassify.model.layers import Activation, InvalidModel
from gpuclassify.model.onnx import elementwise
from gpuclassify.model.onnx.elementwise import LARGEST

FLOAT = 1
UNARY = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh IsInf IsNaN Round Shrink Sign Sin Sinh Softsign Tan ThresholdedRelu"
VALUE_BY_VALUE = {*elementwise.ARITHMETIC, *UNARY.split(), "Mean", "Xor", "QuantizeLinear", "DequantizeLinear"}
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def in_depth(values: Sequence[int], fill: int) -> Triple:
    """Values along [z,] y and x, as three."""
    return triple([fill] * (3 - len(values)) + list(values))


def _halo(before: Sequence[int], after: Sequence[int]) -> Halo:
    return Halo(in_depth(before, 0), in_depth(after, 0))


class Translation(Maps):
    """A trace as operations. It stops at an operator whose work on positions it cannot follow."""

    def __init__(self, trace: Trace, outline: bool = False) -> None:
        super().__init__(trace.shapes[trace.input][1], in_depth(trace.size, 1), len(trace.size), outline)
        self.trace, self.views = trace, {trace.input: self.whole(0)}
        self.reason = ""
        """Why the graph is global, if it is."""
        self.obstacle = ""
        """The operator at which it stopped, if it did."""
        self.labels = [""]
        """The operator that made each map."""
        try:
            with np.errstate(all="ignore"):
                for self.step in trace.steps:
                    self._operator()
                    self.labels += [self.step.label] * (len(self.shapes) - len(self.labels))
                view = self.views[trace.output]
                self.result = self.as_map(view.reshaped(view.shape + (1,) * (len(self.first) - len(view.dims))))
        except (Opaque, InvalidModel, ValueError, IndexError, KeyError):  # Arguments that only ONNX Runtime can judge.
            self.obstacle = self.step.label
            self._global("may mix distant pixels")

    def _global(self, cause: str) -> None:
        self.reason = self.reason or f"{self.step.label} {cause}"

    def _operator(self) -> None:
        step = self.step
        if step.kind not in (*VALUE_BY_VALUE, "Concat", "CastLike") and step.live != [step.inputs[0]]:
            raise Opaque
        results = OPERATORS[step.kind](self, self.views[step.live[0]])
        for name, view in zip(step.outputs, results if isinstance(results, list) else [results], strict=False):
            if view.shape != self.trace.shapes[name]:
                raise Opaque
            self.views[name] = view

    @property
    def _shape(self) -> tuple[int, ...]:
        """Of the operator's output."""
        return self.trace.shapes[self.step.outputs[0]]

    def _foreign(self, view: View) -> View:
        return view.on(self.add(Foreign((view.map,), self.step.label)))

    def _axes(self, view: View, axes: Sequence[int]) -> list[int]:
        return [range(len(view.dims))[axis] for axis in axes]

    # Rearranging

    def reshape(self, view: View) -> View:
        return view.reshaped(self._shape)

    def cast(self, view: View) -> View:
        return view if self.trace.types[self.step.outputs[0]] == FLOAT else self._foreign(view)

    def transpose(self, view: View) -> View:
        return view.transposed(self.step.node.integers("perm", default=[*range(len(view.dims))][::-1]))

    def expand(self, view: View) -> View:
        return view.expanded(self._shape)

    def tile(self, view: View) -> View:
        for index, count in enumerate(self.step.node.integers("repeats", 1)):
            view = view.with_dim(index, [Part(REPEAT, count, 0), *view.dims[index]])
        return view

    def shuffle(self, view: View) -> View:
        """DepthToSpace and SpaceToDepth, as ONNX defines them."""
        side, (batch, channels, rows, cols) = self.step.node.get("blocksize", 1), view.shape
        blocks_first = self.step.node.get("mode", "DCR") == "DCR"
        if self.step.kind == "SpaceToDepth":
            view = view.reshaped((batch, channels, rows // side, side, cols // side, side))
            view = view.transposed((0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4))
        elif blocks_first:
            view = view.reshaped((batch, side, side, channels // side**2, rows, cols)).transposed((0, 3, 4, 1, 5, 2))
        else:
            view = view.reshaped((batch, channels // side**2, side, side, rows, cols)).transposed((0, 1, 4, 2, 5, 3))
        return self.whole(self.as_map(view.reshaped(self._shape)))

    def _cut(self, view: View, dim: int, cut: slice) -> View:
        start, stop, step = cut.indices(side := view.shape[dim])
        if len(range(start, stop, step)) == side and step == 1:
            return view
        if not is_spatial(view.dims[dim]):
            return self.take(view, dim, view.table.take(range(start, stop, step), dim))
        if step < 0 or (roles := self.roles(view)) is None:
            raise Opaque
        view = self.arranged(view, roles)
        if not roles[dim]:
            return self._cut(view, dim, cut)
        along = np.arange(1, 4) == roles[dim]
        index = self.add(ops.Pad((view.map,), Halo(triple(-start * along), triple((stop - side) * along))))
        if step > 1:
            index = self.add(ops.Reduce((index,), "max", (1, 1, 1), triple(np.where(along, step, 1))))
        return self.moved(view, index, roles)

    def crop(self, view: View) -> View:
        node = self.step.node
        starts, ends = node.integers("starts", 1), node.integers("ends", 2)
        axes = self._axes(view, node.integers("axes", 3, [*range(len(starts))]))
        for dim, *cut in zip(axes, starts, ends, node.integers("steps", 4, [1] * len(starts)), strict=True):
            view = self._cut(view, dim, slice(*cut))
        return view

    def split(self, view: View) -> list[View]:
        (dim,) = self._axes(view, [self.step.node.get("axis", 0)])
        ends = np.cumsum([0] + [self.trace.shapes[name][dim] for name in self.step.outputs])
        return [self._cut(view, dim, cut) for cut in map(slice, ends, ends[1:])]

    def gather(self, view: View) -> View:
        (dim,) = self._axes(view, [self.step.node.get("axis", 0)])
        indices = self.step.node.constant(1).ravel() % view.shape[dim]
        if (np.diff(indices) == 1).all():
            return self._cut(view, dim, slice(indices[0], indices[-1] + 1)).reshaped(self._shape)
        return self.take(view, dim, view.table.take(indices, dim)).reshaped(self._shape)

    def concat(self, view: View) -> View:
        (dim,) = self._axes(view, [self.step.node.get("axis", 0)])
        views = self.alike([self.views[name] for name in self.step.inputs])
        if any(other.places != views[0].places or is_spatial(other.dims[dim]) for other in views):
            raise Opaque
        order = [dim, *(index for index in range(len(view.dims)) if index != dim)]
        parts = [self.ordered(other.transposed(order)) for other in views]
        index = self.add(ops.Concatenate(tuple(part.map for part in parts))) if parts[1:] else parts[0].map
        return parts[0].with_dim(0, [Part(CHANNEL, self._shape[dim], 1)]).in_order(index).transposed(np.argsort(order))

    def pad(self, view: View) -> View:
        node, rank = self.step.node, len(view.dims)
        amounts = np.zeros((2, rank), int)
        amounts[:, node.integers("axes", 3, [*range(rank)])] = np.reshape(node.integers("pads", 1), (2, -1))
        mode = node.get("mode", "constant")
        if not amounts.any():
            return view
        if (roles := self.roles(view)) is None or (mode != "constant" and amounts.min() < 0 < amounts.max()):
            raise Opaque
        view, spatial = self.arranged(view, roles), np.zeros((2, 3), int)
        for dim, (before, after) in enumerate(amounts.T):
            if roles[dim]:
                spatial[:, roles[dim] - 1] = before, after
            elif before or after:
                if mode != "constant":
                    raise Opaque
                places = np.arange(-before, view.shape[dim] + after)
                inside = ((places >= 0) & (places < view.shape[dim])).reshape(-1, *[1] * (rank - dim - 1))
                view = self.take(view, dim, np.where(inside, view.table.take(places, dim, mode="clip"), -1))
        if mode == "wrap":
            self._global("joins opposite edges")
        if spatial.any():
            view = self.moved(view, self.add(ops.Pad((view.map,), _halo(*spatial), mode)), roles)
        return (
            self._foreign(view) if mode == "constant" and amounts.max() > 0 and node.number("value", 2, 0.0) else view
        )

    def resize(self, view: View) -> View:
        node, old = self.step.node, self.step.node.opset < 11
        factors = np.divide(self._shape, view.shape)
        scales = node.attributes.get("scales", node.inputs[1 if old else 2] if len(node.inputs) > 2 - old else None)
        if scales is not None and np.size(scales):
            factors[node.integers("axes", default=[*range(len(factors))])] = scales
        roles = self.roles(view)
        if roles is None or any(factor != 1 and not axis for factor, axis in zip(factors, roles, strict=True)):
            raise Opaque
        z, y, x = (float(factors[roles.index(axis)]) if axis in roles else 1.0 for axis in (1, 2, 3))
        mode = node.get("mode", "nearest")
        coordinates: Any = "asymmetric" if old else node.get("coordinate_transformation_mode", "half_pixel")
        rounding: Any = "floor" if old else node.get("nearest_mode", "round_prefer_floor")
        if (coordinates, mode, rounding) == ("tf_half_pixel_for_nn", "nearest", "floor"):
            coordinates, rounding = "half_pixel", "round_prefer_ceil"
        if coordinates in ("pytorch_half_pixel", "half_pixel_symmetric") and min(z, y, x) >= 1:
            coordinates = "half_pixel" if coordinates[0] == "p" or not (factors % 1).any() else coordinates
        elif coordinates == "pytorch_half_pixel" and all(n > 1 for n in np.compress(factors < 1, self._shape)):
            coordinates = "half_pixel"
        shrinks_oddly = min(z, y, x) < 1 and (old or node.flag("antialias"))
        stretched = node.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        if coordinates not in ("half_pixel", "asymmetric", "align_corners") or shrinks_oddly or not stretched:
            raise Opaque
        if coordinates == "align_corners":
            self._global("aligns corners, so it samples by the size of the whole map")
        if any(abs(ratio - round(ratio)) > 1e-6 for ratio in (max(factor, 1 / factor) for factor in (z, y, x))):
            self._global("resizes by a factor that is no whole number")
        view = self.arranged(view, roles)
        if mode == "cubic":  # It reaches one site further than linear resizing.
            more = triple(factor != 1 for factor in (z, y, x))
            wider = ops.Reduce((view.map,), "max", triple(2 * n + 1 for n in more), padding=Halo(more, more))
            view = self._foreign(view.on(self.add(wider)))
        kind: Literal["nearest", "linear"] = "nearest" if mode == "nearest" else "linear"
        return self.moved(view, self.add(ops.Resize((view.map,), kind, (z, y, x), coordinates, rounding)), roles)

    # Convolutions and pools

    def _sliding(self, view: View, size: Sequence[int]) -> tuple[Triple, Triple, Halo]:
        """The stride, dilation and padding of a convolution or pool."""
        node, ones = self.step.node, [1] * self.axes
        stride, dilation = node.integers("strides", default=ones), node.integers("dilations", default=ones)
        pads = np.reshape(node.integers("pads", default=[0, 0] * self.axes), (2, -1))
        sides, results = view.shape[2:], self._shape[2:]
        mode, transposed = node.get("auto_pad", ""), self.step.kind == "ConvTranspose"
        if mode.startswith("SAME") or "output_shape" in node.attributes:
            few, many = (sides, results) if transposed else (results, sides)
            total = np.subtract(few, 1) * stride + np.subtract(size, 1) * dilation + 1 - many
            total += node.integers("output_padding", default=[0])
            if total.min() < -1:  # ONNX leaves this open.
                raise Opaque
            before = (total.clip(0) + (mode != "SAME_UPPER")) // 2
            pads = np.array([before, total.clip(-transposed) - before])
        return in_depth(stride, 1), in_depth(dilation, 1), _halo(*pads)

    def convolve(self, view: View) -> View:
        node, transposed = self.step.node, self.step.kind == "ConvTranspose"
        source, stored, groups = self.as_map(view), node.constant(1), node.get("group", 1)
        stride, dilation, padding = self._sliding(view, stored.shape[2:])
        bias = node.constant(2) if node.has(2) else np.zeros(self._shape[1], np.float32)
        stored = stored.reshape(groups, -1, stored.shape[1], *in_depth(stored.shape[2:], 1))
        stored, gaps = (stored.swapaxes(1, 2), dilation) if transposed else (stored, (1, 1, 1))
        outputs, inputs = stored.shape[1:3]

        def fill(weights: np.ndarray) -> None:
            taps = weights[:, :, :: gaps[0], :: gaps[1], :: gaps[2]]
            for group, part in enumerate(stored):
                taps[group * outputs : (group + 1) * outputs, group * inputs : (group + 1) * inputs] = part

        shape = (groups * outputs, groups * inputs, *(np.subtract(stored.shape[3:], 1) * gaps + 1))
        weights = stored[0] if groups == 1 and not transposed else self.weights(shape, fill)
        if not transposed:
            return self.whole(self.add(ops.Convolve((source,), weights, bias, stride, dilation, padding)))
        more = in_depth(node.integers("output_padding", default=[0]), 0)
        trim = Halo(padding.before, triple(np.subtract(padding.after, more)))
        return self.whole(self.add(ops.Spread((source,), weights, bias, stride, trim)))

    def pool(self, view: View) -> View:
        node, source = self.step.node, self.as_map(view)
        stride, dilation, padding = self._sliding(view, box := node.integers("kernel_shape"))
        size = triple(np.subtract(in_depth(box, 1), 1) * dilation + 1)
        reached = np.subtract(in_depth(self._shape[2:], 1), 1) * stride + size - padding.before - self.shapes[source][1]
        after = triple(np.maximum(padding.after, reached))
        counts = node.flag("count_include_pad") and padding != NO_HALO
        kind: Literal["max", "mean"] = "max" if node.kind == "MaxPool" else "mean"
        result = self.whole(self.add(ops.Reduce((source,), kind, size, stride, Halo(padding.before, after), counts)))
        odd = node.kind == "LpPool" or dilation != (1, 1, 1) or (counts and after != padding.after)
        return self._foreign(result) if odd else result

    def dense(self, view: View) -> View:
        node = self.step.node
        matrix = node.constant(1) if node.attributes.get("transB") else node.constant(1).T
        if matrix.ndim != 2 or node.attributes.get("transA"):
            raise Opaque
        if is_spatial(view.dims[-1]):
            self._global("weighs each position differently")
        channels, (cell, view) = self.shapes[view.map][0], self.without_cells(view, [len(view.dims) - 1])
        table = view.table.reshape(-1, matrix.shape[1])
        count = len(table) * len(matrix)

        def fill(weights: np.ndarray) -> None:
            for part, row in zip(weights.reshape(len(table), len(matrix), -1), table, strict=True):
                if len(np.unique(row)) < len(row):
                    raise Opaque
                part[:, row] = matrix * node.get("alpha", 1.0)

        weights = self.weights((count, channels, *cell), fill)
        index = self.add(ops.Convolve((view.map,), weights, np.zeros(count, np.float32), cell))
        view = view.with_dim(len(view.dims) - 1, [Part(CHANNEL, len(matrix), 1)]).in_order(index)
        return self._affine(view, 1.0, node.constant(2) * node.get("beta", 1.0)) if node.has(2) else view

    def reduce(self, view: View) -> View:
        node, rank = self.step.node, len(view.dims)
        if node.kind.startswith("Global"):
            dims = [*range(2, rank)]
        elif node.kind.startswith("Arg"):
            dims = self._axes(view, [node.get("axis", 0)])
        else:
            everything = [] if node.flag("noop_with_empty_axes") else [*range(rank)]
            dims = self._axes(view, node.integers("axes", 1, []) or everything)
        kind = node.kind.removeprefix("Global").removeprefix("Reduce").replace("AveragePool", "Mean")
        kind, count = kind.removesuffix("Pool"), math.prod(view.shape[dim] for dim in dims)
        if kind == "Min":
            view = self._affine(view, -1.0, 0.0)
        view = self._reduced(view, dims, "max" if kind in ("Max", "Min") else "mean")
        if kind in ("Min", "Sum"):
            view = self._affine(view, -1.0 if kind == "Min" else count, 0.0)
        return (view if kind in ("Max", "Mean", "Min", "Sum") else self._foreign(view)).reshaped(self._shape)

    def _reduced(self, view: View, dims: Sequence[int], kind: Literal["max", "mean"]) -> View:
        size, index = self.shapes[view.map][1], view.map
        cell, rest = self.without_cells(view, dims)
        if cell != (1, 1, 1):
            if any(1 < side == whole for side, whole in zip(cell, size, strict=True)):
                self._global("pools over the whole map")
            index = self.add(ops.Reduce((index,), kind, *((None,) if cell == size else (cell, cell))))
        kept = [dim for dim in range(len(view.dims)) if dim not in dims]
        table = view.transposed([*kept, *dims]).table
        table = table.reshape(math.prod(table.shape[: len(kept)]), -1)
        while kind == "max" and table.shape[1] > 1:  # The larger of two halves, which may overlap.
            half = (table.shape[1] + 1) // 2
            halves = tuple(self.mix(index, part.ravel()) for part in (table[:, :half], table[:, -half:]))
            index, table = self.add(ops.Combine(halves, "max")), np.arange(len(table) * half).reshape(-1, half)
        result = View(index, tuple(() if dim in dims else parts for dim, parts in enumerate(rest.dims)))
        return result.in_order(self.mix(index, table, 1 / table.shape[1]))

    # Norms

    def batch_norm(self, view: View) -> View:
        node = self.step.node
        scale, shift, mean, variance = (self._along_channels(view, position) for position in range(1, 5))
        gain = scale / np.sqrt(variance + node.get("epsilon", 1e-5))
        return self._affine(view, gain, shift - mean * gain)

    def _along_channels(self, view: View, position: int) -> np.ndarray:
        return self.step.node.constant(position).astype(float).reshape(-1, *[1] * (len(view.dims) - 2))

    def _normalized(self, view: View, first: int) -> View:
        """With mean 0 and variance 1 over the axes from `first` on."""
        view = self.ordered(view)
        if any(map(is_spatial, view.dims[first:])):
            self._global("takes statistics of the whole map")
        if any(map(is_spatial, view.dims[:first])):
            return self._foreign(view)
        ones, epsilon = np.ones(self.shapes[view.map][0], np.float32), self.step.node.get("epsilon", 1e-5)
        return view.on(self.add(ops.Normalize((view.map,), math.prod(view.shape[:first]), epsilon, ones, 0 * ones)))

    def group_norm(self, view: View) -> View:
        (view,) = self.alike([view])
        groups = self.step.node.get("num_groups", view.shape[1])
        result = self._normalized(view.reshaped((view.shape[0], groups, math.prod(view.shape[1:]) // groups)), 2)
        scale, shift = (self._along_channels(view, position) for position in (1, 2))
        each = view.shape[1] // len(scale)
        return self._affine(result.reshaped(view.shape), scale.repeat(each, 0), shift.repeat(each, 0))

    def layer_norm(self, view: View) -> View:
        node = self.step.node
        view = self._normalized(view, self._axes(view, [node.get("axis", -1)])[0])
        view = self._affine(view, node.constant(1), node.constant(2) if node.has(2) else 0.0)
        return view if node.kind == "LayerNormalization" else self._foreign(view)

    def across(self, view: View) -> View:
        """Softmax, and other operators that keep the shape and mix the values along one axis."""
        node = self.step.node
        flattens = node.opset < 13 and node.kind.endswith("max")
        (dim,) = self._axes(view, [node.get("axis", 1 if flattens or node.kind == "LRN" else -1)])
        (view,) = self.alike([view])
        dims = range(dim, len(view.dims) if flattens else dim + 1)
        if any(is_spatial(view.dims[index]) for index in dims):
            raise Opaque
        view = self.ordered(view)
        if node.kind != "Softmax" or math.prod(view.shape[index] for index in dims) != self.shapes[view.map][0]:
            return self._foreign(view)
        return view.on(self.add(ops.Softmax((view.map,))))

    # Value by value

    def _for_each_channel(self, view: View, *constants: Any) -> tuple[View, list[np.ndarray]]:
        """The view, broadcast, and constants as one value for each channel of its map."""
        arrays = [np.asarray(constant) for constant in constants]
        shape = np.broadcast_shapes(view.shape, *(array.shape for array in arrays))
        (view,) = self.alike([view.expanded(shape)])
        view, values = self.ordered(view), []
        for array in arrays:
            array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
            for index in (index for index, dim in enumerate(view.dims) if is_spatial(dim)):
                if (array != (first := array.take([0], index))).any():
                    raise Opaque
                array = first
            values.append(np.broadcast_to(array, view.table.shape).ravel())
        return view, values

    def _affine(self, view: View, scale: Any, shift: Any) -> View:
        view, values = self._for_each_channel(view, scale, shift)
        return view.on(self.add(ops.Affine((view.map,), *(value.astype(np.float32) for value in values))))

    def _broadcast(self, views: Sequence[View]) -> tuple[View, list[int]]:
        """The view of a result, and the maps of its operands. Each has its channels or one, and its sites or one."""
        rank = max(len(view.dims) for view in views)
        views = self.alike([view.expanded((1,) * (rank - len(view.dims)) + view.shape) for view in views])
        lead = max(views, key=lambda view: (math.prod(self.shapes[view.map][1]), math.prod(view.shape)))
        result = self.ordered(lead.expanded(np.broadcast_shapes(*(view.shape for view in views))))
        maps = []
        for view in views:
            if view.places != lead.places and any(view.places):
                raise Opaque
            if view is lead or self.shapes[view.map][0] == 1:
                maps.append(result.map if view is lead else view.map)
            else:
                maps.append(self.mix(view.map, np.broadcast_to(view.table, result.table.shape).ravel()))
        return result, maps

    def _combine(self, kind: Literal["add", "multiply", "max"], *views: View) -> View:
        result, maps = self._broadcast(views)
        return result.on(self.add(ops.Combine(tuple(maps if maps[0] == result.map else maps[::-1]), kind)))

    def _activated(self, view: View, function: Activation) -> View:
        return view.on(self.add(ops.Activate((view.map,), function)))

    def activate(self, view: View) -> View:
        if self.step.kind == "Celu" and self.step.node.get("alpha", 1.0) <= 0:
            return self._foreign(view)
        slope, function, gain = elementwise.as_activation(self.step.node)
        view = self._activated(view if slope == 1 else self._affine(view, slope, 0.0), function)
        return view if gain == 1 else self._affine(view, gain, 0.0)

    def arithmetic(self, view: View) -> View:
        step = self.step
        operands: list[Any] = [self.views.get(name) or self.trace.constants[name] for name in step.inputs if name]
        if all(self.trace.types[name] == FLOAT for name in (*step.live, *step.outputs)):
            if step.kind in ("Add", "Sum", "Mean", "Mul", "Max", "Min"):
                result = reduce(self._pair, sorted(operands, key=lambda operand: not isinstance(operand, View)))
                return self._affine(result, 1 / len(operands), 0.0) if step.kind == "Mean" else result
            if (simple := self._simple(*operands[:2])) is not None:
                return simple
        return self._formula(operands)

    def _pair(self, view: Any, other: Any) -> View:
        kind = self.step.kind
        if not isinstance(other, View):
            if kind not in ("Max", "Min"):
                return self._affine(view, *((other, 0.0) if kind == "Mul" else (1.0, other)))
            if np.ptp(other):
                return self._formula([view, other])
            bound = float(np.clip(other.flat[0], -LARGEST, LARGEST))
            function = elementwise.clip(*((bound, LARGEST) if kind == "Max" else (-LARGEST, bound)))
            return self._activated(view.expanded(np.broadcast_shapes(view.shape, other.shape)), function)
        if kind == "Min":
            return self._affine(self._combine("max", *(self._affine(x, -1.0, 0.0) for x in (view, other))), -1.0, 0.0)
        return self._combine("max" if kind == "Max" else "multiply" if kind == "Mul" else "add", view, other)

    def _simple(self, first: Any, second: Any = None) -> View | None:
        """Arithmetic that the vocabulary has under another name."""
        match self.step.kind, first, second:
            case "Neg", _, _:
                return self._affine(first, -1.0, 0.0)
            case "Abs", _, _:
                return self._activated(first, Activation("relu", -1.0))
            case "Sub", View(), View():
                return self._combine("add", first, self._affine(second, -1.0, 0.0))
            case "Sub", View(), _:
                return self._affine(first, 1.0, -second)
            case "Sub", _, _:
                return self._affine(second, -1.0, first)
            case "Div", View(), np.ndarray():
                return self._affine(first, 1 / second.astype(float), 0.0)
            case "Pow", View(), np.ndarray() if second.size == 1 and second.item() == 2:
                return self._combine("multiply", first, first)
            case "PRelu", View(), np.ndarray():
                view, (slopes,) = self._for_each_channel(first, second)
                if not np.ptp(slopes):
                    return self._activated(view, Activation("relu", float(slopes[0])))
                return view.on(self.add(ops.Activate((view.map,), Activation("relu"), slopes)))
        return None

    def _formula(self, operands: Sequence[Any]) -> View:
        live = [isinstance(operand, View) for operand in operands]
        constants = [operand for operand in operands if not isinstance(operand, View)]
        views = [operand for operand in operands if isinstance(operand, View)]
        if self.step.kind.endswith("Linear"):  # Its scales lie along an axis of its own choice.
            if len(views) > 1 or (constants[0].size > 1 and is_spatial(views[0].dims[self.step.node.get("axis", 1)])):
                raise Opaque
            return self._foreign(views[0])
        views[0], values = self._for_each_channel(views[0].expanded(self._shape) if constants else views[0], *constants)
        result, maps = self._broadcast(views)
        known, places = (
            elementwise.ARITHMETIC.get(self.step.kind),
            np.argsort(np.argsort(~np.array(live), kind="stable")),
        )
        function = (lambda *arguments: known(*(arguments[place] for place in places))) if known else None
        return result.on(self.add(Foreign(tuple(maps), self.step.label, function, tuple(values))))


OPERATORS: dict[str, Callable[[Translation, View], View | list[View]]] = {
    **dict.fromkeys((*RESHAPES, "Identity", "Dropout"), Translation.reshape),
    **dict.fromkeys(("Cast", "CastLike"), Translation.cast),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), Translation.shuffle),
    **dict.fromkeys(("Resize", "Upsample"), Translation.resize),
    **dict.fromkeys(("Conv", "ConvTranspose"), Translation.convolve),
    **dict.fromkeys(POOLS, Translation.pool),
    **dict.fromkeys(("Gemm", "MatMul"), Translation.dense),
    **dict.fromkeys([f"Global{kind}" for kind in POOLS], Translation.reduce),
    **dict.fromkeys([*(f"Reduce{kind}" for kind in REDUCTIONS.split()), "ArgMax", "ArgMin"], Translation.reduce),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), Translation.group_norm),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), Translation.layer_norm),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "LRN"), Translation.across),
    **dict.fromkeys(VALUE_BY_VALUE, Translation.arithmetic),
    **dict.fromkeys(elementwise.ACTIVATIONS, Translation.activate),
    "BatchNormalization": Translation.batch_norm,
    "Concat": Translation.concat,
    "Expand": Translation.expand,
    "Gather": Translation.gather,
    "Pad": Translation.pad,
    "Slice": Translation.crop,
    "Split": Translation.split,
    "Tile": Translation.tile,
    "Transpose": Translation.transpose,
}
