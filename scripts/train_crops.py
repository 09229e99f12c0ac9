"""Random, augmented crops for `train.py`. All of it runs on the training device, many crops at a time."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from train_examples import Example


class Crops:
    """Holds the training images, and draws crops of them that are turned, mirrored, zoomed and shaded.

    An image is drawn in proportion to the square root of its area: neither one large image nor several small ones
    of one specimen then outvote the rest.
    """

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        images, labels = zip(*examples, strict=True)
        # End to end in one tensor, so that a single gather serves images of any sizes.
        self.pixels = torch.from_numpy(np.concatenate([image.ravel() for image in images])).to(device)
        self.labels = torch.from_numpy(np.concatenate([label.ravel() for label in labels])).to(device)
        self.shapes = torch.tensor([image.shape for image in images], device=device)
        sizes = self.shapes.prod(1)
        self.starts = sizes.cumsum(0) - sizes
        self.shares = sizes.sqrt()

    def draw(self, count: int, side: int, zoom: float, strength: float) -> tuple[Tensor, Tensor]:
        """Pixels (crop, 1, y, x) in 0..1 and their classes (crop, y, x)."""
        chosen = torch.multinomial(self.shares, count, replacement=True)[:, None, None]
        rows, cols = self.shapes[chosen].unbind(-1)
        y, x = _grid(rows, cols, side, zoom)

        def place(row: Tensor, col: Tensor) -> Tensor:
            return self.starts[chosen] + _mirror(row.long(), rows) * cols + _mirror(col.long(), cols)

        top, left = y.floor(), x.floor()
        upper = torch.lerp(self.pixels[place(top, left)], self.pixels[place(top, left + 1)], x - left)
        lower = torch.lerp(self.pixels[place(top + 1, left)], self.pixels[place(top + 1, left + 1)], x - left)
        pixels = torch.lerp(upper, lower, y - top)[:, None]
        labels = self.labels[place(y.round(), x.round())].long()
        return _shade(pixels, strength), labels


def _mirror(index: Tensor, size: Tensor) -> Tensor:
    """Fold positions outside an image into it, as `--border mirror` does."""
    index = index % (2 * size)
    return torch.minimum(index, 2 * size - 1 - index)


def _uniform(like: Tensor, low: float, high: float) -> Tensor:
    """One random number for each crop, shaped to broadcast over it."""
    return torch.empty(len(like), *[1] * (like.ndim - 1), device=like.device).uniform_(low, high)


def _grid(rows: Tensor, cols: Tensor, side: int, zoom: float) -> tuple[Tensor, Tensor]:
    """Where in its image each pixel of each crop lies."""
    steps = torch.arange(side, device=rows.device) - (side - 1) / 2
    scale = _uniform(rows, -math.log(zoom), math.log(zoom)).exp()
    aspect = _uniform(rows, -0.15, 0.15).exp()
    flip = torch.where(_uniform(rows, -1, 1) < 0, -1, 1)
    down, across = steps[:, None] * scale * aspect, steps * scale / aspect * flip
    angle = _uniform(rows, 0, 2 * math.pi)
    y = _uniform(rows, 0, 1) * rows + down * angle.cos() - across * angle.sin()
    x = _uniform(rows, 0, 1) * cols + down * angle.sin() + across * angle.cos()
    return y, x


def _blur(pixels: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian of its own width for each crop, as two products with a banded matrix."""
    steps = torch.arange(pixels.shape[-1], device=pixels.device)
    band = torch.softmax(-0.5 * ((steps[:, None] - steps) / sigma) ** 2, -1)
    return band @ pixels @ band.mT


def _noise(like: Tensor, grain: int) -> Tensor:
    """Smooth noise with features about `grain` pixels wide."""
    side = like.shape[-1]
    coarse = torch.randn(len(like), 1, side // grain + 2, side // grain + 2, device=like.device)
    return functional.interpolate(coarse, (side, side), mode="bilinear")


def _shade(pixels: Tensor, strength: float) -> Tensor:
    """Imitate other microscopes and stains. Squared amounts leave most crops close to the original."""

    def either_way(limit: float) -> Tensor:
        return _uniform(pixels, -limit, limit) * strength

    def up_to(limit: float) -> Tensor:
        return _uniform(pixels, 0, 1) ** 2 * limit * strength

    soft = _blur(pixels, _uniform(pixels, 0.5, 1.6))
    pixels = torch.lerp(pixels, soft, either_way(1).clamp(max=1))  # A negative weight sharpens.
    pixels = pixels.clamp(0, 1) ** either_way(0.5).exp()
    mean = pixels.mean((2, 3), keepdim=True)
    contrast = (either_way(0.35) - 0.1 * strength + up_to(0.25) * _noise(pixels, 32)).exp()
    pixels = (pixels - mean) * contrast + mean + either_way(0.12)
    for grain, amount in ((1, 0.08), (2, 0.08), (5, 0.07), (12, 0.06), (40, 0.1)):
        pixels = pixels + up_to(amount) * _noise(pixels, grain)
    return pixels.clamp(0, 1)
