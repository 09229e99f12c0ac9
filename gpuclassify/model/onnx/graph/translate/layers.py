"""Convolutions, dense layers, pools and reductions."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from gpuclassify.box import NO_HALO, Halo, Triple, halo_of, in_depth, triple
from gpuclassify.model import operations as ops
from gpuclassify.model.onnx.graph.translate.maps import Foreign
from gpuclassify.model.onnx.graph.translate.state import Translation, translates
from gpuclassify.model.onnx.graph.translate.values import affine, negated
from gpuclassify.model.onnx.graph.translate.views import CHANNEL, Opaque, Part, TensorView, is_spatial, length
from gpuclassify.model.onnx.node import POOLS

REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


def _sliding(state: Translation, view: TensorView, size: Sequence[int]) -> tuple[Triple, Triple, Halo]:
    """The stride, dilation and padding of a convolution or pool."""
    node = state.node
    ones = [1] * state.axes
    stride = node.integers("strides", default=ones)
    dilation = node.integers("dilations", default=ones)
    pads = np.reshape(node.integers("pads", default=[0, 0] * state.axes), (2, -1))

    mode = node.get("auto_pad", "")
    if mode.startswith("SAME") or "output_shape" in node.attributes:  # The padding follows from the sizes.
        transposed = state.step.kind == "ConvTranspose"
        coarse = view.shape[2:] if transposed else state.output_shape[2:]
        fine = state.output_shape[2:] if transposed else view.shape[2:]
        span = np.subtract(size, 1) * dilation + 1
        total = np.subtract(coarse, 1) * stride + span - fine
        total += node.integers("output_padding", default=[0])
        if total.min() < -1:  # ONNX leaves this open.
            raise Opaque
        before = (total.clip(0) + (mode != "SAME_UPPER")) // 2
        after = total.clip(-1 if transposed else 0) - before
        pads = np.array([before, after])
    return in_depth(stride, 1), in_depth(dilation, 1), halo_of(*pads)


@translates("Conv")
def convolve(state: Translation, view: TensorView) -> TensorView:
    source = state.as_map(view)
    stored = state.node.constant(1)
    stride, dilation, padding = _sliding(state, view, stored.shape[2:])
    weights = stored.reshape(*stored.shape[:2], *in_depth(stored.shape[2:], 1))
    groups = state.node.get("group", 1)
    if len(weights) % groups:
        raise Opaque
    return state.whole(state.add(ops.Conv((source,), weights, _bias(state), stride, dilation, padding, groups)))


@translates("ConvTranspose")
def convolve_transposed(state: Translation, view: TensorView) -> TensorView:
    """Groups and dilation are spelled out with zeros."""
    node = state.node
    source = state.as_map(view)
    stored = node.constant(1)
    stride, dilation, padding = _sliding(state, view, stored.shape[2:])
    size = in_depth(stored.shape[2:], 1)
    grouped = stored.reshape(node.get("group", 1), -1, stored.shape[1], *size).swapaxes(1, 2)
    groups, outputs, inputs = grouped.shape[:3]

    def fill(weights: np.ndarray) -> None:
        taps = weights[:, :, :: dilation[0], :: dilation[1], :: dilation[2]]
        for group, part in enumerate(grouped):
            taps[group * outputs : (group + 1) * outputs, group * inputs : (group + 1) * inputs] = part

    span = np.subtract(size, 1) * dilation + 1
    weights = state.weights((groups * outputs, groups * inputs, *span), fill)
    output_padding = in_depth(node.integers("output_padding", default=[0]), 0)
    trim = Halo(padding.before, triple(np.subtract(padding.after, output_padding)))
    return state.whole(state.add(ops.ConvTranspose((source,), weights, _bias(state), stride, trim)))


def _bias(state: Translation) -> np.ndarray:
    return state.node.constant(2) if state.node.has(2) else np.zeros(state.output_shape[1], np.float32)


@translates(*POOLS)
def pool(state: Translation, view: TensorView) -> TensorView:
    node = state.node
    source = state.as_map(view)
    box = node.integers("kernel_shape")
    stride, dilation, padding = _sliding(state, view, box)
    size = triple(np.subtract(in_depth(box, 1), 1) * dilation + 1)

    # A pool that rounds its size up hangs over the end by more than its padding.
    last_start = np.subtract(in_depth(state.output_shape[2:], 1), 1) * stride - padding.before
    overhang = last_start + size - state.shapes[source][1]
    after = triple(np.maximum(padding.after, overhang))

    counts_padding = node.flag("count_include_pad") and padding != NO_HALO
    kind: Literal["max", "mean"] = "max" if node.kind == "MaxPool" else "mean"
    index = state.add(ops.Pool((source,), kind, size, stride, Halo(padding.before, after), counts_padding))
    result = state.whole(index)
    if node.kind == "LpPool" or dilation != (1, 1, 1) or (counts_padding and after != padding.after):
        return state.foreign(result)
    return result


@translates("Gemm", "MatMul")
def dense(state: Translation, view: TensorView) -> TensorView:
    node = state.node
    matrix = node.constant(1) if node.attributes.get("transB") else node.constant(1).T
    if matrix.ndim != 2 or node.attributes.get("transA"):
        raise Opaque
    if is_spatial(view.dims[-1]):
        state.make_global("weighs each position differently")
    channels = state.shapes[view.map][0]
    cell, view = state.without_cells(view, [len(view.dims) - 1])
    table = view.table.reshape(-1, matrix.shape[1])
    count = len(table) * len(matrix)

    def fill(weights: np.ndarray) -> None:
        for part, row in zip(weights.reshape(len(table), len(matrix), -1), table, strict=True):
            if len(np.unique(row)) < len(row):
                raise Opaque
            part[:, row] = matrix * node.get("alpha", 1.0)

    if cell == (1, 1, 1) and np.array_equal(table, [range(channels)]) and node.get("alpha", 1.0) == 1:
        weights = matrix[:, :, None, None, None]  # No copy, as these are most of a transformer's weights.
    else:
        weights = state.weights((count, channels, *cell), fill)
    index = state.add(ops.Conv((view.map,), weights, np.zeros(count, np.float32), cell))
    view = view.with_dim(len(view.dims) - 1, [Part(CHANNEL, len(matrix), 1)]).in_order(index)
    if not node.has(2):
        return view
    return affine(state, view, 1.0, node.constant(2) * node.get("beta", 1.0))


@translates("ArgMax", "ArgMin", *(f"Global{pool}" for pool in POOLS), *(f"Reduce{kind}" for kind in REDUCTIONS))
def reduce(state: Translation, view: TensorView) -> TensorView:
    node = state.node
    rank = len(view.dims)
    if node.kind.startswith("Global"):
        dims = [*range(2, rank)]
    elif node.kind.startswith("Arg"):
        dims = [view.dim(node.get("axis", 0))]
    else:
        everything = [] if node.flag("noop_with_empty_axes") else [*range(rank)]
        dims = [view.dim(axis) for axis in node.integers("axes", 1, []) or everything]
    kind = node.kind.removeprefix("Global").removeprefix("Reduce").replace("AveragePool", "Mean")
    kind = kind.removesuffix("Pool")
    count = math.prod(view.shape[dim] for dim in dims)
    match kind:
        case "Max":
            view = _reduced(state, view, dims, "max")
        case "Min":
            view = negated(state, _reduced(state, negated(state, view), dims, "max"))
        case "Mean":
            view = _reduced(state, view, dims, "mean")
        case "Sum":
            view = affine(state, _reduced(state, view, dims, "mean"), count, 0.0)
        case "SumSquare":
            view = affine(state, _reduced(state, _squared(state, view), dims, "mean"), count, 0.0)
        case "L2":
            view = affine(state, _root_mean_square(state, view, dims), math.sqrt(count), 0.0)
        case _:
            view = state.foreign(_reduced(state, view, dims, "mean"))
    return view.reshaped(state.output_shape)


def _squared(state: Translation, view: TensorView) -> TensorView:
    return view.on(state.add(ops.Combine((view.map, view.map), "multiply")))


def _root_mean_square(state: Translation, view: TensorView, dims: Sequence[int]) -> TensorView:
    """One over all the sites of each channel is a pool. Any other needs a root, and may prove to be part of a norm."""
    size = state.shapes[view.map][1]
    parts = [part for dim in dims for part in view.dims[dim]]
    if parts and all(part.spatial for part in parts) and length(parts) == math.prod(size):
        return _reduced(state, view, dims, "rms")
    mean = _reduced(state, _squared(state, view), dims, "mean")
    return mean.on(state.add(Foreign((mean.map,), state.step.label, np.sqrt)))


def _reduced(
    state: Translation, view: TensorView, dims: Sequence[int], kind: Literal["max", "mean", "rms"]
) -> TensorView:
    """A reduction along these axes: first over their sites, then over their channels."""
    size = state.shapes[view.map][1]
    index = view.map
    cell, rest = state.without_cells(view, dims)
    if cell != (1, 1, 1):
        if any(1 < side == whole for side, whole in zip(cell, size, strict=True)):
            state.make_global("pools over the whole map")
        pool = ops.Pool((index,), kind, None) if cell == size else ops.Pool((index,), kind, cell, cell)
        index = state.add(pool)

    kept = [dim for dim in range(len(view.dims)) if dim not in dims]
    table = view.transposed([*kept, *dims]).table
    table = table.reshape(math.prod(table.shape[: len(kept)]), -1)  # (result, the channels that make it)
    while kind == "max" and table.shape[1] > 1:  # The larger of two halves, which may overlap.
        half = (table.shape[1] + 1) // 2
        first_half = state.mix(index, table[:, :half].ravel())
        second_half = state.mix(index, table[:, -half:].ravel())
        index = state.add(ops.Combine((first_half, second_half), "max"))
        table = np.arange(len(table) * half).reshape(-1, half)

    result_dims = tuple(() if dim in dims else parts for dim, parts in enumerate(rest.dims))
    return TensorView(index, result_dims).in_order(state.mix(index, table, 1 / table.shape[1]))
