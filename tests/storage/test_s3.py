"""A real S3 server, on loopback."""

# ruff: noqa: F811

import json

import numpy as np
import psutil
import pytest
import tifffile

import gpuclassify
from gpuclassify.storage.location import locate
from tests.images import makers
from tests.images.readers.reading import check, noise, refusal
from tests.storage.s3 import SECRET, s3, seaweed  # noqa: F401

VOLUME = noise(5, 40, 34)


@pytest.mark.parametrize(
    "make", [makers.ome_zarr, makers.n5, lambda path, volume: makers.precomputed(path, volume[None])]
)
def test_stores_are_read_with_the_right_key_alone(s3, tmp_path, make, monkeypatch, capfd):
    url = locate(s3.upload(make(tmp_path / "store", VOLUME), f"{tmp_path.name}/a b"))
    check(url, VOLUME, "Z")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}-wrong")
    assert refusal(url) == "the server refuses access (HTTP 403): check the credentials"
    assert capfd.readouterr() == ("", "")


def test_a_run_gives_the_local_pixels(s3, tmp_path, model_file):
    store = makers.ome_zarr(tmp_path / "a.zarr", VOLUME, version=3)
    url, results = s3.upload(store, "run/a.zarr"), [tmp_path / "local.tif", tmp_path / "remote.tif"]
    report = gpuclassify.classify([store, url], model_file, results, device="cpu", dtype="float32")
    np.testing.assert_array_equal(*map(tifffile.imread, results))
    assert report["images"][1]["input"] == url and SECRET not in json.dumps(report)


def test_the_server_keeps_to_loopback(s3):
    ends = [end for one in psutil.Process(s3.process.pid).net_connections() for end in (one.laddr, one.raddr) if end]
    assert {end.ip for end in ends} == {"127.0.0.1"}
