"""Options that several commands have, but the Python interface has not."""

import logging
from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Any], Any]

label_map_option = click.option(
    "--label-map",
    multiple=True,
    metavar="VALUE=CLASS,...",
    help="The class, by name or number, of each label value; `other` stands for all the rest. "
    "[default: values are class numbers]",
)
ignore_option = click.option(
    "--ignore", multiple=True, metavar="VALUE,...", help="Label values to leave out, or `other`."
)
label_suffix_option = click.option(
    "--label-suffix", metavar="TEXT", help="What the labels' names add to the images', such as _mask."
)
label_dataset_option = click.option(
    "--label-dataset", metavar="NAME", help="The labels' array in an HDF5 or Zarr file."
)


def json_option(what: str) -> Decorator:
    return click.option("--json", "as_json", is_flag=True, help=f"Print {what} as JSON.")


def verbose_option(help: str) -> Decorator:
    return click.option("-v", "--verbose", is_flag=True, expose_value=False, callback=_show_details, help=help)


def _show_details(_context: click.Context, _option: click.Parameter, is_verbose: bool) -> None:
    """Print the debug messages too, until `streams.show_messages` ends."""
    if is_verbose:
        logging.getLogger("gpuclassify").setLevel(logging.DEBUG)


def is_given(name: str) -> bool:
    """Whether the user gave an option, even with its default value."""
    return click.get_current_context().get_parameter_source(name) is not click.core.ParameterSource.DEFAULT
