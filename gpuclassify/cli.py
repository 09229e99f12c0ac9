"""The `gpuclassify` command. Each subcommand is a module of `gpuclassify.commands`."""

import importlib
from typing import Any

import click

from gpuclassify import __version__
from gpuclassify.commands.common.messages import harmless, show_messages
from gpuclassify.errors import GpuClassifyError, UsageError

COMMANDS = ("classify", "demo", "evaluate", "inspect", "convert", "merge-reports", "bench", "doctor")


class Commands(click.Group):
    """Loads a subcommand only when it is asked for, and prints user errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"gpuclassify.commands.{cmd_name.replace('-', '_')}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with show_messages():
                return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(harmless(str(error))) from None
        except GpuClassifyError as error:
            raise click.ClickException(harmless(str(error))) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="gpuclassify")
def main() -> None:
    """Run a patch classifier over every pixel of microscopy images, on a GPU if there is one.

    \b
    Example:
      gpuclassify classify micrographs/ results/ sem-myelin
    """
