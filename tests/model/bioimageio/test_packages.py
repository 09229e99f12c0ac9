"""bioimage.io packages give what their descriptions say, and bad ones are refused."""

import json
import socket
import zipfile

import numpy as np
import onnx
import pytest
import tifffile

from gpuclassify import Classifier
from gpuclassify.diagnostics.package_test import run_package_test
from gpuclassify.errors import ModelError, UsageError
from gpuclassify.model.load import load_model
from tests.model.bioimageio.packages import Package, npy

pytest.importorskip("bioimageio.spec")
PLANE, ALL = (-2, -1), None
ZSCORE, FIXED = "zero_mean_unit_variance", "fixed_zero_mean_unit_variance"


def zscore(over):
    return lambda x: (x - x.mean(over, keepdims=True)) / (x.std(over, keepdims=True) + 1e-6)


def stretch(over):
    def apply(x):
        low, high = np.percentile(x, (2, 97.5), over, keepdims=True)
        return (x - low) / (high - low + 1e-6)

    return apply


def each(*values):
    return np.reshape(values, (-1, 1, 1))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


RANKS = {"min_percentile": 2, "max_percentile": 97.5}
USUAL = {"pre": [(ZSCORE, {"axes": ["x", "y"]})], "before": zscore(PLANE), "post": [("sigmoid", {})], "after": sigmoid}
CASES = {
    "usual": USUAL,
    "channels last": USUAL | {"axes": "byxc"},
    "x before y": USUAL | {"axes": "bxyc"},
    "planes of a volume": USUAL | {"axes": "bczyx"},
    "volume": USUAL | {"axes": "bzyxc", "pre": [(ZSCORE, {})], "before": zscore(ALL)},
    "softmax": USUAL | {"post": [("softmax", {})], "after": softmax, "version": "0.5.5"},
    "softmax in an old graph": USUAL | {"post": [("softmax", {})], "after": softmax, "version": "0.5.5", "opset": 11},
    "percentiles": {
        "pre": [("scale_range", RANKS | {"axes": ["channel", "y", "x"]}), ("clip", {"min": 0, "max": 0.9})],
        "before": lambda x: stretch(ALL)(x).clip(0, 0.9),
    },
    "fixed": {
        "pre": [(FIXED, {"axis": "channel", "mean": [50, 99], "std": [30, 60]}), ("scale_linear", {"gain": -2})],
        "before": lambda x: -2 * (x - each(50, 99)) / (each(30, 60) + 1e-6),
        "post": [
            ("scale_linear", {"axis": "channel", "gain": [1, 2, 3], "offset": 1}),
            ("clip", {"min": 0, "max": 2}),
        ],
        "after": lambda x: (x * each(1, 2, 3) + 1).clip(0, 2),
    },
    "0.4": USUAL | {"version": "0.4.10", "pre": [(ZSCORE, {"mode": "per_sample", "axes": "yx"})]},
    "0.4 percentiles": {
        "version": "0.4.9",
        "axes": "byxc",
        "pre": [("scale_range", RANKS | {"mode": "per_sample", "axes": "xy"})],
        "before": stretch(PLANE),
        "post": [("scale_linear", {"axes": "xy", "gain": 3, "offset": 1})],
        "after": lambda x: 3 * x + 1,
    },
    "0.4 fixed": {
        "version": "0.4.9",
        "pre": [(ZSCORE, {"mode": "fixed", "axes": "xy", "mean": [50, 99], "std": [30, 60], "eps": 0.1})],
        "before": lambda x: (x - each(50, 99)) / each(30.1, 60.1),
    },
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_):
        pytest.fail("reading a package must not use the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def complaint(path):
    with pytest.raises(ModelError) as caught:
        load_model(path)
    return caught.value.cause


@pytest.mark.parametrize("name", CASES)
def test_a_package_gives_what_it_describes_directly_and_converted(name, cli, tmp_path):
    package = Package(**CASES[name])
    path = package.write(tmp_path / "tiny.zip")
    assert "own test passes" in cli("convert", path, tmp_path / "tiny.h5").output
    for model in (path, tmp_path / "tiny.h5"):
        with Classifier(model, device="cpu") as classifier:
            assert np.abs(classifier.predict(package.pixels[0]) - package.expected[0]).max() < 1e-4
    assert load_model(path).digest == load_model(tmp_path / "tiny.h5").digest


def test_a_folder_its_description_and_a_zipped_folder_are_the_same_model(tmp_path):
    package = Package(**USUAL)
    folder = package.write(tmp_path / "tiny")
    paths = [folder, folder / "rdf.yaml", package.write(tmp_path / "a.zip", "tiny/")]
    package.description["weights"]["onnx"]["source"] = "https://example.org/files/weights.onnx?download=1"
    assert len({load_model(path).digest for path in (*paths, package.write(tmp_path / "b.zip"))}) == 1


def test_weights_beside_the_graph_are_read(tmp_path):
    package = Package(**USUAL, version="0.5.6")
    model = onnx.load_from_string(package.files["weights.onnx"])
    onnx.save(model, tmp_path / "w", save_as_external_data=True, location="weights.data", size_threshold=0)
    package.files |= {"weights.onnx": (tmp_path / "w").read_bytes()}
    package.files |= {"weights.data": (tmp_path / "weights.data").read_bytes()}
    entry = package.entry("weights.onnx") | {"external_data": package.entry("weights.data")}
    package.description["weights"]["onnx"] |= entry
    path = package.write(tmp_path / "tiny.zip")
    assert "passes" in run_package_test(str(path), load_model(path))


def test_inspect_shows_the_credit_names_and_pixel_size_also_after_convert(cli, tmp_path):
    package = Package(**USUAL)
    for tensor in (*package.description["inputs"], *package.description["outputs"]):
        for axis in tensor["axes"][2:]:
            axis |= {"unit": "nanometer", "scale": 250}
    assert cli("convert", package.write(tmp_path / "tiny.zip"), tmp_path / "tiny.h5").exit_code == 0
    for name in ("tiny.zip", "tiny.h5"):
        text = cli("inspect", tmp_path / name).stdout
        assert all(part in text for part in ("MIT", "The gpuclassify project", "doi:10.1101/2022.06.07.495102"))
        facts = json.loads(cli("inspect", tmp_path / name, "--json").stdout)
        assert (facts["class_names"], facts["pixel_size"], facts["way"]) == (list("pqr"), [0.25, 0.25], "tiles")


def test_statistics_of_a_data_set_must_be_given(cli, tmp_path):
    package = Package(**CASES["0.4"] | {"pre": [(ZSCORE, {"mode": "per_dataset", "axes": "yx"})]})
    path = package.write(tmp_path / "a.zip")
    assert "own test passes" in cli("convert", path, tmp_path / "a.h5").stdout
    for model in (path, tmp_path / "a.h5"):
        with pytest.raises(UsageError, match=r"whole data set.*--normalize moments=.*--normalize 'zscore eps=1e-06'"):
            Classifier(model, device="cpu")
    with Classifier(path, device="cpu", normalize="zscore eps=1e-06") as classifier:
        assert np.abs(classifier.predict(package.pixels[0]) - package.expected[0]).max() < 1e-4


def test_the_model_that_comes_before_is_not_fetched(tmp_path):
    package = Package(**USUAL, version="0.5.9")
    digest = load_model(package.write(tmp_path / "a.zip")).digest
    package.description["inputs"][0]["output_of"] = "first-stage"
    assert load_model(package.write(tmp_path / "b.zip")).digest == digest


LOOSE = {"absolute_tolerance": 0.009}


@pytest.mark.parametrize(
    ("entries", "passes"),
    [
        ([LOOSE | {"output_ids": "any_continuous_output"}], True),
        ([{"output_ids": "any_discrete_output"}, LOOSE], True),
        ([{"weights_formats": ["torchscript"]}, LOOSE | {"weights_formats": ["onnx"]}], True),
        ([LOOSE | {"weights_formats": ["torchscript"]}], False),
        ([{"output_ids": ["result"]}, LOOSE], False),
    ],
)
def test_the_first_tolerance_that_fits_the_output_and_the_weights_counts(entries, passes, cli, tmp_path):
    package = Package(**USUAL | {"after": lambda x: sigmoid(x) + 0.005}, version="0.5.9")
    package.description["config"] = {"bioimageio": {"reproducibility_tolerance": entries}}
    result = cli("convert", package.write(tmp_path / "a.zip"), tmp_path / "a.h5")
    assert ("own test passes" if passes else "fails its own test") in result.output


def test_a_closing_threshold_is_that_of_the_labels_and_is_tested(cli, tmp_path):
    steps = {"post": [("sigmoid", {}), ("binarize", {"threshold": 0.3})], "after": lambda x: sigmoid(x) > 0.3}
    package = Package(**USUAL | steps)
    result = cli("convert", package.write(tmp_path / "a.zip"), tmp_path / "a.h5")
    tifffile.imwrite(tmp_path / "a.tif", package.pixels[0].astype("f4"), imagej=True, metadata={"axes": "CYX"})
    for name in ("a.zip", "a.h5"):
        cli("classify", tmp_path / "a.tif", tmp_path / f"of {name}", tmp_path / name, "--labels", "--device", "cpu")
        labels = tifffile.imread(tmp_path / f"of {name}/a_classified_labels.tif")
        np.testing.assert_array_equal(labels, package.expected[0])
    assert "own test passes" in result.stdout
    steps["after"] = lambda x: sigmoid(x) > 0.4
    assert cli("convert", Package(**USUAL | steps).write(tmp_path / "b.zip"), tmp_path / "b.h5").exit_code == 1


@pytest.mark.parametrize("wrong", [0.01, np.nan])
def test_convert_writes_nothing_if_one_value_of_the_test_is_wrong(wrong, cli, tmp_path):
    package = Package(**CASES["0.4"])
    package.expected[0, 1, 2, 3] += wrong
    package.files["out.npy"] = npy(package.expected, "bcyx")
    result = cli("convert", package.write(tmp_path / "tiny.zip"), tmp_path / "tiny.h5")
    assert (result.exit_code, (tmp_path / "tiny.h5").exists()) == (1, False)
    assert "tiny.zip: it fails its own test: 1 of 360 values" in result.stderr


@pytest.mark.parametrize("name", ["tiny", "tiny.zip"])
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"sha256": "0" * 64}, "'weights.onnx' does not have the SHA-256 checksum"),
        ({"source": "other.onnx"}, "'other.onnx' is missing from the package"),
        ({"source": "https://example.org/other.onnx"}, "nothing is downloaded"),
        ({"source": "../weights.onnx"}, "'../weights.onnx' leaves the package"),
        ({"source": "OUTSIDE/weights.onnx"}, "leaves the package"),
    ],
)
def test_bad_references_are_refused(name, entry, message, tmp_path):
    package = Package()
    (tmp_path / "weights.onnx").write_bytes(package.files["weights.onnx"])
    package.description["weights"]["onnx"] |= {k: v.replace("OUTSIDE", str(tmp_path)) for k, v in entry.items()}
    assert message in complaint(package.write(tmp_path / name))


def test_a_link_may_not_leave_the_folder(tmp_path):
    folder = Package().write(tmp_path / "tiny")
    (folder / "weights.onnx").symlink_to((folder / "weights.onnx").rename(tmp_path / "weights.onnx"))
    assert "the link 'weights.onnx' leaves the package" in complaint(folder)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"pre": [("sigmoid", {})]}, "the preprocessing 'sigmoid': this operation is not supported"),
        ({"pre": [("swirl", {})]}, "'swirl'"),
        ({"pre": [(ZSCORE, {"axes": ["x"]})]}, "single rows"),
        ({"pre": [("scale_linear", {"axis": "channel", "gain": [1, 2, 3]})]}, "each of 2 channels"),
        ({"post": [("scale_mean_variance", {"reference_tensor": "raw"})]}, "postprocessing 'scale_mean_variance'"),
        ({"version": "0.3.6"}, "the format_version '0.3.6' of rdf.yaml is not supported"),
    ],
)
def test_what_we_lack_is_refused_by_name(case, message, tmp_path):
    assert message in complaint(Package(**case).write(tmp_path / "tiny.zip"))


def test_several_inputs_and_other_weights_are_refused_and_several_outputs_get_a_notice(tmp_path, caplog):
    package = Package()
    package.description["outputs"].append(package.description["outputs"][0] | {"id": "second"})
    assert load_model(package.write(tmp_path / "tiny.zip")).head.scores == 3
    assert "2 outputs. The first, 'result', is used" in caplog.text
    package.description["weights"] = {"keras_hdf5": {"source": "weights.h5", "tensorflow_version": "2.0"}}
    assert "its weights (keras_hdf5) are not supported" in complaint(package.write(tmp_path / "tiny.zip"))
    package.description["inputs"].append(package.description["inputs"][0] | {"id": "mask"})
    assert "several inputs (raw, mask)" in complaint(package.write(tmp_path / "tiny.zip"))


def test_head_chooses_an_output_with_its_own_postprocessing_and_test(tmp_path, cli):
    package = Package()
    network = onnx.load_from_string(package.files["weights.onnx"])
    network.graph.node.append(onnx.helper.make_node("Neg", ["result"], ["negative"]))
    network.graph.output.append(onnx.helper.make_value_info("negative", network.graph.output[0].type))
    package.files |= {"weights.onnx": network.SerializeToString(), "b.npy": npy(-2 * package.expected, "bcyx")}
    package.description["weights"]["onnx"] |= package.entry("weights.onnx")
    doubled = [{"id": "scale_linear", "kwargs": {"gain": 2.0}}]
    second = {"id": "second", "test_tensor": package.entry("b.npy"), "postprocessing": doubled}
    package.description["outputs"].append(package.description["outputs"][0] | second)
    path = package.write(tmp_path / "tiny.zip")
    assert "own test passes" in cli("convert", path, tmp_path / "a.h5", "--head", "second").output
    assert load_model(tmp_path / "a.h5").digest == load_model(path, 1).digest != load_model(path).digest
    assert "It has 0 'result', 1 'second'" in cli("inspect", path, "--head", "2").output


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "values that rdf.yaml unfolds to"),
        ("a: &a [*a]", "values that rdf.yaml unfolds to"),
        ("[" * 100, "the nesting of rdf.yaml"),
        ("#" * 2**19, "the size of 'rdf.yaml' in bytes"),
        ("a: !!python/name:os.getcwd", "rdf.yaml is not YAML"),
        ("a: 2024-13-45", "rdf.yaml is not YAML"),
        ("a: [", "rdf.yaml is not YAML"),
        ("", "no bioimage.io description"),
        ("type: dataset", "a bioimage.io 'dataset', not a model"),
        ("format_version: 0.5.3", "rdf.yaml is not valid (name: Field required"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_yaml_is_refused(text, message, tmp_path):
    (tmp_path / "rdf.yaml").write_text(text)
    assert message in complaint(tmp_path)


def test_a_zip_that_unpacks_past_the_limit_is_refused(tmp_path):
    package = Package()
    package.files["zeros"] = bytes(2**26 + 2**23)
    assert "what the zip unpacks to" in complaint(package.write(tmp_path / "tiny.zip"))


@pytest.fixture(params=["0.5", "0.4"])
def nuclei(request, data, tmp_path):
    if request.param == "0.5":
        return data / "bioimageio/nuclei.zip"
    with zipfile.ZipFile(data / "bioimageio/nuclei.zip") as archive:
        archive.extractall(folder := tmp_path / "nuclei")
    (folder / "rdf.yaml").write_bytes((data / "bioimageio/rdf-0.4.yaml").read_bytes())
    return folder


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_published_package_passes_its_own_test_directly_and_converted(device, nuclei, cli, tmp_path):
    assert cli("convert", nuclei, tmp_path / "nuclei.h5").exit_code == 0
    for model in (load_model(nuclei), load_model(tmp_path / "nuclei.h5")):
        assert "passes" in run_package_test(str(nuclei), model, device=device, precision="fp32")
        assert (model.footprint.tiling, model.activation, model.classes) == ("tiles", "sigmoid", 2)
