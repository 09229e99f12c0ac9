"""Which axes of a stored array are the plane, the channels and the stack."""

from collections.abc import Iterable

from gpuclassify.images.base.stored import UNKNOWN, Header, Unreadable, spell

MOST_SAMPLES = 4
"""The longest last axis that is more likely a pixel's channels than an image's width."""

_LETTERS = {
    **dict.fromkeys(("t", "time", "frame", "frames"), "T"),
    **dict.fromkeys(("c", "ch", "channel", "channels"), "C"),
    **dict.fromkeys(("z", "depth", "slice", "slices"), "Z"),
    **dict.fromkeys(("y", "row", "rows", "height"), "Y"),
    **dict.fromkeys(("x", "col", "cols", "column", "columns", "width"), "X"),
    **dict.fromkeys(("s", "rgb", "rgba"), "S"),
}


def letters_from(names: Iterable[object], count: int) -> str | None:
    """The letters for the names that a file gives its `count` axes, or None if they do not tell Y and X."""
    texts = (name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names)
    letters = "".join(_LETTERS.get(text.strip().lower(), UNKNOWN) for text in texts)
    return letters if len(letters) == count and names_a_plane(letters) else None


def names_a_plane(letters: str) -> bool:
    return letters.count("Y") == letters.count("X") == 1 and letters.count("C") <= 1 and letters.count("S") <= 1


def choose_axes(header: Header, given: str | None, channels: int) -> str:
    """A letter for each stored axis. A guess is added to the header's notices."""
    shape, axes = header.shape, header.axes
    long = [side for side in shape if side > 1]
    if given is not None:
        if len(given) not in (len(shape), len(long)):
            raise Unreadable(f"--axes {given} names {len(given)} axes, but the image is {spell(shape)}")
        return given if len(given) == len(shape) else _spread(given, shape)
    if axes is not None:
        header.notices += [header.doubt] if header.doubt else []
        # tifffile stores a bare (y, x, channel) array as many narrow pages.
        if not (axes.endswith(UNKNOWN + "YX") and shape[-1] <= MOST_SAMPLES < min(shape[-3:-1])):
            return axes
    elif len(long) == 2:
        return _spread("YX", shape)
    elif len(long) < 2:
        return UNKNOWN * (len(shape) - 2) + "YX"
    elif len(long) == 3 and channels == 1 and long[2] > MOST_SAMPLES and 2 * long[2] >= min(long[:2]):
        header.notices.append("the file does not name its axes: it is read as a stack, ZYX (--axes says otherwise)")
        return _spread("ZYX", shape)
    raise Unreadable(f"the file does not say what its axes of {spell(shape)} are: give {_choices(long)}")


def _spread(letters: str, shape: tuple[int, ...]) -> str:
    """Put the letters on the axes that are longer than 1."""
    remaining = iter(letters)
    return "".join(next(remaining) if side > 1 else UNKNOWN for side in shape)


def _choices(shape: list[int]) -> str:
    if len(shape) == 3:
        choices = ["ZYX (a stack)", "CYX (channels first)", "YXC (channels last)", "YXZ (a stack, slices last)"]
        choices += ["YXS (RGB colour)"] * (shape[2] in (3, 4))
    elif len(shape) == 4:
        choices = ["TZYX", "CZYX", "ZCYX", "ZYXC"]
    else:
        choices = ["TCZYX", "TZCYX", "TZYXC"] * (len(shape) == 5)
    return "--axes " + ", ".join([*choices, "or another order (T time, Z depth, C channel, Y row, X column)"])
