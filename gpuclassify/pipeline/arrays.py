"""Arrays as the tile loop's input and output."""

import mmap
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.errors import UsageError
from gpuclassify.images.base.source import Grid, Source
from gpuclassify.model.network import Model
from gpuclassify.pipeline.adapting import channel_words
from gpuclassify.pipeline.loop import TileLoop
from gpuclassify.pipeline.products.objects import Numbering, Seams

TILE_BYTES = 2**28
COPY_THREADS = 8
MIN_STRIP_BYTES = 2**22
"""Less than this is not worth a thread of its own to copy."""
MAX_COLOURS = 4
"""A last axis this short holds a picture's colours, and not the columns of a stack."""


class ArraySource(Source):
    """An array (channel, ..., y, x) as an open image. The axis before y is the depth."""

    def __init__(self, pixels: Any) -> None:
        self.channels, *stack, height, width = pixels.shape
        self._pixels = pixels
        self.path = Path()
        self.dtype = pixels.dtype
        axes = "Z".rjust(len(stack), "T") if stack else ""
        self.grid = Grid(height, width, tuple(stack), axes)
        self.chunk = (1, width)
        self.chunk_planes = (1,) * len(stack)

    def read(self, plane: tuple[int | slice, ...], rows: slice, cols: slice) -> np.ndarray:
        return self._pixels[:, *plane, rows, cols]

    def close(self) -> None:
        """It holds nothing open."""


def channel_numbers(chosen: Any, model: Model) -> list[int]:
    """The option `channel`, as it applies to arrays."""
    words = channel_words(chosen)
    if not all(re.fullmatch(r" *[0-9]{1,9} *", word) for word in words):
        raise UsageError(f"an array's channels have no names: give channel as numbers from 0, not {chosen!r}")
    if len(words) != model.channels:
        raise UsageError(f"channel names {len(words)}, and this model takes {model.channels}")
    return list(map(int, words))


def as_channels(array: Any, model: Model, chosen: list[int] | None = None) -> Any:
    """A NumPy or Dask array as (channel, ..., y, x), in a type that the engines take. `chosen` picks channels."""
    if array.dtype.kind not in "buif":
        raise UsageError(f"an image holds real numbers, not {array.dtype}")
    if np.isnan(array.shape).any():
        raise UsageError("this Dask array's size is unknown: call its compute_chunk_sizes()")
    array = array.astype(_engine_dtype(array.dtype), copy=False)

    channels = model.channels
    axes = model.footprint.axes
    has_extra_axes = array.ndim > axes
    if chosen:
        return _chosen_channels(array, axes, chosen)
    if has_extra_axes and array.shape[0] == channels and (channels > 1 or array.ndim == axes + 1):
        return array
    if has_extra_axes and array.shape[-1] == channels:
        return array.transpose(array.ndim - 1, *range(array.ndim - 1))

    is_grey = array.ndim == axes or (has_extra_axes and array.shape[-1] > MAX_COLOURS)
    if channels == 1 and is_grey:
        if isinstance(array, np.ndarray):
            return array[None]
        return array.map_blocks(np.expand_dims, 0, new_axis=0)  # To index a Dask array would list all its chunks.

    sides = "y, x" if axes == 2 else "z, y, x"
    what = "image" if axes == 2 else "volume"
    wanted = f"({sides})" if channels == 1 else f"({channels}, {sides}) or ({sides}, {channels})"
    raise UsageError(f"this model takes one {what} as {wanted}, or a stack of them, not an array of {array.shape}")


def _chosen_channels(array: Any, axes: int, chosen: list[int]) -> Any:
    """Channels lie along the first axis, unless the last is as short as a picture's colours."""
    if array.ndim == axes:
        array = array[None]
    elif array.ndim > axes and array.shape[-1] <= MAX_COLOURS:
        array = array.transpose(array.ndim - 1, *range(array.ndim - 1))
    if array.ndim <= axes or max(chosen) >= len(array):
        raise UsageError(f"this array has no channel {max(chosen)}")
    return array[chosen]


def inverted(pixels: Any) -> Any:
    """A NumPy or Dask array with dark and bright swapped, as `--invert` does to a file of its type."""
    return -pixels if pixels.dtype.kind == "f" else ~pixels


def _engine_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    if dtype.itemsize > 8:
        return np.dtype(np.float64)
    return dtype.newbyteorder("=")


def fill(
    result: np.ndarray, loop: TileLoop, boxes: Iterable[Box], tile: Triple | None, check: Callable[[], None]
) -> None:
    """Classify boxes that differ in their index alone, into (class, box, z, y, x). `check` may raise, to stop it."""
    wholes = {box.index: (number, box) for number, box in enumerate(boxes)}
    tiles = chain.from_iterable(loop.cut(whole, TILE_BYTES, tile) for _, whole in wholes.values())

    def classify(box: Box) -> None:
        check()
        number, whole = wholes[box.index]
        destination = _Destination(result[:, number][:, *box.within(whole)], copiers)
        parts = loop.classify(box, destination.take).parts
        assert parts is not None  # An array has no mask.
        destination.take(parts[0])

    with ThreadPoolExecutor(COPY_THREADS) as copiers, ThreadPoolExecutor(loop.concurrency) as threads:
        list(threads.map(classify, tiles))


class _Destination:
    """A tile's part of the result. To map and fill its new pages can take longer than the network, so threads do it."""

    def __init__(self, array: np.ndarray, threads: ThreadPoolExecutor) -> None:
        self._array = array
        self._threads = threads
        self._strips = min(array.nbytes // MIN_STRIP_BYTES, COPY_THREADS)
        self._mapping = []
        if self._strips > 1:  # The pages are mapped while the network runs.
            one_value_a_page = array[..., :: mmap.PAGESIZE // array.itemsize]
            self._mapping = [threads.submit(np.copyto, strip, 0) for strip in self._split(one_value_a_page)]

    def take(self, probabilities: np.ndarray) -> np.ndarray:
        """Copy the tile's probabilities here, unless they are here already."""
        if probabilities is self._array:
            return self._array
        if self._strips > 1:
            wait(self._mapping)
            list(self._threads.map(np.copyto, self._split(self._array), self._split(probabilities)))
        else:
            np.copyto(self._array, probabilities)
        return self._array

    def _split(self, array: np.ndarray) -> list[np.ndarray]:
        return np.array_split(array, self._strips, axis=-2)


def find_objects(loop: TileLoop, tile: Triple | None, check: Callable[[], None]) -> np.ndarray:
    """The ids of a whole input, from a loop whose one product is the instances. `check` may raise, to stop it."""
    frame = loop.reader.geometry.output
    wholes = (replace(frame.extent, index=index) for index in np.ndindex(frame.loops))
    parts = []
    seams = Seams()
    for box, (runs,) in loop.results(chain.from_iterable(loop.cut(whole, TILE_BYTES, tile) for whole in wholes)):
        check()
        parts.append((box, runs))
        seams.add(runs.seams)

    numbering = Numbering((runs.names for _, runs in parts), seams)
    ids = np.empty((*frame.loops, *frame.extent.shape), numbering.dtype)
    for box, runs in parts:
        ids[box.index][box.within(frame.extent)] = numbering.apply(runs)[0]
    return ids.reshape(frame.grid.shape)
