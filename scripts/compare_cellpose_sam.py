"""Times `classify` with a network of Cellpose-SAM's shape, from files to its maps, and then cellpose 4 itself.

    python scripts/compare_cellpose_sam.py nuclei.tif WEIGHTS [--copies 32] [OPTIONS OF CLASSIFY]

If the file WEIGHTS does not exist, it is made with random weights, which find no objects. Cellpose gets the image in
memory and makes no masks, and its best of three times counts.
"""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import tifffile
import torch
from cellpose.models import CellposeModel
from cellpose.vit import CPSAM
from compare_cells import make_mosaic, write_copies
from harness import PASS_ON, folder_option, measure
from scipy.special import expit

REPEATS = 3
BACKGROUND_LOGIT = -3.0
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def save_random_weights(path: Path) -> None:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        network = CPSAM()
    for name, tensor in network.named_parameters():
        if "pos" in name:  # The tables of positions begin as zeros, which would cost less than trained ones.
            tensor.normal_(std=0.1)
    network.out.bias.view(3, -1)[-1] = BACKGROUND_LOGIT
    torch.save(network.cpu().state_dict(), path)


def run_cellpose(model: CellposeModel, image: np.ndarray) -> tuple[np.ndarray, float]:
    """Cellpose's probabilities with its defaults, and its pixels a second."""
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        _, (_, _, logits), _ = model.eval(image, compute_masks=False)
        seconds.append(time.perf_counter() - began)
    return expit(logits), image.size / min(seconds)


@click.command(context_settings=PASS_ON, help=__doc__)
@click.argument("image", type=click.Path(exists=True, path_type=Path))
@click.argument("weights", type=click.Path(path_type=Path))
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@click.option("--copies", default=32, show_default=True)
@click.option("--side", default=2048, show_default=True, help="Of the mosaic, which mirrors IMAGE.")
@folder_option
def main(image: Path, weights: Path, options: tuple[str, ...], copies: int, side: int, folder: str | None) -> None:
    if not weights.exists():
        save_random_weights(weights)
    mosaic = make_mosaic(image, side)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        inputs = Path(name, "in")
        results = Path(name, "out")
        write_copies(inputs, mosaic, copies)
        ours = measure(inputs, results, str(weights), ["--classes=1", "--dtype=float32", *options])
        probabilities = tifffile.imread(results / "0_classified.tif")
    print(f"gpuclassify: {ours}", flush=True)

    theirs, rate = run_cellpose(CellposeModel(pretrained_model=str(weights), device=torch.device(DEVICE)), mosaic)
    print(f"Cellpose, in bfloat16: {rate / 1e6:.3f} Mpx/s")
    print(f"That is {ours.report['pixels_per_second'] / rate:.1f} times as fast.")
    print(f"The probabilities differ by at most {np.abs(probabilities - theirs).max():.1e}.")


if __name__ == "__main__":
    main()
