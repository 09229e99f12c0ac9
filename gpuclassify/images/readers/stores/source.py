"""Which kind of store lies in a folder, in an archive or at a URL, and which of its arrays is the image."""

import zipfile
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import Pyramid, Stored, Unreadable, list_choices
from gpuclassify.images.readers.stores import n5, precomputed, zarr
from gpuclassify.images.readers.stores.node import StoreNode
from gpuclassify.storage.atomic import scratch_folder
from gpuclassify.storage.location import Location, Url

MAX_GROUPS_SEARCHED = 10_000


def is_store(folder: Path) -> bool:
    """Whether a folder is a store, or a group or array of one. One that cannot be entered is not."""
    try:
        return _kind(StoreNode(folder)) is not None
    except (OSError, ValueError, TypeError):
        return False


def _kind(node: StoreNode) -> ModuleType | None:
    """The module that reads this kind of store, or None if it is none."""
    return next((kind for kind in (zarr, precomputed, n5) if kind.holds(node)), None)


def open_stored(place: Location | RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    root = _archive(place, opened) if isinstance(place, RawFile) else StoreNode(place)
    kind = _kind(root) or _kind(root / (options.dataset or ""))
    if kind is None:
        root.check_access()
        if isinstance(place, Url):
            raise Unreadable("there is no Zarr, N5 or precomputed store, and no other format is read from a URL")
        what = "an archive" if isinstance(place, RawFile) else "a folder"
        raise Unreadable(f"it is {what}, but no Zarr array or group, N5 or precomputed volume")

    if kind is precomputed:
        if options.series:
            raise Unreadable(f"there is no --series {options.series}: it holds one image")
        stored = precomputed.open_array(root, options.dataset)
    else:
        stored = kind.open_array(_choose_image(kind, root, options))
    opened.callback(stored.release)
    if stored.header.pyramid:
        stored.header.pyramid = _seen_from(root, stored.header.pyramid)
    return stored


def _seen_from(root: StoreNode, pyramid: Pyramid) -> Pyramid | None:
    """A pyramid with its paths as `--dataset` gives them. None if the input is one of its levels."""
    prefix = f"{root.address}/"
    if not all(path.startswith(prefix) for path in pyramid.paths):
        return None
    return pyramid._replace(paths=tuple(path.removeprefix(prefix) for path in pyramid.paths))


def _archive(file: RawFile, opened: ExitStack) -> StoreNode:
    """The top of a ZIP file, or its only folder."""
    try:
        archive = opened.enter_context(zipfile.ZipFile(file.path))
    except zipfile.BadZipFile:
        raise Unreadable("it is a ZIP archive that is cut off or damaged") from None

    root = StoreNode(zipfile.Path(archive))
    names = [entry.filename for entry in archive.infolist()]
    if len(set(names)) < len(names):  # zarr-python appends what it rewrites, and tensorstore refuses that.
        unpacked = opened.enter_context(scratch_folder())
        root = StoreNode(unpacked)
        archive.extractall(unpacked)

    if _kind(root):
        return root
    folders = [node for node in root.children() if node.place.name != "__MACOSX"]
    return folders[0] if len(folders) == 1 else root


def _choose_image(kind: ModuleType, root: StoreNode, options: ReadOptions) -> StoreNode:
    """The node that the options mean. bioformats2raw stores each series as a group named by its number."""
    node = root / (options.dataset or "")
    if kind.is_image(node):
        if options.series:
            raise Unreadable(f"there is no --series {options.series}: it holds one image")
        return node
    if options.series is not None and kind.is_image(node / str(options.series)):
        return node / str(options.series)

    options_fit = kind.holds(node) and not options.series
    images = _images_under(kind, node if options_fit else root)
    if not images and isinstance(root.place, Url):
        node.check_access()
        raise Unreadable(
            "no image is there. A server's groups are not searched: name the array in full, or with --dataset"
        )
    if not images:
        raise Unreadable("it holds no array with two or more axes")
    if len(images) == 1 and options_fit:
        return images[0]

    problem = "it holds several images" if options_fit else "it holds no such image"
    paths = [Path(str(image.place)).relative_to(str(root.place)) for image in images]
    choices = list_choices([repr(path.as_posix()) for path in paths])
    raise Unreadable(f"{problem}: choose with --dataset from {choices}")


def _images_under(kind: ModuleType, root: StoreNode) -> list[StoreNode]:
    """The images in a group and its subgroups, breadth first."""
    images = []
    waiting = deque([root])
    for _ in range(MAX_GROUPS_SEARCHED):
        if not waiting:
            break
        node = waiting.popleft()
        if kind.is_image(node):
            images.append(node)
        else:
            waiting.extend(kind.members(node))
    return images
