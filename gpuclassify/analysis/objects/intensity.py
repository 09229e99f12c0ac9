"""The columns of `--intensity`: the raw pixels under each object, gathered block by block."""

import math
from collections.abc import Sequence

import numpy as np

from gpuclassify.analysis.objects.components import Objects
from gpuclassify.analysis.objects.placement import Placement
from gpuclassify.errors import printable
from gpuclassify.images.base.source import Source

STATISTICS = ("mean", "std", "min", "max", "sum")
MAX_CHANNELS_AT_ONCE = 4
"""An image with more channels is read in parts of a block."""


class Intensity:
    """An open image, which lies on the labels as their input did."""

    def __init__(self, source: Source, channel_names: Sequence[str], placement: Placement) -> None:
        placement.check_fit(source)
        self.source = source
        self._placement = placement
        channels = [printable(name) or str(number) for number, name in enumerate(channel_names)]
        if len(set(channels)) < len(channels):
            channels = [str(number) for number in range(len(channels))]
        self.titles = [f"{statistic}_{channel}" for channel in channels for statistic in STATISTICS]

    def columns(self, objects: Objects) -> dict[str, np.ndarray]:
        channels = [_Statistics(len(objects)) for _ in range(self.source.channels)]
        depth, height, width = objects.space.block
        height = math.ceil(height / math.ceil(len(channels) / MAX_CHANNELS_AT_ONCE))
        with np.errstate(invalid="ignore"):  # A pixel that is NaN makes its object's values NaN.
            for block in objects.space.extent.split((depth, height, width)):
                numbers = objects[block]
                is_object = numbers > 0
                if is_object.any():
                    rows, groups = np.unique(numbers[is_object] - 1, return_inverse=True)
                    for channel, pixels in zip(channels, self._placement.read(self.source, block), strict=True):
                        channel.add(rows, groups, pixels[is_object].astype(np.float64))

        weight = math.prod(self._placement.steps)
        columns = [column for channel in channels for column in channel.columns(weight)]
        return dict(zip(self.titles, columns, strict=True))


class _Statistics:
    """One channel's statistics for each object."""

    def __init__(self, count: int) -> None:
        self._pixels = np.zeros(count)
        self._sums = np.zeros(count)
        self._squares = np.zeros(count)
        """The sums of squared distances from the mean. Plain squares would lose the spread of large values."""
        self._minima = np.full(count, np.inf)
        self._maxima = np.full(count, -np.inf)

    def add(self, rows: np.ndarray, groups: np.ndarray, values: np.ndarray) -> None:
        """Add values, each of which belongs to the object at `rows[group]`."""
        pixels = np.bincount(groups)
        sums = np.bincount(groups, values)
        means = sums / pixels
        squares = np.bincount(groups, np.square(values - means[groups]))

        # Chan's formula joins the spread of these pixels with that of the earlier ones.
        earlier = self._pixels[rows]
        shift = means - self._sums[rows] / earlier.clip(1)
        self._squares[rows] += squares + np.square(shift) * earlier * pixels / (earlier + pixels)
        self._pixels[rows] += pixels
        self._sums[rows] += sums
        np.minimum.at(self._minima, rows[groups], values)
        np.maximum.at(self._maxima, rows[groups], values)

    def columns(self, weight: int) -> list[np.ndarray]:
        """In the order of `STATISTICS`. Under a stride, each pixel stands for `weight` of the input's."""
        deviations = np.sqrt(self._squares / self._pixels)
        return [self._sums / self._pixels, deviations, self._minima, self._maxima, self._sums * weight]
