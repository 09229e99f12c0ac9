"""Times `classify` from files to ids, on many copies of a mosaic. With a Cellpose model, Cellpose itself runs too.

    python scripts/compare_cells.py nuclei.tif MODEL [--copies 512] [OPTIONS OF CLASSIFY]

Cellpose must be installed for its models. It gets the mosaic in memory, and its best time counts. Both compile their
kernels first, side by side and untimed, which takes Cellpose about 20 seconds.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import skimage
import tifffile
from harness import PASS_ON, folder_option, measure

from gpuclassify.model.formats.detect import Container, detect

MIN_IOU = 0.75
WARM_UP_SIDE = 700
"""Cellpose warms up on a corner of the mosaic that fills one of its batches."""


class Ours:
    """The command, on copies of a mosaic in a folder. Making one fills the kernel cache."""

    def __init__(self, folder: Path, mosaic: np.ndarray, copies: int, model: Path, options: tuple[str, ...]) -> None:
        self._folder = folder
        self._model = str(model)
        self._options = ["--no-probabilities", *options]
        write_copies(folder / "in", mosaic, copies)
        measure(folder / "in/0.tif", folder / "warm-up", self._model, self._options)

    def run(self) -> tuple[np.ndarray, float]:
        """The ids of one copy, and the pixels a second."""
        timed = measure(self._folder / "in", self._folder / "out", self._model, self._options)
        ids = tifffile.imread(self._folder / "out/0_classified_instances.tif")
        print(f"gpuclassify, {ids.max()} objects in each: {timed}", flush=True)
        return ids, timed.report["pixels_per_second"]


class Cellpose:
    """Cellpose with its defaults, on a GPU if there is one. Making one warms it up."""

    def __init__(self, mosaic: np.ndarray, weights: Path) -> None:
        from cellpose import models

        self._mosaic = mosaic
        self._model = models.CellposeModel(gpu=True, pretrained_model=str(weights))
        self._model.eval(mosaic[:WARM_UP_SIDE, :WARM_UP_SIDE], channels=[0, 0])

    def run(self, repeats: int) -> tuple[np.ndarray, float]:
        """The ids of the mosaic, and the pixels a second."""
        seconds = []
        for _ in range(repeats):
            began = time.perf_counter()
            ids = self._model.eval(self._mosaic, channels=[0, 0])[0]
            seconds.append(time.perf_counter() - began)
        rate = self._mosaic.size / min(seconds)
        print(f"Cellpose on {self._model.device}, {ids.max()} objects: {rate / 1e6:.3f} Mpx/s", flush=True)
        return ids, rate


def compare(ours: Ours, cellpose: Cellpose, repeats: int) -> None:
    our_ids, our_rate = ours.run()
    their_ids, their_rate = cellpose.run(repeats)
    print(f"That is {our_rate / their_rate:.1f} times as fast.")
    print(f"The ids agree by an F1 of {f1(our_ids, their_ids):.4f}, at an overlap of {MIN_IOU}.", flush=True)


def f1(first: np.ndarray, second: np.ndarray) -> float:
    """The share of both arrays' objects that have a partner in the other. Ids run from 1 to N."""
    table = skimage.metrics.contingency_table(first, second, sparse_type="array").tocoo()
    unions = table.sum(1)[table.row] + table.sum(0)[table.col] - table.data
    is_match = (table.row > 0) & (table.col > 0) & (table.data >= MIN_IOU * unions)
    return 2 * is_match.sum() / (int(first.max()) + int(second.max()))


def make_mosaic(image: Path, side: int) -> np.ndarray:
    return np.pad(tifffile.imread(image), ((0, side), (0, side)), "symmetric")[:side, :side]


def write_copies(folder: Path, mosaic: np.ndarray, copies: int) -> None:
    folder.mkdir()
    for number in range(copies):
        tifffile.imwrite(folder / f"{number}.tif", mosaic)


@click.command(context_settings=PASS_ON, help=__doc__)
@click.argument("image", type=click.Path(exists=True, path_type=Path))
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@click.option("--copies", default=512, show_default=True)
@click.option("--side", default=2048, show_default=True, help="Of the mosaic, which mirrors IMAGE.")
@click.option("--repeats", default=3, show_default=True, help="How often Cellpose is timed.")
@folder_option
def main(
    image: Path, model: Path, options: tuple[str, ...], copies: int, side: int, repeats: int, folder: str | None
) -> None:
    mosaic = make_mosaic(image, side)
    with tempfile.TemporaryDirectory(dir=folder) as name, ThreadPoolExecutor() as threads:
        ours = threads.submit(Ours, Path(name), mosaic, copies, model, options)
        if model.exists() and detect(model) is Container.CELLPOSE:
            cellpose = Cellpose(mosaic, model)
            compare(ours.result(), cellpose, repeats)
        else:
            ours.result().run()


if __name__ == "__main__":
    main()
