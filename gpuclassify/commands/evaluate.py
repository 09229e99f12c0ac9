"""`gpuclassify evaluate`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from gpuclassify.commands.common.options import (
    ignore_option,
    is_given,
    json_option,
    label_dataset_option,
    label_map_option,
    label_suffix_option,
    verbose_option,
)
from gpuclassify.commands.common.table import table
from gpuclassify.options.command_line import Grouped, with_options
from gpuclassify.options.option import PATH
from gpuclassify.options.table import CLEANING, COVERING, ENGINE, INSTANCES, READING

_ONLY_FOR_IDS = [option for option in INSTANCES if option.name not in ("instances", "objects", "min_size")]


@click.command("evaluate", cls=Grouped, short_help="Score a model against images whose labels are known.")
@click.argument("images", type=PATH)
@click.argument("labels", type=PATH)
@click.argument("model", type=click.Path(readable=False))
@label_map_option
@ignore_option
@label_suffix_option
@label_dataset_option
@click.option("--ids", is_flag=True, help="The labels hold an id for each object: score the model's objects.")
@click.option(
    "--objects",
    metavar="CLASS",
    help="Also count this class's objects, and score how many match. With --ids, the class to split.",
)
@with_options(*CLEANING)
@json_option("the scores")
@verbose_option("Also say which engine runs, and why.")
@with_options("threshold", *_ONLY_FOR_IDS, *COVERING, *READING, *ENGINE)
def command(images: Path, labels: Path, model: str, as_json: bool, **options: Any) -> None:
    """Classify IMAGES with MODEL, and score the result against LABELS. No file is written.

    IMAGES and LABELS are folders, whose files are paired by name, or single files.

    \b
    Example:
      gpuclassify evaluate images/ labels/ sem-myelin --label-map 0=background,127=myelin,255=axon
    """
    from gpuclassify.analysis.evaluate import evaluate

    _check_usage(options)
    if options["ids"] and not is_given("min_size"):
        options["min_size"] = None  # The model has its own.
    report = evaluate(images, labels, model, **options)
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    if report["failed"]:
        raise click.exceptions.Exit(1)


def _check_usage(options: dict[str, Any]) -> None:
    """Refuse options that would be passed over."""
    if options["ids"]:
        for name, flag in ("label_map", "--label-map"), ("keep_holes", "--keep-holes"):
            if is_given(name):
                raise click.UsageError(f"{flag} is for labels of classes, and --ids for numbered objects: give one")
        return

    for option in _ONLY_FOR_IDS:
        if is_given(option.name):
            raise click.UsageError(f"{option.flag} needs --ids")
    for option in CLEANING:
        if options["objects"] is None and is_given(option.name):
            raise click.UsageError(f"{option.flag} needs --objects")


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield from _overview(report)
    if "objects" in report:
        yield from _object_section(report)
    yield from _class_section(report)
    if "regions" in report:
        yield from _section(_score_rows("Region", report["regions"]))
    yield from _confusion_section(report)
    if len(report["images"]) > 1:
        yield from _image_section(report["images"])


def _overview(report: dict[str, Any]) -> Iterator[str]:
    images = f"{len(report['images']):,}"
    left_out = sum(len(report[kind]) for kind in ("failed", "unpaired_images", "unpaired_labels"))
    if left_out:
        images += f" ({left_out:,} more left out)"
    pixels = f"{report['pixels']:,} ({report['ignored_pixels']:,} more ignored)"
    accuracy, log_loss = _scores(report, "accuracy", "log_loss")
    rows = [("Images", images), ("Pixels", pixels), ("Accuracy", accuracy)]
    if report["log_loss"] is not None:
        rows.append(("Log loss", log_loss))
    return table(rows)


def _score_rows(title: str, entries: list[dict[str, Any]]) -> list[list[str]]:
    rows = [[title, "Pixels", "Dice", "IoU", "Precision", "Recall"]]
    for entry in entries:
        scores = _scores(entry, "dice", "iou", "precision", "recall")
        rows.append([entry["name"], f"{entry['pixels']:,}", *scores])
    return rows


def _class_section(report: dict[str, Any]) -> list[str]:
    rows = _score_rows("Class", report["classes"])
    rows.append(["Mean", "", *_scores(report, "mean_dice", "mean_iou"), "", ""])
    return _section(rows)


def _confusion_section(report: dict[str, Any]) -> list[str]:
    names = [entry["name"] for entry in report["classes"]]
    rows = [["True \\ predicted", *names]]
    for name, counts in zip(names, report["confusion"], strict=True):
        rows.append([name, *(f"{count:,}" for count in counts)])
    return _section(rows)


def _object_section(report: dict[str, Any]) -> list[str]:
    titles = "True", "Predicted", "Matched", "Precision", "Recall", "F1", "Mean F1"
    subject = "Objects" if report["settings"].get("ids") else f"Objects of {report['objects']['name']}"
    rows = [[subject, *titles]]
    rows.append(["All images", *_object_cells(report["objects"])])
    if len(report["images"]) > 1:
        for image in report["images"]:
            rows.append([image["name"], *_object_cells(image["objects"])])
    return _section(rows)


def _image_section(images: list[dict[str, Any]]) -> list[str]:
    rows = [["Image", "Pixels", "Accuracy", "Mean Dice", "Log loss"]]
    for image in images:
        scores = _scores(image, "accuracy", "mean_dice", "log_loss")
        rows.append([image["name"], f"{image['pixels']:,}", *scores])
    if all(image["log_loss"] is None for image in images):
        rows = [row[:-1] for row in rows]
    return _section(rows)


def _object_cells(objects: dict[str, Any]) -> list[str]:
    counts = [f"{objects[key]:,}" for key in ("true", "predicted", "matched")]
    return counts + _scores(objects, "precision", "recall", "f1", "mean_f1")


def _scores(entry: dict[str, Any], *keys: str) -> list[str]:
    return ["-" if entry[key] is None else f"{entry[key]:.4f}" for key in keys]


def _section(rows: list[list[str]]) -> list[str]:
    """A table after a blank line, with all but its first column flush right."""
    return ["", *table(rows, right=range(1, len(rows[0])))]
