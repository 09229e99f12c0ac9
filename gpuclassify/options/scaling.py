"""The options that say how pixel values become the network's input."""

from collections.abc import Callable
from typing import Any

import click

from gpuclassify.options.option import Option

SCALING = (
    Option(
        "normalize",
        "How pixel values are scaled, which must be as in training: percentile, none, LO:HI, zscore, minmax, or "
        "percentiles such as 1%:99.8%. [default: the model's own, else percentile]",
        metavar="RECIPE",
    ),
    Option(
        "normalize_over",
        "Which pixels give the statistics. [default: the model's own, else plane, or volume for a 3-D model]",
        click.Choice(("plane", "volume", "mask")),
    ),
)


def take_scaling(take: Callable[[str], Any]) -> tuple[str | None, str | None]:
    """The recipe's text and the pixels to measure, where they are given. Python may give LO:HI as a pair."""
    recipe = take("normalize")
    if isinstance(recipe, tuple | list):
        recipe = ":".join(map(str, recipe))
    return None if recipe is None else str(recipe), take("normalize_over")
