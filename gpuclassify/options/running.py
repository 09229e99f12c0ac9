"""The options that say how a run's files are written."""

import click

from gpuclassify.options.option import FLAG, PATH, SIZE, Option, choice

FORMATS = {"tif": "tiff", "png": "png", "h5": "hdf5", "zarr": "zarr", "ome-tiff": "ome_tiff", "mrc": "mrc"}
"""The formats of results, the default first, each with its module in `images.writers`."""

DEFAULT_NAME = "{stem}_classified"

FILES = (
    Option("format", "Of the results. [default: tif]", click.Choice(list(FORMATS))),
    Option(
        "name",
        "The result's name inside OUTPUT, where {stem} is the input's without its suffix. A suffix sets the format. "
        "Labels and the like add to it, as in NAME_labels.tif.",
        click.STRING,
        "TEMPLATE",
        DEFAULT_NAME,
    ),
    Option("overwrite", "Replace existing results. Without it, finished ones are skipped.", FLAG),
    Option("report", "Write the timing report as JSON. {shard} in the name becomes I.", PATH),
)

PACKING = (
    Option("compress", "Compress TIFF and HDF5, without loss.", FLAG),
    Option("chunks", "The chunks of Zarr and HDF5, or the tiles of OME-TIFF, in powers of two.", SIZE),
    choice("zarr_version", (2, 3), "3 is OME-Zarr 0.5, in far fewer files."),
)
