"""What the scripts that measure whole runs share."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import psutil

PASS_ON = {"ignore_unknown_options": True}
SAMPLE_SECONDS = 0.05

model_option = click.option("--model", default="sem-myelin", show_default=True, help="A file or a bundled name.")
folder_option = click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    help="Where the temporary files go. [default: the system's temporary folder]",
)


@dataclass(frozen=True)
class Measurement:
    report: dict[str, Any]
    seconds: float
    """The time from starting the process to its exit."""
    startup: float
    """The seconds from starting the process until the weights are staged."""
    first_result: float
    peak_bytes: int
    """The sampled peak of all its processes' resident memory. Libraries that they share count for each."""

    def __str__(self) -> str:
        report = self.report
        stages = ", ".join(f"{name} {seconds:.2f}" for name, seconds in report["stages"].items())
        rate = report["pixels_per_second"]
        speed = f"{rate:,.0f} patches/s" if report["settings"].get("patches") else f"{rate / 1e6:.3f} Mpx/s"
        return (
            f"{speed} over {report['seconds']['work']:.2f} s, "
            f"start-up {self.startup:.2f} s, first result {self.first_result:.2f} s, in all {self.seconds:.2f} s, "
            f"peak {self.peak_bytes / 1e6:.0f} MB\n"
            f"    {report['device']}, {report['engine']}, {report['precision']}; seconds over all threads: {stages}"
        )


def measure(
    source: Path, output: Path, model: str, options: Sequence[str], checkout: Path | None = None
) -> Measurement:
    """Run the real command in a process of its own, writing class 0 unless the options say otherwise.

    With a `checkout`, the package in that folder runs, from there.
    """
    path = output.with_suffix(".json")
    command = [sys.executable, "-m", "gpuclassify", "classify", source, output, model, "--classes=0", "--report", path]
    with output.with_suffix(".log").open("w+") as log:
        began = time.time()
        process = subprocess.Popen([*map(str, command), *options], stdout=log, stderr=log, cwd=checkout)
        peak = 0
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(SAMPLE_SECONDS)
        seconds = time.time() - began
        if process.returncode:
            log.seek(0)
            raise click.ClickException(log.read()[-2000:])

    report = json.loads(path.read_text())
    run_began = report["ended"] - report["seconds"]["total"]
    startup = run_began + report["seconds"]["startup"] - began
    first_result = min(result.stat().st_ctime for result in output.iterdir()) - began
    return Measurement(report, seconds, startup, first_result, peak)


def resident_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            total += process.memory_info().rss
    return total
