"""The outputs of one pass over an image, and how a tile becomes a part of each."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Request, Result
from gpuclassify.engines.base.pixels import encode, is_independent, label_type, quantise, region_labels
from gpuclassify.errors import UsageError
from gpuclassify.images.base.sink import Layout
from gpuclassify.images.base.source import Grid
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.pipeline.tiles import derived
from gpuclassify.pipeline.tiles.classes import choose_classes
from gpuclassify.pipeline.tiles.geometry import Geometry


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

    def check(self, model: AnyModel) -> None:
        """Raise `UsageError` unless all of this can be made with the model."""
        choose_classes(self.classes, model)
        if self.threshold is not None and math.isnan(self.threshold):
            raise UsageError("--threshold nan is not a probability, from 0 to 1")
        if model.activation == "none" and (len(self.contents) > 1 or self.dtype != "float32"):
            raise UsageError(
                "with the activation `none` the network's values are no probabilities, so they are written as float32, "
                "with no labels, overlay, top k or samples: for those, give --activation softmax or sigmoid"
            )
        if is_independent(model) and self._needs_all_classes:
            raise UsageError("--top-k and --sample choose among classes, but this model's sigmoids are independent")
        if self.threshold is not None and model.classes != 2 and not is_independent(model):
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
        keys = "dtype", "labels", "threshold", "top_k", "sample", "overlay"
        return {"classes": choose_classes(self.classes, model)} | {key: getattr(self, key) for key in keys}

    def outputs(self, model: AnyModel, grid: Grid, record: dict[str, Any]) -> list[Layout]:
        """The files for a result on this grid, the probabilities first.

        Each one's record gains, under `settings`, just the options that its own pixels depend on.
        """
        outputs = []
        for content in self.contents:
            bands, dtype, own = self._details(model, content)
            settings = {**record.get("settings", {}), **own}
            is_one_band = content == "overlay" or (content == "labels" and len(bands) == 1)
            names = label_names(model) if is_one_band else model.names
            is_raw = model.activation == "none"
            outputs.append(Layout(grid, bands, dtype, {**record, "settings": settings}, content, names, is_raw))
        return outputs

    def _details(self, model: AnyModel, content: str) -> tuple[tuple[str, ...], str, dict[str, Any]]:
        """One output's bands, type and settings."""
        numbers = label_type(len(label_names(model))).name
        ranks = tuple(f"rank {rank + 1}" for rank in range(self.top_k or 0))
        match content:
            case "probabilities":
                chosen = choose_classes(self.classes, model)
                return tuple(model.names[c] for c in chosen), self.dtype, {"classes": list(chosen), "dtype": self.dtype}
            case "labels" if is_independent(model) and not region_labels(model):
                return model.names, "uint8", {"threshold": self.threshold}
            case "labels":
                return ("labels",), numbers, {"threshold": self.threshold}
            case "top_classes":
                return ranks, numbers, {"top_k": len(ranks)}
            case "top_probabilities":
                return ranks, self.dtype, {"top_k": len(ranks), "dtype": self.dtype}
            case "sampled":
                return ("sampled",), numbers, {"sample": self.sample}
        return ("brightness", "labels"), numbers, {"threshold": self.threshold}

    @property
    def _needs_all_classes(self) -> bool:
        return self.top_k is not None or self.sample is not None

    def bytes_per_pixel(self, model: AnyModel) -> int:
        """Roughly the host memory that each result of a tile takes, beyond the engine's own."""
        details = [self._details(model, content) for content in self.contents]
        stored = sum(len(bands) * np.dtype(dtype).itemsize for bands, dtype, _ in details)
        return stored + (16 * model.classes + 8 if self._needs_all_classes else 0)

    def _stored(self, model: AnyModel) -> Request:
        labels = self.labels or self.overlay or self.threshold is not None
        return Request(choose_classes(self.classes, model), self.dtype, labels, self.threshold)

    def request(self, model: AnyModel) -> Request:
        """What to ask of the engine."""
        return Request(tuple(range(model.classes))) if self._needs_all_classes else self._stored(model)

    def derive(
        self, result: Result, geometry: Geometry, place: Box, under: Callable[[], np.ndarray]
    ) -> list[np.ndarray]:
        """(band, z, y, x) for each of `outputs`, from the result for some input pixels, which `under` reads."""
        model, start = geometry.model, time.perf_counter()
        arrays = _encoded(result.probabilities, result.labels)
        if self._needs_all_classes:
            arrays = _encoded(*encode(result.probabilities, self._stored(model), model))
            arrays |= self._ranked(result.probabilities) | self._sampled(result.probabilities, geometry, place)
        if self.overlay:
            grey, labels = derived.brightness(under(), result.scaling, model.normalization), arrays["labels"]
            if len(labels) > 1:
                labels = (labels * np.arange(1, len(labels) + 1).reshape(-1, 1, 1, 1)).max(0, keepdims=True)
            arrays["overlay"] = np.stack([grey, labels[0]]).astype(label_type(len(label_names(model))))
        if self._needs_all_classes or self.overlay:
            result.seconds["derive"] = time.perf_counter() - start
        return [arrays[content] for content in self.contents]

    def _ranked(self, probabilities: np.ndarray) -> dict[str, np.ndarray]:
        if self.top_k is None:
            return {}
        count, *shape = probabilities.shape
        classes, best = derived.top_k(probabilities.reshape(count, -1, shape[2]), self.top_k)
        ranked = {"top_classes": classes, "top_probabilities": quantise(best, self.dtype)}
        return {content: array.reshape(-1, *shape) for content, array in ranked.items()}

    def _sampled(self, probabilities: np.ndarray, geometry: Geometry, place: Box) -> dict[str, np.ndarray]:
        if self.sample is None:
            return {}
        planes, step = geometry.input.planes(place)[:: geometry.steps[0]], geometry.covering.stride
        drawn = [
            derived.sample(probabilities[:, z], self.sample, plane, place.start[1], place.start[2], step)
            for z, plane in enumerate(planes)
        ]
        return {"sampled": np.stack(drawn)[None]}


def label_names(model: AnyModel) -> tuple[str, ...]:
    """What each value of a single band of labels stands for. In an overlay, the last of several sigmoids shows."""
    if regions := region_labels(model):
        names = dict(zip(regions, model.names[-len(regions) :], strict=True))
        return tuple(names.get(value, str(value) if value else "background") for value in range(max(regions) + 1))
    return ("none", *model.names) if is_independent(model) else model.names


def _encoded(probabilities: np.ndarray, labels: np.ndarray | None) -> dict[str, np.ndarray]:
    return {"probabilities": probabilities} | (
        {} if labels is None else {"labels": labels.reshape(-1, *probabilities.shape[1:])}
    )
