"""The one path from an open image to its results: cut it into tiles that fit, then read and classify each."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.engines.base.decoders.search import ObjectCut, Search
from gpuclassify.engines.base.interface import Engine, Request, Result, Tile
from gpuclassify.engines.base.pixels import encode
from gpuclassify.errors import UsageError
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.network import Model
from gpuclassify.pipeline.margins import Margins
from gpuclassify.pipeline.products.objects import FoundObjects
from gpuclassify.pipeline.products.product import ClassifiedTile, TilePlace
from gpuclassify.pipeline.products.wanted import Products
from gpuclassify.pipeline.tiles.layout import lay_out
from gpuclassify.pipeline.tiles.mask import Mask
from gpuclassify.pipeline.tiles.packed import cut_by_count, read_packed, unpack
from gpuclassify.pipeline.tiles.reader import TileReader
from gpuclassify.pipeline.tiles.sizing import (
    TileLimits,
    bytes_per_result,
    largest_fitting_shape,
    tile_shape,
    wants_large_tiles,
)

Keep = Callable[[np.ndarray], np.ndarray]


class TileOutcome(NamedTuple):
    parts: list[Any] | None
    """Each product's part of the tile, or None if the mask leaves nothing."""
    seconds: Counter[str]
    """The time of each stage."""
    results: int
    """The results that count as classified: all of a tile that was not skipped, or its patches under the mask."""


class TileLoop:
    """Classifies the tiles of one image. Thread-safe. Raises `UsageError` if the engine has no room for a window."""

    def __init__(self, engine: Engine, reader: TileReader, products: Products, mask: Mask | None = None) -> None:
        self._engine = engine
        self.reader = reader
        self._products = products
        self._mask = mask
        self._geometry = reader.geometry
        self._model = engine.model
        self._footprint = engine.model.footprint
        if mask:
            mask.prepare()
        self._coarse_mask = mask.coarse if mask and self._geometry.packs_patches else None
        """The mask by which tiles of patches are sized."""
        decoder = self._model.decoder
        self._margins = Margins(self._geometry, decoder) if decoder and products.need_objects else None

        if self._footprint.tiling == "blended":
            whole = self._geometry.scale.shape(self._geometry.input.extent.shape)
            _check_window(engine, self._footprint.window or whole, self._footprint)

        shares_windows = wants_large_tiles(self._footprint, engine.info.on_card) and self._footprint.window
        self._image_key = object() if shares_windows else None
        """The image's key in the engine's cache of windows for later tiles, if any. Tiles are then read in turn."""
        self._read_lock = threading.Lock() if shares_windows else nullcontext()

    def cut(self, box: Box, tile_bytes: int, tile_size: Triple | None = None) -> Iterator[Box]:
        """The tiles of a box of results. Each takes about `tile_bytes` of host memory, unless a size is given."""
        limits = TileLimits.of(self._engine, tile_bytes)
        if margins := self._margins:
            limits = limits._replace(fits=lambda shape: self._engine.fits(margins.with_room(shape)))
        chunk_height, _ = self.reader.source.chunk
        is_masked = bool(self._mask)
        shape = tile_shape(box.shape, self._geometry, limits, self._result_bytes, is_masked, tile_size, chunk_height)
        if tile_size or not self._coarse_mask:
            return box.split(shape)
        bands = box.split((*shape[:2], box.shape[2]))
        return (tile for band in bands for tile in cut_by_count(band, self._may_be_wanted(band), math.prod(shape)))

    def _may_be_wanted(self, box: Box) -> np.ndarray:
        assert self._coarse_mask is not None
        return ~self._coarse_mask.outside(self._geometry.locate(box), self._geometry.steps)

    def host_bytes(self, box: Box) -> int:
        """Roughly the host's memory for a tile. Patches outside the mask are not read."""
        unread = box.pixels - int(self._may_be_wanted(box).sum()) if self._coarse_mask else 0
        return (box.pixels - unread) * self._result_bytes + unread * self._product_bytes

    @cached_property
    def _product_bytes(self) -> int:
        return self._products.host_bytes(self._engine.info.on_card)

    @cached_property
    def _result_bytes(self) -> int:
        return bytes_per_result(self.reader.source, self._geometry, self._product_bytes, self._engine.info.on_card)

    @property
    def concurrency(self) -> int:
        """How many threads keep the engine busy."""
        return self._engine.concurrency

    def classify(self, box: Box, keep: Keep = np.copy) -> TileOutcome:
        """Read a tile, run the engine on it, and derive its products.

        An engine may call `keep`, to copy the probabilities of all of the tile straight to where they are wanted.
        """
        geometry = self._geometry

        # `covered` is the tile's input pixels, and `answered` the part of them that the network is run for.
        start = time.perf_counter()
        covered = geometry.locate(box)
        answered = covered
        outside = self._mask.outside(covered, geometry.steps) if self._mask else np.zeros((), bool)
        if outside.all():
            return TileOutcome(None, Counter(), 0)
        if self._mask and self._footprint.tiling != "windows":
            answered = _bounding_box(~outside, covered)
        seconds = Counter({"read": time.perf_counter() - start})

        seen = self.reader.nonzero_box(covered.index) if self._model.crops_zeros else geometry.input.extent
        place = TilePlace(geometry, box, answered.intersect(seen))
        is_masked = bool(outside.any())
        tile = None
        result = None
        objects = FoundObjects.none(covered) if self._margins and not place.answered.pixels else None
        if place.answered.pixels and self._margins:
            tile, result, objects = self._find_objects(self._margins, place, seen, seconds)
        elif place.answered == covered and geometry.packs_patches:
            result = self._run_packed(place, np.broadcast_to(~outside, box.shape), seconds)
        elif place.answered.pixels:
            tile = self._read(place.answered, seen, seconds)
            is_whole = place.answered == covered and not is_masked
            result = self._run(tile, place, is_whole, keep if is_whole else np.copy)
        if place.answered != covered or not result:
            result = self._pad_with_background(result, place, covered)
        seconds.update(Counter(result.seconds))

        start = time.perf_counter()
        read_pixels = partial(self._pixels_under, covered, tile)
        classified = ClassifiedTile(place, result, outside if is_masked else None, read_pixels, objects)
        parts = [product.part(classified) for product in self._products]
        seconds.update(Counter({"derive": time.perf_counter() - start}))
        masked_patches = int(outside.sum()) if geometry.patch else 0
        return TileOutcome(parts, seconds, box.pixels - masked_patches)

    def _find_objects(
        self, margins: Margins, place: TilePlace, seen: Box, seconds: Counter[str]
    ) -> tuple[Tile, Result, FoundObjects]:
        """Run the engine on a tile with a margin, and again with wider ones until no object of the tile is cut."""
        image = seen.intersect(self._geometry.answerable)
        for box in margins.boxes(place.answered, image, self._engine.fits):
            tile = self._read(box, seen, seconds)
            with suppress(ObjectCut):
                search = margins.search(place.answered, tile, image)
                result = self._run(tile, place._replace(answered=box), False, np.copy, search)
                break

        arrays = {name: array[:, *place.answered.within(box)] for name, array in result.arrays.items()}
        del arrays["seeds"]
        return tile, replace(result, arrays=arrays), FoundObjects(result.arrays["seeds"][0], box)

    def _read(self, answered: Box, seen: Box, seconds: Counter[str]) -> Tile:
        with self._read_lock:
            start = time.perf_counter()
            tile = lay_out(self._geometry, answered, seen, partial(self.reader.extremes, answered.index))
            scaling = self.reader.scaling(tile.box)
            read_start = time.perf_counter()
            volume = (self._image_key, answered.index) if self._image_key else None
            tile = replace(tile, pixels=self.reader.read(tile.box), scaling=scaling, volume=volume)
        seconds.update(Counter({"read": time.perf_counter() - read_start, "normalise": read_start - start}))
        return tile

    def _run(self, tile: Tile, place: TilePlace, is_whole: bool, keep: Keep, search: Search | None = None) -> Result:
        """Run the engine on a tile. `is_whole` says that it answers for all of the place, which no mask cuts."""
        request = self._products.request(place)
        has_all_pixels = place.answered.intersect(tile.box) == place.answered  # Resampling may skip some.
        if not (is_whole and has_all_pixels):
            request = replace(request, overlay=None)

        if request.unrounded:
            all_classes = tuple(range(self._model.classes))
            result = self._engine.run(tile, Request(all_classes, search=search))
            start = time.perf_counter()
            arrays = result.arrays | encode(result.probabilities, request, self._model)
            result = replace(result, arrays=arrays, seconds=result.seconds | {"derive": time.perf_counter() - start})
        else:
            result = self._engine.run(tile, replace(request, keep=keep, search=search))
        self.reader.examine(tile.results, tile.pixels, result.scaling)
        return result

    def _run_packed(self, place: TilePlace, wanted: np.ndarray, seconds: Counter[str]) -> Result:
        """Run the engine on the `wanted` of a tile's patches alone."""
        start = time.perf_counter()
        tile = read_packed(self.reader, place.results, wanted, self._engine.info.on_card)
        seconds.update(Counter({"read": time.perf_counter() - start}))

        result = self._engine.run(tile, Request(tuple(range(self._model.classes))))
        self.reader.examine(place.results, tile.pixels, result.scaling)
        arrays = encode(unpack(result.probabilities, wanted), self._products.request(place), self._model)
        return replace(result, arrays=arrays)

    def _pad_with_background(self, result: Result | None, place: TilePlace, covered: Box) -> Result:
        """A result for all that a tile covers, with background around the part that the network has answered for."""
        one_pixel = place._replace(answered=replace(covered, shape=(1, 1, 1)))
        background = _background(self._model, self._products.request(one_pixel))
        arrays = {name: np.tile(pixel, (1, *covered.shape)) for name, pixel in background.items()}
        if not result:
            return Result(arrays, self.reader.measured(covered))
        for name, part in result.arrays.items():
            arrays[name][:, *place.answered.within(covered)] = part
        return replace(result, arrays=arrays)

    def _pixels_under(self, place: Box, tile: Tile | None) -> np.ndarray:
        """The input pixels that get a result, from the tile if it holds them all."""
        if tile and place.intersect(tile.box) == place:
            return self._geometry.pick(tile.pixels[:, *place.within(tile.box)])
        return self._geometry.pick(self.reader.read(place))

    def results(self, boxes: Iterator[Box]) -> Iterator[tuple[Box, list[Any]]]:
        """The tiles' products in order, from as many threads as keep the engine busy."""
        batch_size = 4 * self.concurrency
        with ThreadPoolExecutor(self.concurrency) as threads:
            while batch := list(islice(boxes, batch_size)):
                classified = threads.map(self.classify, batch)
                for box, outcome in zip(batch, classified, strict=True):
                    yield box, outcome.parts or []


def _check_window(engine: Engine, window: Triple, footprint: Footprint) -> None:
    """Refuse a window that is too large for the device, and name one that would fit."""
    if engine.fits(window):
        return

    fitting_shape = largest_fitting_shape(window, engine.fits, footprint.alignment)
    excess = np.subtract(fitting_shape, footprint.min_input).clip(0)
    smaller = footprint.min_input + excess - excess % footprint.alignment

    wanted = "x".join(map(str, window[-footprint.axes :]))
    fitted = "x".join(map(str, smaller[-footprint.axes :]))
    advice = "it takes no other size" if footprint.is_fixed_size else f"--window {fitted} would fit"
    raise UsageError(f"{engine.info.device} has too little memory for this network's window of {wanted}: {advice}")


def _bounding_box(inside: np.ndarray, place: Box) -> Box:
    """The smallest box around the true pixels of an array that lies at `place`."""
    along = [np.flatnonzero(inside.any(other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
    start = [positions[0] for positions in along]
    stop = [positions[-1] + 1 for positions in along]
    return place.between(np.add(place.start, start), np.add(place.start, stop))


def _background(model: Model, request: Request) -> dict[str, np.ndarray]:
    """One encoded pixel that is surely of class 0, or of no sigmoid's."""
    pixel = np.zeros((model.classes, 1, 1, 1), np.float32)
    pixel[0] = model.activation == "softmax" or model.classes > model.head.scores
    return encode(pixel, request, model)
