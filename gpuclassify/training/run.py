"""One training, from the files to the saved model and its held-out score."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuclassify import __version__
from gpuclassify.analysis.label_map import LabelMap
from gpuclassify.analysis.objects.matching import Matches, match_ids
from gpuclassify.analysis.pairs import ImagePair, pair_files
from gpuclassify.analysis.scores import IGNORED, Counts
from gpuclassify.errors import DeviceError, UsageError
from gpuclassify.model import limits
from gpuclassify.model.decoders import Watershed
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.formats import native
from gpuclassify.model.network import READ_WITH, Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.notices import NoticeCounter
from gpuclassify.options.keywords import Options
from gpuclassify.pipeline.api import Classifier
from gpuclassify.pipeline.settings import make_settings
from gpuclassify.pipeline.tiles.scale.factors import Sizes, choose_scale, spell_size
from gpuclassify.storage.outputs import check_outputs
from gpuclassify.training.crops import Crops
from gpuclassify.training.examples import (
    Example,
    ExampleReader,
    are_scribbles,
    at_size,
    median_size,
    parse_working_size,
)
from gpuclassify.training.fit import fit
from gpuclassify.training.network import Network
from gpuclassify.training.patch import PatchNetwork
from gpuclassify.training.recipe import Recipe, choose_device
from gpuclassify.training.unet import UNet

log = logging.getLogger(__name__)

MULTICHANNEL_NORMALIZATION = "0.25%:99.75%, clip=0:1"
"""Percentiles of each channel by itself, since channels may differ widely in brightness."""


class TrainingOutcome(NamedTuple):
    model: Model
    path: Path
    is_whole: bool
    """Whether the recipe ran to its end."""


class Training:
    """Reads and checks everything, so that a mistake shows before the work. `options` are those of `train`."""

    def __init__(self, images: Path, labels: Path, output: Path, options: dict[str, Any]) -> None:
        self._output = output
        self._options = options
        self._device = choose_device(options["device"])
        self._recipe = Recipe.choose(options, self._device)
        self._names = tuple(name.strip() for name in options["class_names"].split(","))
        self._channels = len((options["channel"] or "").split(","))
        self._check_options()

        normalization = Normalization.parse(MULTICHANNEL_NORMALIZATION) if self._channels > 1 else Normalization()
        self._description: dict[str, Any] = {"class_names": self._names, "normalization": normalization}
        if options["instances"]:
            self._description["decoder"] = Watershed(objects=len(self._names) - 2, boundary=len(self._names) - 1)
        network = self._network(anisotropy=1, is_scribbled=False)
        self._recipe.check_memory(network.crop, self._device)
        untrained = network.export(**self._description)
        wanted_size = parse_working_size(options["working_size"])
        reader = self._reader(untrained)

        suffix = options["label_suffix"] or ""
        pairing = pair_files(images, labels, suffix, options["recursive"], reader.settings.read)
        inputs = [path for pair in pairing.pairs for path in (pair.image, pair.labels)]
        inputs += [*pairing.unpaired_images, *pairing.unpaired_labels]
        if size_table := reader.settings.pixel_sizes.table:
            inputs.append(size_table)
        check_outputs([output], inputs, options["overwrite"])
        check_outputs([_stopped_name(output)], inputs, overwrite=True)

        self._training_pairs, self._held_out_pairs = _split(pairing.pairs, options["hold_out"])
        with NoticeCounter() as notices:
            examples = [example for pair in self._training_pairs for example in reader.read(pair, notices)]
            held_out_examples = [example for pair in self._held_out_pairs for example in reader.read(pair, notices)]
        self._class_pixels = _count_classes(examples, self._names)
        self._is_scribbled = options["network"] == "unet" and are_scribbles(examples)

        sizes = zip(wanted_size, median_size(examples), strict=True)
        depth, height, width = (wanted or median for wanted, median in sizes)
        self._anisotropy = depth / width if depth and width else 1
        if options["working_size"] != "off":
            self._description["pixel_size"] = (depth if options["dimensions"] == 3 else None, height, width)
        sized_model = replace(untrained, **self._description)
        self._examples = at_size(examples, sized_model)
        self._held_out_examples = at_size(held_out_examples, sized_model)

    def _check_options(self) -> None:
        options = self._options
        if len(self._names) < 2:
            raise UsageError("--class-names needs two or more classes, with commas between")
        try:
            limits.check("the number of classes", len(self._names), limits.MAX_CLASSES)
            limits.check("the number of channels", self._channels, limits.MAX_INPUT_CHANNELS)
            limits.check_class_names(self._names)
        except InvalidModel as error:
            raise UsageError(f"no usable model: {error}") from None
        if options["instances"] and (len(self._names) > 3 or options["label_map"]):
            raise UsageError(
                "--instances makes its own classes, so give no --label-map, and name three, as in "
                "--class-names background,inside,boundary, or two, as in inside,boundary"
            )
        ignored = [value.strip() for value in ",".join(options["ignore"]).split(",")]
        if options["instances"] and "other" in ignored:
            raise UsageError("--ignore other would leave no id for --instances: name the values to ignore")
        if options["network"] == "patch" and (options["dimensions"] == 3 or options["widths"]):
            raise UsageError("--dimensions 3 and --widths are for the U-Net, not for --network patch")

    def _reader(self, model: Model) -> ExampleReader:
        options = self._options
        reading = ("dataset", "series", "channel", "axes", "invert", "stack", "pixel_size")
        settings = make_settings(Options({name: options[name] for name in reading}), model)
        label_map = LabelMap.parse(options["label_map"], options["ignore"], model)
        return ExampleReader(model, settings, label_map, options["label_dataset"], options["instances"])

    def _network(self, anisotropy: float, is_scribbled: bool) -> Network:
        if self._options["network"] == "patch":
            return PatchNetwork(self._channels, len(self._names))

        is_3d = self._options["dimensions"] == 3
        return UNet(self._channels, len(self._names), self._recipe.widths, anisotropy if is_3d else None, is_scribbled)

    def run(self, check: Callable[[], None]) -> TrainingOutcome:
        """Train until the recipe's end or a `KeyboardInterrupt`, which `check` may raise, and save the model."""
        recipe = self._recipe
        device = self._device
        steps = 0
        is_whole = True
        torch.manual_seed(recipe.seed)
        torch.backends.cudnn.benchmark = True
        network = self._network(self._anisotropy, self._is_scribbled)
        self._announce()

        try:
            crops = Crops(self._examples, network.crop, device, recipe.seed)
            held_out = None
            if self._held_out_examples:
                held_out = Crops(self._held_out_examples, network.crop, device, recipe.seed)
            scribbled = torch.from_numpy(self._class_pixels).float().to(device) if self._is_scribbled else None
            for steps in fit(network.to(device), crops, held_out, recipe, scribbled):  # noqa: B007
                check()
        except torch.OutOfMemoryError:
            raise DeviceError("the GPU's memory is full: lower --batch, or train on fewer or smaller images") from None
        except KeyboardInterrupt:
            if not steps:
                raise
            is_whole = False

        model = network.export(**self._description, provenance=self._provenance(steps))
        path = self._output
        if not is_whole and path.exists():  # A half-trained model must not take the place of a finished one.
            path = _stopped_name(path)
        native.write(model, path)
        return TrainingOutcome(model, path, is_whole)

    def _announce(self) -> None:
        device_name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "CPU"
        noun = "Volumes" if self._options["dimensions"] == 3 else "Planes"
        log.info("Training on the %s, with %s. %s: %d", device_name, self._recipe, noun, len(self._examples))
        pixel_size = self._description.get("pixel_size", ())
        if any(pixel_size):
            log.info("The model works at %s um a pixel.", spell_size(pixel_size))
        if self._is_scribbled:
            log.info("The labels are scribbles, so the augmentation is brought in gradually.")

    def _read_options(self) -> str:
        """The options that changed what the network saw, as they are typed."""
        words = []
        if self._options["channel"]:
            words.append(f"--channel {self._options['channel']}")
        if self._options["invert"]:
            words.append("--invert")
        return " ".join(words)

    def _provenance(self, steps: int) -> dict[str, str]:
        provenance = {
            "trained on": ", ".join(pair.name for pair in self._training_pairs),
            "held out": ", ".join(pair.name for pair in self._held_out_pairs),
        }
        if read_options := self._read_options():
            provenance[READ_WITH] = read_options
        return provenance | {
            "recipe": str(self._recipe),
            "steps taken": str(steps),
            "trainer": f"gpuclassify {__version__}, PyTorch {torch.__version__}",
        }

    def score(self, model: Model) -> dict[str, Any] | None:
        """The scores over all that was held out. None if nothing was."""
        return _score(model, self._held_out_examples, self._device) if self._held_out_examples else None


def _stopped_name(output: Path) -> Path:
    return output.with_stem(f"{output.stem}-stopped")


def _split(pairs: list[ImagePair], patterns: Sequence[str]) -> tuple[list[ImagePair], list[ImagePair]]:
    """The pairs to train on, and those held out. A mistyped pattern must not let a test image into training."""
    for pattern in patterns:
        if not any(fnmatchcase(pair.name, pattern) for pair in pairs):
            raise UsageError(f"--hold-out {pattern!r} matches no name; names have no extension, as {pairs[0].name!r}")
    held_out = [pair for pair in pairs if any(fnmatchcase(pair.name, pattern) for pattern in patterns)]
    return [pair for pair in pairs if pair not in held_out], held_out


def _count_classes(examples: list[Example], names: tuple[str, ...]) -> np.ndarray:
    """Count the labelled pixels of each class, which must have some."""
    if not examples:
        raise UsageError("no labelled pixel is left to train on")
    counts = np.zeros(len(names), np.int64)
    for example in examples:
        counts += np.bincount(example.classes[example.classes != IGNORED], minlength=len(names))
    if not counts.all():
        absent = names[counts.argmin()]
        raise UsageError(f"no pixel to train on is labelled as {absent!r}: check --class-names and --label-map")
    return counts


def _score(model: Model, examples: Sequence[Example], trained_on: torch.device) -> dict[str, Any]:
    """The scores of `evaluate` for a model just trained, on examples as `classify` would label them."""
    # `auto` takes the first GPU, or the CPU where only PyTorch has a driver for it.
    device = "auto" if trained_on == torch.device("cuda", 0) else "cpu"
    by_size: dict[Sizes, list[Example]] = {}
    for example in examples:
        by_size.setdefault(example.pixel_size, []).append(example)

    counts = Counts.empty(model.classes)
    matches = Matches()
    planes = slice(None) if model.footprint.axes == 3 else 0
    for size, same_size in by_size.items():
        factors = choose_scale(size, model, "auto").factors[-model.footprint.axes :]
        with Classifier(model, device=device, normalize="0:1", no_invert=True, rescale=factors) as classifier:
            for example in same_size:
                probabilities = classifier.predict(example.pixels[:, planes])
                truth = example.classes[planes].astype(np.int32)
                counts.add(Counts.count(truth, probabilities.argmax(0), probabilities))
                if example.ids is not None:
                    is_scored = truth != IGNORED
                    ids = classifier.instances(example.pixels[:, planes])
                    matches += match_ids(example.ids[planes].astype(np.int64) * is_scored, ids * is_scored)
    return counts.scores(model.names) | {"objects": matches.scores() if model.decoder else None}
