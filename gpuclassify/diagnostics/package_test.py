"""Runs a bioimage.io package's test tensors through the pipeline, and holds the result to the package's own."""

from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify.errors import ModelError
from gpuclassify.model.formats.bioimageio.description import ProcessingStep
from gpuclassify.model.formats.bioimageio.read import TestTensors, read_test_tensors
from gpuclassify.model.load import reading
from gpuclassify.model.network import Model
from gpuclassify.pipeline.api import Classifier


def run_package_test(name: str, model: Model, head: str | None = None, **options: Any) -> str:
    """A sentence on how closely the model passed. The options are a `Classifier`'s, and the CPU is the default."""
    with reading(name):
        tensors = read_test_tensors(Path(name), head)
    if tensors is None:
        return "The package has no test tensors, so the model is unchecked."
    actual = _predict(model, tensors, {"device": "cpu", "normalize": str(model.normalization)} | options)
    expected = tensors.expected.astype(np.float64)
    if actual.shape != expected.shape:
        raise ModelError(name, f"it fails its own test: the result has the shape {actual.shape}, not {expected.shape}")

    allowed = tensors.tolerance.absolute + tensors.tolerance.relative * np.abs(expected)
    # A value within the tolerance of a threshold may fall on either side of it.
    low, middle, high = (_rounded(actual + shift, tensors.rounding) for shift in (-allowed, 0, allowed))
    errors = np.abs(middle - expected)
    is_close = errors <= allowed
    is_near_threshold = (low <= expected) & (expected <= high)
    failures = np.count_nonzero(~(is_close | is_near_threshold))
    if failures > tensors.tolerance.failures_per_million * 1e-6 * expected.size:
        cause = f"{failures:,} of {expected.size:,} values differ from its test output, by up to {errors.max():.3g}"
        raise ModelError(name, f"it fails its own test: {cause}")
    return f"The package's own test passes: the largest difference is {errors.max():.2g}."


def _predict(model: Model, tensors: TestTensors, options: dict[str, Any]) -> np.ndarray:
    """The model's results for the test's images, as (batch, channel, z, y, x)."""
    is_3d = model.footprint.axes == 3
    with Classifier(model, border="valid", rescale="off", **options) as classifier:
        results = [classifier.predict(image if is_3d else image[:, 0]) for image in tensors.images]
    scores = np.stack(results)[:, -model.head.scores :]  # One sigmoid gives 1 - p too.
    return (scores if is_3d else scores[:, :, None]).astype(np.float64)


def _rounded(values: np.ndarray, steps: list[ProcessingStep]) -> np.ndarray:
    """Values after the package's last steps, which threshold them or cast them to a boolean or an integer."""
    for name, arguments in steps:
        if name == "binarize":
            values = values > np.reshape(arguments["threshold"], (-1, 1, 1, 1))
        elif arguments["dtype"] == "bool":
            values = values != 0
        else:
            values = np.trunc(values.astype(np.float64))
    return values.astype(np.float64)
