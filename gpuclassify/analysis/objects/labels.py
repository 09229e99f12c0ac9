"""A label image to measure: what its classes are called, how large its pixels are, and where the classes lie."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuclassify.analysis.objects.canvas import Canvas, Space
from gpuclassify.analysis.objects.masks import Masks
from gpuclassify.analysis.objects.placement import Placement
from gpuclassify.box import Triple, triple
from gpuclassify.errors import ImageError, UsageError
from gpuclassify.images.base.record import with_own_axes
from gpuclassify.images.base.source import Grid, ReadOptions, Source
from gpuclassify.images.base.specimen import is_specimen
from gpuclassify.images.base.stored import Rectangle
from gpuclassify.images.read import open_labels, open_source
from gpuclassify.images.write import read_document, split_result
from gpuclassify.pipeline.tiles.frame import Frame
from gpuclassify.pipeline.tiles.scale.pixel_sizes import PixelSizes
from gpuclassify.storage.location import Location

# The roles of pixels, as `LabelImage.paint` marks them.
OBJECT = 1
SHEATH = 2
OUTSIDE = 3

MAX_LISTED_VALUES = 8
UNNAMED_CLASS = "object"
WHAT_TO_MEASURE = "say what to measure: --objects CLASS, or --ids if each value is one object"


def result_document(path: Location) -> dict[str, Any]:
    """What a result of ours says of itself. It is empty for any other image."""
    if not isinstance(path, Path):
        return {}
    _, format = split_result(path.name)
    if format is None:
        return {}
    return read_document(path, format) or {}


def holds_labels(document: dict[str, Any]) -> bool:
    return document.get("content", "labels") in ("labels", "sampled")


def holds_instances(document: dict[str, Any]) -> bool:
    return document.get("content") == "instances"


def _instances_class(document: dict[str, Any]) -> tuple[int, str]:
    """The number and the name of the class whose objects a result of `--instances` holds."""
    number = document["record"]["settings"].get("objects", 1)
    names = document["class_names"]
    return number, names[number] if number < len(names) else UNNAMED_CLASS


@dataclass(frozen=True)
class LabelOptions:
    """How each label image is read."""

    classes: Sequence[str]
    """The words of `--objects` and `--sheath`, as far as they are given."""
    ids: bool
    planes: bool
    read: ReadOptions
    sizes: PixelSizes
    masks: Masks

    def takes_instances(self, document: dict[str, Any]) -> bool:
        """Whether the objects of a result of `--instances` are all that is asked for."""
        words = [word.strip() for word in self.classes]
        number, name = _instances_class(document)
        return words in ([], [name], [str(number)])


class Painted(NamedTuple):
    """A plane or volume of labels."""

    roles: Canvas
    ids: Canvas | None


class _Selection(NamedTuple):
    """The values of a source that mark the pixels of one role."""

    source: Source
    role: int
    values: list[int]


class LabelImage:
    """A file of classes or of ids, open until `opened` is closed. `image` is what it labels, if that is at hand."""

    def __init__(self, path: Location, options: LabelOptions, image: Grid | None, opened: ExitStack) -> None:
        self.path = path
        document = result_document(path)
        self.has_ids = options.ids or holds_instances(document)
        self._check_content(document, options)
        classes = () if self.has_ids else options.classes
        read = options.read
        if document:  # A result says itself how it lies.
            image = None

        record = document.get("record", {})
        self._names: list[str] = document.get("class_names", [])
        self._regions: dict[str, list[int]] | None = record.get("model", {}).get("regions")
        """For an nnU-Net with regions, the labels that each is made of, as far as the model said."""
        self._class_values = [self._values_of(word) for word in classes]
        if len(classes) > 1 and set(self._class_values[0]) & set(self._class_values[1]):
            raise UsageError("--objects and --sheath must be different classes")

        has_bands = len(document.get("bands", ())) > 1  # One of 0 and 1 for each sigmoid. Overlays count them from 1.
        self.overlay_classes = [values[0] + has_bands if self._names else 0 for values in self._class_values] or [0]
        """The number whose colour each of `classes` has in this result's overlay, or 0 if it has none."""

        self.class_names = [UNNAMED_CLASS, "sheath"][: len(self.overlay_classes)]
        """What the objects and, if there are any, their sheaths are called."""
        if holds_instances(document):
            number, name = _instances_class(document)
            self.overlay_classes = [number]
            self.class_names = [name]
        elif self._names:
            self.class_names = [self._name_of(word) for word in classes]

        if has_bands:
            self._selections = self._open_bands(read, opened)
        else:
            labels = opened.enter_context(open_labels(path, read, image, is_input=True))
            roles = enumerate(self._class_values or [[]], OBJECT)
            self._selections = [_Selection(labels, role, values) for role, values in roles]

        source = self._selections[0].source
        grid = source.grid if read.axes else with_own_axes(source.grid, document)
        if image and image.shape == grid.shape:
            grid = replace(grid, spacing=image.spacing | grid.spacing, blank=image.blank + grid.blank)
        is_flat = options.planes or record.get("settings", {}).get("object_axes") == 2
        frame = Frame(grid, None if is_flat else grid.depth_axis)
        self.axes = 2 if frame.depth_axis is None else 3
        self.placement = Placement(path, frame, record)
        spacing = self._spacing(grid, document, options.sizes, is_relabelled=read.axes is not None)
        self.frame = replace(frame, grid=replace(grid, spacing=spacing, blank=()))

        self._blank = document.get("blank") or grid.blank
        self._masks = options.masks.open(path, record, self.placement.input_grid, opened)
        for mask in self._masks:
            self.placement.check_fit(mask, may_be_flat=True)
        images_read = source, *self._masks
        self.files = [file for image_read in images_read for file in image_read.files]

        self._absent = {} if self.has_ids else {OBJECT: "--objects"}
        """The option of each role that no pixel has had so far."""
        if len(classes) > 1:
            self._absent[SHEATH] = "--sheath"
        self._notices = [notice for image_read in images_read for notice in image_read.notices]
        self._seen_values = set[float]()

    def _check_content(self, document: dict[str, Any], options: LabelOptions) -> None:
        content = document.get("content")
        if holds_instances(document):
            if not options.takes_instances(document):
                _, name = _instances_class(document)
                cause = f"it holds only the objects of {name!r}: for other classes, `classify --labels` writes labels"
                raise ImageError(self.path, cause)
        elif options.ids:
            if content not in (None, "objects"):
                raise ImageError(self.path, f"it holds {content}, not ids: `classify --instances` writes those")
        elif not holds_labels(document):
            raise ImageError(self.path, f"it holds {content}, not labels: `classify --labels` writes those")
        elif not options.classes:
            raise ImageError(self.path, WHAT_TO_MEASURE)

    def _open_bands(self, read: ReadOptions, opened: ExitStack) -> list[_Selection]:
        """Open each band that is needed. The selections are painted in this order."""
        roles = list(enumerate(self._class_values, OBJECT))
        selections = []
        for role, values in reversed(roles):  # Bands may overlap, and there the object wins.
            for value in values:
                band = opened.enter_context(open_source(self.path, replace(read, channel=str(value)), 1))
                selections.append(_Selection(band, role, [1]))
        return selections

    def _values_of(self, word: str) -> list[int]:
        """The values that a name, a number or a list of them stands for."""
        if word in self._names:
            return self._values_named(word)
        values = []
        for part in map(str.strip, word.split(",")):
            if part in self._names:
                values += self._values_named(part)
            elif part.isdecimal() and len(part) < 20 and int(part) < (len(self._names) or math.inf):
                values.append(int(part))
            elif self._names:
                named = ", ".join(f"{number} {name!r}" for number, name in enumerate(self._names))
                raise ImageError(self.path, f"it has no class {part!r}. It has {named}")
            else:
                raise ImageError(self.path, f"it names no classes: for {part!r}, give its pixels' value, such as 255")
        return values

    def _name_of(self, word: str) -> str:
        """The names of the classes that a word lists. A region goes by its own name, without those of its parts."""
        parts = [word] if word in self._names else word.split(",")
        return " + ".join(self._names[self._values_of(part)[0]] for part in parts)

    def _values_named(self, name: str) -> list[int]:
        """A class has one value. A region has its own, and those of the regions inside it."""
        value = self._names.index(name)
        if self._regions == {} and value:
            raise ImageError(
                self.path,
                f"{name!r} is a region, and its model did not say of which labels: "
                f"give them as dataset.json lists them, such as {value},{value + 1}",
            )
        members = (self._regions or {}).get(name, ())
        return [value, *(member for member in members if member != value)]

    def _spacing(
        self, grid: Grid, document: dict[str, Any], sizes: PixelSizes, is_relabelled: bool
    ) -> dict[str, float]:
        """The labels' own size, or else their record's, unless `--pixel-size` gives one."""
        spacing = ({} if is_relabelled else document.get("spacing", {})) | grid.spacing
        path = Path(self.path)
        if sizes.table:
            try:
                return spacing | sizes.of(path)
            except UsageError:
                made_from = document.get("record", {}).get("input", {}).get("name")
                if not made_from:
                    raise
                path = path.parent / made_from

        # This is the size of the input's pixels, of which a stride skips some.
        steps = dict(zip("ZYX", self.placement.steps, strict=True))
        return spacing | {axis: size * steps[axis] for axis, size in sizes.of(path).items()}

    @property
    def pixel_size(self) -> list[float] | None:
        """Micrometres along each axis that is measured, if all are known."""
        spacing = self.frame.grid.spacing
        axes = "ZYX"[-self.axes :]
        return [spacing[axis] for axis in axes] if set(axes) <= set(spacing) else None

    def paint(self, index: tuple[int, ...], opened: ExitStack) -> Painted:
        """The role of each pixel of one plane or volume, or 0, and its id. The file is decoded only once."""
        space = Space(replace(self.frame.extent, index=index), self.axes)
        canvas = Canvas(space, np.uint8, opened)
        ids = Canvas(space, np.uint64, opened) if self.has_ids else None
        first_source = self._selections[0].source
        sources = {selection.source for selection in self._selections}
        for box in space.extent.split(_read_shape(space, first_source)):
            pixels = {source: self.frame.read(source, box)[0] for source in sources}
            roles = np.zeros(box.shape, np.uint8)
            for source, role, values in self._selections:
                for value in values:
                    roles[pixels[source] == value] = role
            roles[:, ~is_specimen(self._blank, Rectangle(*box.start[1:], *box.stop[1:]))] = OUTSIDE
            for mask in self._masks:
                roles[self.placement.read(mask, box)[0] == 0] = OUTSIDE
            if ids:
                ids[box] = as_ids(self.path, np.where(roles == OUTSIDE, 0, pixels[first_source]))
                roles[(roles != OUTSIDE) & (pixels[first_source] != 0)] = OBJECT
            canvas[box] = roles

            # If a class turns out to be absent, the notice lists some values that are there.
            if self._absent and not self._names and len(self._seen_values) <= MAX_LISTED_VALUES:
                self._seen_values.update(np.unique(pixels[first_source])[: MAX_LISTED_VALUES + 1].tolist())
            self._absent = {role: option for role, option in self._absent.items() if role not in roles}
        if self._masks or self._blank:
            canvas.space = replace(space, outside=lambda box: canvas[box] == OUTSIDE)
        return Painted(canvas, ids)

    def notices(self) -> list[str]:
        """The notices for the user, once all is painted."""
        notices = list(self._notices)
        notices += [self._absence_notice(option) for option in self._absent.values()]
        if self.placement.doubt:
            notices.append(self.placement.doubt)
        if self.pixel_size is None:
            lacks_only_depth = {"X", "Y"} <= set(self.frame.grid.spacing)
            unknown = "depth of its pixels" if lacks_only_depth else "pixel size"
            option = "--pixel-size ZxYxX" if self.axes == 3 else "--pixel-size"
            notices.append(f"the {unknown} is unknown, so sizes are in pixels: {option} gives micrometres")
        return notices

    def _absence_notice(self, option: str) -> str:
        notice = f"no pixel has the class of {option}"
        values = sorted(self._seen_values)
        if values:
            notice += ": its values are " + ", ".join(f"{value:g}" for value in values[:MAX_LISTED_VALUES])
        if len(values) > MAX_LISTED_VALUES:
            notice += " and more"
        return notice


def as_ids(path: Location, values: np.ndarray) -> np.ndarray:
    """Some of a file's values as ids. Raises `ImageError` if they are none."""
    with np.errstate(invalid="ignore"):
        ids = values.astype(np.uint64)
    if values.dtype.kind != "u" and (is_no_id := (values < 0) | (values != ids)).any():
        raise ImageError(path, f"it has the value {values[is_no_id][0]}, but ids are whole numbers from 0")
    return ids


def _read_shape(space: Space, source: Source) -> Triple:
    """A shape of about a block's pixels that is at least as high and as wide as the file's chunks."""
    block_depth, _, block_cols = space.block
    block_pixels = math.prod(space.block)
    cols = max(block_cols, source.chunk[1])
    rows = max(block_pixels // (block_depth * cols), source.chunk[0])
    depth = min(block_depth, max(block_pixels // (rows * cols), 1))
    return triple((depth, rows, cols))
