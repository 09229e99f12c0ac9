"""Draws the legend that goes below a picture."""

import contextlib
import functools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpuclassify.images.writers.colours import Colour, class_colour

log = logging.getLogger(__name__)

MAX_ENTRIES = 24
MAX_NAME_LENGTH = 28
MIN_WIDTH = 320

SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSansCJK-Regular.ttc",
    "Arial Unicode.ttf",
    "arial.ttf",
    "msyh.ttc",
    "malgun.ttf",
)
"""Fonts of Linux, macOS and Windows, for names that Pillow's own font cannot spell."""

NO_CHARACTER = "\uffff"


class Entry(NamedTuple):
    text: str
    colour: Colour | None = None
    font: str = ""
    """One of `SYSTEM_FONTS`, or empty for Pillow's own."""
    bar_length: int = 0
    """The pixels of a scale bar, which stands in place of a colour."""


def named_entry(name: str, colour: Colour, remark: str = "") -> Entry:
    """An entry for a class that is shown without its number. Letters that no font has appear as their codes."""
    plain = _plain(name)
    font = _font_that_spells(plain)
    title = ascii(plain)[1:-1] if font is None else plain
    return Entry(title + remark, colour, font or "")


def scale_bar(picture_width: int, pixel_length: float, unit: str) -> Entry:
    """A bar of a round length, up to a fifth of a picture whose pixels each span `pixel_length` units."""
    longest = picture_width * pixel_length / 5
    power = 10 ** math.floor(math.log10(longest))
    length = max(factor * power for factor in (1, 2, 5) if factor == 1 or factor * power <= longest)
    return Entry(f"{length:g} {unit}", bar_length=max(round(length / pixel_length), 1))


def draw_legend(picture_width: int, names: Sequence[str], counts: np.ndarray, caption: str) -> Image.Image:
    """Draw each class's colour, name and share of the pixels."""
    entries = _entries(names, counts)
    if caption:
        entries.append(Entry(caption))
    return draw_entries(picture_width, entries)


def draw_entries(picture_width: int, entries: Sequence[Entry]) -> Image.Image:
    """Draw a legend that is at least as wide as its picture."""
    font_size = max(picture_width // 55, 13)
    fonts = {name: _font(name, font_size) for name in {entry.font for entry in entries}}
    gap = round(1.4 * font_size) - font_size
    line_height = round(1.6 * font_size)
    margin = font_size // 2

    indents = []
    lengths = []
    for text, colour, font, bar_length in entries:
        sign_width = font_size if colour else bar_length
        indents.append(sign_width + gap if sign_width else 0)
        lengths.append(indents[-1] + round(fonts[font].getlength(text)) + font_size)
    width = max(picture_width, MIN_WIDTH, max(lengths) + margin)
    corners = _flow(lengths, margin, width, line_height)
    _, last_line_top = corners[-1]

    canvas = Image.new("RGB", (width, last_line_top + line_height), "white")
    draw = ImageDraw.Draw(canvas)
    for (text, colour, font, bar_length), indent, (x, y) in zip(entries, indents, corners, strict=True):
        if colour:
            draw.rectangle((x, y, x + font_size, y + font_size), colour)
        elif bar_length:
            draw.rectangle((x, y + font_size // 3, x + bar_length - 1, y + 2 * font_size // 3), "black")
        baseline = y + round(0.9 * font_size)
        draw.text((x + indent, baseline), text, "black" if indent else "dimgray", fonts[font], "ls")
    return canvas


def _entries(names: Sequence[str], counts: np.ndarray) -> list[Entry]:
    """An entry for each class or, of very many, for the commonest. A number with no name and no pixels is no class."""
    commonest_first = np.argsort(-counts, kind="stable").tolist()
    classes = [number for number in commonest_first if names[number] or counts[number]]
    shown = sorted(classes[:MAX_ENTRIES])
    shares = counts / max(counts.sum(), 1)
    entries = [_class_entry(number, names[number], shares[number]) for number in shown]
    if len(shown) < len(classes):
        other_share = np.delete(shares, shown).sum()
        entries.append(Entry(f"{len(classes) - len(shown)} more classes ({other_share:.1%})"))
    return entries


def _class_entry(number: int, name: str, share: float) -> Entry:
    plain = _plain(name)
    font = _font_that_spells(plain)
    title = f"class {number}" if font is None or name == str(number) else f"{number} {plain}"
    return Entry(f"{title} ({share:.1%})", class_colour(number), font or "")


def _plain(name: str) -> str:
    """A class's name, short and without control characters."""
    short = name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 3] + "..."
    return "".join(letter if letter.isprintable() else " " for letter in short)


@functools.cache
def _font_that_spells(text: str) -> str | None:
    """The first font that has all the letters. A font draws the same box for every letter that it lacks."""
    if text.isascii():
        return ""
    for name in SYSTEM_FONTS:
        with contextlib.suppress(OSError):
            font = _font(name, 16)
            missing_glyph = list(font.getmask(NO_CHARACTER))
            if all(list(font.getmask(letter)) != missing_glyph for letter in {*text, "0"} - {" "}):
                return name
    log.warning("no font here has the letters of the class name %r, so legends cannot show it", text)
    return None


def _font(name: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)


def _flow(lengths: list[int], margin: int, width: int, line_height: int) -> list[tuple[int, int]]:
    """Where each entry starts, when they follow each other like words."""
    corners = []
    x = margin
    y = margin
    for length in lengths:
        if x + length > width:
            x = margin
            y += line_height
        corners.append((x, y))
        x += length
    return corners
