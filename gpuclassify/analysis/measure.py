"""Measures the objects in label images, for a CSV table and a summary of each image."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify import __version__
from gpuclassify.analysis.label_files import IntensityImages, LabelFile, find_label_files
from gpuclassify.analysis.objects.canvas import Canvas
from gpuclassify.analysis.objects.components import (
    Cleaning,
    FoundObjects,
    Numbered,
    Objects,
    drop_small,
    find_objects,
)
from gpuclassify.analysis.objects.fibres import SheathOwners
from gpuclassify.analysis.objects.intensity import Intensity
from gpuclassify.analysis.objects.labels import (
    OBJECT,
    OUTSIDE,
    SHEATH,
    LabelImage,
    LabelOptions,
    Painted,
    result_document,
)
from gpuclassify.analysis.objects.masks import Masks, input_options
from gpuclassify.analysis.objects.outlines import Outlines
from gpuclassify.analysis.objects.pictures import Numbers, Picture
from gpuclassify.analysis.objects.shapes import shape_titles, shapes
from gpuclassify.analysis.objects.table import Columns, Measurements, Sheaths, Table
from gpuclassify.analysis.pairs import label_reading
from gpuclassify.errors import GpuClassifyError, ImageError, OutputError, UsageError, with_file_name
from gpuclassify.images.base.sink import writing
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.read import open_channels
from gpuclassify.notices import NoticeCounter
from gpuclassify.options.advice import without_advice
from gpuclassify.pipeline.tiles.scale.pixel_sizes import PixelSizes
from gpuclassify.storage.atomic import Temporary
from gpuclassify.storage.location import Location
from gpuclassify.storage.outputs import check_outputs, output_folder, removed_if_empty

log = logging.getLogger(__name__)

VERSION = 2
ENDINGS = {"numbers": "_objects.tif", "picture": "_objects.png", "outlines": "_objects.geojson"}
"""What the file that each of these options writes adds to its labels' name."""


@dataclass(frozen=True)
class MeasureOptions:
    """The options of `gpuclassify measure`."""

    objects: str | None
    ids: bool
    sheath: str | None
    min_size: int
    min_size_of_ids: int
    """`--min-size` if it was given, and else 0."""
    keep_holes: bool
    planes: bool
    pixel_size: str | None
    mask: Path | None
    mask_dataset: str | None
    look_in: Sequence[Path]
    shape: bool
    intensity: Path | None
    intensity_dataset: str | None
    label_suffix: str | None
    numbers: bool
    picture: bool
    outlines: bool
    overwrite: bool
    recursive: bool
    stack: bool
    dataset: str | None
    series: int | None
    axes: str | None

    def for_labels(self) -> LabelOptions:
        read = ReadOptions(dataset=self.dataset, series=self.series, axes=self.axes, stack=self.stack)
        if self.intensity:
            read = replace(label_reading(read, self.dataset), series=self.series)
        classes = [word for word in (self.objects, self.sheath) if word is not None]
        masks = Masks(self.mask, self.mask_dataset, self.look_in)
        return LabelOptions(classes, self.ids, self.planes, read, PixelSizes.parse(self.pixel_size), masks)

    def recorded(self) -> dict[str, Any]:
        """The settings that decide what an object is."""
        keys = "objects", "sheath", "min_size", "keep_holes", "planes", "ids", "min_size_of_ids"
        return {key: getattr(self, key) for key in keys} | {"mask": self.mask and str(self.mask)}


def measure(labels: Sequence[Path], output: Path, request: MeasureOptions) -> dict[str, Any]:
    """Write the table, and return the summary as JSON data. An image that fails is logged, and listed in `failed`."""
    if output.suffix.lower() != ".csv":
        raise UsageError(f"the last argument names the table to write, and must end in .csv, unlike {str(output)!r}")
    run = _Run(labels, output, request)
    survey = run.survey()
    outputs = run.checked_outputs(survey.files_read)
    if not survey.dimensions:
        raise GpuClassifyError("nothing was measured")

    images = []
    with (
        removed_if_empty(*{path.parent for path in outputs}),
        output_folder(output.parent),
        writing(output),
        Temporary(output) as temporary,
        run.notices,
    ):
        with temporary.path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel knows UTF-8 by its mark.
            has_sheath = request.sheath is not None
            table = Table(file, survey.dimensions.values(), survey.has_positions, has_sheath, survey.further_titles)
            for number, name in enumerate(survey.dimensions, 1):
                label_file = run.inputs[name]
                measurements = None
                log.info("Measuring %s (%d of %d)", label_file.path, number, len(survey.dimensions))
                with run.attempt(name) as opened:
                    measurements = run.measure(label_file, opened)
                if measurements:
                    plate_cells = label_file.plate_cells
                    table.write(name, measurements, plate_cells)
                    images.append(
                        {"name": name, "labels": str(label_file.path), **plate_cells, **measurements.summary()}
                    )
        if not images:
            raise GpuClassifyError("nothing was measured")
        temporary.commit()

    return {
        "format": "gpuclassify-measurement",
        "version": VERSION,
        "table": str(output),
        "settings": request.recorded(),
        "images": images,
        "failed": run.failed,
    }


@dataclass(frozen=True)
class _Survey:
    """What must be known of all the images before any is measured."""

    dimensions: dict[str, int]
    """The axes that each image is measured in, by name. Those that cannot be opened are left out."""
    has_positions: bool
    further_titles: list[str]
    files_read: list[Location]


class _Run:
    """Opens and measures images one by one, and lists those that fail."""

    def __init__(self, labels: Sequence[Path], output: Path, request: MeasureOptions) -> None:
        self._request = request
        self._output = output
        self._options = request.for_labels()
        suffix = request.label_suffix or ""
        self.inputs = find_label_files(labels, request.recursive, suffix, self._options)
        self.failed: list[dict[str, str]] = []
        self.notices = NoticeCounter()

        self._images = None
        if request.intensity:
            read = ReadOptions(request.intensity_dataset, stack=request.stack)
            files = list(self.inputs.values())
            self._images = IntensityImages(request.intensity, files, suffix, request.recursive, read)

    def survey(self) -> _Survey:
        dimensions = {}
        has_positions = False
        intensity_titles: dict[str, None] = {}
        files_read = [file.path for file in self.inputs.values()]
        for name, label_file in self.inputs.items():
            with self.attempt(name) as opened:
                image, intensity = self._open(label_file, opened)
                dimensions[name] = image.axes
                has_positions |= bool(image.placement.position((0,) * len(image.frame.loops)))
                files_read += image.files
                if intensity:
                    intensity_titles |= dict.fromkeys(intensity.titles)
                    files_read += intensity.source.files

        titles = []
        if any(self.inputs[name].plate_cells for name in dimensions):
            titles += ["well", "field"]
        if self._request.shape:
            titles += shape_titles(min(dimensions.values(), default=2))
        return _Survey(dimensions, has_positions, [*titles, *intensity_titles], files_read)

    def _side_outputs(self, label_file: LabelFile) -> dict[str, Path]:
        """The files that are written for an image beside the table, by their options."""
        wanted = [option for option in ENDINGS if getattr(self._request, option)]
        return {option: self._output.parent / (label_file.name + ENDINGS[option]) for option in wanted}

    def checked_outputs(self, files_read: list[Location]) -> list[Path]:
        """The files that will be written. Refuses, before any work, to lose one."""
        outputs = {str(self._output).casefold(): self._output}
        for path in [path for file in self.inputs.values() for path in self._side_outputs(file).values()]:
            if outputs.setdefault(str(path).casefold(), path) is not path:
                raise OutputError(path, "would be written for two inputs: give their common folder, with --recursive")

        side_files = [path for path in (self._options.sizes.table, self._request.mask) if path]
        check_outputs(list(outputs.values()), files_read + side_files, self._request.overwrite)
        return list(outputs.values())

    @contextmanager
    def attempt(self, name: str) -> Iterator[ExitStack]:
        """Log and list an image's failure, so that the others are still measured."""
        path = self.inputs[name].path
        try:
            with ExitStack() as opened:
                yield opened
        except GpuClassifyError as error:
            message = with_file_name(error, path)
            log.error("%s", message)
            self.failed.append({"name": name, "labels": str(path), "error": message})

    def _open(self, label_file: LabelFile, opened: ExitStack) -> tuple[LabelImage, Intensity | None]:
        if not self._images:
            return LabelImage(label_file.path, self._options, None, opened), None

        path = self._images.of(label_file)
        read = input_options(result_document(label_file.path).get("record", {}))
        if path.name != label_file.made_from.get("name"):
            read = ReadOptions(stack=True, reader=read.reader)
        request = self._request
        read = replace(read, dataset=request.intensity_dataset or read.dataset, axes=request.axes or read.axes)
        try:
            source, channel_names = open_channels(path, read)
        except ImageError as error:  # --dataset and --series choose among the labels.
            cause = error.cause.replace(" --dataset ", " --intensity-dataset ")
            raise ImageError(error.path, without_advice(cause, ["--series"])) from error.__cause__
        opened.enter_context(source)
        image = LabelImage(label_file.path, self._options, source.grid, opened)
        return image, Intensity(source, channel_names, image.placement)

    def measure(self, label_file: LabelFile, opened: ExitStack) -> Measurements:
        request = self._request
        image, intensity = self._open(label_file, opened)
        record = {"software": f"gpuclassify {__version__}", "settings": request.recorded()}
        paths = self._side_outputs(label_file)
        for path in paths.values():
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
        numbers = Numbers(paths["numbers"], image, record, opened) if request.numbers else None
        picture = Picture(paths["picture"], image, record, opened) if request.picture else None
        outlines = Outlines(paths["outlines"], image, opened) if request.outlines else None

        measurements = Measurements(image.axes, image.pixel_size, image.placement)
        measurer = _Measurer(request, measurements, intensity, numbers, picture, outlines)
        for index in np.ndindex(image.frame.loops):
            with ExitStack() as scratch:
                measurer.add(image.paint(index, scratch), scratch)

        self.notices.tell(label_file.path, *image.notices())
        if intensity:
            self.notices.tell(intensity.source.path, *intensity.source.notices)
        if numbers:
            numbers.finish()
        if picture:
            self.notices.tell(label_file.path, *picture.finish())
        if outlines:
            outlines.finish()
        return measurements


@dataclass(frozen=True)
class _Measurer:
    """Adds the planes or volumes of one image to its measurements and its files."""

    request: MeasureOptions
    measurements: Measurements
    intensity: Intensity | None
    numbers: Numbers | None
    picture: Picture | None
    outlines: Outlines | None

    def add(self, painted: Painted, opened: ExitStack) -> None:
        roles = painted.roles
        cleaned = self._find(painted, opened)
        objects = cleaned.objects
        sheath_owners = SheathOwners(objects, lambda box: roles[box] == SHEATH, opened)
        sheaths = self._share_and_draw(objects, sheath_owners, roles)

        features: Columns = {}
        if self.request.shape:
            features |= shapes(objects, self.measurements.pixel_sides)
        if self.intensity:
            features |= self.intensity.columns(objects)

        pixels = sum(int(np.count_nonzero(roles[block] != OUTSIDE)) for block in roles.space.blocks())
        columns = self.measurements.add(cleaned, pixels, sheaths, features)
        if self.picture:
            self.picture.mark_cut(roles.space.extent, columns["object"][columns["touches_edge"]])
        if self.outlines:
            self.outlines.add(objects, columns)

    def _find(self, painted: Painted, opened: ExitStack) -> FoundObjects:
        roles, ids = painted
        min_size = self.request.min_size_of_ids if ids else self.request.min_size
        cleaning = Cleaning(min_size, self.request.keep_holes).strided(self.measurements.placement.steps)
        if ids:
            return drop_small(Numbered(roles.space, ids.__getitem__, opened), cleaning.min_size)
        return find_objects(roles.space, lambda box: roles[box] == OBJECT, cleaning, opened)

    def _share_and_draw(self, objects: Objects, sheath_owners: SheathOwners, roles: Canvas) -> Sheaths | None:
        """Count each object's sheath, and draw the pictures. One pass does both, since sharing a sheath is slow."""
        has_sheath = self.request.sheath is not None
        if not (has_sheath or self.numbers or self.picture):
            return None

        sheaths = Sheaths(np.zeros(len(objects), np.int64), np.zeros(len(objects), bool))
        in_table = np.insert(self.measurements.numbers_of(objects), 0, 0)
        for block in objects.space.blocks():
            owners = sheath_owners[block]
            is_owned = owners > 0
            np.add.at(sheaths.pixels, owners[is_owned] - 1, 1)
            sheaths.touches_edge[owners[is_owned & objects.space.edge(block)] - 1] = True
            if self.numbers:
                self.numbers.add(block, in_table[objects[block]])
            if self.picture:
                self.picture.add(block, in_table[objects[block]], in_table[owners], roles[block])
        return sheaths if has_sheath else None
