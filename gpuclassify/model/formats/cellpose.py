"""Reads the weights of Cellpose, and writes the residual U-Net of versions 1 to 3 as an ONNX graph."""

import re
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import onnx

from gpuclassify.model import limits
from gpuclassify.model.decoders import Flows
from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.formats.cellpose_sam import TransformerWriter, is_cellpose_sam
from gpuclassify.model.formats.containers.torch_file import TorchFile, open_torch_file, state_dict
from gpuclassify.model.network import TAKES_COLOUR, Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.model.onnx.graph.build import Source, graph_model
from gpuclassify.model.onnx.writer import GraphWriter, NamedMap

WINDOW = (1, 224, 224)
NORMALIZATION = "1%:99%"
LINEAR = {"order": 1, "order_z": 0, "force_separate_z": False}
EPSILON = 1e-5
MAX_LEVELS = 6
"""With more, the network's stride would not divide its window."""
LAST_WEIGHTS = "output.2.weight"
MAP_ORDER = [2, 0, 1]
"""Cellpose gives dy, dx and the logit. Here the logit comes first."""
EXPORT = "export the network with torch.onnx.export"


def read(path: Path) -> Model:
    with open_torch_file(path) as file:
        if is_cellpose_sam(file):
            transformer = TransformerWriter(file)
            graph: Source = transformer.build()
            window = transformer.window
            decoder = Flows()  # Cellpose 4 passes over the stored diameters, and resamples only if it is given one.
            provenance = {TAKES_COLOUR: "Cellpose 4"}
        else:
            graph, decoder = _read_unet(file, path.name)
            window = WINDOW
            provenance = {}
    model = graph_model(
        {"0": graph},
        axes="bcyx",
        window=window,
        ending="sigmoid",
        class_names=("background", "object"),
        normalization=Normalization.parse(NORMALIZATION),
        resampling={"data": LINEAR, "scores": LINEAR},
        provenance=provenance,
    )
    return model.with_decoder(decoder)


def _read_unet(file: TorchFile, name: str) -> tuple[onnx.ModelProto, Flows]:
    # Cellpose 1 keeps these two settings in the file's name alone.
    writer = _NetworkWriter(file, has_style="style_off" not in name)
    unstated_diameter = 17.0 if name.startswith("nuclei") else 30.0

    graph = writer.build()
    network_diameter = writer.diameter("diam_mean", unstated_diameter)
    return graph, Flows(diameter=writer.diameter("diam_labels", network_diameter), network_diameter=network_diameter)


class _NetworkWriter:
    """The widths, the depth and the kernels' sizes all follow from the tensors."""

    def __init__(self, file: TorchFile, has_style: bool) -> None:
        self._file = file
        self._tensors = state_dict(file.content)
        self._has_style = has_style
        self._graph = GraphWriter("Cellpose")

    def build(self) -> onnx.ModelProto:
        self._check_kind()
        graph = self._graph
        is_level = (f"downsample.down.res_down_{level}.proj.1.weight" in self._tensors for level in count())
        levels = len(list(takewhile(bool, is_level)))
        limits.check("the number of levels", levels, MAX_LEVELS)

        image = NamedMap("image", len(self._array("downsample.down.res_down_0.proj.0.weight")))
        skips = [self._down(image, 0)]
        for level in range(1, levels):
            pooled = graph.node("MaxPool", [skips[-1].name], kernel_shape=[2, 2], strides=[2, 2])
            skips.append(self._down(skips[-1]._replace(name=pooled), level))

        means = graph.node("GlobalAveragePool", [skips[-1].name])
        style = skips[-1]._replace(name=graph.node("LpNormalization", [means], axis=1, p=2))
        features = self._up(skips[-1], skips[-1], style, levels - 1)
        for level in reversed(range(levels - 1)):
            doubled = graph.node(
                "Resize",
                [features.name, "", graph.constant(np.array([1, 1, 2, 2]))],
                mode="nearest",
                nearest_mode="floor",
                coordinate_transformation_mode="asymmetric",
            )
            features = self._up(features._replace(name=doubled), skips[level], style, level)

        weights, bias = self._weights("output.2", features)
        maps = self._convolve(self._rectified(features, "output"), weights[MAP_ORDER], bias[MAP_ORDER])
        return graph.finish(image, maps, axes=2)

    def _check_kind(self) -> None:
        names = self._tensors
        if any(name.startswith("encoder.patch_embed") for name in names) and "out.weight" in names:
            raise InvalidModel(
                "it is a model of Cellpose 4 with another backbone than SAM, such as DINO, which is not read"
            )
        if any(re.match(r"downsample\.down\.conv_down_", name) for name in names):
            raise InvalidModel(f"it is a Cellpose model without residual connections, which is not read; {EXPORT}")
        if LAST_WEIGHTS not in names or "downsample.down.res_down_0.proj.1.weight" not in names:
            raise InvalidModel(f"it is a PyTorch checkpoint, but none of Cellpose 1 to 3; {EXPORT}")
        last = self._array(LAST_WEIGHTS)
        if last.ndim == 5:
            raise InvalidModel("it is a Cellpose model with 3-D convolutions, and only 2-D ones are read")
        if last.shape[:1] != (3,):
            raise InvalidModel(
                "it is a Cellpose network that does not give two flows and a probability, as those of Omnipose and "
                f"for restoration do not; {EXPORT}"
            )

    def diameter(self, name: str, default: float) -> float:
        if name not in self._tensors:
            return default
        values = self._array(name)
        if values.size != 1 or values.min() <= 0:
            raise InvalidModel(f"the tensor {quote(name)} should be one number above 0")
        return float(values.item())

    def _down(self, source: NamedMap, level: int) -> NamedMap:
        block = f"downsample.down.res_down_{level}"
        first, second, third, fourth = (f"{block}.conv.conv_{number}" for number in range(4))
        half_way = self._add(self._project(source, block), self._layer(self._layer(source, first), second))
        return self._add(half_way, self._layer(self._layer(half_way, third), fourth))

    def _up(self, source: NamedMap, skip: NamedMap, style: NamedMap, level: int) -> NamedMap:
        block = f"upsample.up.res_up_{level}"
        first, second, third, fourth = (f"{block}.conv.conv_{number}" for number in range(4))
        if len(self._array(f"{second}.conv.0.weight")) == 2 * skip.channels:
            raise InvalidModel(f"it is a Cellpose model that concatenates its skip connections; {EXPORT}")
        joined = self._add(self._layer(source, first), skip)
        half_way = self._add(self._project(source, block), self._styled_layer(joined, style, second))
        return self._add(half_way, self._styled_layer(self._styled_layer(half_way, style, third), style, fourth))

    def _layer(self, source: NamedMap, name: str) -> NamedMap:
        """Batch norm, ReLU, and then a convolution."""
        return self._convolve(self._rectified(source, name), *self._weights(f"{name}.2", source))

    def _styled_layer(self, source: NamedMap, style: NamedMap, name: str) -> NamedMap:
        weights, bias = self._weights(f"{name}.full", style)
        shift = self._convolve(style, weights * self._has_style, bias)
        return self._layer(self._add(source, shift), f"{name}.conv")

    def _project(self, source: NamedMap, block: str) -> NamedMap:
        """Batch norm and a 1 x 1 convolution, as one convolution."""
        gain, offset = self._batch_norm(f"{block}.proj.0", source)
        weights, bias = self._weights(f"{block}.proj.1", source)
        if weights.shape[2:] != (1, 1):
            raise InvalidModel(f"the projection of {quote(block)} is not 1 x 1")
        return self._convolve(source, weights * gain, bias + (weights * offset).sum((1, 2, 3)))

    def _rectified(self, source: NamedMap, name: str) -> NamedMap:
        graph = self._graph
        gain, offset = self._batch_norm(f"{name}.0", source)
        parts = gain, offset, np.zeros_like(gain), np.ones_like(gain)
        constants = [graph.constant(part.ravel()) for part in parts]
        normalised = graph.node("BatchNormalization", [source.name, *constants], epsilon=0.0)
        return source._replace(name=graph.node("Relu", [normalised]))

    def _convolve(self, source: NamedMap, weights: np.ndarray, bias: np.ndarray) -> NamedMap:
        graph = self._graph
        pads = [side // 2 for side in weights.shape[2:]] * 2
        name = graph.node("Conv", [source.name, graph.constant(weights), graph.constant(bias)], pads=pads)
        return NamedMap(name, len(weights))

    def _add(self, first: NamedMap, second: NamedMap) -> NamedMap:
        if first.channels != second.channels:
            raise InvalidModel(f"its tensors do not fit: {first.channels} channels are added to {second.channels}")
        return first._replace(name=self._graph.node("Add", [first.name, second.name]))

    def _batch_norm(self, name: str, source: NamedMap) -> tuple[np.ndarray, np.ndarray]:
        """Its gain and its offset, each as (channel, 1, 1)."""
        parts = [self._array(f"{name}.{part}") for part in ("weight", "bias", "running_mean", "running_var")]
        weight, bias, mean, variance = (part.astype(np.float64).reshape(-1, 1, 1) for part in parts)
        if any(part.shape != (source.channels,) for part in parts) or variance.min() < 0:
            raise InvalidModel(f"{quote(name)} is no batch norm of {source.channels} channels")
        gain = weight / np.sqrt(variance + EPSILON)
        return gain, bias - gain * mean

    def _weights(self, name: str, source: NamedMap) -> tuple[np.ndarray, np.ndarray]:
        """A convolution's weights and bias. A linear layer's are those of a 1 x 1 convolution."""
        weights = self._array(f"{name}.weight")
        bias = self._array(f"{name}.bias")
        if weights.ndim == 2:
            weights = weights[..., None, None]
        fits = weights.ndim == 4 and weights.shape[:2] == (bias.size, source.channels) and bias.ndim == 1
        if not fits or not all(side % 2 for side in weights.shape[2:]):
            raise InvalidModel(f"the weights of {quote(name)}, {weights.shape}, do not fit {source.channels} channels")
        return weights, bias

    def _array(self, name: str) -> np.ndarray:
        return np.atleast_1d(self._file.array(self._tensors.get(name), name))
