"""What a PyTorch expert would write in place of each GPU engine: compiled, channels last, sharing what is exact.

Each peer takes rows of a padded image and returns class 0 for their whole windows.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from gpuclassify.model.chain import Chain
from gpuclassify.model.layers import ConvLayer, MaxoutLayer, PoolLayer

Peer = Callable[[Tensor], Tensor]
LAYOUT = torch.channels_last


def _tensors(conv: ConvLayer, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    weights, bias = (torch.from_numpy(array).to("cuda", dtype) for array in (conv.weights, conv.bias))
    return weights.contiguous(memory_format=LAYOUT), bias if bias.ndim == 1 else bias.permute(1, 2, 0).contiguous()


def _maxout_blocks(chain: Chain) -> Iterator[tuple[ConvLayer, int, PoolLayer]]:
    for start in range(0, len(chain.layers) - 2, 3):
        conv, maxout, pool = chain.layers[start : start + 3]
        assert isinstance(conv, ConvLayer) and isinstance(maxout, MaxoutLayer) and isinstance(pool, PoolLayer)
        yield conv, maxout.pieces, pool


def _convs(chain: Chain) -> list[ConvLayer]:
    return [layer for layer in chain.layers if isinstance(layer, ConvLayer)]


def _finish(sums: Tensor, pieces: int, pool: PoolLayer) -> Tensor:
    """Maxout and pool, from (window, y, x, channel) to channels-last (window, channel, y, x)."""
    windows, rows, cols, channels = sums.shape
    if pool.size == pool.stride and not any(pool.padding):
        pool_rows, pool_cols = pool.size
        units = channels // pieces
        groups = sums.reshape(windows, rows // pool_rows, pool_rows, cols // pool_cols, pool_cols, units, pieces)
        return groups.amax((2, 4, 6)).permute(0, 3, 1, 2)
    maps = sums.unflatten(3, (-1, pieces)).amax(4).permute(0, 3, 1, 2)
    return functional.max_pool2d(maps, pool.size, pool.stride, ceil_mode=True)


def per_window(chain: Chain, dtype: torch.dtype) -> Peer:
    """The peer for maxout networks with untied biases. The first convolution is shared."""
    blocks = [(*_tensors(conv, dtype), conv.padding[0], pieces, pool) for conv, pieces, pool in _maxout_blocks(chain)]
    head, head_bias = _tensors(_convs(chain)[-1], torch.float32)
    head = head.permute(2, 3, 1, 0).flatten(0, 2).contiguous()

    def run(rows: Tensor) -> Tensor:
        weights, bias, _, pieces, pool = blocks[0]
        shared = functional.conv2d(rows.to(dtype)[None, None], weights)[0].permute(1, 2, 0).contiguous()
        sums = shared.unfold(0, bias.shape[0], 1).unfold(1, bias.shape[1], 1).permute(0, 1, 3, 4, 2) + bias
        maps = _finish(sums.flatten(0, 1), pieces, pool)
        for weights, bias, padding, pieces, pool in blocks[1:]:
            sums = functional.conv2d(maps, weights, padding=padding).permute(0, 2, 3, 1) + bias
            maps = _finish(sums, pieces, pool)
        features = maps.permute(0, 2, 3, 1).flatten(1).float()
        return (features @ head + head_bias).softmax(1)[:, 0]

    return run


def dilated(chain: Chain, dtype: torch.dtype) -> Peer:
    """The peer for maxout networks with tied biases and 2 x 2 pools."""
    blocks = [(*_tensors(conv, dtype), pieces) for conv, pieces, _ in _maxout_blocks(chain)]
    head = _tensors(_convs(chain)[-1], dtype)

    def run(rows: Tensor) -> Tensor:
        maps = rows.to(dtype)[None, None]
        gap = 1
        for weights, bias, pieces in blocks:
            sums = functional.conv2d(maps, weights, bias, dilation=gap).permute(0, 2, 3, 1)
            maps = sums.unflatten(3, (-1, pieces)).amax(4).permute(0, 3, 1, 2)
            maps = torch.maximum(maps[..., gap:, :], maps[..., :-gap, :])
            maps = torch.maximum(maps[..., gap:], maps[..., :-gap])
            gap = 2 * gap
        return functional.conv2d(maps, *head, dilation=gap).float().softmax(1)[0, 0].flatten()

    return run


def connected(chain: Chain, dtype: torch.dtype, compiled: Callable[[Peer], Peer]) -> Peer:
    """The peer for fully connected rectifier networks. Sizes are padded for tensor cores, and cuBLAS rectifies."""
    layers = []
    for conv in _convs(chain):
        weights, bias = _tensors(conv, dtype)
        more = -len(weights) % (64 if len(weights) > 64 else 8)
        weights = functional.pad(weights.flatten(1), (0, -weights[0].numel() % 64, 0, more))
        layers.append((functional.pad(bias, (0, more)), weights.contiguous().T))

    @compiled
    def gather(rows: Tensor) -> Tensor:
        windows = rows.to(dtype).unfold(0, chain.window[0], 1).unfold(1, chain.window[1], 1).flatten(2).flatten(0, 1)
        return functional.pad(windows, (0, -windows.shape[1] % 64))

    def run(rows: Tensor) -> Tensor:
        values = gather(rows)
        for bias, weights in layers[:-1]:
            values = torch._addmm_activation(bias, values, weights)
        bias, weights = layers[-1]
        scores = torch.addmm(bias, values, weights)[:, : chain.shapes[-1].channels]
        return scores.float().softmax(1)[:, 0]

    return run
