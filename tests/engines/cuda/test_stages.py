"""What a GPU does around a network, against the CPU: whole runs, with every way to cover an image."""

import gc
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile

import gpuclassify
from gpuclassify.engines import choose
from gpuclassify.errors import GpuClassifyError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import is_interleaved
from gpuclassify.images.read import open_source
from tests import graphs
from tests.engines.cuda.checks import drivers, on
from tests.engines.cuda.unets import folded, tiny
from tests.images.writers.files import read
from tests.networks import noise, small_model
from tests.pipeline.runs import write_stack
from tests.reference import worst_error


def patch(axes):
    net = graphs.Net(0, axes)
    net.window = (3, 4, 5)[-axes:]
    x = net.conv("x", 4, 1)
    net.dense(net.whole_pool(net.combine("Add", x, net.activate(net.conv(x, 4, pads=(1, 1)), "Relu"))), 3, 4)
    return net.model()


NNUNET = {"mirror_axes": (0, 2), "averages_scores": True}
CUBIC = {name: {"order": order, "order_z": 0, "force_separate_z": None} for name, order in (("data", 3), ("scores", 1))}
CASES = {
    "tiles": (lambda: tiny().model(), {"tile": 8, "symmetries": 8, "normalize": "zscore"}),
    "volume": (lambda: tiny(3).model(), {"tile": (3, 8, 8), "symmetries": "flips", "region": "1:,2:,3:"}),
    "blended": (lambda: tiny(normed=True).model(), {"window": 8, "symmetries": 4, "tile": 10}),
    "one window": (
        lambda: tiny(normed=True, scores=1).model(),
        {"threshold": 0.4, "normalize": "linear=-0.01:1", "window": "whole"},
    ),
    "folds": (lambda: folded(**NNUNET), {"window": (8, 8, 8)}),
    "cubic": (
        lambda: folded(**NNUNET, pixel_size=(1.0, 0.7, 1.3), resampling=CUBIC),
        {"window": (4, 8, 8), "pixel_size": "1x1x1"},
    ),
    "folds, in tiles": (lambda: folded(averages_scores=True), {"window": (4, 8, 8), "tile": (3, 7, 8), "rescale": 1.2}),
    "cubic, coarse along y": (
        lambda: tiny(3, normed=True).model(pixel_size=(0.8, 3.0, 1.3), resampling=CUBIC),
        {"window": (8, 8, 8), "pixel_size": "1x4x1"},
    ),
    "sigmoids": (lambda: tiny(ending="Sigmoid").model(), {}),
    "regions": (lambda: tiny(ending="Sigmoid").model(region_labels=(1, 300, 2)), {}),
    "own values": (lambda: tiny().model(), {"activation": "none", "labels": False, "overlay": False, "rescale": 0.6}),
    "patches": (lambda: patch(2), {"stride": 2, "symmetries": 4}),
    "patches in depth": (lambda: patch(3), {"stride": 3}),
    "chain, strided": (lambda: small_model(untied=True, classes=3), {"stride": 3, "symmetries": 8}),
    "dense chain, strided": (lambda: small_model(classes=3), {"stride": 2}),
    "chain, rescaled": (lambda: small_model(classes=3), {"rescale": 1.4}),
}


@pytest.fixture
def classify(driver, tmp_path, monkeypatch):
    """Returns the report and the results."""
    write_stack(tmp_path / "in.tif", noise((5, 13, 15), np.uint16) >> 8)
    (tmp_path / "model.h5").touch()
    select = choose.select_driver
    monkeypatch.setattr(choose, "select_driver", lambda *both: select(*both) if both[1].device == "cpu" else driver)

    def run(model, device, **options):
        monkeypatch.setattr("gpuclassify.pipeline.run.job.load_model", lambda *_: model)
        options = {"labels": True, "classes": "all", "dtype": "float32", "device": device, **options}
        report = gpuclassify.classify(tmp_path / "in.tif", tmp_path / "model.h5", tmp_path / device, **options)
        return report, [read(Path(path)) for path in report["images"][0]["outputs"]]

    return run


@pytest.mark.parametrize(
    ("driver", "case"), [on(name, case) for name in ("emulator", "cupy") for case in CASES], indirect=["driver"]
)
def test_a_run_gives_what_the_cpu_gives(classify, driver, case, monkeypatch):
    make, options = CASES[case][0], {"overlay": True, **CASES[case][1]}
    if "tile" in options:  # Its tiles then cut through the pixels of the reduced picture.
        monkeypatch.setattr("gpuclassify.images.writers.overlay.MAX_PICTURE_SIDE", 5)
    if driver.name == "emulator" and "chain" not in case:
        driver.card = replace(driver.card, capability=70)  # Kernels without tensor cores emulate quickest.
    with monkeypatch.context() as on_card:
        on_card.delattr("gpuclassify.pipeline.products.catalogue.draw")  # The card must draw the overlay.
        report, found = classify(make(), "cuda", precision="fp32", **options)
    _, right = classify(make(), "cpu", **options)
    assert (report["driver"], report["precision"], report["engine"] == "graph") == (
        driver.name,
        "fp32",
        "chain" not in case,
    )
    assert worst_error(found[0], right[0]) <= 1e-5
    for labels, right_labels in zip(found[1:], right[1:], strict=True):
        np.testing.assert_array_equal(labels, right_labels, strict=True)


@drivers("emulator", "cupy", "pycuda")
@pytest.mark.parametrize("options", [{}, {"rescale": 1.4}, {"tile": 6, "symmetries": 8, "normalize": "imagenet"}])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_interleaved_colours_give_what_planar_ones_give(classify, options, dtype, tmp_path):
    model = small_model(classes=3, channels=3)
    planes = noise((3, 13, 15)).astype(dtype)
    results = []
    for pixels, order in ((planes, "separate"), (np.moveaxis(planes, 0, -1), "contig")):
        tifffile.imwrite(tmp_path / "in.tif", pixels, photometric="rgb", planarconfig=order)
        with open_source(tmp_path / "in.tif", ReadOptions(), 3) as source:
            assert is_interleaved(source.read((), slice(2, 9), slice(3, 9))) == (order == "contig")
        results.append(classify(model, "cuda", overlay=True, overwrite=True, precision="fp32", **options)[1])
    np.testing.assert_equal(*results)


@drivers("emulator", "cupy", "pycuda")
@pytest.mark.overflows
def test_the_probe_and_the_guard_against_overflow(classify, monkeypatch):
    monkeypatch.setattr("gpuclassify.engines.cuda.fp16_probe.SIDE", 16)
    assert classify(tiny().model(), "cuda")[0]["precision"] == "fp16"
    loud, options = tiny(normed=True, gain=2e4).model(), {"normalize": "none", "overwrite": True, "window": "whole"}
    right = classify(loud, "cpu", **options)[1][0]
    for precision, used in (("fp16", "fp16, redone in fp32 after overflow"), ("auto", "fp16, but fp32 for raw values")):
        report, found = classify(loud, "cuda", precision=precision, **options)
        assert (report["engine"], report["precision"]) == ("graph", used)
        assert worst_error(found[0], right) <= 1e-4


@drivers("emulator")
def test_an_operator_outside_the_vocabulary_is_named(classify, caplog, monkeypatch):
    net = graphs.Net()
    x = net.conv("x", 3, 1)
    net.means(net.node("Sin", x), np.sin, x)
    assert classify(net.model(), "auto")[0]["engine"] == "onnxruntime"
    assert any("Sin" in record.message and record.levelname == "WARNING" for record in caplog.records)
    for device, options in (("cuda", {}), ("auto", {"engine": "graph"}), ("auto", {"precision": "fp16"})):
        with pytest.raises(GpuClassifyError, match="Sin"):
            classify(net.model(), device, overwrite=True, **options)


@drivers("emulator")
def test_little_memory_means_smaller_tiles_and_batches_with_the_same_pixels(classify, driver):
    driver.card = replace(driver.card, capability=70)
    for model, options in ((tiny(3).model(), {}), (tiny(normed=True).model(), {"window": 4})):
        driver.memory = 1 << 30
        roomy = classify(model, "cuda", overwrite=True, **options)[1][0]
        driver.memory = 1_162_000
        np.testing.assert_array_equal(classify(model, "cuda", overwrite=True, **options)[1][0], roomy)
    with pytest.raises(GpuClassifyError, match="would fit"):
        classify(tiny(normed=True).model(), "cuda", overwrite=True, window=512)


@drivers("emulator")
@pytest.mark.parametrize("case", ["tiles", "blended", "patches", "dense chain, strided"])
def test_a_run_frees_the_card_without_the_garbage_collector(classify, driver, case, monkeypatch):
    """PyCUDA cannot free what the collector drops in another thread."""
    make, options = CASES[case]
    if "chain" not in case:
        driver.card = replace(driver.card, capability=70)
    buffers = []
    allocate = driver.allocate

    def watched(size):
        buffer = allocate(size)
        buffers.append(weakref.ref(buffer.owner))
        return buffer

    monkeypatch.setattr(driver, "allocate", watched)
    gc.disable()
    try:
        classify(make(), "cuda", precision="fp32", **options)
        assert buffers and not any(buffer() for buffer in buffers)
    finally:
        gc.enable()
