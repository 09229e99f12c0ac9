"""Which of the pictures in a TIFF is the image: not a thumbnail, a level of a pyramid or a preview."""

from collections.abc import Sequence

import numpy as np
from tifffile import TiffPage, TiffPageSeries

from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import Unreadable, format_shape, list_choices

PRIVATE_IMAGE_NAMES = ("label", "macro", "overview")
"""The photographs of a slide that may show a patient's name."""
ASSOCIATED_IMAGE_NAMES = ("thumbnail", "map", *PRIVATE_IMAGE_NAMES)
"""What slide scanners call the photographs that go with a scan."""
MIN_HIDDEN_BYTES = 2**13
"""The smallest private tag that is taken for hidden measurements."""
PLAIN_KINDS = ("generic", "shaped")
"""tifffile's kinds of series that follow no dialect."""


def choose_series(
    all_series: Sequence[TiffPageSeries],
    local_series: Sequence[TiffPageSeries],
    options: ReadOptions,
    notices: list[str],
) -> TiffPageSeries:
    """The image, among `local_series`, which have pages in this very file. A guess adds a notice."""
    wanted = options.series
    if wanted is not None:
        if wanted >= len(all_series):
            raise Unreadable(f"there is no --series {wanted}: choose from {_listing(all_series)}")
        if _kind_of_picture(all_series[wanted]) in PRIVATE_IMAGE_NAMES:
            raise Unreadable(
                f"--series {wanted} is a photograph of the slide, which may name a patient, and is not read"
            )
        return all_series[wanted]

    images = [series for series in local_series if not _is_auxiliary(series)]
    if not images:
        raise Unreadable(
            "it holds only a preview that can be read; the real data are in a private format or elsewhere. "
            f"Export them as plain TIFF, or read the preview with --series, from {_listing(all_series)}"
        )

    largest = max(images, key=lambda series: _area(series.keyframe))
    copies = [series for series in images if _is_smaller_copy(series, largest)]
    unflagged = [series for series in (*copies, *largest.levels[1:]) if not _is_flagged(series)]
    if unflagged:
        sizes = list_choices([format_shape(series.shape) for series in unflagged], ", ")
        notices.append(
            f"the image of {format_shape(largest.shape)} is read, and not the smaller pictures beside it ({sizes})"
        )
    images = [series for series in images if not any(series is copy for copy in copies)]
    if len(images) == 1:
        return largest

    several = f"it holds several images: choose with --series from {_listing(all_series)}"
    if not all(_is_part_of_stack(series, largest.keyframe) for series in images):
        raise Unreadable(several)
    if options.axes is None and any(series.kind == "shaped" and len(series) > 1 for series in images):
        raise Unreadable(f"{several}; or read all their planes as one stack, with --axes Z{largest.keyframe.axes}")
    notices.append(f"its {len(images)} images of one size are read as a stack; --series picks one")
    return _as_one_stack(images, largest.dtype)


def _as_one_stack(images: Sequence[TiffPageSeries], dtype: np.dtype) -> TiffPageSeries:
    """The pages of several series, in the file's order."""
    pages = [page.aspage() for series in images for page in series if page]
    pages.sort(key=lambda page: page.treeindex)
    return TiffPageSeries(pages, (len(pages), *pages[0].shape), dtype, "I" + pages[0].axes, kind="generic")


def _listing(all_series: Sequence[TiffPageSeries]) -> str:
    labels = []
    for number, series in enumerate(all_series):
        name = f"{series.name!r}, " if series.name else ""
        labels.append(f"{number} ({name}{format_shape(series.shape)}, {series.dtype})")
    return list_choices(labels)


def _area(page: TiffPage) -> int:
    return page.imagelength * page.imagewidth


def _is_flagged(series: TiffPageSeries) -> bool:
    """Whether the file itself says that a smaller picture is a copy, so that skipping it needs no notice."""
    page = series.keyframe
    return page.is_reduced or page.is_subifd or series.kind not in PLAIN_KINDS


def _is_part_of_stack(series: TiffPageSeries, model_page: TiffPage) -> bool:
    """Whether a series is a nameless run of pages like `model_page`, however these are cut up or compressed."""
    page = series.keyframe
    alike = (page.shaped, page.dtype, page.photometric) == (model_page.shaped, model_page.dtype, model_page.photometric)
    is_run = series.size == len(series) * page.size and series.ndim <= page.ndim + 1
    return alike and is_run and series.kind in PLAIN_KINDS and not series.name


def _is_auxiliary(series: TiffPageSeries) -> bool:
    """Whether a series only goes with the image, as a thumbnail, a slide's label, a mask or a preview does."""
    page = series.keyframe
    named = _kind_of_picture(series) in ASSOCIATED_IMAGE_NAMES
    return named or page.is_reduced or page.is_mask or _hides_data(page)


def _kind_of_picture(series: TiffPageSeries) -> str:
    """A series' name in a dialect that has some, in one spelling."""
    return "" if series.kind in PLAIN_KINDS else series.name.lower().removesuffix(" image")


def _hides_data(page: TiffPage) -> bool:
    """Some instruments write an 8-bit picture for viewers, and the measurements into a private tag."""
    if page.dtype != np.uint8:
        return False
    min_bytes = max(2 * _area(page), MIN_HIDDEN_BYTES)
    for tag in page.tags.values():
        is_private = tag.code >= 2**15
        if is_private and tag.valuebytecount >= min_bytes and tag.name == str(tag.code):  # tifffile has no name for it.
            return True
    return False


def _is_smaller_copy(series: TiffPageSeries, image: TiffPageSeries) -> bool:
    """Whether a series is smaller and hangs off another, or has the image's proportions at half the size or less."""
    page = series.keyframe
    full = image.keyframe
    if _area(page) >= _area(full) or series.kind not in PLAIN_KINDS:
        return False
    if page.is_subifd:
        return True

    skew = abs(page.imagelength * full.imagewidth - page.imagewidth * full.imagelength)
    same_proportions = skew <= max(full.imagewidth, full.imagelength)
    at_most_half = 2 * page.imagewidth <= full.imagewidth + 1
    if not (same_proportions and at_most_half):
        return False
    return series.size // page.size <= image.size // full.size and not series.name
