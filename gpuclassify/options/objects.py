"""The options that say which components of a class count as objects."""

import click

from gpuclassify.options.option import FLAG, Option

CLEANING = (
    Option("min_size", "Drop objects of fewer pixels, after their holes are filled.", click.IntRange(0), "PIXELS", 16),
    Option("keep_holes", "Do not fill the holes in objects.", FLAG),
)
