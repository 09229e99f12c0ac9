"""Cellpose's and StarDist's files, other heads, and decoders in our own model file."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
import skimage
import tifffile

from gpuclassify import Classifier
from gpuclassify.errors import ModelError, UsageError
from gpuclassify.model.decoders import Flows, Polygons, Watershed
from gpuclassify.model.formats import native
from gpuclassify.model.load import load_model
from tests.instances import makers, scenes
from tests.model.onnx.graphs import save
from tests.networks import noise, small_model


def network_gives(model, image):
    session = onnxruntime.InferenceSession(model.body.files["0"])
    return session.run(None, {session.get_inputs()[0].name: np.float32(image[None])})[0][0]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize(
    ("name", "old", "form", "diameters"),
    [
        ("cyto3", False, {"diam_mean": 30, "diam_labels": 22.5}, (22.5, 30)),
        ("nucleitorch_0", True, {"widths": (3, 5)}, (17, 17)),
        ("cellpose_residual_on_style_off_concatenation_off_mine", True, {"channels": 3}, (30, 30)),
    ],
)
def test_cellpose_files_give_their_networks_numbers(tmp_path, name, old, form, diameters):
    network = makers.Cellpose(**form)
    model = load_model(makers.torch_save(network.tensors, tmp_path / name, old))
    assert model.decoder == Flows(diameter=diameters[0], network_diameter=diameters[1])
    image = np.random.default_rng(0).normal(size=(model.channels, 16, 24))
    assert_close(network_gives(model, image), network(image, "style_off" not in name)[[2, 0, 1]])


@pytest.mark.parametrize("old", [False, True])
def test_pytorchs_own_files_read_alike(tmp_path, old):
    torch = pytest.importorskip("torch")
    tensors = makers.Cellpose().tensors
    saved = {f"module.{name}": torch.from_numpy(array) for name, array in tensors.items()}
    torch.save(saved, tmp_path / "theirs", _use_new_zipfile_serialization=not old)
    assert load_model(tmp_path / "theirs").digest == load_model(makers.torch_save(tensors, tmp_path / "ours")).digest


@pytest.mark.parametrize("channel", ["1", "1,0"])
def test_cellpose_sees_one_channel_or_two_in_the_middle_of_zeros(classify, tmp_path, channel):
    network = makers.Cellpose()
    image = noise((2, 21, 32))
    tifffile.imwrite(tmp_path / "a.tif", image, imagej=True, metadata={"axes": "CYX"})
    model = makers.torch_save(network.tensors, tmp_path / "cyto")
    classify("--channel", channel, "--dtype=float32", inputs=["a.tif"], model=model)

    low, high = np.percentile(image, [1, 99], (1, 2), keepdims=True)
    seen = ((image - low) / (high - low))[::-1] * [[[1]], [[channel == "1,0"]]]
    logits = network(np.pad(seen, ((0, 0), (13, 14), (8, 8))))[2, 13:-14, 8:-8]
    assert_close(tifffile.imread(tmp_path / "out/a_classified.tif"), 1 / (1 + np.exp(-logits)))
    with Classifier(model, channel=channel, device="cpu") as classifier:
        for array in (image, np.moveaxis(image, 0, -1)):
            assert_close(classifier.predict(array)[1], 1 / (1 + np.exp(-logits)))
        with pytest.raises(UsageError, match="has no channel 1"):
            classifier.instances(image[0])


@pytest.mark.parametrize(
    ("changes", "file", "suffix"),
    [
        ({}, "weights_best.h5", ":0"),
        ({"grid": [4, 1], "unet_batch_norm": True, "n_channel_in": 3, "n_rays": 5}, "weights_last.h5", ""),
        ({"grid": [1, 1], "unet_n_conv_per_depth": 3, "unet_kernel_size": [5, 2], "unet_n_depth": 1}, "mine.h5", ""),
        (
            {"unet_pool": [4, 2], "unet_activation": "elu", "unet_last_activation": "tanh", "unet_prefix": "a_"}
            | {"net_conv_after_unet": 0, "n_classes": 2},
            "weights_best.h5",
            "",
        ),
    ],
)
def test_stardist_folders_give_their_networks_numbers(tmp_path, changes, file, suffix):
    network = makers.StarDist(**changes)
    folder = network.write(tmp_path / "model", file, suffix)
    (folder / "thresholds.json").write_text('{"prob": 0.47, "nms": 0.3}')
    model = load_model(folder)
    rows, cols = grid = tuple(network.config["grid"])
    assert model.decoder == Polygons(
        threshold=0.47,
        nms_threshold=0.3,
        rays=network.config["n_rays"],
        grid=grid,
        alignment=model.footprint.min_input[1:],
    )
    image = np.random.default_rng(0).normal(size=(model.channels, 32, 64))
    assert_close(network_gives(model, image)[:, ::rows, ::cols], network(image))


def write_zip(path, *names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return path


def with_config(path, **changes):
    network = makers.StarDist()
    network.config |= changes
    return network.write(path)


def with_tensors(path, changes, old=False):
    return makers.torch_save(makers.Cellpose().tensors | changes, path, old)


def truncated(path):
    path.write_bytes(with_tensors(path, {}, old=True).read_bytes()[:-9])
    return path


ONE = np.float32([1])
REFUSED = {
    "3-D StarDist": lambda path: with_config(path, n_dim=3),
    "backbone 'resnet'": lambda path: with_config(path, backbone="resnet"),
    "'down_level_2_no_0' is missing": lambda path: with_config(path, unet_n_depth=3),
    "two powers of two": lambda path: with_config(path, grid=[3, 2]),
    "'n_rays' of config.json": lambda path: with_config(path, n_rays=32),
    "Keras file.*give the folder": lambda path: with_config(path) / "weights_best.h5",
    "zipped StarDist": lambda path: write_zip(path, "config.json", "weights_best.h5"),
    "torch.export program": lambda path: write_zip(path, "net/archive_format"),
    "MONAI bundle": lambda path: write_zip(path, "bundle/configs/metadata.json"),
    "than SAM": lambda path: makers.torch_save({"encoder.patch_embed.proj.bias": ONE, "out.weight": ONE}, path),
    "none of Cellpose 1 to 3; export": lambda path: makers.torch_save({"conv.weight": ONE}, path, old=True),
    "Omnipose": lambda path: makers.torch_save(makers.Cellpose(outputs=4).tensors, path),
    "3-D convolutions": lambda path: with_tensors(path, {"output.2.weight": np.ones((3, 4, 1, 1, 1), "f4")}),
    "is no batch norm of 4": lambda path: with_tensors(path, {"output.0.bias": ONE}),
    "'diam_labels' should be": lambda path: with_tensors(path, {"diam_labels": -ONE}),
    "truncated": truncated,
}


@pytest.mark.parametrize("words", REFUSED)
def test_other_files_are_refused_by_name(tmp_path, words):
    with pytest.raises(ModelError, match=words):
        load_model(REFUSED[words](tmp_path / "model"))


@pytest.mark.parametrize("old", [False, True])
def test_a_damaged_cellpose_file_is_read_or_refused(tmp_path, old):
    content = makers.torch_save(makers.Cellpose(widths=(2,)).tensors, tmp_path / "model", old).read_bytes()
    random = np.random.default_rng(0)
    refusals = 0
    for _ in range(30):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(len(content), size=2)] = random.integers(256, size=2)
        (tmp_path / "model").write_bytes(damaged)
        try:
            load_model(tmp_path / "model")
        except ModelError:
            refusals += 1
    assert refusals > 10


@pytest.mark.parametrize("name", ["cellpose_small", "stardist_small"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_real_models_agree_with_their_own_tools(data, name, device):
    theirs = np.load(data / f"nuclei/{name}.npz")
    counts = 0
    with Classifier(data / "nuclei" / name, device=device) as classifier:
        for image in sorted(theirs)[:: 3 if (name, device) == ("cellpose_small", "cpu") else 1]:
            ours = classifier.instances(tifffile.imread(data / f"nuclei/test/images/{image}.tif"))
            counts += scenes.matches(ours, theirs[image], 0.75)
    assert counts[0] / counts[1] >= 0.98


@pytest.mark.parametrize("side", [None, 32])
@pytest.mark.parametrize("head", ["second", 1])
def test_a_coarse_head_is_resized_between_pixel_centres(tmp_path, head, side):
    path = makers.two_heads(tmp_path / "net.onnx", side)
    image = np.float32(noise((48, 64)))
    with Classifier(path, head=head, normalize="none", activation="none", tile=20, device="cpu") as classifier:
        means = skimage.measure.block_reduce(image, 4, np.mean)
        assert_close(classifier.predict(image)[0], skimage.transform.resize(means, image.shape, order=1, mode="edge"))


def test_a_coarse_head_that_is_bound_to_one_size_is_tiled_exactly(tmp_path):
    body = "c = Conv(x, w); p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(c); y = Reshape(p, s)"
    path = save(tmp_path / "net.onnx", body, window="1,1,16,16", w=np.ones((1, 1, 1, 1), "f4"), s=[1, 1, 8, 8])
    image = np.float32(noise((40, 52)))
    with Classifier(path, normalize="none", activation="none", device="cpu") as classifier:
        means = skimage.measure.block_reduce(image, 2, np.mean)
        assert_close(classifier.predict(image)[0], skimage.transform.resize(means, image.shape, order=1, mode="edge"))


def test_heads_are_listed_and_converted(cli, tmp_path, model_file):
    path = makers.two_heads(tmp_path / "net.onnx")
    assert "It has 0 'first', 1 'second'" in cli("inspect", path, "--head", "third").output
    assert "among several outputs" in cli("inspect", model_file, "--head", "0").output
    assert cli("convert", path, tmp_path / "net.h5", "--head", "1").exit_code == 0
    assert load_model(tmp_path / "net.h5").digest == load_model(path, "second").digest != load_model(path).digest


def version_of(path):
    with h5py.File(path) as file:
        return file[native.VERSION_DATASET][0]


@pytest.mark.parametrize("kind", ["flows", "polygons", "boundary", "chain"])
def test_only_a_model_with_a_decoder_is_of_version_3(tmp_path, kind):
    model = small_model().with_decoder(Watershed()) if kind == "chain" else scenes.passing_model(kind, threshold=0.25)
    native.write(model, tmp_path / "with.h5")
    read = load_model(tmp_path / "with.h5")
    assert (read.decoder, read.head, read.digest) == (model.decoder, model.head, model.digest)
    native.write(replace(model, decoder=None), tmp_path / "without.h5")
    assert (version_of(tmp_path / "with.h5"), version_of(tmp_path / "without.h5")) == (3, 1 if kind == "chain" else 2)


def test_a_stored_file_of_version_3_opens():
    model = load_model(Path(__file__).with_name("version3.h5"))
    assert model.decoder == Polygons(
        threshold=0.25, min_size=3, nms_threshold=0.3, rays=16, grid=(2, 2), alignment=(2, 2)
    )
    assert (model.classes, model.maps) == (2, 17)


@pytest.mark.parametrize(
    "change", [{"name": "other"}, {"rays": 8}, {"threshold": 2}, {"grid": [0, 1]}, {"min_size": "a"}]
)
def test_a_decoder_that_cannot_be_is_refused(tmp_path, change):
    native.write(scenes.passing_model("polygons"), tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        description = json.loads(file.pop("description")[0])
        description["decoder"] |= change
        file["description"] = np.array([json.dumps(description).encode()])
    with pytest.raises(ModelError, match="|".join(("decoder", *change))):
        load_model(tmp_path / "model.h5")
