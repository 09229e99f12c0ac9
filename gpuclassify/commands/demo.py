"""`gpuclassify demo`."""

from pathlib import Path

import click

from gpuclassify.commands import classify
from gpuclassify.errors import printable
from gpuclassify.options.command_line import with_options
from gpuclassify.options.table import DEFAULT_NAME, ENGINE, PRODUCT_SUFFIXES


@click.command("demo", short_help="Write sample images, and classify them with the bundled models.")
@click.argument("folder", default="gpuclassify-demo", type=click.Path(file_okay=False, path_type=Path))
@with_options(*ENGINE)
@click.pass_context
def command(context: click.Context, folder: Path, **options: str) -> None:
    """Write sample images into FOLDER, by default gpuclassify-demo, and classify some with the bundled models.

    \b
    images/, labels/         A synthetic nerve, and its true labels
    nuclei/, nuclei-labels/  Real nuclei, and their true labels
    slides/, stain.h5        A synthetic slide, and a toy model for it

    \b
    Example:
      gpuclassify demo
    """
    from gpuclassify.diagnostics.demo_sample import NERVE_IMAGE, NUCLEI_IMAGES, save_samples

    def classified(name: str, model: str, results: str, **choices: object) -> Path:
        """Classify one sample, and return the path of its overlay."""
        image = folder / name
        choices = {**options, "overlay": True, "overwrite": True, **choices}
        context.invoke(classify.command, inputs=(image,), output=folder / results, model=model, **choices)
        return folder / results / f"{DEFAULT_NAME.format(stem=image.stem)}{PRODUCT_SUFFIXES['overlay']}.png"

    save_samples(folder)
    nerve = classified(NERVE_IMAGE, "sem-myelin", "results", labels=True)
    # No engine runs both kinds of network, so --engine is the nerve's alone.
    nuclei = classified(NUCLEI_IMAGES[0], "nuclei-unet", "nuclei-results", engine="auto")
    click.echo("\nOpen these pictures:")
    for picture in (nuclei, nerve):
        click.echo(f"  {printable(str(picture.absolute()))}")
