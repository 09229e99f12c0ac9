"""Our own HDF5 model format, as in docs/reference/model-file.md. Version 1 holds a chain, and version 2 graphs."""

import io
import json
import math
import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpuclassify.errors import OutputError, UsageError
from gpuclassify.model import limits, native_graphs
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.model.containers.fields import NULL, Fields
from gpuclassify.model.containers.hdf5 import Hdf5File
from gpuclassify.model.layers import STORED_FIELDS, Activation, Conv, InvalidModel, Layer, Maxout, Pool, Softmax
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.model.wording import in_layer, quote
from gpuclassify.storage.atomic import write_whole

CHAIN_VERSION, VERSION = 1, 2
GRAPH_CHUNK_BYTES = 2**24
VERSION_DATASET = "gpuclassify_model_version"
LAYER_NAMES = {Conv: "conv", Activation: "activation", Maxout: "maxout", Pool: "pool", Softmax: "softmax"}


def describe_layer(layer: Layer) -> dict[str, Any]:
    """A layer's type and settings, without its arrays, ready for JSON."""
    settings = {name: getattr(layer, name) for name in STORED_FIELDS[type(layer)] if name not in ("weights", "bias")}
    return {"type": LAYER_NAMES[type(layer)]} | {name: np.asarray(value).tolist() for name, value in settings.items()}


def write(model: AnyModel, path: str | os.PathLike[str]) -> None:
    """Save a model, replacing any file of that name. The name never holds a partial file."""
    content, target = _encode(model), Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_whole(target, content)
    except OSError as error:
        raise OutputError(path, f"cannot write the model ({error.strerror})") from None


def _encode(model: AnyModel) -> bytes:
    """The file's bytes, made in memory, so that the HDF5 library never meets a full disk or asks for a lock."""
    if isinstance(model, Model):
        limits.check_model(model)
        version, (description, arrays) = CHAIN_VERSION, _chain_parts(model)
    else:
        version, description = VERSION, native_graphs.describe(model) | _describe_shared(model)
        arrays = {f"graphs/{index}": np.frombuffer(data, np.uint8) for index, data in enumerate(model.graphs.values())}
    text = json.dumps(description, indent=1).encode()
    limits.check("the length of the description", len(text), limits.MAX_TEXT_BYTES)
    arrays = {VERSION_DATASET: np.array([version], "<i4"), "description": np.array([text])} | arrays
    buffer = io.BytesIO()
    # The 1.10 layout has checksums on all metadata, and fletcher32 covers the rest.
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        for name, array in arrays.items():
            chunks = _even_chunks(array.size) if name.startswith("graphs/") else array.shape
            file.create_dataset(name, data=array, chunks=chunks, fletcher32=True, track_times=False)
    limits.check("the size of the converted file in bytes", buffer.getbuffer().nbytes, limits.MAX_FILE_BYTES)
    return buffer.getvalue()


def _even_chunks(size: int) -> tuple[int]:
    return (math.ceil(size / math.ceil(size / GRAPH_CHUNK_BYTES)),)


def _chain_parts(model: Model) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    description = {
        "window": [int(side) for side in model.window],
        "channels": int(model.channels),
        **_describe_shared(model),
        "layers": [describe_layer(layer) for layer in model.layers],
    }
    arrays: dict[str, np.ndarray] = {}
    for index, layer in enumerate(model.layers):
        if isinstance(layer, Conv):
            arrays |= {f"layers/{index}/weights": layer.weights, f"layers/{index}/bias": layer.bias}
    return description, arrays


def _describe_shared(model: AnyModel) -> dict[str, Any]:
    """What both versions store."""
    description = {
        "class_names": list(model.class_names),
        "normalization": model.normalization and str(model.normalization),
        "provenance": {str(key): str(value) for key, value in model.provenance.items()},
    }
    sizes = {"pixel_size": model.pixel_size, "pixel_size_range": model.pixel_size_range or ()}
    return description | {key: list(values) for key, values in sizes.items() if any(values)}


def read(file: Hdf5File) -> AnyModel:
    """Read an open file that has `VERSION_DATASET`."""
    version = file.integer(VERSION_DATASET)
    if version > VERSION:
        raise InvalidModel(f"format version {version} is newer than this program's {VERSION}; upgrade gpuclassify")
    if version < CHAIN_VERSION:
        raise InvalidModel(f"there is no format version {version}")
    description = Fields.parse(file.text("description"), "/description")
    if version == CHAIN_VERSION:
        return _read_chain(file, description)
    return native_graphs.restore(description, lambda index: file.content(f"graphs/{index}"), _read_shared(description))


def _read_chain(file: Hdf5File, description: Fields) -> Model:
    entries = description.get("layers", list)
    limits.check("the number of layers", len(entries), limits.MAX_LAYERS)
    layers = []
    for index, entry in enumerate(entries):
        with in_layer(index):
            layers.append(_layer(file, index, Fields(entry, description.document)))
            if unknown := entry.keys() - describe_layer(layers[-1]).keys():
                raise InvalidModel(f"the setting {quote(min(unknown))} is not supported")
    window, channels = description.several("window", int, count=2), description.get("channels", int)
    return Model(tuple(layers), window, channels, **_read_shared(description))


def _read_shared(description: Fields) -> dict[str, Any]:
    names, provenance = description.get("class_names", list), description.get("provenance", dict)
    if not all(isinstance(text, str) for text in (*names, *provenance.values())):
        raise InvalidModel("class names and provenance must be strings")
    text = description.get("normalization", str, NULL)
    try:
        normalization = None if text is None else Normalization.parse(text)
    except UsageError as error:
        raise InvalidModel(str(error)) from None
    shared = {"class_names": tuple(names), "normalization": normalization, "provenance": provenance}
    for key, count, types in (("pixel_size", 3, (float, int, NULL)), ("pixel_size_range", 2, (float, int))):
        if key in description:
            sizes = description.several(key, *types, count=count)
            if not all(size is None or 0 < size < 1e12 for size in sizes):
                raise InvalidModel(f"{key!r} should be above 0 and finite")
            shared[key] = tuple(size and float(size) for size in sizes)
    return shared


def _layer(file: Hdf5File, index: int, entry: Fields) -> Layer:
    def integers(key: str, count: int) -> Any:
        return entry.several(key, int, count=count)

    match entry.get("type", str):
        case "conv":
            weights, bias = (file.array(f"layers/{index}/{name}") for name in ("weights", "bias"))
            return Conv(weights, bias, integers("stride", 2), integers("padding", 4))
        case "activation":
            return Activation(entry.get("kind", str), entry.number("alpha"), entry.number("beta"))
        case "maxout":
            return Maxout(entry.get("pieces", int))
        case "pool":
            box = integers("size", 2), integers("stride", 2), integers("padding", 4)
            return Pool(entry.get("kind", str), *box, entry.get("count_padding", bool))
        case "softmax":
            return Softmax()
        case other:
            raise InvalidModel(f"the type {quote(other)} is not supported")
