"""Reads the images and labels to learn from, as `classify` and `evaluate` would, and brings them to one pixel size."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from gpuclassify.analysis.label_map import UNKNOWN, LabelMap
from gpuclassify.analysis.pairs import ImagePair, check_sizes, label_reading
from gpuclassify.analysis.scores import IGNORED
from gpuclassify.box import Triple
from gpuclassify.engines.base.pixels import resample, stretch
from gpuclassify.errors import ImageError, UsageError
from gpuclassify.images.read import open_labels, open_source
from gpuclassify.model.network import Model
from gpuclassify.notices import NoticeCounter
from gpuclassify.pipeline.settings import Settings
from gpuclassify.pipeline.tiles.reader import TileReader
from gpuclassify.pipeline.tiles.scale.factors import MAX_FACTOR, Sizes, choose_scale, spell_size, taps
from gpuclassify.pipeline.tiles.scale.pixel_sizes import size_option

SQUARE_SIDE = 64
MAX_SCRIBBLED_SHARE = 0.25
"""Labels are scribbles if they cover less than this share of the squares of `SQUARE_SIDE` in which they lie."""


@dataclass(frozen=True)
class Example:
    """A plane, or for a 3-D model a volume, with at least one labelled pixel."""

    pair: ImagePair
    pixels: np.ndarray
    """Float32 (channel, z, y, x), normalised."""
    classes: np.ndarray
    """(z, y, x): a class, or `IGNORED`."""
    pixel_size: Sizes = (None, None, None)
    resampled_shape: Triple | None = None
    """The example's shape at the model's pixel size."""
    ids: np.ndarray | None = None
    """(z, y, x): the labels themselves, if they are objects' ids."""

    def resampled(self) -> np.ndarray:
        """The pixels as `classify` would resample them for the network."""
        sides = zip(self.classes.shape, self.resampled_shape or self.classes.shape, strict=True)
        axis_taps = [None if old == new else taps(np.arange(new), old, new, None) for old, new in sides]
        return resample(self.pixels, axis_taps)


@dataclass(frozen=True)
class ExampleReader:
    model: Model
    """Any model with the channels, classes and axes of the one to be trained."""
    settings: Settings
    label_map: LabelMap
    label_dataset: str | None
    has_instances: bool

    def read(self, pair: ImagePair, notices: NoticeCounter) -> Iterator[Example]:
        read = self.settings.read
        with (
            open_source(pair.image, read, self.model.channels) as image,
            open_labels(pair.labels, label_reading(read, self.label_dataset), image.grid) as labels,
        ):
            check_sizes(image, labels)
            try:
                geometry = self.settings.geometry(image, self.model)
            except UsageError as error:
                raise ImageError(pair.image, str(error)) from None

            frame = geometry.input
            reader = TileReader(image, geometry, self.settings.adaptation.normalization)
            pixel_size = tuple(frame.grid.spacing.get(axis) for axis in "ZYX")

            for index in np.ndindex(frame.loops):
                box = replace(frame.extent, index=index)
                values = frame.read(labels, box)[0]
                classes = self._classes(pair, values)
                if (classes != IGNORED).any():
                    pixels = stretch(reader.read(box), reader.measured(box))
                    yield Example(pair, pixels, classes, pixel_size, ids=values if self.has_instances else None)

            notices.tell(pair.image, *image.notices, *reader.notices())
            notices.tell(pair.labels, *labels.notices)

    def _classes(self, pair: ImagePair, values: np.ndarray) -> np.ndarray:
        if self.has_instances:
            if values.dtype.kind == "f" and (values != np.round(values)).any():
                raise ImageError(pair.labels, "with --instances its values are ids, but some are not whole numbers")
            is_ignored = self.label_map.apply(values) == IGNORED
            return outline(values, is_ignored, self.model.classes)

        classes = self.label_map.apply(values).astype(np.int16)
        if (classes == UNKNOWN).any():
            raise ImageError(
                pair.labels,
                f"some values stand for no class: {self.label_map.describe_unknown([values])}. "
                "Use --label-map or --ignore",
            )
        return classes


def are_scribbles(examples: Sequence[Example]) -> bool:
    """Whether most labelled pixels have few others around them. Those of a fully labelled patch have many."""
    scattered = 0
    total = 0
    for example in examples:
        for plane in example.classes:
            height, width = plane.shape
            tops = np.arange(0, height, SQUARE_SIDE)
            lefts = np.arange(0, width, SQUARE_SIDE)
            counts_by_strip = np.add.reduceat(plane != IGNORED, tops, 0, np.int32)
            counts = np.add.reduceat(counts_by_strip, lefts, 1)
            areas = np.outer(np.diff(tops, append=height), np.diff(lefts, append=width))
            scattered += counts[counts < MAX_SCRIBBLED_SHARE * areas].sum()
            total += counts.sum()
    return bool(scattered > total / 2)


def outline(ids: np.ndarray, is_ignored: np.ndarray, classes: int) -> np.ndarray:
    """Turn ids into background, inside and boundary: 0, 1 and 2. With two classes, inside is 0 and the rest is 1.

    The id 0 is background. A boundary is a pixel beside another id, even by a corner, so insides never touch.
    """
    ranks = np.searchsorted(np.unique(ids), ids)
    highest = ndimage.maximum_filter(np.where(is_ignored, -1, ranks), 3)
    lowest = ndimage.minimum_filter(np.where(is_ignored, ranks.size, ranks), 3)
    is_boundary = highest != lowest

    background, inside, boundary = (0, 1, 2) if classes == 3 else (1, 0, 1)
    return np.select([is_ignored, ids == 0, is_boundary], [IGNORED, background, boundary], inside).astype(np.int16)


def parse_working_size(text: str) -> Sizes:
    """Parse `--working-size`. An axis for which it gives no size has None."""
    return (None, None, None) if text in ("auto", "off") else size_option("--working-size", text)


def median_size(examples: list[Example]) -> Sizes:
    """The median of the files' sizes, with square pixels, since crops are turned."""
    sizes = {example.pair: example.pixel_size for example in examples}.values()
    depths = [size[0] for size in sizes if size[0]]
    widths = [side for size in sizes for side in size[1:] if side]
    depth = statistics.median_high(depths) if depths else None
    width = statistics.median_high(widths) if widths else None
    return depth, width, width


def at_size(examples: list[Example], model: Model) -> list[Example]:
    """The examples, each with the shape that it has at the model's pixel size."""
    sizes_by_path = {example.pair.image: example.pixel_size for example in examples}
    scales = {}
    for path, size in sizes_by_path.items():
        try:
            scales[path] = choose_scale(size, model, "auto")
        except UsageError:
            sizes = f"{spell_size(size)} um differ over {MAX_FACTOR}-fold from {spell_size(model.pixel_size)} um"
            raise ImageError(path, f"its pixels of {sizes}: check --pixel-size and --working-size") from None
        if any(wanted and not known for known, wanted in zip(size, model.pixel_size, strict=True)):
            working_size = spell_size(model.pixel_size)
            advice = "give --pixel-size, or --working-size off to take all images as they are"
            raise ImageError(path, f"its pixel size is not fully known, but the model's is {working_size} um: {advice}")
    return [
        replace(example, resampled_shape=scales[example.pair.image].shape(example.classes.shape))
        for example in examples
    ]
