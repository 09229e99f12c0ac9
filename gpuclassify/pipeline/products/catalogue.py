"""A class for each product. docs/architecture.md says how to add one."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpuclassify.engines.base.drawing import draw, is_centred
from gpuclassify.engines.base.interface import Draw, Drawing, Request
from gpuclassify.engines.base.ranks import label_type, plane_key
from gpuclassify.errors import UsageError, printable
from gpuclassify.images.base.sink import Values
from gpuclassify.images.writers.overlay import cells_at, shown_plane
from gpuclassify.images.writers.tint import Tinted
from gpuclassify.model.decoders import describe_decoder
from gpuclassify.model.network import THRESHOLDS, Model
from gpuclassify.pipeline.products.classes import choose_classes
from gpuclassify.pipeline.products.objects import OUTLINE_CLASSES, ObjectRuns
from gpuclassify.pipeline.products.product import ClassifiedTile, Product, TilePlace
from gpuclassify.pipeline.products.slides import HEAT_MAP_BANDS, heat_map_part, table_part
from gpuclassify.pipeline.tiles.mask import finds_tissue


class Probabilities(Product):
    """Those of the chosen classes or, with the activation `none`, the network's own values."""

    name = "probabilities"

    @classmethod
    def wanted(cls, options: Mapping[str, Any], model: Model) -> Self | None:
        classes = chosen_classes(options, model)
        if options["no_probabilities"] or (options["patches"] and _wants_own_values(options, model)):
            return None
        dtype = stored_type(options, model)
        values: Values = "probabilities" if model.has_classes else "measurements"
        bands = tuple(model.names[number] for number in classes)
        return cls(bands, dtype, values, model.names, {"classes": list(classes), "dtype": dtype})

    def ask(self, request: Request, place: TilePlace) -> Request:
        return replace(request, classes=tuple(self.settings["classes"]), dtype=self.dtype)


class Labels(Product):
    """Each pixel's most probable class, or for several sigmoids a band of 0 and 1 for each."""

    name = "labels"

    @classmethod
    def wanted(cls, options: Mapping[str, Any], model: Model) -> Self | None:
        is_implied = options["threshold"] is not None and not model.decoder
        if not options["labels"] and not is_implied:
            return None
        threshold = _threshold(options, model)
        if threshold is not None and math.isnan(threshold):
            raise UsageError("--threshold nan is not a probability, from 0 to 1")
        _check_probabilities(model)
        if threshold is not None and model.classes != 2 and not model.is_multilabel:
            raise UsageError(f"--threshold is for two classes, and this model has {model.classes}: use --labels")
        if model.is_multilabel and not model.region_labels:
            return cls(model.names, "uint8", "flags", model.names, {"threshold": threshold})
        return cls(("labels",), _label_type(model), "classes", model.label_names, {"threshold": threshold})

    def ask(self, request: Request, place: TilePlace) -> Request:
        return replace(request, labels=True, threshold=self.settings["threshold"])


class TopClasses(Product):
    """The k most probable classes."""

    name = "top_classes"

    @classmethod
    def wanted(cls, options: Mapping[str, Any], model: Model) -> Self | None:
        if not (ranks := _ranks(options, model)):
            return None
        return cls(ranks, _label_type(model), "classes", model.names, {"top_k": len(ranks)})

    def ask(self, request: Request, place: TilePlace) -> Request:
        return replace(request, ranks=len(self.bands))

    def host_bytes(self, on_card: bool) -> int:
        ranking = 0 if on_card else 8 * len(self.class_names)
        return super().host_bytes(on_card) + ranking


class TopProbabilities(Product):
    """The probabilities of the k most probable classes."""

    name = "top_probabilities"

    @classmethod
    def wanted(cls, options: Mapping[str, Any], model: Model) -> Self | None:
        if not (ranks := _ranks(options, model)):
            return None
        dtype = stored_type(options, model)
        return cls(ranks, dtype, "probabilities", model.names, {"top_k": len(ranks), "dtype": dtype})

    def ask(self, request: Request, place: TilePlace) -> Request:
        return replace(request, ranks=len(self.bands), dtype=self.dtype)


class Sampled(Product):
    """A class for each pixel, drawn at random from its probabilities."""

    name = "sampled"

    @classmethod
    def wanted(cls, options: Mapping[str, Any], model: Model) -> Self | None:
        if options["sample"] is None:
            return None
        _check_one_class_a_pixel(model)
        return cls(("sampled",), _label_type(model), "classes", model.names, {"sample": options["sample"]})

    def ask(self, request: Request, place: TilePlace) -> Request:
        geometry = place.geometry
        planes = geometry.input.planes(place.answered)[:: geometry.steps[0]]
        keys = tuple(plane_key(self.settings["sample"], plane) for plane in planes)
        return replace(request, draw=Draw(keys, *place.answered.start[1:], geometry.covering.stride))


class Instances(Product):
    """An id for each object. A file numbers them from 1, in a type that it chooses, and a store holds their names."""

    name = "instances"

    @classmethod
    def wanted(cls, options: Mapping[str, Any], model: Model) -> Self | None:
        if not model.decoder:
            return None
        settings = describe_decoder(model.decoder)
        settings["decoder"] = settings.pop("name")
        settings["object_axes"] = model.footprint.axes
        return cls(("object",), "uint16", "ids", model.names, settings)

    @property
    def needs_objects(self) -> bool:
        return True

    def ask(self, request: Request, place: TilePlace) -> Request:
        return request

    def part(self, tile: ClassifiedTile) -> ObjectRuns:
        assert tile.objects is not None
        geometry = tile.place.geometry
        return tile.objects.runs(geometry.locate(tile.place.results), geometry.input, tile.outside)

    def host_bytes(self, on_card: bool) -> int:
        return 12 if on_card else 64


class Patches(Product):
    """A table with a row for each patch: its probabilities or, with the activation `none`, the network's own values."""

    name = "patches"

    @classmethod
    def wanted(cls, options: Mapping[str, Any], model: Model) -> Self | None:
        if not options["patches"]:
            return None
        if model.decoder:
            raise UsageError("patches make no objects: give --patches or --instances, not both")
        classes = chosen_classes({**options, "classes": "all"} if options["classes"] is None else options, model)
        values: Values = "features" if _wants_own_values(options, model) else "table"
        if values == "features" and stored_type(options, model) != "float32":
            raise UsageError("a table of embeddings holds float32: leave out --dtype")
        bands = ("counts", *(model.names[number] for number in classes))
        return cls(bands, "float32", values, model.names, {"classes": list(classes)})

    def ask(self, request: Request, place: TilePlace) -> Request:
        return replace(request, unrounded=True)

    def part(self, tile: ClassifiedTile) -> np.ndarray:
        return table_part(tile, self.settings["classes"])


class Overlay(Product):
    """One plane's labels, or its objects with their outlines, in colour over the image."""

    name = "overlay"

    @classmethod
    def wanted(cls, options: Mapping[str, Any], model: Model) -> "Overlay | None":
        if not options["overlay"]:
            return None
        if objects := Instances.wanted(options, model):
            return cls(("brightness", "labels"), "uint8", "picture", OUTLINE_CLASSES, objects.settings)
        _check_probabilities(model)
        settings = {"threshold": _threshold(options, model)}
        if options["patches"] or finds_tissue(options["mask"]):
            return HeatMap(HEAT_MAP_BANDS, "uint32", "picture", model.label_names, settings)
        return cls(("brightness", "labels"), _label_type(model), "picture", model.label_names, settings)

    @property
    def needs_objects(self) -> bool:
        return "decoder" in self.settings

    def ask(self, request: Request, place: TilePlace) -> Request:
        if self.needs_objects:
            return request
        return replace(request, labels=True, threshold=self.settings["threshold"], overlay=self._drawing(place))

    def part(self, tile: ClassifiedTile) -> Tinted | np.ndarray | None:
        """A tile's share of the picture, if it has one. It is drawn here unless a card has done so."""
        arrays = tile.result.arrays
        if "tints" in arrays:
            return Tinted(arrays["tints"], arrays["counts"])
        if not (drawing := self._drawing(tile.place)):
            return None
        place = tile.place
        labels = tile.objects.outlines(place.geometry.locate(place.results))[None] if tile.objects else arrays["labels"]
        return draw(tile.masked(labels), tile.read_pixels(), tile.result.scaling, drawing, tile.outside)

    def _drawing(self, place: TilePlace) -> Drawing | None:
        geometry = place.geometry
        shown = shown_plane(geometry.output.grid)
        planes = geometry.output.planes(place.results)
        if shown not in planes:
            return None
        cells = cells_at(geometry.output.grid, *place.results.start[1:])
        centred = is_centred(geometry.model.normalization)
        return Drawing(planes.index(shown), geometry.steps, len(self.class_names), cells, centred)

    def host_bytes(self, on_card: bool) -> int:
        return super().host_bytes(on_card) + 1  # Tinted, its two bands become three.


class HeatMap(Overlay):
    """A slide's overlay: the probabilities, in colour over its thumbnail."""

    def ask(self, request: Request, place: TilePlace) -> Request:
        return replace(request, labels=True, threshold=self.settings["threshold"], unrounded=True)

    def part(self, tile: ClassifiedTile) -> np.ndarray:
        return heat_map_part(tile)

    def host_bytes(self, on_card: bool) -> int:
        return 3 * super().host_bytes(on_card) + 4 * len(self.class_names)


def chosen_classes(options: Mapping[str, Any], model: Model) -> tuple[int, ...]:
    """The classes whose probabilities are written. Of a network's own values, 1 - p is none."""
    choice = options["classes"]
    if _wants_own_values(options, model) and (choice is None or str(choice) == "all"):
        return tuple(range(model.classes - model.head.scores, model.classes))
    return choose_classes(choice, model)


def stored_type(options: Mapping[str, Any], model: Model) -> str:
    """The type in which probabilities are written."""
    dtype = options["dtype"] or ("float32" if _wants_own_values(options, model) else "uint8")
    if dtype != "float32":
        _check_probabilities(model)
    return dtype


def _wants_own_values(options: Mapping[str, Any], model: Model) -> bool:
    return options["activation"] == "none" or not model.has_classes


def _threshold(options: Mapping[str, Any], model: Model) -> float | None:
    """The threshold of labels. That of objects serves them too, if it is for the same probability."""
    if decoder := model.decoder:
        is_class_1_of_two = model.classes == 2 and getattr(decoder, "objects", 1) == 1
        return decoder.threshold if is_class_1_of_two or model.is_multilabel else None
    if options["threshold"] is not None:
        return options["threshold"]
    if stated := model.provenance.get(THRESHOLDS):
        raise UsageError(
            f"this model has a threshold for each class ({printable(stated)}), and labels take one for all: "
            "add --threshold P, or threshold its probabilities yourself"
        )
    return model.threshold


def _label_type(model: Model) -> str:
    return label_type(len(model.label_names)).name


def _ranks(options: Mapping[str, Any], model: Model) -> tuple[str, ...]:
    """The bands of `--top-k`."""
    count = options["top_k"] or 0
    if count:
        _check_one_class_a_pixel(model)
    if count > model.classes:
        raise UsageError(f"--top-k {count} is not from 1 to the model's {model.classes} classes")
    return tuple(f"rank {rank + 1}" for rank in range(count))


def _check_probabilities(model: Model) -> None:
    if model.activation == "none" and model.head.gives_probabilities and not model.has_classes:
        raise UsageError(
            "this network's own probabilities are written as float32, with no labels, overlay, top k or samples"
        )
    if not model.has_classes:
        raise UsageError(
            "with the activation `none` the network's values are no probabilities, so they are written as float32, "
            "with no labels, overlay, top k or samples: for those, give --activation softmax or sigmoid"
        )


def _check_one_class_a_pixel(model: Model) -> None:
    _check_probabilities(model)
    if model.is_multilabel:
        raise UsageError("--top-k and --sample choose among classes, but this model's sigmoids are independent")
