"""Pairs each input with its own mask, if `--mask` is a folder whose masks are named as the inputs are."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from gpuclassify.errors import UsageError, printable
from gpuclassify.images.base.formats import split_suffix
from gpuclassify.images.base.stored import list_choices
from gpuclassify.images.find import find_inputs
from gpuclassify.images.readers.stores.source import is_store
from gpuclassify.storage.location import Location


def masks_for_each(folder: Path, inputs: Sequence[Location], recursive: bool) -> list[Path] | None:
    """A mask for each input. None if the folder is one mask: a store, or slices of which none has an input's name."""
    if not folder.is_dir() or is_store(folder):
        return None
    by_name = defaultdict(list)
    for file in find_inputs([folder], recursive):
        by_name[file.name.removesuffix(".ome")].append(Path(file.path))

    def masks_of(image: Location) -> list[Path]:
        return next((by_name[name] for name in _names(image) if name in by_name), [])

    found = list(map(masks_of, inputs))
    if not any(found):
        return None
    if missing := [repr(image.name) for image, masks in zip(inputs, found, strict=True) if not masks]:
        raise UsageError(f"--mask {printable(str(folder))} has no mask for {list_choices(missing, ', ', 5)}: add them")

    owners: dict[Path, Location] = {}
    for image, (mask, *others) in zip(inputs, found, strict=True):
        if others:
            raise UsageError(printable(f"{mask} and {others[0]} may both be the mask of {image}: remove one"))
        if owners.setdefault(mask, image) != image:
            advice = "put the masks in subfolders like the inputs', and give --recursive"
            raise UsageError(printable(f"{mask} may be the mask of {owners[mask]} or of {image}: {advice}"))
    return list(owners)


def _names(image: Location) -> list[str]:
    """The ends of an input's path, without its suffix, the longest first."""
    *folders, name = Path(image).parts
    stem = split_suffix(name)[0].removesuffix(".ome")
    return ["/".join([*folders[first:], stem]) for first in range(len(folders) + 1)]
