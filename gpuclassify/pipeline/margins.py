"""The margin around a tile in which its objects are looked for, so that they are those of the whole image."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gpuclassify.box import Box, Halo, Triple, triple
from gpuclassify.engines.base.decoders.search import Search
from gpuclassify.engines.base.interface import Tile
from gpuclassify.errors import GpuClassifyError
from gpuclassify.model.decoders import Decoder
from gpuclassify.pipeline.products.objects import ONE_PIXEL
from gpuclassify.pipeline.tiles.geometry import Geometry

FIRST_MARGINS = {"flows": 64, "polygons": 96, "watershed": 48}
"""In the network's pixels. They hold the objects of the size that such networks are trained for."""
FIRST_VOLUME_MARGIN = 32
MAX_MARGINS = {2: 1024, 3: 128}
"""By the number of axes, in the input's pixels."""
MAX_WHOLE_PIXELS = 2**24
"""A plane or volume of up to so many pixels is searched whole, if no margin will do."""
REMEMBERED_GROWTH = 4
"""Later tiles begin with the margin that an earlier one needed, up to so many times the first."""


class Margins:
    """Chooses the boxes that one image's tiles are decoded in. Thread-safe."""

    def __init__(self, geometry: Geometry, decoder: Decoder) -> None:
        self._geometry = geometry
        self._decoder = decoder
        axes = geometry.model.footprint.axes
        self._limit = MAX_MARGINS[axes]
        network_margin = FIRST_VOLUME_MARGIN if axes == 3 else FIRST_MARGINS[decoder.name]
        self._first = min(math.ceil(network_margin / min(geometry.scale.factors[1:])), self._limit)
        self._usual = self._first

    def with_room(self, shape: Triple) -> Triple:
        """The shape that the device must have room for, so that a tile can have twice the first margin."""
        whole = self._geometry.scale.shape(self._geometry.input.extent.shape)
        margins = np.multiply(self._geometry.scale.factors, 4 * self._first)
        return triple(np.minimum(shape + margins, whole))

    def boxes(self, answered: Box, image: Box, fits: Callable[[Triple], bool]) -> Iterator[Box]:
        """Ever larger boxes around some pixels of an image. After the largest it raises `GpuClassifyError`."""
        margin = self._usual
        while True:
            box = answered.grow(Halo((margin,) * 3, (margin,) * 3)).intersect(image)
            if not fits(self._geometry.scale.shape(box.shape)):
                raise GpuClassifyError(
                    f"an object near {self._spell(answered)} needs a margin of {margin} pixels around its tile, "
                    "for which the device has too little memory: give a smaller --tile"
                )
            yield box

            if margin < self._limit:
                margin = min(2 * margin, self._limit)
                self._usual = max(self._usual, min(margin, REMEMBERED_GROWTH * self._first))
            elif image.pixels <= MAX_WHOLE_PIXELS:
                margin = max(image.shape)
            else:
                raise GpuClassifyError(
                    f"an object near {self._spell(answered)} is too large to finish: the limit is {self._limit} pixels "
                    "beyond a tile. If neighbours have run together, raise --threshold"
                )

    def search(self, answered: Box, tile: Tile, image: Box) -> Search:
        """The search in a tile's results, for the objects of some of those pixels."""
        geometry = self._geometry
        wanted = answered.grow(ONE_PIXEL).intersect(tile.results)
        search = replace(
            self._search_in(tile.results, wanted, image),
            spacing=self._spacing(),
            classes_overlap=geometry.model.is_multilabel,
        )
        if not tile.resampling:
            return search

        zoom = geometry.scale.factors
        start, stop = np.subtract([wanted.start, wanted.stop], image.start) * zoom
        network_wanted = wanted.between(np.floor(start), np.ceil(stop))
        network_image = Box((0, 0, 0), geometry.scale.shape(image.shape))
        resampled = self._search_in(tile.resampling.scores, network_wanted, network_image)
        return replace(search, zoom=zoom, resampled=resampled)

    def _search_in(self, box: Box, wanted: Box, image: Box) -> Search:
        def in_box(other: Box) -> Box:
            return Box(triple(np.subtract(other.start, box.start)), other.shape)

        return Search(self._decoder, box.shape, in_box(wanted), in_box(image))

    def _spacing(self) -> tuple[float, ...]:
        """The proportions of the input's pixels, which are equal unless it states all."""
        sizes = [self._geometry.input.grid.spacing.get(axis, 0.0) for axis in "ZYX"]
        if self._geometry.model.footprint.axes == 2:
            sizes[0] = sizes[1]
        return tuple(sizes) if all(sizes) else (1.0, 1.0, 1.0)

    def _spell(self, place: Box) -> str:
        axes = self._geometry.model.footprint.axes
        ranges = [f"{start}:{stop}" for start, stop in zip(place.start, place.stop, strict=True)]
        return ",".join(ranges[-axes:])
