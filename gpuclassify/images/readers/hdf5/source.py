"""HDF5, opened without locks, in a sandbox. A dataset that is stored plainly is read in place, by many threads."""

import re
from contextlib import ExitStack

import h5py
from h5py import h5l

from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.sandboxed_source import open_sandboxed
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import Stored, Unreadable, format_shape, list_choices
from gpuclassify.images.readers.hdf5 import imaris, velox
from gpuclassify.images.readers.hdf5.conventions import BDV_NOT_IMAGES
from gpuclassify.images.readers.hdf5.dataset import header_of, open_dataset


def open_stored(file: RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    return open_sandboxed(_open, file, options, opened)


def _open(file: RawFile, options: ReadOptions, opened: ExitStack) -> Stored:
    root = opened.enter_context(h5py.File(file.path, "r", locking=False))
    if images := velox.images(root, options.dataset):
        return velox.open_image(file, images, options.series)
    if options.series:
        raise Unreadable(f"there is no --series {options.series}: a file in HDF5 format has none")
    if channels := imaris.channels(root, options.dataset):
        return imaris.Imaris(file, channels)
    dataset = choose_dataset(root, options.dataset, BDV_NOT_IMAGES)
    return open_dataset(file, dataset, header_of(dataset))


def _is_image(node: object) -> bool:
    return isinstance(node, h5py.Dataset) and node.ndim >= 2 and node.dtype.kind in "buifc"


def choose_dataset(root: h5py.File, wanted: str | None, ignored: str) -> h5py.Dataset:
    """The wanted dataset, or the only image whose name does not match the pattern `ignored`."""
    if wanted and _is_image(root.get(wanted)):
        return root[wanted]

    shapes, broken_link = _list_images(root, ignored)
    with_planes = [name for name, shape in shapes.items() if sum(side > 1 for side in shape) >= 2]
    images = with_planes or list(shapes)
    if not images:
        raise Unreadable(broken_link or "it holds no dataset of numbers with two or more axes")

    if wanted is None and len(images) == 1 and not broken_link:
        return root[images[0].encode(errors="surrogateescape")]

    problem = "it holds several datasets" if wanted is None else f"it holds no image called {wanted!r}"
    choices = list_choices([f"{'/' + name!r} ({format_shape(shapes[name])})" for name in images])
    raise Unreadable(f"{broken_link or problem}: choose with --dataset from {choices}")


def _list_images(root: h5py.File, ignored: str) -> tuple[dict[str, tuple[int, ...]], str]:
    """The shapes of the datasets that could be images, by name, and a message if some link leads nowhere."""
    links: list[bytes] = []  # Links, not objects: the image may lie in another file.
    root.id.links.visit(links.append)

    shapes = {}
    broken_link = ""
    for link in links:
        if root.id.links.get_info(link).type == h5l.TYPE_SOFT:
            continue
        name = link.decode(errors="surrogateescape")
        node = root.get(link)
        if node is None:
            broken_link = f"{'/' + name!r} cannot be reached, as it is damaged or lies in a missing file"
        elif _is_image(node) and not re.fullmatch(ignored, name):
            shapes[name] = node.shape
    return shapes, broken_link
