"""A colour for each class."""

import colorsys

from gpuclassify.images.base.sink import Layout

Colour = tuple[int, int, int]

FIRST_COLOURS: tuple[Colour, ...] = (
    (128, 128, 128),
    (230, 159, 0),
    (0, 114, 178),
    (0, 158, 115),
    (204, 121, 167),
    (240, 228, 66),
    (86, 180, 233),
    (213, 94, 0),
)
"""Grey for class 0, usually the background; then Okabe and Ito's, which colour-blind people can tell apart."""

GOLDEN_RATIO = (5**0.5 - 1) / 2


def class_colour(number: int) -> Colour:
    """A class's colour. Past the first eight, hues step round the circle so that neighbouring numbers differ most."""
    if number < len(FIRST_COLOURS):
        return FIRST_COLOURS[number]

    hue = number * GOLDEN_RATIO % 1
    saturation = (0.9, 0.55)[number % 2]
    value = (1.0, 0.6, 0.8)[number % 3]
    red, green, blue = (round(255 * share) for share in colorsys.hsv_to_rgb(hue, saturation, value))
    return red, green, blue


def band_colours(layout: Layout) -> list[Colour]:
    """Each band's colour: that of its class if there are several bands, and else white."""
    numbers = {name: number for number, name in enumerate(layout.class_names) if len(layout.bands) > 1}
    return [class_colour(numbers[band]) if band in numbers else (255, 255, 255) for band in layout.bands]
