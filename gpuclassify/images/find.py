"""Which files are the inputs of a run. In folders they are known by their names, so that thousands take no time."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuclassify.errors import ImageError, OutputError
from gpuclassify.images.base import formats
from gpuclassify.images.base.sink import SUFFIXES
from gpuclassify.images.base.stored import list_choices
from gpuclassify.images.readers import ome_xml
from gpuclassify.images.write import read_record
from gpuclassify.options.running import FORMATS

log = logging.getLogger(__name__)

JUNK = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "lost+found")
OTHER_IMAGES = {
    *(".czi", ".nd2", ".lif", ".oib", ".oir", ".vsi", ".ims", ".dm3", ".dm4", ".emd", ".ser", ".eer", ".dv", ".ndpi"),
    *(".bmp", ".gif", ".webp", ".jp2", ".pgm", ".nii", ".nrrd", ".dcm", ".n5", ".npz", ".ozx"),
}
PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")
MOST_TIFFS_OPENED = 256
"""The most TIFFs that are searched for OME sets. Among more, only those with `.ome.` in their names are."""


class Found(NamedTuple):
    path: Path
    name: str
    """Its stem, after any subfolders of the folder that it was found in, with `/` between."""


def find_inputs(
    paths: Iterable[Path], recursive: bool = False, output: Path | None = None, overwrite: bool = False
) -> list[Found]:
    """The images that files and folders stand for, each once: in the order given, and a folder's in natural order.

    Results that lie in `output` are not inputs. They are known by name, unless `overwrite` puts at stake a file of the
    user's that is named like one. Raises `ImageError` for a path that is missing or a folder without images.
    """
    found: dict[str, Found] = {}
    for path in map(Path, paths):
        try:
            path.stat()
            is_folder = path.is_dir() and not formats.is_zarr(path)
            inputs = _Folder(path, recursive, output, overwrite).images() if is_folder else [_named_directly(path)]
        except OSError as error:
            raise ImageError(error.filename or path, error.strerror or str(error)) from None
        for one in inputs:
            found.setdefault(os.path.abspath(one.path), one)  # noqa: PTH100 (a link is an input of its own)
    return _once_for_each_set(list(found.values()))


def _named_directly(path: Path) -> Found:
    return Found(path, (path if path.name not in ("", "..") else path.resolve()).stem)


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


class _Folder:
    def __init__(self, root: Path, recursive: bool, output: Path | None, overwrite: bool) -> None:
        self._root, self._recursive, self._overwrite = root, recursive, overwrite
        self._output = output and _real(output)
        self._others: list[str] = []
        self._subfolders = self._results = 0

    def images(self) -> list[Found]:
        images = list(self._walk(self._root, "", ()))
        if not images:
            raise ImageError(self._root, f"no image to classify ({formats.NAMES}); {self._contents()}")
        unread = Counter(suffix for name in self._others if (suffix := _unread_suffix(name)))
        if unread:
            counts = ", ".join(f"{count} {suffix}" for suffix, count in unread.items())
            log.warning("%s: passing over images in formats that are not read (%s)", self._root, counts)
        if self._subfolders:
            log.info("%s: passing over %d subfolder(s); --recursive includes them", self._root, self._subfolders)
        if self._results:
            log.info("%s: passing over %d file(s) named like results", self._root, self._results)
        return images

    def _contents(self) -> str:
        parts = [list_choices(list(map(repr, self._others)), ", ", 10)] if self._others else []
        parts += [f"{self._results} earlier result(s)"] if self._results else []
        parts += [f"{self._subfolders} subfolder(s), which --recursive would search"] if self._subfolders else []
        return "it holds " + " and ".join(parts) if parts else "it is empty"

    def _walk(self, folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[Found]:
        real = _real(folder)
        if real in above:  # A link back up.
            return
        in_output = self._output is not None and real.is_relative_to(self._output)
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: _natural_order(entry.name))
        except OSError:
            if not above:
                raise
            yield Found(folder, prefix.rstrip("/"))  # It fails when its turn comes, and the others go on.
            return
        for entry in entries:
            name, path = entry.name, folder / entry.name
            format, stem = formats.BY_SUFFIX.get(_suffix(name)), name.rpartition(".")[0] or name
            is_folder = _is_folder(entry)
            if name.startswith(".") or name.lower() in JUNK:
                self._others.append(prefix + name)
            elif is_folder and format != formats.ZARR and not formats.is_zarr(path):
                if self._recursive:
                    yield from self._walk(path, f"{prefix}{name}/", (*above, real))
                elif _real(path) != self._output:
                    self._subfolders += 1
            elif not is_folder and format is None:
                self._others.append(prefix + name)
            elif in_output and stem.endswith(tuple(SUFFIXES.values())) and self._is_result(path):
                self._results += 1
            else:
                yield Found(path, prefix + stem)

    def _is_result(self, path: Path) -> bool:
        format = path.suffix[1:]
        try:
            return format in FORMATS and (not self._overwrite or read_record(path, format) is not None)
        except OutputError:  # A newer version's.
            return True


def _real(path: Path) -> Path:
    """A path without links. `Path.resolve` would raise on a link to itself."""
    return Path(os.path.realpath(path))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads nowhere.
        return False


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _unread_suffix(name: str) -> str | None:
    """The ending of an image in a format that is not read, or of one that is packed. None for any other file."""
    suffix = _suffix(name)
    inner = _suffix(name[: -len(suffix)])
    if suffix in PACKED and (inner in formats.BY_SUFFIX or inner in OTHER_IMAGES):
        return inner + suffix
    return suffix if suffix in OTHER_IMAGES else None


def _once_for_each_set(inputs: list[Found]) -> list[Found]:
    """The inputs, with only the first of the files that an OME image is spread over, which stands for all."""
    tiffs = [one for one in inputs if _suffix(one.path.name) in formats.TIFF.suffixes]
    if len(tiffs) > MOST_TIFFS_OPENED:
        tiffs = [one for one in tiffs if ".ome." in one.path.name.lower()]
    covered: set[tuple[Path, str]] = set()
    repeats = set()
    for one in tiffs if len(tiffs) > 1 else ():
        folder, name = one.path.parent, one.path.name
        if (folder, name) in covered:
            repeats.add(one)
        else:
            covered.update((folder, other) for other in _companions(one.path))
    if repeats:
        log.info("%d files belong to multi-file OME images, which are classified under their first file", len(repeats))
    return [one for one in inputs if one not in repeats]


def _companions(path: Path) -> set[str]:
    """The names of the files that hold planes of the same OME images as this one, and of no others."""
    try:
        text = ome_xml.read_description(path)
        if b"MetadataFile" not in text and len(set(re.findall(rb"FileName\s*=\s*(\"[^\"]*|'[^']*)", text))) < 2:
            return set()  # Parsing would take longer than all the rest.
        ome = ome_xml.parse(text)
        if ome and ome.metadata_file:
            ome = ome_xml.parse(ome_xml.read_description(path.parent / ome.metadata_file))
    except Exception:  # Whatever is wrong with it is told when its turn comes.
        return set()
    shared, foreign = set[str](), set[str]()
    for image in ome.images if ome else ():
        (shared if path.name in image.files else foreign).update(image.files)
    return shared - foreign
