"""A real S3 server, on loopback."""

# ruff: noqa: F811

import numpy as np
import psutil
import pytest
import tifffile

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


def test_a_run_gives_the_local_pixels(s3, cli, tmp_path, model_file):
    store, report = makers.ome_zarr(tmp_path / "a.zarr", VOLUME, version=3), tmp_path / "report.json"
    url, options = s3.upload(store, "run/b.zarr"), ("--device", "cpu", "--dtype", "float32", "--report", report)
    assert cli("classify", store, url, tmp_path, model_file, *options).exit_code == 0
    np.testing.assert_array_equal(*(tifffile.imread(tmp_path / f"{name}_classified.tif") for name in "ab"))
    assert url in report.read_text() and SECRET not in report.read_text()


def test_the_server_keeps_to_loopback(s3):
    ends = [end for one in psutil.Process(s3.process.pid).net_connections() for end in (one.laddr, one.raddr) if end]
    assert {end.ip for end in ends} == {"127.0.0.1"}
