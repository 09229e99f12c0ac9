"""Scores a model against label images. Both are read tile by tile, so they may be of any size."""

import logging
import reprlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify.analysis.comparisons import ByClass, ByIds, Comparison, Tiles, Truth
from gpuclassify.analysis.objects.canvas import Space
from gpuclassify.analysis.objects.matching import Matches
from gpuclassify.analysis.pairs import ImagePair, check_sizes, label_reading, pair_files
from gpuclassify.analysis.scores import Counts
from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Engine, EngineOptions
from gpuclassify.engines.choose import open_engine
from gpuclassify.errors import DeviceError, GpuClassifyError, with_file_name
from gpuclassify.images.read import open_labels, open_source
from gpuclassify.model.load import load_model
from gpuclassify.notices import NoticeCounter
from gpuclassify.options.keywords import Options
from gpuclassify.options.table import TABLE
from gpuclassify.pipeline.loop import TileLoop
from gpuclassify.pipeline.settings import Settings, make_settings
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.pipeline.tiles.mask import mask_files, within_specimen

log = logging.getLogger(__name__)

VERSION = 1
TILE_BYTES = 2**24
"""The most bytes of one tile's results. Scoring it takes a few times as much."""


def evaluate(images: Path, labels: Path, model_name: str, **given: Any) -> dict[str, Any]:
    """The scores as JSON data. A pair that cannot be scored is logged, and listed under `failed`."""
    model = load_model(model_name, given.get("head"))
    classify_options = {name: value for name, value in given.items() if name in TABLE}
    if given.get("ids"):
        options = Options(classify_options | {"instances": True})
        settings = make_settings(options, model).keeping("instances")
        comparison: Comparison = ByIds(settings.adaptation.apply(model), settings.products, given)
    else:
        for_components = {"objects": None, "min_size": None}  # These are not for `--instances` here.
        options = Options(classify_options | for_components | {"classes": "all", "dtype": "float32", "labels": True})
        settings = make_settings(options, model).keeping("probabilities", "labels")
        comparison = ByClass(settings.adaptation.apply(model), given)
    engine_options = options.group(EngineOptions)
    model = settings.adaptation.apply(model)
    if settings.mask:
        mask_files(settings.mask, settings.read.mask_dataset)  # A bad mask fails once, and not for each image.

    label_suffix = given.get("label_suffix") or ""
    pairing = pair_files(images, labels, label_suffix, options["recursive"], settings.read)

    total = Counts.empty(len(comparison.names))
    all_matches = Matches()
    scored = []
    failed = []
    with open_engine(model, engine_options) as engine, NoticeCounter() as notices:
        scorer = _Scorer(engine, settings, comparison, given.get("label_dataset"), notices)
        for number, pair in enumerate(pairing.pairs, 1):
            log.info("Scoring %s (%d of %d)", pair.image, number, len(pairing.pairs))
            files = {"name": pair.name, "image": str(pair.image), "labels": str(pair.labels)}
            try:
                counts, matches = scorer.score(pair)
            except DeviceError:
                raise
            except GpuClassifyError as error:
                message = with_file_name(error, pair.image)
                log.error("%s", message)
                failed.append(files | {"error": message})
            else:
                total.add(counts)
                all_matches += matches
                scored.append(files | comparison.scores(counts, matches))

    if not total.confusion.any():
        raise GpuClassifyError("nothing was scored" + (": every pixel is ignored" if scored else ""))
    absent = [name for name, row in zip(comparison.names, total.confusion, strict=True) if not row.any()]
    if absent:
        log.warning("no pixel is labelled as %s: if that is a surprise, check --label-map", reprlib.repr(absent))

    return {
        "format": "gpuclassify-evaluation",
        "version": VERSION,
        "model": {"name": model_name, "sha256": model.digest},
        "engine": engine.info.recorded(),
        "settings": scorer.recorded(),
        **comparison.scores(total, all_matches),
        "confusion": total.confusion.tolist(),
        "images": scored,
        "failed": failed,
        "unpaired_images": [str(path) for path in pairing.unpaired_images],
        "unpaired_labels": [str(path) for path in pairing.unpaired_labels],
    }


class _Scorer:
    """Classifies images, and compares each result with its labels."""

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        comparison: Comparison,
        label_dataset: str | None,
        notices: NoticeCounter,
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._comparison = comparison
        self._label_reading = label_reading(settings.read, label_dataset)
        self._notices = notices

    def recorded(self) -> dict[str, Any]:
        """The settings that the scores depend on."""
        recorded = self._settings.recorded() | {
            "threshold": self._settings.options["threshold"],
            "label_map": self._comparison.label_map.recorded(),
        }
        if self._settings.mask or self._settings.finds_tissue:
            recorded["mask"] = self._settings.mask.name if self._settings.mask else "tissue"
        return recorded | self._comparison.recorded()

    def score(self, pair: ImagePair) -> tuple[Counts, Matches]:
        model = self._engine.model
        settings = self._settings
        with ExitStack() as opened:
            image = opened.enter_context(open_source(pair.image, settings.read, model.channels))
            labels = opened.enter_context(open_labels(pair.labels, self._label_reading, image.grid))
            check_sizes(image, labels)
            geometry = settings.geometry(image, model)
            mask = settings.open_mask(image, geometry)
            if mask:
                opened.enter_context(mask.source)
            loop = settings.loop(self._engine, image, geometry, mask)
            truth = Truth(labels, geometry, within_specimen(image, geometry.input, mask))
            tiles = {volume: list(loop.cut(volume, TILE_BYTES, settings.tile)) for volume in _volumes(geometry)}
            self._comparison.check(truth, [box for boxes in tiles.values() for box in boxes])

            counts = Counts.empty(len(self._comparison.names))
            matches = Matches()
            for volume, boxes in tiles.items():
                space = Space(volume, model.footprint.axes)
                matches += self._comparison.add(space, _classified(loop, boxes, counts), truth, counts)

            self._notices.tell(pair.image, *image.notices, *geometry.scale.notices, *loop.reader.notices())
            self._notices.tell(pair.labels, *labels.notices)
            return counts, matches


def _classified(loop: TileLoop, boxes: list[Box], counts: Counts) -> Tiles:
    """The tiles of a plane or volume. Those of which a mask leaves nothing are counted as ignored instead."""
    for box, products in loop.results(iter(boxes)):
        if products:
            yield box, products
        else:
            counts.ignored += box.pixels


def _volumes(geometry: Geometry) -> Iterator[Box]:
    """Each plane or volume of the result."""
    for index in np.ndindex(geometry.output.loops):
        yield replace(geometry.output.extent, index=index)
