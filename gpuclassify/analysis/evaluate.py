"""Scores a model against label images. Both are read tile by tile, so they may be of any size."""

import logging
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify.analysis.label_map import LabelMap
from gpuclassify.analysis.pairs import Pair, pair_files
from gpuclassify.analysis.scores import Counts
from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Engine, EngineOptions
from gpuclassify.engines.base.pixels import is_independent
from gpuclassify.engines.choose import open_engine
from gpuclassify.errors import DeviceError, GpuClassifyError, ImageError, UsageError
from gpuclassify.images.base.source import ReadOptions, Source
from gpuclassify.images.base.stored import spell
from gpuclassify.images.read import open_labels, open_source
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.model.load import load_model
from gpuclassify.options.table import Options
from gpuclassify.pipeline.plan.settings import Settings, take_settings
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.pipeline.tiles.loop import TileLoop

log = logging.getLogger(__name__)

VERSION = 1
MOST_CLASSES = 1024
"""The confusion matrix grows with the square."""

TILE_BYTES = 2**24
"""Scoring a tile takes a few times as much."""


def evaluate(images: Path, labels: Path, model_name: str, **given: Any) -> dict[str, Any]:
    """The scores as JSON data. A pair that cannot be scored is logged, and listed under `failed`."""
    model, options = load_model(model_name), Options({**given, "classes": "all", "dtype": "float32", "labels": True})
    engine_options = options.group(EngineOptions)
    settings = take_settings(options, model, engine_options.precision)
    model = settings.adaptation.apply(model)
    _check_model(model)
    label_map = LabelMap.parse(given.get("label_map", ()), given.get("ignore", ()), model)
    # Labels have the axes of their images, but for the channels.
    label_axes = settings.read.axes and "".join(axis for axis in settings.read.axes if axis not in "CS")
    label_options = ReadOptions(dataset=given.get("label_dataset"), axes=label_axes)
    pairing = pair_files(images, labels, given.get("label_suffix") or "", options.take("recursive"))
    total, scored, failed = Counts.empty(model.classes), [], []
    with open_engine(model, engine_options) as engine:
        scorer = _Scorer(engine, settings, label_map, label_options)
        for number, pair in enumerate(pairing.pairs, 1):
            log.info("Scoring %s (%d of %d)", pair.image, number, len(pairing.pairs))
            files = {"name": pair.name, "image": str(pair.image), "labels": str(pair.labels)}
            try:
                counts = scorer.score(pair)
            except DeviceError:
                raise
            except GpuClassifyError as error:
                message = str(error) if isinstance(error, ImageError) else f"{pair.image}: {error}"
                log.error("%s", message)
                failed.append(files | {"error": message})
            else:
                total.add(counts)
                scored.append(files | counts.scores(model.names))
    if not total.confusion.any():
        raise GpuClassifyError("nothing was scored" + (": every pixel is ignored" if scored else ""))
    if absent := [name for name, row in zip(model.names, total.confusion, strict=True) if not row.any()]:
        log.warning("no pixel is labelled as %s: if that is a surprise, check --label-map", reprlib.repr(absent))
    return {
        "format": "gpuclassify-evaluation",
        "version": VERSION,
        "model": {"name": model_name, "sha256": model.digest},
        "engine": engine.info.recorded(),
        "settings": scorer.recorded(),
        **total.scores(model.names),
        "confusion": total.confusion.tolist(),
        "images": scored,
        "failed": failed,
        "unpaired_images": [str(path) for path in pairing.unpaired_images],
        "unpaired_labels": [str(path) for path in pairing.unpaired_labels],
    }


def _check_model(model: AnyModel) -> None:
    if model.classes > MOST_CLASSES:
        raise UsageError(f"evaluate takes up to {MOST_CLASSES} classes, and this model has {model.classes}")
    if is_independent(model):
        raise UsageError(
            "evaluate needs one class for each pixel, but this model's sigmoids are independent: "
            "if its classes exclude each other, give --activation softmax"
        )


class _Scorer:
    def __init__(self, engine: Engine, settings: Settings, label_map: LabelMap, label_options: ReadOptions) -> None:
        self._engine, self._settings, self._label_map, self._label_options = engine, settings, label_map, label_options

    def recorded(self) -> dict[str, Any]:
        """The settings that the scores depend on."""
        own = {"threshold": self._settings.products.threshold, "label_map": self._label_map.recorded()}
        return self._settings.recorded() | own

    def score(self, pair: Pair) -> Counts:
        model, settings = self._engine.model, self._settings
        with (
            open_source(pair.image, settings.read, model.channels) as image,
            open_labels(pair.labels, self._label_options, image.grid) as labels,
        ):
            _check_sizes(image, labels)
            geometry = settings.geometry(image, model)
            loop = settings.loop(self._engine, image, geometry)
            parts = (_labels_of(box, labels, geometry) for box in _tiles(loop))
            if unknown := self._label_map.describe_unknown(parts):
                raise ImageError(
                    pair.labels,
                    f"it has values that stand for no class: {unknown}. Give every value its class with "
                    f"--label-map VALUE=CLASS,... (0 to {model.classes - 1}, or a name), or leave some out with "
                    "--ignore VALUE or --ignore other",
                )
            counts = Counts.empty(model.classes)
            for box, (probabilities, predicted) in loop.results(_tiles(loop)):
                truth = self._label_map.apply(_labels_of(box, labels, geometry))
                counts.add(Counts.count(truth, predicted[0], probabilities))
            heard = [*image.notices, *geometry.scale.notices, *loop.reader.notices()]
            for path, notices in ((pair.image, heard), (pair.labels, labels.notices)):
                for notice in notices:
                    log.warning("%s: %s", path, notice)
            return counts


def _labels_of(box: Box, labels: Source, geometry: Geometry) -> np.ndarray:
    return geometry.pick(geometry.input.read(labels, geometry.locate(box))[0])


def _tiles(loop: TileLoop) -> Iterator[Box]:
    frame = loop.reader.geometry.output
    for index in np.ndindex(frame.loops):
        yield from loop.cut(replace(frame.extent, index=index), TILE_BYTES)


def _check_sizes(image: Source, labels: Source) -> None:
    if image.grid.shape != labels.grid.shape:
        raise ImageError(
            labels.path, f"the labels are {spell(labels.grid.shape)}, but {image.path} is {spell(image.grid.shape)}"
        )
    if image.grid.axes != labels.grid.axes and sorted(image.grid.axes) == sorted(labels.grid.axes):
        raise ImageError(labels.path, f"its stack axes are {labels.grid.axes}, but {image.path} has {image.grid.axes}")
