"""Inputs, expected results and real processes for the pipeline's tests."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile

from tests import reference
from tests.networks import noise

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}


def expected(model, raw, border="mirror"):
    return reference.probabilities(model, reference.percentile_stretch(raw), border)


def write_images(folder, count, shape=(24, 30)):
    folder.mkdir(parents=True, exist_ok=True)
    images = [noise(shape, seed=number) for number in range(count)]
    for number, image in enumerate(images):
        tifffile.imwrite(folder / f"{number}.tif", image)
    return images


def write_stack(path, stack):
    tifffile.imwrite(path, stack, imagej=True, metadata={"axes": "ZYX"})
    return stack


def read_store(path):
    tensorstore = pytest.importorskip("tensorstore")
    return (
        tensorstore.open({"driver": "zarr", "kvstore": {"driver": "file", "path": f"{path}/0"}})
        .result()[...]
        .read()
        .result()
    )


def results(folder):
    """The pixels under every visible name."""
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    return {path.name: read_store(path) if path.is_dir() else tifffile.imread(path) for path in paths}


def assert_same_results(folder, undisturbed):
    found = results(folder)
    assert list(found) == list(undisturbed)
    for name, pixels in undisturbed.items():
        np.testing.assert_array_equal(found[name], pixels, strict=True)
    assert not list(folder.glob(".*"))


def start(*arguments, **options):
    command = [sys.executable, "-m", "gpuclassify", "classify", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": ENVIRONMENT, **options}
    return subprocess.Popen(command, text=True, **options)


def finish(process):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output


def finished_parts(folder):
    """Files under their final names, and blocks that an incomplete store lists."""
    try:
        lists = [path.read_bytes() for path in folder.glob("*.zarr/.progress/*.blocks")]
    except FileNotFoundError:
        lists = []
    return len(list(folder.glob("[!.]*.tif"))) + sum(text.count(b"]") for text in lists)


def wait_until(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
