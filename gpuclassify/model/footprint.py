"""All that the pipeline knows of a network's geometry."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from gpuclassify.box import NO_HALO, Halo, Triple, triple
from gpuclassify.model.errors import InvalidModel


@dataclass(frozen=True)
class Footprint:
    """How a network covers an image. For a 2-D network, every depth is 1 and no halo has any."""

    tiling: Literal["windows", "tiles", "blended"]
    """One answer for each window; a local network, on tiles with a halo; or a global one, on blended windows."""
    axes: int
    """2 or 3."""
    halo: Halo
    """How far around a pixel the input can change its result. A global network's halo is its rim."""
    rim: Halo = NO_HALO
    """What the output lacks of the input. A patch model's rim is its halo."""
    alignment: Triple = (1, 1, 1)
    """The total stride: moving the input by a multiple of it moves the output likewise."""
    min_input: Triple = (1, 1, 1)
    """The smallest input. The others that the stride fits are larger by multiples of `alignment`."""
    window: Triple | None = None
    """The input taken at once: a patch, a global network's window, or the one size that the network takes."""
    is_fixed_size: bool = False
    """Whether the network takes no other input than `window`."""
    reason: str = ""
    """Why the network has this tiling, naming the operator that decided it."""

    def fitted(self, wanted: Iterable[int]) -> Triple:
        """The smallest input that the network takes and that is as large as wanted, unless its size is fixed."""
        if self.is_fixed_size:
            return self.min_input
        sides = []
        for side, min_side, stride in zip(wanted, self.min_input, self.alignment, strict=True):
            aligned = side + (min_side - side) % stride
            sides.append(max(aligned, min_side))
        return triple(sides)


def with_window(footprint: Footprint, window: Triple) -> Footprint:
    """The footprint with another window, which the network must be able to take."""

    def spelled(sides: Iterable[int]) -> str:
        return "x".join(map(str, list(sides)[-footprint.axes :]))

    if tuple(window) == footprint.window:
        return footprint
    if footprint.is_fixed_size:
        raise InvalidModel(
            f"it takes {spelled(footprint.min_input)} pixels and no other size, so --window cannot change it"
        )
    if footprint.tiling == "tiles":
        raise InvalidModel("it is fully convolutional, and runs as on the whole image, so it has no window")
    z, y, x = footprint.fitted(window)
    if (z, y, x) != tuple(window) or (footprint.axes == 2 and z != 1):
        raise InvalidModel(f"its stride does not fit a window of {spelled(window)}; {spelled((z, y, x))} would do")
    return replace(footprint, window=(z, y, x))
