"""Exports small random networks, written in many styles, with both of PyTorch's exporters.

python tests/model/onnx/export_pytorch.py FOLDER [NAME...]
"""

import sys
from pathlib import Path

import onnx
import torch
from torch import nn
from torch.nn import functional as F


class Do(nn.Module):
    """A function of the input and of some layers."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def conv(outputs, size=3, **options):
    return nn.LazyConv2d(outputs, size, **options)


def head(classes=3):
    return [nn.Flatten(), nn.LazyLinear(classes)]


def between_convs(*functions):
    return [layer for function in functions for layer in (conv(4, 2), function)]


def split_channels(x):
    batch, channels, rows, cols = x.shape
    return x.view(batch, channels // 2, 2, rows, cols)


def standardize(x):
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    return (x / 255 - mean.view(1, 3, 1, 1)) / deviation[:, None, None]


def networks():
    """name -> (the shape of one input, layers)."""
    return {
        "lenet": (
            (1, 13, 13),
            [
                *(conv(4), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d()),
                *(conv(4, 2), nn.MaxPool2d(2), nn.BatchNorm2d(4), nn.ReLU(), Do(lambda x: x.view(x.size(0), -1))),
                *(nn.LazyLinear(6), nn.ReLU(), nn.BatchNorm1d(6), nn.Dropout(), nn.LazyLinear(3), nn.LogSoftmax(1)),
            ],
        ),
        "colour": (
            (3, 11, 14),
            [
                *(Do(standardize), conv(4, padding=1), nn.ReLU(), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1)),
                *(conv(4, 2, padding="same", groups=2), nn.PReLU(4), nn.AvgPool2d(2, ceil_mode=True)),
                *(nn.AdaptiveAvgPool2d(1), *head(1), nn.Sigmoid()),
            ],
        ),
        "maxouts": (
            (1, 10, 10),
            [
                *between_convs(
                    Do(lambda x: split_channels(x).max(2)[0]),
                    Do(lambda x: x.unflatten(1, (2, -1)).amax(1)),
                    Do(lambda x: torch.max(*x.chunk(2, 1))),
                    Do(lambda x: torch.maximum(x[:, 0::2], x[:, 1::2])),
                    Do(lambda x: torch.stack(x.split(1, 1), -1).max(-1).values),
                    Do(lambda x: F.max_pool3d(x.unsqueeze(1), (2, 1, 1)).squeeze(1)),
                ),
                Do(lambda x, a, b: torch.max(a(x), b(x)), conv(3, 2), conv(3, 2)),
                *(*head(8), Do(lambda x: F.max_pool1d(x.unsqueeze(1), 2).squeeze(1)), nn.Softmax(-1)),
            ],
        ),
        "smooth": (
            (1, 9, 9),
            [*between_convs(nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Mish(), nn.Softplus(), nn.Tanh()), *head()],
        ),
        "kinked": (
            (1, 9, 9),
            [*between_convs(nn.LeakyReLU(0.2), nn.ReLU6(), nn.Hardswish(), nn.Hardtanh(), nn.PReLU()), *head()],
        ),
        "exponential": ((1, 9, 9), [*between_convs(nn.ELU(0.7), nn.SELU(), nn.CELU(1.5)), *head()]),
        "gates": ((1, 9, 9), [*between_convs(nn.Hardsigmoid(), nn.Sigmoid(), nn.Softplus(2)), *head()]),
        "log_sigmoid": ((1, 9, 9), [*between_convs(nn.LogSigmoid(), nn.LeakyReLU(1.5)), *head()]),
        "by_hand": (
            (1, 9, 9),
            [
                *between_convs(
                    Do(lambda x: torch.where(x > 0, x, 0.1 * x)),
                    Do(lambda x: x * F.relu6(x + 3) / 6),
                    Do(lambda x: 1.7159 * torch.tanh(x * 2 / 3)),
                    Do(lambda x: x.clamp(min=0)),
                    Do(lambda x: x * torch.sigmoid(1.702 * x)),
                    Do(torch.abs),
                ),
                *head(),
            ],
        ),
        "dilated": ((2, 15, 12), [conv(4, dilation=2), nn.ReLU(), conv(4, (3, 2), stride=(2, 1)), *head()]),
        "separable": ((1, 9, 9), [conv(4), nn.ReLU(), conv(4, groups=4, bias=False), conv(5, 1), nn.ReLU(), *head()]),
        "padded": ((1, 9, 9), [nn.ZeroPad2d((1, 0, 2, 1)), conv(4), nn.ReLU(), nn.AvgPool2d(3, 2, 1), *head()]),
        "mean_of_real": ((1, 10, 10), [conv(4), nn.AvgPool2d(3, 2, 1, True, count_include_pad=False), *head()]),
        "overhang": ((1, 10, 10), [conv(4), nn.MaxPool2d(3, 2, ceil_mode=True), *head()]),
        "cropped": ((1, 11, 11), [Do(lambda x: x[:, :, 1:-2, 2:]), conv(4), nn.ReLU(), *head()]),
        "grey_as_colour": ((1, 7, 7), [Do(lambda x: standardize(x.repeat(1, 3, 1, 1))), conv(4), nn.ReLU(), *head()]),
        "expanded": ((1, 7, 7), [Do(lambda x: x.expand(-1, 3, -1, -1)), conv(4), nn.ReLU(), *head()]),
        "colour_as_grey": ((3, 7, 7), [Do(lambda x: x.mean(1, keepdim=True)), conv(4), nn.ReLU(), *head()]),
        "channels_last": ((8, 7, 3), [Do(lambda x: x.permute(0, 3, 1, 2)), conv(4), nn.ReLU(), *head()]),
        "no_channel_axis": ((7, 8), [Do(lambda x: x[:, None]), nn.BatchNorm2d(1), conv(4), nn.ReLU(), *head()]),
        "perceptron": ((49,), [nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(1), Do(lambda x: x.squeeze(1))]),
        "all_conv": ((1, 7, 7), [conv(4), nn.ReLU(), conv(3, 5), nn.Softmax(1)]),
        "squeezed": ((1, 7, 7), [conv(3), nn.AdaptiveMaxPool2d(1), Do(lambda x: x.squeeze(-1).squeeze(-1))]),
        "mean": ((1, 7, 7), [conv(3), nn.ReLU(), Do(lambda x: x.mean((2, 3)).softmax(1).log())]),
        "mean_of_flat": ((1, 7, 7), [conv(3), nn.ReLU(), Do(lambda x: x.flatten(2).mean(-1).log_softmax(1).exp())]),
        "adaptive": ((1, 8, 8), [conv(3), nn.AdaptiveAvgPool2d(2), Do(lambda x: x.reshape(-1, 12)), nn.LazyLinear(2)]),
        "pixels_first": ((1, 7, 7), [conv(3), Do(lambda x: x.permute(0, 2, 3, 1)), nn.LazyLinear(4), *head()]),
        "weight_norm": ((1, 7, 7), [nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 3, 3)), nn.ReLU(), *head()]),
    }


def build(name):
    """A network with random weights and statistics, and the shape of one input."""
    torch.manual_seed(0)
    shape, layers = networks()[name]
    network = nn.Sequential(*layers).eval()
    network(torch.zeros(2, *shape))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=1.2 * layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (layer.weight, layer.bias, layer.running_mean):
                nn.init.normal_(values, std=0.7)
            nn.init.uniform_(layer.running_var, 0.5, 2)
        elif isinstance(layer, nn.PReLU):
            nn.init.uniform_(layer.weight, -0.5, 1.5)
    return network, shape


def export(name, path, dynamo, batch, **options):
    """A batch of None is dynamic."""
    network, shape = build(name)
    if batch is None and dynamo:
        options["dynamic_shapes"] = ({0: "batch"},)
    elif batch is None:
        options["dynamic_axes"] = {"window": {0: "batch"}}
    example = (torch.zeros(batch or 2, *shape),)
    torch.onnx.export(network, example, path, input_names=["window"], dynamo=dynamo, verbose=False, **options)


def strip(path):
    """Drop the exporter's notes, which hold stack traces and paths."""
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    del graph.value_info[:]
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    path.write_bytes(model.SerializeToString())
    data = path.with_suffix(".onnx.data")
    if data.exists() and not data.stat().st_size:
        data.unlink()


if __name__ == "__main__":
    for name in sys.argv[2:] or networks():
        for style, dynamo, batch, options in (
            ("dynamo", True, None, {}),
            ("dynamo_fixed", True, 4, {}),
            ("torchscript", False, None, {"opset_version": 17}),
            ("torchscript_fixed", False, 4, {"do_constant_folding": False}),
        ):
            path = Path(sys.argv[1], f"{name}.{style}.onnx")
            export(name, path, dynamo, batch, **options)
            strip(path)
