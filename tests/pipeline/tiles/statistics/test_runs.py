"""Recipes from the command line to the stored result."""

import numpy as np
import pytest
import tifffile

from tests import reference
from tests.networks import noise
from tests.pipeline.runs import read_store, write_stack


@pytest.fixture
def stack(tmp_path):
    return write_stack(tmp_path / "in.tif", noise((4, 20, 24)) // np.arange(1, 5, dtype=np.uint8)[:, None, None])


def test_shards_of_a_region_share_the_volumes_statistics(classify, tmp_path, model, stack):
    options = ("--normalize=zscore", "--normalize-over=volume", "--region=1:3,:,:", "--format=zarr", "--dtype=float32")
    pytest.importorskip("tensorstore")
    classify(*options, "--shard=0/2", "--tile=9", inputs=["in.tif"])
    (store,) = (tmp_path / "out").glob("*.zarr")
    assert [path.name for path in store.glob(".progress/*.statistics")] == ["v1-scaling-volume.statistics"]
    classify(*options, "--shard=1/2", inputs=["in.tif"])
    expected = [reference.probabilities(model, plane)[0] for plane in (stack[1:3] - stack.mean()) / stack.std()]
    assert reference.worst_error(read_store(store).squeeze(), np.array(expected)) <= 1e-5


def test_each_plane_is_measured_inside_the_mask(classify, tmp_path, model, stack):
    inside = np.zeros(stack.shape[1:], bool)
    inside[3:12, 5:20] = True
    tifffile.imwrite(tmp_path / "mask.tif", inside.astype(np.uint8))
    options = ("--normalize=1%:99.8%", "--normalize-over=mask", "--dtype=float32")
    assert "needs --mask" in classify(*options, inputs=["in.tif"], status=2).stderr
    classify(*options, "--mask", tmp_path / "mask.tif", inputs=["in.tif"])
    for plane, result in zip(stack, tifffile.imread(tmp_path / "out/in_classified.tif"), strict=True):
        low, high = np.percentile(plane[inside], [1, 99.8])
        expected = reference.probabilities(model, (plane - low) / (high - low))[0] * inside
        assert reference.worst_error(result, expected) <= 1e-5
