"""Puts a file's own text into messages, where it must neither flood nor steer the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuclassify.model.layers import InvalidModel


def printable(text: str) -> str:
    """With control characters spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def quote(text: str) -> str:
    return repr(text[:100])


@contextmanager
def in_layer(index: int, kind: str | None = None) -> Iterator[None]:
    """Add the layer's position in its file to any complaint."""
    try:
        yield
    except InvalidModel as error:
        raise InvalidModel(f"layer {index}{f' ({kind[:100]})' if kind else ''}: {error}") from None
