"""What a package says of its model, in one form for both formats. bioimageio.spec validates it."""

import re
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuclassify.errors import require
from gpuclassify.model.errors import InvalidModel, quote
from gpuclassify.model.formats.bioimageio.package import Package, Reference
from gpuclassify.model.onnx.graph.heads import head_number

MICROMETRES = {
    "angstrom": 1e-4,
    "picometer": 1e-6,
    "nanometer": 1e-3,
    "micrometer": 1.0,
    "millimeter": 1e3,
    "centimeter": 1e4,
    "decimeter": 1e5,
    "meter": 1e6,
    "inch": 25400.0,
}
WEIGHT_FORMATS = ("onnx", "torchscript", "pytorch_state_dict")
"""The formats of weights that are read, best first. The last two are exported to ONNX, by running their code."""


class ProcessingStep(NamedTuple):
    """A step of pre- or postprocessing, by its name in format 0.5. Axes in its arguments are spelt as letters."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Tensor:
    name: str
    axes: str
    """The order of the axes, in letters of `bczyx`."""
    sizes: dict[str, int]
    """An input's smallest size along each axis."""
    is_fixed: bool
    """Whether the tensor has no other size along z, y and x."""
    operations: tuple[ProcessingStep, ...]
    test: Reference | None
    channel_names: tuple[str, ...] = ()
    pixel_size: tuple[float | None, ...] = (None, None, None)


class Tolerance(NamedTuple):
    """A value of the test fails beyond absolute + relative * |expected|."""

    absolute: float = 1e-3
    relative: float = 1e-3
    failures_per_million: float = 0


@dataclass(frozen=True)
class Description:
    input: Tensor
    output: Tensor
    """The output that is used."""
    output_number: int
    outputs: int
    weights: dict[str, dict[str, Any]]
    """The entry of each format in the package, with `architecture` as format 0.5 spells it."""
    tolerance: Tolerance
    credit: dict[str, str]
    """The model's name, licence and authors, and what to cite."""


def describe(package: Package, head: str | None = None) -> Description:
    """`head` chooses among several outputs."""
    content = _validated(package)
    outputs = content["outputs"]
    is_0_4 = content["format_version"].startswith("0.4")
    number = 0 if head is None else head_number(head, [output["name" if is_0_4 else "id"] for output in outputs])
    if is_0_4:
        image = _tensor_0_4(content["inputs"][0], content["test_inputs"][0])
        output = _tensor_0_4(outputs[number], content["test_outputs"][number])
        tolerance = Tolerance()
        if entry := content["weights"].get("pytorch_state_dict"):
            entry["architecture"] = _architecture_0_4(entry)
    else:
        image = _tensor_0_5(content["inputs"][0])
        output = _tensor_0_5(outputs[number])
        tolerance = _tolerance(content, outputs[number])
    return Description(image, output, number, len(outputs), content["weights"], tolerance, _credit(content))


def reference(entry: dict[str, Any]) -> Reference:
    return Reference(entry["source"], entry.get("sha256"))


def _validated(package: Package) -> dict[str, Any]:
    """The description with its defaults filled in."""
    content = package.description()
    name = package.description_name
    if content.get("type", "model") != "model":
        raise InvalidModel(f"it is a bioimage.io {quote(str(content['type']))}, not a model")
    version = str(content.get("format_version"))
    if not re.fullmatch(r"0\.[45]\.\d+", version):
        raise InvalidModel(f"the format_version {quote(version)} of {name} is not supported, only 0.4 and 0.5")
    inputs = content.get("inputs")
    if isinstance(inputs, list) and len(inputs) > 1:
        names = [str(entry.get("id", entry.get("name"))) for entry in inputs if isinstance(entry, dict)]
        raise InvalidModel(f"it has several inputs ({', '.join(names)}); only a model of one image is supported")
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], dict):
        # This only names the model that comes before, and bioimageio.spec would download its description.
        inputs[0].pop("output_of", None)

    with warnings.catch_warnings(action="ignore"):
        spec = require("bioimageio.spec", "bioimageio", "Reading a bioimage.io package")
        # With these checks, it would fetch every URL, and read any path.
        context = spec.ValidationContext(perform_io_checks=False, log_warnings=False)
        described = spec.build_description({"type": "model"} | content, context=context)
        if isinstance(described, spec.InvalidDescr):
            errors = described.validation_summary.errors[:3]
            causes = "; ".join(f"{'.'.join(map(str, error.loc))}: {error.msg}" for error in errors)
            raise InvalidModel(f"{name} is not valid ({causes})")
        return described.model_dump(mode="json", exclude_none=True)


def _axes_by_letter(entries: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The axes of a tensor. Spatial axes with other names than z, y and x count as x, y and z from the last back."""
    spatial = [axis["id"] for axis in reversed(entries) if axis["type"] == "space"]
    spatial_letters = dict(zip(spatial, spatial if set(spatial) <= set("zyx") else "xyz", strict=False))
    other_letters = {"batch": "b", "channel": "c", "index": "i", "time": "t"}

    axes = {}
    for axis in entries:
        letter = spatial_letters.get(axis["id"]) or other_letters.get(axis["type"], "?")
        axes[letter] = axis
    return axes


def _tensor_0_5(entry: dict[str, Any]) -> Tensor:
    axes = _axes_by_letter(entry["axes"])
    letters = {axis["id"]: letter for letter, axis in axes.items()}
    order = "".join(letters.get(axis["id"], "?") for axis in entry["axes"])
    names = tuple(axes["c"]["channel_names"]) if "c" in axes else ()
    stated_sizes = {letter: axes[letter].get("size") for letter in "zyx" if letter in axes}
    sizes = {letter: _min_size(size) for letter, size in stated_sizes.items()}

    operations = []
    for step in entry.get("preprocessing", entry.get("postprocessing", [])):
        arguments = dict(step.get("kwargs", {}))
        for key in arguments.keys() & {"axis", "axes"}:
            named = [arguments[key]] if key == "axis" else arguments[key]
            arguments[key] = "".join(letters.get(name, "?") for name in named)
        operations.append(ProcessingStep(step["id"], arguments))

    return Tensor(
        name=entry["id"],
        axes=_checked_axes(order, entry["id"]),
        sizes=sizes | {"c": len(names) or 1},
        is_fixed=all(isinstance(size, int) for size in stated_sizes.values()),
        operations=tuple(operations),
        test=reference(entry["test_tensor"]) if "test_tensor" in entry else None,
        channel_names=names,
        pixel_size=tuple(_micrometres(axes.get(letter, {})) for letter in "zyx"),
    )


def _min_size(size: Any) -> int:
    """The smallest size that an axis allows. Its size is a number, or a rule that may have a minimum."""
    return size if isinstance(size, int) else size.get("min", 1)


def _micrometres(axis: dict[str, Any]) -> float | None:
    return axis["scale"] * MICROMETRES[axis["unit"]] if axis.get("unit") in MICROMETRES else None


def _tensor_0_4(entry: dict[str, Any], test: str) -> Tensor:
    axes = _checked_axes(entry["axes"], entry["name"])
    shape = entry["shape"]
    if isinstance(shape, list):
        min_sizes = shape
        steps = []
    else:
        min_sizes = shape.get("min", [])
        steps = shape.get("step", [])

    operations = []
    for step in entry.get("preprocessing", entry.get("postprocessing", [])):
        name = step["name"]
        arguments = dict(step.get("kwargs", {}))
        if arguments.get("mode") == "fixed":
            name = f"fixed_{name}"
        if name in ("scale_linear", "fixed_zero_mean_unit_variance"):  # A list runs along the axis that is left.
            remaining = set(axes) - set(arguments.get("axes", axes)) - {"b"}
            arguments["axis"] = "c" if "c" in remaining or not remaining else min(remaining)
        operations.append(ProcessingStep(name, arguments))

    is_fixed = not any(step for letter, step in zip(axes, steps, strict=False) if letter in "zyx")
    sizes = {"c": 1} | dict(zip(axes, min_sizes, strict=False))
    return Tensor(entry["name"], axes, sizes, is_fixed, tuple(operations), Reference(test))


def _checked_axes(axes: str, tensor: str) -> str:
    axes = axes if "c" in axes else axes.replace("i", "c")  # A classifier's answers are often called an index.
    if set(axes) - set("bczyx") or len(set(axes)) < len(axes):
        raise InvalidModel(
            f"the tensor {quote(tensor)} has a time, index or further axis; "
            "only batch, channel, z, y and x are supported"
        )
    return axes


def _architecture_0_4(entry: dict[str, Any]) -> dict[str, Any]:
    """The architecture as format 0.5 spells it, from the `file.py:Name` or `module.Name` of format 0.4."""
    text = entry["architecture"]
    arguments = {"kwargs": entry.get("kwargs", {})}
    if ":" not in text:
        module, name = text.rsplit(".", 1)
        return {"import_from": module, "callable": name} | arguments
    source, name = text.rsplit(":", 1)
    return {"source": source, "sha256": entry.get("architecture_sha256"), "callable": name} | arguments


def weights_in_use(weights: dict[str, Any]) -> str | None:
    """The format of weights that we take among a package's, if we can take any."""
    return next((kind for kind in WEIGHT_FORMATS if kind in weights), None)


def _tolerance(content: dict[str, Any], output: dict[str, Any]) -> Tolerance:
    """Format 0.5's first tolerance that fits the output and the weights in use."""
    data = output["data"][0] if isinstance(output["data"], list) else output["data"]  # A list has each channel's.
    group = "any_continuous_output" if data["type"].startswith("float") else "any_discrete_output"
    weights = weights_in_use(content["weights"])

    for entry in content["config"]["bioimageio"]["reproducibility_tolerance"]:
        ids = entry["output_ids"]
        fits_output = ids == group if isinstance(ids, str) else not ids or output["id"] in ids
        fits_weights = not entry["weights_formats"] or weights in entry["weights_formats"]
        if fits_output and fits_weights:
            keys = "absolute_tolerance", "relative_tolerance", "mismatched_elements_per_million"
            return Tolerance(*(entry[key] for key in keys))
    return Tolerance(failures_per_million=100)


def _credit(content: dict[str, Any]) -> dict[str, str]:
    licence = content.get("license", "")
    credit = {
        "name": content["name"],
        "licence": licence["source"] if isinstance(licence, dict) else licence,
        "authors": ", ".join(author["name"] for author in content.get("authors", [])),
    }
    for number, entry in enumerate(content.get("cite", []), 1):
        link = f"doi:{entry['doi']}" if "doi" in entry else entry.get("url", "")
        credit[f"cite_{number}"] = f"{entry['text']} {link}"
    return {key: " ".join(text.split()) for key, text in credit.items() if text}
