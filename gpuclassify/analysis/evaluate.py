"""Scores a model against label images. Both are read tile by tile, so they may be of any size."""

import logging
import math
import reprlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify.analysis.label_map import LabelMap
from gpuclassify.analysis.pairs import Pair, pair_files
from gpuclassify.analysis.scores import Tally
from gpuclassify.engines.base.interface import Engine
from gpuclassify.engines.choose import open_engine
from gpuclassify.errors import DeviceError, GpuClassifyError, ImageError, UsageError
from gpuclassify.images.base.source import ReadOptions, Source
from gpuclassify.images.base.stored import spell
from gpuclassify.images.read import open_source
from gpuclassify.model.load import load_model
from gpuclassify.pipeline.plan.settings import Options, Settings
from gpuclassify.pipeline.tiles.geometry import BlockGrid, Box, Geometry, tile_shape
from gpuclassify.pipeline.tiles.products import Place
from gpuclassify.pipeline.tiles.reader import Planes

log = logging.getLogger(__name__)

VERSION = 1
MOST_CLASSES = 1024
"""The confusion matrix grows with the square."""

TILE_BYTES = 2**27
SCORING_BYTES_PER_PIXEL = 40


def evaluate(images: Path, labels: Path, model_name: str, **given: Any) -> dict[str, Any]:
    """The scores as JSON data. A pair that cannot be scored is logged, and listed under `failed`."""
    model, options = load_model(model_name), Options({**given, "classes": "all", "dtype": "float32", "labels": True})
    if model.classes > MOST_CLASSES:
        raise UsageError(f"evaluate takes up to {MOST_CLASSES} classes, and this model has {model.classes}")
    engine_options = options.engine()
    settings = options.settings(model, engine_options.precision)
    label_map = LabelMap.parse(options.take("label_map", ()), options.take("ignore", ()), model)
    # Labels have the axes of their images, but for the channels.
    label_axes = settings.read.axes and "".join(axis for axis in settings.read.axes if axis not in "CS")
    label_options = ReadOptions(dataset=options.take("label_dataset"), axes=label_axes)
    pairing = pair_files(images, labels, options.take("label_suffix", ""), options.take("recursive", False))
    total, scored, failed = Tally.empty(model.classes), [], []
    with open_engine(replace(model, normalization=settings.normalization), engine_options) as engine:
        scorer = _Scorer(engine, settings, label_map, label_options)
        for number, pair in enumerate(pairing.pairs, 1):
            log.info("Scoring %s (%d of %d)", pair.image, number, len(pairing.pairs))
            files = {"name": pair.name, "image": str(pair.image), "labels": str(pair.labels)}
            try:
                tally = scorer.score(pair)
            except DeviceError:
                raise
            except GpuClassifyError as error:
                message = str(error) if isinstance(error, ImageError) else f"{pair.image}: {error}"
                log.error("%s", message)
                failed.append(files | {"error": message})
            else:
                total.add(tally)
                scored.append(files | tally.scores(model.names))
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


class _Scorer:
    def __init__(self, engine: Engine, settings: Settings, label_map: LabelMap, label_options: ReadOptions) -> None:
        self._engine, self._settings, self._label_map, self._label_options = engine, settings, label_map, label_options
        per_pixel = settings.products.bytes_per_pixel(engine.model) + SCORING_BYTES_PER_PIXEL
        self._side = min(engine.tile_side, math.isqrt(TILE_BYTES // per_pixel))

    def recorded(self) -> dict[str, Any]:
        """The settings that the scores depend on."""
        products = self._settings.products
        own = {"symmetries": products.symmetries, "threshold": products.threshold}
        return self._settings.recorded() | own | {"label_map": self._label_map.recorded()}

    def score(self, pair: Pair) -> Tally:
        model, settings = self._engine.model, self._settings
        with (
            open_source(pair.image, settings.read, model.channels) as image,
            open_source(pair.labels, self._label_options, 1, labels=True) as labels,
        ):
            _check_sizes(image, labels)
            try:
                geometry = Geometry(image.grid, settings.products.halo(model), settings.border)
            except ValueError as error:
                raise ImageError(pair.image, str(error)) from None
            if unknown := self._label_map.describe_unknown(_read(labels, place) for place in self._places(geometry)):
                raise ImageError(
                    pair.labels,
                    f"it has values that stand for no class: {unknown}. Give every value its class with "
                    f"--label-map VALUE=CLASS,... (0 to {model.classes - 1}, or a name), or leave some out with "
                    "--ignore VALUE or --ignore other",
                )
            planes = Planes(image, geometry, settings.normalization)
            tally = self._count_all(planes, labels, self._places(geometry))
            for path, notices in ((pair.image, [*image.notices, *planes.notices()]), (pair.labels, labels.notices)):
                for notice in notices:
                    log.warning("%s: %s", path, notice)
            return tally

    def _places(self, geometry: Geometry) -> Iterator[Box]:
        grid = geometry.output
        tiles = BlockGrid(grid, tile_shape((grid.height, grid.width), self._side))
        return (geometry.locate(tiles[number]) for number in range(len(tiles)))

    def _count_all(self, planes: Planes, labels: Source, places: Iterator[Box]) -> Tally:
        """A few tiles at a time, added up in order, so that the sum's rounding does not depend on the threads."""
        total, width = Tally.empty(self._engine.model.classes), self._engine.concurrency
        with ThreadPoolExecutor(width) as threads:
            while batch := list(islice(places, 4 * width)):
                for tally in threads.map(lambda place: self._count(planes, labels, place), batch):
                    total.add(tally)
        return total

    def _count(self, planes: Planes, labels: Source, place: Box) -> Tally:
        tile = planes.read(place, planes.normalization(place))
        blocks = self._settings.products.compute(self._engine, tile, Place(*place[:3]))
        planes.examine(place, tile.pixels, blocks.normalization)
        probabilities, predicted = blocks.arrays
        return Tally.count(self._label_map.apply(_read(labels, place)), predicted[0], probabilities)


def _read(labels: Source, place: Box) -> np.ndarray:
    return labels.read(place.plane, *place.slices)[0]


def _check_sizes(image: Source, labels: Source) -> None:
    if image.grid.shape != labels.grid.shape:
        raise ImageError(
            labels.path, f"the labels are {spell(labels.grid.shape)}, but {image.path} is {spell(image.grid.shape)}"
        )
    if image.grid.axes != labels.grid.axes and sorted(image.grid.axes) == sorted(labels.grid.axes):
        raise ImageError(labels.path, f"its stack axes are {labels.grid.axes}, but {image.path} has {image.grid.axes}")
