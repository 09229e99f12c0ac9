"""The options that say what to make of each image."""

import click

from gpuclassify.options.option import FLAG, PATH, Option, choice

PRODUCTS = (
    Option(
        "classes",
        "Whose probabilities to write: `all`, or numbers or names with commas between. "
        "[default: class 0 of two, else all]",
        metavar="LIST",
    ),
    choice("dtype", ("uint8", "uint16", "float32"), "How probabilities are stored. Integers are round(p x their top)."),
    Option("labels", "Also write each pixel's most probable class. --threshold implies it.", FLAG),
    Option(
        "threshold",
        "For two classes: label a pixel 1 where class 1 has at least this probability.",
        click.FloatRange(0, 1),
        "P",
    ),
    Option("top_k", "Also write the K most probable classes, and their probabilities.", click.IntRange(1), "K"),
    Option("sample", "Also write labels drawn at random from the probabilities.", click.IntRange(0), "SEED"),
    Option("overlay", "Also draw the labels in colour over the image, as a PNG.", FLAG),
)

COVERING = (
    Option(
        "normalize",
        "How each plane is scaled to 0..1. [default: the model's own, else percentile]",
        metavar="percentile|none|LO:HI",
    ),
    choice("border", ("mirror", "valid"), "mirror keeps the image's size; valid keeps the pixels with a whole window."),
    choice("symmetries", (1, 4, 8), "Average over the image's 4 rotations or 8 symmetries, in 4 or 8 times the time."),
    Option("region", "Classify only this part. Ends are exclusive.", metavar="[Z0:Z1,]Y0:Y1,X0:X1"),
    Option("mask", "An image of the inputs' size. Where it is 0, so are the results.", PATH),
    Option("tile", "Work in tiles of at most N x N. [default: sized to memory]", click.IntRange(1), "N"),
)
