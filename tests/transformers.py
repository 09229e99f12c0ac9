"""Seeded transformers in ONNX, each a `Net` with its own float64 evaluation. Tokens are (channel, token)."""

import numpy as np
from scipy.special import softmax

from tests import graphs
from tests.tokens import layer_norm, linear


def attention(net, x, heads, windows, tokens, biases=()):
    """Within each of the windows, whose tokens follow each other. A bias broadcasts to (window, head, query, key)."""
    width = net.widths[x]
    size = width // heads
    joined = linear(net, x, 3 * width)
    parts = net.node("Transpose", net.node("Reshape", joined, [windows, tokens, 3, heads, size]), perm=[2, 0, 3, 1, 4])
    q, k, v = (net.node("Gather", parts, index) for index in range(3))
    if net.pick(True, False):
        scores = net.node("MatMul", net.node("Mul", q, size**-0.5), net.node("Transpose", k, perm=[0, 1, 3, 2]))
    else:
        scores = net.node("Div", net.node("Einsum", q, k, equation="bhxd,bhyd->bhxy"), size**0.5)
    for bias in biases:
        scores = net.node("Add", scores, bias)
    name = net.node("Transpose", net.node("MatMul", net.node("Softmax", scores), v), perm=[0, 2, 1, 3])

    def function(joined):
        q, k, v = joined.reshape(3, heads, size, windows, tokens)
        weights = softmax(np.einsum("hcwq,hcwk->whqk", q, k) / size**0.5 + sum(biases), -1)
        return np.einsum("whqk,hcwk->hcwq", weights, v).reshape(width, -1)

    return net.means(net.node("Reshape", name, [1, -1, width]), function, joined, width=width)


def block(net, x, *arguments):
    width = net.widths[x]
    x = net.combine("Add", x, linear(net, attention(net, layer_norm(net, x), *arguments), width))
    hidden = net.activate(linear(net, layer_norm(net, x), 2 * width), "gelu")
    return net.combine("Add", x, linear(net, hidden, width))


def patches(seed, width, rows, cols, side):
    """A network so far, and its map of (rows, cols) patches."""
    net = graphs.Net(seed, 2, channels=3)
    net.window = (rows * side, cols * side)
    return net, net.conv("x", width, side, side)


def vit(seed, heads=2, head_size=16, rows=3, cols=6, blocks=1, has_bias=False):
    """A class token and a register, a table of positions, and attention over all the tokens."""
    width = heads * head_size
    net, x = patches(seed, width, rows, cols, side=8)
    extra, positions = net.random(1, 2, width), net.random(1, rows * cols + 2, width, scale=0.5)
    name = net.node("Transpose", net.node("Reshape", x, [1, width, -1]), perm=[0, 2, 1])
    name = net.node("Add", net.node("Concat", extra, name, axis=1), positions)
    x = net.means(name, lambda x: np.concatenate([extra[0].T, x.reshape(width, -1)], 1) + positions[0].T, x)

    tokens = rows * cols + 2
    for _ in range(blocks):
        x = block(net, x, heads, 1, tokens, [net.random(1, heads, tokens, tokens)] if has_bias else [])
    x = layer_norm(net, x)
    net.dense(net.means(net.node("Gather", x, 0, axis=1), lambda x: x[:, 0], x), 3, width)
    return net


def swin(seed, heads=2, head_size=12, side=3):
    """Shifted windows of side x side, two by two, with a bias for each head and a mask for each window."""
    width = heads * head_size
    net, x = patches(seed, width, 2 * side, 2 * side, side=2)
    name = net.node("Transpose", x, perm=[0, 2, 3, 1])
    for axis in (1, 2):
        halves = net.node("Slice", name, [1], [2**31], [axis]), net.node("Slice", name, [0], [1], [axis])
        name = net.node("Concat", *halves, axis=axis)
    name = net.node("Transpose", net.node("Reshape", name, [2, side, 2, side, width]), perm=[0, 2, 1, 3, 4])

    def windowed(x):
        return np.roll(x, (-1, -1), (1, 2)).reshape(width, 2, side, 2, side).swapaxes(2, 3).reshape(width, -1)

    x = net.means(net.node("Reshape", name, [1, -1, width]), windowed, x)
    tokens = side * side
    regions = net.rng.integers(2, size=(4, 1, tokens, 1))
    mask = np.where(regions == regions.swapaxes(2, 3), 0, -100.0)
    x = block(net, x, heads, 4, tokens, (net.random(1, heads, tokens, tokens), mask))
    net.dense(net.means(net.node("ReduceMean", x, [1]), lambda x: x.mean(1), x), 3, width)
    return net


def sam(seed, heads=2, head_size=16, rows=4, cols=5):
    """Relative positions by row and by column, and tokens that lose their class token and become a map again."""
    width = heads * head_size
    net, x = patches(seed, width, rows, cols, side=4)
    tokens = rows * cols
    name = net.node("Transpose", net.node("Reshape", x, [1, width, -1]), perm=[0, 2, 1])
    name = net.node("Slice", net.node("Concat", net.random(1, 1, width), name, axis=1), [1], [2**31], [1])
    joined = linear(net, net.means(name, lambda x: x.reshape(width, -1), x), 3 * width)
    parts = net.node("Transpose", net.node("Reshape", joined, [tokens, 3, heads, head_size]), perm=[1, 2, 0, 3])
    q, k, v = (net.node("Gather", parts, index) for index in range(3))

    by_row, by_col = (
        net.random(2 * n - 1, head_size, scale=0.3)[np.subtract.outer(range(n), range(n)) + n - 1] for n in (rows, cols)
    )
    grid = net.node("Reshape", q, [heads, rows, cols, head_size])
    row_term = net.node("Unsqueeze", net.node("Einsum", grid, by_row, equation="bhwc,hkc->bhwk"), [4])
    col_term = net.node("Unsqueeze", net.node("Einsum", grid, by_col, equation="bhwc,wkc->bhwk"), [3])
    scores = net.node("MatMul", net.node("Mul", q, 0.25), net.node("Transpose", k, perm=[0, 2, 1]))
    scores = net.node("Reshape", scores, [heads, rows, cols, rows, cols])
    if net.pick(True, False):
        scores = net.node("Add", net.node("Add", scores, row_term), col_term)
    else:
        scores = net.node("Add", net.node("Add", row_term, col_term), scores)
    name = net.node("MatMul", net.node("Softmax", net.node("Reshape", scores, [heads, tokens, tokens])), v)
    name = net.node("Reshape", net.node("Transpose", name, perm=[0, 2, 1]), [1, width, rows, cols])

    def function(joined):
        q, k, v = joined.reshape(3, heads, head_size, rows, cols)
        scores = 0.25 * np.einsum("hcyx,hcij->hyxij", q, k)
        scores += np.einsum("hcyx,yic->hyxi", q, by_row)[..., None]
        scores += np.einsum("hcyx,xjc->hyxj", q, by_col)[..., None, :]
        return np.einsum("hyxij,hcij->hcyx", softmax(scores, (3, 4)), v).reshape(width, rows, cols)

    net.transposed(net.means(name, function, joined, width=width), 3, 4, 4)
    return net
