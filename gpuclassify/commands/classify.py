"""`gpuclassify classify`."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from gpuclassify.commands.common import plan_display, run_display
from gpuclassify.commands.common.options import json_option, verbose_option
from gpuclassify.commands.common.signals import stop_on_signals
from gpuclassify.errors import GpuClassifyError, UsageError, printable
from gpuclassify.options.command_line import Grouped, with_options
from gpuclassify.options.table import TABLE
from gpuclassify.storage.location import Location, locate

if TYPE_CHECKING:
    from gpuclassify.pipeline.run.job import Run


@click.command("classify", cls=Grouped, short_help="Classify every pixel of images, stacks and volumes.")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@click.argument("output", type=click.Path(readable=False))
@click.argument("model", type=click.Path(readable=False))
@with_options(*TABLE)
@click.option("--dry-run", is_flag=True, help="Print the plan, with its size and files, and write nothing.")
@click.option("--estimate", is_flag=True, help="A dry run that classifies a sample, for the time and compressed size.")
@json_option("a dry run's plan")
@verbose_option("Also say which engine runs and why, where the time went, and what would be faster.")
def command(
    inputs: tuple[str, ...], output: str, model: str, dry_run: bool, estimate: bool, as_json: bool, **options: Any
) -> None:
    """Classify every pixel of each INPUT, and write OUTPUT/<stem>_classified.tif, or as --name says.

    An INPUT is an image, a stack, a volume, a folder of them, or a Zarr's URL. MODEL is a model file, or a bundled
    model's name. If a run is cut short, the same command finishes it.

    \b
    Examples:
      gpuclassify classify micrographs/ results/ sem-myelin --labels --overlay
      gpuclassify classify volume.h5 results/ membranes.onnx --format zarr --device all
    """
    if as_json and not (dry_run or estimate):
        raise UsageError("--json is for --dry-run; a real run writes its JSON with --report")
    with stop_on_signals() as check:
        from gpuclassify.engines.cpu.machine import share_one_heap
        from gpuclassify.pipeline.run.job import Run
        from gpuclassify.pipeline.run.report import succeeded

        share_one_heap()
        run = Run(model, options)
        run.plan_folder(list(map(locate, inputs)), locate(output))
        if dry_run or estimate:
            is_possible = _dry_run(run, locate(output), estimate, as_json, check)
            raise click.exceptions.Exit(0 if is_possible else 1)
        with run_display.progress(run_display.unit_of(options)) as show:
            report = run.execute(show, check)
    try:
        click.echo(run_display.summary(report, locate(output)))
        run_display.log_details(report)
    finally:  # What stopped the run may keep the summary from being printed too.
        if cause := report["error"]:
            outlook = "\nWhat is finished is kept, and the same command does the rest." if report["workers"] else ""
            raise GpuClassifyError(printable(cause) + outlook)
    if not succeeded(report):
        raise click.exceptions.Exit(1)


def _dry_run(run: "Run", output: Location, estimate: bool, as_json: bool, check: Callable[[], None]) -> bool:
    """Print the plan, and return whether every input can be done."""
    from gpuclassify.pipeline.run.cost.account import make_account

    previews = plan_display.gather(run.preview(), check, prints=not as_json)
    cost = run.estimate(previews, output, check) if estimate else None
    account = make_account(previews, output, cost)
    click.echo(json.dumps(account, indent=2) if as_json else plan_display.totals(account))
    plan_display.warn_of_full_disk(account)
    return not any(preview.error for preview in previews)
