"""What every decoder takes and gives.

A decoder sees the maps of a box: a tile with a margin. The box's *rim* is those of its sides at which the image goes
on. An object is named by its *seed*, a pixel that every box which holds the whole object agrees on.
"""

from dataclasses import dataclass

import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.model.decoders import Decoder

FAR = 2**29
"""How far away the rim is taken to be, on a side that has none."""


@dataclass(frozen=True)
class Search:
    """A search for objects in the maps of one box. Other boxes are counted from its start."""

    decoder: Decoder
    shape: Triple
    wanted: Box
    """The pixels whose objects must be those of the whole image."""
    image: Box
    """The whole plane or volume."""
    zoom: tuple[float, ...] = (1.0, 1.0, 1.0)
    """The factors by which the image is resampled for the network, along z, y and x."""
    resampled: "Search | None" = None
    """If it is resampled, the same search in the box of the network's own maps."""
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    """The proportions of a pixel."""
    classes_overlap: bool = False
    """Whether the classes are independent sigmoids, so that an object's class includes its boundary."""

    @property
    def wanted_slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.wanted.start, self.wanted.stop))

    @property
    def in_maps(self) -> "Search":
        """The search in the box of the maps that its decoder reads."""
        return self.resampled if self.resampled and self.decoder.reads == "network maps" else self

    @property
    def rim(self) -> np.ndarray:
        """(start or stop, axis): where the maps end although the image goes on."""
        start = np.where(np.less(self.image.start, 0), 0, -FAR)
        stop = np.where(np.greater(self.image.stop, self.shape), self.shape, FAR)
        return np.array([start, stop])

    def is_near_rim(self, starts: np.ndarray, stops: np.ndarray, distance: float) -> np.ndarray:
        """Whether boxes come nearer to the rim than this. Their corners are (box, axis), for the last axes."""
        rim_start, rim_stop = self.rim[:, -starts.shape[-1] :]
        return ((starts < rim_start + distance) | (stops > rim_stop - distance)).any(-1)

    def is_wanted(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Whether boxes hold a wanted pixel."""
        axes = starts.shape[-1]
        start, stop = np.array([self.wanted.start, self.wanted.stop])[:, -axes:]
        return ((starts < stop) & (stops > start)).all(-1)


class ObjectCut(Exception):
    """What lies beyond the rim might change the wanted pixels, so the search needs a wider margin."""
