"""How much an image is resampled for a network, and the taps that do it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, Literal

import numpy as np

from gpuclassify.box import Triple, triple
from gpuclassify.engines.base.interface import Taps
from gpuclassify.errors import UsageError
from gpuclassify.model.decoders import Flows, Polygons
from gpuclassify.model.network import Model

MAX_FACTOR = 32
"""Beyond this, either way, a unit is wrong more often than not, and a tile's halo alone may fill the memory."""
ANISOTROPY = 3
"""nnU-Net resamples an axis by itself if it is coarser than another by more than this."""
CUBIC = 3
"""The order of a cubic spline."""
SPLINE_REACH = 12
"""A cubic spline's weights fall by 3.7 with each pixel, so those past this are below float32's rounding."""
END_TO_END: Final = "end to end"
"""Linear interpolation in which both grids' first and last pixels coincide, as in StarDist and SciPy's `zoom`."""

Sizes = tuple[float | None, ...]
"""Micrometres along z, y and x."""
Order = int | Literal["end to end"] | None
Orders = tuple[Order, ...]
"""The orders of interpolation along z, y and x, as `taps` takes them."""


@dataclass(frozen=True)
class Scale:
    """How an input is resampled. Each tuple is along z, y and x."""

    factors: tuple[float, ...] = (1.0, 1.0, 1.0)
    inward: Orders = (None, None, None)
    """How the pixels are interpolated for the network."""
    outward: Orders = (None, None, None)
    """How its scores are interpolated back."""
    notices: tuple[str, ...] = ()
    is_into_range: bool = False
    """Whether the factors bring the pixels into the range of a model that has no working size."""
    rounds_down: bool = False
    """Whether a resampled length is rounded down, as Cellpose does, and not to the nearest."""

    def shape(self, shape: Triple) -> Triple:
        """The shape that the network sees, for an input of this shape."""
        whole = math.floor if self.rounds_down else round
        return triple(max(whole(factor * side), 1) for factor, side in zip(self.factors, shape, strict=True))


def choose_scale(image_size: Sizes, model: Model, rescale: str | tuple[float, ...]) -> Scale:
    """The resampling of an input with pixels of this size. `rescale` is `auto`, `off` or three factors."""
    unused_axes = (None,) * (3 - model.footprint.axes)
    image_size = unused_axes + image_size[len(unused_axes) :]
    model_size = unused_axes + model.pixel_size[len(unused_axes) :]

    limits = model.pixel_size_range
    is_into_range = rescale == "auto" and not any(model_size) and _is_outside(image_size, limits)
    if is_into_range and limits:
        middle = math.sqrt(math.prod(limits))
        model_size = (None, middle, middle)

    factors = rescale if isinstance(rescale, tuple) else (1.0, 1.0, 1.0)
    notices = []
    if rescale == "auto":
        factors = tuple(
            size / target if size and target else 1.0 for size, target in zip(image_size, model_size, strict=True)
        )
        _check_factors(image_size, model_size, factors)
        if any(abs(factor - 1) > 1e-6 for factor in factors):
            notices.append(
                f"resampled from {spell_size(image_size)} um a pixel to the model's {spell_size(model_size)} um, "
                "and the results back; --rescale off leaves it as it is"
            )

    seen = tuple(size / factor if size else size for size, factor in zip(image_size, factors, strict=True))
    if limits and _is_outside(seen, limits):
        notices.append(
            f"the model sees pixels of {spell_size((None, *seen[1:]))} um, outside the {limits[0]:g} to {limits[1]:g} "
            "um that it is known to be good for: check --rescale"
        )

    scale = Scale(factors, notices=tuple(notices), is_into_range=is_into_range)
    if isinstance(model.decoder, Polygons):
        return replace(scale, inward=(END_TO_END,) * 3, outward=(END_TO_END,) * 3)
    plans = model.resampling
    if not plans:
        return scale

    target_size = model_size
    if rescale != "auto":
        target_size = tuple(size or target for size, target in zip(seen, model_size, strict=True))
    inward = _orders(plans["data"], image_size, target_size)
    outward = _orders(plans["scores"], target_size, image_size)
    return replace(scale, inward=inward, outward=outward, rounds_down=isinstance(model.decoder, Flows))


def _check_factors(image_size: Sizes, model_size: Sizes, factors: tuple[float, ...]) -> None:
    if not all(1 / MAX_FACTOR <= factor <= MAX_FACTOR for factor in factors):
        raise UsageError(
            f"its pixels of {spell_size(image_size)} um differ over {MAX_FACTOR}-fold from the model's "
            f"{spell_size(model_size)} um: correct them with --pixel-size, or give --rescale off"
        )


def check_size_is_known(image_size: Sizes, model: Model) -> None:
    """Refuse an image that cannot be brought to the model's working size, since its own is unknown."""
    axes = model.footprint.axes
    sizes = zip("ZYX"[-axes:], image_size[-axes:], model.pixel_size[-axes:], strict=True)
    unknown = [axis for axis, size, target in sizes if target and not size]
    if not unknown:
        return
    what = "depth of its pixels" if unknown == ["Z"] else "pixel size"
    form = "ZxYxX" if "Z" in unknown else "N"
    raise UsageError(
        f"the {what} is unknown, and the model works at {spell_size(model.pixel_size[-axes:])} um: "
        f"add --pixel-size {form}, in micrometres, or --rescale off if the image is at the model's scale"
    )


def _is_outside(sizes: Sizes, limits: tuple[float, float] | None) -> bool:
    """Whether pixels are known to lie, along y or x, more than 1% outside a model's range of sizes."""
    if not limits:
        return False
    smallest, largest = limits
    return any(not smallest * 0.99 <= size <= largest * 1.01 for size in sizes[1:] if size)


def _orders(plan: Mapping[str, Any], old: Sizes, new: Sizes) -> Orders:
    """nnU-Net's rule: the one coarsest axis of an anisotropic volume has an order of its own."""
    forced = plan.get("force_separate_z")
    coarsest = []
    for sizes in (old, new):
        known = [size for size in sizes if size]
        if len(known) < 3:
            continue
        is_anisotropic = max(known) / min(known) > ANISOTROPY if forced is None else forced
        if is_anisotropic:
            coarsest = [axis for axis, size in enumerate(known) if size == max(known)]
            break
    return tuple(plan.get("order_z", 0) if coarsest == [axis] else plan["order"] for axis in range(3))


def spell_size(sizes: Sizes) -> str:
    known = [f"{size:.4g}" for size in sizes if size]
    return known[0] if len(set(known)) == 1 else " x ".join(known)


def taps(positions: np.ndarray, old_length: int, new_length: float, order: Order) -> Taps:
    """The indices and weights that give some positions of a resampled axis.

    An order of 0, 1 or 3 is a spline through the pixels, of which the last ones repeat for ever, as in scikit-image.
    None is linear, and averages under a wider triangle when it shrinks, as in Pillow.
    With all but `END_TO_END`, both grids' outer edges coincide.
    """
    shrinkage = old_length / new_length
    centres = shrinkage * (positions[:, None] + 0.5) - 0.5
    if order == END_TO_END:
        centres = positions[:, None] * ((old_length - 1) / max(new_length - 1, 1))
    if order == 0 or old_length == new_length:
        nearest = np.floor(centres + 0.5).astype(np.int64)
        return Taps(nearest.clip(0, old_length - 1), np.ones(centres.shape, np.float32))

    half_width = max(shrinkage, 1) if order is None else 1
    reach = SPLINE_REACH if order == CUBIC else math.ceil(half_width)
    indices = np.floor(centres).astype(np.int64) + np.arange(1 - reach, reach + 1)
    distances = centres - indices

    weights = _cubic(distances) if order == CUBIC else np.maximum(1 - abs(distances) / half_width, 0)
    if order is None:
        weights[(indices < 0) | (indices >= old_length)] = 0
    weights = weights / weights.sum(1, keepdims=True)
    return Taps(indices.clip(0, old_length - 1), weights.astype(np.float32))


def _cubic(distances: np.ndarray) -> np.ndarray:
    """The cubic spline that is 1 at 0, and 0 at every other whole number: a sum of B-splines."""
    knots = np.floor(distances)[..., None] + np.arange(-1, 3)
    from_knots = abs(distances[..., None] - knots)
    b_splines = ((2 - from_knots) ** 3 - 4 * np.maximum(1 - from_knots, 0) ** 3) / 6
    coefficients = math.sqrt(3) * (math.sqrt(3) - 2) ** abs(knots)
    return (coefficients * b_splines).sum(-1)
