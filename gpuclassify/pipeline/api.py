"""The Python interface."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from gpuclassify.engines import choose
from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.errors import GpuClassifyError, UsageError
from gpuclassify.images.base.source import Grid, Source
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.model.load import load_model
from gpuclassify.options.table import Options
from gpuclassify.pipeline.plan.names import format_of
from gpuclassify.pipeline.plan.settings import take_normalization
from gpuclassify.pipeline.progress import INTERRUPTED
from gpuclassify.pipeline.report import succeeded
from gpuclassify.pipeline.run import Run
from gpuclassify.pipeline.tiles.geometry import Geometry
from gpuclassify.pipeline.tiles.loop import TileLoop
from gpuclassify.pipeline.tiles.products import Products
from gpuclassify.pipeline.tiles.reader import TileReader

Name = str | os.PathLike[str]
TILE_BYTES = 2**28


def classify(
    image_names: Name | Iterable[Name], model_file_name: Name, output_names: Name | Iterable[Name], **options: Any
) -> dict[str, Any]:
    """Classify files, and return the run's report. The options are those of `gpuclassify classify`.

    `output_names` is a name for each image, whose suffix gives the format, or one folder for all.
    If an image fails, the others are finished before `GpuClassifyError` is raised.
    """
    run, images, outputs = Run(model_file_name, options), _paths(image_names), _paths(output_names)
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


def _paths(names: Name | Iterable[Name]) -> list[Path]:
    return [Path(names)] if isinstance(names, str | os.PathLike) else [Path(name) for name in names]


class Classifier:
    """A model whose weights stay on one device until it is closed. Any number of threads may use it.

    The options are `device`, `engine`, `precision`, `driver`, `border`, `normalize`, `symmetries` and `tile`.
    """

    def __init__(self, model: Name | AnyModel, **options: Any) -> None:
        self._model = model if isinstance(model, AnyModel) else load_model(model)
        given = Options(options)
        engine, self._normalization = given.group(EngineOptions), take_normalization(given, self._model)
        self._border, self._tile = given.take("border"), given.take("tile")
        self._products = Products("all", "float32", symmetries=given.take("symmetries"))
        given.refuse_others()
        self._engine = choose.open_engine(replace(self._model, normalization=self._normalization), engine)
        self._closed = False

    @property
    def class_names(self) -> tuple[str, ...]:
        """In the order of a result's first axis."""
        return self._model.names

    def predict(self, array: ArrayLike) -> np.ndarray:
        """Float32 (class, y, x) for a raw image: (y, x), or (channel, y, x) or (y, x, channel)."""
        if self._closed:
            raise UsageError("this Classifier is closed")
        source = _Array(_as_channels(np.asarray(array), self._model.channels))
        geometry = Geometry(source.grid, self._products.halo(self._model), self._border)
        loop = TileLoop(self._engine, TileReader(source, geometry, self._normalization), self._products)
        whole = geometry.output.extent
        result = np.empty((self._model.classes, *whole.shape), np.float32)
        for box, (probabilities,) in loop.results(loop.cut(whole, TILE_BYTES, self._tile)):
            result[:, *box.within(whole)] = probabilities
        return result[:, 0]

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Array(Source):
    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels, self.path, self.chunk = pixels, Path(), (1, pixels.shape[2])
        self.grid, self.channels, self.dtype = Grid(*pixels.shape[1:]), len(pixels), pixels.dtype

    def read(self, plane: tuple[int, ...], rows: slice, cols: slice) -> np.ndarray:
        return self._pixels[:, rows, cols]

    def close(self) -> None:
        """It holds nothing open."""


def _as_channels(array: np.ndarray, channels: int) -> np.ndarray:
    if array.dtype.kind not in "buif":
        raise UsageError(f"an image holds real numbers, not {array.dtype}")
    dtype = np.uint8 if array.dtype == bool else np.float64 if array.itemsize > 8 else array.dtype.newbyteorder("=")
    array = array.astype(dtype, copy=False)
    if array.ndim == 2 and channels == 1:
        return array[None]
    if array.ndim == 3 and channels in (array.shape[0], array.shape[2]):
        return array if array.shape[0] == channels else np.moveaxis(array, 2, 0)
    wanted = "(y, x)" if channels == 1 else f"({channels}, y, x) or (y, x, {channels})"
    raise UsageError(f"this model takes one image as {wanted}, not an array of {array.shape}")
