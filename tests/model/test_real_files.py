"""Files that pylearn2, Theano and Rhoana wrote, against the outputs that came with them."""

import h5py
import numpy as np
import pytest
import tifffile

from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.engines.choose import open_engine
from gpuclassify.model.load import load_model
from tests import reference
from tests.tiles import plane_tile, probabilities_of

PYLEARN2 = [
    "conv_elemwise.pkl",
    "conv_relu_2014.pkl",
    "conv_relu_tied.pkl",
    "conv_relu_tied_zip.zip",
    "conv_relu_untied.pkl",
    "dense_maxout_tanh_sigmoid.pkl",
    "fc_relu39.pkl",
    "maxout_isbi49.pkl",
    "maxout_lgn28.pkl",
    "maxout_lgn65.pkl",
    "maxout_stride_dummy.pkl",
    "maxout_tied.pkl",
]
ISBI49 = "rhoana/isbi49_100k_seed11_continued.h5"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PYLEARN2)
def test_pylearn2_file_gives_its_expected_values_directly_and_converted(name, device, data, cli, tmp_path):
    source, converted = data / "pylearn2" / name, tmp_path / "model.h5"
    assert cli("convert", source, converted).exit_code == 0
    expected = np.load(source.with_suffix(".expected.npy"))
    pixels = tifffile.imread(data / "rhoana/example-input_64.tif")[None]
    for path in (source, converted):
        with open_engine(load_model(path), EngineOptions(device=device, engine="sgemm")) as engine:
            result = probabilities_of(engine, plane_tile(engine.model, pixels))
        assert reference.worst_error(result, expected) < 1e-5


def test_rhoana_file_gives_its_published_output(data):
    image = reference.percentile_stretch(tifffile.imread(data / "rhoana/example-input_64.tif"))
    with h5py.File(data / "rhoana/example-output_64_python.h5", locking=False) as file:
        published = file["probabilities"][()]
    ys, xs = np.random.default_rng(0).integers(64, size=(2, 32))
    actual = reference.at_points(load_model(data / ISBI49), image, ys, xs)[0]
    assert reference.worst_error(actual, published[ys, xs]) < 1e-5


def test_the_same_network_has_the_same_hash_in_two_formats(data):
    assert load_model(data / ISBI49).digest == load_model(data / "pylearn2/maxout_isbi49.pkl").digest


def test_rhoanas_ensemble_is_refused_by_name(data, cli):
    result = cli("inspect", data / "rhoana/deep_net_combo3_ds244_08November2013.h5")
    assert result.exit_code == 1
    assert "multi-scale tanh ensemble" in result.stderr
