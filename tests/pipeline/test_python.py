"""`gpuclassify.classify` and `gpuclassify.Classifier`."""

import inspect
import multiprocessing
import subprocess
import sys
from importlib.resources import files
from typing import Literal, get_args, get_origin

import click
import h5py
import numpy as np
import pytest
import tifffile

from gpuclassify import Classifier, GpuClassifyError, classify
from gpuclassify.engines.base.host import HostEngine
from gpuclassify.engines.cuda.choose import make_engine
from gpuclassify.errors import UsageError
from gpuclassify.options.option import FLAG, PATH, SIZE, Name, Size
from gpuclassify.options.table import COVERING, ENGINE, INSTANCES, TABLE
from tests.networks import noise, small_model
from tests.pipeline.runs import ENVIRONMENT, expected, write_images
from tests.reference import worst_error


def test_each_image_goes_to_its_own_name(tmp_path, model, model_file):
    images = write_images(tmp_path, 2)
    inputs, outputs = [str(tmp_path / "0.tif"), tmp_path / "1.tif"], [tmp_path / "a.tiff", tmp_path / "new/b.h5"]
    report = classify(inputs, model_file, outputs, device="cpu", dtype="float32", classes=[np.int64(1)], labels=True)
    assert report["counts"]["done"] == 2
    assert worst_error(tifffile.imread(outputs[0]), expected(model, images[0])[1]) <= 1e-5
    with h5py.File(outputs[1]) as file:
        assert worst_error(file["probabilities"][:], expected(model, images[1])[1]) <= 1e-5
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a_labels.tiff"), expected(model, images[0]).argmax(0))
    assert classify(inputs[0], model_file, tmp_path / "one.png", device="cpu")["images"][0]["outputs"] == [
        f"{tmp_path}/one.png"
    ]


def test_a_failure_is_raised_once_the_rest_are_done(tmp_path, model_file):
    write_images(tmp_path, 1)
    with pytest.raises(GpuClassifyError, match=r"gone\.tif: No such file"):
        classify(
            [tmp_path / "gone.tif", tmp_path / "0.tif"],
            model_file,
            [tmp_path / "a.tif", tmp_path / "b.tif"],
            device="cpu",
        )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.tif", "b.tif"]


@pytest.mark.parametrize(
    ("outputs", "options", "words"),
    [
        (["a.tif", "b.tif"], {}, "1 images for 2 output names"),
        (["a.jpg"], {}, "must end in .tif"),
        (["a.tif"], {"format": "h5"}, "must end in .h5"),
        (["a.tif"], {"boarder": "valid"}, "unknown option boarder"),
        (["a.tif"], {"engine": "fast"}, "--engine 'fast' is not one of"),
        (["a.tif"], {"tile": 2.5}, "--tile '2.5'"),
        (["0.tif"], {"overwrite": True}, "is an input"),
    ],
)
def test_wrong_calls_write_nothing(tmp_path, model_file, outputs, options, words):
    write_images(tmp_path, 1)
    with pytest.raises(GpuClassifyError, match=words):
        classify([tmp_path / "0.tif"], model_file, [tmp_path / name for name in outputs], **options)
    assert [path.name for path in tmp_path.iterdir()] == ["0.tif"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("border", "tile"), [("mirror", None), ("valid", 8)])
def test_predict_gives_all_classes_of_a_raw_image(model, model_file, device, border, tile):
    raw = noise((21, 34), np.uint16)
    with Classifier(model_file, device=device, precision="fp32", border=border, tile=tile) as classifier:
        assert classifier.class_names == ("membrane", "other")
        for image in (raw, raw.T[::-1], raw.astype(">u2"), raw > 30_000, (raw - 9.5).tolist()):
            result = classifier.predict(image)
            assert result.dtype == np.float32
            assert worst_error(result, expected(model, np.asarray(image, float), border)) <= 1e-5
    with pytest.raises(UsageError, match="closed"):
        classifier.predict(raw)


def test_channels_come_first_or_last_and_other_arrays_are_refused():
    model, raw = small_model(channels=3), noise((3, 12, 15))
    with Classifier(model, device="cpu") as classifier:
        for image in (raw, np.moveaxis(raw, 0, 2)):
            assert worst_error(classifier.predict(image), expected(model, raw)) <= 1e-5
        for image, words in ((raw[0], "takes one image as"), (raw[:, :0], "empty"), (raw * 1j, "real numbers")):
            with pytest.raises(UsageError, match=words):
                classifier.predict(image)


def test_a_stack_is_classified_plane_by_plane(model):
    raw = noise((2, 3, 12, 15))
    raw[1] //= 4
    with Classifier(model, device="cpu") as classifier:
        result = classifier.predict(raw)
        assert result.shape == (2, *raw.shape) and classifier.predict(raw[0, :1]).shape == (2, 12, 15)
        assert all(worst_error(result[:, *at], expected(model, raw[at])) <= 1e-5 for at in np.ndindex(2, 3))
        with pytest.raises(UsageError, match="takes one image as"):
            classifier.predict(noise((12, 15, 3)))


def test_progress_goes_to_a_function_or_a_bar(tmp_path, model_file, capsys):
    write_images(tmp_path / "in", 3)
    shares = []
    classify(tmp_path / "in", model_file, tmp_path / "a", device="cpu", progress=shares.append)
    assert len(shares) > 1 and shares == sorted(shares) and shares[-1] == 1
    classify(tmp_path / "in", model_file, tmp_path / "b", device="cpu")
    assert not capsys.readouterr().err
    classify(tmp_path / "in", model_file, tmp_path / "c", device="cpu", progress=True)
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("100%") and "3 of 3 inputs" in last


def keywords(function):
    listed = inspect.signature(function).parameters.values()
    return {each.name: each.annotation for each in listed if each.kind is each.KEYWORD_ONLY}


def test_the_typed_keywords_are_the_tables_options():
    typed = keywords(classify)
    assert typed.keys() - {"progress"} == TABLE.keys() and files("gpuclassify").joinpath("py.typed").is_file()
    for_arrays = {option.name for option in (*ENGINE, *COVERING, *INSTANCES)} - {"region", "mask", "mask_dataset"}
    for_arrays |= {"threshold", "channel"}
    assert keywords(Classifier) == {name: typed[name] for name in for_arrays}
    kinds = {FLAG: bool, PATH: Name, SIZE: Size, click.STRING: str, click.IntRange: int, click.FloatRange: float}
    for name, option in TABLE.items():
        if isinstance(option.kind, click.Choice):
            (literal,) = (part for part in get_args(typed[name]) if get_origin(part) is Literal)
            assert get_args(literal) == tuple(option.kind.choices), name
        elif kind := kinds.get(option.kind) or kinds.get(type(option.kind)):
            assert typed[name] == kind | None, name
        else:
            assert str in get_args(typed[name]) or name == "workers", name


@pytest.mark.parametrize(("images", "outputs"), [([], "out"), (None, "out"), ("a.tif", [3]), ("a\0.tif", "out")])
def test_what_names_no_file_is_refused(model_file, images, outputs):
    with pytest.raises(UsageError, match="_names"):
        classify(images, model_file, outputs)


def test_options_may_be_numpys(tmp_path, model_file):
    write_images(tmp_path, 1)
    options = {"dtype": np.float32, "invert": np.True_, "tile": np.array([9, 11]), "normalize": np.array([0, 255])}
    settings = classify(tmp_path / "0.tif", model_file, tmp_path / "out", device="cpu", **options)["settings"]
    assert (settings["dtype"], settings["invert"], settings["normalize"]) == ("float32", True, "0:255")


def test_closing_ends_a_prediction_and_then_the_engine(model, monkeypatch):
    classifier, run, events = Classifier(model, device="cpu", tile=8), HostEngine.run, []

    def run_and_close(engine, *arguments):
        classifier.close()
        monkeypatch.setattr(engine, "close", lambda: events.append("closed"))
        events.append("ran")
        return run(engine, *arguments)

    monkeypatch.setattr(HostEngine, "run", run_and_close)
    with pytest.raises(UsageError, match="closed"):
        classifier.predict(noise((40, 40)))
    assert events.index("closed") == len(events) - 1


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_predicts(model):
    image, context = noise((20, 20)), multiprocessing.get_context("fork")
    with Classifier(model, device="cpu") as classifier:
        wanted = classifier.predict(image)
        child = context.Process(target=lambda: np.testing.assert_array_equal(classifier.predict(image), wanted))
        child.start()
        child.join(30)
        child.kill()
    assert child.exitcode == 0


def test_importing_the_package_and_its_commands_loads_nothing_heavy():
    code = (
        "import sys, gpuclassify.commands.classify, gpuclassify.commands.merge_reports; print('numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True) == "False\n"


def test_a_worker_for_a_chain_on_a_card_loads_no_slow_library():
    code = (
        "import sys, gpuclassify.engines.cuda.choose; from gpuclassify.pipeline.run.pools import child, pool; "
        "pool.load_model('sem-myelin'); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True).split()
    assert not {"onnx", "onnxruntime", "scipy.ndimage", "skimage.measure", "tensorstore"} & set(modules)


def test_a_name_for_an_array_and_the_commands_order_are_explained(tmp_path, model, model_file):
    with Classifier(model, device="cpu") as classifier, pytest.raises(UsageError, match=r"gpuclassify\.classify"):
        classifier.predict("nerve.tif")
    for output, name in ((tmp_path / "out", "sem-myelin"), (tmp_path, model_file), (["a.tif"], model_file)):
        with pytest.raises(GpuClassifyError, match=r"the order is classify\(images, model, output\)"):
            classify("nerve.tif", output, name)
    with pytest.raises(GpuClassifyError, match=r"no such bundled model \([^;]*$"):
        classify("nerve.tif", "misspelt", tmp_path / "out")


@pytest.mark.parametrize("tile", [None, 16])
def test_threads_copy_a_large_result_in_strips(model, monkeypatch, tile):
    monkeypatch.setattr("gpuclassify.pipeline.arrays.MIN_STRIP_BYTES", 500)
    image = noise((37, 41))
    with Classifier(model, device="cpu", tile=tile) as classifier:
        assert worst_error(classifier.predict(image), expected(model, image)) < 1e-5


@pytest.mark.parametrize("driver", ["emulator"], indirect=True)
def test_a_card_copies_its_tiles_straight_into_the_result(model, driver, monkeypatch):
    monkeypatch.setattr("gpuclassify.pipeline.arrays.MIN_STRIP_BYTES", 200)
    monkeypatch.setattr(
        "gpuclassify.engines.choose.open_engine", lambda model, _: make_engine(model, driver, "sgemm", "fp32")
    )
    image = noise((14, 20))
    with Classifier(model, tile=10) as classifier:
        assert worst_error(classifier.predict(image), expected(model, image)) < 1e-5
