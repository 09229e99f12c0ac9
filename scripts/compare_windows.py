"""Time image models on the CPU, from file to file, beside bare ONNX Runtime and MONAI, in one run.

    pip install monai
    python scripts/compare_windows.py

Our time holds reading the model and the image, and writing every class. The peers' holds the network alone, on an image
that is already in memory. The contenders take turns, and the best round of each counts.
"""

import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import onnxruntime
import tifffile
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import BasicUNet

from gpuclassify.cli import main as gpuclassify
from gpuclassify.engines.cpu.machine import usable_cores

WIDTHS = (16, 32, 64, 128, 256, 16)


def export(norm: str, path: Path) -> torch.nn.Module:
    torch.manual_seed(0)
    network = BasicUNet(2, 1, 3, WIDTHS, norm=norm).eval()
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 1, 64, 64),)
        torch.onnx.export(network, example, path, dynamo=False, input_names=["x"], dynamic_axes={"x": [0, 2, 3]})
    return network


def ours(folder: Path, model: Path, *options: str) -> np.ndarray:
    result = Path(tempfile.mkdtemp(dir=folder))
    arguments = ["classify", folder / "image.tif", result, model, "--device=cpu", "--normalize=0:255"]
    gpuclassify([*map(str, arguments), "--classes=all", "--dtype=float32", *options], standalone_mode=False)
    return tifffile.imread(next(result.glob("*.tif")))


def race(title: str, we: Callable[[], np.ndarray], peer: Callable[[], torch.Tensor], rounds: int, pixels: int) -> None:
    seconds, results = np.zeros((rounds, 2, 2)), {}
    for turn, side in np.ndindex(rounds, 2):
        start = time.perf_counter(), sum(os.times()[:4])
        results[side] = (we, peer)[side]()
        seconds[turn, side] = np.subtract((time.perf_counter(), sum(os.times()[:4])), start)
    (our_wall, our_cpu), (peer_wall, peer_cpu) = seconds.min(0)
    error = np.abs(results[0] - torch.as_tensor(results[1])[0].softmax(0).numpy()).max()
    click.echo(
        f"{title}: {pixels / our_wall / 1e6:.3f} against {pixels / peer_wall / 1e6:.3f} Mpx/s, a ratio of "
        f"{peer_wall / our_wall:.2f}, or {peer_cpu / our_cpu:.2f} by CPU seconds; they differ by at most {error:.0e}"
    )


@click.command(help=__doc__)
@click.option("--side", default=2048, show_default=True)
@click.option("--window", default=512, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(side: int, window: int, rounds: int) -> None:
    torch.set_num_threads(usable_cores())
    torch.set_grad_enabled(False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Waiting would count as CPU seconds.
    pixels = np.random.default_rng(0).integers(0, 256, (side, side), np.uint8)
    image = (pixels / 255).astype(np.float32)[None, None]
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), Path(name, "unet.onnx")
        tifffile.imwrite(folder / "image.tif", pixels)
        export("batch", model)
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        race(
            "Local, against ONNX Runtime",
            lambda: ours(folder, model),
            lambda: torch.from_numpy(session.run(None, {"x": image})[0]),
            rounds,
            pixels.size,
        )
        network = export("instance", model)
        bell = torch.exp(-(((torch.arange(window) - window // 2) / (window / 8)) ** 2) / 2)
        weights = torch.outer(bell, bell)  # nnU-Net's. MONAI's own Gaussian has a floor.
        race(
            "Global, against MONAI",
            lambda: ours(folder, model, f"--window={window}"),
            lambda: sliding_window_inference(torch.from_numpy(image), window, 1, network, 0.5, roi_weight_map=weights),
            rounds,
            pixels.size,
        )


if __name__ == "__main__":
    main()
