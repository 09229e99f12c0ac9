"""Networks as other people's libraries and exporters write them."""

import csv

import numpy as np
import pytest
from scipy.special import expit

from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.engines.choose import open_engine
from gpuclassify.model.load import load_model
from gpuclassify.model.onnx.graph.build import graph_model
from gpuclassify.model.onnx.graph.lower import lower
from tests.graphs import softmax

ENDINGS = {"softmax": softmax, "sigmoid": expit, None: np.asarray}
BOUND = ("valid_unet2d_dynamo", "valid_unet3d")


def sides(text):
    return tuple(map(int, text.split("x")))


@pytest.mark.parametrize("number", range(19))
def test_a_real_export(data, number):
    row = list(csv.DictReader((data / "networks/manifest.tsv").read_text().splitlines(), delimiter="\t"))[number]
    model, stored = load_model(data / f"networks/{row['name']}.onnx"), np.load(data / f"networks/{row['name']}.npz")
    footprint = model.footprint
    way = "windows" if "patch" in row["locality"] else "tiles" if "local" in row["locality"] else "blended"
    assert (footprint.tiling, footprint.is_fixed_size) == (way, way == "windows" or row["name"] in BOUND)
    if way != "windows":
        assert footprint.alignment[-footprint.axes :] == sides(row["total_stride"])
    if row["halo"] and not footprint.is_fixed_size:
        assert tuple(np.max(footprint.halo, 0)[-footprint.axes :]) == sides(row["halo"])
    images, answers = stored["input"].astype("f4"), stored["expected"]
    if "channels last" in row["note"]:
        images, answers = np.moveaxis(images, -1, 1), np.moveaxis(answers, -1, 1)
    images = images if footprint.axes == 3 else images[:, :, None]
    graph = lower(model.body.files["0"], footprint, model.channels, images.shape[2:])
    with open_engine(model, EngineOptions("cpu")) as engine:
        assert engine.info.engine == "onnxruntime"
        for image, expected in zip(images[:2], answers, strict=False):
            for scores, bound in ((engine.scores(image, 1), 1e-4), (graph.reference(image), 1e-5)):
                np.testing.assert_allclose(
                    ENDINGS[model.head.ending](scores).reshape(expected.shape), expected, 0, bound
                )


@pytest.mark.parametrize("name", ["csbdeep_keras_unet2d", "valid_unet3d", "nnunet_plain2d", "resnet18_patch"])
def test_a_model_made_of_its_own_graphs_is_the_same(data, name):
    model = load_model(data / f"networks/{name}.onnx")
    again = graph_model(model.body.files, window=model.footprint.window, ending=model.head.ending)
    assert (again.digest, again.footprint, again.body.files) == (model.digest, model.footprint, model.body.files)
