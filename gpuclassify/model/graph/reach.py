"""How far the pixels that decide a result can lie from it, in a local graph."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from gpuclassify.model.graph import operations as ops

Span = tuple[np.ndarray, np.ndarray]
"""The first and the last site, for each of some results."""


def spacings(operations: Sequence[ops.Operation], axis: int) -> list[Fraction | None]:
    """For each map, the input's pixels from one site to the next. None where branches disagree."""
    found: list[Fraction | None] = [Fraction(1)]
    for operation in operations:
        sources = {found[source] for source in operation.sources}
        spacing = sources.pop() if len(sources) == 1 else None
        found.append(spacing and spacing * _coarsening(operation, axis))
    return found


def _coarsening(operation: ops.Operation, axis: int) -> Fraction:
    match operation:
        case ops.Convolve(stride=stride) | ops.Reduce(stride=stride):
            return Fraction(stride[axis])
        case ops.Spread(stride=stride):
            return Fraction(1, stride[axis])
        case ops.Resize(factors=factors):
            return Fraction(1 / factors[axis]).limit_denominator(2**16)
    return Fraction(1)


def total_stride(operations: Sequence[ops.Operation], axis: int) -> int:
    return math.lcm(*(spacing.numerator for spacing in spacings(operations, axis) if spacing))


def reach(operations: Sequence[ops.Operation], result: int, axis: int) -> tuple[int, int]:
    """The most pixels before and after the input's pixel i that site i of a map needs."""
    sites = np.arange(total_stride(operations, axis))
    spans: dict[int, Span] = {result: (sites, sites)}
    for index in range(result, 0, -1):
        if index in spans:
            first, last = _needed(operations[index - 1], axis, *spans[index])
            for source in operations[index - 1].sources:
                known = spans.get(source, (first, last))
                spans[source] = np.minimum(known[0], first), np.maximum(known[1], last)
    return int((sites - spans[0][0]).max()), int((spans[0][1] - sites).max())


def _needed(operation: ops.Operation, axis: int, first: np.ndarray, last: np.ndarray) -> Span:
    """The sites of its sources that must be there for these sites to be there, and right."""
    match operation:
        case ops.Convolve(weights=weights, stride=stride, dilation=dilation, padding=padding):
            span = (weights.shape[2 + axis] - 1) * dilation[axis]
            return first * stride[axis] - padding.before[axis], last * stride[axis] - padding.before[axis] + span
        case ops.Reduce(size=(*size,), stride=stride, padding=padding):
            start = -padding.before[axis]
            return first * stride[axis] + start, last * stride[axis] + start + size[axis] - 1
        case ops.Spread(weights=weights, stride=stride, trim=trim):
            step, span, before = stride[axis], weights.shape[2 + axis] - 1, trim.before[axis]
            lowest = np.minimum(-((span - first - before) // step), first // step)
            return lowest, np.maximum((last + before) // step, -((span - last - before - trim.after[axis]) // step))
        case ops.Resize():
            ratio = _coarsening(operation, axis)
            low, high = (operation.neighbours(operation.positions(axis, sites))[0] for sites in (first, last))
            start = first * ratio.numerator // ratio.denominator
            stop = -(-(last + 1) * ratio.numerator // ratio.denominator)
            return np.minimum(low[:, 0], start), np.maximum(high[:, -1], stop - 1)
        case ops.Pad(amounts=amounts, mode=mode):
            before, after = amounts.before[axis], amounts.after[axis]
            first, last = first - max(before, 0), last - before + max(-after, 0)
            copies = {"constant": 0, "edge": 1}.get(mode, 2)  # How many times its width the padding reads inwards.
            if not copies:
                return first, last
            return np.minimum(first, last - copies * max(after, 0)), np.maximum(last, first + copies * max(before, 0))
    return first, last
