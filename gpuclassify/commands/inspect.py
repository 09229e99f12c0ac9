"""`gpuclassify inspect`."""

import json
from collections.abc import Iterator, Sequence
from textwrap import shorten
from typing import Any

import click

from gpuclassify.commands.common.options import json_option
from gpuclassify.commands.common.table import table
from gpuclassify.options.command_line import with_options

MAX_VALUE_LENGTH = 400
TILINGS = {
    "windows": "a patch classifier, in a sliding window",
    "tiles": "a fully convolutional network, on tiles with a halo",
    "blended": "on blended windows, which overlap",
}


@click.command("inspect", short_help="Show a model's layers, and which engine will run it.")
@click.argument("model", type=click.Path(readable=False))
@json_option("the same facts")
@with_options("head")
def command(model: str, head: str | None, as_json: bool) -> None:
    """Show what MODEL takes and gives, how an image is tiled for it, and which engine will run it and why.

    MODEL is a file, a folder or the name of a bundled model. No GPU is needed.

    \b
    Example:
      gpuclassify inspect sem-myelin
    """
    from gpuclassify.engines.choose import explain
    from gpuclassify.model.formats.hints import Hints
    from gpuclassify.model.load import read_model
    from gpuclassify.model.summary import summarise

    network, source_format = read_model(model, Hints(head=head))
    facts = {"model": model, "format": source_format, **summarise(network), "engines": explain(network)}
    click.echo(json.dumps(facts, indent=2) if as_json else "\n".join(_lines(facts)))


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield from table([row for row in _overview(facts) if row[1]])
    yield ""
    if facts["layers"]:
        yield from _layer_table(facts["layers"])
    else:
        counts = [(name, _count(count)) for name, count in facts["operators"].items()]
        yield from table([("Operator", "Nodes"), *counts], right=(1,))
    yield ""
    rows_by_device = [(device, choice["engine"], choice["reason"]) for device, choice in facts["engines"].items()]
    yield from table([("Device", "Engine", "Why"), *rows_by_device])
    if facts["provenance"]:
        yield from ("", "Provenance")
        yield from table([(f"  {key}", _shortened(value)) for key, value in facts["provenance"].items() if value])


def _shortened(text: str) -> str:
    """A list of hundreds of training images would bury the rest."""
    return (
        shorten(text, MAX_VALUE_LENGTH, placeholder=" ... (--json has all)") if len(text) > MAX_VALUE_LENGTH else text
    )


def _layer_table(layers: list[dict[str, Any]]) -> Iterator[str]:
    rows = [("#", "Layer", "Output", "Parameters", "FLOP")]
    for index, layer in enumerate(layers):
        parameters = _count(layer["parameters"])
        flops = _count(layer["flops"])
        rows.append((str(index), _describe(layer), _spell_size(layer["output"]), parameters, flops))
    return table(rows, right=(0, 3, 4))


def _overview(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Rows of a name and a value, which is empty where it does not apply."""
    channels = f"{facts['channels']} channels" if facts["channels"] > 1 else "1 channel"
    yield "Model", f"{facts['model']} ({facts['format']})"
    is_blended = facts["way"] == "blended"
    yield "Tiling", TILINGS[facts["way"]] + (f": {facts['reason']}" if is_blended else "")
    window = _spell_size(facts["window"]) if facts["window"] else f"any size in {len(facts['axes'])}-D"
    yield "Window", f"{window}, {channels}"
    if facts["way"] != "windows":
        yield "Receptive field", f"{_spell_size(facts['reach'])} to each side" if facts["reach"] else "the whole window"
        yield "Stride", _spell_size(facts["stride"])
        yield "Border cropped", _spell_size(facts["rim"]) if any(facts["rim"]) else ""
    yield "Classes", ", ".join(facts["class_names"])
    yield "Activation", facts["activation"] + _assumed(facts["activation_stored"], "--activation")
    yield "Normalisation", _normalization(facts)
    yield "Pixel size", _pixel_size(facts["pixel_size"], facts["pixel_size_range"])
    yield "Objects", _decoder(facts["decoder"]) if facts["decoder"] else ""
    yield "Folds", ", ".join(facts["folds"])
    yield "Flips averaged", ", ".join(facts["mirror_axes"])
    per_fold = " in each fold" if len(facts["folds"]) > 1 else ""
    yield "Parameters", f"{facts['parameters']:,}{per_fold}"
    counted = "one window by itself" if facts["way"] == "windows" else "one pass, without halos or overlaps"
    yield "Work per pixel", f"{facts['flops_per_pixel']:,} FLOP, for {counted}"
    yield "Hash", facts["hash"]


def _normalization(facts: dict[str, Any]) -> str:
    from gpuclassify.model.network import UNKNOWN_SCALING

    provenance = facts["provenance"]
    if UNKNOWN_SCALING in provenance or ("onnx_input" in provenance and not facts["normalization_stored"]):
        return "not known: `classify` needs --normalize"
    return facts["normalization"] + _assumed(facts["normalization_stored"], "--normalize")


def _decoder(decoder: dict[str, Any]) -> str:
    settings = [f"{name.replace('_', ' ')} {value}" for name, value in decoder.items() if name != "name"]
    return f"by {decoder['name']}: {', '.join(settings)}"


def _assumed(is_stored: bool, flag: str) -> str:
    return "" if is_stored else f" (assumed: the file stores none; `classify {flag}` sets it)"


def _pixel_size(working: list[float | None] | None, known: list[float] | None) -> str:
    parts = []
    if working:
        sides = [f"{side:g}" if side else "any" for side in working]
        parts.append(f"works at {_spell_size(sides)} micrometres")
    if known:
        smallest, largest = known
        parts.append(f"known for {smallest:g} to {largest:g} micrometres")
    return "; ".join(parts)


def _describe(layer: dict[str, Any]) -> str:
    match layer["type"]:
        case "conv" if layer["output"][1:] == [1, 1] and not any(layer["padding"]):
            return "fully connected"
        case "conv":
            untied = [] if layer["tied_bias"] else ["untied biases"]
            return ", ".join([f"convolution {_spell_size(layer['size'])}", *_placement(layer), *untied])
        case "pool":
            return ", ".join([f"{layer['kind']} pool {_spell_size(layer['size'])}", *_placement(layer)])
        case "maxout":
            return f"maxout of {layer['pieces']}"
        case "activation":
            parameters = [f"{name} {layer[name]:g}" for name in ("alpha", "beta") if layer[name]]
            return ", ".join([layer["kind"], *parameters])
    return layer["type"]


def _placement(layer: dict[str, Any]) -> Iterator[str]:
    if layer["stride"] != [1, 1]:
        yield f"stride {_spell_size(layer['stride'])}"
    if any(layer["padding"]):
        yield "padding {}+{} x {}+{}".format(*layer["padding"])


def _spell_size(sides: Sequence[object]) -> str:
    return " x ".join(map(str, sides))


def _count(number: int) -> str:
    return f"{number:,}" if number else ""
