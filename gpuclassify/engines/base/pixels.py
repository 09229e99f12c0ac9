"""The steps before and after the network, in NumPy. `kernels/pixels.cu` does the same on a GPU."""

import time
from abc import abstractmethod

import numpy as np

from gpuclassify.engines.base.interface import Engine, Request, Result, Tile
from gpuclassify.model.normalization import Normalization, percentile_ranks

NOT_FINITE = "the network's values overflow float32; scale the pixels with --normalize"


def measure(pixels: np.ndarray, normalization: Normalization) -> Normalization:
    """Turn `percentile` into the range of these pixels, all channels together, counting finite ones alone."""
    if normalization.kind != "percentile":
        return normalization
    values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels.ravel()
    if not values.size:
        return Normalization("range", 0.0, 0.0)
    ranks = list(percentile_ranks(values.size))
    low, high = np.partition(values, ranks)[ranks]
    return Normalization("range", float(low), float(high))


def stretch(pixels: np.ndarray, normalization: Normalization) -> np.ndarray:
    """The network's input, in float32, under a `range` or `none`.

    NaN becomes 0. Infinities clip to the range, or become 0 if there is none. An empty range is a step.
    """
    low, high = normalization.low, normalization.high
    with np.errstate(over="ignore", invalid="ignore"):
        if normalization.kind == "none":
            return np.nan_to_num(pixels.astype(np.float32), copy=False, posinf=0, neginf=0)
        if low == high:
            return (pixels > np.float64(low)).astype(np.float32)
        values = pixels.astype(np.float64)
        values -= low
        values /= high - low
    return np.nan_to_num(np.clip(values, 0, 1, out=values).astype(np.float32), copy=False)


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
        normalization = measure(tile.pixels, tile.normalization)
        widths = ((0, 0), tile.mirror[:2], tile.mirror[2:])
        image = np.pad(stretch(tile.pixels, normalization), widths, "symmetric")
        ready = time.perf_counter()
        probabilities, labels = encode(self.evaluate(image), request)
        seconds = {"normalise": ready - start, "classify": time.perf_counter() - ready}
        return Result(probabilities, labels, normalization, seconds)
