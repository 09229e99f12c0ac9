"""Puts a file's own text into messages, where it must neither flood nor steer the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuclassify.model.layers import InvalidModel


def quote(text: str) -> str:
    return repr(text[:100])


@contextmanager
def in_layer(index: int, kind: str | None = None) -> Iterator[None]:
    """Add the layer's position in its file to any complaint."""
    try:
        yield
    except InvalidModel as error:
        raise InvalidModel(f"layer {index}{f' ({kind[:100]})' if kind else ''}: {error}") from None
