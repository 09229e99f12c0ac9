"""Reads the options that say how a model's maps become objects."""

import math
from dataclasses import fields, replace

from gpuclassify.errors import UsageError
from gpuclassify.model.decoders import Decoder, Flows, Polygons, Watershed
from gpuclassify.model.network import Model
from gpuclassify.options.keywords import Options
from gpuclassify.options.table import INSTANCES, TABLE
from gpuclassify.pipeline.products.classes import find_class
from gpuclassify.pipeline.tiles.scale.factors import MAX_FACTOR

KINDS_OF_MODEL = {Flows: "a Cellpose model", Polygons: "a StarDist model", Watershed: "a model of classes"}


def choose_decoder(options: Options, model: Model) -> Decoder | None:
    """The model's decoder as the options change it, or a watershed if they ask for one. Raises `UsageError`."""
    names = [option.name for option in INSTANCES if option.name != "instances"]
    given = {name: options[name] for name in names if options[name] is not None}
    if not model.decoder and not options["instances"]:
        if given:
            raise UsageError(f"{TABLE[min(given)].flag} needs --instances")
        return None

    decoder = model.decoder or Watershed(threshold=0.5 if model.threshold is None else model.threshold)
    if options["threshold"] is not None:
        given["threshold"] = options["threshold"]
    _check_fit(options, model, decoder)
    for name, value in given.items():
        if name not in (field.name for field in fields(decoder)):
            raise UsageError(f"{TABLE[name].flag} does not apply to {KINDS_OF_MODEL[type(decoder)]}")
        if isinstance(value, float) and math.isnan(value):
            raise UsageError(f"{TABLE[name].flag} needs a number")

    if isinstance(decoder, Watershed):
        given["objects"], given["boundary"] = _watershed_classes(options, model)
    return replace(decoder, **given)


def _check_fit(options: Options, model: Model, decoder: Decoder) -> None:
    """Refuse the options with which no objects can be found."""
    if options["stride"] not in (None, 1):
        raise UsageError("--stride leaves pixels out, and objects need them all")
    if decoder.shape_maps and options["symmetries"] not in (None, 1):
        raise UsageError(f"--symmetries does not apply to {KINDS_OF_MODEL[type(decoder)]}, whose maps hold directions")
    if decoder.shape_maps and options["activation"] not in ("auto", "sigmoid"):
        raise UsageError(f"--activation does not apply to {KINDS_OF_MODEL[type(decoder)]}")
    if not model.has_classes and not model.head.gives_probabilities:
        raise UsageError("objects are found in probabilities: give --activation softmax or sigmoid")


def _watershed_classes(options: Options, model: Model) -> tuple[int, int | None]:
    """The class to split, and the one that parts it. A stored boundary goes with the stored objects alone."""

    def given_class(name: str) -> int | None:
        return None if options[name] is None else find_class(options[name], model, f"--{name}")

    objects = given_class("objects")
    boundary = given_class("boundary")
    stored = model.decoder
    if isinstance(stored, Watershed) and objects in (None, stored.objects):
        objects = stored.objects
        boundary = stored.boundary if boundary is None else boundary
    elif objects is None and model.classes == 2 and not model.is_multilabel:
        objects = 0 if boundary == 1 else 1
    if objects is None:
        raise UsageError(f"say which class to split into objects, with --objects CLASS: {', '.join(model.names[:20])}")
    if objects == boundary:
        raise UsageError("--objects and --boundary name the same class")
    return objects, boundary


def rescale_for_diameter(options: Options, model: Model) -> tuple[float, ...] | None:
    """The factors that bring a Cellpose model's objects to the size that it knows, unless something else says how."""
    if not isinstance(model.decoder, Flows):
        return None
    is_given = options["diameter"] is not None
    if options["rescale"] != "auto" and is_given:
        raise UsageError("give --diameter or --rescale, not both")
    if options["rescale"] != "auto" or (any(model.pixel_size) and not is_given):
        return None

    factor = model.decoder.network_diameter / model.decoder.diameter
    if not 1 / MAX_FACTOR <= factor <= MAX_FACTOR:
        raise UsageError(
            f"a diameter of {model.decoder.diameter:g} pixels differs over {MAX_FACTOR}-fold from the network's "
            f"{model.decoder.network_diameter:g}: correct it with --diameter"
        )
    return 1.0, factor, factor
