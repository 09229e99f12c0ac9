"""How a run classifies each input, as its options say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuclassify.images.base.source import ReadOptions, Source
from gpuclassify.model.adaptation import Adaptation, AnyModel
from gpuclassify.model.normalization import Normalization
from gpuclassify.model.onnx import announce_scaling
from gpuclassify.options.table import Options
from gpuclassify.pipeline.tiles.geometry import Geometry, Region, format_region, parse_region
from gpuclassify.pipeline.tiles.products import Products


@dataclass(frozen=True)
class Settings:
    """How each input is classified."""

    read: ReadOptions
    products: Products
    normalization: Normalization
    border: str
    tile: int | None
    region: Region
    mask: Path | None
    overwrite: bool
    precision: str
    """As asked for. What `auto` came to does not count, so that a run may be resumed on another device."""

    @property
    def adaptation(self) -> Adaptation:
        return Adaptation(self.normalization)

    def geometry(self, source: Source, model: AnyModel) -> Geometry:
        return Geometry(source.grid, self.products.halo(model), self.border, self.region)

    def recorded(self) -> dict[str, Any]:
        """Those that change the pixels of every output, by their options' names.

        A new one is listed only where it differs from its default, or it would disown finished work.
        """
        return {
            "border": self.border,
            "normalize": str(self.normalization),
            "precision": self.precision,
            "region": format_region(self.region) or None,
            **{key: getattr(self.read, key) for key in ("dataset", "series", "channel", "axes", "invert")},
        }


def take_normalization(options: Options, model: AnyModel) -> Normalization:
    value = options.take("normalize")
    if value is None:
        announce_scaling(model)
        return model.normalization or Normalization()
    return Normalization.parse(":".join(map(str, value)) if isinstance(value, tuple | list) else str(value))


def take_settings(options: Options, model: AnyModel, precision: str) -> Settings:
    products, region, mask = options.group(Products), options.take("region"), options.take("mask")
    products.check(model)
    return Settings(
        read=options.group(ReadOptions),
        products=products,
        normalization=take_normalization(options, model),
        border=options.take("border"),
        tile=options.take("tile"),
        region=() if region is None else parse_region(str(region)),
        mask=mask and mask.absolute(),
        overwrite=options.take("overwrite"),
        precision=precision,
    )
