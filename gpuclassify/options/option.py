"""One row of the table."""

from pathlib import Path
from typing import Any, NamedTuple

import click

FLAG = click.BOOL
PATH = click.Path(path_type=Path, readable=False)


class Option(NamedTuple):
    name: str
    """As Python spells it."""
    help: str
    kind: click.ParamType | None = None
    """None for text, or in Python a list, that the option's own code reads."""
    metavar: str | None = None
    default: Any = None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


def choice(name: str, choices: tuple[Any, ...], help: str) -> Option:
    """The first choice is the default."""
    return Option(name, help, click.Choice(choices), default=choices[0])
