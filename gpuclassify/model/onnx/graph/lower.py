"""Lowers an ONNX graph to the GPU's vocabulary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuclassify.box import Halo, Triple, triple
from gpuclassify.model import limits
from gpuclassify.model import operations as ops
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.lazy_weights import scaled
from gpuclassify.model.onnx.file import parse_apart
from gpuclassify.model.onnx.graph.recognise import recognised
from gpuclassify.model.onnx.graph.sizes import roomy
from gpuclassify.model.onnx.graph.trace import Tracer
from gpuclassify.model.onnx.graph.translate.maps import Foreign, Select
from gpuclassify.model.onnx.graph.translate.state import Translation
from gpuclassify.model.onnx.graph.translate.walk import translate
from gpuclassify.model.token_operations import Rearrange

Steps = dict[int, ops.Operation]
"""Operations in order, by the number of the map that each makes. The numbers may have gaps."""


class Unlowerable(Exception):
    """The graph has an operator outside the GPU's vocabulary. The message names it."""


def lower(graph: bytes, footprint: Footprint, channels: int, shape: Triple) -> ops.Graph:
    """One of a `Model`'s graphs, for inputs of this shape.

    For a local network that is not bound, the result holds for every size that the stride fits.
    """
    takes_any_size = footprint.tiling == "tiles" and not footprint.is_fixed_size
    size = roomy(footprint.min_input, footprint.alignment) if takes_any_size else shape
    try:
        trace = Tracer(*parse_apart(graph)).trace((1, channels, *map(int, size[-footprint.axes :])))
    except InvalidModel as error:
        raise Unlowerable(str(error)) from None
    if trace.failure:
        raise Unlowerable(trace.failure)

    translation = translate(trace)
    if translation.obstacle:
        raise _unsupported(translation.obstacle)

    operations = _fused(_with_composites(translation))
    for operation in operations:
        if isinstance(operation, Foreign):
            raise _unsupported(operation.label)
    shapes = ops.Graph(channels, tuple(operations)).shapes(translation.shapes[0][1])
    return ops.Graph(channels, tuple(_as_conv(o, shapes) if isinstance(o, Select) else o for o in operations))


def _as_conv(select: Select, shapes: Sequence[ops.MapShape]) -> ops.Conv:
    count = len(select.channels)
    source_channels, _ = shapes[select.sources[0]]
    if count * source_channels > limits.MAX_PARAMETERS:
        raise _unsupported(f"A choice of {count} channels")
    weights = np.zeros((count, source_channels, 1, 1, 1), np.float32)
    weights[np.arange(count), select.channels] = 1
    return ops.Conv(select.sources, weights, np.zeros(count, np.float32))


def _unsupported(label: str) -> Unlowerable:
    return Unlowerable(f"{label} is not among the operators that the GPU's kernels have, in this form")


def _with_composites(translation: Translation) -> list[ops.Operation]:
    """The operations that the result needs, with each composite activation and norm as one."""
    composites = recognised(translation.operations, translation.shapes)
    steps: Steps = {}
    for index, operation in enumerate(translation.operations, 1):
        if index in composites:
            composite, scale, shift = composites[index]
            steps[-index] = composite  # No other map has a negative number.
            operation = ops.Affine((-index,), scale, shift)
        steps[index] = operation

    ones = np.ones(translation.shapes[0][0], np.float32)
    identity = ops.Affine((0,), ones, 0 * ones)
    return _renumbered(steps, translation.result) or [identity]


def _renumbered(steps: Steps, result: int) -> list[ops.Operation]:
    """The operations that the result needs, numbered without gaps."""
    needed = {result}
    for index, operation in reversed(steps.items()):
        if index in needed:
            needed.update(operation.sources)

    numbers = {0: 0}
    operations = []
    for index, operation in steps.items():
        if index in needed:
            operations.append(operation.renumbered(numbers))
            numbers[index] = len(operations)
    return operations


def _fused(operations: Sequence[ops.Operation]) -> list[ops.Operation]:
    """Each operation merged with the one before it, where one can do the work of both. Identities are dropped."""
    readers = Counter(source for operation in operations for source in operation.sources)
    read_whole = {source for o in operations if not isinstance(o, Select) for source in o.sources}
    steps: Steps = {}
    aliases = {0: 0}
    for index, operation in enumerate(operations, 1):
        operation = operation.renumbered(aliases)
        source = operation.sources[0]
        while source:
            is_split = isinstance(operation, Select) and source not in read_whole  # As into queries, keys and values.
            merged = _merged(steps[source], operation, readers[source] == 1 or is_split)
            if merged is None:
                break
            readers[source] -= 1
            if readers[source]:  # The earlier operation stays, so its sources gain a reader.
                readers.update(merged.sources)
            operation = merged
            source = merged.sources[0]

        is_whole_graph = source == 0 and index == len(operations)
        if _is_identity(operation) and not is_whole_graph:
            aliases[index] = source
            readers[source] += readers[index] - 1
            read_whole.update([source] if index in read_whole else [])
        else:
            steps[index] = operation
            aliases[index] = index
    return _renumbered(steps, aliases[len(operations)])


def _is_identity(operation: ops.Operation) -> bool:
    if not isinstance(operation, ops.Affine):
        return False
    return np.allclose(operation.scale, 1, rtol=2e-7, atol=0) and not operation.shift.any()


def _sum(first: Halo, second: Halo) -> Halo:
    return Halo(*map(triple, np.add(first, second)))


def _merged(first: ops.Operation, then: ops.Operation, alone: bool) -> ops.Operation | None:
    """One operation for both. `alone` says that nothing else reads the first one's result."""
    match first, then:
        case ops.Conv() | ops.ConvTranspose(), ops.Affine(scale=scale, shift=shift) if alone:
            is_bias = (scale == 1).all()  # Most of a transformer's weights then need no copy.
            weights = first.weights if is_bias else scaled(np.asarray(first.weights), scale[:, None, None, None, None])
            return replace(first, weights=weights, bias=first.bias * scale + shift)
        case ops.Affine() | ops.Normalize(), ops.Affine(scale=scale, shift=shift) if alone:
            return replace(first, scale=first.scale * scale, shift=first.shift * scale + shift)
        case ops.Conv(groups=1) | ops.ConvTranspose(), ops.Conv() if alone:
            chosen = _selection(then)
            if chosen is not None:
                return _with_outputs(first, chosen)
        case ops.Conv(groups=1) | ops.ConvTranspose(), Select(channels=chosen) if alone:
            return _with_outputs(first, chosen)
        case Select(), Select():
            return replace(first, channels=first.channels[then.channels])
        case Rearrange(), Rearrange() if alone:
            sites = np.where(then.sites >= 0, first.sites.ravel()[then.sites], -1)
            constant = then.constant if first.constant is None else then.reference(first.constant)
            return Rearrange(first.sources, sites, constant)
        case ops.Pad(amounts=amounts, mode="constant"), ops.Conv() if np.min(amounts) >= 0:
            return replace(then, sources=first.sources, padding=_sum(amounts, then.padding))
        case ops.Pad(), ops.Pad() if np.max([first.amounts, then.amounts]) <= 0:
            return replace(first, amounts=_sum(first.amounts, then.amounts))
        case ops.Resize(), ops.Resize() if first.repeats and then.repeats:
            z, y, x = np.multiply(first.factors, then.factors).tolist()
            return replace(first, factors=(z, y, x))
    return None


def _with_outputs(conv: ops.Conv | ops.ConvTranspose, chosen: np.ndarray) -> ops.Operation:
    """The convolution that makes these outputs alone. Consecutive ones share its weights."""
    rows = slice(chosen[0], chosen[-1] + 1) if (np.diff(chosen) == 1).all() else chosen
    return replace(conv, weights=np.asarray(conv.weights)[rows], bias=conv.bias[rows])


def _selection(conv: ops.Conv) -> np.ndarray | None:
    """The input channel that each output copies, if that is all the convolution does and it adds no channels."""
    outputs, inputs = conv.weights.shape[:2]
    if outputs > inputs or not conv.is_pointwise or conv.bias.any():
        return None
    matrix = np.asarray(conv.weights).reshape(outputs, inputs)
    only_copies = np.count_nonzero(matrix) == outputs and (matrix.max(1) == 1).all()
    return matrix.argmax(1) if only_copies else None
