"""Train a patch classifier on a folder of images and a folder of labels, with PyTorch. See docs/training.md."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click
import torch
from torch.nn import functional
from train_crops import Crops
from train_examples import read_examples
from train_network import WINDOW, Network

from gpuclassify.analysis.label_map import LabelMap
from gpuclassify.analysis.pairs import Pair, pair_files
from gpuclassify.analysis.scores import IGNORED
from gpuclassify.commands.common.messages import show_messages
from gpuclassify.errors import GpuClassifyError, OutputError, UsageError
from gpuclassify.model import limits, native
from gpuclassify.model.layers import InvalidModel
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization

log = logging.getLogger("gpuclassify.train")

CROP = 112
STEP = 2
"""Next-door windows teach nearly the same thing, so training takes every second one, for a third of the work."""
BATCHES_AT_ONCE = 8
"""Augmentation is many small operations, which a GPU does no slower for several batches than for one."""
AVERAGED_STEPS = 50
"""For the normalisations' statistics. Early on it is fewer, or a short run would save stale ones."""
WARM_UP = 0.03
WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class Recipe:
    steps: int
    seconds: float
    batch: int
    rate: float
    zoom: float
    augment: float
    seed: int


def batches(crops: Crops, recipe: Recipe) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Crops, and the classes at the centres of their windows."""
    centres = slice(WINDOW // 2, CROP - WINDOW // 2, STEP)
    while True:
        pixels, labels = crops.draw(recipe.batch * BATCHES_AT_ONCE, CROP, recipe.zoom, recipe.augment)
        yield from zip(pixels.split(recipe.batch), labels[:, centres, centres].split(recipe.batch), strict=True)


def optimisers(network: Network) -> list[torch.optim.Optimizer]:
    """Muon for the two large convolutions, which it fits in fewer steps, and AdamW for the rest."""
    large = list(network.matrices)[1:]
    rest = [tensor for tensor in network.parameters() if not any(tensor is other for other in large)]
    return [
        torch.optim.Muon(large, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, weight_decay=WEIGHT_DECAY),
    ]


def fit(network: Network, crops: Crops, recipe: Recipe) -> int:
    """Train in place, with a rate that warms up and then falls to zero. Returns the number of steps taken."""
    updaters, shown = optimisers(network), 0
    for step, (pixels, labels) in enumerate(batches(crops, recipe)):
        now = time.monotonic()
        if step <= 1:  # The first step tunes the convolutions, which takes seconds.
            start = now
        progress = max((step + 0.5) / recipe.steps, (now - start) / recipe.seconds)
        if progress >= 1:
            break
        network.average_over(min(1 + step / 3, AVERAGED_STEPS))
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=pixels.is_cuda):
            scores = network(pixels, STEP)
        # Unlike a mean, this stays finite when no pixel of a batch has a label.
        losses = functional.cross_entropy(scores.float(), labels, ignore_index=IGNORED, reduction="none")
        loss = losses.sum() / (labels != IGNORED).sum().clamp(min=1)
        network.zero_grad()
        loss.backward()
        for updater in updaters:
            updater.param_groups[0]["lr"] = recipe.rate * min(progress / WARM_UP, 1 - progress)
            updater.step()
        if progress * 10 >= shown:
            shown = int(progress * 10) + 1
            log.info("%3.0f%%  step %d  %.0f s  loss %.3f", 100 * progress, step, now - start, loss.item())
    return step


def split(pairs: list[Pair], patterns: tuple[str, ...]) -> tuple[list[Pair], list[Pair]]:
    """Those to train on, and those held out. A mistyped pattern must not let a test image into training."""
    for pattern in patterns:
        if not any(fnmatchcase(pair.name, pattern) for pair in pairs):
            raise UsageError(f"--hold-out {pattern!r} matches no name; names have no extension, as {pairs[0].name!r}")
    held = [pair for pair in pairs if any(fnmatchcase(pair.name, pattern) for pattern in patterns)]
    return [pair for pair in pairs if pair not in held], held


def check_output(output: Path, overwrite: bool) -> None:
    """Before the training, which a failure to save would waste."""
    if output.exists() and not overwrite:
        raise OutputError(output, "it exists; give --overwrite to replace it")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise OutputError(output, f"cannot write there ({error.strerror})") from None


def train(images: Path, labels: Path, options: dict[str, Any]) -> Model:
    recipe = Recipe(**{item.name: options[item.name] for item in fields(Recipe)})
    names = tuple(name.strip() for name in options["class_names"].split(","))
    torch.manual_seed(recipe.seed)
    network = Network(len(names))
    untrained = Model(network.export(), (WINDOW, WINDOW), 1, names, Normalization())
    limits.check_model(untrained)
    label_map = LabelMap.parse(options["label_map"], options["ignore"], untrained)
    trained, held = split(pair_files(images, labels, options["label_suffix"], False).pairs, options["hold_out"])
    examples = [example for pair in trained for example in read_examples(pair, label_map)]
    if not examples:
        raise UsageError("no labelled pixel is left to train on")
    for number, name in enumerate(names):
        if not any((example.classes == number).any() for example in examples):
            log.warning("no pixel is labelled as %s: check --label-map", name)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    log.info("Training on the %s. Planes: %d", "CPU" if device.type == "cpu" else "GPU", len(examples))
    torch.backends.cudnn.benchmark = True
    steps = fit(network.to(device), Crops(examples, device), recipe)
    provenance = {
        "trained on": ", ".join(pair.name for pair in trained),
        "held out": ", ".join(pair.name for pair in held),
        "recipe": " ".join(f"--{key} {value}" for key, value in asdict(recipe).items()),
        "steps taken": str(steps),
        "trainer": f"scripts/train.py, PyTorch {torch.__version__}",
    }
    return replace(untrained, layers=network.export(), provenance=provenance)


@click.command(context_settings={"show_default": True})
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.argument("labels", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--class-names", required=True, metavar="A,B,...", help="The classes, in order.")
@click.option("--label-map", multiple=True, metavar="VALUE=CLASS,...", help="As for `gpuclassify evaluate`.")
@click.option("--ignore", multiple=True, metavar="VALUE,...", help="Label values not to learn from, or `other`.")
@click.option("--label-suffix", default="", metavar="TEXT", help="What the labels' names add, such as _mask.")
@click.option("--hold-out", multiple=True, metavar="PATTERN", help="Names not to train on, such as 'rat4*'.")
@click.option("--steps", default=10000, type=click.IntRange(1), help="Training steps.")
@click.option("--seconds", default=math.inf, type=click.FloatRange(1), help="Fit the schedule into this time.")
@click.option("--batch", default=32, type=click.IntRange(1), help="Crops in a step.")
@click.option("--rate", default=4e-3, type=click.FloatRange(0, 1, min_open=True), help="The peak learning rate.")
@click.option("--zoom", default=1.5, type=click.FloatRange(1, 8), help="Scale crops up and down by up to this factor.")
@click.option("--augment", default=1.0, type=click.FloatRange(0, 4), help="Strength of the shading, blur and noise.")
@click.option("--seed", default=0, type=click.IntRange(0, 2**32))
@click.option("--overwrite", is_flag=True, help="Replace OUTPUT if it exists.")
def main(images: Path, labels: Path, output: Path, overwrite: bool, **options: Any) -> None:
    """Train on IMAGES and LABELS, whose files are paired by name, and write the model to OUTPUT."""
    try:
        with show_messages():
            check_output(output, overwrite)
            native.write(train(images, labels, options), output)
    except InvalidModel as error:
        raise click.ClickException(f"no usable model: {error}") from None
    except GpuClassifyError as error:
        raise click.ClickException(str(error)) from None
    click.echo(output)


if __name__ == "__main__":
    main()
