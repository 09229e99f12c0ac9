"""Which pixels get a result, and where the output lies in its input."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from gpuclassify.box import Box, Halo, Triple, triple
from gpuclassify.engines.base.interface import Symmetry
from gpuclassify.errors import UsageError
from gpuclassify.images.base.source import Grid
from gpuclassify.images.base.stored import Rectangle, format_shape
from gpuclassify.model.network import Model
from gpuclassify.pipeline.tiles.cover import MAX_WINDOW_PIXELS, OVERLAP, Cover, OneWindow, WholePatches, cover_class_for
from gpuclassify.pipeline.tiles.frame import Frame
from gpuclassify.pipeline.tiles.scale.factors import Sizes, check_size_is_known, choose_scale
from gpuclassify.pipeline.tiles.symmetries import widest

Region = tuple[slice, ...]
"""Limits on the last axes of a grid: y and x, after any stack axes."""


def parse_region(text: str) -> Region:
    """Read `Y0:Y1,X0:X1`, with a further pair in front for each stack axis to limit."""
    matches = [re.fullmatch(r"\s*([0-9]{0,18}):([0-9]{0,18})\s*", part) for part in text.split(",")]
    if len(matches) < 2 or not all(matches):
        raise UsageError(f"--region {text!r} is not Y0:Y1,X0:X1 or Z0:Z1,Y0:Y1,X0:X1")

    bounds = [match.groups() for match in matches if match]
    region = tuple(slice(int(start or 0), int(stop) if stop else None) for start, stop in bounds)
    if any(part.stop is not None and part.stop <= part.start for part in region):
        raise UsageError(f"--region {text!r} is empty: each end must lie past its start")
    return region


def format_region(region: Region) -> str:
    return ",".join(f"{part.start}:{'' if part.stop is None else part.stop}" for part in region)


@dataclass(frozen=True)
class Covering:
    """How a network is laid over each image. Each field but `views` is the option of the same name."""

    border: str = "mirror"
    region: Region = ()
    views: tuple[Symmetry, ...] = (Symmetry(),)
    stride: int = 1
    overlap: float = OVERLAP
    rescale: str | tuple[float, ...] = "auto"
    """`auto`, `off`, or factors along z, y and x."""
    patches: bool = False


class Geometry:
    """Where an output lies in its input. Raises `UsageError` if it would be empty, or the model cannot cover it."""

    def __init__(self, grid: Grid, model: Model, covering: Covering) -> None:
        self.model = model
        self.covering = covering
        is_3d = model.footprint.axes == 3
        self.input = Frame(grid, _depth_axis(grid) if is_3d else None)
        self.steps: Triple = (covering.stride if is_3d else 1, covering.stride, covering.stride)
        """The input pixels from one result to the next."""

        pixel_size = _along_zyx(grid.spacing | grid.model_spacing)
        if covering.rescale == "auto":
            check_size_is_known(pixel_size, model)
        self.scale = choose_scale(pixel_size, model, covering.rescale)

        self.spatial_axes = [self.input.depth_axis, len(grid.stack), len(grid.stack) + 1]
        """Where z, y and x are among the grid's axes."""
        self._ranges = self._choose_ranges(grid.shape, covering.region)
        self.output = Frame(self._output_grid(grid), self.input.depth_axis)
        if cover_class_for(model) is OneWindow:
            self._check_one_window()

    @property
    def is_resampled_by_reader(self) -> bool:
        """Whether the spacing that the model's own reader gives leads to another resampling than the file's would."""
        grid = self.input.grid
        if not grid.model_spacing:
            return False
        try:
            by_file = choose_scale(_along_zyx(grid.spacing), self.model, self.covering.rescale)
        except UsageError:
            return True
        shape = self.input.extent.shape
        return by_file.shape(shape) != self.scale.shape(shape)

    def _choose_ranges(self, sizes: tuple[int, ...], region: Region) -> list[range]:
        """The positions that get a result, along each of the grid's axes."""
        if len(region) > len(sizes):
            raise UsageError(f"--region has {len(region)} axes, but the image is {format_shape(sizes)}")

        limits = (slice(None),) * (len(sizes) - len(region)) + region
        ranges = [range(size)[limit] for size, limit in zip(sizes, limits, strict=True)]
        if not all(ranges):
            raise UsageError(
                f"--region lies outside this image of {format_shape(sizes)}" if region else "the image is empty"
            )

        if self.covering.patches:
            return self._patch_centres(ranges)

        valid = self.answerable
        for axis, start, stop, step in zip(self.spatial_axes, valid.start, valid.stop, self.steps, strict=True):
            if axis is not None:
                wanted = ranges[axis]
                ranges[axis] = range(max(wanted.start, start), min(wanted.stop, stop), step)
        if not all(ranges):
            raise UsageError("--region holds no pixel with a whole window, so --border valid leaves nothing")
        return ranges

    @property
    def answerable(self) -> Box:
        """The input pixels that can get a result, whatever the region."""
        return self._whole_windows() if self.covering.border == "valid" else self.input.extent

    def _patch_centres(self, region: list[range]) -> list[range]:
        """The centres of the whole windows in a region, from its top left."""
        *stack, rows, cols = region
        if stack:
            raise UsageError("--patches is for single planes, and this is a stack: leave it out, and give --stride")
        (_, above, left), (_, below, right) = self.model.footprint.halo
        stride = self.covering.stride
        centres = [
            range(rows.start + above, rows.stop - below, stride),
            range(cols.start + left, cols.stop - right, stride),
        ]
        if not all(centres):
            raise UsageError(
                f"{len(rows)} x {len(cols)} pixels at the working size hold no whole patch of "
                f"{above + 1 + below} x {left + 1 + right}"
            )
        return centres

    @property
    def patch(self) -> Rectangle | None:
        """Under `--patches`, the window around the pixel 0, 0."""
        (_, above, left), (_, below, right) = self.model.footprint.halo
        return Rectangle(-above, -left, below + 1, right + 1) if self.covering.patches else None

    @property
    def packs_patches(self) -> bool:
        """Whether a tile's patches are copied out one by one. They must share no work, and at most half their side."""
        side = max(self.model.footprint.min_input)
        min_stride = side / 2 if self.model.body.window_sharing == "none" else side
        return self.covering.patches and self.covering.stride >= min_stride

    def _whole_windows(self) -> Box:
        """The box of the input pixels whose windows lie wholly inside the image."""
        footprint = self.model.footprint
        extent = self.input.extent
        network_rim = widest(footprint.rim, self.covering.views)
        before, after = np.ceil(np.divide(network_rim, self.scale.factors))
        rim = Halo(triple(before), triple(after))
        if not extent.shrink(rim).pixels:
            window = Box((0, 0, 0), (1, 1, 1)).grow(rim).shape
            raise UsageError(
                f"the image, {format_shape(extent.shape[-footprint.axes :])}, is smaller than the model's window of "
                f"{format_shape(window[-footprint.axes :])}, so --border valid leaves nothing: use --border mirror"
            )
        return extent.shrink(rim)

    def _output_grid(self, grid: Grid) -> Grid:
        *stack, height, width = map(len, self._ranges)
        spacing = dict(grid.spacing)
        origin = dict(grid.origin)
        letters = grid.axes.ljust(len(stack)) + "YX"
        for axis, (letter, positions) in enumerate(zip(letters, self._ranges, strict=True)):
            spacing_letter = "Z" if axis == self.input.depth_axis else letter
            if spacing_letter in spacing:
                spacing[spacing_letter] *= positions.step
            if positions.start or letter in origin:
                origin[letter] = (origin.get(letter, 0) + positions.start) / positions.step
        return replace(
            grid,
            height=height,
            width=width,
            stack=tuple(stack),
            spacing=spacing,
            origin=origin,
            positions=tuple(self._ranges),
        )

    def _check_one_window(self) -> None:
        axes = self.model.footprint.axes
        shape = self.scale.shape(self.input.extent.shape)
        if math.prod(shape) > MAX_WINDOW_PIXELS[axes]:
            raise UsageError(
                f"{format_shape(shape[-axes:])} is over {MAX_WINDOW_PIXELS[axes]:,} pixels, "
                "too many for one window of this network, "
                "whose answer depends on all that it sees: give --window, the size of the patches it was trained on"
            )

    def cover(self, extent: Box, is_resampled: bool = False) -> Cover:
        """The network's passes over what it sees of one plane or volume."""
        footprint = self.model.footprint
        covering = self.covering
        is_changed = is_resampled or extent.shape != self.input.extent.shape
        border = "mirror" if is_changed else covering.border
        cover_class = WholePatches if covering.patches else cover_class_for(self.model)
        return cover_class(footprint, extent, covering.views, border, covering.overlap)

    def locate(self, box: Box) -> Box:
        """The input pixels from the first of a box of results to its last."""
        looped = [positions for axis, positions in enumerate(self._ranges[:-2]) if axis != self.input.depth_axis]
        index = tuple(positions[number] for positions, number in zip(looped, box.index, strict=True))

        sides = zip(self.spatial_axes, box.start, strict=True)
        start = triple(0 if axis is None else self._ranges[axis][number] for axis, number in sides)
        return Box(start, self.span(box.shape), index)

    @property
    def corner(self) -> Box:
        """The input pixel that gets the first result."""
        return self.locate(Box((0, 0, 0), (1, 1, 1), (0,) * len(self.output.loops)))

    def span(self, shape: Triple) -> Triple:
        """The input pixels that so many results stretch over."""
        return triple((side - 1) * step + 1 for side, step in zip(shape, self.steps, strict=True))

    def picked(self, place: Box) -> Box:
        """A box that starts where these input pixels do, with a pixel for each of their results."""
        counts = (-(-side // step) for side, step in zip(place.shape, self.steps, strict=True))  # Rounded up.
        return replace(place, shape=triple(counts))

    def pick(self, array: np.ndarray) -> np.ndarray:
        """The pixels that get a result, from an array (..., z, y, x) over a located box."""
        depth, rows, cols = self.steps
        return array[..., ::depth, ::rows, ::cols]


def _along_zyx(spacing: dict[str, float]) -> Sizes:
    return tuple(map(spacing.get, "ZYX"))


def _depth_axis(grid: Grid) -> int:
    """The stack axis that a 3-D model takes as depth."""
    long_axes = [axis for axis, size in enumerate(grid.stack) if size > 1]
    if not long_axes:
        raise UsageError(
            f"a 3-D model needs a volume, and this is a single plane of {format_shape(grid.shape[-2:])}: "
            "use a 2-D model or, for a folder of slices, --stack"
        )

    if grid.depth_axis is not None and grid.depth_axis in long_axes:
        return grid.depth_axis
    raise UsageError(
        f"a 3-D model needs an axis Z, and this image's axes are {grid.axes}YX: "
        "name the depth Z with --axes, as in --axes ZYX"
    )
