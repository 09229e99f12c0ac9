"""Names each input's outputs, and refuses before any work a plan that would lose a file. It opens no image."""

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from string import Formatter

from gpuclassify.errors import GpuClassifyError, OutputError, UsageError, printable
from gpuclassify.images.base import formats
from gpuclassify.images.base.formats import ZARR_MARKERS
from gpuclassify.images.base.sink import writing
from gpuclassify.images.find import UNREAD_IMAGE_SUFFIXES, find_inputs, has_record, is_named_like_result
from gpuclassify.images.write import split_result, suffix_of
from gpuclassify.options.table import DEFAULT_NAME, FORMATS
from gpuclassify.pipeline.products.wanted import Products
from gpuclassify.pipeline.run.plan.shards import weights
from gpuclassify.pipeline.run.plan.work import Item
from gpuclassify.pipeline.settings import Settings
from gpuclassify.storage.folder import open_folder
from gpuclassify.storage.location import Location, Url, locate
from gpuclassify.storage.outputs import Inputs

log = logging.getLogger(__name__)

STORE_BYTES = 2**30
"""What an input that is a folder of chunks counts as: to measure it would take long."""


@dataclass(frozen=True)
class Template:
    """A relative path in which `{stem}` stands for the input's name without its suffix. Making one checks it."""

    text: str = DEFAULT_NAME

    def __post_init__(self) -> None:
        try:
            parsed = list(Formatter().parse(self.text))
        except ValueError:
            raise self._refusal("has a lone brace: write {stem}, or {{ and }} for braces themselves") from None
        fields = {(name, spec, conversion) for _, name, spec, conversion in parsed if name is not None}
        if fields - {("stem", "", None)}:
            raise self._refusal("has a field other than {stem}, which is the only one")

        path = PurePath(self.text)
        parts = self.text.split("/")
        if path.anchor or ".." in path.parts:
            raise self._refusal("leads out of OUTPUT: give a name inside it, and the folder as OUTPUT")
        if not all(parts) or any(letter in self.text for letter in "\\\0"):
            raise self._refusal(f"is no name of a file, such as {DEFAULT_NAME} or {{stem}}/myelin.zarr")
        if any(part.startswith(".") for part in parts):
            raise self._refusal("would hide the results: no part of it may begin with a dot")
        if any(is_named_like_image(part) for part in parts[:-1]):
            raise self._refusal("has a folder that is named like an image")
        if is_named_like_image(parts[-1]) and not self.has_suffix:
            raise self._refusal("ends in a format that is not written: leave the suffix out, and see --format")

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(f"--name {self.text!r} {cause}")

    @property
    def is_default(self) -> bool:
        return self.text == DEFAULT_NAME

    @property
    def has_suffix(self) -> bool:
        """Whether it ends as the results of some format do."""
        return split_result(self.text)[1] is not None

    @property
    def depth(self) -> int:
        """How many folders it makes."""
        return self.text.count("/")

    def fill(self, name: str, format: str) -> str:
        """The result's path, for the `name` of an input that was found. It keeps that one's subfolders."""
        folders, slash, stem = name.rpartition("/")
        suffix = "" if self.has_suffix else suffix_of(format)
        return folders + slash + self.text.format(stem=stem) + suffix


def is_named_like_image(name: str) -> bool:
    suffix = formats.split_suffix(name)[1]
    return suffix in formats.BY_SUFFIX or suffix in UNREAD_IMAGE_SUFFIXES


def into_folder(
    inputs: Sequence[Location],
    folder: Location,
    template: Template,
    format: str | None,
    recursive: bool,
    settings: Settings,
) -> list[Item]:
    """Give each image among some files and folders the template's name in `folder`."""
    folder = locate(folder)
    if template.has_suffix:
        format = _settle_format(Path(template.text), format)
    format = format or "tif"
    _check_server(folder, format, settings.products)
    _check_plain_folder(folder)

    local = folder if isinstance(folder, Path) else None
    is_named = not template.is_default
    images = find_inputs(
        inputs, recursive, local, settings.overwrite, settings.read, any_name=is_named, by_case=format == "nifti"
    )
    if local:  # A pattern such as *.tif takes in the last run's results.
        originals = [image for image in images if not _is_result(image.path, local, template)]
        images = originals or images
    if local and is_named_like_image(local.name) and not local.exists():
        advice = "--name and --format set their names and format"
        log.warning("%s is named like an image, but OUTPUT is a folder, and the results go into it: %s", local, advice)

    named = [(image.path, folder / template.fill(image.name, format), format) for image in images]
    return _items(named, settings.products, is_named)


def _check_plain_folder(folder: Location) -> None:
    """Refuse an OUTPUT that is a file or a store, which usually means that the arguments are out of order."""
    order = "the order is INPUT... OUTPUT MODEL"
    with writing(folder):
        if isinstance(folder, Path) and folder.exists() and not folder.is_dir():
            raise OutputError(folder, f"is a file, but OUTPUT is a folder; {order}")
        if any(content is not None for content in open_folder(folder).read(*ZARR_MARKERS)):
            raise OutputError(folder, f"is a Zarr store, but OUTPUT is a plain folder; {order}")


def to_names(
    images: Sequence[Location], names: Sequence[Location], format: str | None, products: Products
) -> list[Item]:
    """The probabilities of each image go to the name beside it."""
    if len(images) != len(names) or not images:
        raise UsageError(f"{len(images)} images for {len(names)} output names: give one for each, or one folder")
    named = []
    for image, name in zip(images, map(locate, names), strict=True):
        settled = _settle_format(name, format)
        _check_server(name, settled, products)
        named.append((image, name, settled))
    return _items(named, products, is_named=True)


def _settle_format(name: Location, format: str | None) -> str:
    """The format that the name's suffix implies, or the one asked for. If there are both, they must agree."""
    implied = format_of(name)
    if implied == "tif" and format == "ome-tiff":
        implied = format
    if implied == "ome-tiff" and format == "tif":
        raise UsageError(f"the output name {name} means OME-TIFF: leave out --format tif, or the name's .ome")

    settled = implied or format
    if not settled or (format and settled != format):
        suffixes = suffix_of(format) if format else ", ".join(map(suffix_of, FORMATS))
        raise UsageError(f"the output name {name} must end in {suffixes}")
    return settled


def format_of(name: Location) -> str | None:
    """The format that an output's name implies."""
    return split_result(name.name)[1]


def _check_server(output: Location, format: str, products: Products) -> None:
    if not isinstance(output, Url):
        return
    if output.scheme not in ("s3", "gs"):
        raise UsageError(f"{output} cannot be written to: OUTPUT is a folder, or begins with s3:// or gs://")
    if format != "zarr" or products.has_picture:
        raise UsageError(f"only Zarr can be written to {output.scheme}://: give --format zarr, and no --overlay")


def _items(named: Sequence[tuple[Location, Location, str]], products: Products, is_named: bool) -> list[Item]:
    """The items for some inputs, each of which comes with the name of its probabilities and their format.

    If the user chose the names, a lone NIfTI product takes that name as it is: nnU-Net's tools expect case.nii.gz.
    """
    work = weights([_size(path) for path, _, _ in named])
    run_work = sum(work)

    items = []
    for number, (path, main, format) in enumerate(named):
        outputs = output_names(main.absolute(), format, products)
        if is_named and format == "nifti" and len(outputs) == 1 and not products[0].own_format:
            outputs = (main.absolute(),)
        items.append(Item(number, path.absolute(), outputs, format, work[number], run_work=run_work))
    return items


def _is_result(path: Location, folder: Path, template: Template) -> bool:
    """Whether it is a result of ours, and lies where the template puts them."""
    if isinstance(path, Url) or (template.is_default and not is_named_like_result(path)):
        return False
    above = os.path.realpath(path.parent.joinpath(*[".."] * template.depth))
    return above == os.path.realpath(folder) and has_record(path, if_unreadable=template.is_default)


def output_names(main: Location, format: str, products: Products) -> tuple[Location, ...]:
    """The name of each product. They add to `main`, the name of the probabilities."""
    stem = split_result(main.name)[0] if format in ("ome-tiff", "nifti") else main.stem
    suffix = main.name.removeprefix(stem)
    ends = (product.suffix + (f".{product.own_format}" if product.own_format else suffix) for product in products)
    return tuple(main.parent / (stem + end) for end in ends)


def _size(path: Location) -> int:
    with suppress(OSError):  # It is named when its turn comes.
        return STORE_BYTES if isinstance(path, Url) or path.is_dir() else path.stat().st_size
    return 0


def fingerprint(items: Sequence[Item]) -> str:
    """A digest that is the same for jobs that split their work alike, wherever each has mounted the files."""
    names = (f"{item.path.name}/{item.outputs[0].name}/{item.work}/" for item in items)
    return hashlib.sha256(os.fsencode("".join(names))).hexdigest()


def check_names(items: Sequence[Item], also_read: Sequence[Path], report: Path | None) -> None:
    """No two outputs may share a name, and none may replace, hold or lie in something that is read."""
    inputs = Inputs([*(item.path for item in items), *also_read])
    written = [(output, item.path) for item in items for output in item.outputs]
    if report:
        written.append((Path(os.path.realpath(report)), Path("--report")))

    makers: dict[str, Location] = {}
    for output, maker in written:
        name = inputs.place(output)
        if name in makers:
            clash = printable(f"{makers[name]} and {maker} would both be written to {output}")
            raise GpuClassifyError(f"{clash}: rename one, or keep them apart by {{stem}} in --name or by OUTPUT")
        makers[name] = maker
        inputs.protect_from(output)
