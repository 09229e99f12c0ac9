"""nnU-Net folders give nnU-Net's own answers, from file to file."""

import math

import numpy as np
import pytest
import tifffile

from gpuclassify.model.load import load_model
from tests.model.nnunet import folders
from tests.model.nnunet.folders import ANSWERS, CASES


@pytest.fixture
def predict(classify, tmp_path):
    """The probabilities as (class, z, y, x), and the labels, for an image of (channel, z, y, x)."""

    def run(model, pixels, *options):
        (tmp_path / "in").mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / "in/a.tif", pixels.swapaxes(0, 1), imagej=True, metadata={"axes": "ZCYX"})
        classify("--classes", "all", "--dtype", "float32", "--labels", "--overwrite", *options, model=model)
        depth, rows, cols = pixels.shape[1:]
        probabilities = tifffile.imread(tmp_path / "out/a_classified.tif").reshape(depth, -1, rows, cols)
        (labels,) = (tmp_path / "out").glob("*labels*.tif")
        return probabilities.swapaxes(0, 1), tifffile.imread(labels).reshape(depth, rows, cols)

    return run


@pytest.mark.parametrize("name", CASES)
def test_each_step_agrees_with_nnunetv2(name, predict, tmp_path):
    case, answers = CASES[name], np.load(ANSWERS)
    spacing = [str(side) for side in case.image_spacing or () if side != 999]
    options = ("--pixel-size", "x".join(spacing)) if spacing else ()
    actual, labels = predict(folders.write(case, tmp_path / "model"), folders.image(case), *options)
    expected = answers[name] / 65535
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() < 1e-4
    assert np.count_nonzero(labels != answers[f"{name}.labels"]) <= 1  # A near tie may fall either way.


def summed_weights(size, window):
    """Of all windows along one axis."""
    padded = max(size, window)
    starts = np.linspace(0, padded - window, math.ceil((padded - window) / (window / 2)) + 1).round()
    places = np.arange(size)[:, None] + (padded - size) // 2 - starts
    weights = np.exp(-0.5 * ((places - window // 2) / (window / 8)) ** 2)
    return np.where((places >= 0) & (places < window), weights, 0).sum(1)


@pytest.mark.parametrize("name", ["tiny2d_old_plans", "tiny3d_new_plans"])
@pytest.mark.parametrize(
    ("answer", "options"), [("default", ()), ("fold0_no_mirroring", ("--folds", "0", "--symmetries", "1"))]
)
def test_folders_that_nnunet_wrote(name, answer, options, data, predict):
    stored = np.load(data / f"nnunet/{name}.npz")
    pixels = stored["image"].reshape(1, -1, *stored["image"].shape[-2:])
    actual, _ = predict(data / "nnunet" / name, pixels, *options)
    errors = np.abs(actual - stored[answer].reshape(actual.shape)).max(axis=0)
    # nnU-Net adds in fp16, with weights of up to 10. Where their sum is subnormal, its own answer is noise.
    window = load_model(data / "nnunet" / name).footprint.window
    z, y, x = map(summed_weights, errors.shape, window)
    is_sound = 10 * z[:, None, None] * y[:, None] * x > np.finfo(np.float16).smallest_normal
    assert is_sound.mean() > 0.8
    assert errors[is_sound].max() < 2e-3
