"""How a run classifies each input, as its options say."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from gpuclassify.box import Triple, in_depth
from gpuclassify.engines.base.interface import Engine
from gpuclassify.errors import UsageError
from gpuclassify.images.base.sink import Packing
from gpuclassify.images.base.source import Grid, ReadOptions, Source
from gpuclassify.images.read import open_source
from gpuclassify.model.network import Adaptation, Model
from gpuclassify.options.keywords import Options
from gpuclassify.options.option import Recorded
from gpuclassify.options.table import TABLE
from gpuclassify.pipeline.adapting import choose_adaptation, choose_covering, choose_reading
from gpuclassify.pipeline.loop import TileLoop
from gpuclassify.pipeline.products.wanted import Products
from gpuclassify.pipeline.tiles import symmetries
from gpuclassify.pipeline.tiles.geometry import Covering, Geometry, Region, format_region
from gpuclassify.pipeline.tiles.mask import Mask, TissueMask, finds_tissue, within_specimen
from gpuclassify.pipeline.tiles.reader import TileReader
from gpuclassify.pipeline.tiles.scale.pixel_sizes import PixelSizes
from gpuclassify.pipeline.tiles.scale.working_size import WorkingImage, open_working_image
from gpuclassify.storage.location import Location


@dataclass(frozen=True)
class Settings:
    """How each input is classified. Its methods take the model as `adaptation` has changed it."""

    options: Mapping[str, Any]
    """The options as they were given. The fields below hold what has been worked out from them."""
    read: ReadOptions
    products: Products
    adaptation: Adaptation
    covering: Covering
    pixel_sizes: PixelSizes
    tile: Triple | None
    mask: Path | None
    finds_tissue: bool
    overwrite: bool
    packing: Packing

    def keeping(self, *names: str) -> Self:
        """The settings with only these products."""
        return replace(self, products=Products(product for product in self.products if product.name in names))

    def open(self, path: Location, model: Model, max_preload_bytes: int = 0) -> Source:
        """Open an input to be classified."""
        with ExitStack() as opened:
            source = opened.enter_context(open_source(path, self.read, model.channels, max_preload_bytes))
            if self.covering.patches or self.adaptation.pixel_size:
                whole = Geometry(self._grid(source), model, Covering(rescale=self.covering.rescale))
                source = open_working_image(source, whole, self.read, self.covering.patches, opened)
            opened.pop_all()
            return source

    def geometry(self, source: Source, model: Model) -> Geometry:
        if not isinstance(source, WorkingImage):
            return Geometry(self._grid(source), model, self.covering)
        rescale = "off" if self.covering.patches else self.covering.rescale
        covering = replace(self.covering, region=self._region_in(source), rescale=rescale)
        return Geometry(source.grid, model, covering)

    def _region_in(self, source: WorkingImage) -> Region:
        return source.locate(self.covering.region)

    def _grid(self, source: Source) -> Grid:
        """An input's grid, with any pixel size that was given."""
        grid = source.grid
        if self.adaptation.normalization.over == "volume":
            _check_depth_is_clear(grid)
        given = self.pixel_sizes.of(source.path)
        model_spacing = {axis: size for axis, size in grid.model_spacing.items() if axis not in given}
        return replace(grid, spacing=grid.spacing | given, model_spacing=model_spacing)

    def open_mask(self, source: Source, geometry: Geometry) -> Mask | None:
        """An input's mask, if there is one. Its `source` is the caller's to close."""
        if self.finds_tissue:
            return TissueMask(source.path, self.read, geometry.input)
        return Mask(self.mask, source.path, geometry.input, self.read.mask_dataset) if self.mask else None

    def applied(self, source: Source, geometry: Geometry) -> dict[str, Any]:
        """What one input's record holds besides: whatever changes its pixels though no option asked for it."""
        applied = {**source.recorded, **geometry.model.corrections}
        head = geometry.model.head
        if head.ending is None and head.gives_probabilities:
            applied["activation"] = "none"
        if source.specimen is not None:
            applied["no_specimen"] = "blank" if source.grid.blank else "transparent"
        if geometry.is_resampled_by_reader:
            applied["spacing"] = "as nnU-Net reads it"
        if geometry.scale.is_into_range:
            applied["rescale"] = _spell(geometry.scale.factors)
        return applied

    def loop(
        self,
        engine: Engine,
        source: Source,
        geometry: Geometry,
        mask: Mask | None = None,
        kept: Any = None,
        is_stopped: Callable[[], bool] = lambda: False,
    ) -> TileLoop:
        """The loop over one open image. `kept` stores its statistics between runs."""
        source, geometry, mask = self._seen(source, geometry, mask)
        reader = self.reader(source, geometry, mask, kept, is_stopped)
        return TileLoop(engine, reader, self.products, within_specimen(source, geometry.input, mask))

    def reader(
        self,
        source: Source,
        geometry: Geometry,
        mask: Mask | None = None,
        kept: Any = None,
        is_stopped: Callable[[], bool] = lambda: False,
    ) -> TileReader:
        """The reader of one open image's tiles. It refuses a scaling that spoils them, unless the user chose that."""
        recipe = self.adaptation.normalization
        crops = geometry.model.crops_zeros
        if recipe.fixed:
            is_chosen = self.options["normalize"] is not None
        else:
            is_chosen = bool(self.options["normalize_over"]) or "over" in str(self.options["normalize"])
        is_checked = not (is_chosen or crops)  # An nnU-Net's plans leave nothing open.
        return TileReader(
            source, geometry, recipe, kept, is_stopped, mask=mask, crops_zeros=crops, is_checked=is_checked
        )

    def _seen(self, source: Source, geometry: Geometry, mask: Mask | None) -> tuple[Source, Geometry, Mask | None]:
        """What the loop is shown of an image: all of it, unless a subclass cuts a part out."""
        return source, geometry, mask

    def recorded(self, image: Location | None = None) -> dict[str, Any]:
        """The options that change every output, of one input or of all, as its record holds them.

        `precision` is as it was asked for, so that a run may be resumed on another device.
        """
        values = {**self.options, **self._settled(image)}
        recorded = {}
        for name, option in TABLE.items():
            is_always = option.recorded is Recorded.ALWAYS
            is_changed = option.recorded is Recorded.UNLESS_DEFAULT and values[name] not in (None, option.default)
            if is_always or is_changed:
                recorded[name] = values[name]
        return recorded

    def _settled(self, image: Location | None) -> dict[str, Any]:
        """One spelling for the options that have several. None stands for what changes nothing."""
        adaptation = self.adaptation
        covering = self.covering
        sizes = self.pixel_sizes
        spacing = sizes.of(image) if image else sizes.every
        pixel_size = _spell(spacing[axis] for axis in "ZYX" if axis in spacing)
        table_name = sizes.table.name if sizes.table else None
        return {
            **asdict(self.read),
            "normalize": str(adaptation.normalization),
            "activation": adaptation.activation,
            "window": adaptation.window and _spell(adaptation.window),
            "folds": adaptation.folds and ",".join(adaptation.folds),
            "pixel_size": pixel_size or table_name,
            "region": format_region(covering.region) or None,
            "symmetries": symmetries.name(covering.views),
            "border": covering.border,
            "stride": covering.stride if covering.stride > 1 else None,
            "working_size": adaptation.pixel_size and _spell(filter(None, adaptation.pixel_size)),
            "overlap": None if covering.overlap == Covering.overlap else covering.overlap,
            "rescale": _spell(covering.rescale) if isinstance(covering.rescale, tuple) else covering.rescale,
        }


def _check_depth_is_clear(grid: Grid) -> None:
    """Refuse to measure volumes in a stack that has no depth, unless it is a series in time."""
    long_axes = {letter for letter, size in zip(grid.axes, grid.stack, strict=False) if size > 1}
    if grid.depth_axis is None and long_axes - {"T"}:
        raise UsageError(
            f"statistics are taken of each volume, and this image's axes are {grid.axes}YX: name the depth Z with "
            "--axes, or add --normalize-over plane"
        )


def _spell(sides: Iterable[float]) -> str:
    return "x".join(f"{side:.12g}" for side in sides)


def make_settings(options: Options, model: Model) -> Settings:
    """The settings that some options come to, for a model as it was read. Raises `UsageError`."""
    is_tissue = finds_tissue(options["mask"])
    mask = None if is_tissue else options["mask"]
    adaptation = choose_adaptation(options, model)
    model = adaptation.apply(model)
    read = choose_reading(options, model)
    if mask is None and read.mask_dataset is not None:
        raise UsageError("--mask-dataset needs --mask")
    if options["mask"] is None and adaptation.normalization.over == "mask":
        raise UsageError("--normalize-over mask needs --mask")
    return Settings(
        options=dict(options),
        read=read,
        products=Products.wanted(options, model),
        adaptation=adaptation,
        covering=choose_covering(options, model),
        pixel_sizes=PixelSizes.parse(options["pixel_size"]),
        tile=_tile(options["tile"]),
        mask=mask.absolute() if mask else None,
        finds_tissue=is_tissue,
        overwrite=options["overwrite"],
        packing=options.group(Packing),
    )


def _tile(size: tuple[int, ...] | None) -> Triple | None:
    """`--tile` along z, y and x. YxX sets no limit on the depth."""
    if not size:
        return None
    if len(size) == 1:
        size *= 3
    return in_depth(size, sys.maxsize)
