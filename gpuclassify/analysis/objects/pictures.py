"""The two images by which rows are checked: each pixel's object number, and a picture with the numbers written in."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from scipy import ndimage
from skimage.measure import label

from gpuclassify.analysis.objects.labels import OBJECT, OUTSIDE, SHEATH, LabelImage
from gpuclassify.box import Box
from gpuclassify.errors import OutputError
from gpuclassify.images.base.record import KEY, describe
from gpuclassify.images.base.sink import Layout, writing
from gpuclassify.images.write import create_sink
from gpuclassify.images.writers.colours import Colour, class_colour
from gpuclassify.images.writers.legend import Entry, draw_entries, named_entry, scale_bar
from gpuclassify.images.writers.overlay import cells_at, shown_plane
from gpuclassify.storage.atomic import Temporary

WHITE = (255, 255, 255)
BLACK = (0, 0, 0)
LEFT_OUT = (110, 110, 110)
"""The colour of objects that are too small, and of sheaths without an object."""
NOT_MEASURED = (225, 225, 225)
CUT_OPACITY = 0.4
"""An object that the edge cuts is drawn pale."""

FONT_SIZE = 12
DIGIT_HEIGHT = 10
MIN_GAP = 3, 6
"""The pixels between two numbers, along y and x. A number beside its object keeps as far from other objects."""
MIN_NUMBERED_PIXELS = 9
"""Next to a smaller speck, a number would be all that is seen."""
MAX_ZOOM = 4
"""A small image is enlarged, to make room for its numbers."""
MAX_ENLARGED_SIDE = 3072


class Numbers:
    """A TIFF of the objects' numbers. It gets its name at `finish`."""

    def __init__(self, path: Path, image: LabelImage, record: dict[str, Any], opened: ExitStack) -> None:
        self._frame = image.frame
        self._temporary = opened.enter_context(Temporary(path))
        layout = Layout(self._frame.grid, ("object",), "uint32", record, "objects", values="ids")
        self._sink = create_sink(self._temporary.path, "tif", layout)
        opened.callback(self._sink.abandon)

    def add(self, block: Box, numbers: np.ndarray) -> None:
        if numbers.max() > np.iinfo(np.uint32).max:
            raise OutputError(self._temporary.final, f"the id {numbers.max()} is over 32 bits: leave out --numbers")
        for plane, values in zip(self._frame.planes(block), numbers, strict=True):
            self._sink.write(plane, *block.start[1:], values[None].astype(np.uint32))

    def finish(self) -> None:
        self._sink.finish()
        self._temporary.commit()


class Picture:
    """Objects and sheaths in their classes' colours, over a legend. Of a stack, it shows the middle plane.

    It gets its name at `finish`.
    """

    def __init__(self, path: Path, image: LabelImage, record: dict[str, Any], opened: ExitStack) -> None:
        self._image = image
        self._temporary = opened.enter_context(Temporary(path))
        grid = image.frame.grid
        self._layout = Layout(replace(grid, spacing={}), ("colour",), "uint8", record, "overlay", values="picture")
        self._zoom = min(max(MAX_ENLARGED_SIDE // max(grid.height, grid.width), 1), MAX_ZOOM)
        self._reduction = cells_at(grid, 0, 0).side

        shape = math.ceil(grid.height / self._reduction), math.ceil(grid.width / self._reduction)
        self._numbers = np.zeros(shape, np.uint64)
        self._sheath_owners = np.zeros(shape, np.uint64)
        self._roles = np.zeros(shape, np.uint8)
        self._shown_objects: set[int] = set()
        self._cut_objects = np.zeros(0, np.uint64)
        self._position: list[tuple[str, int]] = []

    def add(self, block: Box, numbers: np.ndarray, sheath_owners: np.ndarray, roles: np.ndarray) -> None:
        """Take a block. In a reduced picture, each pixel shows the top left one of those that it stands for."""
        z = self._shown_depth(block)
        if z is None:
            return

        self._shown_objects.update(np.unique(numbers[z][numbers[z] > 0]).tolist())
        step = self._reduction
        _, top, left = block.start
        row = math.ceil(top / step)
        col = math.ceil(left / step)
        for whole, part in (self._numbers, numbers), (self._sheath_owners, sheath_owners), (self._roles, roles):
            sample = part[z, -top % step :: step, -left % step :: step]
            rows, cols = sample.shape
            whole[row : row + rows, col : col + cols] = sample

    def mark_cut(self, extent: Box, numbers: np.ndarray) -> None:
        """Note which objects of a plane or volume touch the edge."""
        z = self._shown_depth(extent)
        if z is None:
            return

        self._cut_objects = numbers
        placement = self._image.placement
        self._position = placement.position(extent.index)
        if self._image.axes == 3:
            self._position.append(("z", placement.start[0] + z * placement.steps[0]))

    def _shown_depth(self, box: Box) -> int | None:
        """Which of a box's planes the picture shows, if any."""
        frame = self._image.frame
        planes = frame.planes(box)
        shown = shown_plane(frame.grid)
        return planes.index(shown) if shown in planes else None

    def finish(self) -> list[str]:
        """Write the file, and return any notices for the user."""
        pixels, entries = self._paint()
        picture = Image.fromarray(pixels)
        unnumbered = self._shown_objects - _write_numbers(picture, self._enlarged(self._numbers))

        if self._position:
            entries.append(Entry(" ".join(f"{letter}={place}" for letter, place in self._position)))
        legend = draw_entries(picture.width, [*entries, self._scale_bar(picture.width)])
        page = Image.new("RGB", (legend.width, picture.height + 1 + legend.height), NOT_MEASURED)
        page.paste(picture)
        page.paste(legend, (0, picture.height + 1))

        details = PngImagePlugin.PngInfo()
        details.add_text(KEY, describe(self._layout))
        with writing(self._temporary.final):
            page.save(self._temporary.path, "PNG", pnginfo=details)
        self._temporary.commit()
        if unnumbered:
            return [f"its picture has no room for {len(unnumbered):,} of the numbers: --numbers has them all"]
        return []

    def _enlarged(self, values: np.ndarray) -> np.ndarray:
        return values.repeat(self._zoom, 0).repeat(self._zoom, 1)

    def _paint(self) -> tuple[np.ndarray, list[Entry]]:
        """The picture as (y, x, RGB), and a legend entry for each colour. Later layers cover earlier ones."""
        fibres = self._numbers + self._sheath_owners
        is_cut = np.isin(fibres, self._cut_objects)
        layers: list[tuple[Entry, np.ndarray]] = []
        colours = _class_colours(self._image.overlay_classes)
        areas = self._numbers > 0, self._sheath_owners > 0
        for name, colour, is_class in zip(self._image.class_names, colours, areas, strict=False):
            layers.append((named_entry(name, colour), is_class))
            layers.append((named_entry(name, _pale(colour), ", cut by the edge"), is_class & is_cut))
        layers.append((Entry("left out", LEFT_OUT), np.isin(self._roles, (OBJECT, SHEATH)) & (fibres == 0)))
        layers.append((Entry("not measured", NOT_MEASURED), (self._roles == OUTSIDE) & (fibres == 0)))

        pixels = np.full((*fibres.shape, 3), WHITE, np.uint8)
        entries = []
        for entry, is_shown in layers:
            pixels[is_shown] = np.array(entry.colour)
            if is_shown.any():
                entries.append(entry)

        pixels = self._enlarged(pixels)
        pixels[_between_neighbours(self._enlarged(fibres))] = BLACK
        return pixels, entries

    def _scale_bar(self, picture_width: int) -> Entry:
        label_pixels = self._reduction / self._zoom  # For each pixel of the picture.
        if micrometres := self._image.frame.grid.spacing.get("X"):
            return scale_bar(picture_width, micrometres * label_pixels, "um")
        return scale_bar(picture_width, self._image.placement.steps[2] * label_pixels, "px")


def _class_colours(overlay_classes: list[int]) -> list[Colour]:
    """The colours of the objects and the sheaths: the class's own in an overlay, or else the first free one."""
    free = (number for number in count(1) if number not in overlay_classes)
    return [class_colour(number or next(free)) for number in overlay_classes]


def _pale(colour: Colour) -> Colour:
    red, green, blue = (round(255 - CUT_OPACITY * (255 - value)) for value in colour)
    return red, green, blue


def _between_neighbours(numbers: np.ndarray) -> np.ndarray:
    """A line of one pixel wherever two objects touch."""
    is_line = np.zeros(numbers.shape, bool)
    for first, second in (np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:]):
        is_line[first] |= (numbers[first] != numbers[second]) & (numbers[first] > 0) & (numbers[second] > 0)
    return is_line


def _write_numbers(picture: Image.Image, numbers: np.ndarray) -> set[int]:
    """Write its number on or beside each piece of an object, larger ones first. Returns those that found room.

    A number lies wholly inside its object, or wholly on blank background. So it hides no outline and no neighbour.
    """
    pixels = np.asarray(picture)
    is_blank = (pixels == WHITE).all(2)
    draw = ImageDraw.Draw(picture)
    font = ImageFont.load_default(FONT_SIZE)
    pieces = label(numbers)
    sizes = np.bincount(pieces.ravel())[1:]
    bounds = ndimage.find_objects(pieces)
    large_enough = (sizes >= MIN_NUMBERED_PIXELS).sum()
    largest_first = np.argsort(-sizes, kind="stable")[:large_enough]

    has_text = np.zeros(pieces.shape, bool)
    written = set()
    for piece in largest_first:
        slices = bounds[piece]
        is_piece = pieces[slices] == piece + 1
        number = int(numbers[slices][is_piece][0])
        half_size = np.array([DIGIT_HEIGHT, font.getlength(str(number)) + 2], int) // 2

        for centre in _places(is_piece, slices, half_size):
            if (centre < half_size).any() or (centre + half_size > pieces.shape).any():
                continue
            text_box = _around(centre, half_size)
            surroundings = _around(centre, half_size + MIN_GAP)
            is_inside = (pieces[_around(centre, half_size + 1)] == piece + 1).all()
            is_beside = is_blank[text_box].all() and (is_blank[surroundings] | (numbers[surroundings] == number)).all()
            if (is_inside or is_beside) and not has_text[surroundings].any():
                has_text[text_box] = True
                written.add(number)
                draw.text(tuple(centre[::-1]), str(number), _ink(pixels[tuple(centre)]), font, "mm")
                break
    return written


def _places(is_piece: np.ndarray, bounds: tuple[slice, ...], half_size: np.ndarray) -> Iterator[np.ndarray]:
    """Where the centre of a piece's number might go: deep inside it, or to its right, left, bottom or top."""
    corner = np.array([side.start for side in bounds])
    y, x = _deepest(is_piece)
    yield corner + np.array([y, x])

    cols = np.flatnonzero(is_piece[y])
    rows = np.flatnonzero(is_piece[:, x])
    down, across = half_size + 2
    beside = (y, cols[-1] + 1 + across), (y, cols[0] - across), (rows[-1] + 1 + down, x), (rows[0] - down, x)
    yield from corner + np.array(beside)


def _deepest(is_piece: np.ndarray) -> np.ndarray:
    """The middle one of the pixels that lie farthest from a piece's edge. A centroid may lie outside the piece."""
    depth = ndimage.distance_transform_edt(np.pad(is_piece, 1))
    deepest = np.argwhere(depth == depth.max()) - 1
    squared_distances = np.square(deepest - deepest.mean(0)).sum(1)
    return deepest[squared_distances.argmin()]


def _around(centre: np.ndarray, half_size: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, (centre - half_size).clip(0), centre + half_size))


def _ink(background: np.ndarray) -> Colour:
    """Black or white, whichever shows better."""
    luma = background @ (0.299, 0.587, 0.114)
    return BLACK if luma > 128 else WHITE
