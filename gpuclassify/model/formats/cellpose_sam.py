"""Writes the vision transformer of Cellpose-SAM (Cellpose 4) as an ONNX graph, from its weights."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx

from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.formats.containers.torch_file import TorchFile, state_dict
from gpuclassify.model.onnx import large
from gpuclassify.model.onnx.writer import GraphWriter

OPSET = 20
"""The first with Gelu."""
EPSILON = 1e-6
MAP_ORDER = [-1, -3, -2]
"""Cellpose's last three maps are dy, dx and the logit. Here the logit comes first."""


def is_cellpose_sam(file: TorchFile) -> bool:
    return state_dict(file.content).keys() >= {"encoder.pos_embed", "out.weight", "W2"}


class TransformerWriter:
    """The width, the depth, the heads and the window all follow from the tensors.

    Tokens are (batch, row, column, channel), and every block attends to all of them.
    """

    def __init__(self, file: TorchFile) -> None:
        self._file = file
        self._tensors = state_dict(file.content)
        self._graph = GraphWriter("Cellpose-SAM", OPSET)
        self._matrices: dict[str, np.ndarray] = {}

        _, self._rows, self._cols, self._width = self._array("encoder.pos_embed", 1, None, None, None).shape
        self._patch_weights = self._array("encoder.patch_embed.proj.weight", self._width, None, None, None)
        _, self._channels, patch_rows, patch_cols = self._patch_weights.shape
        self._patch = [patch_rows, patch_cols]
        self.window = (1, self._rows * patch_rows, self._cols * patch_cols)
        limits.check("the window's side", max(self.window), limits.MAX_GRAPH_WINDOW)

    def build(self) -> tuple[onnx.ModelProto, large.Weights]:
        """The graph, and apart from it the large matrices, which protocol buffers would copy several times."""
        graph = self._graph
        blocks = len({match[1] for name in self._tensors if (match := re.match(r"encoder\.blocks\.(\d+)", name))})
        limits.check("the number of blocks", blocks, limits.MAX_LAYERS)

        bias = self._constant("encoder.patch_embed.proj.bias", self._width)
        patches = graph.node("Conv", ["image", graph.constant(self._patch_weights), bias], strides=self._patch)
        positions = self._constant("encoder.pos_embed", 1, self._rows, self._cols, self._width)
        tokens = graph.node("Add", [self._transpose(patches, 0, 2, 3, 1), positions])
        for index in range(blocks):
            tokens = self._block(tokens, f"encoder.blocks.{index}")

        maps = self._read_out(*self._neck(self._transpose(tokens, 0, 3, 1, 2)))
        sides = self.window[1:]
        model = graph.finish_with({"image": ["batch", self._channels, *sides]}, {maps: ["batch", 3, *sides]})
        for name, matrix in self._matrices.items():
            model.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=matrix.shape)
        with ThreadPoolExecutor() as threads:  # On one core, transposing them takes seconds.
            matrices = threads.map(np.ascontiguousarray, self._matrices.values())
            self._matrices = dict(zip(self._matrices, matrices, strict=True))
        return model, self._matrices

    def _block(self, tokens: str, name: str) -> str:
        graph = self._graph
        width = self._width
        attended = self._attention(self._layer_norm(tokens, f"{name}.norm1", width), f"{name}.attn")
        tokens = graph.node("Add", [tokens, attended])

        hidden_width = len(self._array(f"{name}.mlp.lin1.bias", None))
        hidden = self._linear(self._layer_norm(tokens, f"{name}.norm2", width), f"{name}.mlp.lin1", width, hidden_width)
        mixed = self._linear(graph.node("Gelu", [hidden]), f"{name}.mlp.lin2", hidden_width, width)
        return graph.node("Add", [tokens, mixed])

    def _attention(self, tokens: str, name: str) -> str:
        graph = self._graph
        rows = self._rows
        cols = self._cols
        length = rows * cols
        row_table = self._array(f"{name}.rel_pos_h", None, None)
        head_width = row_table.shape[1]
        col_table = self._array(f"{name}.rel_pos_w", None, head_width)
        heads, remainder = divmod(self._width, head_width)
        if remainder:
            raise InvalidModel(f"heads of {head_width} channels do not divide the {self._width} of {quote(name)}")

        # Queries, keys and values are each (batch x head, token, channel).
        joined = self._linear(tokens, f"{name}.qkv", self._width, 3 * self._width)
        joined = self._transpose(self._reshape(joined, -1, length, 3, heads, head_width), 2, 0, 3, 1, 4)
        joined = self._reshape(joined, 3, -1, length, head_width)
        queries, keys, values = (
            graph.node("Gather", [joined, graph.node("Constant", [], value_int=part)]) for part in range(3)
        )
        scaled = graph.node("Mul", [queries, graph.constant(np.array(head_width**-0.5))])
        scores = graph.node("MatMul", [scaled, self._transpose(keys, 0, 2, 1)])

        # Each query adds one term for the key's row, and one for its column.
        query_grid = self._reshape(queries, -1, rows, cols, head_width)
        row_positions = graph.constant(_relative_positions(row_table, rows))
        col_positions = graph.constant(_relative_positions(col_table, cols))
        by_row = graph.node("Einsum", [query_grid, row_positions], equation="bhwc,hkc->bhwk")
        by_col = graph.node("Einsum", [query_grid, col_positions], equation="bhwc,wkc->bhwk")
        scores = self._reshape(scores, -1, rows, cols, rows, cols)
        scores = graph.node("Add", [scores, graph.node("Unsqueeze", [by_row, self._integers(4)])])
        scores = graph.node("Add", [scores, graph.node("Unsqueeze", [by_col, self._integers(3)])])

        attention = graph.node("Softmax", [self._reshape(scores, -1, length, length)], axis=-1)
        mixed = self._reshape(graph.node("MatMul", [attention, values]), -1, heads, rows, cols, head_width)
        mixed = self._reshape(self._transpose(mixed, 0, 2, 3, 1, 4), -1, rows, cols, self._width)
        return self._linear(mixed, f"{name}.proj", self._width, self._width)

    def _neck(self, features: str) -> tuple[str, int]:
        """Two convolutions, each with a layer norm over its channels. Returns the map and its channels."""
        channels = self._width
        for index, side in ((0, 1), (2, 3)):
            weights = self._array(f"encoder.neck.{index}.weight", None, channels, side, side)
            channels = len(weights)
            features = self._graph.node("Conv", [features, self._graph.constant(weights)], pads=[side // 2] * 4)
            normalized = self._layer_norm(self._transpose(features, 0, 2, 3, 1), f"encoder.neck.{index + 1}", channels)
            features = self._transpose(normalized, 0, 3, 1, 2)
        return features, channels

    def _read_out(self, features: str, channels: int) -> str:
        """Each token gives the maps of all the pixels of its patch."""
        graph = self._graph
        weights = self._array("out.weight", None, channels, 1, 1)
        values = graph.node("Conv", [features, graph.constant(weights), self._constant("out.bias", len(weights))])
        to_pixels = self._array("W2", len(weights), None, *self._patch)
        if to_pixels.shape[1] < 3:
            raise InvalidModel("it is a Cellpose network that does not give two flows and a probability")
        return graph.node("ConvTranspose", [values, graph.constant(to_pixels[:, MAP_ORDER])], strides=self._patch)

    def _linear(self, tokens: str, name: str, in_width: int, out_width: int) -> str:
        graph = self._graph
        matrix = self._array(f"{name}.weight", out_width, in_width).T
        if matrix.size >= large.MIN_LARGE_VALUES:
            self._matrices[name] = matrix
        else:
            graph.constant(matrix, name)
        return graph.node("Add", [graph.node("MatMul", [tokens, name]), self._constant(f"{name}.bias", out_width)])

    def _layer_norm(self, tokens: str, name: str, width: int) -> str:
        gain = self._constant(f"{name}.weight", width)
        offset = self._constant(f"{name}.bias", width)
        return self._graph.node("LayerNormalization", [tokens, gain, offset], axis=-1, epsilon=EPSILON)

    def _reshape(self, source: str, *shape: int) -> str:
        return self._graph.node("Reshape", [source, self._integers(*shape)])

    def _transpose(self, source: str, *axes: int) -> str:
        return self._graph.node("Transpose", [source], perm=axes)

    def _integers(self, *values: int) -> str:
        return self._graph.node("Constant", [], value_ints=values)

    def _constant(self, name: str, *shape: int) -> str:
        return self._graph.constant(self._array(name, *shape))

    def _array(self, name: str, *shape: int | None) -> np.ndarray:
        """A tensor that must have this shape, in which None is any side."""
        values = self._file.array(self._tensors.get(name), name)
        sides = zip(shape, values.shape, strict=False)
        if values.ndim != len(shape) or any(wanted not in (None, side) for wanted, side in sides):
            raise InvalidModel(f"the tensor {quote(name)}, of the shape {values.shape}, does not fit the others")
        return values


def _relative_positions(table: np.ndarray, side: int) -> np.ndarray:
    """The table's vector for each offset along one axis, as (query, key, channel).

    SAM's tables are for other sizes than Cellpose's, and are resized linearly, between their entries' centres.
    """
    offsets = 2 * side - 1
    places = (np.arange(offsets) + 0.5) * len(table) / offsets - 0.5
    resized = np.stack([np.interp(places, np.arange(len(table)), column) for column in table.T], axis=1)
    return resized[np.subtract.outer(np.arange(side), np.arange(side)) + side - 1]
