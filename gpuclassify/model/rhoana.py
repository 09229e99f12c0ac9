"""Rhoana's maxout HDF5 files."""

import h5py

from gpuclassify.model.layers import Conv, Layer, Maxout, Pool, Softmax
from gpuclassify.model.network import Model


def read(file: h5py.File) -> Model:
    """Read an open file with untied biases and no padding."""
    *convolutions, last = (file[f"layer{index}"] for index in range(int(file["layers"][()])))
    layers: list[Layer] = []
    for group in convolutions:
        size, stride = (tuple(map(int, group[name][()])) for name in ("pool_shape", "pool_stride"))
        layers += [
            Conv(group["weights"][()].transpose(3, 0, 1, 2), group["bias"][()]),
            Maxout(int(group["num_pieces"][()])),
            Pool("max", (size[0], size[1]), (stride[0], stride[1])),
        ]
    channels, classes = int(convolutions[-1]["num_channels"][()]), len(last["bias"])
    side = round((len(last["weights"]) / channels) ** 0.5)
    weights = last["weights"][()].reshape(side, side, channels, classes).transpose(3, 2, 0, 1)
    window = convolutions[0]["bias"].shape[1] + convolutions[0]["weights"].shape[1] - 1
    return Model((*layers, Conv(weights, last["bias"][()]), Softmax()), (window, window))
