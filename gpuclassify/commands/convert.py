"""`gpuclassify convert`."""

import re
from pathlib import Path

import click


def _window(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"\s*([1-9]\d{0,8})\s*(?:[xX,]\s*([1-9]\d{0,8})\s*)?", text)
    if not found:
        raise click.BadParameter(f"{text!r} is not a side such as 39, or rows and columns such as 31x45")
    return int(found[1]), int(found[2] or found[1])


@click.command("convert", short_help="Save a model in gpuclassify's own format.")
@click.argument("model", type=click.Path(readable=False))
@click.argument("output", metavar="OUT.h5", type=click.Path(dir_okay=False, readable=False, path_type=Path))
@click.option("--window", metavar="N|ROWSxCOLS", callback=_window, help="The window, if MODEL does not store it.")
@click.option("--class-names", metavar="NAME,...", help="A name for each class, in the model's order.")
@click.option("--normalize", metavar="percentile|none|LO:HI", help="How pixel values were scaled in training.")
@click.option("--old-flatten", is_flag=True, help="MODEL was trained with a pylearn2 from before 25 June 2013.")
@click.option("--overwrite", is_flag=True, help="Replace OUT.h5 if it exists.")
def command(
    model: str,
    output: Path,
    window: tuple[int, int] | None,
    class_names: str | None,
    normalize: str | None,
    old_flatten: bool,
    overwrite: bool,
) -> None:
    """Save MODEL in gpuclassify's own HDF5 format, adding what its file does not store.

    Every command reads ONNX, pylearn2 and Rhoana files directly, so this is needed only to set these options.

    \b
    Example:
      gpuclassify convert net.onnx net.h5 --normalize 0:255 --class-names background,membrane
    """
    from gpuclassify.model.chain import Hints
    from gpuclassify.model.convert import convert
    from gpuclassify.model.normalization import Normalization

    names = None if class_names is None else tuple(name.strip() for name in class_names.split(","))
    normalization = None if normalize is None else Normalization.parse(normalize)
    result = convert(model, output, Hints(window, old_flatten), names, normalization, overwrite)
    rows, cols = result.window
    click.echo(f"Wrote {click.format_filename(output)}: a window of {rows} x {cols}, {result.classes} classes.")
