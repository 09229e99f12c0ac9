"""The launcher of attention.cu."""

from typing import Any, NamedTuple

import numpy as np

from gpuclassify.kernels.architecture import Architecture
from gpuclassify.kernels.graph.launch import GraphLaunch, Output, Shapes, Value, divisors, ends, kernel
from gpuclassify.kernels.operands import ceil_div, natural_order, round_up, take_channels
from gpuclassify.model.token_operations import Attention

WARP_QUERIES = 16
MAX_WARPS = 8
PLAIN_THREADS = 64
MAX_SLOTS = 4
MAX_WGMMA_CELLS = 16
"""The chunks of a head whose results and scores fit the registers together."""
MAX_TERM_CHANNELS = 128
"""The most different relative terms that a query keeps in registers. More are looked up for each score."""
MIN_SCALE_FOR_TERMS = 1 / 64
"""The terms in a query are divided by the scale, and must still fit fp16."""
LOWEST_BIAS = -1e30
"""It stands for the minus infinity of a mask."""


def _terms_as_channels(relative: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different terms of each query, as (query, term), and whether each key has them, as (term, key).

    In SAM, a query has a term for each row and for each column of the keys.
    """
    keys = relative.shape[2]
    columns: dict[bytes, int] = {}
    by_key = np.ascontiguousarray(relative.swapaxes(1, 2), np.int32)
    numbers = [[columns.setdefault(column.tobytes(), len(columns)) for column in term] for term in by_key]
    marks = np.zeros((len(columns), keys), np.float16)
    for term_numbers in numbers:
        marks[term_numbers, np.arange(keys)] += 1
    return np.stack([np.frombuffer(column, np.int32) for column in columns], 1), marks


class Blocking(NamedTuple):
    """How the work is divided. The defaults are for the ordinary cores, which need no shared memory."""

    query_blocks: int
    threads: int
    keys: int = 16
    """Those of a stage."""
    slots: int = 2
    shared_bytes: int = 0
    uses_wgmma: bool = False


def _tensor_core_blocking(queries: int, cells: int, term_pairs: int, target: Architecture) -> Blocking:
    key_bytes = 16 * 2 * (cells + term_pairs)
    uses_wgmma = target.wgmma and cells <= MAX_WGMMA_CELLS
    if uses_wgmma:  # Its products all have one shape, which is as wide as a head.
        keys = 8 * cells * max(8 // cells, 1)
    else:
        keys = next(count for count in (64, 32, 16) if 2 * (count * key_bytes + 16) <= target.shared_bytes)
    slot_bytes = keys * key_bytes + 16  # With its signal.
    slots = min(max(target.shared_bytes // 2 // slot_bytes, 2), MAX_SLOTS)

    query_blocks = ceil_div(queries, WARP_QUERIES * MAX_WARPS)
    warps = round_up(ceil_div(queries, WARP_QUERIES * query_blocks), 4 if uses_wgmma else 1)
    return Blocking(query_blocks, 32 * warps, keys, slots, slots * slot_bytes, uses_wgmma)


def attend(name: str, operation: Attention, sources: Value, output: Output, target: Architecture | None) -> GraphLaunch:
    """The pieces of `sources` are the operation's sources. Each is a whole map that lacks nothing."""
    sequences, queries = operation.query_sites.shape
    keys = operation.key_sites.shape[1]
    head_chunks = output.channels // operation.heads // 8
    cells = round_up(head_chunks, 2)
    tensor_cores = target if output.format == "half" else None

    fields = ends(sources, output) | {"size": (queries, keys, 0), "scale": operation.scale}
    tables = [operation.query_sites, operation.key_sites, np.zeros(1)]
    if operation.bias is not None:
        fields["bias"] = operation.bias.matrices.clip(LOWEST_BIAS).astype(np.float32)
        tables[2] = operation.bias.numbers
    terms = 0
    term_pairs = 0
    vectors = 0
    if operation.relative is not None:
        vectors = sources.pieces[3].channels // operation.heads
        channels, marks = _terms_as_channels(operation.relative)
        if tensor_cores and len(marks) <= MAX_TERM_CHANNELS and operation.scale >= MIN_SCALE_FOR_TERMS:
            order = natural_order(len(marks), 16)
            term_pairs = len(order) // 16
            tables.append(take_channels(channels, order, 1))
            fields["weights"] = take_channels(marks, order).reshape(-1, 8, keys).swapaxes(1, 2)
        else:
            terms = len(operation.relative)
            tables.append(operation.relative)
    fields["tables"] = [table.astype(np.int32) for table in tables]
    is_in_order = all(np.array_equal(table.ravel(), np.arange(table.size)) for table in tables[:2])

    blocking = Blocking(ceil_div(queries, PLAIN_THREADS), PLAIN_THREADS)
    definitions = ""
    if tensor_cores:
        blocking = _tensor_core_blocking(queries, cells, term_pairs, tensor_cores)
        if blocking.uses_wgmma or tensor_cores.turing:
            definitions = tensor_cores.definitions(cells)
        if blocking.uses_wgmma and is_in_order and keys >= 16:
            definitions += "#define IN_BULK\n"
    fields["counts"] = divisors((sequences, operation.heads, blocking.query_blocks))
    item_blocks = sequences * operation.heads * blocking.query_blocks

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        return {"blocks": items * item_blocks, "out_shape": shapes[output.map]}

    constants = {
        "THREADS": blocking.threads,
        "BLOCKS": 2 if tensor_cores and cells <= 8 and term_pairs <= 4 else 1,
        "CHUNKS": head_chunks,
        "KEYS": blocking.keys,
        "LAST_KEYS": round_up((keys - 1) % blocking.keys + 1, 16),
        "SLOTS": blocking.slots,
        "CELLS": cells,
        "IN_ORDER": is_in_order,
        "BIAS": operation.bias is not None,
        "TERMS": terms,
        "VECTORS": vectors,
        "TERM_PAIRS": term_pairs,
        "SCALES_FIRST": operation.bias is not None or terms > 0 or operation.scale <= 0,
    }
    text = kernel("attention.cu", sources, output, constants, definitions)
    flops = 4 * sequences * queries * keys * output.channels
    return GraphLaunch(name, text, fields, sized, blocking.threads, blocking.shared_bytes, flops=lambda shapes: flops)
