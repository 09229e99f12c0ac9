"""Convolutions on the CPU: im2col and matrix products, each with its bias and the maxout that follows it."""

import math
import threading
from collections.abc import Iterator
from itertools import islice

import numpy as np

from gpuclassify.engines.cpu.rows import Rows, Sliding, fold
from gpuclassify.model.layers import Conv, Pair

POINTS = (0, 1, -1, 2, -1 / 2, 1 / 2, -2)
"""Where Winograd's method evaluates its polynomials, besides infinity. More would save work and lose digits."""
SMALL_PRODUCT = 64
"""OpenBLAS multiplies matrices of about this side half again as fast as large ones, because it does not pack them."""
CACHED_BYTES = 1 << 20
"""Small products pay only while the weights stay in a core's own cache."""


class _Scratch(threading.local):
    """Each thread's working arrays. Fresh ones cost page faults, and BLAS is faster on whole cache lines."""

    def __init__(self) -> None:
        self.buffers: dict[str, np.ndarray] = {}

    def array(self, name: str, *shape: int) -> np.ndarray:
        size = math.prod(shape)
        if name not in self.buffers or self.buffers[name].size < size:
            spare = np.empty(size + 16, np.float32)
            self.buffers[name] = spare[-spare.ctypes.data % 64 // 4 :]
        return self.buffers[name][:size].reshape(shape)


class Convolution(Sliding):
    """One matrix product for each row of results. A last row of ones in the im2col panel brings a tied bias in."""

    def __init__(self, layer: Conv, pieces: int, dilation: Pair | None) -> None:
        super().__init__(layer, dilation, 0)
        # Piece by piece, so that the maxout compares long runs of memory.
        order = np.arange(len(layer.weights)).reshape(-1, pieces).T.ravel()
        self.outputs, self.pieces, self.scratch = len(order), pieces, _Scratch()
        self.untied = layer.bias[order].swapaxes(0, 1)[..., None] if layer.bias.ndim == 3 else None
        tied = layer.bias[order] if self.untied is None else np.zeros(self.outputs, np.float32)
        self.matrix = np.column_stack([layer.weights[order].transpose(0, 2, 3, 1).reshape(self.outputs, -1), tied])

    def __call__(self, rows: Rows) -> Rows:
        for y, group in enumerate(self.groups(map(self.taps, self.padded(rows)))):
            if y == 0:
                panel = self.scratch.array("panel", self.matrix.shape[1], *group[0].shape[-2:])
                panel[-1] = 1
                targets = panel[:-1].reshape(len(group), *group[0].shape)
                sums = self.scratch.array("sums", self.outputs, *panel.shape[1:])
            for target, taps in zip(targets, group, strict=True):
                target[...] = taps
            np.matmul(self.matrix, panel.reshape(len(panel), -1), out=sums.reshape(self.outputs, -1))
            if self.untied is not None:
                sums += self.untied[y]
            yield fold(np.maximum, sums.reshape(self.pieces, -1, *sums.shape[1:]))


class WinogradConvolution(Convolution):
    """Several rows of results at once, by Winograd's method down the columns. The stride down must be 1.

    `count` rows take count + size - 1 products with one row of a kernel, in place of count x size.
    """

    def __init__(self, layer: Conv, pieces: int, dilation: Pair | None, count: int) -> None:
        super().__init__(layer, pieces, dilation)
        to_results, of_kernel, of_rows = _winograd_matrices(count, layer.size[0])
        self.to_results, self.of_rows = to_results.astype(np.float32), of_rows.astype(np.float32)
        kernels = np.einsum("py,oyk->pok", of_kernel, self.matrix[:, :-1].reshape(self.outputs, layer.size[0], -1))
        biases = np.zeros(kernels.shape[:2])
        biases[POINTS.index(1)] = self.matrix[:, -1]  # Every result takes this product once.
        self.matrix = np.dstack([kernels, biases]).astype(np.float32, order="C")
        self.small = self.matrix.nbytes <= CACHED_BYTES
        parts = self.outputs // SMALL_PRODUCT if self.small and self.outputs % SMALL_PRODUCT == 0 else 1
        self.matrix = self.matrix.reshape(len(kernels), parts, -1, self.matrix.shape[-1])

    def __call__(self, rows: Rows) -> Rows:
        points, gap = len(self.of_rows), self.dilation[0]
        for top, band in self.bands(rows):
            stack, mixed = (self.scratch.array(name, points, *band[0].shape) for name in ("stack", "mixed"))
            taps = self.taps(mixed)
            shape = len(band) - self.span[0] + 1, self.outputs // self.pieces, *taps.shape[-2:]
            results = np.empty(shape, np.float32)
            for phase in range(min(gap, len(results))):
                members = band[phase::gap]
                np.stack(members, out=stack[: len(members)])
                stack[len(members) :] = 0
                np.matmul(self.of_rows, stack.reshape(points, -1), out=mixed.reshape(points, -1))
                self.multiply(taps, results[phase::gap], top)
            yield from results

    def multiply(self, taps: np.ndarray, results: np.ndarray, top: int) -> None:
        """Fill some rows of results from the transformed rows, a few columns at a time."""
        (count, points), (cols, windows) = self.to_results.shape, taps.shape[-2:]
        step = min(max(SMALL_PRODUCT // windows, 1), cols) if self.small else cols
        panel = self.scratch.array("panel", points, 1, self.matrix.shape[-1], step * windows)
        panel[:, :, -1] = 1
        target = panel[:, 0, :-1].reshape(*taps.shape[:-2], step, windows)
        products = self.scratch.array("products", *self.matrix.shape[:-1], step * windows)
        sums = self.scratch.array("sums", count, self.outputs, step, windows)[: len(results)]
        pieces = list(sums.reshape(len(sums), self.pieces, -1, step, windows).swapaxes(0, 1))
        for x in (*range(0, cols - step, step), cols - step):  # The last step overlaps the one before.
            target[...] = taps[..., x : x + step, :]
            np.matmul(self.matrix, panel, out=products)
            np.matmul(self.to_results[: len(sums)], products.reshape(points, -1), out=sums.reshape(len(sums), -1))
            if self.untied is not None:
                sums += self.untied[top : top + len(sums), :, x : x + step]
            results[:, :, x : x + step] = fold(np.maximum, pieces)

    def bands(self, rows: Rows) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Overlapping runs of rows, each with its first one's number. The last may be short."""
        source, height = iter(self.padded(rows)), len(self.to_results) * self.dilation[0]
        top, band = 0, list(islice(source, self.span[0] - 1))
        while fresh := list(islice(source, height)):
            band = band[height if top else 0 :] + fresh
            yield top, band
            top += height


def _winograd_matrices(count: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B such that A @ (G @ kernel * B @ values) is `count` results of a correlation with `size` taps."""
    points = np.array(POINTS[: count + size - 2], np.float64)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Scaled like this, B holds short binary fractions, which float32 stores exactly.
    scales = np.array([np.prod(point - points[points != point]) for point in points] + [1])[:, None]
    of_rows = np.linalg.inv(evaluation(count + size - 1)).T * scales
    return evaluation(count).T, evaluation(size) / scales, of_rows.round(9)
