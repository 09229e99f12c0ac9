"""What the drivers ask of their libraries, which are mocked."""

import importlib.util
import sys
from ctypes import c_void_p
from types import SimpleNamespace
from unittest.mock import MagicMock, call

import pytest

from gpuclassify.errors import DeviceError
from gpuclassify.gpu import libcuda
from gpuclassify.gpu.cards import Card
from gpuclassify.gpu.open import open_driver
from gpuclassify.gpu.recording import Recording

SECOND, VOLTA = Card(1, "Second", 86, 2, 101376), Card(0, "V100", 70, 80, 98304)


@pytest.fixture
def mocked(monkeypatch):
    """CuPy's and PyCUDA's CUDA modules, with compilers of a given version."""

    def load(major):
        cupy, pycuda = MagicMock(), MagicMock()
        cupy.nvrtc.getVersion.return_value, cupy.context = (major, 0), 0
        cupy.runtime.setDevice.side_effect = lambda index: setattr(cupy, "context", 100 + index)

        def get_context(address):
            c_void_p.from_address(address.value).value = cupy.context

        monkeypatch.setattr(libcuda, "library", lambda *_: SimpleNamespace(cuCtxGetCurrent=get_context))
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cupy, __version__="14"))
        monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=pycuda))
        for name in ("cupy_driver", "pycuda_driver"):
            spec = importlib.util.find_spec(f"gpuclassify.gpu.{name}")
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            monkeypatch.setitem(sys.modules, spec.name, module)
        module.version, module.nvcc_version = str, lambda: f"{major}.0.88"
        return cupy, pycuda

    return load


def test_cupy_touches_only_its_own_card(mocked):
    cuda, _ = mocked(13)
    driver = open_driver(SECOND, "cupy")
    assert cuda.runtime.method_calls == [call.setDevice(1), call.memGetInfo()]
    assert not cuda.Device.called and not cuda.driver.ctxSetCurrent.called
    with driver.current():
        cuda.runtime.setDevice.assert_called_once()  # The thread has kept the card.
    cuda.context = 1234
    with driver.current():
        assert cuda.context == 101 and not cuda.driver.ctxSetCurrent.called
    cuda.driver.ctxSetCurrent.assert_called_once_with(1234)  # The caller's own card is current again.


def test_pycuda_touches_only_its_own_card(mocked):
    _, cuda = mocked(13)
    open_driver(SECOND, "pycuda")
    assert cuda.Device.call_args_list == [call(1)]
    assert cuda.Device().retain_primary_context().mock_calls == [call.push(), call.pop()]


@pytest.mark.parametrize(
    ("name", "advice"), [("cupy", "Uninstall cupy-cuda13x.*cuda12"), ("pycuda", "CUDA 12 toolkit")]
)
def test_an_old_card_needs_cuda_12(mocked, name, advice):
    mocked(13)
    with pytest.raises(DeviceError, match=advice):
        open_driver(VOLTA, name)
    mocked(12)
    assert open_driver(VOLTA, name).name == name


def test_a_capture_that_fails_is_ended(monkeypatch):
    """A stream that went on capturing would run nothing more."""
    cuda = MagicMock(**{f"{name}.return_value": 0 for name in ("cuStreamBeginCapture_v2", "cuStreamEndCapture")})
    monkeypatch.setattr(libcuda, "library", lambda: cuda)
    with pytest.raises(DeviceError, match="no launch"):
        Recording(7, MagicMock(side_effect=DeviceError("no launch")))
    assert [(name, given[0].value) for name, given, _ in cuda.method_calls] == [
        ("cuStreamBeginCapture_v2", 7),
        ("cuStreamEndCapture", 7),
    ]
