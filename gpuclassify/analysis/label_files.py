"""Which files `measure` takes, what the table calls them, and which image of `--intensity` belongs to each."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

from gpuclassify.analysis.objects.labels import (
    WHAT_TO_MEASURE,
    LabelOptions,
    holds_instances,
    holds_labels,
    result_document,
)
from gpuclassify.errors import FileError, GpuClassifyError, ImageError, UsageError
from gpuclassify.images.base.formats import split_suffix
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.find import FoundInput, find_inputs
from gpuclassify.images.readers.stores.source import is_store
from gpuclassify.storage.location import Location

_FIELD = re.compile(r".+/(?P<row>[A-Za-z]+)/(?P<column>[0-9]+)/(?P<field>\w+)")
"""How OME-Zarr lays out a plate, and so the folders of its results."""


@dataclass(frozen=True)
class LabelFile:
    path: Location
    name: str
    """Its stem, after any subfolders of the folder that it was found in."""
    made_from: dict[str, Any]
    """For a result, what its record says of its input."""

    @property
    def plate_cells(self) -> dict[str, str]:
        """The well and the field, if it is a field of a plate or was made from one."""
        path = Path(self.path).absolute()
        if self.made_from:
            is_field = self.made_from.get("bytes") == 0  # The size of any store.
            path = path.parent / self.made_from["name"]
        else:
            is_field = not isinstance(self.path, Path) or is_store(self.path)
        match = _FIELD.fullmatch(path.as_posix())
        return {"well": match["row"] + match["column"], "field": match["field"]} if match and is_field else {}


def find_label_files(
    paths: Sequence[Path], recursive: bool, suffix: str, options: LabelOptions
) -> dict[str, LabelFile]:
    """The inputs by their names in the table: relative to the folders given or, if two clash, their whole paths."""
    candidates = find_inputs(paths, recursive=recursive, options=options.read)
    candidates = [file for file in candidates if file.name.endswith(suffix) or file.path in paths]
    if not candidates:
        raise GpuClassifyError(f"no image's name ends in {suffix!r}, as --label-suffix says that the labels' do")

    documents = {file: _document(file.path) for file in candidates}
    if not (options.classes or options.ids or any(map(holds_instances, documents.values()))):
        raise UsageError(WHAT_TO_MEASURE)
    chosen = _choose(documents, paths, options) or candidates  # If none will do, each fails with its own reason.

    files = [LabelFile(*file, documents[file].get("record", {}).get("input", {})) for file in chosen]
    by_name = {file.name + Path(file.path.name).suffix: file for file in files}
    return by_name if len(by_name) == len(files) else {str(file.path): file for file in files}


def _document(path: Location) -> dict[str, Any]:
    try:
        return result_document(path)
    except FileError:  # The error is reported when the file is opened to be measured.
        return {}


def _choose(
    documents: dict[FoundInput, dict[str, Any]], named: Sequence[Path], options: LabelOptions
) -> list[FoundInput]:
    """The files to measure. Of the results of one input, its instances stand in for its labels if they will do."""

    def origin(file: FoundInput) -> tuple[Path, str]:
        """What the results of one input share: their folder, and their names without what the product adds."""
        stem, _ = split_suffix(file.path.name)
        return Path(file.path).parent, stem.removesuffix(f"_{documents[file].get('content')}")

    labels = {file for file, document in documents.items() if holds_labels(document)}
    instances = {file for file, document in documents.items() if holds_instances(document)}
    with_labels = {origin(file) for file in labels if documents[file]}
    with_instances = {origin(file) for file in instances if options.takes_instances(documents[file])}

    def is_chosen(file: FoundInput) -> bool:
        if file in instances:
            return file.path in named or origin(file) in with_instances or origin(file) not in with_labels
        is_replaced = bool(documents[file]) and file.path not in named and origin(file) in with_instances
        return file in labels and not is_replaced

    return list(filter(is_chosen, documents))


class IntensityImages:
    """The images of `--intensity`, by name."""

    def __init__(
        self, images: Path, labels: Sequence[LabelFile], suffix: str, recursive: bool, read: ReadOptions
    ) -> None:
        self._images = images
        self._suffix = suffix
        candidates = find_inputs([images], recursive=recursive, options=ReadOptions(read.dataset, stack=read.stack))
        is_lone_pair = len(labels) == 1 and candidates[0].path == images
        self._lone_image = images if is_lone_pair else None

        label_paths = {Path(file.path).absolute() for file in labels}
        self._by_name: dict[str, list[Location]] = defaultdict(list)
        for file in candidates:
            if Path(file.path).absolute() not in label_paths:
                self._by_name[normalize("NFC", file.name)].append(file.path)

    def of(self, labels: LabelFile) -> Location:
        """The image of the labels' name, or for a result of its input's name, in the same subfolders."""
        if self._lone_image:
            return self._lone_image
        input_name = labels.made_from.get("name")
        if input_name == self._images.absolute().name:  # A folder of slices.
            return self._images

        name = PurePosixPath(labels.name.removesuffix(self._suffix))
        if input_name:
            stem, _ = split_suffix(input_name)
            name = name.parent / stem

        # LABELS may be a subfolder of the results, so the folders above it may count too.
        folders = Path(labels.path).absolute().parents[len(name.parts) - 1].parts[1:]
        for first in range(len(folders) + 1):
            paths = self._by_name.get(normalize("NFC", str(PurePosixPath(*folders[first:], name))), [])
            paths = [path for path in paths if path.name == input_name] or paths
            if len(paths) > 1:
                raise ImageError(labels.path, f"{' and '.join(map(str, paths))} have its name: move all but one away")
            if paths:
                return paths[0]

        advice = "" if input_name else ". If the labels' names have an ending, such as _mask, give --label-suffix"
        raise ImageError(labels.path, f"--intensity {self._images} has no image named {str(name)!r}{advice}")
