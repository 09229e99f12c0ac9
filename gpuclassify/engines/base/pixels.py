"""The steps before and after the network, in NumPy. `kernels/pixels.cu` does the same on a GPU."""

import time
from abc import abstractmethod

import numpy as np

from gpuclassify.box import Box, Halo, triple
from gpuclassify.engines.base.interface import Engine, Pass, Request, Result, Tile
from gpuclassify.model.normalization import Scaling, between, percentile_ranks

NOT_FINITE = "the network's values overflow float32; scale the pixels with --normalize"


def measure(pixels: np.ndarray) -> tuple[float, float]:
    """The two percentiles of these pixels, all channels together, counting finite ones alone."""
    values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels.ravel()
    if not values.size:
        return 0.0, 0.0
    ranks = list(percentile_ranks(values.size))
    low, high = np.partition(values, ranks)[ranks]
    return float(low), float(high)


def stretch(pixels: np.ndarray, scaling: Scaling) -> np.ndarray:
    """The network's input, in float32, for pixels whose first axis is the channel."""
    offset, scale, least, most = np.reshape(np.transpose(scaling), (4, -1, *[1] * (pixels.ndim - 1)))
    with np.errstate(all="ignore"):
        values = pixels - offset
        values /= scale
        return np.nan_to_num(np.clip(values, least, most, out=values).astype(np.float32), False, posinf=0, neginf=0)


def prepare(image: np.ndarray, box: Box, one: Pass) -> np.ndarray:
    """A pass's input, from an image that lies at `box`."""
    widths = np.maximum([np.subtract(box.start, one.source.start), np.subtract(one.source.stop, box.stop)], 0)
    padded = np.pad(image, [(0, 0), *widths.T], "symmetric")
    return np.ascontiguousarray(one.view.turn(padded[:, *one.source.within(box.grow(Halo(*map(triple, widths))))]))


def label_type(classes: int) -> np.dtype:
    return np.dtype(np.uint8 if classes <= 256 else np.uint16)


def quantise(probabilities: np.ndarray, dtype: str) -> np.ndarray:
    """Float32 probabilities in the type that is stored."""
    if dtype == "float32":
        return probabilities
    return np.rint(probabilities * np.float32(np.iinfo(dtype).max)).astype(dtype)


def encode(probabilities: np.ndarray, request: Request) -> tuple[np.ndarray, np.ndarray | None]:
    """The requested classes and labels, from the float32 probabilities of all classes."""
    chosen = quantise(probabilities[list(request.classes)], request.dtype)
    if not request.labels:
        return chosen, None
    threshold = request.threshold
    labels = probabilities.argmax(0) if threshold is None else probabilities[1] >= np.float32(threshold)
    return chosen, labels.astype(label_type(len(probabilities)))


class HostEngine(Engine):
    """An engine on the CPU."""

    @abstractmethod
    def evaluate(self, image: np.ndarray) -> np.ndarray:
        """Float32 (class, y, x) for every whole window of a normalised float32 (channel, y, x)."""

    def run(self, tile: Tile, request: Request) -> Result:
        start = time.perf_counter()
        scaling = tile.scaling or between(*measure(tile.pixels))
        image, ready = stretch(tile.pixels, scaling), time.perf_counter()
        total = np.zeros((self.model.classes, *tile.results.shape), np.float32)
        for (one,) in tile.votes:
            turned = one.view.turn(total)
            turned += self.evaluate(prepare(image, tile.box, one)[:, 0])[:, None]
        total /= len(tile.votes)
        probabilities, labels = encode(total, request)
        seconds = {"normalise": ready - start, "classify": time.perf_counter() - ready}
        return Result(probabilities, labels, scaling, seconds)
