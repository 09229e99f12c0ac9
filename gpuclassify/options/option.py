"""What the table says of one option, and the types that options have."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, get_args, get_origin

import click
from click.shell_completion import CompletionItem


class NumpyArray(Protocol):
    """A NumPy array. To import NumPy here would slow `--help` down."""

    def tolist(self) -> Any: ...


class DataType(Protocol):
    """A NumPy dtype."""

    @property
    def itemsize(self) -> int: ...


Name: TypeAlias = str | os.PathLike[str]
Size: TypeAlias = int | str | Sequence[int] | NumpyArray
Numbers: TypeAlias = Sequence[float] | NumpyArray
Listed: TypeAlias = int | str | Sequence[int | str] | NumpyArray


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


class _Window(_Size):
    """A size, or the word for all of the image."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return WHOLE if str(value) == WHOLE else super().convert(value, param, ctx)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"{super().get_metavar(param, ctx)}|{WHOLE}"


class _Device(click.ParamType):
    name = "device"
    choices = ("auto", "cpu", "cuda", "all")

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value not in self.choices and not re.fullmatch(r"cuda:[0-9]{1,4}", value):
            self.fail(f"{value!r} is not one of {', '.join(self.choices)} or cuda:N.", param, ctx)
        return value

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(device) for device in self.choices if device.startswith(incomplete)]


FLAG = click.BOOL
PATH = click.Path(path_type=Path, readable=False)
SIZE = _Size()
WINDOW = _Window()
WHOLE = "whole"
DEVICE = _Device()


class Recorded(Enum):
    """How an option shows in a result's record, by which a later run knows finished work."""

    ALWAYS = auto()
    """Under its name. This is for the options of the first release alone."""
    UNLESS_DEFAULT = auto()
    """Under its name, if it is not the default. So a new option disowns no finished work."""
    BY_OUTPUT = auto()
    """By those products or formats whose files depend on it."""
    INDIRECTLY = auto()
    """In a fingerprint, or in another option's value."""
    NEVER = auto()
    """It changes no pixel."""


@dataclass(frozen=True)
class Option:
    help: str
    recorded: Recorded
    kind: click.ParamType | None = None
    """None for a `bool` or a `Literal`, whose type says it, and for text that the option's own code reads."""
    metavar: str | None = None
    default: Any = None
    name: str = ""
    """As Python spells it."""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def declared(self, name: str, python_type: Any) -> "Option":
        """The option under this name, with what follows from its Python type."""
        alternatives = get_args(python_type)
        choices = [get_args(type_) for type_ in alternatives if get_origin(type_) is Literal]
        if bool in alternatives:
            return replace(self, name=name, kind=FLAG, default=False)
        return replace(self, name=name, kind=click.Choice(choices[0]) if choices else self.kind)
