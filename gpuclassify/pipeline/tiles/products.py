"""The outputs of one pass over an image, and how a tile becomes a block of each."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpuclassify.engines.base.interface import Engine, Request, Tile
from gpuclassify.engines.base.pixels import encode, label_type, quantise
from gpuclassify.errors import UsageError
from gpuclassify.images.base.sink import SUFFIXES, Layout
from gpuclassify.images.base.source import Grid
from gpuclassify.model.layers import Padding
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.pipeline.tiles import derived, symmetries
from gpuclassify.pipeline.tiles.classes import choose_classes

DTYPES = ("uint8", "uint16", "float32")


@dataclass(frozen=True)
class Output:
    """One file for each input."""

    suffix: str
    """What follows the input's stem, before the format's own suffix."""
    layout: Layout
    format: str | None = None
    """None for the format that the user chose."""


class Place(NamedTuple):
    """Where a tile's first result lies in the input image, whatever the border or region."""

    plane: tuple[int, ...]
    top: int
    left: int


@dataclass(frozen=True)
class Blocks:
    """What one tile gave."""

    arrays: tuple[np.ndarray, ...]
    """(band, y, x) for each of `Products.outputs`, in that order."""
    normalization: Normalization
    seconds: dict[str, float]
    """The engine's stages, and `derive` if the host had work to do."""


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

    def check(self, model: Model) -> None:
        """Raise `UsageError` unless all of this can be made with the model."""
        choose_classes(self.classes, model)
        if self.dtype not in DTYPES:
            raise UsageError(f"--dtype {self.dtype} is not one of {', '.join(DTYPES)}")
        if not isinstance(self.symmetries, Integral) or self.symmetries not in (1, 4, 8):
            raise UsageError(f"--symmetries {self.symmetries} is not 1, 4 or 8")
        if self.threshold is not None and not _within(self.threshold, Real, 0, 1):
            raise UsageError(f"--threshold {self.threshold} is not a probability, from 0 to 1")
        if self.threshold is not None and model.classes != 2:
            raise UsageError(f"--threshold is for two classes, and this model has {model.classes}: use --labels")
        if self.top_k is not None and not _within(self.top_k, Integral, 1, model.classes):
            raise UsageError(f"--top-k {self.top_k} is not from 1 to the model's {model.classes} classes")
        if self.sample is not None and not _within(self.sample, Integral, 0, math.inf):
            raise UsageError(f"--sample {self.sample} is not a seed: give a whole number, 0 or more")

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

    def recorded(self, model: Model) -> dict[str, Any]:
        """For the report."""
        keys = "dtype", "labels", "threshold", "top_k", "sample", "overlay", "symmetries"
        return {"classes": choose_classes(self.classes, model)} | {key: getattr(self, key) for key in keys}

    def outputs(self, model: Model, grid: Grid, record: dict[str, Any]) -> tuple[Output, ...]:
        """The files for a result on this grid, the probabilities first.

        Each one's record gains, under `settings`, just the options that its own pixels depend on.
        """
        outputs = []
        for content in self.contents:
            bands, dtype, own = self._details(model, content)
            settings = {**record.get("settings", {}), "symmetries": int(self.symmetries), **own}
            layout = Layout(grid, bands, dtype, {**record, "settings": settings}, content, model.names)
            outputs.append(Output(SUFFIXES[content], layout, "png" if content == "overlay" else None))
        return tuple(outputs)

    def _details(self, model: Model, content: str) -> tuple[tuple[str, ...], str, dict[str, Any]]:
        """One output's bands, type and settings."""
        numbers = label_type(model.classes).name
        ranks = tuple(f"rank {rank + 1}" for rank in range(self.top_k or 0))
        threshold = None if self.threshold is None else float(self.threshold)
        match content:
            case "probabilities":
                chosen = choose_classes(self.classes, model)
                return tuple(model.names[c] for c in chosen), self.dtype, {"classes": list(chosen), "dtype": self.dtype}
            case "labels":
                return ("labels",), numbers, {"threshold": threshold}
            case "top_classes":
                return ranks, numbers, {"top_k": len(ranks)}
            case "top_probabilities":
                return ranks, self.dtype, {"top_k": len(ranks), "dtype": self.dtype}
            case "sampled":
                return ("sampled",), numbers, {"sample": int(self.sample or 0)}
        return ("brightness", "labels"), numbers, {"threshold": threshold}

    def halo(self, model: Model) -> Padding:
        """The pixels that a tile needs around its results, real or mirrored. `--border valid` trims as many."""
        return symmetries.halo(model.window, self.symmetries)

    @property
    def _needs_all_classes(self) -> bool:
        return self.top_k is not None or self.sample is not None or self.symmetries > 1

    def bytes_per_pixel(self, model: Model) -> int:
        """Roughly the host memory that `compute` takes for each result of a tile, beyond the engine's own."""
        details = [self._details(model, content) for content in self.contents]
        blocks = sum(len(bands) * np.dtype(dtype).itemsize for bands, dtype, _ in details)
        return blocks + (16 * model.classes + 8 if self._needs_all_classes else 0)

    def compute(self, engine: Engine, tile: Tile, place: Place) -> Blocks:
        """Classify a tile that has `halo` around it. Any number of threads may call this."""
        model, start = engine.model, time.perf_counter()
        labels = self.labels or self.overlay or self.threshold is not None
        request = Request(choose_classes(self.classes, model), self.dtype, labels, self.threshold)
        if self._needs_all_classes:
            result = symmetries.average(engine, tile, self.symmetries)
            arrays = self._derive(result.probabilities, request, place)
        else:
            result = engine.run(tile, request)
            arrays = _encoded(result.probabilities, result.labels)
        if self.overlay:
            brightness = derived.brightness(tile, self.halo(model), result.normalization)
            arrays["overlay"] = np.stack([brightness, arrays["labels"][0]])
        seconds = dict(result.seconds)
        if self._needs_all_classes or self.overlay:
            seconds["derive"] = max(time.perf_counter() - start - sum(seconds.values()), 0.0)
        return Blocks(tuple(arrays[content] for content in self.contents), result.normalization, seconds)

    def _derive(self, probabilities: np.ndarray, request: Request, place: Place) -> dict[str, np.ndarray]:
        arrays = _encoded(*encode(probabilities, request))
        if self.top_k is not None:
            arrays["top_classes"], best = derived.top_k(probabilities, self.top_k)
            arrays["top_probabilities"] = quantise(best, self.dtype)
        if self.sample is not None:
            arrays["sampled"] = derived.sample(probabilities, self.sample, *place)[None]
        return arrays


def _encoded(probabilities: np.ndarray, labels: np.ndarray | None) -> dict[str, np.ndarray]:
    return {"probabilities": probabilities} | ({} if labels is None else {"labels": labels[None]})


def _within(value: Any, kind: Any, low: float, high: float) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high
