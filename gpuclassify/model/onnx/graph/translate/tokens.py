"""Work that treats each site in its own way: class tokens, tables of positions, and shifted windows."""

from collections.abc import Sequence

import numpy as np

from gpuclassify.box import in_depth
from gpuclassify.model import operations as ops
from gpuclassify.model.onnx.graph.translate.state import Translation
from gpuclassify.model.onnx.graph.translate.views import CHANNEL, Opaque, Part, TensorView, is_spatial, joined
from gpuclassify.model.token_operations import Rearrange


def differs_by_site(view: TensorView, constant: np.ndarray) -> bool:
    dims = zip(reversed(view.dims), range(-1, -constant.ndim - 1, -1), strict=False)
    return any(is_spatial(dim) and (constant != constant.take([0], axis)).any() for dim, axis in dims)


def add_table(state: Translation, view: TensorView, constant: np.ndarray) -> TensorView:
    """The sum with a constant that differs from site to site."""
    state.make_global("adds a table of positions")
    view = state.ordered(view.expanded(state.output_shape))
    channels, size = state.shapes[view.map]
    sites = np.arange(np.prod(size))
    table = np.zeros((channels, len(sites)), np.float32)
    table[view.channels(), view.sites(size)] = constant
    return view.on(state.add(Rearrange((view.map,), sites.reshape(size), table.reshape(channels, *size))))


def constant_tokens(state: Translation, constant: np.ndarray, others: TensorView) -> TensorView:
    """A constant of (..., head, token, channel) as a map of its own, whose channels lie as those of other tokens."""
    *outer_dims, _, channel_dim = others.dims
    if constant.ndim < 3 or any(map(is_spatial, (*outer_dims, channel_dim))):
        raise Opaque
    count = constant.shape[-2]
    source = state.ordered(others)
    view = source.with_dim(len(outer_dims), [Part(3, count, 1)])

    table = np.zeros((state.shapes[source.map][0], 1, 1, count), np.float32)
    table[view.channels(), 0, 0, view.sites((1, 1, count))] = constant
    return view.on(state.add(Rearrange((source.map,), np.full((1, 1, count), -1), table)))


def concatenate_sites(state: Translation, operands: Sequence[TensorView | np.ndarray], dim: int) -> TensorView:
    """Joins tensors and constants along an axis of sites."""
    state.make_global("joins maps side by side")
    views = [operand for operand in operands if isinstance(operand, TensorView)]
    shape = state.output_shape
    site_dims = [index for index in range(len(shape)) if any(is_spatial(view.dims[index]) for view in views)]
    channel_dims = [index for index in range(len(shape)) if index not in site_dims]
    if len(site_dims) > state.axes or not all(part.spatial for v in views for i in site_dims for part in v.dims[i]):
        raise Opaque

    # Each tensor is put in its place in a map of the whole size, with the constants in the first. These are added.
    order = [*channel_dims, *site_dims]
    size = in_depth([shape[index] for index in site_dims], 1)
    constants = [np.zeros(o.shape, np.float32) if isinstance(o, TensorView) else o for o in operands]
    table = np.concatenate(constants, dim).transpose(order).reshape(-1, *size).astype(np.float32)
    maps: list[int] = []
    start = 0
    for operand in operands:
        stop = start + operand.shape[dim]
        if isinstance(operand, TensorView):
            view = state.ordered(operand.transposed(order))
            sites = TensorView(view.map, view.dims[len(channel_dims) :]).sites(state.shapes[view.map][1])
            padding = [(start, shape[dim] - stop) if index == dim else (0, 0) for index in site_dims]
            sites = np.pad(sites, padding, constant_values=-1).reshape(size)
            maps.append(state.add(Rearrange((view.map,), sites, table if table.any() and not maps else None)))
        start = stop
    result = maps[0]
    for other in maps[1:]:
        result = state.add(ops.Combine((result, other), "add"))

    axes = dict(zip(site_dims, range(4 - len(site_dims), 4), strict=True))
    dims = [joined([Part(axes.get(index, CHANNEL), side, 1)]) for index, side in enumerate(shape)]
    return TensorView(result, tuple(dims)).in_order(result)


def tokens_as_grid(state: Translation, view: TensorView) -> TensorView:
    """A row of tokens that has been reshaped to a grid, on a map of that grid. Any other view stays as it is."""
    size = state.shapes[view.map][1]
    site_dims = [dim for dim in view.dims if is_spatial(dim)]
    is_grid = len(site_dims) == state.axes and all(part.spatial for dim in site_dims for part in dim)
    if not (state.reason and size[:2] == (1, 1) and is_grid):
        return view
    sites = TensorView(view.map, tuple(site_dims)).sites(size)
    index = state.add(Rearrange((view.map,), sites.reshape(in_depth(sites.shape, 1))))
    axes = iter(state.map_roles[2:])
    return state.moved(view, index, [next(axes) if is_spatial(dim) else CHANNEL for dim in view.dims])
