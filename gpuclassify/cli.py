"""The `gpuclassify` command. Each subcommand is a module of `gpuclassify.commands`."""

import importlib
import os
import sys
import threading
from functools import partial
from typing import Any

import click

from gpuclassify import __version__
from gpuclassify.commands.common.signals import interrupt_on_sigterm
from gpuclassify.commands.common.streams import guarded_streams, harmless, show_messages
from gpuclassify.errors import GpuClassifyError, UsageError, system_cause
from gpuclassify.options.advice import flags_lacking, without_advice

COMMANDS = (
    "classify",
    "demo",
    "train",
    "evaluate",
    "measure",
    "inspect",
    "convert",
    "merge-reports",
    "bench",
    "doctor",
)


class Commands(click.Group):
    """Loads a subcommand only when it is asked for, and prints user errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"gpuclassify.commands.{cmd_name.replace('-', '_')}").command

    def main(self, *arguments: Any, **options: Any) -> Any:
        with guarded_streams() as owns_process:
            try:
                return super().main(*arguments, **options)
            except SystemExit as ending:
                has_workers = any(thread.name == "gpuclassify-worker" for thread in threading.enumerate())
                if owns_process and ending.code and has_workers:
                    sys.stderr.flush()
                    os._exit(1)  # A thread that is stuck in a library would hang or abort Python's own shutdown.
                raise

    def invoke(self, ctx: click.Context) -> Any:
        words = list(ctx.args)
        reword = partial(self._for_subcommand, ctx)
        try:
            with show_messages(reword), interrupt_on_sigterm():
                return super().invoke(ctx)
        except click.MissingParameter as error:
            if error.ctx and isinstance(error.param, click.Argument):
                raise click.UsageError(_too_few(error.ctx, words), error.ctx) from None
            raise
        except UsageError as error:
            raise click.UsageError(harmless(reword(str(error)))) from None
        except GpuClassifyError as error:
            raise click.ClickException(harmless(reword(str(error)))) from None
        except Exception as error:
            if cause := system_cause(error):
                raise click.ClickException(cause) from None
            raise

    def _for_subcommand(self, ctx: click.Context, message: str) -> str:
        """A message without advice that the subcommand at work has no option for."""
        command = self.get_command(ctx, str(ctx.invoked_subcommand))
        flags = [flag for param in command.params for flag in param.opts] if command else []
        return without_advice(message, flags_lacking(flags))


def _too_few(ctx: click.Context, words: list[str]) -> str:
    """The message for too few arguments. It names them all, since nobody can tell which was left out.

    Where the first argument takes several values, Click would always blame that one.
    """
    arguments = [param for param in ctx.command.params if isinstance(param, click.Argument)]
    values, _, _ = ctx.command.make_parser(ctx).parse_args(words)

    given = 0
    for argument in arguments:
        value = values.get(str(argument.name))
        if isinstance(value, tuple):
            given += len(value)
        elif isinstance(value, str):
            given += 1

    needed = " ".join(argument.make_metavar(ctx) for argument in arguments)
    noun = "argument" if given == 1 else "arguments"
    return f"{ctx.info_name} needs {needed}, but got {given} {noun}"


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="gpuclassify")
def main() -> None:
    """Run a neural network over microscopy images of any size, on a GPU if there is one.

    \b
    Example:
      gpuclassify classify micrographs/ results/ sem-myelin
    """
