"""Rows of text in aligned columns."""

from collections.abc import Iterator, Sequence
from unicodedata import combining, east_asian_width

from gpuclassify.errors import printable

WIDEST = 80
"""One very long cell does not pad every other row."""


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> Iterator[str]:
    """The lines, with the columns in `right` flush right. No cell can steer the terminal."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(_width, column)), WIDEST) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        yield "  ".join(gaps[i] + cell if i in right else cell + gaps[i] for i, cell in enumerate(row)).rstrip()


def _width(text: str) -> int:
    return sum(2 if east_asian_width(letter) in "WF" else 1 for letter in text if not combining(letter))
