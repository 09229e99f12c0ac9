"""Draws pieces of a run's work, evenly from all of it: whole inputs where those are small, and else cutouts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify.box import Box, Triple, triple
from gpuclassify.images.base.source import DerivedSource, Source
from gpuclassify.images.write import suffix_of
from gpuclassify.images.writers import zarr
from gpuclassify.model.network import Model
from gpuclassify.pipeline.products.catalogue import HeatMap
from gpuclassify.pipeline.run.cost.cutter import Cutter, PieceShape
from gpuclassify.pipeline.run.cost.dry_run import Preview
from gpuclassify.pipeline.run.cost.sizes import Size, size_of
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.run.plan.identity import UNREAD
from gpuclassify.pipeline.run.plan.names import output_names
from gpuclassify.pipeline.run.plan.shards import ALONE
from gpuclassify.pipeline.run.plan.work import Unit, UnitKind
from gpuclassify.pipeline.run.pools.worker_count import BYTES_PER_SECOND
from gpuclassify.pipeline.settings import Settings
from gpuclassify.pipeline.tiles.geometry import Geometry, Region
from gpuclassify.pipeline.tiles.mask import EVERY_PIXEL, Mask
from gpuclassify.pipeline.tiles.scale.working_size import WorkingImage
from gpuclassify.pipeline.tiles.sizing import TileLimits


@dataclass(frozen=True)
class CutoutSettings(Settings):
    """Settings under which the network and the statistics see nothing outside the region, which has all its ends.

    Under `--region` the statistics are still those of whole planes or volumes, which may take hours to measure.
    Those of a cutout cost as much for each pixel as they do in the real run.
    """

    @classmethod
    def of(cls, settings: Settings, region: Region) -> "CutoutSettings":
        return replace(cls(**vars(settings)), covering=replace(settings.covering, region=region))

    def _region_in(self, source: WorkingImage) -> Region:
        return self.covering.region  # It counts that image's pixels already.

    def _seen(self, source: Source, geometry: Geometry, mask: Mask | None) -> tuple[Source, Geometry, Mask | None]:
        cutout = _Cutout(source, self.covering.region)
        covering = replace(geometry.covering, region=(), border="mirror")
        inner = Geometry(replace(cutout.grid, spacing=geometry.input.grid.spacing), geometry.model, covering)
        corner = geometry.corner.grow(geometry.model.footprint.halo) if covering.patches else geometry.corner
        return cutout, inner, _MaskFrom(mask, corner) if mask else None


class _Cutout(DerivedSource):
    """A region of an open image."""

    def __init__(self, whole: Source, region: Region) -> None:
        self._starts = [part.start for part in region]
        *stack, height, width = (part.stop - part.start for part in region)
        super().__init__(whole, replace(whole.grid, height=height, width=width, stack=tuple(stack)))

    def read(self, plane: tuple[int | slice, ...], rows: slice, cols: slice) -> np.ndarray:
        *stack, rows, cols = map(_moved, (*plane, rows, cols), self._starts)
        return self.original.read(tuple(stack), rows, cols)


def _moved(place: int | slice, by: int) -> Any:
    return slice(place.start + by, place.stop + by) if isinstance(place, slice) else place + by


class _MaskFrom(Mask):
    """A mask whose places count from a corner."""

    def __init__(self, whole: Mask, corner: Box) -> None:
        self._whole = whole
        self._corner = corner

    @property
    def coarse(self) -> Mask | None:
        whole = self._whole.coarse
        return _MaskFrom(whole, self._corner) if whole else None

    def outside(self, place: Box, steps: Triple = EVERY_PIXEL) -> np.ndarray:
        index = tuple(map(_moved, place.index, self._corner.index))
        start = triple(map(_moved, place.start, self._corner.start))
        return self._whole.outside(Box(start, place.shape, index), steps)


GOLDEN_STEP = (math.sqrt(5) - 1) / 2
"""Steps of this share around a circle are evenly spread, wherever they stop."""
CUTOUT_WORK = int(BYTES_PER_SECOND)
"""A pool takes this for a second's work, and so deals cutouts one by one, to all its workers."""


@dataclass(frozen=True)
class SamplePiece:
    """One unit of a sample."""

    unit: Unit
    worth: float
    """The run's pixels that are as much work."""
    sizes: dict[str, Size]
    """The sizes of its outputs, by content and in their order."""
    is_cutout: bool = False


class Sampler:
    """Draws samples from the inputs that have work left. Each one goes on from where the last ended."""

    def __init__(self, previews: Sequence[Preview], model: Model, limits: TileLimits) -> None:
        self._previews = previews
        self._model = model
        self._limits = limits
        self._cutters: dict[int, Cutter] = {}
        self._place = 0.0

    def smallest(self, folder: Path) -> SamplePiece:
        """A piece of next to no pixels, with every output."""
        first = self._previews[0]
        cutter = self._cutter(first)
        shape = cutter.smallest_shape
        return self._cutout(first, shape, cutter.region(shape, 0.5), folder / "speck", pictures=True)

    def draw(self, worth: float, count: int, folder: Path) -> list[SamplePiece]:
        """About so many pieces that together are worth so much, or all that there are. Results go to `folder`."""
        max_worth = worth / count
        pieces = dict[tuple[int, ...], SamplePiece]()
        total = 0.0
        for preview, place in self._places(max_worth):
            is_whole = math.prod(preview.shape) <= max_worth
            shape = preview.shape if is_whole else self._cutter(preview).shape(max_worth)
            region = () if shape == preview.shape else self._cutter(preview).region(shape, place)
            key = (preview.unit.item.number, *(part.start for part in region))
            if key in pieces or (region and not self._cutter(preview).density(region)):
                continue

            name = folder / str(len(pieces))
            if region:
                is_one_plane = math.prod(preview.shape[:-2]) == 1  # A stack has one picture, of one plane.
                has_thumbnail = any(isinstance(product, HeatMap) for product in preview.unit.settings.products)
                pieces[key] = self._cutout(preview, shape, region, name, pictures=is_one_plane and not has_thumbnail)
            else:
                share = math.prod(shape) / preview.pixels
                sizes = {content: size.part(share) for content, size in preview.sizes.items()}
                pieces[key] = SamplePiece(_redirect(preview.unit, preview.unit.settings, name), math.prod(shape), sizes)

            total += pieces[key].worth
            if total >= worth:
                break
        return [pieces[key] for key in sorted(pieces)]

    def _places(self, max_worth: float) -> Iterator[tuple[Preview, float]]:
        """Inputs, each with a place in it from 0 to 1. They come as often as they have pieces, and all in the end."""
        counts = np.ceil([preview.pixels_left / max_worth for preview in self._previews])
        ends = counts.cumsum()
        for _ in range(int(8 * ends[-1])):
            self._place = (self._place + GOLDEN_STEP) % 1
            position = self._place * ends[-1]
            index = ends.searchsorted(position, "right")
            position_in_input = position - ends[index] + counts[index]
            yield self._previews[index], position_in_input / counts[index]

    def _cutter(self, preview: Preview) -> Cutter:
        number = preview.unit.item.number
        if number not in self._cutters:
            with OpenImage(replace(preview.unit, identity=UNREAD), self._model) as image:
                self._cutters[number] = Cutter(image, self._limits)
        return self._cutters[number]

    def _cutout(self, preview: Preview, shape: PieceShape, region: Region, name: Path, pictures: bool) -> SamplePiece:
        """A region as a piece. Like a part of a large store, it takes no fingerprint, and finds its stores made."""
        settings = CutoutSettings.of(preview.unit.settings, region)
        products = settings.products if pictures else settings.products.without_pictures()
        unit = _redirect(preview.unit, replace(settings, products=products), name)
        unit = replace(unit, item=replace(unit.item, work=CUTOUT_WORK), kind=UnitKind.REST, identity=UNREAD)
        with OpenImage(unit, self._model) as image:
            for target in image.targets:
                if target.is_store:
                    zarr.create_store(target.path, target.layout, image.chunking)
            sizes = {target.layout.content: size_of(image, target) for target in image.targets}

        cutter = self._cutter(preview)
        density = cutter.density(region)
        sizes = {content: size._replace(bytes=round(density * size.bytes)) for content, size in sizes.items()}
        return SamplePiece(unit, density * cutter.worth(shape), sizes, is_cutout=True)


def _redirect(unit: Unit, settings: Settings, name: Path) -> Unit:
    """The unit with these settings, and with outputs whose names begin with `name`."""
    outputs = output_names(Path(f"{name}{suffix_of(unit.item.format)}"), unit.item.format, settings.products)
    item = replace(unit.item, outputs=outputs, shard=ALONE)
    return replace(unit, item=item, settings=replace(settings, overwrite=False))
