"""No option is passed over: with every kind of model it changes the result, is refused, or has nothing to act on."""

from functools import cache

import numpy as np
import pytest
import tifffile

import gpuclassify
from gpuclassify.engines.cpu import runtime
from gpuclassify.model.formats import native
from gpuclassify.model.normalization import Normalization
from gpuclassify.options.table import COVERING, PRODUCTS
from gpuclassify.pipeline.run import job
from tests.graphs import draw
from tests.model.nnunet import folders
from tests.networks import noise, small_model
from tests.pipeline.runs import write_stack
from tests.pipeline.test_defaults import save_classifier

STATED = {"normalization": Normalization(), "provenance": {"read with": "--invert"}}
KINDS = {
    # The model's file, and the options that it cannot do without.
    "chain": ("chain.h5", {}),
    "logits": ("logits.onnx", {"normalize": "percentile"}),
    "one sigmoid": ("sigmoid.onnx", {"normalize": "percentile"}),
    "local": ("local.h5", {}),
    "global": ("global.h5", {"window": 12}),
    "nnU-Net": ("nnunet", {}),
}
CHAINS = {"chain", "logits", "one sigmoid"}
VALUES = [
    ("classes", "1,0"),
    ("dtype", "uint16"),
    ("labels", True),
    ("threshold", 0.01),
    ("top_k", 2),
    ("sample", 1),
    ("invert", True),
    ("no_invert", True),
    ("normalize", "0:512"),
    ("normalize_over", "plane"),
    ("normalize_over", "volume"),
    ("pixel_size", 0.5),
    ("rescale", 1.5),
    ("border", "valid"),
    ("symmetries", 8),
    ("stride", 2),
    ("patches", True),
    ("activation", "sigmoid"),
    ("activation", "none"),
    ("window", 16),
    ("overlap", 0),
    ("folds", "1"),
    ("region", "2:9,3:12"),
    ("mask", "mask.tif"),
]
NOTHING_TO_ACT_ON = {
    # Each is what the model does anyway, or concerns something that it lacks.
    ("invert", True): {"chain", "local", "global"},
    ("no_invert", True): {"logits", "one sigmoid", "nnU-Net"},
    ("normalize_over", "plane"): set(KINDS),
    ("pixel_size", 0.5): set(KINDS),  # No working size.
    ("border", "valid"): {"local", "global", "nnU-Net"},  # No rim.
    ("activation", "sigmoid"): {"one sigmoid"},
    ("window", 16): {"local"},
    ("overlap", 0): {*CHAINS, "local"},
}


def test_every_option_has_a_value():
    tested_in_test_record = {"head", "working_size", "tile", "overlay", "no_probabilities", "mask_dataset"}
    assert {option.name for option in (*COVERING, *PRODUCTS)} <= dict(VALUES).keys() | tested_in_test_record


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    native.write(small_model(**STATED), folder / "chain.h5")
    save_classifier(folder / "logits.onnx", 3)
    save_classifier(folder / "sigmoid.onnx", 1, "Sigmoid")
    for name, kind in (("local", "padded"), ("global", "global")):
        native.write(draw(0, 2, kind, levels=1, channels=1, scores=2).model(**STATED), folder / f"{name}.h5")
    folders.write(folders.CASES["folds"], folder / "nnunet")
    write_stack(folder / "a.tif", noise((2, 36, 40)) // np.uint8([[[1]], [[2]]]))
    tifffile.imwrite(folder / "mask.tif", noise((36, 40)) // 128)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_an_option_changes_the_result_or_is_refused(kind, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(job, "load_model", cache(job.load_model))  # Reading a graph takes longer than a run.
    monkeypatch.setattr(runtime, "THREADS", 1)  # On windows this small, waking threads is most of the work.
    model, needed = KINDS[kind]

    def result(**options):
        report = gpuclassify.classify("a.tif", model, "out", device="cpu", overwrite=True, **needed | options)
        return tifffile.imread(report["images"][0]["outputs"][-1])

    plain = result()
    unchanged = set()
    for name, value in VALUES:
        try:
            if np.array_equal(result(**{name: value}), plain):
                unchanged.add((name, value))
        except gpuclassify.GpuClassifyError as error:
            assert f"--{name.replace('_', '-')}" in str(error)
    assert unchanged == {case for case, kinds in NOTHING_TO_ACT_ON.items() if kind in kinds}
