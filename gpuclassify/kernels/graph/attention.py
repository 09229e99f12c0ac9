"""The launcher of attention.cu."""

from typing import Any

import numpy as np

from gpuclassify.kernels.graph.launch import GraphLaunch, Output, Shapes, Value, divisors, ends, kernel
from gpuclassify.kernels.operands import ceil_div, round_up
from gpuclassify.model.token_operations import Attention

WARP_QUERIES = 16
MAX_WARPS = 8
KEY_BLOCKS = (16, 32, 48, 64, 80)
MAX_SHARED_BYTES = 48 << 10
PLAIN_THREADS = 64
LOWEST_BIAS = -1e30
"""It stands for the minus infinity of a mask."""


def attend(name: str, operation: Attention, sources: Value, output: Output) -> GraphLaunch:
    """The pieces of `sources` are the operation's sources. Each is a whole map that lacks nothing."""
    sequences, queries = operation.query_sites.shape
    keys = operation.key_sites.shape[1]
    head_chunks = output.channels // operation.heads // 8

    key_bytes = 2 * 2 * 16 * round_up(head_chunks, 2)  # A key and a value, in each of two buffers.
    fitting = [block for block in KEY_BLOCKS if block * key_bytes <= MAX_SHARED_BYTES]
    key_block = min(fitting, key=lambda block: ceil_div(keys, block) * (block + 16))
    if output.format == "half":
        query_blocks = ceil_div(queries, WARP_QUERIES * MAX_WARPS)
        threads = 32 * ceil_div(queries, WARP_QUERIES * query_blocks)
        shared_bytes = key_block * key_bytes
    else:
        query_blocks = ceil_div(queries, PLAIN_THREADS)
        threads = PLAIN_THREADS
        shared_bytes = 0

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        return {"blocks": items * sequences * operation.heads * query_blocks, "out_shape": shapes[output.map]}

    fields = ends(sources, output) | {"size": (queries, keys, 0), "scale": operation.scale}
    fields["counts"] = divisors((sequences, operation.heads, query_blocks))
    bias_numbers = np.zeros(1)
    if operation.bias is not None:
        fields["bias"] = operation.bias.matrices.clip(LOWEST_BIAS).astype(np.float32)
        bias_numbers = operation.bias.numbers
    tables = [operation.query_sites, operation.key_sites, bias_numbers]
    terms = vectors = 0
    if operation.relative is not None:
        tables.append(operation.relative)
        terms = len(operation.relative)
        vectors = sources.pieces[3].channels // operation.heads
    fields["tables"] = [table.astype(np.int32) for table in tables]

    constants = {"THREADS": threads, "CHUNKS": head_chunks, "KEYS": key_block, "BIAS": operation.bias is not None}
    constants |= {"TERMS": terms, "VECTORS": vectors}
    text = kernel("attention.cu", sources, output, constants)
    flops = 4 * sequences * queries * keys * output.channels
    return GraphLaunch(name, text, fields, sized, threads, shared_bytes, flops=lambda shapes: flops)
