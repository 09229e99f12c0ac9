"""Reads the images and labels that `train.py` learns from, as `gpuclassify evaluate` would read them."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuclassify.analysis.label_map import LabelMap
from gpuclassify.analysis.pairs import Pair
from gpuclassify.analysis.scores import IGNORED
from gpuclassify.engines.base.pixels import measure, stretch
from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.read import open_source
from gpuclassify.model.normalization import between

log = logging.getLogger("gpuclassify.train")


class Example(NamedTuple):
    pixels: np.ndarray
    """(y, x), after the percentile stretch."""
    classes: np.ndarray
    """(y, x): a class, or `IGNORED`."""


def read_examples(pair: Pair, label_map: LabelMap) -> Iterator[Example]:
    """One for each plane that has any label."""
    with (
        open_source(pair.image, ReadOptions(), 1) as image,
        open_source(pair.labels, ReadOptions(), 1, labels=True) as labels,
    ):
        size, label_size = image.grid.shape, labels.grid.shape
        if size != label_size:
            raise ImageError(pair.labels, f"its shape is {label_size}, but that of {pair.image} is {size}")
        for notice in image.notices:
            log.warning("%s: %s", pair.image, notice)
        for plane in np.ndindex(image.grid.stack):
            raw, values = (source.read(plane, slice(None), slice(None))[0] for source in (image, labels))
            if unknown := label_map.describe_unknown([values]):
                raise ImageError(pair.labels, f"some values stand for no class: {unknown}. Use --label-map or --ignore")
            classes = label_map.apply(values).astype(np.int16)
            if (classes != IGNORED).any():
                yield Example(stretch(raw, between(*measure(raw))), classes)
