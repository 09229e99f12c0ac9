"""How raw pixel values become the network's input."""

import math
from dataclasses import dataclass
from typing import Literal

from gpuclassify.errors import UsageError

PERCENTILES = (0.0025, 0.9975)


def percentile_ranks(count: int) -> tuple[int, int]:
    """Where, among `count` values in ascending order, the two that `percentile` maps to 0 and 1 stand."""
    return int(PERCENTILES[0] * count), int(PERCENTILES[1] * count)


@dataclass(frozen=True)
class Normalization:
    """`range` maps low to 0 and high to 1, and clips; `percentile` takes those two from each whole plane."""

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

    def __str__(self) -> str:
        if self.kind != "range":
            return self.kind
        return ":".join(repr(float(value)).removesuffix(".0") for value in (self.low, self.high))
