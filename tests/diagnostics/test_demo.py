"""`gpuclassify demo`, and the bundled model."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from gpuclassify import Classifier
from gpuclassify.diagnostics.demo_sample import save_samples
from gpuclassify.model.load import load_model
from tests import reference
from tests.conftest import ROOT
from tests.networks import maxout_model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_demo_classifies_its_sample_and_says_where(cli, tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    result = cli("demo", "--device", device)
    assert result.exit_code == 0
    folder = tmp_path / "gpuclassify-demo"
    pictures = [Path(line.strip()) for line in result.stdout.splitlines()[-2:]]
    assert pictures[0] == folder / "nuclei-results/field1_classified_overlay.png"
    assert pictures[1] == folder / "results/synthetic_classified_overlay.png"
    assert all(picture.is_file() for picture in pictures)
    labels = folder / "results/synthetic_classified_labels.tif"
    probabilities = folder / "results/synthetic_classified.tif"
    with Image.open(folder / "images/synthetic.png") as pixels, Image.open(folder / "labels/synthetic.png") as classes:
        assert (tifffile.imread(labels) == np.array(classes)).mean() > 0.85
        stretched = reference.percentile_stretch(np.array(pixels))
    ys, xs = np.random.default_rng(0).integers(stretched.shape, size=(64, 2)).T
    expected = reference.at_points(load_model("sem-myelin"), stretched, ys, xs)
    bound = 0.5 / 255 + (1e-5 if device == "cpu" else 4e-3)
    assert reference.worst_error(tifffile.imread(probabilities)[:, ys, xs] / 255, expected) < bound


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "é [1]"
    save_samples(folder)
    return folder


def test_the_demo_keeps_its_earlier_samples_and_takes_an_engine_of_chains(cli, samples):
    dates = {path: path.stat().st_mtime_ns for path in samples.rglob("*.*")}
    assert cli("demo", samples, "--device", "cpu", "--engine", "dense").exit_code == 0
    assert dates == {path: path.stat().st_mtime_ns for path in dates}


def test_the_nuclei_score_as_the_walk_says(cli, samples):
    result = cli(
        "evaluate", samples / "nuclei", samples / "nuclei-labels", "nuclei-unet", "--ids", "--device", "cpu", "--json"
    )
    sentence = "There are {true} true nuclei. The model finds {predicted}, of which {matched} match"
    walk = (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8")
    assert sentence.format(**json.loads(result.stdout)["objects"]) in walk


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_toy_model_finds_the_slides_brown_patches(cli, samples, tmp_path, device):
    options = "--patches", "--working-size", "0.5", "--mask", "tissue", "--region", "1024:1280,:1024"
    assert (
        cli("classify", samples / "slides", tmp_path, samples / "stain.h5", *options, "--device", device).exit_code == 0
    )
    rows = np.loadtxt(tmp_path / "section_classified_patches.csv", delimiter=",", skiprows=1)
    slide = tifffile.imread(samples / "slides/section.tif")
    colours = np.array([slide[y : y + 32, x : x + 32].mean((0, 1)) for x, y in rows[:, :2].astype(int)]) / 255
    expected = 1 / (1 + np.exp(2 - 40 * (colours[:, 0] - colours[:, 2])))
    assert expected.min() < 0.1 and expected.max() > 0.9
    assert reference.worst_error(rows[:, -1], expected) < (1e-5 if device == "cpu" else 4e-3)


def test_the_demo_replaces_nobodys_image(cli, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/synthetic.png").write_text("mine")
    result = cli("demo", tmp_path)
    assert (result.exit_code, (tmp_path / "images/synthetic.png").read_text()) == (1, "mine")
    assert "is not the demo's sample" in result.stderr


def test_the_demo_names_a_folder_that_it_cannot_write(cli, tmp_path):
    (tmp_path / "images").touch()
    result = cli("demo", tmp_path)
    assert result.exit_code == 1
    assert "synthetic.png: cannot write it" in result.stderr


def test_the_bundled_model_is_the_one_on_its_card():
    model = load_model("sem-myelin")
    assert model.body.shapes == maxout_model(49, classes=3).body.shapes
    assert model.class_names == ("background", "myelin", "axon")
    assert model.body.dense_obstacle is None
    assert "rat4" not in model.provenance["trained on"]
    assert model.digest in (ROOT / "models/README.md").read_text(encoding="utf-8")


def test_the_bundled_model_on_the_rat_that_was_held_out(cli, data):
    files = data / "sem/images/rat4-data12.png", data / "sem/labels"
    result = cli("evaluate", *files, "sem-myelin", "--label-map", "0=0,127=1,255=2", "--device", "cpu", "--json")
    accuracy = json.loads(result.stdout)["accuracy"]
    assert accuracy >= 0.8
    assert f"{accuracy:.1%}" in (ROOT / "models/README.md").read_text(encoding="utf-8")


@pytest.mark.gpu
def test_the_bundled_model_keeps_its_bound_in_fp16_on_every_real_pixel(data):
    with Classifier("sem-myelin", device="cuda") as fast, Classifier("sem-myelin", precision="fp32") as exact:
        for path in sorted((data / "sem/images").iterdir()):
            with Image.open(path) as image:
                pixels = np.array(image.convert("L"))
            assert 1e-5 < reference.worst_error(fast.predict(pixels), exact.predict(pixels)) <= 4e-3, path.name
