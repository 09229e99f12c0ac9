"""The steps before and after the network, in NumPy. `kernels/pixels.cu` does the same on a GPU."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from gpuclassify.box import Box, Halo, triple
from gpuclassify.engines.base.interface import Engine, Pass, Request, Result, Taps, Tile, Vote
from gpuclassify.errors import GpuClassifyError
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.model.graph.network import GraphModel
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


def resample(array: np.ndarray, axes: Sequence[Taps | None]) -> np.ndarray:
    """Float32 (channel, z, y, x), resampled along z, then y, then x. Taps are added in their order."""
    for axis, taps in enumerate(axes, 1):
        if taps is not None:
            total = np.zeros((*array.shape[:axis], len(taps.indices), *array.shape[axis + 1 :]), np.float32)
            for indices, weights in zip(taps.indices.T, taps.weights.T.astype(np.float32), strict=True):
                part = array.take(indices, axis)
                part *= weights.reshape(-1, *[1] * (3 - axis))
                total += part
            array = total
    return array


def prepare(image: np.ndarray, box: Box, one: Pass, inside: Box | None = None) -> np.ndarray:
    """A pass's input, from an image that lies at `box`. Outside `inside` it is 0."""
    real = one.source.intersect(inside or one.source)
    if real == real.intersect(box):
        seen = image[:, *real.within(box)]
    else:
        widths = np.maximum([np.subtract(box.start, real.start), np.subtract(real.stop, box.stop)], 0)
        seen = np.pad(image, [(0, 0), *widths.T], "symmetric")[:, *real.within(box.grow(Halo(*map(triple, widths))))]
    if real != one.source:
        seen, given = np.zeros((len(image), *one.source.shape), image.dtype), seen
        seen[:, *real.within(one.source)] = given
    return np.ascontiguousarray(one.view.turn(seen))


def activate(scores: np.ndarray, activation: str) -> np.ndarray:
    """The bands that an activation makes of float32 scores, which it overwrites. One sigmoid gives 1 - p and p."""
    with np.errstate(over="ignore", under="ignore"):
        if activation == "softmax":
            scores -= scores.max(0)
            np.exp(scores, out=scores)
            scores /= sum(scores[1:], scores[0])
        elif activation == "sigmoid":
            scores = np.concatenate([scores, -scores]) if len(scores) == 1 else np.negative(scores, out=scores)
            np.exp(scores, out=scores)
            scores += 1
            np.reciprocal(scores, out=scores)
    return scores


def label_type(classes: int) -> np.dtype:
    return np.dtype(np.uint8 if classes <= 256 else np.uint16)


def quantise(probabilities: np.ndarray, dtype: str) -> np.ndarray:
    """Float32 probabilities in the type that is stored."""
    if dtype == "float32":
        return probabilities
    return np.rint(probabilities * np.float32(np.iinfo(dtype).max)).astype(dtype)


def is_independent(model: AnyModel) -> bool:
    """Whether its bands are several sigmoids, of which a pixel may have any number."""
    return isinstance(model, GraphModel) and model.activation == "sigmoid" and model.scores > 1


def region_labels(model: AnyModel) -> tuple[int, ...]:
    return model.region_labels if isinstance(model, GraphModel) and model.activation == "sigmoid" else ()


def label(probabilities: np.ndarray, threshold: float | None, model: AnyModel) -> np.ndarray:
    """(band, z, y, x), from the float32 probabilities of all classes."""
    least = np.float32(0.5 if threshold is None else threshold)
    if regions := region_labels(model):
        labels = np.zeros(probabilities.shape[1:], label_type(max(regions) + 1))
        for number, share in zip(regions, probabilities[-len(regions) :], strict=True):
            labels[share > least] = number
        return labels[None]
    if is_independent(model):
        return (probabilities >= least).astype(np.uint8)
    labels = probabilities.argmax(0) if threshold is None else probabilities[1] >= least
    return labels.astype(label_type(len(probabilities)))[None]


def encode(probabilities: np.ndarray, request: Request, model: AnyModel) -> tuple[np.ndarray, np.ndarray | None]:
    """The requested classes and labels, from the float32 probabilities of all classes."""
    is_all = request.classes == tuple(range(len(probabilities)))
    chosen = quantise(probabilities if is_all else probabilities[list(request.classes)], request.dtype)
    return chosen, label(probabilities, request.threshold, model) if request.labels else None


class HostEngine(Engine):
    """An engine on the CPU: the four stages in NumPy, around `scores`."""

    activated = False
    """Whether `scores` gives probabilities already."""

    @abstractmethod
    def scores(self, image: np.ndarray, step: int) -> np.ndarray:
        """Float32 (score, z, y, x), before the activation, for a prepared float32 (channel, z, y, x). Thread-safe.

        A patch model answers for every `step`-th whole window, from the first. The caller may overwrite the result.
        """

    def run(self, tile: Tile, request: Request) -> Result:
        start = time.perf_counter()
        scaling = tile.scaling or between(*measure(tile.pixels))
        image = stretch(tile.pixels, scaling)
        if way := tile.resampling:
            image = resample(image, way.inward)
            if way.limits is not None:
                np.clip(image, *np.moveaxis(way.limits, 2, 0)[..., None, None], out=image)
        ready = time.perf_counter()
        total = self._vote(image, tile, tile.votes[0])
        for vote in tile.votes[1:]:
            total += self._vote(image, tile, vote)
        if len(tile.votes) > 1:
            total /= len(tile.votes)
        probabilities, labels = encode(total, request, self.model)
        seconds = {"normalise": ready - start, "classify": time.perf_counter() - ready}
        return Result(probabilities, labels, scaling, seconds)

    def _vote(self, image: np.ndarray, tile: Tile, vote: Vote) -> np.ndarray:
        """One vote's probabilities for the tile's results."""
        way = tile.resampling
        box, results = (way.image, way.scores) if way else (tile.box, tile.results)
        maps = (one.view.turn_back(self.scores(prepare(image, box, one, tile.inside), tile.step)) for one in vote)
        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            scores = _blend(maps, vote, tile.weights, results)
            if self.activated and not way:
                return scores
            if self.activated:  # Logarithms serve as scores, since softmax ignores what a pixel's have in common.
                scores = np.log(np.maximum(scores, np.finfo(np.float32).smallest_subnormal))
            scores = resample(scores, way.outward) if way else scores
        if not np.isfinite(scores).all():
            raise GpuClassifyError(NOT_FINITE)
        return activate(scores, self.model.activation)


def _blend(maps: Iterator[np.ndarray], vote: Vote, weights: tuple[np.ndarray, ...] | None, results: Box) -> np.ndarray:
    """The weighted mean, over `results`, of maps that lie at their passes' targets."""
    if len(vote) == 1 and weights is None:
        return np.ascontiguousarray(next(maps)[:, *results.within(vote[0].target)])
    weight = np.float32(1) if weights is None else reduce(np.multiply.outer, weights).astype(np.float32)
    total, shares = np.empty(0, np.float32), np.zeros(results.shape, np.float32)
    for scores, one in zip(maps, vote, strict=True):
        if not total.size:
            total = np.zeros((len(scores), *results.shape), np.float32)
        target, kept = one.target, results.intersect(one.kept or one.target)
        share = np.broadcast_to(weight, target.shape)[kept.within(target)]
        total[:, *kept.within(results)] += scores[:, *kept.within(target)] * share
        shares[kept.within(results)] += share
    total /= shares
    return total
