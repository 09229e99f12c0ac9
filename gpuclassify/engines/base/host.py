"""The four stages of an engine on the CPU, around its network."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from functools import reduce

import numpy as np

from gpuclassify.box import Box
from gpuclassify.engines.base.decoders.decode import decode
from gpuclassify.engines.base.interface import Engine, Pass, PassGroup, Request, Result, Tile
from gpuclassify.engines.base.pixels import NOT_FINITE, activate, encode, measure, prepare, resample, stretch
from gpuclassify.errors import GpuClassifyError
from gpuclassify.model.normalization import between


class HostEngine(Engine):
    """An engine on the CPU: the four stages in NumPy, around `scores`."""

    @abstractmethod
    def scores(self, image: np.ndarray, step: int) -> np.ndarray:
        """Float32 (score, z, y, x), before the activation, for a prepared float32 (channel, z, y, x). Thread-safe.

        A patch model answers for every `step`-th whole window, from the first. The caller may overwrite the result.
        """

    def run(self, tile: Tile, request: Request) -> Result:
        start = time.perf_counter()
        scaling = tile.scaling or between(*measure(tile.pixels))
        image = stretch(tile.pixels, scaling)
        if resampling := tile.resampling:
            image = resample(image, resampling.inward)
            if resampling.limits is not None:
                low, high = np.moveaxis(resampling.limits, -1, 0)
                np.clip(image, low, high, out=image)
        prepared = time.perf_counter()

        search = request.search
        reads = search.decoder.reads if search else None
        maps = self._maps(image, tile, tile.pass_groups[0])
        if reads == "resampled maps":
            maps = _at_results(maps, tile)
        arrays = {"seeds": decode(maps, search)} if search and reads != "probabilities" else {}

        total = self._probabilities(maps, tile, is_resampled=reads == "resampled maps")
        for pass_group in tile.pass_groups[1:]:
            total += self._probabilities(self._maps(image, tile, pass_group), tile)
        if len(tile.pass_groups) > 1:
            total /= len(tile.pass_groups)
        if search and reads == "probabilities":
            arrays["seeds"] = decode(total, search)
        arrays |= encode(total, request, self.model)

        seconds = {"normalise": prepared - start, "classify": time.perf_counter() - prepared}
        return Result(arrays, scaling, seconds)

    def _probabilities(self, maps: np.ndarray, tile: Tile, is_resampled: bool = False) -> np.ndarray:
        scores = maps[: self.model.head.scores]
        return activate(scores if is_resampled else _at_results(scores, tile), self.model.activation)

    def _maps(self, image: np.ndarray, tile: Tile, pass_group: PassGroup) -> np.ndarray:
        """What the network gives in one pass group, on its own pixels."""
        resampling = tile.resampling
        image_box = resampling.image if resampling else tile.box
        scores_box = resampling.scores if resampling else tile.results

        def run_pass(network_pass: Pass) -> np.ndarray:
            network_input = prepare(image, image_box, network_pass, tile.inside)
            return network_pass.view.turn_back(self.scores(network_input, tile.step))

        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            scores = _blend(map(run_pass, pass_group), pass_group, tile.weights, scores_box)
        if not np.isfinite(scores).all():
            raise GpuClassifyError(NOT_FINITE)
        return scores


def _at_results(maps: np.ndarray, tile: Tile) -> np.ndarray:
    """The network's maps, resampled to the tile's results."""
    with np.errstate(under="ignore"):
        return resample(maps, tile.resampling.outward) if tile.resampling else maps


def _blend(
    maps: Iterator[np.ndarray], pass_group: PassGroup, weights: tuple[np.ndarray, ...] | None, results: Box
) -> np.ndarray:
    """The weighted mean, over `results`, of maps that lie at their passes' targets."""
    if len(pass_group) == 1 and weights is None:
        return np.ascontiguousarray(next(maps)[:, *results.within(pass_group[0].target)])

    weight = np.float32(1) if weights is None else reduce(np.multiply.outer, weights).astype(np.float32)
    total = np.empty(0, np.float32)
    weight_sums = np.zeros(results.shape, np.float32)
    for scores, network_pass in zip(maps, pass_group, strict=True):
        if not total.size:
            total = np.zeros((len(scores), *results.shape), np.float32)
        target = network_pass.target
        kept = results.intersect(network_pass.kept or network_pass.target)
        kept_weight = np.broadcast_to(weight, target.shape)[kept.within(target)]
        total[:, *kept.within(results)] += scores[:, *kept.within(target)] * kept_weight
        weight_sums[kept.within(results)] += kept_weight
    total /= weight_sums
    return total
