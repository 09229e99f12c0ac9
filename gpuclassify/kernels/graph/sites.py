"""Launchers of sites.cu and enter.cu."""

import math
from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from gpuclassify.kernels.graph.launch import TAP, GraphLaunch, Output, Shapes, Value, divisor, divisors, ends, kernel
from gpuclassify.kernels.operands import ceil_div, take_channels
from gpuclassify.model.operations import AcrossChannels, Pad, Pool, Resize, Unfold
from gpuclassify.model.token_operations import Rearrange

THREADS = 256
RUN = 4
"""The sites of a thread, unless each has many taps."""
MAX_UNROLLED_TAPS = 3
"""Along each axis."""
MAX_ENTERED_VALUES = 48
"""Those of a site that one thread stores, unless they fill no whole chunks."""
MAX_TEAM = 8
TEAM_MEMBER_CHUNKS = 4
"""The fewest that are worth a thread of their own, across the channels of a site."""
WORKS = ("copy", "rearrange", "sum", "largest")
COMBINATIONS = (None, "add", "multiply", "max")
"""The works and the combinations are in the order of sites.cu."""

DEFAULTS = {
    "THREADS": THREADS,
    "RUN": RUN,
    "TEAM": 1,
    **dict.fromkeys(("WORK", "CONSTANT", "TAPS_Z", "TAPS_Y", "TAPS_X", "COMBINE", "ONE_CHANNEL", "ONE_SITE"), 0),
}


def enter(name: str, unfold: Unfold, channels: int, is_thrice: bool, output: Output) -> GraphLaunch:
    """Stores the float image, which has this many channels."""
    values = channels * math.prod(unfold.size)
    share = 8 if values > MAX_ENTERED_VALUES and values % 8 == 0 else values

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        shape = shapes[output.map]
        blocks = ceil_div(items * math.prod(shape), THREADS) * (values // share)
        return {"blocks": blocks, "grid": divisors(shape), "in_shape": shapes[0], "out_shape": shape}

    constants = {"THREADS": THREADS, "CHANNELS": channels, "THRICE": is_thrice, "SHARE": share}
    constants |= zip(("BOX_Z", "BOX_Y", "BOX_X"), unfold.size, strict=True)
    fields = ends(None, output) | {"stride": unfold.stride, "before": unfold.padding.before}
    return GraphLaunch(name, kernel("enter.cu", None, output, constants), fields, sized, THREADS)


def _by_chunks(
    name: str, source: Value, output: Output, constants: Mapping[str, int], other: Value | None = None
) -> GraphLaunch:
    """A step in which a thread makes one chunk at some sites of a row."""
    constants = {**DEFAULTS, **constants}

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        planes, rows, cols = shapes[output.map]
        grid = planes, rows, ceil_div(cols, constants["RUN"])
        blocks = ceil_div(items * source.chunks * math.prod(grid), THREADS)
        return {"blocks": blocks, "grid": divisors(grid), "out_shape": shapes[output.map]}

    fields = ends(source, output) | {"groups": divisor(source.chunks)}
    if other:
        fields["other"] = other
    return GraphLaunch(name, kernel("sites.cu", source, output, constants, other=other), fields, sized, THREADS)


def copy(name: str, source: Value, output: Output) -> GraphLaunch:
    return _by_chunks(name, source, output, {})


def shifts(name: str, source: Value, scale: np.ndarray, output: Output) -> GraphLaunch:
    """Makes an affine map for each item: these scales, and a value of one site for the shifts."""
    step = copy(name, source, output)
    return replace(step, fields={**step.fields, "bias": take_channels(scale.astype(np.float32), source.order())})


def combine(name: str, kind: str, source: Value, other: Value, one_site: bool, output: Output) -> GraphLaunch:
    """The sum, product or maximum of two values. `other` is one piece that lacks nothing."""
    constants = {"COMBINE": COMBINATIONS.index(kind), "ONE_CHANNEL": other.channels == 1, "ONE_SITE": one_site}
    return _by_chunks(name, source, output, constants, other)


def _tap_tables(operation: Pad | Pool | Resize, source: Value, output: Output, shapes: Shapes) -> list[np.ndarray]:
    """For each axis, (output, tap)."""
    tables = []
    for axis, size in enumerate(shapes[source.map]):
        indices, weights = operation.taps(axis, size)
        table = np.empty(indices.shape, TAP)
        table["index"] = indices
        table["weight"] = weights
        tables.append(table)
    return tables


def gather(name: str, operation: Pad | Pool | Resize, source: Value, output: Output, usual: Shapes) -> GraphLaunch:
    """A pool, a resizing or a padding. The `usual` shapes tell its numbers of taps, which are the same for all."""
    counts = [table.shape[1] for table in _tap_tables(operation, source, output, usual)]
    is_maximum = isinstance(operation, Pool) and operation.kind == "max"
    constants = {"WORK": WORKS.index("largest" if is_maximum else "sum"), "RUN": RUN if math.prod(counts) <= 2 else 2}
    for axis, count in zip("ZYX", counts, strict=True):
        constants[f"TAPS_{axis}"] = count if count <= MAX_UNROLLED_TAPS else 0
    step = _by_chunks(name, source, output, constants)

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        return {**step.sized(shapes, items), "size": counts, "taps": _tap_tables(operation, source, output, shapes)}

    return replace(step, sized=sized)


def across_channels(name: str, operation: AcrossChannels, source: Value, output: Output) -> GraphLaunch:
    """A step in which a team of threads makes all the channels of a site, by the function with the operation's name."""
    team = min(1 << max(source.chunks // TEAM_MEMBER_CHUNKS, 1).bit_length() - 1, MAX_TEAM)

    def sized(shapes: Shapes, items: int) -> dict[str, Any]:
        shape = shapes[output.map]
        blocks = ceil_div(items * math.prod(shape) * team, THREADS)
        return {"blocks": blocks, "grid": divisors(shape), "out_shape": shape}

    _, *parameters = astuple(operation)
    arguments = ", ".join(["channels", *(f"{float(parameter):.9e}f" for parameter in parameters)])
    call = f"#define ACROSS_CHANNELS {type(operation).__name__.lower()}({arguments})\n"
    text = kernel("sites.cu", source, output, DEFAULTS | {"TEAM": team}, call)
    return GraphLaunch(name, text, ends(source, output), sized, THREADS, 4 * THREADS)


def rearrange(name: str, operation: Rearrange, source: Value, output: Output) -> GraphLaunch:
    constant = operation.constant
    step = _by_chunks(name, source, output, {"WORK": WORKS.index("rearrange"), "CONSTANT": constant is not None})
    fields = {**step.fields, "tables": [operation.sites.astype(np.int32)]}
    if constant is not None:
        chunks = take_channels(constant.astype(np.float32), source.order()).reshape(source.chunks, 8, -1)
        fields["bias"] = chunks.swapaxes(1, 2)
    return replace(step, fields=fields)
