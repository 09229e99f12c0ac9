"""Finds the activations and norms that exporters spell with several operators.

There are many spellings of each, so values are compared and not spellings: the operations run on probes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from gpuclassify.model import operations as ops
from gpuclassify.model.layers import Activation
from gpuclassify.model.onnx.budget import MAX_FORMULA_NODES
from gpuclassify.model.onnx.elementwise import PROBES, WITHOUT_PARAMETERS, fit
from gpuclassify.model.onnx.graph.translate.maps import Foreign
from gpuclassify.model.operations import MapShape

MAX_ROOTS = 4
SPREADS = np.array([1e-4, 1e-2, 1.0, 30.0])
"""The standard deviations of the maps on which a norm is tried. The small ones reveal its epsilon."""
HUGE_SPREAD = 1e6
"""At this one, epsilon plays no part."""
Recognised = tuple[ops.Operation, np.ndarray, np.ndarray]
"""An operation, and the scale and shift that follow it."""


def recognised(operations: Sequence[ops.Operation], shapes: Sequence[MapShape]) -> dict[int, Recognised]:
    """The maps that one operation on an earlier map would give too."""
    # A map's *root* is the nearest one through which alone it depends on the input, by simple operations.
    roots: list[int | None] = [None]
    composites = {}
    for index, operation in enumerate(operations, 1):
        roots.append(_common_root(roots, operation.sources) if _is_simple(operation) else None)
        if not isinstance(operation, ops.Combine | Foreign):
            continue

        for root in islice(_ancestors(roots, index), MAX_ROOTS):  # The farthest that fits wins.
            steps = _between(operations, root, index)
            if shapes[root] != shapes[index] or len(steps) > MAX_FORMULA_NODES:
                break
            with np.errstate(all="ignore"):
                composite = _as_one_operation(steps, root, shapes[root][0])
            if composite:
                composites[index] = composite
    return composites


def _common_root(roots: Sequence[int | None], sources: Sequence[int]) -> int | None:
    lineages = [[source, *_ancestors(roots, source)] for source in sources]
    for root in lineages[0]:
        if all(root in lineage for lineage in lineages):
            return root
    return None


def _ancestors(roots: Sequence[int | None], index: int) -> Iterator[int]:
    """A map's root, the root of that, and so on."""
    root = roots[index]
    for _ in range(MAX_FORMULA_NODES):
        if root is None:
            return
        yield root
        root = roots[root]


def _is_simple(operation: ops.Operation) -> bool:
    """Whether an operation works value by value, or takes a mean over all sites or some channels."""
    match operation:
        case ops.Conv():
            return operation.is_pointwise and not operation.bias.any() and np.min(operation.weights) >= 0
        case Foreign(function=function):
            return function is not None
        case ops.Pool(kind=kind, size=size):
            return kind == "mean" and size is None
    return isinstance(operation, ops.Affine | ops.Activate | ops.Combine)


def _between(operations: Sequence[ops.Operation], root: int, last: int) -> dict[int, ops.Operation]:
    """The operations that make the map `last` from its ancestor `root`, by the numbers of their maps."""
    needed = {last}
    for index in range(last, root, -1):
        if index in needed:
            needed.update(operations[index - 1].sources)
    return {index: operations[index - 1] for index in sorted(needed - {root})}


def _per_channel(values: np.ndarray) -> np.ndarray:
    """One value for each channel, or one for all if they are equal."""
    if not np.ptp(values.astype(float)):
        values = values[:1]
    return values[:, None, None]


def _evaluate(steps: dict[int, ops.Operation], root: int, probes: np.ndarray) -> np.ndarray:
    """The last step's result for probes of (channel or 1, trial, site)."""
    maps = {root: probes}
    for index, step in steps.items():
        x, *others = (maps[source] for source in step.sources)
        match step:
            case ops.Affine(scale=scale, shift=shift):
                x = x * _per_channel(scale) + _per_channel(shift)
            case ops.Activate(function=function, slopes=slopes):
                x = function.reference(x) if slopes is None else np.where(x > 0, x, x * _per_channel(slopes))
            case ops.Combine():
                x = step.reference(x, *others)
            case ops.Pool():
                x = x.mean(2, keepdims=True)
            case ops.Conv(weights=weights):
                x = np.tensordot(np.asarray(weights)[:, :, 0, 0, 0], x, 1)
            case Foreign(function=function, constants=constants) if function:
                x = function(x, *others, *map(_per_channel, constants))
        maps[index] = x
    return x.astype(float)


def _as_one_operation(steps: dict[int, ops.Operation], root: int, channels: int) -> Recognised | None:
    kinds = {type(step) for step in steps.values()}
    if not kinds & {ops.Pool, ops.Conv}:
        return _as_activation(steps, root, channels)
    if Foreign not in kinds:  # A norm takes a root, or divides.
        return None
    if ops.Pool in kinds:
        return _as_norm(steps, root, channels)
    return _as_norm_across_channels(steps, root, channels)


def _as_activation(steps: dict[int, ops.Operation], root: int, channels: int) -> Recognised | None:
    samples = _evaluate(steps, root, PROBES[None, None])[:, 0]

    def for_each_channel(values: np.ndarray) -> np.ndarray:
        return np.resize(values, channels).astype(np.float32)

    def activate(
        function: Activation, scale: np.ndarray, shift: np.ndarray, slopes: np.ndarray | None = None
    ) -> Recognised:
        return ops.Activate((root,), function, slopes), for_each_channel(scale), for_each_channel(shift)

    seen = [step.function for step in steps.values() if isinstance(step, ops.Activate)]
    for function in (*WITHOUT_PARAMETERS, *seen):
        if factors := fit(samples, function.reference(PROBES)):
            return activate(function, *factors)

    # A leaky ReLU or an ELU has one gain for positive values, and another for its negative tail.
    negative = PROBES.clip(max=0)
    for kind, tail in (("relu", negative), ("elu", np.expm1(negative))):
        factors = fit(samples, PROBES.clip(min=0), tail)
        if not factors or not factors[0].all():
            continue
        positive_gain, negative_gain, shift = factors
        alphas = for_each_channel(negative_gain / positive_gain)
        if not np.ptp(alphas):
            return activate(Activation(kind, float(alphas[0]), float(kind == "elu")), positive_gain, shift)
        if kind == "relu":
            return activate(Activation(kind), positive_gain, shift, alphas)
    return None


def _group_count(steps: dict[int, ops.Operation], channels: int) -> int:
    """The groups that have statistics of their own, if these steps are a norm: the fewest means that they take."""
    counts = [len(step.weights) for step in steps.values() if isinstance(step, ops.Conv)]
    return math.gcd(min([channels, *counts]), channels)


def _as_norm(steps: dict[int, ops.Operation], root: int, channels: int) -> Recognised | None:
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(channels, len(SPREADS), 8))
    probes = (noise + rng.normal(size=(channels, 1, 1))) * SPREADS[:, None]
    samples = _evaluate(steps, root, probes)
    if samples.shape != probes.shape:
        return None

    groups = _group_count(steps, channels)
    grouped = probes.reshape(groups, -1, *probes.shape[1:])
    centred = (grouped - grouped.mean((1, 3), keepdims=True)).reshape(probes.shape)
    variances = grouped.var((1, 3)).repeat(grouped.shape[1], 0)

    # A norm's slope is scale / sqrt(variance + epsilon), so the slopes at two spreads give both unknowns.
    slopes = (samples[..., 0] - samples[..., 1]) / (centred[..., 0] - centred[..., 1])
    steepest = np.abs(slopes[:, -1]).argmax()
    ratio = (slopes[steepest, 0] / slopes[steepest, -1]) ** 2
    epsilon = max(float((variances[steepest, -1] - ratio * variances[steepest, 0]) / (ratio - 1)), 0.0)
    scale = slopes[:, -1] * np.sqrt(variances[:, -1] + epsilon)

    remainder = samples - centred / np.sqrt(variances + epsilon)[..., None] * scale[:, None, None]
    shift = remainder.mean((1, 2))
    if not (np.abs(remainder - shift[:, None, None]) <= 1e-5 * np.abs(scale).max()).all():
        return None
    ones = np.ones(channels, np.float32)
    return ops.Normalize((root,), groups, epsilon, ones, 0 * ones), scale.astype("f4"), shift.astype("f4")


def _as_norm_across_channels(steps: dict[int, ops.Operation], root: int, channels: int) -> Recognised | None:
    rng = np.random.default_rng(0)
    offsets = np.resize([3, -3], 8)  # Means of both signs, and none near 0.
    spreads = np.append(SPREADS, HUGE_SPREAD)[:, None]
    probes = (rng.normal(size=(channels, len(spreads), 8)) + offsets) * spreads
    samples = _evaluate(steps, root, probes)
    if samples.shape != probes.shape:
        return None

    # Each kind divides by (statistic + epsilon) ** (1 / power). The smallest probes show epsilon best.
    width = channels // _group_count(steps, channels)
    smallest = probes[:width, 0, 0]
    kinds: list[tuple[ops.LayerNorm | ops.HeadNorm | ops.DivideByMean | None, float, int]] = [
        (ops.norm_of_channels(root, channels, width, True, 0.0), smallest.var(), 2),
        (ops.norm_of_channels(root, channels, width, False, 0.0), np.mean(smallest**2), 2),
        (ops.DivideByMean((root,), 0.0), smallest.mean(), 1),
    ]
    for norm, statistic, power in kinds:
        if norm is None:
            continue
        plain = norm.reference(probes)
        scale, shift = _fit_lines(plain[:, -1], samples[:, -1])
        expected = (scale * plain[:, 0, 0])[:width]
        shrinkage = (samples[:, 0, 0] - shift)[:width] @ expected / (expected @ expected)
        epsilon = max(float(statistic * (shrinkage**-power - 1)), ops.MIN_EPSILON)

        norm = replace(norm, epsilon=epsilon)
        fitted = norm.reference(probes) * scale[:, None, None] + shift[:, None, None]
        size = np.abs(scale).max()
        if (np.abs(fitted - samples) <= 1e-5 * size).all():
            scale[np.abs(scale - 1) < 1e-6] = 1  # So that no affine map is left where the graph has none.
            shift[np.abs(shift) < 1e-6 * size] = 0
            return norm, scale.astype("f4"), shift.astype("f4")
    return None


def _fit_lines(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slope and the intercept that fit each row best."""
    centred = x - x.mean(1, keepdims=True)
    slopes = (centred * y).sum(1) / (centred * centred).sum(1)
    return slopes, y.mean(1) - slopes * x.mean(1)
