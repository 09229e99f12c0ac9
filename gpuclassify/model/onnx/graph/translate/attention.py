"""Attention: as ONNX's one operator, or as two products with a softmax between them.

What lies between the products is followed as `Scores`, until the second product makes one operation of it all.
"""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from gpuclassify.model import limits
from gpuclassify.model import operations as ops
from gpuclassify.model.onnx.graph.translate.scores import Followed, NeverNan, Relative, Scores
from gpuclassify.model.onnx.graph.translate.state import Translation, translates
from gpuclassify.model.onnx.graph.translate.tokens import constant_tokens
from gpuclassify.model.onnx.graph.translate.values import affine
from gpuclassify.model.onnx.graph.translate.views import Opaque, TensorView, is_spatial
from gpuclassify.model.token_operations import Attention

MAX_HEAD_CHANNELS = 256
MAX_MASKED_SCORE = -1e4
"""Networks put such a number, or a lower one, in place of minus infinity."""


def follow(state: Translation, followed: dict[str, Followed]) -> bool:
    """Takes the present operator if it makes scores or their terms, or reads them, and says whether it did."""
    step = state.step
    result = step.outputs[0]
    match step.kind, [followed.get(name) for name in step.live]:
        case "MatMul" | "Einsum", [None, None]:
            followed[result] = Scores(state.views[step.inputs[0]], _last_two_swapped(_right_operand(state)))
        case "MatMul", [None] if step.live[0] == step.inputs[1]:  # Learnt queries, which pool the tokens.
            keys = _last_two_swapped(state.views[step.live[0]])
            followed[result] = Scores(constant_tokens(state, state.node.constant(0), keys), keys)
        case "MatMul" | "Einsum", [Scores() as scores, None]:
            state.views[result] = _attended(state, scores, _right_operand(state)).reshaped(state.output_shape)
        case "Einsum", [None]:
            followed[result] = _relative(state)
        case "Reshape" | "Squeeze" | "Unsqueeze" | "Identity" | "Dropout", [Scores() | Relative() as same]:
            followed[result] = same
        case "Add", [Scores() | Relative() as first, Scores() | Relative() as second]:
            followed[result] = _sum(state, first, second)
        case "IsNaN", [Scores(is_softmax=True)]:
            followed[result] = NeverNan()
        case "Where", [NeverNan(), Scores() as scores] if step.live == [step.inputs[0], step.inputs[2]]:
            followed[result] = scores
        case _, [Scores() as scores]:
            followed[result] = _changed(state, scores)
        case _:
            return False
    return True


def _relative(state: Translation) -> Relative:
    """The term of an Einsum such as bhwc,hkc->bhwk: of a grid of queries, and of vectors for each row or column."""
    left, right, result = _equation(state)
    view = state.views[state.step.inputs[0]]
    table = state.node.constant(1)
    if len(right) != 3 or right[0] not in left[1:-1] or right[2] != left[-1] or result != left[:-1] + right[1]:
        raise Opaque
    if table.shape != (view.shape[left.index(right[0])], state.output_shape[-1], view.shape[-1]):
        raise Opaque

    vectors, numbers = np.unique(table.reshape(-1, table.shape[2]), axis=0, return_inverse=True)
    shape = state.output_shape[1:]
    places = np.indices(shape).reshape(len(shape), -1)
    numbers = numbers.reshape(table.shape[:2])[places[left.index(right[0]) - 1], places[-1]]
    queries = view.reshaped((view.shape[0], math.prod(shape[:-1]), view.shape[-1]))
    tokens = np.arange(len(numbers), dtype=np.int32) // shape[-1]
    return Relative(queries, vectors, (numbers.astype(np.int32),), tokens)


def _sum(state: Translation, *operands: Scores | Relative) -> Scores | Relative:
    scores = None
    relative = None
    for name, operand in zip(state.step.inputs, operands, strict=True):
        shape = state.trace.shapes[name]
        if isinstance(operand, Relative):
            relative = operand.broadcast(shape, state.output_shape).plus(relative)
        elif operand.is_softmax or shape != state.output_shape:
            raise Opaque
        else:
            scores = operand
    if relative is None:
        raise Opaque
    return replace(scores, relative=relative.plus(scores.relative)) if scores else relative


def _equation(state: Translation) -> tuple[str, str, str]:
    """The letters of an Einsum's two operands, and of its result."""
    operands, _, result = state.node.get("equation", "").replace(" ", "").partition("->")
    left, _, right = operands.partition(",")
    if any(len(set(letters)) < len(letters) for letters in (left, right, result)):
        raise Opaque
    return left, right, result


def _last_two_swapped(view: TensorView) -> TensorView:
    rank = len(view.dims)
    return view.transposed([*range(rank - 2), rank - 1, rank - 2])


def _right_operand(state: Translation) -> TensorView:
    """The second input of a product, as MatMul would take it."""
    view = state.views[state.step.inputs[1]]
    if state.step.kind == "MatMul":
        return view
    left, right, result = _equation(state)
    if len(result) < 2 or left[:-1] != result[:-1] or len({left[-1], *result[-2:]}) < 3:
        raise Opaque
    if right == result[:-2] + left[-1] + result[-1]:
        return view
    if right == result[:-2] + result[-1] + left[-1]:
        return _last_two_swapped(view)
    raise Opaque


def _changed(state: Translation, scores: Scores) -> Scores:
    step = state.step
    shape = state.output_shape
    constants = [value for value in state.node.inputs if value is not None]
    if math.prod(shape) != math.prod(state.trace.shapes[step.live[0]]):
        raise Opaque
    match step.kind, scores.is_softmax:
        case "Cast" | "CastLike", _ if state.trace.types[step.outputs[0]] == TensorProto.FLOAT:
            return scores
        case "Mul", False if constants[0].size == 1:
            return scores.times(constants[0].item())
        case "Mul", False if not (scores.bias or scores.relative):
            return _times_by_head(state, scores, constants[0])
        case "Div", False if constants[0].size == 1 and step.live[0] == step.inputs[0]:
            return scores.times(float(np.divide(1.0, constants[0].item())))
        case "Add", False:
            return scores.plus(constants[0], shape)
        case "Where", False if step.live[0] != step.inputs[0] and (constants[1] <= MAX_MASKED_SCORE).all():
            is_kept_if_true = step.live[0] == step.inputs[1]
            return scores.masked(constants[0] == is_kept_if_true, shape)
        case "Softmax", False if shape[-1] == scores.matrix_shape[1]:
            axis = state.node.get("axis", -1 if state.node.opset >= 13 else 1)
            if axis in (-1, len(shape) - 1):
                return replace(scores, is_softmax=True)
    raise Opaque


def _times_by_head(state: Translation, scores: Scores, factors: np.ndarray) -> Scores:
    """The product with a factor for each head, as in Swin V2. It goes to the queries."""
    if factors.shape[-2:] != (1, 1) or state.output_shape != (*scores.queries.shape[:-2], *scores.matrix_shape):
        raise Opaque
    return replace(scores, queries=affine(state, scores.queries, factors, 0.0))


@translates("Attention")
def attention(state: Translation, view: TensorView) -> TensorView:
    node = state.node
    step = state.step
    has_extras = any(step.inputs[4:]) or any(step.outputs[1:]) or node.get("softcap", 0.0)
    if has_extras or step.live not in (list(step.inputs[:3]), list(step.inputs[1:3])):
        raise Opaque
    keys, values = (state.views[name] for name in step.inputs[1:3])
    queries = constant_tokens(state, node.constant(0), keys) if node.has(0) else state.views[step.inputs[0]]
    has_joined_heads = len(queries.dims) == 3
    if has_joined_heads:
        queries = _by_heads(queries, node.get("q_num_heads", 1))
        keys, values = (_by_heads(view, node.get("kv_num_heads", 1)) for view in (keys, values))

    scores = Scores(queries, keys, node.get("scale", queries.shape[-1] ** -0.5))
    shape = (*queries.shape[:2], *scores.matrix_shape)
    if node.has(3):
        mask = node.constant(3)
        scores = scores.masked(mask, shape) if mask.dtype == bool else scores.plus(mask, shape)
    if node.flag("is_causal"):
        if math.prod(scores.matrix_shape) > limits.MAX_MAP_VALUES:
            raise Opaque
        scores = scores.masked(np.tri(*scores.matrix_shape, dtype=bool), shape)
    result = _attended(state, replace(scores, is_softmax=True), values)
    return result.transposed((0, 2, 1, 3)).reshaped(state.output_shape) if has_joined_heads else result


def _by_heads(view: TensorView, heads: int) -> TensorView:
    batch, tokens, channels = view.shape
    return view.reshaped((batch, tokens, heads, channels // max(heads, 1))).transposed((0, 2, 1, 3))


def _sequences(state: Translation, view: TensorView) -> tuple[np.ndarray, np.ndarray]:
    """The sites of (sequence, token), and the sequence and the head at each place of the axes before the tokens."""
    *outer_dims, tokens, channels = view.dims
    if is_spatial(channels) or not all(part.spatial for part in tokens):
        raise Opaque
    size = state.shapes[view.map][1]
    outer = TensorView(view.map, tuple(outer_dims))
    starts, sequences = np.unique(outer.sites(size).ravel(), return_inverse=True)
    _, heads = np.unique(outer.channels().ravel(), return_inverse=True)
    return starts[:, None] + TensorView(view.map, (tokens,)).sites(size), np.array([sequences, heads])


def _attended(state: Translation, scores: Scores, values: TensorView) -> TensorView:
    """The product of the scores' softmax with the values, which are (..., token, channel)."""
    state.make_global("attends to distant pixels")
    queries, keys, values = (state.ordered(view) for view in (scores.queries, scores.keys, values))
    query_sites, places = _sequences(state, queries)
    key_sites, key_places = _sequences(state, keys)
    value_sites, value_places = _sequences(state, values)
    channels = queries.shape[-1]
    agree = (
        state.shapes[keys.map] == state.shapes[values.map]
        and np.array_equal(key_sites, value_sites)
        and np.array_equal(places, key_places)
        and np.array_equal(places, value_places)
        and channels == keys.shape[-1] == values.shape[-1]
    )
    is_as_made = state.step.kind == "Attention" or state.trace.shapes[state.step.inputs[0]][-2:] == scores.matrix_shape
    if not (agree and is_as_made and scores.is_softmax and channels <= MAX_HEAD_CHANNELS):
        raise Opaque

    heads = state.shapes[queries.map][0] // channels
    bias = scores.bias
    if bias:
        numbers = np.zeros((len(query_sites), heads), int)
        numbers[*places] = bias.numbers
        bias = bias._replace(numbers=numbers)

    # Each head is padded with zeros to whole chunks, which changes no product.
    padded = np.pad(np.arange(heads * channels).reshape(heads, -1), [(0, 0), (0, -channels % 8)], constant_values=-1)
    sources = tuple(state.mix(view.map, padded.ravel()) for view in (queries, keys, values))
    numbers_of_terms = None
    if scores.relative:
        sources += (_with_vectors(state, scores.relative, query_sites, places, key_sites.shape[1]),)
        numbers_of_terms = np.reshape(scores.relative.numbers, (-1, *scores.matrix_shape))
    index = state.add(Attention(sources, heads, scores.scale, query_sites, key_sites, bias, numbers_of_terms))
    return queries.on(state.mix(index, np.flatnonzero(padded >= 0)))


def _with_vectors(state: Translation, relative: Relative, sites: np.ndarray, places: np.ndarray, keys: int) -> int:
    """The map of each head's products with all the vectors. The queries must lie as the attention's do."""
    queries = state.ordered(relative.queries)
    own_sites, own_places = _sequences(state, queries)
    is_by_query = np.array_equal(relative.tokens, np.arange(sites.shape[1], dtype=np.int32).repeat(keys))
    if not (is_by_query and np.array_equal(own_sites, sites) and np.array_equal(own_places, places)):
        raise Opaque
    heads = state.shapes[queries.map][0] // queries.shape[-1]
    shape = (heads * len(relative.vectors), queries.shape[-1], 1, 1, 1)
    weights = state.weights(shape, lambda zeros: np.copyto(zeros[:, :, 0, 0, 0], np.tile(relative.vectors, (heads, 1))))
    return state.add(ops.Conv((queries.map,), weights, np.zeros(len(weights), np.float32), groups=heads))
