"""The options that say what to read: `recursive`, and the fields of `images.source.ReadOptions`."""

import click

from gpuclassify.commands.common.engine_options import Command, with_options

_OPTIONS = (
    click.option("--recursive", is_flag=True, help="Also take the images in subfolders, under the same subfolders."),
    click.option("--dataset", metavar="NAME", help="The array to read in an HDF5 file or Zarr group with several."),
    click.option(
        "--series", type=click.IntRange(min=0), metavar="N", help="The image to read in a TIFF with several, from 0."
    ),
    click.option(
        "--channel",
        metavar="LIST",
        help="The channel to classify: a number from 0, or a name such as `green`. "
        "Several, with commas between, for a model that takes several.",
    ),
    click.option(
        "--axes",
        metavar="LETTERS",
        help="The stored axes, such as ZYX or YXC, where the file does not name them or names them wrongly.",
    ),
    click.option("--invert", is_flag=True, help="Swap dark and bright before normalising."),
)


def read_options(command: Command) -> Command:
    """Add the options to a command."""
    return with_options(command, _OPTIONS)
