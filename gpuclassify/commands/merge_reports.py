"""`gpuclassify merge-reports`."""

import json
import logging
from pathlib import Path

import click

from gpuclassify.commands.common import run_display
from gpuclassify.commands.common.options import json_option, verbose_option
from gpuclassify.errors import printable

log = logging.getLogger(__name__)


@click.command("merge-reports", short_help="Merge the reports of a run's shards, and name what is missing.")
@click.argument("reports", metavar="REPORT...", nargs=-1, required=True, type=click.Path(path_type=Path))
@json_option("the merged report, in place of its summary,")
@verbose_option("Also say which engine ran, and where the time went.")
def command(reports: tuple[Path, ...], as_json: bool) -> None:
    """Merge the reports of a run's shards, and name what is missing. The exit status is 1 if anything is.

    Of several reports of one shard, the latest counts.

    \b
    Example:
      gpuclassify merge-reports reports/*.json --json > run.json
    """
    from gpuclassify.pipeline.run.report import merge_reports

    report = merge_reports(reports)
    click.echo(json.dumps(report, indent=1) if as_json else run_display.summary(report))
    run_display.log_details(report)

    missing = report["missing"]
    if report["error"] and any(missing.values()):
        _repeat(report["error"])
    if missing["shards"]:
        log.error("no report from shard %s", ", ".join(map(str, missing["shards"])))
    if missing["unreported_inputs"]:
        log.error("no report covers %d of the %d inputs", missing["unreported_inputs"], report["plan"]["inputs"])
    for image in report["images"]:
        if image["status"] not in ("done", "skipped"):
            _repeat(image["error"] or f"{image['input']}: is not finished")
    if any(missing.values()):
        raise click.exceptions.Exit(1)


def _repeat(error: str) -> None:
    """Print an error of `classify` as it was. The log would cut off its advice, which is for that command."""
    click.echo(f"Error: {printable(error)}", err=True)
