"""The keys that version 2 of our model file adds to its description."""

from collections.abc import Callable
from typing import Any

from gpuclassify.errors import require
from gpuclassify.model import limits
from gpuclassify.model.containers.fields import NULL, Fields
from gpuclassify.model.graph.folds import Folds
from gpuclassify.model.graph.network import GraphModel
from gpuclassify.model.layers import InvalidModel
from gpuclassify.model.nnunet.plans import read_orders

AXES = {2: "bcyx", 3: "bczyx"}
MAX_FOLDS = 64


def describe(model: GraphModel) -> dict[str, Any]:
    """The keys, ready for JSON. What nnU-Net alone needs is left out where it has its default."""
    optional = {
        "mirror_axes": list(model.mirror_axes),
        "averages_scores": model.averages_scores,
        "crops_zeros": model.crops_zeros,
        "region_labels": list(model.region_labels),
        "resampling": dict(model.resampling),
    }
    return {
        "folds": list(model.graphs),
        "axes": AXES[model.footprint.axes],
        "window": model.footprint.window and list(model.footprint.window),
        "activation": model.ending,
    } | {key: value for key, value in optional.items() if value}


def restore(description: Fields, graph: Callable[[int], bytes], shared: dict[str, Any]) -> GraphModel:
    """The model. `graph` gives a fold's ONNX file by its place, and `shared` has the fields that a chain has too."""
    require("onnx", "onnx", "This model")
    from gpuclassify.model.graph.build import graph_model
    from gpuclassify.model.nnunet.folder import on_windows

    folds, axes = description.several("folds", str), description.get("axes", str)
    ending = description.get("activation", str, NULL)
    window = description.several("window", int, count=3) if description.get("window", list, NULL) else None
    mirrored = description.several("mirror_axes", int, default=())
    labels = description.several("region_labels", int, default=())
    resampling = Fields(description.get("resampling", dict, default={}), description.document)
    limits.check("the number of folds", len(folds), MAX_FOLDS)
    for key, is_sound in {
        "folds": 0 < len(set(folds)) == len(folds),
        "axes": axes in AXES.values(),
        "activation": ending in (None, "softmax", "sigmoid", "none"),
        "window": window is None or min(window) > 0,
        "mirror_axes": list(mirrored) == [axis for axis in range(3) if axis in mirrored and "zyx"[axis] in axes],
        "region_labels": all(0 <= label < limits.MAX_CLASSES for label in labels),
    }.items():
        if not is_sound:
            raise InvalidModel(f"{key!r} in {description.document} has a value that it cannot have")
    model = graph_model(
        Folds(folds, lambda fold: graph(folds.index(fold))),
        axes=axes,
        window=window,
        ending=ending,
        mirror_axes=mirrored,
        averages_scores=description.get("averages_scores", bool, default=False),
        crops_zeros=description.get("crops_zeros", bool, default=False),
        region_labels=labels,
        resampling={key: read_orders(resampling.part(key)) for key in ("data", "scores") if resampling.values},
        **shared,
    )
    if len(labels) not in (0, model.scores):
        raise InvalidModel(f"'region_labels' in {description.document} should have one for each of the scores")
    return on_windows(model, window) if model.averages_scores and window else model
