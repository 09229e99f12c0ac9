"""Runs the decoder that a search names."""

import numpy as np

from gpuclassify.engines.base.decoders import flows, polygons, watershed
from gpuclassify.engines.base.decoders.search import Search
from gpuclassify.model.decoders import Flows, Polygons, Watershed


def decode(maps: np.ndarray, search: Search) -> np.ndarray:
    """Uint32 (1, z, y, x): 1 + the flat index of each pixel's seed, or 0. Raises `ObjectCut`.

    `maps` is float32 (map, z, y, x): what the decoder `reads`.
    """
    match search.decoder:
        case Flows() as decoder:
            seeds = flows.decode(maps[:, 0], decoder, search)
        case Polygons() as decoder:
            seeds = polygons.decode(maps[:, 0], decoder, search)
        case Watershed() as decoder:
            seeds = watershed.decode(maps, decoder, search)
    return seeds.reshape(1, *search.shape)
