"""`gpuclassify classify`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from gpuclassify.commands.common import run_display
from gpuclassify.commands.common.engine_options import engine_options
from gpuclassify.commands.common.product_options import border_option, normalize_option, product_options
from gpuclassify.commands.common.read_options import read_options
from gpuclassify.errors import GpuClassifyError

_PATH = click.Path(path_type=Path, readable=False)


@click.command("classify", short_help="Classify every pixel of images, stacks and volumes.")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=_PATH)
@click.argument("output", type=_PATH)
@click.argument("model", type=click.Path(readable=False))
@engine_options(several_gpus=True)
@border_option
@normalize_option
@click.option(
    "--format",
    type=click.Choice(["tif", "png", "h5", "zarr"]),
    default="tif",
    show_default=True,
    help="Of the results.",
)
@product_options
@read_options
@click.option("--region", metavar="[Z0:Z1,]Y0:Y1,X0:X1", help="Classify only this part. Ends are exclusive.")
@click.option("--mask", type=_PATH, help="An image of the inputs' size. Where it is 0, so are the results.")
@click.option("--tile", type=click.IntRange(min=1), metavar="N", help="Work in N x N tiles. [default: sized to memory]")
@click.option("--report", type=_PATH, help="Write the timing report as JSON. {shard} in the name becomes I.")
@click.option("--overwrite", is_flag=True, help="Replace existing results. Without it, finished ones are skipped.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@click.option("--shard", metavar="I/N|auto", help="Do part I of N, from 0. auto asks Slurm or Open MPI.")
@click.option("--dask", metavar="ADDRESS", help="Run on the workers of this Dask scheduler, or scheduler file.")
def command(inputs: tuple[Path, ...], output: Path, model: str, dry_run: bool, **options: Any) -> None:
    """Classify every pixel of each INPUT, and write OUTPUT/<stem>_classified.tif.

    An INPUT is an image, a stack, a volume or a folder of them. MODEL is a model file, or a bundled model's name.
    If a run is cut short, the same command finishes it.

    \b
    Examples:
      gpuclassify classify micrographs/ results/ sem-myelin --labels --overlay
      gpuclassify classify volume.h5 results/ membranes.onnx --format zarr --device all
    """
    from gpuclassify.pipeline.report import succeeded
    from gpuclassify.pipeline.run import Run

    with _stop_on_signals():
        run = Run(model, options)
        run.plan_folder(inputs, output)
        if dry_run:
            raise click.exceptions.Exit(0 if run_display.print_plan(run.preview()) else 1)
        with run_display.progress() as show:
            report = run.execute(show)
    click.echo(run_display.summary(report, output))
    if report["error"]:
        raise GpuClassifyError(f"{report['error']}\nWhat is finished is kept, and the same command does the rest.")
    if not succeeded(report):
        raise click.exceptions.Exit(1)


@contextmanager
def _stop_on_signals() -> Iterator[None]:
    """SIGTERM acts like Ctrl-C. Later signals wait for the clearing up, which takes a few seconds at most."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def stop(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = [signal.signal(number, stop) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
