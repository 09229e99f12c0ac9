"""`gpuclassify bench`."""

import json
import math
from pathlib import Path

import click

from gpuclassify.commands.common.bench_display import draw, lines, require_plotting
from gpuclassify.commands.common.options import json_option
from gpuclassify.options.command_line import with_options
from gpuclassify.options.option import SIZE
from gpuclassify.options.table import ENGINE


@click.command("bench", short_help="Check each engine against the reference, then time it.")
@click.argument("model", type=click.Path(readable=False))
@click.option(
    "--size",
    type=SIZE,
    help="The size of the test image.  [default: the model's window; else 1024, or less on a CPU]",
)
@json_option("the results")
@click.option("--gemm", is_flag=True, help="Also time the model's matrices as looped, multi-stream and batched cuBLAS.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the results, as PNG, SVG or PDF.")
@with_options("head", *ENGINE)
def command(
    model: str,
    size: tuple[int, ...] | None,
    as_json: bool,
    gemm: bool,
    plot: Path | None,
    head: str | None,
    **choices: str,
) -> None:
    """Check each engine that can run MODEL against the float64 reference, then time it.

    The image goes through the network once, without halos or overlap. A network on blended windows takes a
    batch of them. On a GPU, times are those of the kernels. The exit status is 1 if an fp32 engine is inaccurate.

    \b
    Example:
      gpuclassify bench sem-myelin --size 2048
    """
    from gpuclassify.diagnostics.benchmark import MAX_PIXELS, benchmark
    from gpuclassify.engines.base.interface import EngineOptions
    from gpuclassify.model.load import load_model

    if size and math.prod(size * (2 if len(size) == 1 else 1)) > MAX_PIXELS:
        raise click.BadParameter(f"it may have at most {MAX_PIXELS:,} pixels", param_hint="--size")
    if plot:
        require_plotting(plot)
    facts = {"model": model, **benchmark(load_model(model, head), EngineOptions(**choices), size, gemm)}
    click.echo(json.dumps(facts, indent=2) if as_json else "\n".join(lines(facts)))
    if not facts["results"]:
        raise click.ClickException(f"{model}: no engine that these options allow can run it")
    if plot:
        draw(facts, plot)
    if any(result["precision"] == "fp32" and not result["accurate"] for result in facts["results"]):
        raise click.ClickException(f"{model}: an fp32 engine differs from the reference by more than its bound")
