"""From stored values to the channels that a model takes."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from gpuclassify.images.base.stored import Header, Unreadable, is_interleaved, list_choices

LUMA_WEIGHTS = (19595, 38470, 7471)
"""0.299, 0.587 and 0.114 (ITU-R BT.601) in 65536ths. They add up to 1, so grey stays exactly as it is."""
COLOURS = ("red", "green", "blue")
MAX_CHANNELS = 2**16
WIDENED_TYPES = {"?": "uint8", "e": "float32"}
"""The types that bool and float16 are read as, by NumPy's type code."""


class Component(NamedTuple):
    """One sample of one stored channel, such as the green of an RGB picture. `--channel` picks among these."""

    channel: int
    sample: int
    name: str


class Brightness:
    """Which stored components to read, and what to do to them. Conversions are added to the header's notices."""

    def __init__(self, header: Header, axes: str, wanted: str | None, channels: int, invert: bool):
        self.channels = channels
        self._notices = header.notices
        self._stored_type = native_type(header)
        self._steps: list[Callable[[np.ndarray], np.ndarray]] = []

        choices, rgb, alpha_samples = components_of(header, axes)
        self.alpha = [Component(0, sample, "") for sample in alpha_samples[:1]]
        """The components that tell which pixels are transparent: alpha, or all if some colours are."""
        if header.transparent and axes == header.axes:
            self.alpha = list(choices)
        if wanted is not None and _are_colour_channels(header, choices):
            choices = _pick_colour_channels(header, choices, wanted)
            rgb = [choice.sample for choice in choices] == [0, 1, 2] and choices[0].channel == choices[2].channel
            wanted = None
            header.recorded["reading"] = "--channel counts whole colour channels"
        elif _are_colour_channels(header, choices) and len(choices) != channels:
            listing = _listing(_whole_channels(header, choices))
            raise Unreadable(f"it has several channels in colour: choose with --channel from {listing}")

        palette = header.palette
        advice = "--channel picks one colour"
        if palette is not None:
            rgb = bool((palette != palette[0]).any())
            if wanted == "index":
                palette = None
                wanted = None
                rgb = False
            elif rgb:
                choices = [Component(0, sample, name) for sample, name in enumerate(COLOURS)]
                advice += ", and --channel index the stored values in place of the palette's"
        self.components = self._choose(choices, rgb, wanted, advice)

        if palette is not None:
            # Converting the palette is the same as converting every pixel.
            samples = [component.sample for component in self.components]
            palette_as_row = palette[samples, np.newaxis]
            table = self._convert(palette_as_row)[:, 0]
            self.components = [Component(0, 0, "")]
            self._steps = [partial(look_up, table)]

        if header.min_is_white != invert:
            self._steps.append(partial(invert_values, header) if palette is None else np.invert)
            if header.display_only and not invert:
                self._notices.append("it is read inverted, as it is shown; --invert gives the stored values")
        self.dtype = self._stored_type if palette is None else palette.dtype

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Contiguous or interleaved (channel, ..., y, x), from the stored (component, ..., y, x).

        Interleaved colours stay so. To part them takes as long as to decode them, and a GPU reads them as they are.
        """
        converted = self._convert(pixels.astype(self._stored_type, copy=False))
        return converted if is_interleaved(converted) else np.ascontiguousarray(converted)

    def _convert(self, pixels: np.ndarray) -> np.ndarray:
        for step in self._steps:
            pixels = step(pixels)
        return pixels

    def _choose(self, choices: list[Component], rgb: bool, wanted: str | None, advice: str) -> list[Component]:
        """The components that give the model its channels. Adds the step to grey where one is needed."""
        channels = self.channels
        chosen = choices if wanted is None else _pick_by_name_or_number(choices, wanted)
        if len(chosen) == channels:
            return chosen
        if len(chosen) == 1 and channels == 3:
            self._notices.append("the model takes colour, and gets this grey image as red, green and blue alike")
            return chosen * 3
        if wanted is None and rgb and channels == 1:
            self._steps.append(_luma)
            self._notices.append(f"colour is read as grey, 0.299 R + 0.587 G + 0.114 B; {advice}")
            return chosen

        plural = "s" if channels > 1 else ""
        takes = f"the model takes {channels} channel{plural}"
        if len(choices) < channels and wanted is None:
            raise Unreadable(f"{takes}, but the image has only {len(choices)}, too few for --channel to choose from")
        has = f"the image has {len(choices)}" if wanted is None else f"--channel names {len(chosen)}"
        otherwise = "; if they are slices, give --axes" if wanted is None else ""
        raise Unreadable(f"{takes}, but {has}: choose with --channel from {_listing(choices)}{otherwise}")


def native_type(header: Header) -> np.dtype:
    """The type that stored values are read as."""
    return np.dtype(WIDENED_TYPES.get(header.dtype.char, header.dtype.newbyteorder("=")))


def components_of(header: Header, axes: str) -> tuple[list[Component], bool, tuple[int, ...]]:
    """The components that are not alpha, whether they are red, green and blue, and the samples that are alpha."""
    channel_count = header.shape[axes.index("C")] if "C" in axes else 1
    sample_count = header.shape[axes.index("S")] if "S" in axes else 1
    if channel_count * sample_count > MAX_CHANNELS:
        raise Unreadable(f"it has {channel_count * sample_count:,} channels, past the limit of {MAX_CHANNELS:,}")

    # What the file says of its samples and channels holds only if `--axes` has left them where they are.
    file_axes = header.axes or ""
    same_sample_axis = "S" in file_axes and file_axes.find("S") == axes.find("S")
    same_channel_axis = file_axes.find("C") == axes.find("C")
    if same_sample_axis and (header.rgb or header.alpha or file_axes == axes):
        rgb = header.rgb
        alpha = header.alpha
    else:
        rgb = sample_count in (3, 4)
        alpha = {2: (1,), 4: (3,)}.get(sample_count, ())

    samples = [sample for sample in range(sample_count) if sample not in alpha]
    positions = list(product(range(channel_count), samples))
    if header.palette is not None and len(positions) > 1:
        raise Unreadable("it has both a palette and several channels, which is not supported")

    names: list[str] = []
    if rgb and channel_count == 1:
        names = list(COLOURS) + [""] * (len(samples) - 3)
    elif rgb and len(samples) == len(COLOURS):
        stated = header.channel_names if same_channel_axis and len(header.channel_names) == channel_count else ()
        names = [f"{stated[channel] if stated else channel} {COLOURS[sample]}" for channel, sample in positions]
    elif len(samples) == 1 and same_channel_axis:
        names = list(header.channel_names)
    if len(names) != len(positions):
        names = [""] * len(positions)

    components = [Component(*position, name) for position, name in zip(positions, names, strict=True)]
    return components, rgb and len(components) == 3, alpha


def channel_names(header: Header, axes: str) -> list[str]:
    """A name, which may be empty, for each channel that an image has to give."""
    if header.palette is not None and (header.palette != header.palette[0]).any():
        return list(COLOURS)
    components, _, _ = components_of(header, axes)
    return [component.name for component in components]


def _are_colour_channels(header: Header, components: list[Component]) -> bool:
    """Whether there are several channels, each of red, green and blue, as under polarised light."""
    return header.rgb and components[-1].channel > 0 and components[-1].sample == len(COLOURS) - 1


def _whole_channels(header: Header, components: list[Component]) -> list[Component]:
    """The first component of each colour channel, under that channel's name."""
    firsts = [component for component in components if component.sample == 0]
    names = header.channel_names if len(header.channel_names) == len(firsts) else [""] * len(firsts)
    return [first._replace(name=name) for first, name in zip(firsts, names, strict=True)]


def _pick_colour_channels(header: Header, components: list[Component], wanted: str) -> list[Component]:
    """What `--channel` lists: a channel's three colours, or one of them, as in "Crossed green"."""
    by_name = {component.name.casefold(): component for component in components}
    parts = [part.strip().casefold() for part in wanted.split(",")]
    if all(part in by_name for part in parts):
        return [by_name[part] for part in parts]

    firsts = _pick_by_name_or_number(_whole_channels(header, components), wanted)
    return [component for first in firsts for component in components if component.channel == first.channel]


def _pick_by_name_or_number(choices: list[Component], wanted: str) -> list[Component]:
    """The components that `--channel` lists, with commas between them."""
    names = [choice.name.casefold() for choice in choices]
    numbers = {str(number): choice for number, choice in enumerate(choices)}
    is_one_name = wanted.casefold() in names  # A name may have a comma in it.
    parts = [wanted] if is_one_name else [part.strip() for part in wanted.split(",")]

    chosen = []
    for part in parts:
        if part in numbers:
            chosen.append(numbers[part])
        elif part and names.count(part.casefold()) == 1:
            chosen.append(choices[names.index(part.casefold())])
        else:
            raise Unreadable(f"--channel {part!r} does not name one of its channels, which are {_listing(choices)}")
    return chosen


def _listing(choices: list[Component]) -> str:
    labels = [f"{number} ({choice.name!r})" if choice.name else str(number) for number, choice in enumerate(choices)]
    return list_choices(labels, ", ")


def _luma(pixels: np.ndarray) -> np.ndarray:
    """Grey (1, ..., y, x) from red, green and blue, in the same type."""
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize <= 2:
        total = np.full(pixels.shape[1:], 2**15, np.uint32)  # Half a grey level, so that the shift rounds.
        for colour, weight in zip(pixels, LUMA_WEIGHTS, strict=True):
            total += np.multiply(colour, weight, dtype=np.uint32)
        total >>= 16
        return total.astype(pixels.dtype)[np.newaxis]

    with np.errstate(invalid="ignore", over="ignore"):
        mixed = np.zeros(pixels.shape[1:])
        for colour, weight in zip(pixels, LUMA_WEIGHTS, strict=True):
            mixed += np.multiply(colour, weight / 2**16, dtype=np.float64)
        if pixels.dtype.kind != "f":
            mixed = np.rint(mixed)
        grey = mixed.astype(pixels.dtype)

    was_grey = (pixels == pixels[0]).all(0)  # These pixels stay exact, whatever float64 rounds.
    return np.where(was_grey, pixels[:1], grey)


def look_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """(row, ..., y, x) from a table of (row, entry) and its indices, (1, ..., y, x)."""
    if indices.max() >= table.shape[1]:
        raise Unreadable(f"a pixel has the index {indices.max()}, but the palette has {table.shape[1]} entries")
    return table[:, indices[0]]


def invert_values(header: Header, pixels: np.ndarray) -> np.ndarray:
    """Invert stored values, within their bits."""
    bits = 1 if header.dtype.kind == "b" else header.bits
    if pixels.dtype.kind == "f":
        return np.negative(pixels)
    if bits is not None and pixels.dtype.kind == "u":
        return np.subtract(pixels.dtype.type(2**bits - 1), pixels)
    return np.invert(pixels)
