"""The launcher of matmul.cu."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpuclassify.kernels.architecture import Architecture
from gpuclassify.kernels.graph.convolve import Batch, Epilogue, filter_columns
from gpuclassify.kernels.graph.filters import Filters
from gpuclassify.kernels.graph.launch import (
    GraphLaunch,
    Output,
    Packed,
    Shapes,
    Slot,
    Value,
    divisor,
    divisors,
    ends,
    kernel,
)
from gpuclassify.kernels.operands import ceil_div, round_up, to_half
from gpuclassify.model.operations import LayerNorm

THREADS = 384
CONSUMER_WARPS = 8
CLUSTER_BLOCKS = 2
MAX_SLOTS = 8
MIN_FILTERS = 192
MIN_CHANNELS = 192
MIN_SITES = 32
"""Those of an item. Each item in a tile takes copies of its own."""


class MatmulTile(NamedTuple):
    rows: int
    filters: int
    cost: float
    """The time for each of its products, relative to the best tile's, on an H100."""

    def turns(self, rows: int, filters: int) -> int:
        """How many turns of a cluster cover a matrix."""
        return ceil_div(rows, CLUSTER_BLOCKS * self.rows) * ceil_div(filters, self.filters)


TILES = (MatmulTile(128, 192, 1), MatmulTile(192, 128, 1.1), MatmulTile(128, 128, 1.15))


class SiteMoments(NamedTuple):
    """The sum and the sum of squares of each site's channels, in one portion for each group of filters."""

    slot: Slot
    portions: int


@dataclass(frozen=True, eq=False)
class FusedNorm:
    """A layer norm that a dense layer can do on its way, and the moments of the norm's source."""

    operation: LayerNorm
    moments: SiteMoments


def suits(filters: Filters, output: Output, epilogue: Epilogue, batch: Batch, target: Architecture) -> bool:
    """Whether matmul.cu can do a layer whose source is a whole map, and is faster at it than convolve.cu."""
    if not (target.wgmma and filters.is_dense and output.format == "half" and output.kind == "map"):
        return False
    if epilogue.before_sum or epilogue.pooled or epilogue.moments:
        return False
    if epilogue.residual and not epilogue.residual.is_whole_map:
        return False
    count, channels = filters.weights.shape[:2]
    return count >= MIN_FILTERS and channels >= MIN_CHANNELS and math.prod(batch.shapes[filters.result]) >= MIN_SITES


def choose_tile(rows: int, filters: int, clusters: int) -> MatmulTile:
    def time(tile: MatmulTile) -> float:
        return ceil_div(tile.turns(rows, filters), clusters) * tile.rows * tile.filters * tile.cost

    return min(TILES, key=time)


def matmul(
    name: str,
    filters: Filters,
    source: Value,
    output: Output,
    epilogue: Epilogue,
    norm: FusedNorm | None,
    batch: Batch,
    target: Architecture,
) -> tuple[GraphLaunch, SiteMoments | None]:
    """A layer that `suits`, and the moments that it adds up. With a `norm`, the source is the norm's."""
    clusters = max(target.multiprocessors // CLUSTER_BLOCKS, 1)
    tile = choose_tile(batch.items * math.prod(batch.shapes[output.map]), output.channels, clusters)
    groups = ceil_div(output.channels, tile.filters)
    depth = 8 if round_up(source.chunks, 4) % 8 == 0 else 4
    slot_bytes = 16 * (depth * (tile.filters + tile.rows) + 2)  # With its two signals.
    bias_bytes = CONSUMER_WARPS * 4 * tile.filters
    slots = min((target.shared_bytes - bias_bytes) // slot_bytes, MAX_SLOTS)

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        sites = math.prod(shapes[output.map])
        tiles = tile.turns(items * sites, output.channels)
        return {"blocks": CLUSTER_BLOCKS * min(tiles, clusters), "tiles": tiles, "grid": divisors((1, 1, sites))}

    fields = ends(source, output) | {"groups": divisor(groups), "stages": ceil_div(source.chunks, depth)}
    if epilogue.residual:
        fields["other"] = epilogue.residual
    if norm:
        fields |= {"source_moments": norm.moments.slot, "scale": 1 / source.channels, "epsilon": norm.operation.epsilon}
    is_centred = norm is not None and norm.operation.centred

    def packed() -> np.ndarray:
        weights = filters.values()
        if is_centred:  # Weights that add up to 0 take no notice of a site's mean.
            weights = weights - weights.mean(1, keepdims=True)
        weights = replace(filters, weights=weights).arranged(source, tile.filters, depth)
        # (group, filter, chunk, channel) -> (group, chunk, filter, channel)
        return to_half(weights).reshape(groups, tile.filters, -1, 8)[:, filter_columns(tile.filters)].swapaxes(1, 2)

    fields |= {"weights": Packed(packed), "bias": filters.padded_bias(tile.filters)}

    moments = None
    if epilogue.site_moments and output.channels % 8 == 0:  # The padding of a chunk would count too.
        moments = SiteMoments(Slot(lambda shapes: 8 * groups * math.prod(shapes[output.map])), groups)
        fields["moments"] = moments.slot

    constants = {
        "CELLS": tile.filters // 8,
        "PATCHES": tile.rows // 64,
        "DEPTH": depth,
        "SLOTS": slots,
        "CLUSTER": CLUSTER_BLOCKS,
        "RESIDUAL": epilogue.residual is not None,
        "PORTIONS": norm.moments.portions if norm else 0,
        "CENTRED": is_centred,
        "MOMENTS": moments is not None,
    }
    text = kernel("matmul.cu", source, output, constants, target.definitions(tile.filters // 8))
    shared_bytes = slots * slot_bytes + bias_bytes
    return GraphLaunch(name, text, fields, sized, THREADS, shared_bytes, flops=filters.flops), moments
