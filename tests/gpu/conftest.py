import importlib.util

import pytest

from gpuclassify.gpu.open import find_card, open_driver
from tests.gpu.emulator import Emulator


@pytest.fixture
def driver(request):
    """`cupy` or `pycuda` on the first GPU, or `emulator`."""
    if request.param == "emulator":
        if not Emulator.compiles():
            pytest.skip("the emulator needs g++ 12 or later on Linux")
        return Emulator()
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    return open_driver(find_card("cuda"), request.param)
