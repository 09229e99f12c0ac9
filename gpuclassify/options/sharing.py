"""The options that say who does the work."""

from gpuclassify.options.option import Option

SHARING = (
    Option("shard", "Do part I of N, from 0. auto asks Slurm or MPI.", metavar="I/N|auto"),
    Option("dask", "Run on the workers of this Dask scheduler, or scheduler file.", metavar="ADDRESS"),
)
