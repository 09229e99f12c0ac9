"""The table's options on the command line."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from gpuclassify.options.option import FLAG, Option
from gpuclassify.options.table import GROUPS, TABLE

T = TypeVar("T")


class Grouped(click.Command):
    """A command whose help lists the table's options in titled groups, after its own."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        rows = {option.name: row for option in options if (row := option.get_help_record(ctx))}
        titled = {}
        for title, group in GROUPS.items():
            titled[title] = [rows.pop(option.name) for option in group if option.name in rows]

        for title, section in {"Options": list(rows.values()), **titled}.items():
            if section:
                with formatter.section(title):
                    formatter.write_dl(section)


def with_options(*wanted: str | Option) -> Callable[[T], T]:
    """Adds these options to a command."""

    def add(command: Any) -> Any:
        for name_or_option in reversed(wanted):
            option = TABLE[name_or_option] if isinstance(name_or_option, str) else name_or_option
            details: dict[str, Any] = {"is_flag": True}
            if option.kind is not FLAG:
                details = {
                    "type": option.kind,
                    "metavar": option.metavar,
                    "default": option.default,
                    "show_default": True,
                }
            command = click.option(option.flag, help=option.help, **details)(command)
        return command

    return add
