"""Draws an overlay's legend below it."""

import contextlib
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpuclassify.images.colours import Colour, class_colour

MOST_ENTRIES = 24
LONGEST_NAME = 28
NARROWEST = 320

WIDE_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")
"""Pillow's own font has little beyond ASCII. An entry starts with its class number, in case none of these is found."""

Entry = tuple[Colour | None, str]


def with_legend(picture: Image.Image, names: Sequence[str], counts: np.ndarray, caption: str) -> Image.Image:
    """The picture at the top left, and under it each class's colour, name and share of the pixels."""
    entries = _entries(names, counts) + ([(None, caption)] if caption else [])
    size = max(picture.width // 55, 13)
    font = _font(size, "".join(text for _, text in entries))
    swatch, line = round(1.4 * size), round(1.6 * size)
    lengths = [(swatch if colour else 0) + round(font.getlength(text)) + size for colour, text in entries]
    width = max(picture.width, NARROWEST, max(lengths) + size // 2)
    corners = _flow(lengths, size // 2, picture.height + size // 2, width, line)
    canvas = Image.new("RGB", (width, corners[-1][1] + line), "white")
    canvas.paste(picture)
    draw = ImageDraw.Draw(canvas)
    for (colour, text), (x, y) in zip(entries, corners, strict=True):
        if colour:
            draw.rectangle((x, y, x + size, y + size), colour)
        draw.text((x + (swatch if colour else 0), y + size // 2), text, "black" if colour else "dimgray", font, "lm")
    return canvas


def _entries(names: Sequence[str], counts: np.ndarray) -> list[Entry]:
    """Of very many classes, the commonest."""
    shown = sorted(np.argsort(-counts, kind="stable")[:MOST_ENTRIES].tolist())
    shares = counts / max(counts.sum(), 1)
    entries: list[Entry] = [(class_colour(c), f"{_title(c, names[c])} ({shares[c]:.1%})") for c in shown]
    if len(shown) < len(names):
        entries.append((None, f"{len(names) - len(shown)} more classes ({np.delete(shares, shown).sum():.1%})"))
    return entries


def _title(number: int, name: str) -> str:
    if name == str(number):
        return f"class {number}"
    plain = "".join(letter if letter.isprintable() else " " for letter in name)
    return f"{number} {plain if len(plain) <= LONGEST_NAME else plain[: LONGEST_NAME - 3] + '...'}"


def _font(size: int, text: str) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in () if text.isascii() else WIDE_FONTS:
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _flow(lengths: list[int], left: int, top: int, width: int, line: int) -> list[tuple[int, int]]:
    """Where each entry starts, when they follow each other like words."""
    corners, x, y = [], left, top
    for length in lengths:
        if x + length > width:
            x, y = left, y + line
        corners.append((x, y))
        x += length
    return corners
