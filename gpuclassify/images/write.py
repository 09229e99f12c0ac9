"""Opens an output in any format. A format's library is imported only when that format is used."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuclassify.images.base.record import record_in
from gpuclassify.images.base.sink import Layout, Sink
from gpuclassify.options.running import FORMATS


def _module(format: str, content: str = "") -> ModuleType:
    """Each has `check(path, layout)` and `read_document(path)`; those of single files have `create` too."""
    name = "overlay" if content == "overlay" else FORMATS[format]
    return importlib.import_module(f"gpuclassify.images.writers.{name}")


def check_layout(path: Path, format: str, layout: Layout) -> None:
    """Raise `OutputError` if the format cannot hold this output. Nothing is written."""
    _module(format, layout.content).check(path, layout)


def create_sink(path: Path, format: str, layout: Layout) -> Sink:
    """Start a single file at exactly this path, whatever its suffix."""
    check_layout(path, format, layout)
    return _module(format, layout.content).create(path, layout)


def read_record(path: Path, format: str) -> dict[str, Any] | None:
    """The `Layout.record` that a result was written with, or None if the file is not a result of ours."""
    read_document = _module(format).read_document
    try:
        text = read_document(path)
    except Exception:  # Anything may lie under a result's name, and the libraries raise all sorts on it.
        return None
    return record_in(path, text)
