"""Checks the options of a run, which the command line and Python spell alike."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.errors import UsageError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.model.onnx import announce_scaling
from gpuclassify.pipeline.tiles.geometry import Region, format_region, parse_region
from gpuclassify.pipeline.tiles.products import Products

Group = TypeVar("Group", ReadOptions, Products)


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


class Options:
    """Keyword options, taken out one by one so that a misspelt one is left over. None means the default."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._left, self._known = dict(given), list[str]()

    def take(self, name: str, default: Any = None) -> Any:
        self._known.append(name)
        value = self._left.pop(name, None)
        return default if value is None else value

    def choice(self, name: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        value = self.take(name, choices[0])
        if value not in choices:
            raise UsageError(f"--{name} {value!r} is not one of {', '.join(choices)}")
        return value

    def path(self, name: str) -> Path | None:
        value = self.take(name)
        return None if value is None else Path(value).absolute()

    def group(self, kind: type[Group]) -> Group:
        return kind(**{field.name: self.take(field.name, field.default) for field in fields(kind)})

    def tile(self) -> int | None:
        value = self.take("tile")
        if value is not None and not (isinstance(value, Integral) and int(value) > 0):
            raise UsageError(f"--tile {value!r} is not a number of pixels, 1 or more")
        return None if value is None else int(value)

    def border(self) -> str:
        return self.choice("border", ("mirror", "valid"))

    def normalization(self, model: Model) -> Normalization:
        value = self.take("normalize")
        if value is None:
            announce_scaling(model)
            return model.normalization or Normalization()
        return Normalization.parse(":".join(map(str, value)) if isinstance(value, tuple | list) else str(value))

    def engine(self) -> EngineOptions:
        device = self.take("device", "auto")
        if not re.fullmatch(r"auto|cpu|all|cuda(:[0-9]{1,4})?", str(device)):
            raise UsageError(f"--device {device!r} is not one of auto, cpu, cuda, cuda:N, all")
        return EngineOptions(
            device,
            self.choice("engine", ("auto", "sgemm", "fused", "dense")),
            self.choice("precision", ("auto", "fp16", "fp32")),
            self.choice("driver", ("auto", "pycuda", "cupy")),
        )

    def settings(self, model: Model, precision: str) -> Settings:
        products, region = self.group(Products), self.take("region")
        products.check(model)
        return Settings(
            read=self.group(ReadOptions),
            products=products,
            normalization=self.normalization(model),
            border=self.border(),
            tile=self.tile(),
            region=() if region is None else parse_region(str(region)),
            mask=self.path("mask"),
            overwrite=bool(self.take("overwrite")),
            precision=precision,
        )

    def refuse_others(self) -> None:
        if self._left:
            raise UsageError(f"unknown option {', '.join(self._left)}: the options are {', '.join(self._known)}")
