"""The `graph` engine's networks against float64."""

import csv
import re
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.ndimage import zoom
from scipy.special import logit

from gpuclassify.box import Box
from gpuclassify.engines.base.interface import EngineOptions, Pass, Tile
from gpuclassify.engines.cuda import fp16_probe
from gpuclassify.engines.cuda.choose import make_engine, make_plan, open_on_gpu
from gpuclassify.kernels.architecture import Architecture
from gpuclassify.kernels.graph import convolve, tiling
from gpuclassify.model.load import load_model
from gpuclassify.model.normalization import Stretch
from tests import graphs
from tests.engines.cuda.checks import drivers, on
from tests.engines.cuda.unets import classifier, fused, upsampling
from tests.reference import worst_error
from tests.tiles import every_class

# Precision, the card to imitate, the bound, and the instructions.
WAYS = {
    "fp16": ("fp16", None, 1e-2, "wgmma"),
    "fp32": ("fp32", None, 1e-4, "wgmma"),
    "sm_86 fp16": ("fp16", "sm_86", 1e-2, "mma.sync"),
    "sm_80 fp32": ("fp32", "sm_80", 1e-4, "mma.sync"),
    "plain": ("plain", None, 1e-4, None),
    "sm_75 fp16": ("fp16", "sm_75", 1e-2, "mma.sync.m16n8k8"),
}
FP16_HOLDS = "csbdeep_keras_unet2d ensemble3_nnunet2d monai_densenet_patch monai_dynunet3d monai_segresnet2d"
FP16_HOLDS += " monai_segresnet3d monai_unet2d_bn monai_unet2d_in monai_unet2d_in_dynamo monai_unet3d_bn"
FP16_HOLDS += " nnunet_resenc2d resnet18_patch valid_unet2d valid_unet2d_dynamo"
NEED_FP32 = "monai_basicunet2d nnunet_plain2d nnunet_plain3d_aniso torchem_unet2d valid_unet3d"
"""Their random weights magnify rounding to fp16, so that their worst pixel is off by more than 1e-2."""
WITHIN_THE_BOUND = "valid_unet3d"
"""Of those, this one still has 99.9% of its pixels within 1e-2. The probe must refuse fp16 for the others."""
REAL = sorted(f"{FP16_HOLDS} {NEED_FP32}".split())


def run(model, driver, way, images):
    """(class, z, y, x) for inputs of one shape, side by side, which the engine takes as a batch."""
    precision, imitate, _, instructions = WAYS[way]
    image, shape = np.concatenate(images, 3).astype("f4"), images[0].shape[1:]
    lost = tuple(np.subtract(shape, np.sum(model.footprint.rim, 0)).tolist())
    box, results = Box((0, 0, 0), image.shape[1:]), Box((0, 0, 0), (*lost[:2], len(images) * lost[2]))
    tile = Tile(image, box, results, (tuple(map(Pass, box.split(shape), results.split(lost))),), (Stretch(),))
    with make_engine(model, driver, "graph", precision, imitate) as engine:
        found = [engine.run(tile, every_class(model)).probabilities for _ in range(1 + (driver.name != "emulator"))]
        assert (engine.info.engine, engine.info.precision) == ("graph", precision.replace("plain", "fp32"))
        assert engine.plan.instructions == instructions or (driver.card.capability != 90 and instructions == "wgmma")
    assert found[0].tobytes() == found[-1].tobytes()
    return found[0]


def check(net, driver, way, more, count=2):
    images = [net.rng.normal(size=(net.channels, *net.size(more))).astype("f4") for _ in range(count)]
    right = np.concatenate([net.probabilities(image) for image in images], 3)
    assert worst_error(run(net.model(), driver, way, images), right) <= WAYS[way][2]


@pytest.mark.parametrize(
    ("driver", "seed", "way"),
    [on("cupy", seed, way) for seed in range(24) for way in ("fp16", list(WAYS)[1 + seed // 2 % 5])]
    + [on("pycuda", 24 + seed, way) for seed, way in enumerate(WAYS)]
    + [on("emulator", seed, way) for seed, way in enumerate([*WAYS, "fp16", "fp16"])],
    indirect=["driver"],
)
def test_drawn_networks(driver, seed, way):
    small = driver.name == "emulator"
    axes = 2 + seed // 4 % 2
    widths = (3, 8, 12) if small else (3, 8, 20, 40, 72, 136)[: 6 if axes == 2 else 4]
    net = graphs.draw(seed, axes, graphs.KINDS[seed % 4], 1 if small else None, widths)
    check(net, driver, way, (0, 1, 3)[-axes:] if small else (9, 14) if axes == 2 else (0, 3, 8))


@pytest.mark.parametrize(
    ("driver", "axes", "normed", "width", "way"),
    [on("cupy", 2 + normed, normed, 32, way) for normed in (False, True) for way in WAYS]
    + [on("cupy", 3 - normed, normed, width, "fp16") for normed in (False, True) for width in (16, 64)]
    + [on("emulator", 2, False, 32, "fp16"), on("emulator", 2, True, 16, "sm_86 fp16")],
    indirect=["driver"],
)
def test_few_blocks_on_an_odd_size(driver, axes, normed, width, way):
    """Small enough for compute-sanitizer, while each block still takes several tiles."""
    driver.card = replace(driver.card, multiprocessors=2)
    check(fused(axes, normed, width), driver, way, (0, 7, 15)[-axes:])


@pytest.mark.parametrize(
    ("driver", "build", "axes", "way"),
    [on("cupy", build, 2, way) for build in (classifier, upsampling) for way in WAYS]
    + [on(driver, build, 3, "fp16") for build in (classifier, upsampling) for driver in ("cupy", "pycuda")]
    + [on("emulator", classifier, 2, "fp16"), on("emulator", classifier, 3, "plain")]
    + [on("emulator", upsampling, 2, "sm_80 fp32")],
    indirect=["driver"],
)
def test_a_backbone_on_an_odd_size(driver, build, axes, way):
    driver.card = replace(driver.card, multiprocessors=2)
    check(build(axes, 24), driver, way, (0, 3, 9)[-axes:], count=3)


@pytest.mark.parametrize(("driver", "build"), [on("cupy", classifier), on("cupy", upsampling)], indirect=["driver"])
def test_hopper_with_full_barriers_on_an_odd_size(monkeypatch, driver, build):
    """For racecheck, which can follow the slots only where both sides wait at each barrier."""
    monkeypatch.setattr("gpuclassify.kernels.graph.tiling.GraphTiling.drifts", False)
    driver.card = replace(driver.card, multiprocessors=2)
    check(build(2, 24), driver, "fp16", (3, 9), count=3)


@pytest.mark.parametrize(
    ("driver", "seed", "way"),
    [on("cupy", seed, way) for seed, way in enumerate(["fp16", "fp16", "fp16", "fp32", "sm_86 fp16", "sm_75 fp16"])]
    + [on("emulator", 7, "fp16")],
    indirect=["driver"],
)
def test_any_tiling_is_right(monkeypatch, driver, seed, way):
    """The tilings that small networks would get are few, and large ones get others."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(convolve, "choose_tiling", lambda work: rng.choice(list(tiling.candidates(work))))
    check(fused(2, True, 24) if seed % 2 else classifier(2, 40), driver, way, (7, 9))


@drivers("cupy", "emulator")
def test_a_site_does_not_depend_on_its_tile(driver):
    net = upsampling(2, 24)
    model = net.model()
    image = net.rng.normal(size=(1, 1, 28, 44))
    whole = run(model, driver, "fp16", [image])
    part = run(model, driver, "fp16", [image[..., 2:24, 6:]])
    np.testing.assert_array_equal(part[..., 6:-6, 6:], whole[..., 8:18, 12:])


def launch_names(net):
    plan = make_plan(net.model(), "fp16", Architecture(True, 227 << 10, 132))
    return [re.sub(r" \d+", "", name) for name in plan.flops()]


def test_sums_gates_and_upsampling_take_no_launch():
    assert launch_names(upsampling(2, 8)) == ["input", "conv", "conv (depthwise)", "conv + sum + head"]
    names = launch_names(classifier(2, 8))
    assert names[:9] == [
        "input",
        "conv",
        "pool",
        "conv",
        "conv + sum",
        "conv (depthwise)",
        "pool",
        "conv",
        "conv",
    ]


def test_a_style_takes_no_launch_over_the_map():
    net = graphs.Net(0, 2)
    net.conv(net.styled(net.conv("x", 8, 1)), 2, 3, pads=(1, 1))
    assert launch_names(net) == ["input", "conv", "pool", "layernorm", "conv", "offset", "conv"]


def test_a_grouped_convolution_multiplies_few_zeros():
    net = graphs.Net(0, 2)
    net.conv(net.conv("x", 512, 1), 512, 3, pads=(1, 1), groups=32)
    plan = make_plan(net.model(), "fp16", Architecture(True, 227 << 10, 132))
    stored_weights = plan.lowered(0, (1, 8, 8)).steps[-1].fields["weights"].make().size
    assert stored_weights < 3 * 512 * 16 * 9


@pytest.mark.parametrize(
    ("driver", "name", "way"),
    [on("cupy", name, "fp32") for name in REAL]
    + [on(driver, name, "fp16") for name in FP16_HOLDS.split() for driver in ("cupy", "emulator")]
    + [on("emulator", name, "fp32") for name in NEED_FP32.split()],
    indirect=["driver"],
)
def test_other_peoples_networks(driver, data, name, way):
    with (data / "networks/manifest.tsv").open() as file:
        rows = {row["name"]: row for row in csv.DictReader(file, delimiter="\t")}
    assert list(rows) == REAL
    model, arrays = load_model(data / f"networks/{name}.onnx"), np.load(data / f"networks/{name}.npz")
    count = 1 if driver.name == "emulator" else 2
    images, right = arrays["input"][:count], arrays["expected"][:count]
    if "channels last" in rows[name]["note"]:
        images, right = np.moveaxis(images, -1, 1), np.moveaxis(right, -1, 1)
    images, right = (x.reshape(*x.shape[:2], *[1] * (5 - x.ndim), *x.shape[2:]) for x in (images, right))
    right = np.concatenate(right, 3)
    if rows[name]["output"] == "logits":
        right = graphs.softmax(right)
    elif not model.head.ending:  # The ensemble's softmaxes lie inside it.
        model = model.with_head(ending="none")
    assert worst_error(run(model, driver, way, list(images))[-len(right) :], right) <= WAYS[way][2]


@drivers("cupy")
@pytest.mark.parametrize("name", ["timm_efficientnet", "timm_convnext", "smp_unet_convnext", "monai_mednext3d_grn"])
@pytest.mark.parametrize("way", ["fp16", "fp32"])
def test_other_peoples_backbones(driver, data, name, way):
    arrays = np.load(data / f"backbones/{name}.npz")
    image, scores = (
        x.reshape(len(x), *[1] * (4 - x.ndim), *x.shape[1:]) for (x,) in (arrays["input"], arrays["expected"])
    )
    probabilities = run(load_model(data / f"backbones/{name}.onnx"), driver, way, [image])
    assert worst_error(probabilities, graphs.softmax(scores)) <= WAYS[way][2]


@pytest.mark.parametrize(("name", "factor"), [("stardist_two_heads", 1), ("stardist_grid2", 2)])
@pytest.mark.parametrize(("head", "way"), [(0, "fp16"), (1, "fp32")])
@drivers("cupy")
def test_other_peoples_heads(driver, data, name, factor, head, way):
    arrays = np.load(data / f"backbones/{name}.npz")
    (scores,) = arrays["expected1"] if head else logit(arrays["expected"])
    scores = zoom(scores, (1, factor, factor), order=1, mode="nearest", grid_mode=True)[:, None]
    right = graphs.softmax(scores if head else np.concatenate([0 * scores, scores]))
    probabilities = run(load_model(data / f"backbones/{name}.onnx", head), driver, way, [arrays["input"][0, :, None]])
    assert worst_error(probabilities, right) <= WAYS[way][2]


@drivers("cupy")
@pytest.mark.parametrize("name", [name for name in NEED_FP32.split() if name != WITHIN_THE_BOUND])
def test_the_probe_refuses_fp16_where_it_would_miss_its_bound(driver, data, name):
    with open_on_gpu(load_model(data / f"networks/{name}.onnx"), driver, EngineOptions(), "graph", "")[0] as engine:
        assert (engine.info.precision, bool(engine.plan.instructions)) == ("fp32", True)


@drivers("emulator")
def test_weights_too_large_for_tensor_cores_run_in_plain_fp32(driver):
    net = graphs.Net(0, 2)
    scores = net.conv("x", 2, 1)
    net.means(net.node("Mul", scores, [1e6]), lambda x: 1e6 * x, scores)
    engine, reason = open_on_gpu(net.model(), driver, EngineOptions(), "graph", "")
    with engine:
        assert (engine.info.engine, engine.info.precision, engine.plan.instructions) == ("graph", "fp32", None)
    assert "weights are too large" in reason


def test_each_choice_of_folds_is_probed_once(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUCLASSIFY_CACHE", str(tmp_path))
    errors, model = [0.25, 0.5], fused(2, False, 8).model()
    monkeypatch.setattr(fp16_probe, "_measure", lambda engine: errors.pop())

    def probed(fold):
        chosen = replace(
            model, body=replace(model.body, files={fold: model.body.files["0"]}), original_digest=model.digest
        )
        engine = Mock(model=chosen, plan=make_plan(chosen, "fp32", None))
        engine.driver.card.architecture = "sm_90"
        return fp16_probe.fp16_error(engine)

    assert [probed(fold) for fold in "010"] == [0.5, 0.25, 0.5]
