"""Resampling, against Pillow and scikit-image on whole images."""

import numpy as np
import pytest
from PIL import Image

from gpuclassify import Classifier
from gpuclassify.engines.base.pixels import resample
from gpuclassify.pipeline.tiles.scale.taps import taps
from tests import reference
from tests.networks import noise, small_model
from tests.pipeline.tiles.whole import softmax
from tests.reference import worst_error


def pillow(planes, shape):
    resized = (Image.fromarray(np.float32(plane)).resize(shape[::-1], Image.Resampling.BILINEAR) for plane in planes)
    return np.array(list(resized), np.float64)


@pytest.mark.parametrize("order", [None, 0, 1, 3])
@pytest.mark.parametrize(("old", "new"), [((37, 5), (11, 23)), ((2, 40), (7, 39)), ((1, 64), (3, 2))])
def test_taps(order, old, new):
    image = noise((1, *old)).astype(np.float32) / 255
    if order is None:
        expected = pillow(image, new)
    else:
        resize = pytest.importorskip("skimage.transform").resize
        expected = resize(np.float64(image[0]), new, order, "edge", clip=False, anti_aliasing=False)[None]
    axes = [taps(np.arange(after), before, after, order) for before, after in zip(old, new, strict=True)]
    assert worst_error(resample(image[:, None], [None, *axes])[:, 0], expected) < 2e-6


@pytest.mark.parametrize(("factor", "tile", "stride"), [(0.37, None, 1), (0.37, 7, 1), (1.6, (5, 11), 1), (2, 4, 3)])
def test_a_patch_model_at_another_scale(factor, tile, stride):
    model, raw = small_model(classes=3, window=(8, 9)), noise((31, 43))
    seen = pillow([reference.percentile_stretch(raw)], (round(31 * factor), round(43 * factor)))
    expected = softmax(pillow(np.log(reference.probabilities(model, seen)), raw.shape))
    with Classifier(model, device="cpu", rescale=factor, tile=tile, stride=stride) as classifier:
        assert worst_error(classifier.predict(raw), expected[:, ::stride, ::stride]) < 1e-5
