"""Cuts one input into equal pieces, and says what share of the input's work each is."""

import math

import numpy as np

from gpuclassify.box import Box, Triple, triple
from gpuclassify.engines.base.interface import Pass, Symmetry
from gpuclassify.images.writers.chunking import PLANE_BLOCK
from gpuclassify.model.network import Model
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.tiles.cover import OneWindow, Patches, cover_class_for
from gpuclassify.pipeline.tiles.geometry import Region
from gpuclassify.pipeline.tiles.sizing import (
    TileLimits,
    bytes_per_result,
    tile_shape,
    wants_large_tiles,
)

MIN_SIDE = 2
"""The shortest side of a piece, since a single plane is no volume."""
MIN_PIXELS = 2048
"""Fewer pixels are stretched so unlike the whole image that their results compress otherwise."""
SHARING_WINDOWS = 8
"""Where windows share their work, a piece is at least so many long, or it would be mostly halo."""

PieceShape = tuple[int, ...]
"""So many results along each of a grid's axes."""


def _min_input_shape(model: Model, is_dense: bool) -> np.ndarray:
    """The smallest piece along z, y and x. A smaller one would cost nearly as much, or mislead."""
    window = np.array(model.footprint.window or (1, 1, 1))
    if is_dense:
        return SHARING_WINDOWS * window
    if model.footprint.tiling == "windows":
        return np.full(3, MIN_PIXELS ** (1 / model.footprint.axes))
    return window


def _unit_of_work(image: OpenImage, limits: TileLimits) -> Triple:
    """The largest part in which the real run takes no pixel twice, as the network sees it."""
    geometry = image.geometry
    settings = image.unit.settings
    whole = geometry.output.extent.shape
    block = triple(map(min, image.chunking.block, whole)) if image.unit.item.format == "zarr" else whole
    size = bytes_per_result(image.source, geometry, settings.products.host_bytes(limits.on_card), limits.on_card)
    tile = tile_shape(block, geometry, limits, size, bool(image.mask), settings.tile, image.source.chunk[0])
    if wants_large_tiles(geometry.model.footprint, limits.on_card):
        tile = tile[0], whole[1], whole[2]  # A card keeps the windows between a layer's tiles.
    return geometry.scale.shape(geometry.span(tile))


class Cutter:
    """Chooses the shapes and places of one input's pieces. It keeps nothing open."""

    def __init__(self, image: OpenImage, limits: TileLimits) -> None:
        geometry = image.geometry
        source = image.source
        self._geometry = geometry
        self._footprint = geometry.model.footprint
        frame = geometry.output
        self._whole = frame.grid.shape
        self._spatial = geometry.spatial_axes
        stack = len(frame.grid.stack)
        self._is_dense = geometry.model.body.window_sharing == "all" and not geometry.packs_patches
        min_sides = _min_input_shape(geometry.model, self._is_dense) / geometry.scale.factors / geometry.steps
        self._min_shape = self._along_axes(triple(np.maximum(min_sides, MIN_SIDE)))
        chunk_planes = source.chunk_planes or (1,) * stack
        self._grain = (*chunk_planes, *np.maximum(source.chunk, PLANE_BLOCK[1:]))
        """The shape below which a piece costs more for each pixel: to decode, or to store."""
        self._tile = _unit_of_work(image, limits)
        self._work_per_pixel = self._work(self._whole, is_cutout=False) / math.prod(self._whole)
        self._is_tissue = None
        """For a slide's patches, whether each lies on tissue."""
        if image.mask and image.unit.settings.finds_tissue and geometry.patch:
            self._is_tissue = ~image.mask.outside(geometry.locate(frame.extent), geometry.steps)[0]

    def _along_axes(self, sides: Triple) -> PieceShape:
        """Put sides along z, y and x on the grid's axes. The other axes get 1."""
        return tuple(
            sides[self._spatial.index(axis)] if axis in self._spatial else 1 for axis in range(len(self._whole))
        )

    @property
    def smallest_shape(self) -> PieceShape:
        """The smallest piece."""
        side = 1 if self._geometry.patch else MIN_SIDE
        return tuple(map(min, self._whole, self._along_axes((side, side, side))))

    def shape(self, max_worth: float) -> PieceShape:
        """The shape of pieces that are `worth` no more, if there are such. Sides are powers of two, as chunks' are."""
        shape = list(self._whole)
        while math.prod(shape) > 8 * max_worth or self.worth(tuple(shape)) > max_worth:
            axis = self._axis_to_halve(shape)
            if axis is None:
                break
            power_of_two_below = 2 ** ((shape[axis] - 1).bit_length() - 1)
            shape[axis] = max(power_of_two_below, self._min_shape[axis])
        return tuple(shape)

    def _axis_to_halve(self, shape: list[int]) -> int | None:
        """The axis that is cheapest to shorten. Those above the grain go first, and of them the loops."""
        long = [axis for axis, side in enumerate(shape) if side > self._min_shape[axis]]
        if not long:
            return None

        coarse = [axis for axis in long if shape[axis] > self._grain[axis]]
        floor = self._grain if coarse else self._min_shape
        return max(coarse or long, key=lambda axis: (axis not in self._spatial, shape[axis] / floor[axis]))

    def region(self, shape: PieceShape, place: float) -> Region:
        """The input's pixels for the piece that lies so far, from 0 to 1, through all. The last ones overlap."""
        counts = [-(-whole // side) for whole, side in zip(self._whole, shape, strict=True)]
        numbers = np.unravel_index(int(place * math.prod(counts)), counts)
        starts = np.minimum(np.multiply(numbers, shape), np.subtract(self._whole, shape))

        first = self._geometry.corner
        steps = self._along_axes(self._geometry.steps)
        origin = (*self._geometry.input.planes(first)[0], *first.start[1:])
        starts = np.add(origin, starts * steps)
        stops = starts + np.subtract(shape, 1) * steps + 1
        if patch := self._geometry.patch:
            starts += patch.top, patch.left
            stops += patch.bottom - 1, patch.right - 1

        z = self._spatial[0]
        if z is not None and shape[z] == 1:  # As under a `--region` of one plane.
            starts[z] = min(starts[z], self._geometry.input.extent.shape[0] - MIN_SIDE)
            stops[z] = starts[z] + MIN_SIDE
        return tuple(map(slice, starts.tolist(), stops.tolist()))

    def density(self, region: Region) -> float:
        """How much more of a piece is tissue than of its slide. A few pieces would not show the slide's share."""
        if self._is_tissue is None or not self._is_tissue.any():
            return 1.0
        first_patch = self._geometry.corner.grow(self._footprint.halo)
        stride = self._geometry.covering.stride
        patches = tuple(
            slice((span.start - start) // stride, (span.stop - stop) // stride + 1)
            for span, start, stop in zip(region, first_patch.start[1:], first_patch.stop[1:], strict=True)
        )
        return float(self._is_tissue[patches].mean() / self._is_tissue.mean())

    def worth(self, shape: PieceShape) -> float:
        """How many of the input's pixels are as much work as a piece."""
        return self._work(shape, is_cutout=True) / self._work_per_pixel

    def _work(self, shape: PieceShape, is_cutout: bool) -> float:
        """The pixels that the network takes in. Halos and windows make these more than the results.

        Those of a cutout end at its edges, and those of a `--region` reach into the rest of the input.
        """
        if cover_class_for(self._geometry.model) in (Patches, OneWindow) and not self._is_dense:
            return math.prod(shape)
        results = triple(1 if axis is None else shape[axis] for axis in self._spatial)
        geometry = self._geometry
        scale = self._geometry.scale
        size = scale.shape(geometry.span(results))
        seen = size if is_cutout else scale.shape(geometry.input.extent.shape)
        start = triple(np.minimum(np.multiply(geometry.corner.start, scale.factors), np.subtract(seen, size)))
        cover = geometry.cover(Box((0, 0, 0), seen), is_resampled=True)

        def pixels(network_pass: Pass) -> float:
            """The pixels of one pass. A dense chain's maps lose their halo layer by layer, so it counts the mean."""
            if self._is_dense:
                return math.prod(np.mean([network_pass.source.shape, network_pass.target.shape], 0))
            return network_pass.source.pixels

        def input_pixels(edge: Triple) -> float:
            tiles = Box(start, edge).split(self._tile)
            return sum(pixels(network_pass) for tile in tiles for network_pass in cover.passes(tile, Symmetry()))

        depth, rows, cols = size  # The axes are independent, so one edge of tiles along each tells all.
        along_edges = input_pixels((depth, 1, 1)) * input_pixels((1, rows, 1)) * input_pixels((1, 1, cols))
        work = along_edges / input_pixels((1, 1, 1)) ** 2
        return work * math.prod(shape) / math.prod(results)
