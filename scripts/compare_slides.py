"""Times `classify --patches --mask tissue` from slides to tables, beside PyTorch with an OpenSlide loader.

    python scripts/compare_slides.py CMU-1-Small-Region.svs FOLDER [--network resnet50] [OPTIONS OF CLASSIFY]

FOLDER gets the slides and the networks, unless it has them already. The slides repeat the JPEG tiles of the given one.
Our time runs from the staged weights to the last table, and holds finding the tissue. The peer is told where our
patches lie, runs under autocast, and is timed once each of its workers has given a batch.
It needs timm and OpenSlide.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import click
import numpy as np
import openslide
import tifffile
import torch
import torch_backbones
import torch_unets
from harness import PASS_ON, measure
from PIL import Image
from scipy.ndimage import gaussian_filter

BACKBONES = {"resnet50": "resnet50", "vit-b16": "vit_base_patch16_224", "vit-l16": "vit_large_patch16_224"}
WINDOW = 224
OPTIONS = ("--patches", "--mask=tissue", "--normalize=imagenet", "--classes=all")
MEAN = (0.485, 0.456, 0.406)
DEVIATION = (0.229, 0.224, 0.225)

SLIDE_TILES = ((128, 192), (96, 128))
"""The rows and columns of tiles that the slides have in turn. Of 240 pixels, they make 1.4 and 0.7 gigapixels."""
REDUCTIONS = (4, 16)
TISSUE_SHARE = 0.5
TISSUE_SIGMA_TILES = 8
STAINED_TILES = 32
MAKING_THREADS = 8

LOADER_WORKERS = 16
BATCH = 128
MAX_ERROR = 0.1
"""Each side may be half of this from the exact probability."""
MIN_PROBABILITY = 1e-30


def make_slide(original: Path, path: Path, number: int) -> None:
    """An Aperio slide with some islands of tissue, from the original's most detailed tiles and one of glass."""
    with tifffile.TiffFile(original) as tiff:
        page: Any = tiff.pages.first
        tiles = np.concatenate([pixels for pixels, _, _ in page.segments(maxworkers=1)])
    content = original.read_bytes()
    encoded = [content[start : start + size] for start, size in zip(page.dataoffsets, page.databytecounts, strict=True)]
    side = page.tilewidth
    by_bytes = np.argsort(page.databytecounts)
    glass = by_bytes[len(by_bytes) // 4]  # The very smallest lie at the edge, and are mostly padding.
    stained = by_bytes[-STAINED_TILES:]

    random = np.random.default_rng(number)
    rows, cols = SLIDE_TILES[number % len(SLIDE_TILES)]
    relief = gaussian_filter(random.normal(size=(rows, cols)), TISSUE_SIGMA_TILES)
    is_tissue = relief < np.quantile(relief, TISSUE_SHARE)
    chosen = np.where(is_tissue, random.choice(stained, relief.shape), glass)

    description = "Aperio Image Library\nBenchmark|MPP = 0.5"
    layout: dict[str, Any] = {"tile": (side, side), "compression": "jpeg", "photometric": "rgb", "metadata": None}
    with tifffile.TiffWriter(path) as file:
        file.write(
            (encoded[index] for index in chosen.flat),
            shape=(rows * side, cols * side, 3),
            dtype=np.uint8,
            jpegtables=page.jpegtables,
            compressionargs={"outcolorspace": "rgb"},
            subsampling=(1, 1),
            description=description,
            **layout,
        )
        file.write(tiles[chosen, 0, 0], photometric="rgb", description=description, metadata=None)  # The thumbnail.
        for reduction in REDUCTIONS:
            reduced = np.array([Image.fromarray(tile).reduce(reduction) for tile in tiles])
            level = reduced[chosen].swapaxes(1, 2).reshape(rows * side // reduction, -1, 3)
            file.write(level, description=description, **layout)


@cache
def open_slide(path: Path) -> openslide.OpenSlide:
    return openslide.OpenSlide(path)


class Patches(torch.utils.data.Dataset):
    """The patches that some tables list, as 8-bit (y, x, RGB)."""

    def __init__(self, tables: dict[Path, np.ndarray]) -> None:
        self._places = [(path, (int(x), int(y))) for path, table in tables.items() for x, y in table[:, :2].tolist()]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> np.ndarray:
        path, corner = self._places[number]
        return np.array(open_slide(path).read_region(corner, 0, (WINDOW, WINDOW)).convert("RGB"))


@torch.inference_mode()
def run_peer(network: torch.nn.Module, patches: Patches, seconds: float) -> tuple[np.ndarray, float]:
    """The probabilities of the patches that PyTorch gets through in about so long, and its patches a second."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    mean = 255 * torch.tensor(MEAN, device=device)
    deviation = 255 * torch.tensor(DEVIATION, device=device)

    def classify(batch: torch.Tensor) -> torch.Tensor:
        scaled = (batch.to(device, non_blocking=True) - mean) / deviation
        with torch.autocast(device, enabled=device == "cuda"):
            return network(scaled.permute(0, 3, 1, 2)).softmax(1)

    classify(torch.zeros(BATCH, WINDOW, WINDOW, 3, dtype=torch.uint8)).cpu()
    batches = iter(torch.utils.data.DataLoader(patches, BATCH, num_workers=LOADER_WORKERS, pin_memory=True))
    results = [classify(next(batches)) for _ in range(LOADER_WORKERS)]  # The workers' first batches come all at once.
    began = time.perf_counter()
    for batch in batches:
        results.append(classify(batch))
        if time.perf_counter() - began > seconds:
            break
    probabilities = torch.cat(results).cpu().numpy()
    return probabilities, (len(probabilities) - LOADER_WORKERS * BATCH) / (time.perf_counter() - began)


def check_agreement(ours: np.ndarray, theirs: np.ndarray) -> None:
    """A random network may be sure of one class everywhere. The logarithms still tell one patch from the next."""
    error = abs(ours - theirs).max()
    our_logs, their_logs = np.log(np.maximum([ours, theirs], MIN_PROBABILITY))
    log_error = abs(our_logs - their_logs).mean()
    log_spread = abs(np.diff(their_logs, axis=0)).mean()
    print(
        f"    The probabilities differ by at most {error:.1e}. "
        f"Their logarithms differ by {log_error:.1e} on average, and those of neighbours by {log_spread:.1e}.",
        flush=True,
    )
    if error > MAX_ERROR:
        raise click.ClickException("the two disagree")


def compare(name: str, slides: Path, model: Path, options: tuple[str, ...], peer_seconds: float) -> None:
    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        results = Path(folder, "out")
        ours = measure(slides, results, str(model), [*OPTIONS, *options])
        tables = {
            path: np.loadtxt(results / f"{path.stem}_classified_patches.csv", delimiter=",", skiprows=1, ndmin=2)
            for path in sorted(slides.iterdir())
        }
    probabilities = np.concatenate(list(tables.values()))[:, 4:]
    rate = ours.report["pixels_per_second"]
    print(f"{name}, {len(probabilities):,} patches: {ours}", flush=True)
    if not peer_seconds:
        return

    network = torch_backbones.build(BACKBONES[name], is_unet=False)
    theirs, their_rate = run_peer(network, Patches(tables), peer_seconds)
    print(
        f"    PyTorch: {their_rate:,.0f} patches/s, over {len(theirs):,}. Ours is {rate / their_rate:.2f} times that."
    )
    check_agreement(probabilities[: len(theirs)], theirs)


@click.command(context_settings=PASS_ON, help=__doc__)
@click.argument("original", type=click.Path(exists=True, path_type=Path))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@click.option("--network", "names", multiple=True, default=list(BACKBONES), type=click.Choice(list(BACKBONES)))
@click.option("--slides", "count", default=16, show_default=True)
@click.option("--peer-seconds", default=5.0, show_default=True, help="0 leaves the peer out.")
@click.option("--prepare", is_flag=True, help="Only fill FOLDER, and compile the kernels.")
def main(
    original: Path,
    folder: Path,
    options: tuple[str, ...],
    names: tuple[str, ...],
    count: int,
    peer_seconds: float,
    prepare: bool,
) -> None:
    slides = folder / "slides"
    slides.mkdir(parents=True, exist_ok=True)
    missing = [number for number in range(count) if not (slides / f"{number}.svs").exists()]
    with ThreadPoolExecutor(MAKING_THREADS) as threads:
        list(threads.map(lambda number: make_slide(original, slides / f"{number}.svs", number), missing))

    for name in names:
        model = folder / f"{name}.onnx"
        if not model.exists():
            network = torch_backbones.build(BACKBONES[name], is_unet=False)
            torch_unets.export(network, 2, model, torch_backbones.CHANNELS, (WINDOW, WINDOW))
            with tempfile.TemporaryDirectory(dir=folder) as results:  # This compiles, and makes the probe of fp16.
                measure(original, Path(results, "out"), str(model), [*OPTIONS, *options])
        if not prepare:
            compare(name, slides, model, options, peer_seconds)


if __name__ == "__main__":
    main()
