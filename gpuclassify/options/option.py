"""One row of the table."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import click

FLAG = click.BOOL
PATH = click.Path(path_type=Path, readable=False)


class _Size(click.ParamType):
    """One to three lengths in pixels. Python may give a number or a sequence."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, ...]:
        text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        sides = [side.strip() for side in re.split("[xX\N{MULTIPLICATION SIGN}]", text)]
        if len(sides) > 3 or not all(re.fullmatch("[0-9]{1,18}", side) and int(side) for side in sides):
            self.fail(f"{text!r} is not N, YxX or ZxYxX, in whole numbers from 1.", param, ctx)
        return tuple(map(int, sides))

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "N|YxX|ZxYxX"


SIZE = _Size()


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
