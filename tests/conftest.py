import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpuclassify.cli import main
from gpuclassify.engines.choose import gpu_count

ROOT = Path(__file__).parents[1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's compile cache alone, unless they are given one."""
    os.environ.setdefault("GPUCLASSIFY_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def data():
    """The folder of real models and images, which is not part of the project."""
    folder = Path(os.environ.get("GPUCLASSIFY_TEST_DATA", ROOT.parent / "shared/data")).resolve()
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no test data in {folder}")
    return folder


@pytest.fixture
def cli():
    """Runs the real command in this process. An exception that would print a traceback fails the test."""

    def run(*arguments):
        return CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)

    return run
