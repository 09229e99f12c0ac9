"""The rotations and reflections over which a model's answer is averaged.

Every view must answer for the same pixel: the one at (rows // 2, columns // 2) of its window. An even or oblong
window reaches further on some sides of that pixel than on others, and turning the image moves those sides.
"""

from gpuclassify.box import Box, Halo
from gpuclassify.engines.base.interface import Pass, View, Vote

_ROTATIONS = [(False, False, False), (False, True, True), (True, True, False), (True, False, True)]
VIEWS = [View((False, y, x != mirrored), swap) for mirrored in (False, True) for y, x, swap in _ROTATIONS]
"""The four rotations, then those of the mirror image."""


def halo(own: Halo, views: int) -> Halo:
    """How far a pixel's windows reach in all the views together."""
    reach = max(*own.before, *own.after)
    return own if views == 1 else Halo((0, reach, reach), (0, reach, reach))


def votes(results: Box, own: Halo, views: int) -> tuple[Vote, ...]:
    return tuple((Pass(results.grow(view.halo_before_turning(own)), results, view),) for view in VIEWS[:views])
