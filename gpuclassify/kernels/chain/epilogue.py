"""The layers between two convolutions, grouped into what one kernel can do in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuclassify.kernels.source import activation
from gpuclassify.model.layers import Activation, ConvLayer, Layer, MaxoutLayer, PoolLayer

NO_POOL = PoolLayer("max", (1, 1), (1, 1))


@dataclass(frozen=True, eq=False)
class Epilogue:
    """What follows a convolution: bias, activations, maxout, pool and activations, in that order."""

    bias: np.ndarray | None = None
    before: tuple[Activation, ...] = ()
    """The activations before the maxout."""
    pieces: int = 1
    """The channels of which the maxout takes the largest. 1 is no maxout."""
    pool: PoolLayer = NO_POOL
    after: tuple[Activation, ...] = ()
    """Activations that never decrease, so they may move to either side of a maximum."""

    @property
    def pools(self) -> bool:
        return self.pool is not NO_POOL

    @property
    def empty(self) -> bool:
        return self.bias is None and self.pieces == 1 and not (self.before or self.pools or self.after)

    @property
    def functions(self) -> str:
        """The source of the device functions `before` and `after`."""
        return activation("before", self.before) + activation("after", self.after)

    @property
    def constants(self) -> dict[str, int]:
        """The parameters of epilogue.cuh."""
        pool = self.pool
        sizes = {"PIECES": self.pieces, "POOL_H": pool.size[0], "POOL_W": pool.size[1]}
        untied = self.bias is not None and self.bias.ndim == 3
        kinds = {"MEAN": pool.kind == "mean", "COUNT_PADDING": pool.count_padding, "UNTIED": untied}
        return slide_constants(pool) | sizes | kinds

    def peel(self) -> tuple["Epilogue", "Epilogue"]:
        """The part that a convolution can do on its accumulators, which hold two pieces of a unit, and the rest."""
        pieces = 2 - self.pieces % 2
        is_mean = self.pool.kind == "mean"  # Activations may move ahead of a maximum, but not of a mean.
        early = () if is_mean else self.after
        late = self.after if is_mean else ()
        fused = Epilogue(None, self.before, pieces, after=early)
        return fused, Epilogue(None, (), self.pieces // pieces, self.pool, late)


def slide_constants(layer: ConvLayer | PoolLayer) -> dict[str, int]:
    """The kernel parameters for a layer's stride and padding."""
    stride_y, stride_x = layer.stride
    top, _, left, _ = layer.padding
    return {"SY": stride_y, "SX": stride_x, "PAD_TOP": top, "PAD_LEFT": left, "PADDED": any(layer.padding)}


def conv_constants(conv: ConvLayer) -> dict[str, int]:
    return slide_constants(conv) | {"KH": conv.size[0], "KW": conv.size[1], "UNTIED": conv.bias.ndim == 3}


def _absorb(epilogue: Epilogue, layer: Layer) -> Epilogue | None:
    """The epilogue that also does this layer, if there is one."""
    if isinstance(layer, Activation):
        if layer.never_decreases:
            return replace(epilogue, after=(*epilogue.after, layer))
        if epilogue.pieces > 1 or epilogue.pools:
            return None
        return replace(epilogue, before=(*epilogue.before, *epilogue.after, layer), after=())
    if isinstance(layer, MaxoutLayer):
        return replace(epilogue, pieces=epilogue.pieces * layer.pieces) if epilogue.pool.kind == "max" else None
    assert isinstance(layer, PoolLayer)
    if epilogue.pools:
        return None
    if layer.kind == "mean":
        return replace(epilogue, before=(*epilogue.before, *epilogue.after), pool=layer, after=())
    return replace(epilogue, pool=layer)


def group_epilogues(layers: Sequence[Layer]) -> list[Epilogue]:
    """One or more epilogues that together do these layers, none of which is a convolution."""
    epilogues = [Epilogue()]
    for layer in layers:
        longer = _absorb(epilogues[-1], layer)
        if longer:
            epilogues[-1] = longer
        else:
            alone = _absorb(Epilogue(), layer)
            assert alone, "an empty epilogue takes any layer"
            epilogues.append(alone)
    return epilogues
