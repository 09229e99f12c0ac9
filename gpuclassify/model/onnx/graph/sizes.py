"""Finds the input sizes that a graph takes, and from them its footprint."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from fractions import Fraction

import numpy as np

from gpuclassify.box import Halo, halo_of, in_depth, triple
from gpuclassify.model import limits
from gpuclassify.model import operations as ops
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.onnx.graph.trace import Trace, TracedNode
from gpuclassify.model.onnx.graph.translate.state import Translation
from gpuclassify.model.onnx.graph.translate.walk import translate
from gpuclassify.model.onnx.node import POOLS, Sides

TraceAt = Callable[[np.ndarray], Trace]
"""Traces a graph at these spatial sides."""

START_SIDES = (256, 1024, 224, 96)
"""Where the search for a size begins."""
RESAMPLING = ("ConvTranspose", "DepthToSpace", "Resize", "SpaceToDepth", "Upsample")
STRIDE_MULTIPLES = (1, 2, 4, 8, 16, 32, 7, 3)
"""The multiples of the total stride that are tried as the alignment: a graph may also cut its maps into cells."""
SPARE_STRIDES = 3
"""The strides by which an input exceeds the least, so that no map is as small as a pooled one."""
FILLED_BY_REACH = "constants bind it to one size, which its reach fills"
"""The reason why a local network gets blended windows."""


def _strided(trace: Trace) -> Iterator[tuple[TracedNode, np.ndarray, np.ndarray]]:
    """Each convolution and pool, with its stride and the input's pixels between the sites that it reads."""
    gaps = {trace.input: np.ones(len(trace.size))}
    rank = len(trace.size) + 2
    for step in trace.steps:
        gap = np.min([gaps[name] for name in step.live], 0)
        source = trace.shapes[step.live[0]]
        result = trace.shapes[step.outputs[0]]
        if len(source) == rank and step.kind in ("Conv", *POOLS):
            stride = np.array(step.node.integers("strides", default=[1] * len(gap)))
            yield step, stride, np.maximum(np.rint(gap), 1).astype(int)
            gap = np.minimum(gap * stride, limits.MAX_TOTAL_STRIDE)
        elif len(source) == rank and step.kind in RESAMPLING:
            ratio = np.divide(source[2:], result[2:])
            upsampling = 1 / np.rint(1 / ratio).clip(1)
            gap = gap * np.where(ratio < 1, upsampling, np.rint(ratio))
        gaps.update(dict.fromkeys(step.outputs, gap))


def _stride(trace: Trace) -> np.ndarray:
    """An estimate of the total stride along each axis, which even a trace that failed can give."""
    strides = [np.ones(len(trace.size), int), *(stride * gap for _, stride, gap in _strided(trace))]
    return np.max(strides, 0).clip(max=limits.MAX_REACH)


def _shortfall(trace: Trace) -> np.ndarray:
    """The pixels to add so that the first stride that leaves sites over leaves none."""
    for step, stride, gap in _strided(trace):
        node = step.node
        sides = np.array(trace.shapes[step.live[0]][2:])
        box = trace.shapes[step.inputs[1]][2:] if step.kind == "Conv" else node.integers("kernel_shape")
        padded = any(node.integers("pads", default=[])) or node.get("auto_pad", "").startswith("SAME")
        if padded or max(box) == 1:
            span = np.zeros_like(sides)
        else:
            span = np.subtract(box, 1) * node.integers("dilations", default=[1]) + 1
        missing = (span - sides) % stride
        if missing.any():
            return missing * gap
    return np.zeros(len(trace.size), int)


def _traces_near(trace_at: TraceAt, start: np.ndarray, free: np.ndarray) -> Iterator[Trace]:
    """Traces at likely sizes: a multiple of the stride, a size that leaves no sites over, and that multiple plus 1."""
    size = start
    for _ in range(4):  # A trace that fails has not met every stride.
        size = size + -size % _stride(trace_at(size)) * free
    yield trace_at(size)
    exact = size
    for _ in range(16):
        missing = _shortfall(trace_at(exact)) * free
        if not missing.any():
            break
        exact = exact + missing
    yield trace_at(exact)
    yield trace_at(size + free)


def first_fit(trace_at: TraceAt, declared: Sides) -> Trace:
    """A trace that succeeds. Sides that are declared as 0 are searched for."""
    free = np.equal(declared, 0)
    failures = []
    for start in START_SIDES if free.any() else START_SIDES[:1]:
        for trace in _traces_near(trace_at, np.where(free, start, declared), free):
            if not trace.failure:
                return trace
            failures.append(trace)
    advice = "; if it takes one size alone, export it at that size" if free.any() else ""
    furthest = max(failures, key=lambda trace: len(trace.steps))
    raise InvalidModel(furthest.failure + advice)


def patch_footprint(size: Sides) -> Footprint:
    """The footprint of a graph that gives one answer for a window of this size."""
    window = in_depth(size, 1)
    limits.check("the window's side", max(window), limits.MAX_GRAPH_WINDOW)
    halo = _centred(np.subtract(size, 1))
    reason = "it gives one answer for a window"
    return Footprint(
        "windows", len(size), halo, halo, min_input=window, window=window, is_fixed_size=True, reason=reason
    )


def _centred(total: np.ndarray) -> Halo:
    return halo_of((total + 1) // 2, total // 2)


def _lost_pixels(trace: Trace) -> np.ndarray:
    """The pixels that the output lacks of the input, along each axis."""
    return np.subtract(trace.size, trace.shapes[trace.output][2:])


def _is_like(trace: Trace, known: Trace) -> bool:
    """Whether a trace succeeds, and loses the same rim as the known one."""
    return not trace.failure and np.array_equal(_lost_pixels(trace), _lost_pixels(known))


def image_footprint(trace_at: TraceAt, known: Trace, window: Sides | None) -> Footprint:
    """The footprint of a graph that gives a map. `window` is what a global one is to see at once."""
    candidates = []
    for trace in _traces_near(trace_at, np.array(known.size), np.ones(len(known.size), int)):
        if not trace.failure:
            candidates.append(trace)
            if not _lost_pixels(trace).any():
                break
    best = min([*candidates, known], key=lambda trace: np.abs(_lost_pixels(trace)).sum())
    outline = translate(best, outline=True)
    stride = _stride(best) if outline.reason else _total_strides(outline)

    # Look for a step by which the input can grow along every axis.
    for multiple in STRIDE_MULTIPLES:
        alignment = stride * multiple
        grown_sizes = [best.size + step for step in np.diag(alignment)]
        if all(_is_like(trace_at(size), best) for size in grown_sizes):
            grown = [trace_at(size) for size in grown_sizes]
            least = _smallest_input(trace_at, best, grown, alignment).size
            smaller = trace_at(roomy(least, tuple(alignment)))
            larger = trace_at(roomy(least, tuple(alignment), more=1))
            if _is_like(smaller, best) and _is_like(larger, best):
                return _free_size_footprint(smaller, larger, least, alignment, window)
            break

    # The graph takes one size alone, unless a larger input gives an output of an unrelated size.
    for step in np.diag(2 * stride):
        trace = trace_at(best.size + step)
        if not trace.failure and not _is_like(trace, best) and trace.shapes[trace.output] != best.shapes[best.output]:
            raise _does_not_follow(best, trace)
    return _fixed_size_footprint(outline if best is known else translate(known, outline=True))


def _does_not_follow(*traces: Trace) -> InvalidModel:
    def spelled(shape: Sides) -> str:
        return " x ".join(map(str, shape[2:]))

    examples = [f"{spelled(trace.shapes[trace.input])} gives {spelled(trace.shapes[trace.output])}" for trace in traces]
    return InvalidModel(
        f"the size of its output does not follow from the input's ({', '.join(examples)}); "
        "resize the output to the input's pixels, inside the network, before the export"
    )


def _total_strides(outline: Translation) -> np.ndarray:
    strides = np.array([total_stride(outline.operations, axis) for axis in range(3 - outline.axes, 3)], object)
    limits.check("its total stride", strides.max(), limits.MAX_REACH)
    return strides.astype(int)


def _smallest_input(trace_at: TraceAt, known: Trace, grown: list[Trace], alignment: np.ndarray) -> Trace:
    """The smallest size: every side of every tensor grows evenly with the input, and must not fall below 1."""
    smallest = trace_at(np.subtract(known.size, 1) % alignment + 1)
    if _is_like(smallest, known):
        return smallest

    # Along each axis, the number of steps by which the input can shrink.
    spare_steps = []
    names = [name for step in known.steps for name in step.outputs if name]
    for side, step, larger in zip(known.size, alignment, grown, strict=True):
        steps = (side - 1) // step
        for name in names:
            for before, after in zip(known.shapes[name], larger.shapes.get(name, ()), strict=False):
                if after > before:
                    steps = min(steps, (before - 1) // (after - before))
        spare_steps.append(steps)

    for margin in (0, 1, 2, 3, 4, 8, 16):
        trace = trace_at(known.size - np.subtract(spare_steps, margin).clip(0) * alignment)
        if _is_like(trace, known):
            return trace
    return known


def roomy(least: Sides, alignment: Sides, more: int = 0) -> np.ndarray:
    """A size at which a local graph shows the form that it has at every size."""
    return np.add(least, np.multiply(alignment, SPARE_STRIDES + more))


def _free_size_footprint(
    smaller: Trace, larger: Trace, least: Sides, alignment: np.ndarray, window: Sides | None
) -> Footprint:
    """The footprint of a graph that takes many sizes, from its traces at two."""
    outline = translate(smaller, outline=True)
    reason = outline.reason or _size_dependence(outline, translate(larger, outline=True))
    footprint = _footprint(outline, alignment, least, reason)
    if window and footprint.tiling == "blended":
        return replace(footprint, window=in_depth(window, 1))
    return footprint


def _size_dependence(smaller: Translation, larger: Translation) -> str:
    """Which operator first changes its arguments with the input's size, as a reason. Empty if none does."""
    for label, first, second in zip(smaller.labels[1:], smaller.operations, larger.operations, strict=False):
        if not _same_arguments(first, second):
            return f"{label} depends on the size of the whole map"

    for step in smaller.trace.steps:
        has_weights = step.kind.startswith(("Conv", "MatMul", "Gemm"))
        if has_weights and not smaller.trace.fixed.issuperset(filter(None, step.inputs[1:])):
            return f"{step.label} has weights that depend on the size of the whole map"

    if larger.reason:
        return larger.reason
    return "its form changes with the input's size" if smaller.labels != larger.labels else ""


def _same_arguments(first: ops.Operation, second: ops.Operation) -> bool:
    """Whether two operations agree. Weights, which have five axes, are compared by their shapes alone."""
    for field in fields(first):
        if field.name == "function":
            continue
        a = getattr(first, field.name)
        b = getattr(second, field.name, ())
        agree = np.shape(a) == np.shape(b) if np.ndim(a) == 5 else np.array_equal(a, b)
        if not agree:
            return False
    return True


def _fixed_size_footprint(outline: Translation) -> Footprint:
    """The footprint of a graph that takes this one size."""
    trace = outline.trace
    spacing = set() if outline.obstacle else {spacings(outline.operations, axis)[outline.result] for axis in range(3)}
    if outline.reason:  # Only the sizes can tell.
        sides = np.array(trace.shapes[trace.output][2:])
        rescales = _lost_pixels(trace).any() and not (trace.size % sides).any() and len(set(trace.size // sides)) == 1
    else:
        rescales = bool(spacing - {1, None})
    if rescales:
        raise _does_not_follow(trace)

    reason = outline.reason
    if not reason and spacing != {1}:
        reason = "its branches have different strides"
    alignment = _stride(trace) if reason else _total_strides(outline)
    footprint = _footprint(outline, alignment, trace.size, reason)
    window = footprint.min_input
    if footprint.tiling == "tiles" and not any(operation.pads for operation in outline.operations):
        footprint = replace(footprint, halo=footprint.rim)  # All of its output is exact.
    if footprint.tiling == "tiles" and (window - np.sum(footprint.halo, 0) < footprint.alignment).any():
        footprint = replace(footprint, tiling="blended", halo=footprint.rim, reason=FILLED_BY_REACH)
    return replace(footprint, window=window, is_fixed_size=True)


def _footprint(outline: Translation, alignment: np.ndarray, least: Sides, reason: str) -> Footprint:
    """A blended footprint if there is a reason why the graph is global, and else one of tiles with a halo."""
    lost = _lost_pixels(outline.trace)
    if lost.min() < 0:
        raise _does_not_follow(outline.trace)
    rim = _centred(lost)
    limits.check("the side of its smallest input", max(least), 4 * limits.MAX_REACH)
    footprint = Footprint("blended", outline.axes, rim, rim, in_depth(alignment, 1), in_depth(least, 1), reason=reason)
    if reason:
        return footprint
    alignment = np.lcm(alignment, _total_strides(outline))
    before, after = np.transpose([reach(outline.operations, outline.result, axis) for axis in range(3)])
    halo_before = np.maximum(before, 0) + rim.before
    halo_after = np.maximum(after - rim.before, rim.after)
    halo = Halo(triple(halo_before), triple(halo_after))
    limits.check("the radius of its receptive field", int(np.max(halo)), limits.MAX_REACH)
    reason = "every operator has a finite reach"
    return replace(footprint, tiling="tiles", halo=halo, alignment=in_depth(alignment, 1), reason=reason)


def spacings(operations: Sequence[ops.Operation], axis: int) -> list[Fraction | None]:
    """For each map, the input's pixels from one site to the next. None where branches disagree."""
    map_spacings: list[Fraction | None] = [Fraction(1)]
    for operation in operations:
        sources = {map_spacings[source] for source in operation.sources}
        spacing = sources.pop() if len(sources) == 1 else None
        map_spacings.append(spacing * operation.coarsening(axis) if spacing else spacing)
    return map_spacings


def total_stride(operations: Sequence[ops.Operation], axis: int) -> int:
    """The smallest shift of the input along an axis that moves every map by whole sites."""
    return math.lcm(*(spacing.numerator for spacing in spacings(operations, axis) if spacing))


def reach(operations: Sequence[ops.Operation], result: int, axis: int) -> tuple[int, int]:
    """The most pixels before and after the input's pixel i that site i of a map needs."""
    sites = np.arange(total_stride(operations, axis))
    spans: dict[int, ops.Span] = {result: (sites, sites)}
    for index in range(result, 0, -1):
        if index in spans:
            first, last = operations[index - 1].reach(axis, *spans[index])
            for source in operations[index - 1].sources:
                known = spans.get(source, (first, last))
                spans[source] = np.minimum(known[0], first), np.maximum(known[1], last)
    first_pixels, last_pixels = spans[0]
    return int((sites - first_pixels).max()), int((last_pixels - sites).max())
