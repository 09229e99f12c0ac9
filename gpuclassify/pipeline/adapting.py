"""Reads the options that change a model, and those that say how it is laid over an image."""

import logging
import math
import re
from dataclasses import replace
from typing import Any

from gpuclassify.box import Triple, in_depth
from gpuclassify.engines.base.interface import Symmetry
from gpuclassify.errors import UsageError, printable
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.model.decoders import Flows
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.footprint import Footprint, with_window
from gpuclassify.model.network import ADDED_ENDING, TAKES_COLOUR, UNKNOWN_SCALING, Adaptation, Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.options.keywords import Options
from gpuclassify.options.option import WHOLE
from gpuclassify.pipeline.decoding import choose_decoder, rescale_for_diameter
from gpuclassify.pipeline.tiles import symmetries
from gpuclassify.pipeline.tiles.cover import cover_class_for
from gpuclassify.pipeline.tiles.geometry import Covering, parse_region
from gpuclassify.pipeline.tiles.scale.factors import MAX_FACTOR
from gpuclassify.pipeline.tiles.scale.pixel_sizes import size_option, size_text

log = logging.getLogger(__name__)


def choose_adaptation(options: Options, model: Model) -> Adaptation:
    """What the options change of a model. Whatever equals its own choice is left as None."""
    window = _window(options["window"], model.footprint)
    folds = _folds(options["folds"], model)
    normalization = _normalization(options, model)
    activation = _activation(options["activation"], model)
    adaptation = Adaptation(normalization, activation, window, folds, channels=_used_channels(options, model))
    activated = model.with_head(ending=activation) if activation else model
    return replace(adaptation, decoder=choose_decoder(options, activated), pixel_size=_working_size(options, model))


def _working_size(options: Options, model: Model) -> tuple[float | None, float, float] | None:
    """`--working-size` along z, y and x. Without a depth, the model's own stays."""
    value = options["working_size"]
    if value is None:
        return None
    if options["rescale"] != "auto":
        raise UsageError("give --working-size or --rescale, not both")
    if options["diameter"] is not None:
        raise UsageError("give --working-size or --diameter, not both")
    depth, height, width = size_option("--working-size", value)
    if depth and model.footprint.axes == 2:
        raise UsageError("--working-size has a depth, and this is a 2-D model: give N or YxX")
    return depth or model.pixel_size[0], height, width


def _chosen_channel(options: Options, model: Model) -> Any:
    return model.channel if options["channel"] is None else options["channel"]


def _used_channels(options: Options, model: Model) -> int | None:
    """Cellpose gets one channel unless `--channel` names more, and zeros for the others."""
    if not isinstance(model.decoder, Flows):
        return None
    count = len(channel_words(_chosen_channel(options, model)))
    return count if count < model.channels else None


def channel_words(chosen: Any) -> list[str]:
    """The numbers or names in a value of `--channel`."""
    return list(map(str, chosen)) if isinstance(chosen, tuple | list) else str(chosen).split(",")


def choose_reading(options: Options, model: Model) -> ReadOptions:
    """Which pixels of a file are read: as the model was trained, unless the options say otherwise."""
    if options["invert"] and options["no_invert"]:
        raise UsageError("give --invert or --no-invert, not both")
    invert = (options["invert"] or model.inverts) and not options["no_invert"]
    return options.group(
        ReadOptions,
        channel=_chosen_channel(options, model),
        invert=invert,
        reader=model.reader,
        model_channels=model.channels,
        colour_as_grey=TAKES_COLOUR not in model.provenance,
    )


def _normalization(options: Options, model: Model) -> Normalization:
    text = options["normalize"]
    if isinstance(text, tuple | list):  # Python may give LO:HI as a pair.
        text = ":".join(map(str, text))

    if text is None:
        _check_scaling_is_known(model)
        recipe = model.normalization or Normalization()
    else:
        recipe = Normalization.parse(str(text))
    channels = _used_channels(options, model) or model.channels
    return recipe.for_model(channels, model.footprint.axes == 3, options["normalize_over"])


def _check_scaling_is_known(model: Model) -> None:
    """Refuse a model that does not say how to scale its input. pylearn2's and Rhoana's always got `percentile`."""
    if reason := model.provenance.get(UNKNOWN_SCALING):
        raise UsageError(printable(reason))
    if model.normalization is not None or "onnx_input" not in model.provenance:
        return

    if "onnx_scaling" in model.provenance:
        advice = "This one seems to scale raw pixel values itself: if so, add --normalize none"
    else:
        advice = (
            "Add --normalize 0:255 if training divided by 255, --normalize zscore if it used each image's mean and "
            "deviation, --normalize percentile if it scaled each image to 0..1, or --normalize none for raw values"
        )
    raise UsageError(
        f"a network from ONNX does not say how its input was scaled. {advice}. "
        "`gpuclassify convert` with the same option stores the choice"
    )


def _activation(requested: str, model: Model) -> str | None:
    """The activation that replaces the model's, if any.

    `none` adds nothing, so a network keeps its own ending. That of an nnU-Net, or of a classifier from the hub, is no
    part of the network.
    """
    if model.head.is_fixed:
        _check_fixed_head(requested, model)
        return None
    if model.head.ending is None and model.head.gives_probabilities:
        if requested in ("softmax", "sigmoid"):
            raise UsageError(f"--activation {requested}: this network's values are probabilities already")
        return None
    if requested == "auto" and model.head.ending is None:
        log.warning(
            "The network ends in neither softmax nor sigmoid, so %s is added. If its values are not logits, "
            "give --activation.",
            model.activation,
        )
    if requested == "softmax" and model.head.scores == 1:
        raise UsageError("--activation softmax would give 1 everywhere, as this network has one output: use sigmoid")
    is_added = model.averages_scores or ADDED_ENDING in model.provenance
    keeps_ending = requested == "none" and model.head.ending and not is_added
    return None if requested in ("auto", model.activation) or keeps_ending else requested


def _check_fixed_head(requested: str, model: Model) -> None:
    """Refuse an activation that a chain's softmax does not amount to."""
    own_ending = model.provenance.get("onnx_output", "softmax")
    if model.is_one_sigmoid:
        allowed = {"auto", "sigmoid"}
    elif own_ending == "softmax":
        allowed = {"auto", "softmax", "none"}
    else:
        allowed = {"auto", "softmax"}
    if requested in allowed:
        return

    refusal = f"--activation {requested} cannot replace the softmax that ends this model"
    if "onnx_output" in model.provenance:
        refusal += f": convert its ONNX file first, with gpuclassify convert NET.onnx NET.h5 --activation {requested}"
    raise UsageError(refusal)


def _window(size: tuple[int, ...] | str | None, footprint: Footprint) -> Triple | None:
    if size is None and footprint.tiling == "blended" and not footprint.window:
        raise UsageError(
            "this network's answer depends on all that it sees, and it states no window: add the size of its training "
            "patches, as in --window 256, or --window whole if it was trained on whole images"
        )
    if size is None or (footprint.tiling == "tiles" and not _is_blended("--window", footprint)):
        return None
    if isinstance(size, str):
        if footprint.window:
            own = _spell(footprint.window, footprint)
            raise UsageError(f"--window {WHOLE} is for a network that states no window, and this one's is {own}")
        return None

    given = "x".join(map(str, size))
    if len(size) not in (1, footprint.axes):
        raise UsageError(f"--window {given}: this model's window is N or {'ZxYxX' if footprint.axes == 3 else 'YxX'}")

    sides = size * footprint.axes if len(size) == 1 else size
    window = in_depth(sides, 1)
    if footprint.tiling == "windows" and footprint.window and window != footprint.window:
        own = _spell(footprint.window, footprint)
        raise UsageError(f"--window {given} cannot change the window of a patch model, which is {own}")
    try:
        return None if with_window(footprint, window) is footprint else window
    except InvalidModel as error:
        raise UsageError(f"this model cannot take --window {given}: {error}") from None


def _spell(size: Triple, footprint: Footprint) -> str:
    return "x".join(map(str, size[-footprint.axes :]))


def _is_blended(option: str, footprint: Footprint) -> bool:
    """Whether the model has blended windows. If not, a notice says that the option is not used."""
    if footprint.tiling != "blended":
        log.warning("%s is not used: this model needs no blended windows.", option)
    return footprint.tiling == "blended"


def _folds(choice: Any, model: Model) -> tuple[str, ...] | None:
    if choice is None:
        return None
    available = model.body.folds
    words = choice if isinstance(choice, tuple | list | range) else str(choice).split(",")
    chosen = {str(word).strip().removeprefix("fold_") for word in words}
    # nnU-Net may also have one fold that is called `all`.
    means_all = chosen == {"all"} and available and "all" not in available
    if chosen == set(available) or means_all:
        return None

    if not chosen or not chosen <= set(available):
        named = ", ".join(fold for fold in available if fold.isdecimal() or fold == "all")
        offer = f"the folds {named}" if named else "none"
        raise UsageError(f"--folds {','.join(sorted(chosen))}: this model has {offer}")
    return tuple(fold for fold in available if fold in chosen)


def choose_covering(options: Options, model: Model) -> Covering:
    """How the options lay a model, which is adapted already, over an image."""
    footprint = model.footprint
    region = options["region"]
    views = _views(options["symmetries"], model)
    stride = _patch_stride(options["stride"], footprint, views) if options["patches"] else options["stride"] or 1
    overlap = options["overlap"]
    if stride > 1 and footprint.tiling != "windows":
        raise UsageError("--stride is for patch models: this one gives a whole map at once, so it would save no work")
    _check_reduction(options, model)
    if overlap is not None and math.isnan(overlap):
        raise UsageError("--overlap nan is not a share of the window, from 0 to 0.95")
    if overlap is None or not _is_blended("--overlap", footprint):
        overlap = cover_class_for(model).overlap

    return Covering(
        border=options["border"],
        region=() if region is None else parse_region(str(region)),
        views=views,
        patches=options["patches"],
        stride=stride,
        overlap=overlap,
        rescale=rescale_for_diameter(options, model) or _rescale(options["rescale"], footprint.axes),
    )


def _patch_stride(given: int | None, footprint: Footprint, views: tuple[Symmetry, ...]) -> int:
    """The stride under `--patches`, which is refused for a model that cannot give them."""
    if footprint.tiling != "windows" or footprint.axes != 2 or not footprint.window:
        raise UsageError("--patches is for a 2-D patch model, which gives one answer for each window: leave it out")
    _, height, width = footprint.window
    if height != width and any(view.swap for view in views):
        raise UsageError(f"a patch of {height}x{width} cannot be turned: give --symmetries flips")
    if height != width and not given:
        raise UsageError(f"patches of {height}x{width} have no one step that sets them side by side: add --stride N")
    return given or height


def _check_reduction(options: Options, model: Model) -> None:
    """Refuse to guess whether an image has been reduced already, for a Rhoana model that was trained on such."""
    factor = model.provenance.get("downsample_factor", "")
    is_stated = options["rescale"] != "auto" or any(model.pixel_size)
    if factor and not is_stated:
        reduction = printable(factor)
        raise UsageError(
            f"this model was trained on images reduced {reduction} times: add --rescale with the inverse, as in "
            "--rescale 0.5 for 2, or --rescale off if yours are reduced already"
        )


def _views(choice: int | str | None, model: Model) -> tuple[Symmetry, ...]:
    footprint = model.footprint
    if choice is None:
        return symmetries.flips(model.mirror_axes)
    if isinstance(choice, str):
        return symmetries.flips(range(3 - footprint.axes, 3))

    window = footprint.window
    if choice > 1 and footprint.tiling == "blended" and window and window[1] != window[2]:
        raise UsageError(
            f"--symmetries {choice} turns the window, and {_spell(window, footprint)} is not square: "
            "give --symmetries flips, or a square --window"
        )
    return symmetries.VIEWS[:choice]


def _rescale(choice: Any, axes: int) -> str | tuple[float, ...]:
    text = size_text(choice)
    if text in ("auto", "off"):
        return text
    try:
        factors = tuple(map(float, re.split("[xX]", text)))
    except ValueError:
        factors = ()
    if not 1 <= len(factors) <= axes or not all(1 / MAX_FACTOR <= factor <= MAX_FACTOR for factor in factors):
        raise UsageError(f"--rescale {text!r} is not auto, off, or a factor from 1/{MAX_FACTOR} to {MAX_FACTOR}")

    if len(factors) == 1:
        factors *= axes
    return (1.0, *factors)[-3:]
