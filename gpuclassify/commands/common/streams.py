"""The terminal: streams that survive a closed pipe, and messages that cannot steer it."""

import errno
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import click

from gpuclassify.errors import printable


class _Guarded:
    """A stream that turns into the null device when it fails, and tells `on_failure`."""

    def __init__(self, stream: Any, on_failure: Callable[[OSError], None]) -> None:
        stream.reconfigure(errors="backslashreplace")
        self._stream = stream
        self._on_failure = on_failure
        self._failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # Click would write to it directly where the encoding is ASCII.
            raise AttributeError(name)
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with _null() as null:  # Or what is still buffered would fail again at exit.
                os.dup2(null.fileno(), self._stream.fileno())
            self._failure = error
        if self._failure:  # Every time, since Click probes a stream and ignores what that raises.
            self._on_failure(self._failure)


def _null() -> TextIO:
    return open(os.devnull, "w")  # noqa: PTH123


def _results_lost(error: OSError) -> None:
    if error.errno == errno.EPIPE:  # Whoever reads them has had enough.
        raise click.exceptions.Exit(1)
    raise click.ClickException(f"standard output cannot be written: {error.strerror}")


@contextmanager
def guarded_streams() -> Iterator[bool]:
    """Lost results end the command, and a lost log does not. Yields whether the streams are the process's own."""
    out = sys.stdout
    log = sys.stderr
    if (out, log) != (sys.__stdout__, sys.__stderr__):
        yield False
        return
    # A stream that was closed from the start is opened, or its number would go to some result's file.
    sys.stdout = _Guarded(out or _null(), _results_lost)
    sys.stderr = _Guarded(log or _null(), lambda _: None)
    try:
        yield True
    finally:
        sys.stdout = out
        sys.stderr = log


def harmless(message: str) -> str:
    """File names in a message cannot steer the terminal. Further lines are indented, so none passes for a message."""
    return "\n  ".join(map(printable, message.split("\n")))


class _ToStandardError(logging.Handler):
    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self._reword = reword

    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Notice: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        click.echo(prefix + printable(self._reword(record.getMessage())), err=True)


@contextmanager
def show_messages(reword: Callable[[str], str]) -> Iterator[None]:
    """Print choices (info), notices (warning) and failures (error) while a command runs."""
    logger = logging.getLogger("gpuclassify")
    handler = _ToStandardError(reword)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
