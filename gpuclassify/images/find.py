"""Which files are the inputs of a run. In folders they are known by their names, so that thousands take no time."""

import logging
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpuclassify.errors import ImageError, OutputError, UsageError
from gpuclassify.images.base import formats, listing
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import Unreadable, explain, list_choices
from gpuclassify.images.read import channel_files
from gpuclassify.images.readers import nnunet, ome_xml, slide
from gpuclassify.images.readers.stores import zarr
from gpuclassify.images.readers.stores.node import StoreNode
from gpuclassify.images.readers.stores.source import is_store
from gpuclassify.images.write import read_record, split_result, suffix_of
from gpuclassify.options.table import DEFAULT_NAME, PRODUCT_SUFFIXES
from gpuclassify.storage.location import Location, locate

log = logging.getLogger(__name__)

UNREAD_IMAGE_SUFFIXES = {
    *(".oib", ".oir", ".vsi", ".ser", ".eer", ".dv"),
    *(".gif", ".webp", ".jp2", ".pgm", ".nhdr", ".mhd", ".gipl", ".npz"),
}
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
MAX_TIFFS_OPENED = 256
"""The most TIFFs that are searched for OME sets. Among more, only those with `.ome.` in their names are."""


class FoundInput(NamedTuple):
    path: Location
    name: str
    """The input's stem, after any subfolders of the folder that it was found in, with `/` between."""


def find_inputs(
    paths: Iterable[Location],
    recursive: bool = False,
    output: Path | None = None,
    overwrite: bool = False,
    options: ReadOptions | None = None,
    any_name: bool = False,
    by_case: bool = False,
) -> list[FoundInput]:
    """The images that files, folders and URLs stand for, each once: as given, and a folder's in natural order.

    Results that lie in `output` are not inputs. They are known by name, unless `overwrite` puts at stake a file of the
    user's that is named like one. If they may have `any_name`, they are known by their records alone.
    With the `options` that they will be read with, a plate stands for its fields, and under `stack` a folder for its
    slices. An nnU-Net's channel files stand for their case, which names them; with `by_case`, so does a lone one.
    Raises `ImageError` for a path that is missing or a folder without images.
    """
    stack = options is not None and options.stack
    is_result = has_record if any_name else partial(_is_usual_result, overwrite=overwrite)

    by_path: dict[str, FoundInput] = {}
    any_folder = False
    for path in map(locate, paths):
        try:
            if isinstance(path, Path) and stat.S_ISDIR(path.stat().st_mode) and not is_store(path):
                images = _FolderSearch(path, recursive, output, is_result, stack).images()
                any_folder = True
            else:
                stem, _ = formats.split_suffix(_name(path))
                images = [FoundInput(path, stem)]
        except OSError as error:
            raise ImageError(error.filename or path, error.strerror or str(error)) from None

        if options is not None and options.dataset is None:
            images = [field for image in images for field in _plate_fields(image)]
        if options is not None and options.reader:
            images = [_as_case(image, options, by_case) for image in images]
        for image in images:
            by_path.setdefault(os.path.abspath(image.path), image)  # noqa: PTH100 (a link is an input of its own)

    if stack and not any_folder:
        raise UsageError("--stack takes a folder of slices: name the folder, not its files")
    return _once_for_each_set(_once_for_each_slide(list(by_path.values())))


def is_named_like_result(path: Path) -> bool:
    """Whether a file is named as results are without `--name`."""
    stem, _ = split_result(path.name)
    endings = tuple(DEFAULT_NAME.format(stem="") + suffix for suffix in PRODUCT_SUFFIXES.values())
    return stem.endswith(endings)


def has_record(path: Path, if_unreadable: bool = False) -> bool:
    """Whether a file says that it is a result of ours."""
    _, format = split_result(path.name)
    try:
        return format is not None and read_record(path, format) is not None
    except OutputError as error:
        return if_unreadable if error.errno else True  # Without a number, it is a newer version's.


def _is_usual_result(path: Path, overwrite: bool) -> bool:
    """Whether a file is a result by its name. Under `overwrite`, its record must not say otherwise."""
    stem, format = split_result(path.name)
    if not (format and is_named_like_result(path) and path.name == stem + suffix_of(format)):
        return False
    return not overwrite or has_record(path, if_unreadable=True)


def _name(path: Location) -> str:
    if isinstance(path, Path) and path.name in ("", ".."):
        return path.resolve().name
    return path.name


def _as_case(image: FoundInput, options: ReadOptions, by_case: bool) -> FoundInput:
    """The case that one of an nnU-Net's files belongs to, by its first file."""
    case = nnunet.split_case(image.path) if isinstance(image.path, Path) else None
    if case is None:
        return image
    try:
        files = channel_files(image.path, options)
    except ImageError:  # It is told when its turn comes.
        return image

    case_name = image.name.rpartition("_")[0]
    if files:
        return FoundInput(files[0], case_name)
    return FoundInput(image.path, case_name) if by_case and case[1] == 0 else image


def _plate_fields(image: FoundInput) -> list[FoundInput]:
    """The fields of a plate that has several, named as they lie in it. Anything else stands for itself."""
    if isinstance(image.path, Path) and not os.path.isdir(image.path):  # noqa: PTH112 (it never raises)
        return [image]
    try:
        fields = zarr.fields(StoreNode(image.path))
    except (PermissionError, ValueError, TypeError, KeyError, AttributeError):  # It is told when its turn comes.
        return [image]
    except (OSError, Unreadable) as error:  # Shards must not plan differently because a request failed.
        raise ImageError(image.path, explain(error)) from None

    if len(fields) <= 1:
        return [image]
    return [FoundInput(image.path / field, f"{image.name}/{field}") for field in fields]


class _FolderSearch:
    """Finds the images in one folder, and tells the user what it passes over."""

    def __init__(
        self, root: Path, recursive: bool, output: Path | None, is_result: Callable[[Path], bool], stack: bool
    ) -> None:
        self._root = root
        self._recursive = recursive
        self._is_result = is_result
        self._stack = stack
        self._output = output and _real_path(output)

        self._other_files: list[str] = []
        self._exported: list[str] = []
        self._skipped_subfolders = 0
        self._skipped_results = 0

    def images(self) -> list[FoundInput]:
        images = list(self._walk(self._root, "", ()))
        if not images:
            raise ImageError(self._root, f"no image was found ({formats.NAMES}); {self._contents()}")
        self._log_skipped()
        return images

    def _log_skipped(self) -> None:
        unread = Counter(filter(None, map(_unread_suffix, self._other_files)))
        if unread:
            counts = ", ".join(f"{count} {suffix}" for suffix, count in unread.items())
            log.warning("%s: skipping images in formats that are not read (%s)", self._root, counts)
        if self._exported:
            names = list_choices(list(map(repr, self._exported)), ", ", 5)
            log.warning("%s: skipping %s, for images of the same name in plain formats", self._root, names)
        if self._skipped_subfolders:
            log.info("%s: skipping %d subfolder(s); --recursive includes them", self._root, self._skipped_subfolders)
        if self._skipped_results:
            log.info("%s: skipping %d earlier result(s)", self._root, self._skipped_results)

    def _contents(self) -> str:
        """What a folder without images holds instead."""
        parts = []
        if self._other_files:
            parts.append(list_choices(list(map(repr, self._other_files)), ", ", 10))
        if self._skipped_results:
            parts.append(f"{self._skipped_results} earlier result(s)")
        if self._skipped_subfolders:
            parts.append(f"{self._skipped_subfolders} subfolder(s), which --recursive would search")
        return "it holds " + " and ".join(parts) if parts else "it is empty"

    def _walk(self, folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[FoundInput]:
        real = _real_path(folder)
        if real in ancestors:  # A link back up.
            return
        in_output = self._output is not None and real.is_relative_to(self._output)
        try:
            entries = listing.entries(folder)
        except OSError:
            if not ancestors:
                raise
            yield FoundInput(folder, prefix.rstrip("/"))  # It fails when its turn comes, and the others go on.
            return

        results = {entry.name for entry in entries if in_output and self._is_result(folder / entry.name)}
        exported = listing.exported(entry.name for entry in entries if entry.name not in results)

        has_slices = False
        for entry in entries:
            name = entry.name
            path = folder / entry.name
            stem, suffix = formats.split_suffix(name)
            is_folder = listing.is_folder(entry)
            if listing.is_junk(name):
                self._other_files.append(prefix + name)
            elif is_folder and suffix not in formats.ZARR.suffixes and not is_store(path):
                if self._recursive:
                    yield from self._walk(path, f"{prefix}{name}/", (*ancestors, real))
                elif _real_path(path) != self._output:
                    self._skipped_subfolders += 1
            elif not is_folder and suffix not in formats.BY_SUFFIX:
                self._other_files.append(prefix + name)
            elif name in results:
                self._skipped_results += 1
            elif name in exported:
                self._exported.append(prefix + name)
            elif self._stack and not is_folder:
                has_slices = True
            else:
                yield FoundInput(path, prefix + stem)

        if has_slices:
            yield FoundInput(folder, prefix.rstrip("/") or _name(folder))


def _real_path(path: Path) -> Path:
    """A path without links. `Path.resolve` would raise on a link to itself."""
    return Path(os.path.realpath(path))


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _unread_suffix(name: str) -> str | None:
    """The ending of an image in a format that is not read, or of one that is packed. None for any other file."""
    suffix = _suffix(name)
    inner = _suffix(name[: -len(suffix)])
    if suffix in COMPRESSED_SUFFIXES and (inner in formats.BY_SUFFIX or inner in UNREAD_IMAGE_SUFFIXES):
        return inner + suffix
    return suffix if suffix in UNREAD_IMAGE_SUFFIXES else None


def _once_for_each_slide(inputs: list[FoundInput]) -> list[FoundInput]:
    """The inputs, without the further files of a slide. The first of a DICOM slide's stands for all."""
    parts = set[Location]()
    for image in inputs:
        is_slide = _suffix(image.path.name) in formats.SLIDE.suffixes
        if is_slide and isinstance(image.path, Path) and image.path not in parts:
            with suppress(Exception):  # Whatever is wrong with it is told when its turn comes.
                parts.update(slide.companions(image.path))
    return [image for image in inputs if image.path not in parts]


def _once_for_each_set(inputs: list[FoundInput]) -> list[FoundInput]:
    """The inputs, with only the first of the files that an OME or NDTiff image is spread over, which stands for all."""
    local = [image.path for image in inputs if isinstance(image.path, Path)]
    tiffs = [path for path in local if _suffix(path.name) in formats.TIFF.suffixes]
    continued = {path for path in tiffs if _continues_ndtiff(path, tiffs)}
    inputs = [image for image in inputs if image.path not in continued]
    if len(tiffs) > MAX_TIFFS_OPENED:
        tiffs = [path for path in tiffs if ".ome." in path.name.lower()]
    if len(tiffs) <= 1:
        return inputs

    covered: set[tuple[Path, str]] = set()
    repeats = set()
    for path in tiffs:
        folder = path.parent
        if (folder, path.name) in covered:
            repeats.add(path)
        else:
            covered.update((folder, name) for name in _companions(path))

    if repeats:
        log.info("%d files belong to multi-file OME images, which are named after their first file", len(repeats))
    return [image for image in inputs if image.path not in repeats]


def _continues_ndtiff(path: Path, tiffs: list[Path]) -> bool:
    """Whether a file is a later one of an NDTiff recording whose first is among the TIFFs."""
    match = re.fullmatch(r"(.*NDTiffStack)_[0-9]+\.tif", path.name)
    return bool(match and path.with_name(f"{match[1]}.tif") in tiffs and path.with_name(formats.NDTIFF_INDEX).exists())


def _companions(path: Path) -> set[str]:
    """The names of the files that hold planes of the same OME images as this one, and of no others."""
    try:
        text = ome_xml.read_description(path)
        file_names = set(re.findall(rb"FileName\s*=\s*(\"[^\"]*|'[^']*)", text))
        if b"MetadataFile" not in text and len(file_names) < 2:
            return set()  # Parsing would take longer than all the rest.
        ome = ome_xml.parse(text)
        if ome and ome.metadata_file:
            ome = ome_xml.parse(ome_xml.read_description(path.parent / ome.metadata_file))
    except Exception:  # Whatever is wrong with it is told when its turn comes.
        return set()
    if ome is None:
        return set()

    shared = set[str]()
    foreign = set[str]()
    for image in ome.images:
        if path.name in image.files:
            shared.update(image.files)
        else:
            foreign.update(image.files)
    return shared - foreign
