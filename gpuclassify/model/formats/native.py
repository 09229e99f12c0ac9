"""Our own HDF5 model format, as in docs/reference/model-file.md.

Version 1 holds a chain, version 2 graphs, and version 3 either of them with a decoder.
"""

import io
import json
import math
import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpuclassify.errors import OutputError, UsageError
from gpuclassify.model import limits
from gpuclassify.model.chain import Chain, chain_model
from gpuclassify.model.decoders import Decoder, Flows, Polygons, Watershed, describe_decoder
from gpuclassify.model.errors import InvalidModel, in_layer, quote
from gpuclassify.model.formats.containers.fields import NULL, Fields
from gpuclassify.model.formats.containers.hdf5 import Hdf5File
from gpuclassify.model.formats.nnunet.plans import read_orders
from gpuclassify.model.graphs import Graphs
from gpuclassify.model.layers import (
    Activation,
    ConvLayer,
    Layer,
    MaxoutLayer,
    PoolLayer,
    SoftmaxLayer,
    describe_layer,
)
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.storage.atomic import write_whole

CHAIN_VERSION = 1
GRAPHS_VERSION = 2
VERSION = 3
"""The newest version. A model is written in the oldest that holds it, so that earlier releases can read it."""
VERSION_DATASET = "gpuclassify_model_version"
GRAPH_CHUNK_BYTES = 2**24
AXES = {2: "bcyx", 3: "bczyx"}
MAX_FOLDS = 64


def write(model: Model, path: str | os.PathLike[str]) -> None:
    """Save a model, replacing any file of that name. The name never holds a partial file."""
    content = _encode(model)
    target = Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_whole(target, content)
    except OSError as error:
        raise OutputError(path, f"cannot write the model ({error.strerror})") from None


def _encode(model: Model) -> bytes:
    """The file's bytes, made in memory, so that the HDF5 library never meets a full disk or asks for a lock."""
    if isinstance(model.body, Chain):
        model.check_limits()
        version = CHAIN_VERSION
        description, arrays = _chain_parts(model, model.body)
    else:
        assert isinstance(model.body, Graphs)
        version = GRAPHS_VERSION
        description = _describe_graphs(model) | _describe_shared(model)
        arrays = {}
        for index, data in enumerate(model.body.files.values()):
            arrays[f"graphs/{index}"] = np.frombuffer(data, np.uint8)
    if model.decoder:
        version = VERSION
        description["decoder"] = describe_decoder(model.decoder)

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
    """The shape of equal chunks of at most `GRAPH_CHUNK_BYTES`, so that the last one wastes no space."""
    return (math.ceil(size / math.ceil(size / GRAPH_CHUNK_BYTES)),)


def _chain_parts(model: Model, chain: Chain) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A chain's description, and its arrays by their paths in the file."""
    description = {
        "window": [int(side) for side in chain.window],
        "channels": int(model.channels),
        **_describe_shared(model),
        "layers": [describe_layer(layer) for layer in chain.layers],
    }
    arrays: dict[str, np.ndarray] = {}
    for index, layer in enumerate(chain.layers):
        if isinstance(layer, ConvLayer):
            arrays |= {f"layers/{index}/weights": layer.weights, f"layers/{index}/bias": layer.bias}
    return description, arrays


def _describe_shared(model: Model) -> dict[str, Any]:
    """What a chain and graphs both store."""
    description: dict[str, Any] = {
        "class_names": list(model.class_names),
        "normalization": str(model.normalization) if model.normalization else None,
        "provenance": {str(key): str(value) for key, value in model.provenance.items()},
    }
    sizes = {"pixel_size": model.pixel_size, "pixel_size_range": model.pixel_size_range or ()}
    for key, values in sizes.items():
        if any(values):
            description[key] = list(values)
    if model.threshold is not None:
        description["threshold"] = float(model.threshold)
    return description


def read(file: Hdf5File) -> Model:
    """Read an open file that has `VERSION_DATASET`."""
    version = file.integer(VERSION_DATASET)
    if version > VERSION:
        raise InvalidModel(f"format version {version} is newer than this program's {VERSION}; upgrade gpuclassify")
    if version < CHAIN_VERSION:
        raise InvalidModel(f"there is no format version {version}")
    description = Fields.parse(file.text("description"), "/description")
    if version == CHAIN_VERSION or (version == VERSION and "layers" in description):
        model = _read_chain(file, description)
    else:
        model = _read_graphs(file, description)
    return _with_decoder(model, description.get_object("decoder")) if version == VERSION else model


def _with_decoder(model: Model, stored: Fields) -> Model:
    shared: dict[str, Any] = {"threshold": stored.number("threshold"), "min_size": stored.get("min_size", int)}
    decoder: Decoder
    match stored.get("name", str):
        case Flows.name:
            numbers: dict[str, Any] = {
                key: stored.number(key) for key in ("flow_threshold", "diameter", "network_diameter")
            }
            decoder = Flows(**shared | numbers)
        case Polygons.name:
            pairs = {key: stored.get_list(key, int, count=2) for key in ("grid", "alignment")}
            rays = stored.get("rays", int)
            decoder = Polygons(nms_threshold=stored.number("nms_threshold"), rays=rays, **shared | pairs)
        case Watershed.name:
            decoder = Watershed(
                objects=stored.get("objects", int), boundary=stored.get("boundary", int, NULL), **shared
            )
        case other:
            raise InvalidModel(f"the decoder {quote(other)} is not supported")

    if isinstance(decoder, Watershed):
        fits = decoder.objects != decoder.boundary and max(decoder.objects, decoder.boundary or 0) < model.classes
    else:
        is_2d_map = model.footprint.axes == 2 and model.footprint.tiling != "windows" and not model.mirror_axes
        fits = is_2d_map and model.head.ending == "sigmoid" and model.maps == 1 + decoder.shape_maps
    if not fits:
        raise InvalidModel(f"its decoder, {decoder.name}, does not fit its network")
    return model.with_decoder(decoder)


def _read_chain(file: Hdf5File, description: Fields) -> Model:
    entries = description.get("layers", list)
    limits.check("the number of layers", len(entries), limits.MAX_LAYERS)
    layers = []
    for index, entry in enumerate(entries):
        with in_layer(index):
            layers.append(_read_layer(file, index, Fields(entry, description.document)))
            unknown = entry.keys() - describe_layer(layers[-1]).keys()
            if unknown:
                raise InvalidModel(f"the setting {quote(min(unknown))} is not supported")
    window = description.get_list("window", int, count=2)
    channels = description.get("channels", int)
    return chain_model(tuple(layers), window, channels, **_read_shared(description))


def _read_shared(description: Fields) -> dict[str, Any]:
    """The fields of `Model` that a chain and graphs both store."""
    names = description.get("class_names", list)
    provenance = description.get("provenance", dict)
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
            sizes = description.get_list(key, *types, count=count)
            if not all(size is None or 0 < size < 1e12 for size in sizes):
                raise InvalidModel(f"{key!r} should be above 0 and finite")
            shared[key] = tuple(None if size is None else float(size) for size in sizes)
    if "threshold" in description:
        shared["threshold"] = description.number("threshold")
        if not 0 <= shared["threshold"] <= 1:
            raise InvalidModel("'threshold' should be from 0 to 1")
    return shared


def _read_layer(file: Hdf5File, index: int, entry: Fields) -> Layer:
    def integers(key: str, count: int) -> Any:
        return entry.get_list(key, int, count=count)

    match entry.get("type", str):
        case "conv":
            weights, bias = (file.array(f"layers/{index}/{name}") for name in ("weights", "bias"))
            return ConvLayer(weights, bias, integers("stride", 2), integers("padding", 4))
        case "activation":
            return Activation(entry.get("kind", str), entry.number("alpha"), entry.number("beta"))
        case "maxout":
            return MaxoutLayer(entry.get("pieces", int))
        case "pool":
            size = integers("size", 2)
            stride = integers("stride", 2)
            padding = integers("padding", 4)
            return PoolLayer(entry.get("kind", str), size, stride, padding, entry.get("count_padding", bool))
        case "softmax":
            return SoftmaxLayer()
        case other:
            raise InvalidModel(f"the type {quote(other)} is not supported")


def _describe_graphs(model: Model) -> dict[str, Any]:
    """The description of graphs, ready for JSON. What nnU-Net alone needs is left out where it has its default."""
    optional = {
        "mirror_axes": list(model.mirror_axes),
        "averages_scores": model.averages_scores,
        "crops_zeros": model.crops_zeros,
        "region_labels": list(model.head.region_labels),
        "regions": {name: list(labels) for name, labels in model.regions.items()},
        "resampling": dict(model.resampling),
        "reader": model.reader,
    }
    return {
        "folds": list(model.body.folds),
        "axes": AXES[model.footprint.axes],
        "window": list(model.footprint.window) if model.footprint.window else None,
        "activation": model.head.ending,
    } | {key: value for key, value in optional.items() if value}


def _read_graphs(file: Hdf5File, description: Fields) -> Model:
    from gpuclassify.model.formats.nnunet.folder import on_windows
    from gpuclassify.model.onnx.graph.build import Folds, graph_model

    shared = _read_shared(description)
    folds = description.get_list("folds", str)
    axes = description.get("axes", str)
    ending = description.get("activation", str, NULL)
    window = description.get_list("window", int, count=3) if description.get("window", list, NULL) else None
    mirrored = description.get_list("mirror_axes", int, default=())
    labels = description.get_list("region_labels", int, default=())
    resampling = Fields(description.get("resampling", dict, default={}), description.document)
    regions = Fields(description.get("regions", dict, default={}), description.document)
    limits.check("the number of folds", len(folds), MAX_FOLDS)

    validity = {
        "folds": 0 < len(set(folds)) == len(folds),
        "axes": axes in AXES.values(),
        "activation": ending in (None, "softmax", "sigmoid", "none"),
        "window": window is None or min(window) > 0,
        "mirror_axes": list(mirrored) == [axis for axis in range(3) if axis in mirrored and "zyx"[axis] in axes],
        "region_labels": all(0 <= label < limits.MAX_CLASSES for label in labels),
    }
    for key, is_valid in validity.items():
        if not is_valid:
            raise InvalidModel(f"{key!r} in {description.document} has a value that it cannot have")

    model = graph_model(
        Folds(folds, lambda fold: file.content(f"graphs/{folds.index(fold)}")),
        axes=axes,
        window=window,
        ending=ending,
        mirror_axes=mirrored,
        averages_scores=description.get("averages_scores", bool, default=False),
        crops_zeros=description.get("crops_zeros", bool, default=False),
        region_labels=labels,
        regions={name: tuple(regions.get_list(name, int)) for name in regions.values},
        reader=description.get("reader", str, NULL, default=None),
        resampling={key: read_orders(resampling.get_object(key)) for key in ("data", "scores") if resampling.values},
        **shared,
    )
    if len(labels) not in (0, model.head.scores):
        raise InvalidModel(f"'region_labels' in {description.document} should have one for each of the scores")
    return on_windows(model, window) if model.averages_scores and window else model
