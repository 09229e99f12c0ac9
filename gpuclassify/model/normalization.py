"""How raw pixel values become the network's input."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpuclassify.errors import UsageError

PERCENTILES = (0.0025, 0.9975)


def percentile_ranks(count: int) -> tuple[int, int]:
    """Where, among `count` values in ascending order, the two that `percentile` maps to 0 and 1 stand."""
    return int(PERCENTILES[0] * count), int(PERCENTILES[1] * count)


class Stretch(NamedTuple):
    """What is done to one channel: (pixel - offset) / scale, clipped to the limits. What is not finite then is 0."""

    offset: float = 0.0
    scale: float = 1.0
    least: float = -math.inf
    most: float = math.inf


Scaling = tuple[Stretch, ...]
"""A normalisation once its statistics are measured: a stretch for each channel, or one for all."""


def between(low: float, high: float) -> Scaling:
    """Maps low to 0 and high to 1, and clips. If they are equal, it is a step."""
    return (Stretch(float(low), float(high) - float(low), 0.0, 1.0),)


@dataclass(frozen=True)
class Normalization:
    """A recipe. `range` maps low to 0 and high to 1, and clips; `percentile` takes those two from each whole plane."""

    kind: Literal["percentile", "none", "range"] = "percentile"
    low: float = 0.0
    high: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "Normalization":
        """Read `percentile`, `none` or `LO:HI`."""
        if text == "percentile":
            return cls("percentile")
        if text == "none":
            return cls("none")
        try:
            low, high = map(float, text.split(":"))
        except ValueError:
            raise UsageError(f"the normalisation {text!r} is not percentile, none or LO:HI") from None
        if not (math.isfinite(high - low) and low < high):
            raise UsageError(f"the normalisation {text!r} needs finite numbers, with LO below HI")
        return cls("range", low, high)

    @property
    def fixed(self) -> Scaling | None:
        """Its scaling, unless that depends on the pixels."""
        return {"none": (Stretch(),), "range": between(self.low, self.high)}.get(self.kind)

    def __str__(self) -> str:
        if self.kind != "range":
            return self.kind
        return ":".join(repr(float(value)).removesuffix(".0") for value in (self.low, self.high))
