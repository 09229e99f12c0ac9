"""Exports small random networks, written in many styles, from Keras. It needs tensorflow and tf2onnx.

python tests/model/onnx/export_keras.py FOLDER [NAME...]
"""

import sys
from pathlib import Path

import keras
import numpy as np
import onnx
from keras import layers as L
from keras import ops


def head(classes=3, activation="softmax"):
    return [L.Flatten(), L.Dense(classes, activation)]


def convs(*activations):
    return [L.Conv2D(4, 2, activation=activation) for activation in activations]


def between_convs(*functions):
    return [layer for function in functions for layer in (L.Conv2D(4, 2), function)]


def networks():
    """name -> (the shape of one input, layers)."""
    return {
        "lenet": (
            (13, 13, 1),
            [
                *(L.Rescaling(1 / 255), L.Conv2D(4, 3), L.BatchNormalization(), L.ReLU(), L.MaxPooling2D()),
                *(L.SpatialDropout2D(0.2), L.Conv2D(4, 2, activation="relu"), L.BatchNormalization()),
                *(L.AveragePooling2D(2), *head(6, "relu"), L.BatchNormalization(), L.Dropout(0.5), *head()),
            ],
        ),
        "colour": (
            (11, 14, 3),
            [
                L.Rescaling([3.0, 2.0, 1.5], [-0.4, -0.5, -0.6]),
                *(L.Conv2D(4, 3, 2, "same"), L.PReLU(shared_axes=(1, 2)), L.MaxPooling2D(3, 2, "same")),
                *(L.SeparableConv2D(4, 2, padding="same"), L.LeakyReLU(), L.AveragePooling2D(2, padding="same")),
                *(L.GlobalAveragePooling2D(), L.Dense(1, "sigmoid")),
            ],
        ),
        "maxouts": (
            (8, 8, 1),
            [
                *between_convs(
                    lambda x: ops.max(L.Reshape((*x.shape[1:3], 2, 2))(x), -1),
                    lambda x: ops.max(ops.reshape(x, (-1, *x.shape[1:3], 2, 2)), -2),
                    lambda x: L.Maximum()(ops.split(x, 2, -1)),
                    lambda x: ops.maximum(x[..., ::2], x[..., 1::2]),
                ),
                lambda x: L.Maximum()([L.Conv2D(3, 2)(x) for _ in range(3)]),
                *(L.GlobalMaxPooling2D(), L.Dense(3, "log_softmax")),
            ],
        ),
        "smooth": ((9, 9, 1), [*convs("silu", "gelu", "mish", "softplus", "tanh", "elu", "selu"), *head(3, None)]),
        "kinked": ((9, 9, 1), [*convs("relu6", "hard_silu", "leaky_relu", "hard_tanh", "hard_sigmoid"), *head()]),
        "tuned": (
            (9, 9, 1),
            [
                *between_convs(L.ELU(0.5), L.ReLU(1.5), L.ReLU(negative_slope=0.1), L.Activation("celu")),
                *convs(lambda x: keras.activations.gelu(x, approximate=True), "log_sigmoid"),
                *(*head(5, None), L.PReLU(), L.Dense(2), L.Softmax()),
            ],
        ),
        "dilated": ((12, 11, 2), [L.Conv2D(4, 3, dilation_rate=2), L.ReLU(), L.DepthwiseConv2D(2), *head()]),
        "dilated_same": ((9, 9, 1), [L.Conv2D(4, 3, padding="same", dilation_rate=2), L.ReLU(), *head()]),
        "grouped": ((7, 7, 4), [L.DepthwiseConv2D(2, depth_multiplier=2), L.ReLU(), L.Conv2D(4, 1), *head()]),
        "padded": ((9, 9, 1), [L.ZeroPadding2D(1), *convs("relu"), L.ZeroPadding2D(1), L.MaxPooling2D(3, 2), *head()]),
        "cropped": ((9, 9, 1), [L.Cropping2D(((1, 2), (0, 1))), *convs("relu"), *head()]),
        "augmented": ((7, 7, 1), [L.RandomFlip(), L.GaussianNoise(0.1), *convs("relu"), *head()]),
        "normalized": ((5, 5, 3), [L.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.1, 0.2, 0.3]), *head()]),
        "one_channel": ((7, 7, 1), [L.Conv2D(1, 3, activation="relu"), L.MaxPooling2D(), *convs("relu"), *head()]),
        "no_channel_axis": ((7, 8), [L.Reshape((7, 8, 1)), *convs("relu"), *head()]),
        "perceptron": ((5, 6, 3), [L.Rescaling(2, -1), *head(8, "relu"), L.Dense(2, "softmax")]),
        "all_conv": ((5, 5, 1), [*convs("relu"), L.Conv2D(3, 4, activation="softmax")]),
        "dense_on_map": ((5, 5, 1), [*convs("relu"), L.Dense(3, "relu"), *head()]),
        "side_by_side": ((6, 6, 1), [lambda x: L.Concatenate()([c(x) for c in convs("relu", "relu")]), *head()]),
    }


def build(name):
    """A network with random weights and statistics."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    shape, layers = networks()[name]
    x = window = keras.Input(shape)
    for layer in layers:
        x = layer(x)
    network = keras.Model(window, x)
    for weight in network.weights:
        if "kernel" in weight.name:
            weight.assign(rng.normal(0, 1.2 * np.prod(weight.shape[:-1]) ** -0.5, weight.shape))
        elif weight.name == "moving_variance":
            weight.assign(rng.uniform(0.5, 2, weight.shape))
        elif weight.name in ("bias", "gamma", "beta", "moving_mean", "alpha"):
            weight.assign(rng.normal(0, 0.5, weight.shape))
    network(np.zeros((1, *shape), "float32"))
    return network


def strip(path):
    """Shorten the exporter's long names, and drop its notes."""
    model = onnx.load(path)
    graph, names = model.graph, {"": ""}
    del graph.value_info[:]
    graph.ClearField("doc_string")
    for part in (*graph.input, *graph.output, *graph.initializer):
        part.name = names.setdefault(part.name, f"v{len(names)}")
    for node in graph.node:
        node.ClearField("name")
        for edges in (node.input, node.output):
            edges[:] = [names.setdefault(name, f"v{len(names)}") for name in edges]
    onnx.save(model, path)


if __name__ == "__main__":
    for name in sys.argv[2:] or networks():
        path = Path(sys.argv[1], f"{name}.{keras.backend.backend()}.onnx")
        build(name).export(str(path), format="onnx", verbose=False)
        strip(path)
