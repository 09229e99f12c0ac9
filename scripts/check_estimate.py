"""Compare what `classify --estimate` says with a real run.

    python scripts/check_estimate.py --megapixels N [--model MODEL] [--job tiffs] [--job zarr] [OPTIONS OF CLASSIFY]

`tiffs` is a folder of TIFFs into compressed TIFFs, and `zarr` a store into a store. It fails if the time or the size is
off by more than 30%. The time is from starting the real run to its exit, with the kernels compiled before.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
from file_jobs import Job, warm, write_linked_store, write_tiffs
from harness import PASS_ON, folder_option, measure, model_option

JOBS = {"tiffs": "--compress", "zarr": "--format=zarr"}
WARMING_SIDE = 128
TOLERANCE = 0.3


def estimate(source: Path, output: Path, model: str, options: Sequence[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "gpuclassify", "classify", source, output, model, "--classes=0", *options]
    result = subprocess.run([*map(str, command), "--estimate", "--json"], capture_output=True, text=True)
    if result.returncode:
        raise click.ClickException(result.stderr[-2000:])
    return json.loads(result.stdout)


def compare(name: str, source: Path, model: str, options: Sequence[str]) -> bool:
    """Print the estimate beside the real run, and return whether they agree."""
    with tempfile.TemporaryDirectory(dir=source.parent) as results:
        output = Path(results, "out")
        began = time.perf_counter()
        plan = estimate(source, output, model, options)
        predicted = plan["estimate"]
        spent = time.perf_counter() - began
        click.echo(f"{name}: {plan['pixels'] / 1e6:,.1f} Mpx on {predicted['device']}; the estimate took {spent:.1f} s")
        click.echo(f"  It says {predicted['seconds']:.0f} s of work. The real run begins.")
        run = measure(source, output, model, options)
        sizes = [Path(folder, file).stat().st_size for folder, _, files in os.walk(output) for file in files]

        # Printed before the results are removed, which can take as long as the run.
        rows = {
            "seconds": (predicted["startup_seconds"] + predicted["seconds"], run.seconds),
            "MB": (predicted["bytes"] / 1e6, sum(sizes) / 1e6),
        }
        for unit, (said, real) in rows.items():
            click.echo(f"  {unit:8} estimate {said:10.2f}, real {real:10.2f}: {said / real - 1:+.0%}")
        click.echo(f"  {'files':8} at most  {plan['files']:10}, real {len(sizes):10}")
        click.echo(f"  {'workers':8} estimate {predicted['workers']:10}, real {len(run.report['workers']):10}")
        return all(abs(said / real - 1) <= TOLERANCE for said, real in rows.values())


@click.command(help=__doc__, context_settings=PASS_ON)
@model_option
@folder_option
@click.option("--job", "names", type=click.Choice(list(JOBS)), multiple=True, default=list(JOBS), show_default=True)
@click.option("--size", default=2048, show_default=True, help="The side of each file or plane.")
@click.option("--megapixels", type=float, required=True, help="In each job: the device's Mpx/s times 60, for a minute.")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def main(
    model: str, folder: str | None, names: Sequence[str], size: int, megapixels: float, options: Sequence[str]
) -> None:
    count = math.ceil(1e6 * megapixels / size**2)
    missed = []
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        sources = {"tiffs": Path(temporary, "tiffs"), "zarr": Path(temporary, "in.zarr")}
        with ThreadPoolExecutor() as threads:
            makers = {
                "tiffs": partial(write_tiffs, sources["tiffs"], "uint8", count, size),
                "zarr": partial(write_linked_store, sources["zarr"], count, size),
            }
            making = {name: threads.submit(makers[name]) for name in names}
            kind = "flat" if "zarr" in names else "uint8"  # A 3-D model needs a volume.
            warm(Path(temporary), Job(kind, 1), model, min(size, WARMING_SIDE), options)
        for name, made in making.items():
            made.result()
            if not compare(name, sources[name], model, (JOBS[name], *options)):
                missed.append(name)
    if missed:
        raise click.ClickException(f"off by more than {TOLERANCE:.0%}: {', '.join(missed)}")


if __name__ == "__main__":
    main()
