"""The network that `train.py` trains: three maxout layers on a 49 x 49 window, with tied biases."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuclassify.model.layers import Conv, Layer, Maxout, Pool, Softmax

WINDOW = 49
UNITS = 32
STAGES = ((4, 2), (4, 2), (5, 4))
"""Kernel size and maxout pieces. A 2 x 2 max pool follows each; 3 x 3 cells are left for the last layer."""
EPSILON = 1e-5
INPUT_MEAN = 0.5
"""Taken off the input, so that half precision spends its digits on contrast."""


class Network(nn.Module):
    """Classifies all the windows of a crop in one pass: dilated taps stand in for the pools' strides."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        # Each filter is a row of (y, x, input), because the Muon optimiser takes matrices alone.
        self.matrices = nn.ParameterList(
            nn.Linear(size * size * (UNITS if index else 1), UNITS * pieces).weight
            for index, (size, pieces) in enumerate(STAGES)
        )
        self.biases = nn.ParameterList(torch.zeros(UNITS * pieces, 1, 1) for _, pieces in STAGES)
        # Without a learnt scale, which might turn negative, a normalisation can be moved in front of a maximum.
        self.norms = nn.ModuleList(nn.BatchNorm2d(UNITS, EPSILON, affine=False) for _ in STAGES)
        self.scores = nn.Conv2d(UNITS, classes, 3)

    def average_over(self, steps: float) -> None:
        """Set how long the normalisations remember."""
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1 / steps

    def filters(self, index: int) -> Tensor:
        """(output, input, y, x)."""
        size = STAGES[index][0]
        return self.matrices[index].unflatten(1, (size, size, -1)).permute(0, 3, 1, 2)

    def forward(self, pixels: Tensor, step: int = 1) -> Tensor:
        """Class scores for every window, or with `step` 2 for every second one in each direction."""
        maps, spacing = pixels - INPUT_MEAN, 1
        for index, (bias, norm) in enumerate(zip(self.biases, self.norms, strict=True)):
            stride = 1 if index else step
            maps = functional.conv2d(maps, self.filters(index), dilation=spacing)
            maps = functional.max_pool2d(
                maps.contiguous(memory_format=torch.channels_last), 2, stride, dilation=spacing
            )
            pieces = (maps + bias.to(maps.dtype)).permute(0, 2, 3, 1).unflatten(3, (UNITS, -1))
            maps = norm(pieces.max(4).values.permute(0, 3, 1, 2))
            spacing = spacing * 2 // stride
        return functional.conv2d(maps, self.scores.weight, self.scores.bias, dilation=spacing)

    @torch.no_grad()
    def export(self) -> tuple[Layer, ...]:
        """The same arithmetic for one window, with the normalisations folded into the convolutions."""
        layers: list[Layer] = []
        for index, (bias, norm) in enumerate(zip(self.biases, self.norms, strict=True)):
            pieces, learnt = STAGES[index][1], norm.state_dict()
            scale = (learnt["running_var"] + EPSILON).rsqrt().repeat_interleave(pieces)
            shift = bias.flatten() - learnt["running_mean"].repeat_interleave(pieces)
            if index == 0:
                shift -= INPUT_MEAN * self.filters(index).sum((1, 2, 3))
            weights = self.filters(index) * scale[:, None, None, None]
            layers += [_conv(weights, shift * scale), Maxout(pieces), Pool("max", (2, 2), (2, 2))]
        return (*layers, _conv(*self.scores.parameters()), Softmax())


def _conv(weights: Tensor, bias: Tensor) -> Conv:
    return Conv(weights.detach().cpu().numpy().copy(), bias.detach().cpu().numpy().copy())
