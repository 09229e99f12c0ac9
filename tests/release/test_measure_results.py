"""Labels that a release wrote can be measured, by the names of their classes."""

import json
from pathlib import Path

import pytest
import tifffile

from tests.analysis import whole

RELEASE = Path(__file__).with_name("0.1.0")


@pytest.mark.parametrize("format", ["tif", "png", "h5", "zarr"])
def test_stored_labels_are_measured(cli, tmp_path, format):
    with tifffile.TiffFile(RELEASE / "tif/image_classified_labels.tif") as tiff:
        labels, names = tiff.asarray(), json.loads(tiff.imagej_metadata["Info"])["class_names"]
    options = "--objects", names[1], "--min-size=0", "--keep-holes", "--json"
    result = cli("measure", RELEASE / format / f"image_classified_labels.{format}", tmp_path / "out.csv", *options)
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["images"][0]["count"] == whole.objects(labels == 1)[0].max() > 0
