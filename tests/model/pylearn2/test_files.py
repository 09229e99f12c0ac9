"""The ways that one network can be pickled or zipped, and pickles that try to do harm."""

import io
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest

from gpuclassify.model.load import load_model
from tests.model.mlps import Net, every_layer
from tests.model.pickles import Call, Python2, Python3, dumps, make, shared, value_of, zip_members, zipped

WRITERS = [(protocol, Python2) for protocol in range(3)] + [(protocol, Python3) for protocol in range(6)]


@pytest.mark.parametrize(("protocol", "writer"), WRITERS)
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_protocols_and_array_layouts(protocol, writer, dtype, saved, error_of):
    net = every_layer(dtype=dtype)
    net.mlp.layers[-1].W = shared(np.asfortranarray(value_of(net.mlp.layers[-1].W)))
    assert error_of(saved(dumps(net.mlp, protocol, writer)), net) < 1e-6


@pytest.mark.parametrize(
    ("function", "others"),
    [("theano.sandbox.cuda.type.CudaNdarray_unpickler", ()), ("theano.gpuarray.type.GpuArray_unpickler", ("dev0",))],
)
def test_parameters_trained_on_a_gpu(function, others, saved, error_of):
    net = Net().softmax()
    container = shared(Call(function, value_of(net.mlp.layers[0].W), *others)).container
    net.mlp.layers[0].W = make("theano.sandbox.cuda.var.CudaNdarraySharedVariable", container=container)
    assert error_of(saved(dumps(net.mlp, 0)), net) < 1e-6


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        (b"ccopy_reg\n", b"ccopyreg\n"),
        (b"ccollections\nOrderedDict\n", b"ctheano.compat.python2x\nOrderedDict\n"),
        (b"\n", b"\r\n"),
    ],
)
def test_other_spellings_of_an_ascii_pickle(usual, other, saved, error_of):
    net = every_layer()
    assert usual in (content := dumps(net.mlp, 0))
    assert error_of(saved(content.replace(usual, other)), net) < 1e-6


@pytest.mark.parametrize("instance", [b"(I1\niuser\nOld\n", b"(cuser\nOld\nI1\no"])
def test_old_style_instances_that_the_network_does_not_need(instance, saved, error_of):
    net = Net().softmax()
    net.mlp.extension = 123456
    content = dumps(net.mlp, 0)
    assert content.count(b"I123456\n") == 1
    filled = instance + b"(dS'caf\\xe9'\nL5L\nsb" + b"I1\nI2\ns" + b"I3\na"
    assert error_of(saved(content.replace(b"I123456\n", filled)), net) < 1e-6


@pytest.mark.parametrize("kind", ["ndarray", "cuda_ndarray", "gpuarray"])
@pytest.mark.parametrize(("protocol", "writer"), [(2, Python2), (4, Python3)])
def test_zip_dump(kind, protocol, writer, saved, error_of):
    net = every_layer()
    net.mlp.layers[-1].W = shared(np.asfortranarray(value_of(net.mlp.layers[-1].W)))
    net.mlp.monitor.unused = np.array([None, "objects"])
    assert error_of(saved(zipped(zip_members(net.mlp, kind, protocol, writer))), net) < 1e-6


class Command:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.system, (f"touch '{self.marker}'",)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_that_would_run_a_command_runs_nothing(protocol, refusal, saved, error_of, tmp_path):
    marker = tmp_path / "ran"
    content = pickle.dumps(Command(marker), protocol)
    assert "system', not a pylearn2 MLP" in refusal(content)
    assert "system', not a pylearn2 MLP" in refusal(zipped({"pkl": content}))
    net = Net().softmax()
    net.mlp.monitor = Command(marker)
    assert error_of(saved(dumps(net.mlp, protocol, Python3)), net) < 1e-6
    assert not marker.exists()
    pickle.loads(content)
    assert marker.exists(), "the pickle was harmless, so this test proves nothing"


def test_no_module_is_imported(saved, tmp_path, monkeypatch):
    (tmp_path / "user_module.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    net = Net().softmax()
    net.mlp.extensions = [make("user_module.Thing"), Call("user_module.Thing")]
    assert load_model(saved(dumps(net.mlp))).classes == 3
    assert "user_module" not in sys.modules


def test_a_zip_member_that_holds_objects_is_not_unpickled(refusal, tmp_path):
    stream = io.BytesIO()
    np.save(stream, np.array([Command(tmp_path / "ran")]))
    members = zip_members(Net().softmax().mlp) | {"h.array_0": stream.getvalue()}
    assert "'h.array_0' does not hold numbers" in refusal(zipped(members))
    assert not (tmp_path / "ran").exists()


def test_broken_zip_dumps(refusal):
    members = zip_members(Net().softmax().mlp)
    assert "'h.array_0' is missing" in refusal(zipped({"pkl": members["pkl"]}))
    assert "is not a NumPy array" in refusal(zipped(members | {"h.array_0": b"text"}))
    assert "do not fill its shape" in refusal(zipped(members | {"h.array_0": members["h.array_0"][:-4]}))
    assert "a compression other than deflate" in refusal(zipped(members, zipfile.ZIP_BZIP2))
    assert "kind 'sparse'" in refusal(zipped(zip_members(Net().softmax().mlp, "sparse")))
    assert "give the zip file that held it" in refusal(members["pkl"])
    stored, weights = zipped(members, zipfile.ZIP_STORED), members["h.array_0"]
    assert "Bad CRC" in refusal(stored.replace(weights, weights[:-4] + bytes(4)))
