"""Makes a model of a package, and gives the package's own test of it."""

import logging
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from gpuclassify.box import Triple
from gpuclassify.model.errors import InvalidModel, quote, within
from gpuclassify.model.formats.bioimageio.description import (
    WEIGHT_FORMATS,
    Description,
    ProcessingStep,
    Tensor,
    Tolerance,
    describe,
    reference,
    weights_in_use,
)
from gpuclassify.model.formats.bioimageio.export import export
from gpuclassify.model.formats.bioimageio.package import Package, open_package
from gpuclassify.model.formats.bioimageio.processing import append_postprocessing, normalization, split_rounding
from gpuclassify.model.network import THRESHOLDS, UNKNOWN_SCALING, Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.model.onnx.file import File
from gpuclassify.model.onnx.graph.build import graph_model
from gpuclassify.model.onnx.graph.heads import keep_output
from gpuclassify.storage.atomic import scratch_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TestTensors:
    """A package's own test. Arrays are (batch, channel, z, y, x)."""

    images: np.ndarray
    expected: np.ndarray
    rounding: list[ProcessingStep]
    """The closing steps of the package's postprocessing, which the model leaves out."""
    tolerance: Tolerance


def read_test_tensors(path: Path, head: str | None) -> TestTensors | None:
    """A package's own test, or None if it has no test tensors."""
    with open_package(path) as package:
        return _test_tensors(package, describe(package, head))


def read(path: Path, run_code: bool, head: str | None = None) -> Model:
    """The model of a package. `run_code` allows exporting PyTorch weights, if it has none in ONNX."""
    with open_package(path) as package:
        description = describe(package, head)
        image = description.input
        output = description.output
        scaling = normalization(image)
        window = _window(image, _test_tensors(package, description))
        network = _network(package, description, window, path, run_code)

    keep_output(network, description.output_number)
    append_postprocessing(network, output)
    model = graph_model(
        {"0": network},
        axes=image.axes,
        output_axes=output.axes,
        window=window,
        normalization=scaling,
        pixel_size=image.pixel_size,
        provenance=description.credit | _unknown_scaling(image, scaling),
    )
    if model.channels != image.sizes["c"] or len(output.channel_names) not in (0, model.head.scores):
        raise InvalidModel(
            f"its network takes {model.channels} channels and gives {model.head.scores}, not as described"
        )

    if description.outputs > 1 and head is None:
        advice = "--head chooses another"
        log.warning(
            "The package has %d outputs. The first, %s, is used; %s.", description.outputs, quote(output.name), advice
        )

    ending = model.head.ending or "none"
    names = _class_names(output.channel_names, ending, model.head.scores)
    return _with_threshold(replace(model.with_head(ending=ending), class_names=names), output)


def _unknown_scaling(image: Tensor, scaling: Normalization) -> dict[str, str]:
    """The provenance of a package that needs statistics which it does not hold, and else none."""
    if not any(step.arguments.get("mode") == "per_dataset" for step in image.operations):
        return {}
    option = "linear=GAIN:OFFSET" if "%" in str(scaling) else "moments=MEAN:DEVIATION"
    refusal = (
        "this package normalises by the statistics of a whole data set, which it does not hold: measure your images "
        f"and add --normalize {option}, or for each image's own statistics add --normalize {shlex.quote(str(scaling))}"
    )
    return {UNKNOWN_SCALING: refusal}


def _with_threshold(model: Model, output: Tensor) -> Model:
    """The model with the threshold of the package's closing `binarize`, if it has one, as that of its labels."""
    steps = [step for step in split_rounding(output)[1] if step.name == "binarize"]
    if not steps:
        return model
    thresholds = np.ravel(steps[0].arguments["threshold"]).tolist()
    takes_threshold = model.activation == "sigmoid" or (model.activation == "softmax" and model.classes == 2)
    if takes_threshold and len(set(thresholds)) == 1 and 0 <= thresholds[0] <= 1:
        return replace(model, threshold=float(thresholds[0]))
    spelled = ", ".join(f"{threshold:g}" for threshold in thresholds)
    return replace(model, provenance={**model.provenance, THRESHOLDS: spelled})


def _class_names(channel_names: tuple[str, ...], ending: str, scores: int) -> tuple[str, ...]:
    if all(re.fullmatch(r"channel\d+", name) for name in channel_names):  # Format 0.5's names for unnamed channels.
        return ()
    if ending == "sigmoid" and scores == 1:  # One sigmoid gives two classes.
        name = channel_names[0]
        return "not background" if name == "background" else "background", name
    return channel_names


def _test_tensors(package: Package, description: Description) -> TestTensors | None:
    image = description.input
    output = description.output
    if not (image.test and output.test):
        return None
    images = _as_bczyx(package.array(image.test), image)
    expected = _as_bczyx(package.array(output.test), output)
    return TestTensors(images, expected, split_rounding(output)[1], description.tolerance)


def _as_bczyx(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    if values.ndim != len(tensor.axes) or not values.size:
        raise InvalidModel(f"the test tensor of {quote(tensor.name)} has the shape {values.shape}, not {tensor.axes}")
    lacking = "".join(letter for letter in "bczyx" if letter not in tensor.axes)
    return np.einsum(f"{lacking}{tensor.axes}->bczyx", values.reshape((1,) * len(lacking) + values.shape))


def _window(tensor: Tensor, test: TestTensors | None) -> Triple:
    """The fixed size, or else the test's, which the authors ran. The least allowed is often absurdly small."""
    min_sides = [tensor.sizes.get(letter, 1) for letter in "zyx"]
    depth, rows, cols = test.images.shape[2:] if test and not tensor.is_fixed else min_sides
    return depth, rows, cols


def _network(package: Package, description: Description, window: Triple, path: Path, run_code: bool) -> onnx.ModelProto:
    """The package's network, from its ONNX weights or else by an export."""
    kind = weights_in_use(description.weights)
    if kind is None:
        formats = ", ".join(description.weights)
        raise InvalidModel(f"its weights ({formats}) are not supported, only {', '.join(WEIGHT_FORMATS)}")
    if kind != "onnx" and not run_code:
        raise InvalidModel(
            f"it has no ONNX weights, and its {kind} weights are code. If you trust it, export it once with: "
            f"gpuclassify convert {shlex.quote(str(path))} OUT.h5 --run-code"
        )
    with scratch_folder() as folder:
        entry = description.weights[kind]
        if kind == "onnx":
            if "external_data" in entry:
                external_data = reference(entry["external_data"])
                (folder / Path(external_data.name).name).write_bytes(package.read(external_data))
            file = folder / "weights.onnx"
            file.write_bytes(package.read(reference(entry)))
        else:
            sizes = {"b": 1, "c": description.input.sizes["c"]} | dict(zip("zyx", window, strict=True))
            shape = [sizes[letter] for letter in description.input.axes]
            file = export(package, description, kind, shape, folder)
        with within(f"the weights {quote(reference(entry).name)}"):
            return File(file).whole()
