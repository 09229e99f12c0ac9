"""The Python interface."""

import logging
import math
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.errors import GpuClassifyError, ModelError, UsageError
from gpuclassify.model.load import load_model
from gpuclassify.model.network import Model
from gpuclassify.options.keywords import Options, spelt_out
from gpuclassify.options.option import Name
from gpuclassify.options.table import ClassifierOptions, ClassifyOptions
from gpuclassify.pipeline.arrays import ArraySource, as_channels, channel_numbers, fill, find_objects, inverted
from gpuclassify.pipeline.resident import EngineKeeper
from gpuclassify.pipeline.run.job import Run
from gpuclassify.pipeline.run.plan.names import format_of
from gpuclassify.pipeline.run.progress import INTERRUPTED, Progress
from gpuclassify.pipeline.run.report import succeeded
from gpuclassify.pipeline.settings import make_settings
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.storage.location import Location, locate

if TYPE_CHECKING:
    import dask.array

log = logging.getLogger(__name__)

BAR = "{percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"
ORDER = "in Python the order is classify(images, model, output), unlike the command's"


@spelt_out
def classify(
    image_names: Name | Iterable[Name],
    model_file_name: Name,
    output_names: Name | Iterable[Name],
    *,
    progress: bool | Callable[[float], object] = False,
    **options: Unpack[ClassifyOptions],
) -> dict[str, Any]:
    """Classify files, and return the run's report. The options are those of `gpuclassify classify`.

    `output_names` is a name for each image, whose suffix gives the format, or one folder for all.
    `progress` is True for a bar, or a function that is given the share that is done, a few times a second.
    If an image fails, the others are finished before `GpuClassifyError` is raised.
    """
    images = _paths(image_names, "image_names")
    outputs = list(map(Path, _paths(output_names, "output_names")))
    if isinstance(model_file_name, list | tuple):
        raise UsageError(f"the model takes one name, not {reprlib.repr(model_file_name)}; {ORDER}")

    try:
        run = Run(_model_name(model_file_name), _plain(options))
    except ModelError as error:
        if _is_model(outputs[0]):
            raise ModelError(error.path, f"{error.cause}; {ORDER}") from None
        raise

    if isinstance(output_names, str | os.PathLike) and not format_of(outputs[0]):
        run.plan_folder(images, outputs[0])
    else:
        run.plan_names(images, outputs)

    with _showing(progress) as show:
        report = run.execute(show)
    if report["error"] == INTERRUPTED:
        raise KeyboardInterrupt
    if not succeeded(report):
        errors = [report["error"], *(image["error"] for image in report["images"])]
        distinct_errors = dict.fromkeys(error for error in errors if error)
        raise GpuClassifyError("\n".join(distinct_errors))
    return report


@contextmanager
def _showing(progress: bool | Callable[[float], object]) -> Iterator[Callable[[Progress], Any]]:
    if callable(progress):
        yield lambda state: progress(min(state.fraction, 1.0))
    elif not progress:
        yield lambda _: None
    else:
        from tqdm.auto import tqdm

        with tqdm(total=1.0, bar_format=BAR, smoothing=0, miniters=0) as bar:

            def show(state: Progress) -> None:
                rate = tqdm.format_sizeof(state.pixels_per_second, "px/s")
                bar.set_postfix_str(f"{state.ended} of {state.inputs} inputs, {rate}", refresh=False)
                bar.update(min(state.fraction, 1.0) - bar.n)

            yield show


def _paths(names: Name | Iterable[Name], what: str) -> list[Location]:
    try:
        paths = [locate(names)] if isinstance(names, str | os.PathLike) else [locate(name) for name in names]
    except TypeError:
        raise UsageError(f"{what} takes names of files, not {reprlib.repr(names)}") from None
    if not paths:
        raise UsageError(f"{what} is empty")
    if any("\0" in str(path) for path in paths):
        raise UsageError(f"{what} has a name with a null character, which no file has")
    return paths


def _model_name(name: Name) -> Name:
    _paths([name], "the model")
    return name


def _is_model(path: Path) -> bool:
    try:
        load_model(path)
    except GpuClassifyError:
        return False
    return True


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with NumPy's arrays and types spelt as Python's own."""
    plain = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in options.items()}
    if isinstance(plain.get("dtype"), type):
        plain["dtype"] = plain["dtype"].__name__
    return plain


class Classifier:
    """A model whose weights stay on one device until it is closed. Any number of threads may use it.

    The options are those of `gpuclassify classify` that say where the network runs and how it sees the image, but
    for masks and regions. `channel` picks an array's channels by number. It can be pickled: all copies in a process
    share one engine, which the first call opens.
    """

    @spelt_out
    def __init__(self, model: Name | Model, **options: Unpack[ClassifierOptions]) -> None:
        given = Options(_plain(options), allowed=ClassifierOptions.__annotations__)
        if not isinstance(model, Model):
            model = load_model(_model_name(model), given["head"])
        elif given["head"] is not None:
            raise UsageError("head chooses an output as a file is read: give the model's name")
        if given["threshold"] is not None and not (model.decoder or given["instances"]):
            raise UsageError("threshold is for objects: give instances=True too")
        if given["normalize_over"] == "mask":
            raise UsageError("an array has no mask: normalize_over is plane or volume")
        given.update(classes="all", dtype="float32")
        engine_options = given.group(EngineOptions)
        settings = make_settings(given, model)
        self._settings = settings.keeping("probabilities")
        self._instance_settings = settings.keeping("instances")
        if self._settings.pixel_sizes.table:
            raise UsageError("an array has no name to look up in a table: give pixel_size as a number")
        model = self._settings.adaptation.apply(model)
        self._channels = None if given["channel"] is None else channel_numbers(given["channel"], model)
        self._keeper = EngineKeeper(model, engine_options)
        self._logged_notices = set[str]()
        self._is_closed = False
        self._keeper.open()

    @property
    def class_names(self) -> tuple[str, ...]:
        """The classes' names, in the order of a result's first axis."""
        (probabilities,) = self._settings.products
        return probabilities.bands

    @overload
    def predict(self, array: np.ndarray) -> np.ndarray: ...
    @overload
    def predict(self, array: "dask.array.Array") -> "dask.array.Array": ...
    @overload
    def predict(self, array: ArrayLike) -> np.ndarray: ...

    def predict(self, array: Any) -> Any:
        """Float32 (class, y, x) for a raw image: (y, x), or (channel, y, x) or (y, x, channel).

        A 3-D model takes and gives z before y. Any further axes before those are a stack's, and are kept.
        A Dask array gives a Dask array, and nothing is computed yet.
        """
        self._check_open()
        dask_array = sys.modules.get("dask.array")  # If it was never imported, this is no Dask array.
        is_lazy = dask_array is not None and isinstance(array, dask_array.Array)
        pixels = self._pixels(array if is_lazy else _in_memory(array))
        source = ArraySource(pixels)
        classes = len(self.class_names)
        geometry = self._geometry(source)
        if is_lazy:
            from gpuclassify.pipeline import lazy

            return lazy.predict(self._keeper, self._settings, pixels, classes)

        whole = geometry.output.extent
        loops = geometry.output.loops
        result = np.empty((classes, math.prod(loops), *whole.shape), np.float32)
        with self._keeper.use() as engine:
            boxes = (replace(whole, index=index) for index in np.ndindex(loops))
            loop = self._settings.loop(engine, source, geometry)
            fill(result, loop, boxes, self._settings.tile, self._check_open)
        return result.reshape(classes, *geometry.output.grid.shape)

    def instances(self, array: ArrayLike) -> np.ndarray:
        """The objects' ids, from 1 to N with 0 elsewhere, for an image or a stack as `predict` takes it.

        The model must have a decoder, or the `Classifier` be made with `instances=True`.
        """
        self._check_open()
        settings = self._instance_settings
        if not settings.products:
            raise UsageError("this model says nothing of objects: make the Classifier with instances=True")
        source = ArraySource(self._pixels(_in_memory(array)))
        geometry = self._geometry(source)
        with self._keeper.use() as engine:
            return find_objects(settings.loop(engine, source, geometry), settings.tile, self._check_open)

    def _pixels(self, array: Any) -> Any:
        pixels = as_channels(array, self._keeper.model, self._channels)
        return inverted(pixels) if self._settings.read.invert else pixels

    def _geometry(self, source: ArraySource) -> Geometry:
        geometry = self._settings.geometry(source, self._keeper.model)
        for notice in set(geometry.scale.notices) - self._logged_notices:
            self._logged_notices.add(notice)
            log.warning("%s", notice)
        return geometry

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("this Classifier is closed")

    def close(self) -> None:
        """Calls of `predict` that are under way end with an error. Its copies and lazy results stay usable."""
        self._is_closed = True
        self._keeper.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _in_memory(given: ArrayLike) -> np.ndarray:
    if isinstance(given, str | os.PathLike):
        raise UsageError("predict takes an array, not a file's name: use gpuclassify.classify(images, model, output)")
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"this is no array of pixels: {error}") from None
