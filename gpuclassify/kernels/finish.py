"""The layers between two convolutions, grouped into what one kernel can do in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuclassify.kernels.source import activation
from gpuclassify.model.layers import Activation, Conv, Layer, Maxout, Pool

NO_POOL = Pool("max", (1, 1), (1, 1))


@dataclass(frozen=True, eq=False)
class Finish:
    """Bias, activations, maxout, pool and activations, in that order."""

    bias: np.ndarray | None = None
    before: tuple[Activation, ...] = ()
    pieces: int = 1
    pool: Pool = NO_POOL
    after: tuple[Activation, ...] = ()
    """These never decrease, so they may move to either side of a maximum."""

    @property
    def pools(self) -> bool:
        return self.pool is not NO_POOL

    @property
    def empty(self) -> bool:
        return self.bias is None and self.pieces == 1 and not (self.before or self.pools or self.after)

    @property
    def functions(self) -> str:
        return activation("before", self.before) + activation("after", self.after)

    @property
    def constants(self) -> dict[str, int]:
        """For finish.cuh."""
        pool = self.pool
        sizes = {"PIECES": self.pieces, "POOL_H": pool.size[0], "POOL_W": pool.size[1]}
        untied = self.bias is not None and self.bias.ndim == 3
        kinds = {"MEAN": pool.kind == "mean", "COUNT_PADDING": pool.count_padding, "UNTIED": untied}
        return slide_constants(pool) | sizes | kinds

    def peel(self) -> tuple["Finish", "Finish"]:
        """The part that a convolution can do on its sums, which hold two pieces of a unit, and the rest."""
        pieces = 2 - self.pieces % 2
        early, late = ((), self.after) if self.pool.kind == "mean" else (self.after, ())
        return Finish(None, self.before, pieces, after=early), Finish(None, (), self.pieces // pieces, self.pool, late)


def slide_constants(layer: Conv | Pool) -> dict[str, int]:
    (sy, sx), padding = layer.stride, layer.padding
    return {"SY": sy, "SX": sx, "PAD_TOP": padding[0], "PAD_LEFT": padding[2], "PADDED": any(padding)}


def conv_constants(conv: Conv) -> dict[str, int]:
    return slide_constants(conv) | {"KH": conv.size[0], "KW": conv.size[1], "UNTIED": conv.bias.ndim == 3}


def _never_decreases(layer: Activation) -> bool:
    if layer.kind in ("relu", "hard_sigmoid", "elu"):
        return layer.alpha >= 0 and (layer.kind != "elu" or layer.beta >= 0)
    return layer.kind in ("clip", "tanh", "sigmoid", "softplus")


def _absorb(finish: Finish, layer: Layer) -> Finish | None:
    """The finish that also does this layer, if there is one."""
    untouched = finish.pieces == 1 and not finish.pools
    if isinstance(layer, Activation):
        if _never_decreases(layer):
            return replace(finish, after=(*finish.after, layer))
        return replace(finish, before=(*finish.before, *finish.after, layer), after=()) if untouched else None
    if isinstance(layer, Maxout):
        return replace(finish, pieces=finish.pieces * layer.pieces) if finish.pool.kind == "max" else None
    assert isinstance(layer, Pool)
    if finish.pools:
        return None
    if layer.kind == "mean":
        return replace(finish, before=(*finish.before, *finish.after), pool=layer, after=())
    return replace(finish, pool=layer)


def group_finishes(layers: Sequence[Layer]) -> list[Finish]:
    """At least one finish. Together they do these layers, none of which is a convolution."""
    finishes = [Finish()]
    for layer in layers:
        if _absorb(finishes[-1], layer) is None:
            finishes.append(Finish())
        finishes[-1] = _absorb(finishes[-1], layer) or finishes[-1]
    return finishes
