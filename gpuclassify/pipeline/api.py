"""The Python interface."""

import logging
import os
import reprlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from gpuclassify.engines import choose
from gpuclassify.engines.base.interface import Engine, EngineOptions
from gpuclassify.errors import DeviceError, GpuClassifyError, UsageError
from gpuclassify.images.base.source import Grid, Source
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.model.load import load_model
from gpuclassify.options.engine import ENGINE
from gpuclassify.options.products import COVERING
from gpuclassify.options.table import Options
from gpuclassify.pipeline.plan.names import format_of
from gpuclassify.pipeline.plan.settings import take_settings
from gpuclassify.pipeline.progress import INTERRUPTED
from gpuclassify.pipeline.report import succeeded
from gpuclassify.pipeline.run import Run
from gpuclassify.pipeline.tiles.classes import choose_classes
from gpuclassify.storage.location import Location, locate

log = logging.getLogger(__name__)

_OPTIONS = [option.name for option in (*ENGINE, *COVERING) if option.name not in ("region", "mask", "mask_dataset")]
Name = str | os.PathLike[str]
TILE_BYTES = 2**28


def classify(
    image_names: Name | Iterable[Name], model_file_name: Name, output_names: Name | Iterable[Name], **options: Any
) -> dict[str, Any]:
    """Classify files, and return the run's report. The options are those of `gpuclassify classify`.

    `output_names` is a name for each image, whose suffix gives the format, or one folder for all.
    If an image fails, the others are finished before `GpuClassifyError` is raised.
    """
    images, outputs = _paths(image_names, "image_names"), list(map(Path, _paths(output_names, "output_names")))
    run = Run(_model_name(model_file_name), _plain(options))
    if isinstance(output_names, str | os.PathLike) and not format_of(outputs[0]):
        run.plan_folder(images, outputs[0])
    else:
        run.plan_names(images, outputs)
    report = run.execute()
    if report["error"] == INTERRUPTED:
        raise KeyboardInterrupt
    if not succeeded(report):
        errors = [report["error"], *(image["error"] for image in report["images"])]
        raise GpuClassifyError("\n".join(dict.fromkeys(filter(None, errors))))
    return report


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


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """With NumPy's arrays and types spelt as Python's own."""
    plain = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in options.items()}
    return plain | ({"dtype": plain["dtype"].__name__} if isinstance(plain.get("dtype"), type) else {})


class Classifier:
    """A model whose weights stay on one device until it is closed. Any number of threads may use it.

    The options are those of `gpuclassify classify` that say where the network runs and how it sees the image, but
    for masks and regions.
    """

    def __init__(self, model: Name | AnyModel, **options: Any) -> None:
        model = model if isinstance(model, AnyModel) else load_model(_model_name(model))
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise UsageError(f"unknown option {', '.join(unknown)}: the options are {', '.join(_OPTIONS)}")
        given = Options({**_plain(options), "classes": "all", "dtype": "float32"})
        self._engine_options = given.group(EngineOptions)
        self._settings = take_settings(given, model, self._engine_options.precision)
        if self._settings.pixel_sizes.table:
            raise UsageError("an array has no name to look up in a table: give pixel_size as a number")
        self._model, self._told = self._settings.adaptation.apply(model), set[str]()
        self._staged = {os.getpid(): _Staged(self._model, self._engine_options)}
        """By process: a forked child has none of its parent's threads, so it must leave that one's engine alone."""

    @property
    def class_names(self) -> tuple[str, ...]:
        """In the order of a result's first axis."""
        return tuple(
            self._model.names[number] for number in choose_classes(self._settings.products.classes, self._model)
        )

    def predict(self, array: ArrayLike) -> np.ndarray:
        """Float32 (class, y, x) for a raw image: (y, x), or (channel, y, x) or (y, x, channel).

        A 3-D model takes and gives z before y.
        """
        source, staged = _Array(_as_channels(array, self._model)), self._stage()
        with staged.use() as engine:
            geometry = self._settings.geometry(source, self._model)
            loop, whole = self._settings.loop(engine, source, geometry), geometry.output.extent
            for notice in set(geometry.scale.notices) - self._told:
                self._told.add(notice)
                log.warning("%s", notice)
            result = np.empty((len(self.class_names), *whole.shape), np.float32)
            for box, (probabilities,) in loop.results(loop.cut(whole, TILE_BYTES, self._settings.tile)):
                staged.check_open()
                result[:, *box.within(whole)] = probabilities
        return result if self._model.footprint.axes == 3 else result[:, 0]

    def _stage(self) -> "_Staged":
        if os.getpid() not in self._staged:
            inherited = next(iter(self._staged.values()))
            inherited.check_open()
            if inherited.engine.info.driver:
                raise DeviceError("a GPU cannot be used after a fork: spawn the process, and make a Classifier there")
            self._staged.setdefault(os.getpid(), _Staged(self._model, self._engine_options))
        return self._staged[os.getpid()]

    def close(self) -> None:
        """Calls of `predict` that are under way end with an error."""
        if staged := self._staged.get(os.getpid()):
            staged.close()
        for staged in self._staged.values():
            staged.is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UsageError("a Classifier cannot be copied or sent to another process: make one in each")


class _Staged:
    """An engine that is closed only once nobody uses it."""

    def __init__(self, model: AnyModel, options: EngineOptions) -> None:
        self.engine, self.is_closed = choose.open_engine(model, options), False
        self._lock, self._users = threading.RLock(), 0

    def check_open(self) -> None:
        if self.is_closed:
            raise UsageError("this Classifier is closed")

    @contextmanager
    def use(self) -> Iterator[Engine]:
        with self._lock:
            self.check_open()
            self._users += 1
        try:
            yield self.engine
        finally:
            with self._lock:
                self._users -= 1
                if self.is_closed and not self._users:
                    self.engine.close()

    def close(self) -> None:
        if not self.is_closed:
            with suppress(UsageError), self.use():
                self.is_closed = True


class _Array(Source):
    """(channel, y, x) or (channel, z, y, x) in memory."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.channels, *stack, height, width = pixels.shape
        self._pixels, self.path, self.dtype = pixels, Path(), pixels.dtype
        self.grid = Grid(height, width, tuple(stack), "Z" * len(stack))
        self.chunk, self.chunk_planes = (1, width), (1,) * len(stack)

    def read(self, plane: tuple[int | slice, ...], rows: slice, cols: slice) -> np.ndarray:
        return self._pixels[:, *plane, rows, cols]

    def close(self) -> None:
        """It holds nothing open."""


def _as_channels(given: ArrayLike, model: AnyModel) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"this is no array of pixels: {error}") from None
    if array.dtype.kind not in "buif":
        raise UsageError(f"an image holds real numbers, not {array.dtype}")
    dtype = np.uint8 if array.dtype == bool else np.float64 if array.itemsize > 8 else array.dtype.newbyteorder("=")
    array, channels, axes = array.astype(dtype, copy=False), model.channels, model.footprint.axes
    if array.ndim == axes and channels == 1:
        return array[None]
    if array.ndim == axes + 1 and channels in (array.shape[0], array.shape[-1]):
        return array if array.shape[0] == channels else np.moveaxis(array, -1, 0)
    sides, what = ("y, x", "image") if axes == 2 else ("z, y, x", "volume")
    wanted = f"({sides})" if channels == 1 else f"({channels}, {sides}) or ({sides}, {channels})"
    raise UsageError(f"this model takes one {what} as {wanted}, not an array of {array.shape}")
