"""The options that say what to make of each image."""

import click

from gpuclassify.commands.common.engine_options import Command, with_options

border_option = click.option(
    "--border",
    type=click.Choice(["mirror", "valid"]),
    default="mirror",
    show_default=True,
    help="mirror keeps the image's size; valid keeps only pixels with a whole window.",
)
normalize_option = click.option(
    "--normalize",
    metavar="percentile|none|LO:HI",
    help="How each plane is scaled to 0..1. [default: the model's own, else percentile]",
)
threshold_option = click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="For two classes: label a pixel 1 where class 1 has at least this probability.",
)
symmetries_option = click.option(
    "--symmetries",
    type=click.Choice([1, 4, 8]),
    default=1,
    show_default=True,
    help="Average over the image's 4 rotations, or all 8 symmetries, in 4 or 8 times the time.",
)
_OPTIONS = (
    click.option(
        "--classes",
        metavar="LIST",
        help="Whose probabilities to write: `all`, or numbers or names with commas between. "
        "[default: class 0 of two, else all]",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["uint8", "uint16", "float32"]),
        default="uint8",
        show_default=True,
        help="How probabilities are stored. Integers are round(p x the type's maximum).",
    ),
    click.option("--labels", is_flag=True, help="Also write each pixel's most probable class. --threshold implies it."),
    threshold_option,
    click.option(
        "--top-k",
        type=click.IntRange(min=1),
        metavar="K",
        help="Also write the K most probable classes, and their probabilities.",
    ),
    click.option(
        "--sample",
        type=click.IntRange(min=0),
        metavar="SEED",
        help="Also write labels drawn at random from the probabilities.",
    ),
    click.option("--overlay", is_flag=True, help="Also draw the labels in colour over the image, as a PNG."),
    symmetries_option,
)


def product_options(command: Command) -> Command:
    """Add the options that are the fields of `pipeline.products.Products`."""
    return with_options(command, _OPTIONS)
