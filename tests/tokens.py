"""Layers on tokens for a `graphs.Net`, and the random transformers of `graphs.draw`.

Tokens are (1, token, channel) in ONNX, and (channel, token) in the float64 evaluation.
"""

import math

import numpy as np
from scipy.special import softmax


def linear(net, x, width):
    w, b = net.random(net.widths[x], width, scale=net.widths[x] ** -0.5), net.random(width, scale=0.2)
    name = net.node("Add", net.node("MatMul", x, w), b)
    return net.means(name, lambda x: np.tensordot(w.T, x, 1) + b.reshape(-1, *[1] * (x.ndim - 1)), x, width=width)


def layer_norm(net, x):
    name, function = _norm(net, x, net.widths[x], "layer")
    return net.means(name, lambda x: function(x.T).T, x)


def head_norm(net, x, heads):
    """Of a map in two dimensions."""
    width = net.widths[x]
    name = net.node("Reshape", net.node("Transpose", x, perm=[0, 2, 3, 1]), [0, 0, 0, heads, -1])
    name, function = _norm(net, name, width // heads, "layer")
    name = net.node("Transpose", net.node("Reshape", name, [0, 0, 0, width]), perm=[0, 3, 1, 2])
    return net.means(name, lambda x: function(x.T.reshape(-1, width // heads)).reshape(x.T.shape).T, x)


def _norm(net, name, width, kind):
    """A norm over the last axis: its result's name, and its function."""
    if kind is None:
        return name, lambda x: x
    if kind == "unit length":
        lengths = net.node("Clip", net.node("ReduceL2", name, [-1]), 1e-12)
        return net.node("Div", name, lengths), lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)

    scale = net.random(width, scale=0.15, mean=1)
    shift = net.random(width, scale=0.15)
    if kind == "layer":
        name = net.node("LayerNormalization", name, scale, shift)
    else:
        if kind == "spelled out":
            name = net.node("Sub", name, net.node("ReduceMean", name, [-1]))
        squares = net.node("ReduceMean", net.node("Pow", name, 2.0), [-1])
        name = net.node("Div", name, net.node("Sqrt", net.node("Add", squares, 1e-5)))
        name = net.node("Add", net.node("Mul", name, scale), shift)

    def function(x):
        x = x if kind == "rms" else x - x.mean(-1, keepdims=True)
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * scale + shift

    return name, function


def _by_heads(net, x, heads, windows, norm=None):
    """(window, head, token, channel): the name, and the function of the tokens."""
    size = net.widths[x] // heads
    name = net.node("Transpose", net.node("Reshape", x, [windows, -1, heads, size]), perm=[0, 2, 1, 3])
    name, normalized = _norm(net, name, size, norm)
    return name, lambda x: normalized(x.reshape(heads, size, windows, -1).transpose(2, 0, 3, 1))


def _attention(net, x, heads, windows, tokens):
    """Perhaps causal, with a norm of each head, a factor for each, or a bias, in one of the exporters' spellings."""
    width = net.widths[x]
    size = width // heads
    norm = net.pick(None, "layer", "spelled out", "rms", "unit length") if size % 8 == 0 else None
    sources = [linear(net, x, width) for _ in range(3)]
    parts = [
        _by_heads(net, source, heads, windows, kind) for source, kind in zip(sources, (norm, norm, None), strict=True)
    ]
    (q, k, v), functions = zip(*parts, strict=True)

    is_causal = net.pick(True, False)
    is_kept = np.tri(tokens, dtype=bool) | (not is_causal)
    mask = np.where(is_kept, 0, -np.inf)
    factors = np.array(size**-0.5)
    bias = 0
    spelling = net.pick("operator", "sum", "where")
    if spelling == "operator":
        name = net.node("Attention", q, k, v, is_causal=is_causal)
    else:
        factors = net.pick(factors, net.random(heads, 1, 1, scale=0.05, mean=factors))
        bias = net.random(heads, tokens, tokens)
        scores = net.node("MatMul", q, net.node("Transpose", k, perm=[0, 1, 3, 2]))
        scores = net.node("Add", net.node("Mul", scores, factors), bias)
        if spelling == "sum":
            weights = net.node("Softmax", net.node("Add", scores, mask))
            weights = net.node("Where", net.node("IsNaN", weights), 0.0, weights)
        else:
            masked = net.pick((is_kept, scores, -1e9), (~is_kept, -np.inf, scores))
            weights = net.node("Softmax", net.node("Where", *masked))
        name = net.node("MatMul", weights, v)

    def function(*maps):
        q, k, v = (split(values) for split, values in zip(functions, maps, strict=True))
        attended = softmax(q @ k.swapaxes(2, 3) * factors + bias + mask, -1) @ v
        return attended.transpose(1, 3, 0, 2).reshape(width, -1)

    name = net.node("Reshape", net.node("Transpose", name, perm=[0, 2, 1, 3]), [1, -1, width])
    return linear(net, net.means(name, function, *sources), width)


def _attention_pool(net, x, heads):
    """One token, from a learnt query."""
    width = net.widths[x]
    query = net.random(1, heads, 1, width // heads, scale=0.3)
    sources = [linear(net, x, width) for _ in range(2)]
    (k, split), (v, _) = (_by_heads(net, source, heads, 1) for source in sources)
    if heads % 2:
        scores = net.node("MatMul", query, net.node("Transpose", k, perm=[0, 1, 3, 2]))
        name = net.node("MatMul", net.node("Softmax", scores), v)
    else:
        name = net.node("Attention", query, k, v, scale=1.0)
    name = net.node("Reshape", name, [1, width])
    return net.means(name, lambda k, v: (softmax(query @ split(k).swapaxes(2, 3), -1) @ split(v)).ravel(), *sources)


def _mlp(net, x):
    width = net.widths[x]
    hidden = net.activate(linear(net, x, 2 * width), net.pick("gelu", "silu"))
    if net.pick(True, False):
        hidden = net.combine("Mul", hidden, linear(net, x, 2 * width))
    return linear(net, hidden, width)


def _residual(net, x, branch):
    """The sum, perhaps with a LayerScale."""
    if net.pick(True, False):
        scale = net.random(net.widths[x], scale=0.3)
        branch = net.means(net.node("Mul", branch, scale), lambda x: x * scale[:, None], branch)
    return net.combine("Add", x, branch)


def transformer(net, blocks, scores):
    """Adds a transformer that gives a map, or else one answer for its window."""
    net.opset = 23
    heads = net.pick(1, 2, 3)
    width = heads * net.pick(8, 12, 16, 32)
    side = net.pick(2, 4)
    grid = [2, net.pick(2, 3), 2 * net.pick(1, 2, 3)][-net.axes :]
    net.window = tuple(side * count for count in grid)
    x = net.conv("x", width, side, side)

    gives_map = net.pick(True, False)
    extra = net.random(1, net.pick(0, 1, 4), width)  # A class token, and registers.
    tokens = math.prod(grid) + extra.shape[1]
    positions = net.random(1, tokens, width, scale=0.5)
    name = net.node("Transpose", net.node("Reshape", x, [1, width, -1]), perm=[0, 2, 1])
    name = net.node("Add", net.node("Concat", extra, name, axis=1) if extra.size else name, positions)
    x = net.means(name, lambda x: np.concatenate([extra[0].T, x.reshape(width, -1)], 1) + positions[0].T, x)

    for _ in range(blocks):
        windows = 1 if extra.size else net.pick(1, grid[0])
        x = _residual(net, x, _attention(net, layer_norm(net, x), heads, windows, tokens // windows))
        x = _residual(net, x, _mlp(net, layer_norm(net, x)))
    x = layer_norm(net, x)

    if gives_map:
        name = net.node("Slice", x, [extra.shape[1]], [tokens], [1])
        name = net.node("Reshape", net.node("Transpose", name, perm=[0, 2, 1]), [1, width, *grid])
        net.transposed(net.means(name, lambda x: x[:, extra.shape[1] :].reshape(width, *grid), x), scores, side, side)
    elif extra.shape[1] == 1:
        net.dense(net.means(net.node("Gather", x, 0, axis=1), lambda x: x[:, 0], x), scores, width)
    else:
        net.dense(_attention_pool(net, x, heads), scores, width)
