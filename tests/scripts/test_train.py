"""scripts/train.py."""

import importlib
import json

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from PIL import Image

from gpuclassify.diagnostics.synthetic import nerve_section
from gpuclassify.engines.base.sharing import dense_obstacle
from gpuclassify.model.load import load_model
from gpuclassify.model.network import Model
from tests import reference
from tests.conftest import ROOT
from tests.networks import maxout_model

torch = pytest.importorskip("torch", minversion="2.9")
OPTIONS = "--class-names", "outside,myelin,axon", "--label-map", "0=outside,100=myelin,200=axon"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield importlib.import_module("train")
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def section():
    return nerve_section()


@pytest.fixture
def train(script, section, tmp_path):
    """`left` is a 16-bit stack, and `right` a PNG."""
    for folder, pixels in (("images", section[0]), ("labels", section[1] * 100)):
        (tmp_path / folder).mkdir()
        stack = pixels[:, :400].reshape(2, -1, 400).astype(np.uint16) * (257 if folder == "images" else 1)
        tifffile.imwrite(tmp_path / folder / "left.tif", stack, imagej=True, metadata={"axes": "ZYX"})
        Image.fromarray(pixels[:80, -80:]).save(tmp_path / folder / "right.png")

    def run(*options):
        paths = [str(tmp_path / name) for name in ("images", "labels", "new/model.h5")]
        return CliRunner().invoke(
            script.main, [*paths, "--batch", "2", "--steps", "1", *options], catch_exceptions=False
        )

    return run


def test_the_exported_model_is_the_trained_network(script):
    torch.manual_seed(0)
    network, pixels = script.Network(3), torch.rand(2, 1, 53, 54)
    with torch.no_grad():
        for bias, norm in zip(network.biases, network.norms, strict=True):
            bias.normal_(0, 0.1)
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.05, 0.5)
        every, second = (network.eval()(pixels, step)[0].softmax(0).numpy() for step in (1, 2))
    expected = reference.probabilities(Model(network.export(), (49, 49)), pixels[0].numpy(), "valid")
    assert reference.worst_error(every, expected) < 1e-5
    assert reference.worst_error(second, expected[:, ::2, ::2]) < 1e-5


def test_crops_and_their_labels_stay_aligned(script, section):
    torch.manual_seed(0)
    examples = [(classes.astype(np.float32) / 2, classes.astype(np.int16)) for classes in (section[1], section[1][:30])]
    pixels, labels = script.Crops(examples, torch.device("cpu")).draw(16, 64, 1.5, 0)
    assert ((pixels[:, 0] * 2).round() == labels).float().mean() > 0.97


def test_a_short_training_learns_and_records_its_split(train, cli, tmp_path):
    result = train(*OPTIONS, "--hold-out", "r*", "--steps", "20", "--augment", "0")
    assert (result.exit_code, result.stdout) == (0, f"{tmp_path / 'new/model.h5'}\n")
    assert "Planes: 2" in result.stderr
    model = load_model(tmp_path / "new/model.h5")
    assert model.shapes == maxout_model(classes=3).shapes
    assert dense_obstacle(model) is None
    assert model.class_names == ("outside", "myelin", "axon")
    assert [model.provenance[key] for key in ("trained on", "held out", "steps taken")] == ["left", "right", "20"]
    files = tmp_path / "images/right.png", tmp_path / "labels", tmp_path / "new/model.h5"
    assert json.loads(cli("evaluate", *files, *OPTIONS[2:], "--device", "cpu", "--json").stdout)["accuracy"] > 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (OPTIONS[:2], "left.tif: some values stand for no class: "),
        ((*OPTIONS, "--hold-out", "right.png"), "matches no name"),
        ((*OPTIONS, "--hold-out", "*"), "no labelled pixel is left"),
        (("--class-names", "one"), "two or more classes"),
        (("--class-names", "a,a"), "two classes have the same name"),
    ],
)
def test_mistakes_are_named_before_training(train, tmp_path, options, message):
    result = train(*options)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not list((tmp_path / "new").iterdir())


def test_labels_of_another_size_are_refused(train, tmp_path):
    Image.new("L", (80, 79)).save(tmp_path / "labels/right.png")
    assert "right.png: its shape is (79, 80)" in train(*OPTIONS).stderr


def test_a_model_is_replaced_only_on_request(train, tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "new/model.h5").write_text("mine")
    assert "--overwrite" in train(*OPTIONS).stderr
    assert (tmp_path / "new/model.h5").read_text() == "mine"
    assert train(*OPTIONS, "--overwrite").exit_code == 0
    assert load_model(tmp_path / "new/model.h5").classes == 3
