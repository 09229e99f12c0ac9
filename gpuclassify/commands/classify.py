"""`gpuclassify classify`."""

from typing import Any

import click

from gpuclassify.commands.common import run_display
from gpuclassify.commands.common.signals import stop_on_signals
from gpuclassify.errors import GpuClassifyError, printable
from gpuclassify.options.table import TABLE, Grouped, with_options
from gpuclassify.storage.location import locate


@click.command("classify", cls=Grouped, short_help="Classify every pixel of images, stacks and volumes.")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@click.argument("output", type=click.Path(readable=False))
@click.argument("model", type=click.Path(readable=False))
@with_options(*TABLE)
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
def command(inputs: tuple[str, ...], output: str, model: str, dry_run: bool, **options: Any) -> None:
    """Classify every pixel of each INPUT, and write OUTPUT/<stem>_classified.tif, or as --name says.

    An INPUT is an image, a stack, a volume, a folder of them, or a store's URL. MODEL is a model file, or a bundled
    model's name. If a run is cut short, the same command finishes it.

    \b
    Examples:
      gpuclassify classify micrographs/ results/ sem-myelin --labels --overlay
      gpuclassify classify volume.h5 results/ membranes.onnx --format zarr --device all
    """
    with stop_on_signals() as check:
        from gpuclassify.engines.cpu.machine import share_one_heap
        from gpuclassify.pipeline.report import succeeded
        from gpuclassify.pipeline.run import Run

        share_one_heap()
        run = Run(model, options)
        run.plan_folder(list(map(locate, inputs)), locate(output))
        if dry_run:
            raise click.exceptions.Exit(0 if run_display.print_plan(run.preview(), check) else 1)
        with run_display.progress() as show:
            report = run.execute(show, check)
    try:
        click.echo(run_display.summary(report, locate(output)))
    finally:  # What stopped the run may keep the summary from being printed too.
        if cause := report["error"]:
            raise GpuClassifyError(f"{printable(cause)}\nWhat is finished is kept, and the same command does the rest.")
    if not succeeded(report):
        raise click.exceptions.Exit(1)
