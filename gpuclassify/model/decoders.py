"""What a model says of how its maps become objects. `engines/base/decoders/` has the algorithms."""

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

from gpuclassify.model.errors import InvalidModel

RANGES: dict[str, tuple[float, float]] = {
    "threshold": (0, 1),
    "nms_threshold": (0, 1),
    "flow_threshold": (0, 1000),
    "diameter": (1, 4096),
    "network_diameter": (1, 4096),
    "rays": (3, 512),
    "grid": (1, 256),
    "alignment": (1, 4096),
}
"""The lowest and the highest value of some settings. No other is negative."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """The settings that all decoders have. A field with an option's name is that option's default."""

    name: ClassVar[str]
    reads: ClassVar[Literal["network maps", "resampled maps", "probabilities"]]
    """The network's outputs as it gives them, those on the input's pixels, or the finished probabilities."""

    threshold: float = 0.5
    """The probability over which a pixel is inside an object."""
    min_size: int = 0
    """Objects of fewer pixels are dropped."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            lowest, highest = RANGES.get(name, (0, math.inf))
            numbers = value if isinstance(value, tuple) else (value,)
            if not all(number is None or lowest <= number <= highest for number in numbers):
                raise InvalidModel(f"its {name.replace('_', ' ')} is {value}, and not from {lowest} to {highest}")

    @property
    def shape_maps(self) -> int:
        """How many of the network's outputs describe shapes. They follow the scores, and get no activation."""
        return 0

    @property
    def threshold_logit(self) -> float:
        """The score whose sigmoid is the threshold."""
        if self.threshold in (0, 1):
            return math.inf if self.threshold else -math.inf
        return math.log(self.threshold / (1 - self.threshold))


@dataclass(frozen=True, kw_only=True)
class Flows(Decoder):
    """Cellpose's maps: a logit, and then 5 dy and 5 dx of a unit vector that leads to the object's middle."""

    name: ClassVar = "flows"
    reads: ClassVar = "resampled maps"

    min_size: int = 15
    flow_threshold: float = 0.4
    """The largest mean square by which an object's flows may differ from those of its shape. 0 keeps all."""
    diameter: float = 30.0
    """The objects' diameter, in the input's pixels."""
    network_diameter: float = 30.0
    """The diameter that images are resampled to."""

    @property
    def shape_maps(self) -> int:
        return 2


@dataclass(frozen=True, kw_only=True)
class Polygons(Decoder):
    """StarDist's maps: a logit, and then the distance to the object's edge along each of some evenly spread rays."""

    name: ClassVar = "polygons"
    reads: ClassVar = "network maps"

    nms_threshold: float = 0.4
    """The share of the smaller one's area that two polygons may have in common."""
    rays: int = 32
    grid: tuple[int, int] = (1, 1)
    """The pixels from one polygon's centre to the next, along y and x."""
    alignment: tuple[int, int] = (1, 1)
    """StarDist pads an image to a multiple of this, and has no centres at the edge of the padded image."""

    @property
    def shape_maps(self) -> int:
        return self.rays


@dataclass(frozen=True, kw_only=True)
class Watershed(Decoder):
    """For a model of classes: seeds grow through the boundary class or, without one, through the objects' class."""

    name: ClassVar = "watershed"
    reads: ClassVar = "probabilities"

    min_size: int = 16
    objects: int = 1
    """The class of the objects' insides."""
    boundary: int | None = None
    """The class that parts them."""


def describe_decoder(decoder: Decoder) -> dict[str, Any]:
    """A decoder as JSON data. Model files and results store this, so a new field needs a new version of both."""
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(decoder).items()}
    return {"name": decoder.name, **settings}
