"""`gpuclassify train`."""

import itertools
import json
import re
import signal
import sys
from unittest import mock

import numpy as np
import pytest
import tifffile

from gpuclassify.errors import install_command

pytest.importorskip("torch", minversion="2.9")
import torch

from gpuclassify.commands.train import command
from gpuclassify.diagnostics.demo_sample import nerve_section
from gpuclassify.model.load import load_model
from gpuclassify.training import fit
from gpuclassify.training.crops import Crops
from gpuclassify.training.recipe import Recipe

NAMES = "--class-names", "outside,myelin,axon"


@pytest.fixture(scope="module")
def section():
    return tuple(array[:160, :320] for array in nerve_section())


@pytest.fixture
def save(tmp_path):
    def save(name, pixels, labels, size=None, axes="YX"):
        for folder, array, own in (("images", pixels, axes), ("labels", labels, axes.replace("C", ""))):
            (tmp_path / folder).mkdir(exist_ok=True)
            scale = {"resolution": (1 / size[-1],) * 2} if size else {}
            metadata = {"axes": own} | ({"unit": "um", "spacing": size[0]} if size else {})
            tifffile.imwrite(tmp_path / folder / f"{name}.tif", array, imagej=True, metadata=metadata, **scale)

    return save


@pytest.fixture
def train(cli, tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    files = tmp_path / "images", tmp_path / "labels", tmp_path / "model.h5"
    yield lambda *options: cli("train", *files, "--device", "cpu", "--widths", "8,16", "--batch", "2", *options)
    torch.set_num_threads(threads)


def test_scribbles_teach_the_whole_image_and_the_score_is_that_of_evaluate(train, save, section, cli, tmp_path):
    pixels, classes = section
    scribbles = np.full_like(classes, 255)
    scribbles[::20] = classes[::20]
    save("scribbled", pixels, scribbles, (0.25,))
    save("zoomed", *(np.kron(array[:, :160], np.ones((2, 2), np.uint8)) for array in section), (0.125,))
    result = train(
        *NAMES, "--ignore", "255", "--hold-out", "z*", "--steps", "100", "--augment", "0.2", "--rate", "0.02"
    )
    assert (result.exit_code, result.stdout) == (0, f"{tmp_path / 'model.h5'}\n")
    assert "held-out crops" in result.stderr
    assert "The labels are scribbles" in result.stderr
    model = load_model(tmp_path / "model.h5")
    assert (model.footprint.tiling, model.pixel_size) == ("tiles", (None, 0.25, 0.25))
    assert [model.provenance[key] for key in ("trained on", "held out", "steps taken")] == [
        "scribbled",
        "zoomed",
        "100",
    ]
    files = tmp_path / "images/zoomed.tif", tmp_path / "labels", tmp_path / "model.h5"
    accuracy = json.loads(cli("evaluate", *files, "--device", "cpu", "--json").stdout)["accuracy"]
    assert accuracy > 0.85
    assert float(re.search(r"Held-out accuracy +(\S+)", result.stderr)[1]) == pytest.approx(accuracy, abs=1e-4)


@pytest.mark.parametrize(("rows", "strengths", "losses"), [(1, [1, 1, 1], 1), (20, [0, 0.8, 1], 2)])
def test_only_scribbles_get_eased_shading_class_weights_and_lower_scores(train, save, section, rows, strengths, losses):
    pixels, classes = section
    labels = np.full_like(classes, 255)
    labels[::rows] = classes[::rows]
    save("a", pixels, labels)
    with (
        mock.patch.object(fit, "EASING_STEPS", 5),
        mock.patch.object(fit, "_loss", wraps=fit._loss) as loss,
        mock.patch.object(Crops, "draw", autospec=True, side_effect=Crops.draw) as draw,
    ):
        assert train(*NAMES, "--ignore", "255", "--steps", "9").exit_code == 0
    assert [call.args[-1] for call in draw.call_args_list] == strengths
    assert loss.call_count == 9 * losses
    weights, counts = loss.call_args.args[-1], np.bincount(labels.ravel())[:3]
    if rows == 1:
        assert weights is None
    else:
        assert weights.numpy() * counts / counts.sum() == pytest.approx(counts**0.5 / sum(counts**0.5))


def test_volumes_with_channels_and_ids(train, save, cli, tmp_path):
    ids = np.kron(np.arange(32).reshape(2, 4, 4), np.ones((4, 8, 8))).astype(np.uint16)
    pixels = np.random.default_rng(0).integers(0, [[[9]], [[60000]]], (8, 2, 32, 32)).astype(np.uint16)
    for name in "ab":
        save(name, pixels, ids, (2, 0.5), "ZCYX")
    options = "--instances", "--dimensions", "3", "--channel", "0,1", "--working-size", "0.5"
    result = train(*NAMES, *options, "--steps", "2", "--hold-out", "b")
    assert result.exit_code == 0, result.stderr
    assert "Volumes: 1" in result.stderr
    assert "Held-out accuracy" in result.stderr and "F1 of objects" in result.stderr
    model = load_model(tmp_path / "model.h5")
    assert (model.decoder.name, model.decoder.objects, model.decoder.boundary) == ("watershed", 1, 2)
    assert (model.footprint.axes, model.channels, model.pixel_size) == (3, 2, (2, 0.5, 0.5))
    assert str(model.normalization) == "0.25%:99.75%, clip=0:1"
    assert cli("classify", tmp_path / "images", tmp_path / "out", tmp_path / "model.h5").exit_code == 0


@pytest.mark.parametrize(("given", "size"), [("auto", 0.2), ("400nm", 0.4), ("off", None)])
def test_the_working_size(train, save, section, tmp_path, given, size):
    for name in "abc":
        save(name, *section)
    (tmp_path / "sizes.csv").write_text("image,pixel size\na,0.1\nb,0.2\nc,0.8\n")
    assert train(*NAMES, "--steps", "1", "--pixel-size", tmp_path / "sizes.csv", "--working-size", given).exit_code == 0
    assert load_model(tmp_path / "model.h5").pixel_size == (None, size, size)


@pytest.mark.parametrize(("signals", "steps"), [(1, 4), (2, 3)])
def test_ctrl_c_leaves_a_usable_model(train, save, section, cli, tmp_path, monkeypatch, signals, steps):
    """The first signal lets the step end, and a second does not."""
    save("a", *section)
    batches = fit._batches

    def interrupted(*arguments):
        for step, batch in enumerate(batches(*arguments)):
            for _ in range(signals * (step == 3)):
                signal.raise_signal(signal.SIGINT)
            yield batch

    monkeypatch.setattr(fit, "_batches", interrupted)
    result = train(*NAMES, "--seconds", "1000")
    assert result.exit_code == 1
    assert f"saved as it was after {steps} steps" in result.stderr
    assert cli("classify", tmp_path / "images", tmp_path / "out", tmp_path / "model.h5").exit_code == 0
    (tmp_path / "model.h5").write_text("finished")
    assert train(*NAMES, "--overwrite").stdout == f"{tmp_path / 'model-stopped.h5'}\n"
    assert (tmp_path / "model.h5").read_text() == "finished"


@pytest.mark.parametrize(("limit", "is_told"), [("--seconds=1", True), ("--steps=2", False)])
def test_a_time_that_allows_few_steps_gets_a_notice(train, save, section, limit, is_told, monkeypatch):
    monkeypatch.setattr(fit, "time", mock.Mock(monotonic=itertools.count().__next__))  # A second for each step.
    save("a", *section)
    result = train(*NAMES, limit)
    assert result.exit_code == 0 and ("has learnt little" in result.stderr) == is_told


def test_a_seed_gives_one_model(train, save, section, tmp_path):
    save("a", *section)
    digests = []
    for seed in "001":
        assert train(*NAMES, "--steps", "2", "--seed", seed, "--overwrite").exit_code == 0
        digests.append(load_model(tmp_path / "model.h5").digest)
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--class-names", "a,b,c,vessel"), "no pixel to train on is labelled as 'vessel'"),
        ((*NAMES, "--dimensions", "3"), "a.tif: a 3-D model needs a volume"),
        ((*NAMES, "--network", "patch"), "are for the U-Net"),
        ((*NAMES, "--instances", "--label-map", "1=1"), "--instances makes its own classes"),
        ((*NAMES, "--instances", "--ignore", "other"), "would leave no id"),
        ((*NAMES, "--working-size", "fine"), "--working-size 'fine' is not"),
        ((*NAMES, "--working-size", "100"), "a.tif: its pixels of 0.25 um differ over 32-fold"),
        ((*NAMES, "--widths", "16,x"), "is not 2 to 6 numbers"),
        ((*NAMES, "--batch", "100000000"), "--batch 100000000 cannot fit"),
        ((*NAMES, "--rate", "nan"), "--rate needs a number"),
        ((*NAMES, "--device", "cuda:99"), "--device cuda:99: PyTorch"),
    ],
)
def test_mistakes_are_named_before_training(train, save, section, tmp_path, options, message):
    save("a", *section, (0.25,))
    result = train(*options)
    assert result.exit_code
    assert message in result.stderr
    assert not (tmp_path / "model.h5").exists()


def test_an_image_of_unknown_size_is_not_mixed_with_resampled_ones(train, save, section):
    save("a", *section, (0.25,))
    save("b", *section)
    assert "b.tif: its pixel size is not fully known" in train(*NAMES, "--steps", "1").stderr
    assert train(*NAMES, "--steps", "1", "--working-size", "off").exit_code == 0


@pytest.mark.parametrize("output", ["images/a.tif", "labels/../labels/a.tif"])
def test_the_model_never_replaces_an_input(cli, save, section, tmp_path, output):
    save("a", *section)
    before = (tmp_path / output).read_bytes()
    result = cli("train", tmp_path / "images", tmp_path / "labels", tmp_path / output, *NAMES, "--overwrite")
    assert "is an input" in result.stderr
    assert (tmp_path / output).read_bytes() == before


def test_the_channel_and_inversion_of_training_hold_for_the_score_and_for_evaluate(train, save, section, cli, tmp_path):
    pixels, classes = section
    for name in "ab":
        save(name, np.stack([pixels[::-1], 255 - pixels]), classes, axes="CYX")
    result = train(*NAMES, "--channel", "1", "--invert", "--steps", "30", "--rate", "0.02", "--hold-out", "b")
    files = tmp_path / "images/b.tif", tmp_path / "labels", tmp_path / "model.h5"
    accuracy = json.loads(cli("evaluate", *files, "--device", "cpu", "--json").stdout)["accuracy"]
    assert accuracy > 0.6
    assert float(re.search(r"Held-out accuracy +(\S+)", result.stderr)[1]) == pytest.approx(accuracy, abs=1e-4)


def test_more_time_and_a_gpu_get_a_larger_network():
    def widths(device, seconds):
        options = command.make_context("train", ["a", "b", "c", *NAMES, "--seconds", str(seconds)]).params
        return Recipe.choose(options, torch.device(device)).widths

    assert sum(widths("cpu", 1)) < sum(widths("cuda", 60)) < sum(widths("cuda", 3600))


def test_without_pytorch_training_says_what_to_install(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert install_command("train") in train(*NAMES).stderr


def test_advice_names_only_options_of_train(train, save, section):
    pixels, classes = section
    marked = pixels.astype(np.uint16)
    marked[:5] = 65535
    save("marked", marked, classes)
    told = train(*NAMES, "--steps", 1).stderr
    assert "a marker seems to decide the normalisation\n" in told
    assert set(re.findall("--[a-z-]+", told)) <= {flag for param in command.params for flag in param.opts}
