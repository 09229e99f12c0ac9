"""Our own HDF5 model format, which docs/models.md describes."""

import io
import json
import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpuclassify.errors import OutputError, UsageError
from gpuclassify.model import limits
from gpuclassify.model.hdf5 import Hdf5File
from gpuclassify.model.layers import STORED_FIELDS, Activation, Conv, InvalidModel, Layer, Maxout, Pool, Softmax
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.model.wording import in_layer, quote
from gpuclassify.storage.atomic import write_whole

VERSION = 1
VERSION_DATASET = "gpuclassify_model_version"
LAYER_NAMES = {Conv: "conv", Activation: "activation", Maxout: "maxout", Pool: "pool", Softmax: "softmax"}


def describe_layer(layer: Layer) -> dict[str, Any]:
    """A layer's type and settings, without its arrays, ready for JSON."""
    settings = {name: getattr(layer, name) for name in STORED_FIELDS[type(layer)] if name not in ("weights", "bias")}
    return {"type": LAYER_NAMES[type(layer)]} | {name: np.asarray(value).tolist() for name, value in settings.items()}


def write(model: Model, path: str | os.PathLike[str]) -> None:
    """Save a model, replacing any file of that name. The name never holds a partial file."""
    content, target = _encode(model), Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_whole(target, content)
    except OSError as error:
        raise OutputError(path, f"cannot write the model ({error.strerror})") from None


def _encode(model: Model) -> bytes:
    """The file's bytes, made in memory, so that the HDF5 library never meets a full disk or asks for a lock."""
    limits.check_model(model)
    description = {
        "window": [int(side) for side in model.window],
        "channels": int(model.channels),
        "class_names": list(model.class_names),
        "normalization": model.normalization and str(model.normalization),
        "provenance": {str(key): str(value) for key, value in model.provenance.items()},
        "layers": [describe_layer(layer) for layer in model.layers],
    }
    text = json.dumps(description, indent=1).encode()
    limits.check("the length of the description", len(text), limits.MAX_TEXT_BYTES)
    arrays = {VERSION_DATASET: np.array([VERSION], "<i4"), "description": np.array([text])}
    for index, layer in enumerate(model.layers):
        if isinstance(layer, Conv):
            arrays |= {f"layers/{index}/weights": layer.weights, f"layers/{index}/bias": layer.bias}
    buffer = io.BytesIO()
    # The 1.10 layout has checksums on all metadata, and fletcher32 covers the rest.
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, chunks=array.shape, fletcher32=True, track_times=False)
    return buffer.getvalue()


def read(file: Hdf5File) -> Model:
    """Read an open file that has `VERSION_DATASET`."""
    version = file.integer(VERSION_DATASET)
    if version > VERSION:
        raise InvalidModel(f"format version {version} is newer than this program's {VERSION}; upgrade gpuclassify")
    if version < 1:
        raise InvalidModel(f"there is no format version {version}")
    description = _parse(file.text("description"))
    entries = _get(description, "layers", list)
    limits.check("the number of layers", len(entries), limits.MAX_LAYERS)
    layers = []
    for index, entry in enumerate(entries):
        with in_layer(index):
            layers.append(_layer(file, index, entry))
            if unknown := entry.keys() - describe_layer(layers[-1]).keys():
                raise InvalidModel(f"the setting {quote(min(unknown))} is not supported")
    names, provenance = _get(description, "class_names", list), _get(description, "provenance", dict)
    if not all(isinstance(text, str) for text in (*names, *provenance.values())):
        raise InvalidModel("class names and provenance must be strings")
    window, channels = _integers(description, "window", 2), _get(description, "channels", int)
    return Model(tuple(layers), window, channels, tuple(names), _normalization(description), provenance)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InvalidModel("/description is nested too deeply") from None
    except ValueError as error:
        raise InvalidModel(f"/description is not JSON ({error})") from None


def _get(entry: Any, key: str, *types: type) -> Any:
    if not isinstance(entry, dict) or key not in entry or type(entry[key]) not in types:
        raise InvalidModel(f"{key!r} is missing from /description, or has the wrong type")
    return entry[key]


def _integers(entry: Any, key: str, count: int) -> Any:
    values = _get(entry, key, list)
    if len(values) != count or any(type(value) is not int for value in values):
        raise InvalidModel(f"{key!r} should be {count} whole numbers")
    return tuple(values)


def _normalization(description: Any) -> Normalization | None:
    text = _get(description, "normalization", str, type(None))
    try:
        return None if text is None else Normalization.parse(text)
    except UsageError as error:
        raise InvalidModel(str(error)) from None


def _layer(file: Hdf5File, index: int, entry: Any) -> Layer:
    match _get(entry, "type", str):
        case "conv":
            weights, bias = (file.array(f"layers/{index}/{name}") for name in ("weights", "bias"))
            return Conv(weights, bias, _integers(entry, "stride", 2), _integers(entry, "padding", 4))
        case "activation":
            alpha, beta = (float(_get(entry, key, float, int)) for key in ("alpha", "beta"))
            return Activation(_get(entry, "kind", str), alpha, beta)
        case "maxout":
            return Maxout(_get(entry, "pieces", int))
        case "pool":
            box = _integers(entry, "size", 2), _integers(entry, "stride", 2), _integers(entry, "padding", 4)
            return Pool(_get(entry, "kind", str), *box, _get(entry, "count_padding", bool))
        case "softmax":
            return Softmax()
        case other:
            raise InvalidModel(f"the type {quote(other)} is not supported")
