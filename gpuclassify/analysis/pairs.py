"""Finds each image's labels by name, and checks that they fit it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from gpuclassify.errors import GpuClassifyError, ImageError, UsageError
from gpuclassify.images.base.source import ReadOptions, Source
from gpuclassify.images.base.stored import format_shape
from gpuclassify.images.find import find_inputs
from gpuclassify.notices import NoticeCounter


class _File(NamedTuple):
    path: Path
    name: str


class ImagePair(NamedTuple):
    name: str
    image: Path
    labels: Path


@dataclass(frozen=True)
class Pairing:
    pairs: list[ImagePair]
    unpaired_images: list[Path]
    unpaired_labels: list[Path]


def pair_files(images: Path, labels: Path, suffix: str, recursive: bool, read: ReadOptions | None = None) -> Pairing:
    """Pair images with labels of the same name, apart from extensions and the labels' `suffix`.

    Two lone files are a pair whatever their names.
    """
    image_files = _files(images, recursive, read)
    label_files = _files(labels, recursive, read and replace(read, reader=None))
    is_lone_image = image_files[0].path == images
    is_lone_labels = label_files[0].path == labels
    if is_lone_image and is_lone_labels:
        return Pairing([ImagePair(image_files[0].name, images, labels)], [], [])
    if not suffix and images.resolve() == labels.resolve():
        raise UsageError("IMAGES and LABELS are one folder: say how the labels' names end, as in --label-suffix _mask")

    # In a shared folder, a file with the suffix is no image.
    with_suffix = [file for file in label_files if file.name.endswith(suffix)]
    label_paths = {file.path.resolve() for file in with_suffix}
    images_by_name = _by_name(file for file in image_files if file.path.resolve() not in label_paths)
    labels_by_name = _by_name(with_suffix, suffix)
    if read and read.reader and images_by_name.keys().isdisjoint(labels_by_name):
        # nnU-Net names the labels of case_0000 after their case.
        cases = _files(images, recursive, read, by_case=True)
        images_by_name = _by_name(file for file in cases if file.path.resolve() not in label_paths)
    pairs = [
        ImagePair(name, _only(paths), _only(labels_by_name[name]))
        for name, paths in images_by_name.items()
        if name in labels_by_name
    ]
    if not pairs:
        raise GpuClassifyError(
            f"no image has labels of the same name. Images: {_first_names(image_files)}. "
            f"Labels: {_first_names(label_files)}. "
            "If the labels' names have an ending, such as _mask, give it with --label-suffix"
        )

    # Whoever names one file does not mean the rest of the other folder.
    unpaired_images = [] if is_lone_labels else _unpaired(images_by_name, labels_by_name)
    unpaired_labels = [] if is_lone_image else _unpaired(labels_by_name, images_by_name)
    with NoticeCounter() as notices:
        for path in unpaired_images:
            notices.tell(path, "it is left out, as it has no labels of the same name")
        for path in unpaired_labels:
            notices.tell(path, "it is left out, as it has no image of the same name")
    return Pairing(pairs, unpaired_images, unpaired_labels)


def label_reading(read: ReadOptions, dataset: str | None) -> ReadOptions:
    """How to read labels, which have the axes of their images but for the channels."""
    axes = read.axes
    if axes:
        axes = "".join(axis for axis in axes if axis not in "CS")
    return ReadOptions(dataset=dataset, axes=axes, stack=read.stack)


def check_sizes(image: Source, labels: Source) -> None:
    if image.grid.shape != labels.grid.shape:
        raise ImageError(
            labels.path,
            f"the labels are {format_shape(labels.grid.shape)}, but {image.path} is {format_shape(image.grid.shape)}",
        )
    if image.grid.axes != labels.grid.axes and sorted(image.grid.axes) == sorted(labels.grid.axes):
        raise ImageError(labels.path, f"its stack axes are {labels.grid.axes}, but {image.path} has {image.grid.axes}")


def _files(path: Path, recursive: bool, read: ReadOptions | None, by_case: bool = False) -> list[_File]:
    files = find_inputs([path], recursive=recursive, options=read, by_case=by_case)
    if not all(isinstance(file.path, Path) for file in files):
        raise UsageError("IMAGES and LABELS must be local files or folders, not URLs")
    return [_File(Path(file.path), file.name) for file in files]


def _by_name(files: Iterable[_File], suffix: str = "") -> dict[str, list[Path]]:
    """The paths under each name, in one spelling: macOS spells accented names with other code points."""
    paths = defaultdict(list)
    for file in files:
        paths[normalize("NFC", file.name.removesuffix(suffix))].append(file.path)
    return dict(paths)


def _unpaired(files: dict[str, list[Path]], partners: dict[str, list[Path]]) -> list[Path]:
    return [path for name, paths in files.items() if name not in partners for path in paths]


def _only(paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise GpuClassifyError(f"{' and '.join(map(str, paths))} have the same name: move all but one away")
    return paths[0]


def _first_names(files: list[_File]) -> str:
    names = ", ".join(file.path.name for file in files[:3])
    return f"{names} and {len(files) - 3} more" if len(files) > 3 else names
