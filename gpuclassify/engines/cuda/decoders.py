"""Launches the kernels that find objects. `engines/base/decoders/` has their twins on the CPU, and the constants."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import accumulate
from types import ModuleType
from typing import ClassVar

import numpy as np

from gpuclassify.engines.base.decoders import flows, polygons, watershed
from gpuclassify.engines.base.decoders.search import Search
from gpuclassify.gpu.cache import compile_all
from gpuclassify.gpu.driver import Driver, Stream
from gpuclassify.kernels.decoders import structs
from gpuclassify.kernels.operands import ceil_div, round_up, struct
from gpuclassify.kernels.source import assemble
from gpuclassify.model.decoders import Decoder, Flows, Polygons, Watershed

BLOCKS_PER_MULTIPROCESSOR = 16
"""For the kernels whose blocks take one object, or one row of pixels, after another."""
ROUNDS = 24
"""The rounds of suppression or of merging. What is still open after these is left to the host."""
MAX_WORK_FACTOR = 4
"""A card may do so many times the work that the host may."""


def _constants(module: ModuleType, names: str) -> str:
    """Some of a module's numbers, as CUDA source."""
    values = {name: getattr(module, name) for name in names.split()}
    return "".join(f"constexpr {type(value).__name__} {name} = {value};\n" for name, value in values.items())


def scratch_pixels(search: Search) -> int:
    """The pixels that a search needs scratch for: those of the maps, or of the result."""
    return max(math.prod(search.shape), math.prod(search.in_maps.shape))


def _swap(argument: np.ndarray, field: str) -> None:
    """Exchange the array that a kernel has read with the other, which it has written."""
    written = int(argument[f"other_{field}"])
    argument[f"other_{field}"] = argument[field]
    argument[field] = written


class CardDecoder(ABC):
    """One decoder's kernels, loaded on a card."""

    kernel_names: ClassVar[str]
    threads: ClassVar[int] = 128
    """In each block."""

    def __init__(self, driver: Driver, stream: Stream, decoder: Decoder, classes: int) -> None:
        self._classes = classes
        self._driver = driver
        self._stream = stream
        self._shared_bytes = structs.EDGE_BYTES * (decoder.shape_maps + 1)
        (code,) = compile_all(driver, [self.source(decoder)])
        self._kernels = {name: driver.load(code, name, self._shared_bytes) for name in self.kernel_names.split()}

    @classmethod
    @abstractmethod
    def source(cls, decoder: Decoder) -> str: ...

    @staticmethod
    def inputs(search: Search) -> dict[str, np.ndarray]:
        """The arrays that are uploaded with a tile."""
        return {}

    @staticmethod
    @abstractmethod
    def _scratch(pixels: int) -> dict[str, int]:
        """The bytes of each array that the kernels work in."""

    @classmethod
    def scratch_bytes(cls, pixels: int) -> int:
        return sum(round_up(size, 256) for size in cls._scratch(pixels).values())

    def launch(self, search: Search, maps: int, addresses: Mapping[str, int]) -> None:
        """Queue the kernels. `addresses` has those of `inputs`, and of `scratch`, `seeds` and `outcome`."""
        decoder = search.decoder
        in_maps = search.in_maps
        planes, rows, cols = in_maps.shape
        shared = struct(
            structs.SEARCH,
            maps=maps,
            seeds=addresses["seeds"],
            outcome=addresses["outcome"],
            wanted=[in_maps.wanted.start[1:], in_maps.wanted.stop[1:]],
            rim=in_maps.rim[:, 1:],
            planes=planes,
            rows=rows,
            cols=cols,
            min_size=min(decoder.min_size, planes * rows * cols + 1),
            threshold=decoder.threshold if decoder.reads == "probabilities" else decoder.threshold_logit,
        )
        sizes = self._scratch(scratch_pixels(search))
        starts = accumulate((round_up(size, 256) for size in sizes.values()), initial=addresses["scratch"])
        arrays = dict(zip(sizes, starts, strict=False)) | {name: addresses[name] for name in self.inputs(search)}
        self._launch(search, {"search": shared, **arrays})

    @abstractmethod
    def _launch(self, search: Search, fields: dict[str, object]) -> None:
        """`fields` are those of the kernels' argument that every decoder fills in the same way."""

    def _for_each(self, name: str, count: int, argument: np.ndarray) -> None:
        """Launch a kernel with a thread for each of so many pixels or sites."""
        shape = max(ceil_div(count, self.threads), 1), self.threads, self._shared_bytes
        self._driver.launch(self._kernels[name], shape, argument, self._stream)

    def _fill_card(self, name: str, argument: np.ndarray) -> None:
        """Launch a kernel that shares its work out among any number of blocks."""
        self._for_each(name, self._driver.card.multiprocessors * BLOCKS_PER_MULTIPROCESSOR * self.threads, argument)


class CardFlows(CardDecoder):
    kernel_names = "reset follow seed grow assign find_middles diffuse compare drop fill_holes name_pixels"
    threads = 256  # One block spreads the heat through the largest object, and all others wait for it.

    @classmethod
    def source(cls, decoder: Decoder) -> str:
        names = "FLOW_GAIN MAX_SPEED STEPS_BETWEEN_CHECKS RESTING_SPEED SEED_POINTS SEED_RADIUS GROWTH_POINTS RIM_WIDTH"
        return assemble("decoders/flows.cu", {"THREADS": cls.threads}, _constants(flows, names))

    @staticmethod
    def _scratch(pixels: int) -> dict[str, int]:
        sizes = {"object_count": 4, "objects": structs.OBJECT_BYTES * (pixels // flows.SEED_POINTS + 1)}
        sizes |= dict.fromkeys(("arrivals", "ends", "labels", "other_labels"), 4 * pixels)
        return sizes | dict.fromkeys(("heat", "other_heat"), 8 * pixels)

    def _launch(self, search: Search, fields: dict[str, object]) -> None:
        assert isinstance(search.decoder, Flows)
        pixels = math.prod(search.shape)
        argument = struct(
            structs.FLOWS,
            **fields,
            steps=flows.step_count(search),
            max_size=flows.max_size(search),
            flow_threshold=search.decoder.flow_threshold,
        )
        for name in ("reset", "follow", "seed"):
            self._for_each(name, pixels, argument)
        for name in ("grow",) * flows.GROWTH_STEPS + ("assign",):
            self._for_each(name, pixels, argument)
            _swap(argument, "labels")
        if search.decoder.flow_threshold:
            self._for_each("find_middles", pixels, argument)
            self._fill_card("diffuse", argument)
            self._for_each("compare", pixels, argument)
        self._for_each("drop", pixels, argument)
        self._fill_card("fill_holes", argument)
        self._for_each("name_pixels", pixels, argument)


class CardPolygons(CardDecoder):
    kernel_names = "reset open_sites nominate settle name_pixels"

    @classmethod
    def source(cls, decoder: Decoder) -> str:
        constants = _constants(polygons, "MIN_RAY MAX_RAY FAINT_LOGIT INTERSECTING_WORK SLACK")
        return assemble("decoders/polygons.cu", {"THREADS": cls.threads, "RAYS": decoder.shape_maps}, constants)

    @staticmethod
    def inputs(search: Search) -> dict[str, np.ndarray]:
        assert isinstance(search.decoder, Polygons)
        rows, cols = polygons.sites(search.decoder, search)
        return {
            "directions": polygons.directions(search.decoder),
            "drawn_rows": polygons.drawn_at(rows, 1, search),
            "drawn_cols": polygons.drawn_at(cols, 2, search),
        }

    @staticmethod
    def _scratch(pixels: int) -> dict[str, int]:
        return {"counters": structs.COUNTERS_BYTES, "states": 4 * pixels, "nominees": 4 * pixels, "painted": 8 * pixels}

    def _launch(self, search: Search, fields: dict[str, object]) -> None:
        assert isinstance(search.decoder, Polygons)
        pixels = math.prod(search.shape)
        rows, cols = polygons.sites(search.decoder, search)
        sites = len(rows) * len(cols)
        argument = struct(
            structs.POLYGONS,
            **fields,
            max_work=MAX_WORK_FACTOR * polygons.max_work(search.in_maps),
            first=(rows.start, cols.start),
            steps=(rows.step, cols.step),
            sites=(len(rows), len(cols)),
            drawn_shape=search.shape[1:],
            zoom=search.zoom[1:],
            nms_threshold=search.decoder.nms_threshold,
            min_area=polygons.min_area(search),
        )
        self._for_each("reset", pixels, argument)
        self._for_each("open_sites", sites, argument)
        for number in range(ROUNDS):
            argument["round"] = number
            self._for_each("nominate", sites, argument)
            self._fill_card("settle", argument)
        self._for_each("name_pixels", max(pixels, sites), argument)


class CardWatershed(CardDecoder):
    kernel_names = (
        "reset connect name_patches drop_specks spread open_pixels choose join rename_regions measure spread_doubt "
        "name_pixels"
    )

    @classmethod
    def source(cls, decoder: Decoder) -> str:
        names = "MIN_SEED_SIZE MAX_GROWTH MAX_LEVEL PIXEL_LEVELS NECK_PERCENT NECK_LEVELS"
        return assemble("decoders/watershed.cu", {"THREADS": cls.threads}, _constants(watershed, names))

    @staticmethod
    def _scratch(pixels: int) -> dict[str, int]:
        arrays = "parents", "sizes", "states", "levels", "distances", "other_distances"
        return {"active_rounds": 4, "best": 8 * (pixels + 1)} | dict.fromkeys(arrays, 4 * (pixels + 1))

    def _launch(self, search: Search, fields: dict[str, object]) -> None:
        decoder = search.decoder
        assert isinstance(decoder, Watershed)
        has_background = watershed.has_background(self._classes, search)
        argument = struct(
            structs.WATERSHED,
            **fields,
            weights=watershed.axis_weights(search),
            wanted_planes=(search.wanted.start[0], search.wanted.stop[0]),
            rim_planes=search.rim[:, 0],
            objects=decoder.objects,
            boundary=-1 if decoder.boundary is None else decoder.boundary,
            classes_overlap=search.classes_overlap,
            has_background=has_background,
        )
        for name in ("reset", "connect", "name_patches", "drop_specks"):
            self._fill_card(name, argument)
        if decoder.boundary is None or not has_background:
            for axis in range(3):
                argument["axis"] = axis
                self._fill_card("spread", argument)
                _swap(argument, "distances")
        self._fill_card("open_pixels", argument)
        for _ in range(ROUNDS):
            for name in ("choose", "join", "rename_regions"):
                self._fill_card(name, argument)
            argument["round"] += 1
        for name in ("measure", "spread_doubt", "name_pixels"):
            self._fill_card(name, argument)


CARD_DECODERS: dict[type[Decoder], type[CardDecoder]] = {
    Flows: CardFlows,
    Polygons: CardPolygons,
    Watershed: CardWatershed,
}
