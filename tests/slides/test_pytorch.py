"""Probabilities, embeddings and coordinates on each device, held to a plain loop over OpenSlide and PyTorch."""

import json

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.slides import makers
from tests.slides.test_patches import AT_HALF, plain_loop, table_in

torch = pytest.importorskip("torch")

WINDOW = 32
BOUNDS = {"fp32": 1e-5, "fp16": 1e-2}
DEVICES = [
    pytest.param(("cpu", "auto", "fp32"), id="cpu"),
    *(
        pytest.param(("cuda", driver, precision), marks=pytest.mark.gpu, id=f"{driver}-{precision}")
        for driver in ("cupy", "pycuda")
        for precision in BOUNDS
    ),
]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A network in float64, and its ONNX file."""
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.GroupNorm(2, 16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)).eval()
    nn.init.normal_(module[-1].weight, std=2)  # So that neighbouring patches differ by more than the bounds.
    path = tmp_path_factory.mktemp("network") / "net.onnx"
    torch.onnx.export(module, (torch.zeros(1, 3, WINDOW, WINDOW),), path, dynamo=False)
    return module.double().requires_grad_(False), path


@pytest.fixture(params=DEVICES)
def on_device(request, run, network, tmp_path):
    """Classifies at 0.5 micrometres, checks what has run, and gives the bound on a probability."""
    device, driver, precision = request.param

    def classify(*options, **keywords):
        engine = "--device", device, "--driver", driver, "--precision", precision, "--report", tmp_path / "report.json"
        run(*AT_HALF, "--normalize", "0:255", *engine, *options, model=network[1], **keywords)
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["precision"] == precision
        assert report["engine"] == ("onnxruntime" if device == "cpu" else "graph")
        return BOUNDS[precision]

    return classify


def check_embeddings(path, expected, boxes, bound):
    with h5py.File(path) as file:
        features = torch.from_numpy(file["features"][:])
        np.testing.assert_array_equal(file["coords"], boxes[:, :2])
    assert torch.cosine_similarity(features, expected).min() >= 0.9999
    np.testing.assert_allclose(features, expected, atol=bound * float(expected.abs().max()))


def test_probabilities_and_embeddings(on_device, network, slide, tmp_path):
    boxes, patches = plain_loop(slide, 1, WINDOW)
    expected = network[0](torch.from_numpy(patches))
    bound = on_device()
    np.testing.assert_allclose(table_in(tmp_path), np.hstack([boxes, expected.softmax(1)]), rtol=0, atol=bound)

    for _ in range(2):  # The second run finds it done, and takes it for no input.
        on_device("--activation", "none", output="in")
    assert sorted(path.name for path in slide.parent.iterdir()) == ["a.svs", "a_classified_patches.h5"]
    check_embeddings(slide.with_name("a_classified_patches.h5"), expected, boxes, bound)
    with h5py.File(slide.with_name("a_classified_patches.h5")) as file:
        sizes = {"patch_size": 32, "patch_size_level0": 64, "level0_width": 560, "level0_height": 400}
        assert dict(file["coords"].attrs) == sizes


@pytest.mark.parametrize("stride", [15, 24, 40])
def test_turned_patches_under_a_ragged_mask(stride, on_device, network, slide, tmp_path):
    mask = np.random.default_rng(stride).random((50, 70)) < 0.6
    tifffile.imwrite(tmp_path / "mask.tif", mask.astype("u1"))
    bound = on_device("--stride", stride, "--mask", tmp_path / "mask.tif", "--symmetries", 8, "--tile", "4x11")

    boxes, patches = plain_loop(slide, 1, WINDOW, stride)
    x, y = (boxes[:, :2].T + WINDOW) // 8
    inside = torch.from_numpy(patches[mask[y, x]])
    views = [side.rot90(turns, (2, 3)) for side in (inside, inside.flip(3)) for turns in range(4)]
    expected = np.mean([network[0](view).softmax(1).numpy() for view in views], 0)
    np.testing.assert_allclose(table_in(tmp_path), np.hstack([boxes[mask[y, x]], expected]), rtol=0, atol=bound)


@pytest.mark.parametrize("level", [0, 1], ids=["as scanned", "twice the magnification"])
def test_the_tissue_of_a_real_slide(level, on_device, network, data, tmp_path):
    path = data / "slides/CMU-1-Small-Region.svs"
    if level:
        pixels = tifffile.imread(path)[900:1540, 500:1460]
        enlarged = np.asarray(Image.fromarray(pixels).resize((1920, 1280)))
        path = makers.svs(tmp_path / path.name, enlarged, pixels, mpp=0.25, compression="jpeg")
    options = "--mask", "tissue", "--stride", 96
    bound = on_device(*options, inputs=[path])
    on_device(*options, "--activation", "none", inputs=[path], output="embedded")

    table = table_in(tmp_path, name=path.stem)
    boxes, patches = plain_loop(path, level, WINDOW, 96)
    is_listed = (boxes[:, None] == table[:, :4]).all(2).any(1)
    is_stained = patches.mean((1, 2, 3)) < 0.7
    assert is_listed[is_stained].all() and not is_listed.all()

    expected = network[0](torch.from_numpy(patches[is_listed]))
    np.testing.assert_allclose(table, np.hstack([boxes[is_listed], expected.softmax(1)]), rtol=0, atol=bound)
    check_embeddings(tmp_path / f"embedded/{path.stem}_classified_patches.h5", expected, boxes[is_listed], bound)
