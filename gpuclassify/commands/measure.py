"""`gpuclassify measure`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from gpuclassify.commands.common.options import is_given, json_option, label_suffix_option
from gpuclassify.commands.common.table import table
from gpuclassify.errors import printable
from gpuclassify.options.command_line import with_options
from gpuclassify.options.option import PATH
from gpuclassify.options.table import CLEANING

_COLUMNS = {
    "Objects": "count",
    "Density": "density",
    "Diameter": "median_diameter",
    "g-ratio": "median_g_ratio",
    "Sheath": "median_sheath_thickness",
    "At edge": "touching_edge",
    "No sheath": "without_sheath",
    "Too small": "dropped",
    "Holes filled": "holes_filled",
}


@click.command("measure", short_help="Count and measure the objects in label images.")
@click.argument("labels", type=PATH, nargs=-1, required=True)
@click.argument("output", type=PATH, metavar="OUT.csv")
@click.option(
    "--objects",
    metavar="CLASS",
    help="The class to measure: a name, or its pixels' value. Several, with commas between, count as one.",
)
@click.option("--ids", is_flag=True, help="Each value but 0 is one object. `classify --instances` implies it.")
@click.option("--sheath", metavar="CLASS", help="The class around each object, for its g-ratio and thickness.")
@with_options(*CLEANING, "pixel_size")
@click.option("--mask", type=PATH, help="Measure only where this image is not 0. A mask of `classify` also applies.")
@with_options("mask_dataset")
@click.option("--look-in", type=PATH, multiple=True, metavar="FOLDER", help="Where to find the mask of `classify`.")
@click.option("--planes", is_flag=True, help="Measure each plane of a volume by itself.")
@click.option("--shape", is_flag=True, help="Add the perimeter, eccentricity, solidity, and major and minor axis.")
@click.option("--intensity", type=PATH, metavar="IMAGES", help="Add statistics of each channel of these images.")
@click.option("--intensity-dataset", metavar="NAME", help="The images' array in an HDF5 or Zarr file.")
@label_suffix_option
@click.option("--outlines", is_flag=True, help="Also write the objects' outlines for QuPath, as NAME_objects.geojson.")
@click.option("--numbers", is_flag=True, help="Also write each pixel's object number, as NAME_objects.tif.")
@click.option("--picture", is_flag=True, help="Also draw the objects with their numbers, as NAME_objects.png.")
@json_option("the summary")
@click.option("--overwrite", is_flag=True, help="Replace an existing table, and its images.")
@with_options("recursive", "stack", "dataset", "series", "axes")
def command(labels: tuple[Path, ...], output: Path, as_json: bool, **options: Any) -> None:
    """Write a row for each object in LABELS to OUT.csv, and print a summary of each image.

    LABELS are label images or folders of them, such as the results of `classify --labels` or `--instances`.

    \b
    Examples:
      gpuclassify measure results/ axons.csv --objects axon --sheath myelin
      gpuclassify measure results/ cells.csv --intensity images/ --shape --outlines
    """
    from gpuclassify.analysis.measure import MeasureOptions, measure

    if options["ids"] and options["objects"] is not None:
        raise click.UsageError("give --objects for a class, or --ids for numbered objects, but not both")
    for option, needed in ("sheath", "objects"), ("intensity_dataset", "intensity"):
        if options[option] is not None and options[needed] is None:
            raise click.UsageError(f"--{option.replace('_', '-')} needs --{needed}")

    min_size_of_ids = options["min_size"] if is_given("min_size") else 0
    report = measure(labels, output, MeasureOptions(min_size_of_ids=min_size_of_ids, **options))
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    if report["failed"]:
        raise click.exceptions.Exit(1)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    images = report["images"]
    columns = {title: key for title, key in _COLUMNS.items() if key in images[0]}
    rows = [["Image", "Unit", *columns]]
    for image in images:
        cells = [_cell(image, key) for key in columns.values()]
        rows.append([image["name"], image["unit"], *cells])
    yield from table(rows, right=range(2, len(columns) + 2))

    count = sum(image["count"] for image in images)
    noun = "row" if count == 1 else "rows"
    yield f"\nSizes are medians of whole objects. Wrote {count:,} {noun} to {printable(report['table'])}"


def _cell(image: dict[str, Any], key: str) -> str:
    value = image[key]
    if value is None:
        return "-"
    if key == "density":
        return _density(image)
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _density(image: dict[str, Any]) -> str:
    """Objects in a square or cubic millimetre, or in a million pixels where their size is unknown."""
    if image["pixel_size"]:
        unit = f"mm{image['dimensions']}"
        density = image["density"] * 1000 ** image["dimensions"]
    else:
        unit = "Mpixel"
        density = image["density"] * 1e6
    return f"{density:,.0f}/{unit}" if density >= 100 else f"{density:.3g}/{unit}"
