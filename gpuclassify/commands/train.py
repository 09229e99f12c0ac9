"""`gpuclassify train`."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from gpuclassify.commands.common.options import (
    ignore_option,
    label_dataset_option,
    label_map_option,
    label_suffix_option,
)
from gpuclassify.commands.common.signals import stop_on_signals
from gpuclassify.commands.common.table import table
from gpuclassify.errors import printable, require
from gpuclassify.options.command_line import Grouped, with_options
from gpuclassify.options.option import PATH
from gpuclassify.options.table import READING, TABLE
from gpuclassify.storage.outputs import output_folder

log = logging.getLogger(__name__)

FEW_STEPS = 100
"""A training whose time is over after fewer steps than this gets a notice."""

MAX_LEVELS = 6
MAX_WIDTH = 512
_DEVICE = replace(TABLE["device"], help="auto takes a GPU if PyTorch finds one.", metavar="[auto|cpu|cuda|cuda:N]")


def _widths(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    widths = tuple(int(part) if re.fullmatch(" *[0-9]{1,9} *", part) else 0 for part in text.split(","))
    if not 2 <= len(widths) <= MAX_LEVELS or not 0 < min(widths) <= max(widths) <= MAX_WIDTH:
        raise click.BadParameter(f"{text!r} is not 2 to {MAX_LEVELS} numbers from 1 to {MAX_WIDTH}, as in 16,32,64.")
    return widths


@click.command("train", cls=Grouped, short_help="Train a model on images and their labels.")
@click.argument("images", type=PATH)
@click.argument("labels", type=PATH)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--class-names", required=True, metavar="A,B,...", help="The classes, in order.")
@label_map_option
@ignore_option
@click.option(
    "--instances",
    is_flag=True,
    help="Label values are objects' ids. The classes are then background, inside and boundary, or the last two.",
)
@label_suffix_option
@label_dataset_option
@click.option("--hold-out", multiple=True, metavar="PATTERN", help="Images to validate on, such as 'rat4*'.")
@click.option(
    "--seconds", type=click.FloatRange(1), metavar="S", help="Train for this long. [default: 120, without --steps]"
)
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Train for at most this many steps.")
@click.option(
    "--network", type=click.Choice(("unet", "patch")), default="unet", show_default=True, help="What to train."
)
@click.option(
    "--dimensions", type=click.Choice((2, 3)), default=2, show_default=True, help="3 trains a U-Net on volumes."
)
@click.option(
    "--working-size",
    default="auto",
    show_default=True,
    metavar="auto|off|SIZE",
    help="The micrometres a pixel that the model works at. auto is the median of the images', where they are known.",
)
@click.option("--widths", callback=_widths, metavar="LIST", help="The U-Net's channels at each level, as in 16,32,64.")
@click.option(
    "--batch", type=click.IntRange(1), metavar="N", help="The batch size. [default: chosen for the device and time]"
)
@click.option(
    "--rate",
    metavar="RATE",
    default=4e-3,
    show_default=True,
    type=click.FloatRange(0, 1, min_open=True),
    help="Peak learning rate.",
)
@click.option(
    "--zoom",
    metavar="FACTOR",
    default=1.5,
    show_default=True,
    type=click.FloatRange(1, 8),
    help="Scale crops by up to this factor.",
)
@click.option(
    "--augment",
    metavar="STRENGTH",
    default=1.0,
    show_default=True,
    type=click.FloatRange(0, 4),
    help="Strength of the augmentation.",
)
@click.option("--seed", default=0, type=click.IntRange(0, 2**32), metavar="N", help="The random seed.")
@click.option("--overwrite", is_flag=True, help="Replace OUTPUT if it exists.")
@with_options(*READING, "pixel_size", _DEVICE)
def command(images: Path, labels: Path, output: Path, **options: Any) -> None:
    """Train on IMAGES and LABELS, and write the model to OUTPUT. It needs PyTorch.

    IMAGES and LABELS are folders, whose files are paired by name, or single files. Ctrl-C saves the model as it is.

    \b
    Example:
      gpuclassify train images/ labels/ mine.h5 --class-names background,myelin,axon --hold-out 'rat4*'
    """
    require("torch", "train", "Training")
    from gpuclassify.training.run import Training

    with output_folder(output.parent):
        training = Training(images, labels, output, options)
        with stop_on_signals() as check:
            model, path, is_whole = training.run(check)
    click.echo(printable(str(path)))
    steps = int(model.provenance["steps taken"])
    if not is_whole:
        log.warning("Stopped early. The model is saved as it was after %d steps.", steps)
        raise click.Abort
    if steps < min(FEW_STEPS, options["steps"] or FEW_STEPS):
        advice = "Give more --seconds, or on cores that others use too, set OMP_NUM_THREADS=1"
        log.warning("the time was over after %d steps, so the model has learnt little. %s", steps, advice)
    if scores := training.score(model):
        values = [("Held-out accuracy", scores["accuracy"])]
        values += [(f"Dice of {entry['name']}", entry["dice"]) for entry in scores["classes"]]
        if objects := scores["objects"]:
            values += [("F1 of objects", objects["f1"]), ("Mean F1, at overlaps of 0.5 to 0.95", objects["mean_f1"])]
        rows = [(name, "-" if value is None else f"{value:.4f}") for name, value in values]
        for line in table(rows):
            log.info("%s", line)
    else:
        log.info("No labelled image was held out, so there is no score: see --hold-out.")
