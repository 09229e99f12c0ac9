"""The whole table, and the two ways into it."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

import click

from gpuclassify.errors import UsageError
from gpuclassify.options.engine import ENGINE
from gpuclassify.options.option import FLAG, PATH, SIZE, Option
from gpuclassify.options.products import COVERING, PRODUCTS
from gpuclassify.options.reading import READING
from gpuclassify.options.running import FILES, PACKING
from gpuclassify.options.sharing import SHARING

T = TypeVar("T")

GROUPS = {
    "What to make": PRODUCTS,
    "Files": (*FILES, *PACKING),
    "What to read": READING,
    "How the network sees the image": COVERING,
    "Where it runs": ENGINE,
    "Sharing the work": SHARING,
}
TABLE = {option.name: option for group in GROUPS.values() for option in group}


class Grouped(click.Command):
    """A command whose help lists the table's options in titled groups, after its own."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        rows = {option.name: row for option in options if (row := option.get_help_record(ctx))}
        titled = {title: [rows.pop(o.name) for o in group if o.name in rows] for title, group in GROUPS.items()}
        for title, section in {"Options": list(rows.values()), **titled}.items():
            if section:
                with formatter.section(title):
                    formatter.write_dl(section)


def with_options(*wanted: str | Option) -> Callable[[T], T]:
    """Adds these options to a command."""

    def add(command: Any) -> Any:
        for option in reversed([TABLE[each] if isinstance(each, str) else each for each in wanted]):
            value: dict[str, Any] = {"type": option.kind, "metavar": option.metavar, "default": option.default}
            details = {"is_flag": True} if option.kind is FLAG else value | {"show_default": True}
            command = click.option(option.flag, help=option.help, **details)(command)
        return command

    return add


class Options:
    """Keyword options, checked and taken out one by one, so that a misspelt one is left over."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._left, self._known = dict(given), list[str]()

    def take(self, name: str) -> Any:
        """None stands for the default. Values pass the command line's own checks."""
        option, value = TABLE[name], self._left.pop(name, None)
        self._known.append(name)
        if option.kind is FLAG:
            return bool(value)
        if value is None or option.kind is None:
            return option.default if value is None else value
        try:
            return option.kind(value if option.kind in (PATH, SIZE) else str(value))
        except click.BadParameter as error:
            raise UsageError(f"{option.flag} {error.message.rstrip('.')}") from None

    def group(self, kind: Any) -> Any:
        """A dataclass whose fields are options."""
        return kind(**{field.name: self.take(field.name) for field in fields(kind)})

    def refuse_others(self) -> None:
        if self._left:
            raise UsageError(f"unknown option {', '.join(self._left)}: the options are {', '.join(self._known)}")
