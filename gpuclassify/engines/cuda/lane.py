"""One tile's way to the GPU and back."""

from dataclasses import dataclass

import numpy as np

from gpuclassify.engines.base.interface import Request, Tile
from gpuclassify.engines.base.pixels import label_type
from gpuclassify.gpu.driver import NO_BUFFER, Driver
from gpuclassify.kernels import pixels
from gpuclassify.kernels.operands import round_up
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import percentile_ranks


@dataclass(frozen=True)
class Parcel:
    """Views of a lane's pinned memory, and the kernels' arguments that name the same parts on the device."""

    state: np.ndarray
    probabilities: np.ndarray
    labels: np.ndarray
    input: np.ndarray
    output: np.ndarray
    up: slice
    down: slice


def parts_of(tile: Tile, request: Request, model: Model) -> list[tuple[tuple[int, ...], np.dtype]]:
    """Raw pixels, stretches, wanted classes, state, probabilities and labels. The state goes both up and down."""
    shape, bands = tile.results.shape, len(request.classes)
    return [
        (tile.pixels.shape, tile.pixels.dtype),
        ((model.channels, 4), np.dtype(np.float64)),
        ((bands,), np.dtype(np.int32)),
        ((), pixels.STATE),
        ((bands, *shape), np.dtype(request.dtype)),
        (shape if request.labels else (0,), label_type(model.classes)),
    ]


class Lane:
    """A stream, with a pinned buffer and its twin on the device. Both grow as needed."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.stream = driver, driver.stream()
        self.start, self.uploaded, self.begun, self.prepared, self.computed, self.end = (
            driver.event() for _ in range(6)
        )
        self.release()

    def release(self) -> None:
        self._host, self._device = np.empty(0, np.uint8), NO_BUFFER

    def pack(self, tile: Tile, request: Request, model: Model) -> Parcel:
        """Copy a tile of uint8, uint16 or float32 into pinned memory."""
        parts, starts = parts_of(tile, request, model), [0]
        for shape, dtype in parts:
            starts.append(round_up(starts[-1] + int(np.prod(shape)) * dtype.itemsize, 256))
        if starts[-1] > self._device.size:
            self.release()
            size = round_up(starts[-1] * 9 // 8, 1 << 16)  # The next tile may have a little more halo.
            self._host, self._device = self._driver.pinned(size), self._driver.allocate(size)
        raw, stretches, wanted, state, probabilities, labels = (
            np.ndarray(shape, dtype, self._host, start) for (shape, dtype), start in zip(parts, starts, strict=False)
        )
        raw[...], stretches[...], wanted[...], state[...] = tile.pixels, tile.scaling or 0, request.classes, 0
        raw_at, stretches_at, wanted_at, state_at, probabilities_at, labels_at, _ = (
            self._device.address + start for start in starts
        )
        source = pixels.struct(
            pixels.INPUT, raw=raw_at, stretches=stretches_at if tile.scaling else 0, state=state_at,
            bytes=raw.itemsize, channels=len(raw), shape=tile.box.shape, ranks=percentile_ranks(raw.size),
        )  # fmt: skip
        result = pixels.struct(
            pixels.OUTPUT, wanted=wanted_at, probabilities=probabilities_at, labels=labels_at * request.labels,
            state=state_at, threshold=-1 if request.threshold is None else request.threshold, classes=model.classes,
            bands=len(wanted), bytes=probabilities.itemsize, shape=tile.results.shape, passes=len(tile.votes),
        )  # fmt: skip
        return Parcel(state, probabilities, labels, source, result, slice(0, starts[4]), slice(starts[3], starts[6]))

    def upload(self, parcel: Parcel) -> None:
        self._driver.record(self.start, self.stream)
        self._driver.upload(self._device.address, self._host[parcel.up], self.stream)
        self._driver.record(self.uploaded, self.stream)

    def download(self, parcel: Parcel) -> dict[str, float]:
        """Wait for the results. Returns the seconds of each stage."""
        driver = self._driver
        driver.follow(self.stream, self.computed)
        driver.download(self._host[parcel.down], self._device.address + parcel.down.start, self.stream)
        driver.record(self.end, self.stream)
        driver.finish(self.end)
        return {
            "upload": driver.seconds(self.start, self.uploaded),
            "normalise": driver.seconds(self.begun, self.prepared),
            "classify": driver.seconds(self.prepared, self.computed),
            "download": driver.seconds(self.computed, self.end),
        }
