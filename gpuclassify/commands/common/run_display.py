"""A run's progress and summary, as text."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from gpuclassify.errors import printable

if TYPE_CHECKING:
    from gpuclassify.pipeline.run.progress import Progress

log = logging.getLogger(__name__)

FIRST_LINE_SECONDS = 2.0
MAX_PAUSE_SECONDS = 60.0
MIN_JUDGED_SECONDS = 1.0
"""In a shorter run, imports and first allocations would pass for its bottleneck."""
PATCHES = "patches"
STAGES = ("open", "read", "upload", "normalise", "classify", "download", "derive", "write")


def unit_of(options: Mapping[str, Any]) -> str:
    """What a run's results are counted in."""
    return PATCHES if options.get("patches") else "px"


def amount(value: float, unit: str) -> str:
    """Three figures with an SI prefix, or a plain count of patches."""
    if unit.startswith(PATCHES):
        return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5 or prefix == "T":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}"


def _share(state: "Progress") -> float:
    """The share that is done. It is below 1 until the last input has ended, which is after its last tile."""
    return state.fraction if state.ended == state.inputs else min(state.fraction, 0.99)


def _status(state: "Progress", unit: str) -> str:
    left = "" if state.seconds_left is None else f", {timedelta(seconds=round(state.seconds_left))} left"
    return f"{state.ended} of {state.inputs} inputs, {amount(state.pixels_per_second, f'{unit}/s')}{left}"


@contextmanager
def progress(unit: str = "px") -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal. In a log, plain lines that get rarer."""
    if not sys.stderr.isatty():
        yield _lines(unit)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console = Console(stderr=True)
    if not console.is_interactive:
        yield _lines(unit)
        return
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda state: bar.update(task, completed=_share(state), description=_status(state, unit), refresh=True)


def _lines(unit: str) -> Callable[["Progress"], None]:
    began = time.monotonic()
    due = FIRST_LINE_SECONDS

    def show(state: "Progress") -> None:
        nonlocal due
        seconds = time.monotonic() - began
        if seconds >= due:
            click.echo(f"{_share(state):4.0%}  {_status(state, unit)}", err=True)
            due = seconds + min(seconds, MAX_PAUSE_SECONDS)

    return show


def summary(report: dict[str, Any], folder: os.PathLike[str] | None = None) -> str:
    """How the inputs ended, where the results are, and how fast it went."""
    lines = [_outcome(report["counts"], folder)]
    if report["pixels"]:
        lines.append(_speed(report))
    return "\n".join(map(printable, lines))


def log_details(report: dict[str, Any]) -> None:
    """Tell `--verbose` what ran, and where the time went."""
    if not report["pixels"]:
        return

    log.debug("Engine: %s, in %s. Workers: %d.", report["engine"], report["precision"], len(report["workers"]))
    stages = ", ".join(f"{stage} {report['stages'][stage]:.2f}" for stage in STAGES if stage in report["stages"])
    log.debug("Seconds by stage, summed over threads: %s.", stages)
    if report["seconds"]["work"] >= MIN_JUDGED_SECONDS:
        log.debug("%s", _bottleneck(report))


def _outcome(counts: dict[str, int], folder: os.PathLike[str] | None) -> str:
    words = {"skipped": "already done", "shared": "waiting for other shards"}
    parts = [f"{count} {words.get(status, status)}" for status, count in counts.items() if count or status == "done"]
    total = sum(counts.values())
    noun = "input" if total == 1 else "inputs"

    line = f"{total} {noun}: {', '.join(parts)}."
    if folder and (counts["done"] or counts["skipped"]):
        line += f" The results are in {folder}"
    return line


def _speed(report: dict[str, Any]) -> str:
    seconds = report["seconds"]
    unit = unit_of(report["settings"])
    pixels = amount(report["pixels"], unit)
    rate = amount(report["pixels_per_second"], f"{unit}/s")
    times = f"{seconds['work']:.2f} s after {seconds['startup']:.2f} s of start-up"
    return f"{pixels} in {times}: {rate} on {report['device']}."


def _bottleneck(report: dict[str, Any]) -> str:
    """What held the run up, and what would help."""
    from gpuclassify.pipeline.run.report import limiting_stage

    stage, busy_share = limiting_stage(report)
    gpu_load = "" if busy_share is None else f" (GPU {busy_share:.0%} busy)"
    has_symmetries = str(report["settings"].get("symmetries", 1)) != "1"
    fewer_passes = ", or --symmetries 1" if has_symmetries else ""
    more_workers = "more --workers where cores and --memory allow"
    match stage:
        case "cpu":
            limit = "the network on the CPU"
            remedy = f"A GPU would help, or a --mask or --region{fewer_passes}"
        case "card":
            limit = "the network"
            remedy = f"More GPUs would help: --device all, or --shard{fewer_passes}"
        case "reading":
            limit = "reading"
            remedy = f"Inputs that are local and quick to decode would help, or {more_workers}"
        case "deriving":
            limit = "making labels, objects or overlays on the CPU"
            remedy = f"Fewer kinds of result would help, or {more_workers}"
        case _:
            limit = "writing"
            remedy = f"A faster disk would help, or fewer --classes, --no-probabilities, or {more_workers}"
    return f"Limited by {limit}{gpu_load}. {remedy}."
