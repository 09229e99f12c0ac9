"""Which work neighbouring windows can share.

A layer can run once over the whole image, dilated by the strides before it, only if it treats every position in
the window alike. Untied biases, padding and overhanging pools do not.
"""

from dataclasses import replace

from gpuclassify.model.layers import NO_PADDING, Conv, Layer, Pair, Pool
from gpuclassify.model.network import Model

UNTIED = "untied biases"


def used_extents(model: Model) -> list[Pair]:
    """For each of `model.shapes`, the rows and columns, from the top left, that the answer depends on."""
    extents = [(1, 1)]
    for layer, source in zip(model.layers[::-1], model.shapes[-2::-1], strict=True):
        rows, cols = _reach(layer, extents[0])
        extents.insert(0, (max(min(rows, source.rows), 1), max(min(cols, source.cols), 1)))
    return extents


def _reach(layer: Layer, results: Pair) -> Pair:
    """How far into its input, and past it, a layer reads for these many results."""
    if not isinstance(layer, Conv | Pool):
        return results
    rows, cols = ((results[i] - 1) * layer.stride[i] + layer.size[i] - layer.padding[2 * i] for i in (0, 1))
    return rows, cols


def position_dependence(model: Model) -> list[str | None]:
    """For each layer, what ties it to a position in the window, or None."""
    reasons: list[str | None] = []
    for layer, source, (rows, cols) in zip(model.layers, model.shapes, used_extents(model)[1:], strict=False):
        reason = None
        if isinstance(layer, Conv | Pool):
            bottom, right = _reach(layer, (rows, cols))
            if layer.padding[0] or layer.padding[2] or bottom > source.rows or right > source.cols:
                overhangs = isinstance(layer, Pool) and not (layer.padding[0] or layer.padding[2])
                reason = "a pool that overhangs" if overhangs else "padding inside the window"
        if isinstance(layer, Conv) and layer.bias.ndim == 3:
            untied = (layer.bias[:, :rows, :cols] != layer.bias[:, :1, :1]).any()
            reason = reason or (UNTIED if untied else None)
        reasons.append(reason)
    return reasons


def dense_obstacle(model: Model) -> str | None:
    """Why sharing all the work would change this model's answer, or None if it would not."""
    for index, reason in enumerate(position_dependence(model)):
        if reason:
            return f"layer {index} has {reason}"
    return None


def dilated_layers(model: Model) -> list[tuple[Layer, Pair]]:
    """The layers of a model that has no `dense_obstacle`, each with its dilation in the image.

    Run each at stride 1, whatever its own: it shrinks the map by (size - 1) * dilation. The top left of the last
    map holds every window's answer.
    """
    steps: list[tuple[Layer, Pair]] = []
    dilation = 1, 1
    for layer in model.layers:
        if isinstance(layer, Conv) and layer.bias.ndim == 3:
            layer = replace(layer, bias=layer.bias[:, 0, 0])
        if isinstance(layer, Conv | Pool):
            steps.append((replace(layer, padding=NO_PADDING), dilation))
            dilation = dilation[0] * layer.stride[0], dilation[1] * layer.stride[1]
        else:
            steps.append((layer, dilation))
    return steps
