"""The options that say where and how the network runs: the fields of `EngineOptions`."""

import re

import click
from click.shell_completion import CompletionItem

from gpuclassify.options.option import Option, choice


class _Device(click.ParamType):
    name, choices = "device", ("auto", "cpu", "cuda", "all")

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value not in self.choices and not re.fullmatch(r"cuda:[0-9]{1,4}", value):
            self.fail(f"{value!r} is not one of {', '.join(self.choices)} or cuda:N.", param, ctx)
        return value

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(device) for device in self.choices if device.startswith(incomplete)]


ENGINE = (
    Option(
        "device",
        "auto takes a GPU if there is one, and says why not otherwise. With all, classify uses each visible GPU.",
        _Device(),
        f"[{'|'.join(_Device.choices)}|cuda:N]",
        "auto",
    ),
    choice(
        "engine",
        ("auto", "sgemm", "fused", "dense", "graph", "onnxruntime"),
        "auto takes the fastest one that is exact for the model. The last two run networks that are no chain.",
    ),
    choice("precision", ("auto", "fp16", "fp32"), "auto takes fp16 operands where the engine and the model allow."),
    choice("driver", ("auto", "pycuda", "cupy"), "The library that talks to the GPU."),
)
