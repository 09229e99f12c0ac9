"""Paths and URLs. Nothing here is opened."""

import pickle
from pathlib import Path

import pytest

from gpuclassify.errors import UsageError
from gpuclassify.storage.location import locate


def test_a_url_keeps_its_secrets_out_of_its_text():
    url = locate("https://me:hunter2@127.0.0.1:81/a%20b/c.zarr/?token=hunter2") / "0"
    assert (str(url), url.parent.stem) == ("https://127.0.0.1:81/a%20b/c.zarr/0", "c")
    assert "hunter2" not in repr(url)
    assert (pickle.loads(pickle.dumps(url)).user, url.query) == ("me:hunter2", "token=hunter2")


@pytest.mark.parametrize(
    "name", ["http://127.0.0.1/a/", "precomputed://HTTP://127.0.0.1/a", Path("http://127.0.0.1/a")]
)
def test_spellings_of_one_url(name):
    assert locate(name) == locate("http://127.0.0.1/a")


@pytest.mark.parametrize("name", ["a.zarr", "s3", "http:a", "data/http://a", "C:/a"])
def test_anything_else_is_a_path(name):
    assert locate(name) == Path(name)


@pytest.mark.parametrize("name", ["http://me:hunter2/x@127.0.0.1/a", "http://?hunter2", "s3://me:hunter2@bucket/a"])
def test_a_wrong_url_is_not_repeated(name):
    with pytest.raises(UsageError) as caught:
        locate(name)
    assert "hunter2" not in str(caught.value)
