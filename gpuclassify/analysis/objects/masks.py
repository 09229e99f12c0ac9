"""Finds the masks within which a label image is measured."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from gpuclassify.errors import ImageError, UsageError
from gpuclassify.images.base import formats
from gpuclassify.images.base.source import Grid, ReadOptions, Source
from gpuclassify.images.masks import laid_on, open_tissue
from gpuclassify.images.read import open_channels, open_labels
from gpuclassify.pipeline.run.plan.identity import WHOLLY_HASHED_BYTES, Identity, identify
from gpuclassify.storage.location import Location

Record = Mapping[str, Any]


class Masks:
    """The masks that a result was made within, and the one of `--mask`.

    A record has the names and fingerprints of its files, but not their folders. So they are looked for.
    """

    def __init__(self, given: Path | None, dataset: str | None, folders: Sequence[Path]) -> None:
        if dataset is not None and given is None:
            raise UsageError("--mask-dataset needs --mask")
        self._given = given
        self._dataset = dataset
        self._folders = folders
        self._mask_identity = functools.cache(_mask_identity)

    def open(self, labels: Location, record: Record, image: Grid, opened: ExitStack) -> list[Source]:
        """The masks of some labels, which were made from an `image`."""
        settings = record.get("settings", {})
        datasets = {self._given: self._dataset} if self._given else {}
        if recorded := record.get("mask"):
            dataset = settings.get("mask_dataset")
            datasets[self._find_mask(Path(labels), recorded, dataset)] = dataset
        if any(_may_be_turned(path, record) for path in datasets):
            reason = "says how its mask lies on it"
            image = opened.enter_context(self._open_input(Path(labels), record, reason)).grid
        if "mask_size" in settings and settings.get("dataset"):
            image = opened.enter_context(self._open_input(Path(labels), record, "says where its mask lies")).grid
        masks = [
            opened.enter_context(
                laid_on(open_labels(path, ReadOptions(dataset, stack=True), image, is_mask=True), image)
            )
            for path, dataset in datasets.items()
        ]
        if "mask_tissue" in settings:
            slide = opened.enter_context(self._open_input(Path(labels), record, "shows its tissue"))
            masks.append(open_tissue(slide.path, input_options(record), slide.grid))
        if settings.get("no_specimen") == "transparent":
            reason = "has transparent pixels, which are no specimen"
            specimen = opened.enter_context(self._open_input(Path(labels), record, reason)).specimen
            masks += [specimen] if specimen else []
        return masks

    def _find_mask(self, labels: Path, recorded: Record, dataset: str | None) -> Path:
        given = [self._given] if self._given else []
        for path in (*given, *self._places(labels, recorded)):
            with suppress(ImageError):
                if _is_same(self._mask_identity(path, dataset), recorded, self._is_named(path)):
                    return path
        raise _not_found(labels, f"it was classified within the mask {recorded['name']!r}")

    def _open_input(self, labels: Path, record: Record, reason: str) -> Source:
        recorded = record["input"]
        for path in self._places(labels, recorded):
            with suppress(ImageError), ExitStack() as opened:
                source, _ = open_channels(path, input_options(record))
                opened.enter_context(source)
                if _is_same(identify(source.files), recorded, self._is_named(path)):
                    opened.pop_all()
                    return source
        raise _not_found(labels, f"its input {recorded['name']!r} {reason}")

    def _is_named(self, path: Path) -> bool:
        """Whether the user has pointed to this file."""
        return path == self._given or any(path.is_relative_to(folder) for folder in self._folders)

    def _places(self, labels: Path, recorded: Record) -> Iterator[Path]:
        """Where a file may lie: in `--look-in`, also under a result's own subfolders; here; or above the result."""
        name = Path(recorded["name"]).name
        subfolders = labels.absolute().parent.parts
        for folder in self._folders:
            for first in range(len(subfolders), 0, -1):
                yield Path(folder, *subfolders[first:], name)
        for folder in (Path(), *labels.absolute().parents):
            yield folder / name


def input_options(record: Record) -> ReadOptions:
    """How a result's input was read, but for the choice of channels."""
    settings = record.get("settings", {})
    reader = re.fullmatch(r"as (\w+) reads it", settings.get("reading", ""))
    return ReadOptions(
        dataset=settings.get("dataset"),
        series=settings.get("series"),
        axes=settings.get("axes"),
        stack=True,
        reader=reader[1] if reader else None,
    )


def _may_be_turned(mask: Path, record: Record) -> bool:
    """Whether a mask has to be turned by the header of a result's input, as far as the names tell."""

    def is_nifti(name: str) -> bool:
        return name.lower().endswith(formats.NIFTI.suffixes)

    is_oriented = is_nifti(record.get("input", {}).get("name", ""))
    return is_oriented and (is_nifti(mask.name) or input_options(record).reader is not None)


def _mask_identity(path: Path, dataset: str | None) -> Identity:
    with open_labels(path, ReadOptions(dataset, stack=True), is_mask=True) as mask:
        return identify(mask.files)


def _is_same(identity: Identity, recorded: Record, is_named: bool) -> bool:
    """The fingerprint of a folder or a large file takes in dates, which copying changes: there the user is believed."""
    has_dates = bool(identity.inner) or identity.size > WHOLLY_HASHED_BYTES
    may_be_copy = has_dates and (identity.name, identity.size) == (recorded["name"], recorded["bytes"])
    return identity.fingerprint == recorded["fingerprint"] or (is_named and may_be_copy)


def _not_found(labels: Path, reason: str) -> ImageError:
    return ImageError(labels, f"{reason}. That file was not found, or has changed since: give --look-in FOLDER")
