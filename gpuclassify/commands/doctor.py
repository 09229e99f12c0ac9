"""`gpuclassify doctor`."""

import click

from gpuclassify.commands.common.table import table


@click.command("doctor", short_help="Show what this machine can run, and how to fix what it cannot.")
def command() -> None:
    """Show the GPUs, drivers, compilers and optional parts found, why one is unusable, and how to fix that.

    Each driver is tried on each GPU, with a small model. Having no GPU is not an error.

    \b
    Example:
      gpuclassify doctor
    """
    from gpuclassify.diagnostics.doctor import diagnose

    click.echo("\n".join(table(list(diagnose()))))
