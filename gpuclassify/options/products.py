"""The options that say what to make of each image."""

import click

from gpuclassify.options.option import FLAG, PATH, SIZE, Option, choice
from gpuclassify.options.scaling import SCALING

PRODUCTS = (
    Option(
        "classes",
        "Whose probabilities to write: `all`, or numbers or names with commas between. "
        "[default: class 0 of two, or class 1 of an image model's one sigmoid, else all]",
        metavar="LIST",
    ),
    Option(
        "dtype",
        "How probabilities are stored. Integers are round(p x their top). [default: uint8]",
        click.Choice(("uint8", "uint16", "float32")),
    ),
    Option("labels", "Also write each pixel's most probable class. --threshold implies it.", FLAG),
    Option(
        "threshold",
        "For two classes: label a pixel 1 where class 1 has at least this probability. For sigmoids: each one's.",
        click.FloatRange(0, 1),
        "P",
    ),
    Option("top_k", "Also write the K most probable classes, and their probabilities.", click.IntRange(1), "K"),
    Option("sample", "Also write labels drawn at random from the probabilities.", click.IntRange(0), "SEED"),
    Option("overlay", "Also draw the labels in colour over the image, as a PNG.", FLAG),
    Option("no_probabilities", "Write only the labels and the like.", FLAG),
)

COVERING = (
    *SCALING,
    Option(
        "pixel_size",
        "In micrometres, as N, YxX or ZxYxX, or a CSV table of names and sizes. [default: the input's]",
        metavar="SIZE|TABLE",
    ),
    Option(
        "rescale",
        "Resample for the network, and the results back. auto goes to the model's pixel size, if it has one.",
        metavar="auto|off|FACTOR",
        default="auto",
    ),
    choice("border", ("mirror", "valid"), "mirror keeps the image's size; valid keeps the pixels with a whole window."),
    Option(
        "symmetries",
        "Average over the image's 4 rotations, 8 symmetries or all flips, in as many times the time. "
        "[default: the model's own, else 1]",
        click.Choice((1, 4, 8, "flips")),
    ),
    Option("region", "Classify only this part. Ends are exclusive.", metavar="[Z0:Z1,]Y0:Y1,X0:X1"),
    Option("mask", "An image of the inputs' size. Where it is 0, so are the results.", PATH),
    Option("mask_dataset", "The array to read in a --mask file with several.", metavar="NAME"),
    Option("stride", "For a patch model: classify every Nth pixel along each axis.", click.IntRange(1, 2**20), "N", 1),
    choice(
        "activation",
        ("auto", "softmax", "sigmoid", "none"),
        "What turns the network's values into probabilities. auto adds softmax, or sigmoid for one channel, "
        "unless it ends in one. none writes its own values.",
    ),
    Option("window", "What a global network sees at once: its training patches' size. [default: the model's]", SIZE),
    Option(
        "overlap", "The share of a window that the next one repeats. [default: 0.5]", click.FloatRange(0, 0.95), "P"
    ),
    Option("folds", "Those of an nnU-Net to average, with commas between. [default: all]", metavar="LIST"),
    Option("tile", "Work in tiles of at most this size. [default: sized to memory]", SIZE),
)
