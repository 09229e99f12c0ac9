"""The options that say what to read: `recursive`, and the fields of `ReadOptions`."""

import click

from gpuclassify.options.option import FLAG, Option

READING = (
    Option("recursive", "Also take the images in subfolders, under the same subfolders.", FLAG),
    Option("stack", "Take a folder of slices as one volume, under the folder's name.", FLAG),
    Option("dataset", "The array to read in an HDF5 or MATLAB file or a store with several.", metavar="NAME"),
    Option("series", "The image to read in a file with several, from 0.", click.IntRange(0), "N"),
    Option(
        "channel",
        "The channel to classify: a number from 0, or a name such as `green`. "
        "Several, with commas between, for a model that takes several.",
        metavar="LIST",
    ),
    Option(
        "axes",
        "The stored axes, such as ZYX or YXC, where the file does not name them or names them wrongly.",
        metavar="LETTERS",
    ),
    Option("invert", "Swap dark and bright before normalising.", FLAG),
)
