"""Train a patch classifier on a folder of images and a folder of labels, with PyTorch. See docs/training.md."""

import math
from pathlib import Path
from typing import Any

import click

from gpuclassify.commands.common.messages import show_messages
from gpuclassify.commands.train import command, train
from gpuclassify.errors import GpuClassifyError

SHARED = "images labels output class_names label_map ignore label_suffix hold_out rate zoom augment seed overwrite"
FIXED = {"network": "patch", "working_size": "off"}


@click.command(params=[p for p in command.params if p.name in SHARED.split()], context_settings={"show_default": True})
@click.option("--steps", default=10000, type=click.IntRange(1), help="Training steps.")
@click.option("--seconds", default=math.inf, type=click.FloatRange(1), help="Fit the schedule into this time.")
@click.option("--batch", default=32, type=click.IntRange(1), help="Crops in a step.")
def main(images: Path, labels: Path, output: Path, **options: Any) -> None:
    """Train on IMAGES and LABELS, whose files are paired by name, and write the model to OUTPUT."""
    defaults = command.make_context("train", [], resilient_parsing=True).params
    try:
        with show_messages():
            train(images, labels, output, defaults | FIXED | options, is_lenient=True)
    except GpuClassifyError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
