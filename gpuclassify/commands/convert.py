"""`gpuclassify convert`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuclassify.errors import printable
from gpuclassify.options.command_line import with_options
from gpuclassify.options.option import SIZE

if TYPE_CHECKING:
    from gpuclassify.model.network import Model


def _window(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    """A size, in which a comma may stand for the x."""
    return None if text is None else SIZE.convert(text.replace(",", "x"), parameter, context)


def _pixel_size(text: str) -> tuple[float | None, ...]:
    """The micrometres along z, y and x that `--pixel-size` gives."""
    from gpuclassify.pipeline.tiles.scale.pixel_sizes import size_option

    return size_option("--pixel-size", text)


@click.command("convert", short_help="Save a model in gpuclassify's own format.")
@click.argument("model", type=click.Path(readable=False))
@click.argument("output", metavar="OUT.h5", type=click.Path(dir_okay=False, readable=False, path_type=Path))
@click.option(
    "--window", metavar="N|YxX|ZxYxX", callback=_window, help="The size of the network's input: its training patches."
)
@click.option("--class-names", metavar="NAME,...", help="A name for each class, in the model's order.")
@click.option("--normalize", metavar="METHOD", help="How pixel values were scaled in training, as for classify.")
@click.option(
    "--activation",
    type=click.Choice(("auto", "softmax", "sigmoid", "none")),
    default="auto",
    help="What turns the network's scores into results. auto leaves it as it is.",
)
@click.option("--pixel-size", metavar="N|YxX|ZxYxX", help="The micrometres a pixel that the model works at.")
@click.option("--run-code", is_flag=True, help="Run TorchScript, a .pt2 or a bioimage.io package, to export it.")
@click.option("--old-flatten", is_flag=True, help="MODEL was trained with a pylearn2 from before 25 June 2013.")
@click.option("--overwrite", is_flag=True, help="Replace OUT.h5 if it exists.")
@with_options("head")
def command(
    model: str,
    output: Path,
    window: tuple[int, ...] | None,
    class_names: str | None,
    normalize: str | None,
    activation: str,
    pixel_size: str | None,
    run_code: bool,
    old_flatten: bool,
    overwrite: bool,
    head: str | None,
) -> None:
    """Save MODEL in gpuclassify's own HDF5 format, adding what its file does not store.

    Every command reads most formats directly. This is needed to set these options, and for what PyTorch has to export:
    hf:OWNER/NAME from the Hugging Face hub or such a folder, TorchScript, a .pt2, or a bioimage.io package without
    ONNX weights. An export must match its source, and a package must pass its own test.

    \b
    Examples:
      gpuclassify convert net.onnx net.h5 --normalize 0:255 --class-names background,membrane
      gpuclassify convert hf:facebook/dinov2-small dino.h5
      gpuclassify convert package.zip net.h5 --run-code
    """
    from gpuclassify.engines.base.agreement import gives_embeddings
    from gpuclassify.model.convert import Changes, convert
    from gpuclassify.model.formats.detect import Container
    from gpuclassify.model.formats.hub.export import CHECKED
    from gpuclassify.model.load import NATIVE
    from gpuclassify.model.normalization import Normalization

    def check(network: "Model", source_format: str) -> None:
        if source_format == Container.BIOIMAGEIO.value:
            from gpuclassify.diagnostics.package_test import run_package_test

            click.echo(run_package_test(model, network, changes.head))
        elif source_format != NATIVE and CHECKED in network.provenance:
            click.echo(network.provenance[CHECKED])

    changes = Changes(
        window,
        None if class_names is None else tuple(name.strip() for name in class_names.split(",")),
        None if normalize is None else Normalization.parse(normalize),
        None if activation == "auto" else activation,
        None if pixel_size is None else _pixel_size(pixel_size),
        old_flatten,
        head,
    )
    result = convert(model, output, changes, overwrite, run_code, check)

    sides = result.footprint.window
    axes = result.footprint.axes
    takes = f"a window of {' x '.join(map(str, sides[-axes:]))}" if sides else f"{axes}-D images of any size"
    if gives_embeddings(result):
        gives = f"an embedding of {result.classes} values"
    else:
        gives = f"{result.classes} classes" if result.classes > 1 else "1 class"
    click.echo(f"Wrote {printable(str(output))}: {takes}, {gives}.")
