"""What `evaluate` compares with an image's labels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from gpuclassify.analysis.label_map import LabelMap
from gpuclassify.analysis.objects.canvas import Canvas, Space
from gpuclassify.analysis.objects.components import Cleaning, Numbered
from gpuclassify.analysis.objects.labels import UNNAMED_CLASS, as_ids
from gpuclassify.analysis.objects.matching import Matches, match, match_objects
from gpuclassify.analysis.scores import IGNORED, Counts
from gpuclassify.box import Box
from gpuclassify.errors import ImageError, UsageError
from gpuclassify.images.base.source import Source
from gpuclassify.model.network import Head, Model
from gpuclassify.pipeline.products.classes import find_class
from gpuclassify.pipeline.products.product import Product
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.pipeline.tiles.mask import Mask

MAX_CLASSES = 1024
"""The confusion matrix grows with the square of the number of classes."""

Tiles = Iterable[tuple[Box, list[Any]]]
"""Boxes of a result, each with its products."""


@dataclass(frozen=True)
class Truth:
    """An image's labels, read at the pixels of boxes of its result."""

    labels: Source
    geometry: Geometry
    mask: Mask | None

    def values(self, box: Box) -> np.ndarray:
        input_box = self.geometry.locate(box)
        return self.geometry.pick(self.geometry.input.read(self.labels, input_box)[0])

    def inside(self, box: Box) -> np.ndarray:
        """Whether each pixel lies in the mask, and is not marked by its file as no specimen."""
        if not self.mask:
            return np.ones(box.shape, bool)
        return ~self.geometry.pick(self.mask.outside(self.geometry.locate(box)))


class Comparison(ABC):
    """Scores results against labels."""

    names: tuple[str, ...]
    """The classes of the confusion matrix."""
    label_map: LabelMap

    @abstractmethod
    def recorded(self) -> dict[str, Any]:
        """The settings that only this comparison has."""

    @abstractmethod
    def check(self, truth: Truth, boxes: list[Box]) -> None:
        """Refuse labels that cannot be scored, before the network runs. The boxes make up the whole result."""

    @abstractmethod
    def add(self, space: Space, tiles: Tiles, truth: Truth, counts: Counts) -> Matches:
        """Add a plane's or a volume's pixels to `counts`, and match its objects."""

    @abstractmethod
    def scores(self, counts: Counts, matches: Matches) -> dict[str, Any]:
        """The scores as JSON data."""

    def _true_classes(self, truth: Truth, box: Box, values: np.ndarray) -> np.ndarray:
        return np.where(truth.inside(box), self.label_map.apply(values), IGNORED)


@dataclass(frozen=True)
class _Objects:
    """What `--objects` scores."""

    class_number: int
    members: tuple[int, ...]
    """The class, or the labels of a region."""
    cleaning: Cleaning


class ByClass(Comparison):
    """Scores each pixel's class and, with `--objects`, the components of one class."""

    def __init__(self, model: Model, given: Mapping[str, Any]) -> None:
        self._model = model
        classes = _with_classes(model, model.label_names) if model.region_labels else model
        if classes.classes > MAX_CLASSES:
            raise UsageError(f"evaluate takes up to {MAX_CLASSES} classes, and this model has {classes.classes}")
        if classes.is_multilabel:
            raise UsageError(
                "evaluate needs one class for each pixel, but this model's sigmoids are independent: "
                "if its classes exclude each other, give --activation softmax"
            )

        self.names = classes.names
        self.label_map = LabelMap.parse(given.get("label_map", ()), given.get("ignore", ()), classes)
        self._objects = None
        if (word := given.get("objects")) is not None:
            number = find_class(word, classes, "--objects")
            cleaning = Cleaning(given["min_size"], given["keep_holes"])
            self._objects = _Objects(number, self._members(word, number), cleaning)

    def _members(self, word: str, number: int) -> tuple[int, ...]:
        """The labels that `--objects` stands for: a region's name stands for all of its own."""
        name = self.names[number]
        if not self._model.region_labels or not number or word.strip() != name:
            return (number,)
        if name not in self._model.regions:
            raise UsageError(f"--objects: the model does not say which labels make {name!r}: convert it again")
        return self._model.regions[name]

    def recorded(self) -> dict[str, Any]:
        return {"objects": self._objects.class_number, **asdict(self._objects.cleaning)} if self._objects else {}

    def check(self, truth: Truth, boxes: list[Box]) -> None:
        unknown = self.label_map.describe_unknown(truth.values(box)[truth.inside(box)] for box in boxes)
        if unknown:
            raise ImageError(
                truth.labels.path,
                f"it has values that stand for no class: {unknown}. Give every value its class with "
                f"--label-map VALUE=CLASS,... (0 to {len(self.names) - 1}, or a name), or leave some out with "
                "--ignore VALUE or --ignore other. If they number objects, give --ids",
            )

        joins_others = self._objects and self.label_map.other in self._objects.members
        if joins_others and any(self._do_others_touch(truth, box) for box in boxes):
            raise ImageError(
                truth.labels.path,
                "different values of `other` touch in it, and --objects would count them as one. If they number "
                "objects, give --ids in place of --label-map. If they are one class, list them in --label-map",
            )

    def _do_others_touch(self, truth: Truth, box: Box) -> bool:
        """Whether two values that `--label-map` does not name are neighbours in or around a box."""
        extent = replace(truth.geometry.output.extent, index=box.index)
        window = Space(extent, self._model.footprint.axes).around(box, 1)
        values = truth.values(window)
        is_other = truth.inside(window) & ~np.isin(values, list(self.label_map.classes))
        highest_nearby = ndimage.maximum_filter(np.where(is_other, values.astype(float), -np.inf), 3)
        return bool((highest_nearby > values)[is_other].any())

    def add(self, space: Space, tiles: Tiles, truth: Truth, counts: Counts) -> Matches:
        objects = self._objects
        with ExitStack() as opened:
            true_mask = Canvas(space, bool, opened)
            predicted_mask = Canvas(space, bool, opened)
            for box, (probabilities, (predicted,)) in tiles:
                classes = self._true_classes(truth, box, truth.values(box))
                if self._model.region_labels:
                    counts.add(Counts.count_labels(classes, predicted, len(self.names)))
                else:
                    counts.add(Counts.count(classes, predicted, probabilities))
                if objects:
                    true_mask[box] = np.isin(classes, objects.members)
                    predicted_mask[box] = np.isin(predicted, objects.members) & (classes != IGNORED)
            if not objects:
                return Matches()
            return match(true_mask, predicted_mask, objects.cleaning.strided(truth.geometry.steps))

    def scores(self, counts: Counts, matches: Matches) -> dict[str, Any]:
        scores = counts.scores(self.names)
        if self._model.region_labels and self._model.regions:
            scores["regions"] = [
                counts.scores_of(name, [label for label in labels if label < len(self.names)])
                for name, labels in self._model.regions.items()
            ]
        if self._objects:
            scores["objects"] = {"name": self.names[self._objects.class_number], **matches.scores()}
        return scores


class ByIds(Comparison):
    """Scores instances against numbered objects, and each pixel by whether it lies in an object."""

    names = "background", UNNAMED_CLASS

    def __init__(self, model: Model, products: Iterable[Product], given: Mapping[str, Any]) -> None:
        (self._instances,) = products
        self.label_map = LabelMap.parse(["0=0,other=1"], given.get("ignore", ()), _with_classes(model, self.names))

    def recorded(self) -> dict[str, Any]:
        return {"ids": True, **self._instances.settings}

    def check(self, truth: Truth, boxes: list[Box]) -> None:
        for box in boxes:
            self._read(truth, box)

    def _read(self, truth: Truth, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's true class, and its id, which is 0 where it is ignored."""
        values = truth.values(box)
        classes = self._true_classes(truth, box, values)
        return classes, as_ids(truth.labels.path, np.where(classes == IGNORED, 0, values))

    def add(self, space: Space, tiles: Tiles, truth: Truth, counts: Counts) -> Matches:
        with ExitStack() as opened:
            true_ids = Canvas(space, np.uint64, opened)
            predicted_ids = Canvas(space, np.uint64, opened)
            for box, (runs,) in tiles:
                (predicted,) = runs.expand()
                classes, true_ids[box] = self._read(truth, box)
                predicted_ids[box] = np.where(classes == IGNORED, 0, predicted)
                counts.add(Counts.count_labels(classes, predicted > 0, len(self.names)))
            true_objects = Numbered(space, true_ids.__getitem__, opened)
            return match_objects(true_objects, Numbered(space, predicted_ids.__getitem__, opened))

    def scores(self, counts: Counts, matches: Matches) -> dict[str, Any]:
        return counts.scores(self.names) | {"objects": {"name": "instances", **matches.scores()}}


def _with_classes(model: Model, names: tuple[str, ...]) -> Model:
    """A stand-in for a model whose results have other classes than its scores, to look up their names in."""
    return replace(model, head=Head(len(names), "softmax"), class_names=names)
