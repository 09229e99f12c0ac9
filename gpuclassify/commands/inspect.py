"""`gpuclassify inspect`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import click

from gpuclassify.commands.common.table import table


@click.command("inspect", short_help="Show a model's layers, and which engine will run it.")
@click.argument("model", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the same facts as JSON.")
def command(model: str, as_json: bool) -> None:
    """Show the layers, shapes, parameters and work of MODEL, and which engine will run it and why.

    MODEL is a file or the name of a bundled model. No GPU is needed.

    \b
    Example:
      gpuclassify inspect sem-myelin
    """
    from gpuclassify.engines.choose import explain
    from gpuclassify.model.chain import Hints
    from gpuclassify.model.load import read_model
    from gpuclassify.model.summary import summarise

    network, source_format = read_model(model, Hints())
    facts = {"model": model, "format": source_format, **summarise(network), "engines": explain(network)}
    click.echo(json.dumps(facts, indent=2) if as_json else "\n".join(_lines(facts)))


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    assumed = "" if facts["normalization_stored"] else " (assumed: the file stores none; --normalize sets it)"
    yield from table(
        [
            ("Model", f"{facts['model']} ({facts['format']})"),
            ("Window", f"{_by(facts['window'])}, {facts['channels']} channel{'s' * (facts['channels'] > 1)}"),
            ("Classes", ", ".join(facts["class_names"])),
            ("Normalisation", facts["normalization"] + assumed),
            ("Parameters", f"{facts['parameters']:,}"),
            ("Work per pixel", f"{facts['flops_per_pixel']:,} FLOP, for one window by itself"),
            ("Hash", facts["hash"]),
        ]
    )
    yield ""
    rows = [
        (str(index), _describe(layer), _by(layer["output"]), _count(layer["parameters"]), _count(layer["flops"]))
        for index, layer in enumerate(facts["layers"])
    ]
    yield from table([("#", "Layer", "Output", "Parameters", "FLOP"), *rows], right=(0, 3, 4))
    yield ""
    rows_by_device = [(device, choice["engine"], choice["reason"]) for device, choice in facts["engines"].items()]
    yield from table([("Device", "Engine", "Why"), *rows_by_device])
    if facts["provenance"]:
        yield from ("", "Provenance")
        yield from table([(f"  {key}", value) for key, value in facts["provenance"].items()])


def _describe(layer: dict[str, Any]) -> str:
    match layer["type"]:
        case "conv" if layer["output"][1:] == [1, 1] and not any(layer["padding"]):
            return "fully connected"
        case "conv":
            untied = [] if layer["tied_bias"] else ["untied biases"]
            return ", ".join([f"convolution {_by(layer['size'])}", *_placement(layer), *untied])
        case "pool":
            return ", ".join([f"{layer['kind']} pool {_by(layer['size'])}", *_placement(layer)])
        case "maxout":
            return f"maxout of {layer['pieces']}"
        case "activation":
            return ", ".join([layer["kind"], *(f"{name} {layer[name]:g}" for name in ("alpha", "beta") if layer[name])])
    return layer["type"]


def _placement(layer: dict[str, Any]) -> Iterator[str]:
    if layer["stride"] != [1, 1]:
        yield f"stride {_by(layer['stride'])}"
    if any(layer["padding"]):
        yield "padding {}+{} x {}+{}".format(*layer["padding"])


def _by(sides: Sequence[int]) -> str:
    return " x ".join(map(str, sides))


def _count(number: int) -> str:
    return f"{number:,}" if number else ""
