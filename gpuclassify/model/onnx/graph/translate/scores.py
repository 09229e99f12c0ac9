"""The tensors between attention's two products. They have two axes of tokens, so they are no maps."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpuclassify.model import limits
from gpuclassify.model.onnx.graph.translate.views import Opaque, TensorView
from gpuclassify.model.token_operations import AttentionBias

MAX_RELATIVE_TERMS = 3


@dataclass(frozen=True)
class Relative:
    """Terms for relative positions, as in SAM: each value is a query times one of some constant vectors."""

    queries: TensorView
    """(batch, token, channel)."""
    vectors: np.ndarray
    numbers: tuple[np.ndarray, ...]
    """For each term, the vector at each place of the tensor, which is the same throughout the batch."""
    tokens: np.ndarray
    """The query at each place."""

    def broadcast(self, shape: tuple[int, ...], larger: tuple[int, ...]) -> "Relative":
        """The terms of a tensor of this shape, broadcast to a larger one."""
        batch_axes = np.cumprod(shape).tolist().index(self.queries.shape[0]) + 1
        if len(shape) != len(larger) or shape[:batch_axes] != larger[:batch_axes]:
            raise Opaque
        if math.prod(larger[batch_axes:]) > limits.MAX_MAP_VALUES:
            raise Opaque

        def repeated(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values.reshape(shape[batch_axes:]), larger[batch_axes:]).ravel()

        return replace(self, numbers=tuple(map(repeated, self.numbers)), tokens=repeated(self.tokens))

    def plus(self, other: "Relative | None") -> "Relative":
        if other is None:
            return self
        same_queries = self.queries == other.queries and np.array_equal(self.tokens, other.tokens)
        if not same_queries or len(self.numbers) + len(other.numbers) > MAX_RELATIVE_TERMS:
            raise Opaque
        numbers = (*self.numbers, *(term + len(self.vectors) for term in other.numbers))
        return replace(self, vectors=np.concatenate([self.vectors, other.vectors]), numbers=numbers)


@dataclass(frozen=True)
class Scores:
    """The products of queries and keys, each (..., token, channel), and what has been done to them since."""

    queries: TensorView
    keys: TensorView
    scale: float = 1.0
    bias: AttentionBias | None = None
    """Its `numbers` are flat, over the axes before the tokens."""
    relative: Relative | None = None
    is_softmax: bool = False

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.queries.shape[-2], self.keys.shape[-2]

    def times(self, factor: float) -> "Scores":
        bias = self.bias and self.bias._replace(matrices=self.bias.matrices * factor)
        relative = self.relative and replace(self.relative, vectors=self.relative.vectors * factor)
        return replace(self, scale=self.scale * factor, bias=bias, relative=relative)

    def plus(self, constant: np.ndarray, shape: tuple[int, ...]) -> "Scores":
        """The sum with a bias or a mask, while the scores have this shape."""
        if shape[-2:] != self.matrix_shape or np.broadcast_shapes(shape, constant.shape) != shape:
            raise Opaque
        constant = np.atleast_2d(constant).astype(np.float32)
        matrices = np.broadcast_to(constant, (*constant.shape[:-2], *shape[-2:])).reshape(-1, *shape[-2:])

        # Most windows have the same mask, so only the distinct sums are made.
        firsts: dict[bytes, int] = {}
        numbers = np.array([firsts.setdefault(matrix.tobytes(), number) for number, matrix in enumerate(matrices)])
        numbers = np.broadcast_to(numbers.reshape(constant.shape[:-2]), shape[:-2]).ravel()
        earlier = self.bias or AttentionBias(np.zeros((1, 1, 1), np.float32), 0 * numbers)
        pairs, numbers = np.unique([earlier.numbers, numbers], axis=1, return_inverse=True)
        if pairs.shape[1] * math.prod(self.matrix_shape) > limits.MAX_PARAMETERS:
            raise Opaque
        sums = earlier.matrices[pairs[0]] + matrices[pairs[1]]
        if not np.isfinite(sums.max(2)).all():  # A query with no key has no softmax.
            raise Opaque
        return replace(self, bias=AttentionBias(sums, numbers.ravel()))

    def masked(self, is_kept: np.ndarray, shape: tuple[int, ...]) -> "Scores":
        """The scores with minus infinity where they are not kept."""
        return self.plus(np.where(is_kept, 0, -np.inf), shape)


@dataclass(frozen=True)
class NeverNan:
    """The test of a softmax for NaN, with which PyTorch guards against queries that have every key masked."""


Followed = Scores | Relative | NeverNan
