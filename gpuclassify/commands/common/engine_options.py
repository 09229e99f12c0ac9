"""Options that several commands share."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

Command = TypeVar("Command", bound=Callable[..., Any])


class _Device(click.ParamType):
    name = "device"

    def __init__(self, choices: tuple[str, ...]) -> None:
        self.choices = choices

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value not in self.choices and not re.fullmatch(r"cuda:[0-9]{1,4}", value):
            self.fail(f"{value!r} is not one of {', '.join(self.choices)} or cuda:N.", param, ctx)
        return value

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(choice) for choice in self.choices if choice.startswith(incomplete)]


def with_options(command: Command, options: Sequence[Callable[[Command], Command]]) -> Command:
    """The help lists them in this order."""
    for option in reversed(options):
        command = option(command)
    return command


def _choice(name: str, others: tuple[str, ...], help: str) -> Callable[[Command], Command]:
    return click.option(name, type=click.Choice(("auto", *others)), default="auto", help=help)


def engine_options(several_gpus: bool = False) -> Callable[[Command], Command]:
    """Adds the parameters `device`, `engine`, `precision` and `driver`, which make an `EngineOptions`."""
    devices = ("auto", "cpu", "cuda", "all") if several_gpus else ("auto", "cpu", "cuda")
    device_help = "Where to run. auto takes a GPU if there is one, and says why not otherwise."
    options = [
        click.option(
            "--device",
            type=_Device(devices),
            default="auto",
            metavar=f"[{'|'.join(devices)}|cuda:N]",
            help=device_help + (" all starts a worker for each visible GPU." if several_gpus else ""),
        ),
        _choice("--engine", ("sgemm", "fused", "dense"), "auto takes the fastest one that is exact for the model."),
        _choice("--precision", ("fp16", "fp32"), "auto takes fp16 operands where the engine and the model allow."),
        _choice("--driver", ("pycuda", "cupy"), "The library that talks to the GPU."),
    ]
    return lambda command: with_options(command, options)
