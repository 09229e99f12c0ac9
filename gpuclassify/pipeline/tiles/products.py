"""The outputs of one pass over an image, and how a tile becomes a part of each."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclassify.box import Box, Halo
from gpuclassify.engines.base.interface import Engine, Request, Result, Tile, Vote
from gpuclassify.engines.base.pixels import encode, label_type, quantise
from gpuclassify.errors import UsageError
from gpuclassify.images.base.sink import Layout
from gpuclassify.images.base.source import Grid
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.pipeline.tiles import derived, symmetries
from gpuclassify.pipeline.tiles.classes import choose_classes


@dataclass(frozen=True)
class Products:
    """What the user wants of each image. Each field is the command-line option of the same name."""

    classes: str | Sequence[int | str] | None = None
    dtype: str = "uint8"
    labels: bool = False
    threshold: float | None = None
    top_k: int | None = None
    sample: int | None = None
    """The seed."""
    overlay: bool = False
    symmetries: int = 1

    def check(self, model: AnyModel) -> None:
        """Raise `UsageError` unless all of this can be made with the model."""
        choose_classes(self.classes, model)
        if self.threshold is not None and math.isnan(self.threshold):
            raise UsageError("--threshold nan is not a probability, from 0 to 1")
        if self.threshold is not None and model.classes != 2:
            raise UsageError(f"--threshold is for two classes, and this model has {model.classes}: use --labels")
        if (self.top_k or 0) > model.classes:
            raise UsageError(f"--top-k {self.top_k} is not from 1 to the model's {model.classes} classes")

    @property
    def contents(self) -> tuple[str, ...]:
        """The keys of `SUFFIXES` that are wanted."""
        wanted = {
            "probabilities": True,
            "labels": self.labels or self.threshold is not None,
            "top_classes": self.top_k is not None,
            "top_probabilities": self.top_k is not None,
            "sampled": self.sample is not None,
            "overlay": self.overlay,
        }
        return tuple(content for content in wanted if wanted[content])

    def recorded(self, model: AnyModel) -> dict[str, Any]:
        """For the report."""
        keys = "dtype", "labels", "threshold", "top_k", "sample", "overlay", "symmetries"
        return {"classes": choose_classes(self.classes, model)} | {key: getattr(self, key) for key in keys}

    def outputs(self, model: AnyModel, grid: Grid, record: dict[str, Any]) -> list[Layout]:
        """The files for a result on this grid, the probabilities first.

        Each one's record gains, under `settings`, just the options that its own pixels depend on.
        """
        outputs = []
        for content in self.contents:
            bands, dtype, own = self._details(model, content)
            settings = {**record.get("settings", {}), "symmetries": self.symmetries, **own}
            outputs.append(Layout(grid, bands, dtype, {**record, "settings": settings}, content, model.names))
        return outputs

    def _details(self, model: AnyModel, content: str) -> tuple[tuple[str, ...], str, dict[str, Any]]:
        """One output's bands, type and settings."""
        numbers = label_type(model.classes).name
        ranks = tuple(f"rank {rank + 1}" for rank in range(self.top_k or 0))
        match content:
            case "probabilities":
                chosen = choose_classes(self.classes, model)
                return tuple(model.names[c] for c in chosen), self.dtype, {"classes": list(chosen), "dtype": self.dtype}
            case "labels":
                return ("labels",), numbers, {"threshold": self.threshold}
            case "top_classes":
                return ranks, numbers, {"top_k": len(ranks)}
            case "top_probabilities":
                return ranks, self.dtype, {"top_k": len(ranks), "dtype": self.dtype}
            case "sampled":
                return ("sampled",), numbers, {"sample": self.sample}
        return ("brightness", "labels"), numbers, {"threshold": self.threshold}

    def halo(self, model: AnyModel) -> Halo:
        """The pixels that a tile needs around its results, real or mirrored. `--border valid` trims as many."""
        return symmetries.halo(model.footprint.halo, self.symmetries)

    def votes(self, model: AnyModel, results: Box) -> tuple[Vote, ...]:
        return symmetries.votes(results, model.footprint.halo, self.symmetries)

    @property
    def _needs_all_classes(self) -> bool:
        return self.top_k is not None or self.sample is not None

    def bytes_per_pixel(self, model: AnyModel) -> int:
        """Roughly the host memory that `compute` takes for each result of a tile, beyond the engine's own."""
        details = [self._details(model, content) for content in self.contents]
        stored = sum(len(bands) * np.dtype(dtype).itemsize for bands, dtype, _ in details)
        return stored + (16 * model.classes + 8 if self._needs_all_classes or self.symmetries > 1 else 0)

    def compute(self, engine: Engine, tile: Tile) -> tuple[list[np.ndarray], Result]:
        """A tile's (band, z, y, x) for each of `outputs`, and the engine's result. Thread-safe."""
        model, labels = engine.model, self.labels or self.overlay or self.threshold is not None
        request = Request(choose_classes(self.classes, model), self.dtype, labels, self.threshold)
        result = engine.run(tile, Request(tuple(range(model.classes))) if self._needs_all_classes else request)
        start, arrays = time.perf_counter(), _encoded(result.probabilities, result.labels)
        if self._needs_all_classes:
            arrays = self._derive(result.probabilities, request, tile.results, model)
        if self.overlay:
            arrays["overlay"] = np.stack([derived.brightness(tile, result.scaling), arrays["labels"][0]])
        if self._needs_all_classes or self.overlay:
            result.seconds["derive"] = time.perf_counter() - start
        return [arrays[content] for content in self.contents], result

    def _derive(
        self, probabilities: np.ndarray, request: Request, place: Box, model: AnyModel
    ) -> dict[str, np.ndarray]:
        arrays, plane = _encoded(*encode(probabilities, request, model)), probabilities[:, 0]
        if self.top_k is not None:
            classes, best = derived.top_k(plane, self.top_k)
            arrays |= {"top_classes": classes[:, None], "top_probabilities": quantise(best, self.dtype)[:, None]}
        if self.sample is not None:
            arrays["sampled"] = derived.sample(plane, self.sample, place.index, *place.start[1:])[None, None]
        return arrays


def _encoded(probabilities: np.ndarray, labels: np.ndarray | None) -> dict[str, np.ndarray]:
    return {"probabilities": probabilities} | (
        {} if labels is None else {"labels": labels.reshape(-1, *probabilities.shape[1:])}
    )
