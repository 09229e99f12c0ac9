import importlib.util

import pytest

from gpuclassify.gpu.open import find_card, open_driver
from tests.gpu.emulator import Emulator


@pytest.fixture
def own_numbers(request, caplog):
    """An engine that overflows has its tiles redone by another, which would hide a kernel that computes nothing."""
    yield
    redone = [record.message for record in caplog.get_records("call") if "redone" in record.message]
    assert not redone or request.node.get_closest_marker("overflows")


@pytest.fixture
def driver(request, own_numbers):
    """`cupy` or `pycuda` on the first GPU, or `emulator`."""
    if request.param == "emulator":
        if not Emulator.compiles():
            pytest.skip("the emulator needs g++ 12 or later on Linux")
        return Emulator()
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    return open_driver(find_card("cuda"), request.param)
