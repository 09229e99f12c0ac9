"""The options that say who does the work."""

import click

from gpuclassify.options.option import Option

SHARING = (
    Option("workers", "Processes for each device. auto takes as many as keep it busy.", None, "N|auto", "auto"),
    Option("memory", "The host's memory for all workers of a device together.", click.FloatRange(0.5, 1e6), "GB", 4),
    Option("shard", "Do part I of N, from 0. auto asks Slurm or MPI.", metavar="I/N|auto"),
    Option("dask", "Run on the workers of this Dask scheduler, or scheduler file.", metavar="ADDRESS"),
)
