"""What a TIFF's tags say of brightness and of the size of a pixel."""

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffPage, TiffPageSeries

from gpuclassify.images.base.spacing import calibration, from_dpi
from gpuclassify.images.base.stored import Header, Unreadable

GREY = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MASK, PHOTOMETRIC.LINEAR_RAW)
JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
METRIC_PRINTER_DPI = 610
"""`PRINTER_DPI` for metric units. Whoever writes centimetres mostly means them, so less is doubted."""


def describe_colour(series: TiffPageSeries, header: Header) -> None:
    page, axes = series.keyframe, header.axes or ""
    samples, interleaved = page.samplesperpixel, page.shaped[4] > 1
    # Without the tag, tifffile reports min-is-white.
    kind = page.photometric if "PhotometricInterpretation" in page.tags else PHOTOMETRIC.MINISBLACK
    if kind == PHOTOMETRIC.YCBCR and page.compression in JPEG and interleaved:
        kind = PHOTOMETRIC.RGB  # The decoder converts it.
    if kind not in (*GREY, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
        raise Unreadable(f"its colour space, {getattr(kind, 'name', kind)}, is not supported: save it as grey or RGB")
    header.min_is_white = kind == PHOTOMETRIC.MINISWHITE
    header.rgb = kind == PHOTOMETRIC.RGB and samples >= 3
    first_extra = max(samples - len(page.extrasamples), 1)
    extras = enumerate(page.extrasamples[: samples - first_extra], first_extra)
    header.alpha = tuple(sample for sample, extra in extras if extra != EXTRASAMPLE.UNSPECIFIED)
    if isinstance(page.bitspersample, int) and page.bitspersample < 8 * header.dtype.itemsize:
        header.bits = page.bitspersample
    if kind == PHOTOMETRIC.PALETTE:
        _describe_palette(series, header)
    if header.rgb and interleaved and samples == 3 and axes.endswith("C") and "S" not in axes:
        header.axes = axes[:-1] + "S"
    if header.rgb and not interleaved and series.kind == "shaped" and "S" in axes:
        # That is what tifffile makes, unasked, of any array with 3 or 4 planes.
        header.doubt = f"its {samples} planes are tagged as colour; if they are slices, give --axes"


def _describe_palette(series: TiffPageSeries, header: Header) -> None:
    palette = series.keyframe.colormap
    if palette is None or palette.ndim != 2 or header.dtype.kind not in "bu":
        raise Unreadable("its palette is missing or damaged")
    is_ramp = (np.diff(palette.astype(int)) >= 0).all() and (palette != palette[0]).any()
    if series.kind == "lsm" or (series.kind in ("imagej", "ome") and is_ramp):
        header.notices.append("its palette only tints the display: the stored values are read")
    elif palette.max() < 256:
        header.palette = palette.astype(np.uint8)
    elif not (palette % 256).any() or not (palette % 257).any():  # The two ways to write 8 bits as 16.
        header.palette = (palette >> 8).astype(np.uint8)
    else:
        header.palette = palette.astype(np.uint16)


def resolution(series: TiffPageSeries) -> dict[str, float]:
    """`Grid.spacing`, by ImageJ's or Zeiss's metadata or else by the standard tags."""
    page = series.keyframe
    x, y = (_per_unit(page, name) for name in ("XResolution", "YResolution"))
    if series.kind == "lsm":
        stated = page.parent.lsm_metadata or {}
        return calibration((axis, stated.get(f"VoxelSize{axis}"), "m") for axis in "ZYX")
    spacing = {}
    if page.parent.is_imagej:
        stated = page.parent.imagej_metadata or {}
        unit = stated.get("unit")
        steps = [("T", stated.get("finterval"), stated.get("tunit", "s"))]
        steps += [("Z", stated.get("spacing"), stated.get("zunit", unit))]
        if unit not in (None, "inch", "cm") and x and y:
            return calibration([*steps, ("Y", 1 / y, stated.get("yunit", unit)), ("X", 1 / x, unit)])
        spacing = calibration(steps)
        if unit is not None:
            return spacing | _from_resolution(x, y, RESUNIT.INCH if unit == "inch" else RESUNIT.CENTIMETER)
    return spacing | _from_resolution(x, y, page.tags.valueof("ResolutionUnit", RESUNIT.INCH))


def _from_resolution(x: float, y: float, unit: object) -> dict[str, float]:
    if unit == RESUNIT.INCH:
        return from_dpi(x, y)
    for metric, per_inch in ((RESUNIT.CENTIMETER, 2.54), (RESUNIT.MILLIMETER, 25.4), (RESUNIT.MICROMETER, 25400)):
        if unit == metric:
            return from_dpi(x * per_inch, y * per_inch, METRIC_PRINTER_DPI)
    return {}


def _per_unit(page: TiffPage, name: str) -> float:
    """A resolution tag's pixels per unit, or 0 if it is missing or makes no sense."""
    try:
        numerator, denominator = page.tags.valueof(name)
        return numerator / denominator
    except (TypeError, ValueError, ZeroDivisionError):
        return 0.0
