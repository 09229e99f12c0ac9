"""What a network gives for a whole image, in float64, with none of the pipeline's code.

A network here is a function from (channel, [z,] y, x) to scores. Sizes are tuples along its own axes.
"""

import math
from itertools import product

import numpy as np


def softmax(scores):
    powers = np.exp(scores - scores.max(0))
    return powers / powers.sum(0)


def sigmoid(scores):
    return 1 / (1 + np.exp(-scores))


def mirrorings(network, axes):
    """The network as it answers under each mirroring of these axes of an image."""
    chosen = (tuple(np.compress(flips, axes)) for flips in product((0, 1), repeat=len(axes)))
    return [lambda image, over=over: np.flip(network(np.flip(image, over)), over) for over in chosen]


def once(network, image, least, stride, rim=None, border="mirror"):
    """One run, on the image mirrored out by its rim, and at the far ends to a size that the network takes."""
    rim, sizes = np.array(rim or [0] * len(least)), np.array(image.shape[1:])
    around = rim * (border == "mirror")
    fitted = least + np.ceil(np.maximum(sizes + 2 * around - least, 0) / stride).astype(int) * stride
    scores = network(np.pad(image, [(0, 0), *zip(around, fitted - sizes - around, strict=True)], "symmetric"))
    return scores[:, *map(slice, sizes + 2 * (around - rim))]


def blended(network, image, window, overlap=0.5):
    """Gaussian-weighted windows from end to end of the image, which is first padded with zeros to one window."""
    missing = np.maximum(np.subtract(window, image.shape[1:]), 0)
    padded = np.pad(image, [(0, 0), *((short // 2, short - short // 2) for short in missing)])
    starts = [
        np.linspace(0, size - side, math.ceil((size - side) / (side * (1 - overlap))) + 1).round().astype(int)
        for size, side in zip(padded.shape[1:], window, strict=True)
    ]
    offsets = [(at - side // 2) / (side / 8) for at, side in zip(np.indices(window), window, strict=True)]
    weight = np.exp(-np.square(offsets).sum(0) / 2)
    total, shares = None, np.zeros(padded.shape[1:])
    for start in product(*starts):
        part = tuple(map(slice, start, np.add(start, window)))
        scores = network(padded[:, *part])
        total = np.zeros((len(scores), *shares.shape)) if total is None else total
        total[:, *part] += weight * scores
        shares[part] += weight
    return (total / shares)[:, *map(slice, missing // 2, missing // 2 + image.shape[1:])]
