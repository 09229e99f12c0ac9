"""`measure --picture`."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from gpuclassify.analysis.objects import pictures
from gpuclassify.images.base.sink import Layout
from gpuclassify.images.base.source import Grid
from gpuclassify.images.write import create_sink
from gpuclassify.images.writers.colours import class_colour
from tests.analysis import whole
from tests.analysis.tables import rows, save

ZOOM = 4
NERVE = "--objects", "1", "--sheath", "2"


def fibres():
    """A whole fibre, one whose sheath the edge cuts, and a speck."""
    labels = np.zeros((20, 40), np.uint8)
    labels[2:12, 4:14] = labels[2:12, 30:] = 2
    labels[4:10, 6:12] = labels[4:10, 32:38] = labels[16, 20] = 1
    return labels


def picture():
    return np.array(Image.open("a_objects.png"))


def legend(texts):
    return {text: (x, y) for text, x, y in texts if not text.isdecimal()}


@pytest.mark.parametrize(("axon", "myelin"), [(2, 1), (1, 2), (300, 3)])
def test_the_legend_has_the_names_and_the_very_colours(measure, texts, monkeypatch, axon, myelin):
    whole.small_blocks(monkeypatch, (1, 8, 8))
    names = tuple(f"c{number}" for number in range(301))
    sink = create_sink(Path("a.tif"), "tif", Layout(Grid(20, 40), ("class",), "uint16", {}, "labels", names, "classes"))
    sink.write((), 0, 0, np.uint16([0, axon, myelin])[fibres()][None])
    sink.finish()
    measure("--objects", f"c{axon}", "--sheath", f"c{myelin}", "--picture")

    places = {
        f"c{axon}": (4, 6),
        f"c{axon}, cut by the edge": (4, 32),
        f"c{myelin}": (2, 4),
        f"c{myelin}, cut by the edge": (2, 30),
        "left out": (16, 20),
    }
    assert list(legend(texts)) == [*places, "5 px"]
    colours = [tuple(picture()[ZOOM * y, ZOOM * x]) for y, x in places.values()]
    assert len(set(colours)) == 5
    assert (colours[0], colours[2]) == (class_colour(axon), class_colour(myelin))
    for name, colour in zip(places, colours, strict=True):
        x, baseline = legend(texts)[name]
        assert tuple(picture()[20 * ZOOM + baseline - 4, x - 10]) == colour


def test_a_picture_is_not_measured_by_a_later_run(measure):
    save(fibres())
    measure(*NERVE, "--picture")
    measure(*NERVE, "--picture", "--overwrite", on=["."])
    assert len(rows()) == 2


@pytest.mark.parametrize(
    ("width", "options", "text", "length"),
    [(40, [], "5 px", 20), (40, ["--pixel-size=9x0.25"], "2 um", 32), (4100, ["--pixel-size=0.5"], "200 um", 133)],
)
def test_the_scale_bar_is_as_long_as_it_says(measure, texts, width, options, text, length):
    save(np.zeros((3, width), np.uint8))
    measure("--ids", "--picture", *options)
    assert list(legend(texts)) == [text]
    text_x, _ = legend(texts)[text]
    assert (picture()[:, :text_x] == 0).all(2).sum(1).max() == length


def test_numbers_lie_on_each_piece_and_on_rings(measure, texts):
    labels = np.zeros((3, 40, 60), np.uint8)
    labels[0, 2:10, 2:50] = labels[1, 2:10, 2:10] = labels[1, 2:10, 42:50] = labels[1, 14:38, 10:34] = 1
    labels[1, 19:33, 15:29] = 0
    save(labels)
    assert "no room" not in measure("--objects", "1", "--picture", "--numbers").stderr
    numbers = tifffile.imread("a_objects.tif")[1]
    written = [(int(text), numbers[y // ZOOM, x // ZOOM]) for text, x, y in texts if text.isdecimal()]
    assert sorted(written) == [(1, 1), (1, 1), (2, 2)]
    assert "z=1" in legend(texts)


def test_only_the_shown_plane_decides_which_objects_are_cut(measure, texts):
    ids = np.zeros((3, 20, 20), np.uint8)
    ids[1, 5:15, 5:15] = ids[2, :9] = 7
    save(ids)
    measure("--ids", "--planes", "--picture")
    assert "object" in legend(texts)
    assert "object, cut by the edge" not in legend(texts)


@pytest.mark.parametrize("seed", range(3))
def test_numbers_hide_no_outline_and_no_other_object(measure, texts, monkeypatch, seed):
    monkeypatch.setattr(pictures, "MAX_ZOOM", 1)
    whole.small_blocks(monkeypatch, (1, 75, 101))
    random = np.random.default_rng(seed)
    ids = np.zeros((200, 300), np.uint16)
    for number in random.choice(1200, 40, replace=False) + 1:
        y, x, height, width = random.integers((0, 0, 2, 2), (200, 300, 36, 36))
        ids[y : y + height, x : x + width] = number
    save(ids)
    told = measure("--ids", "--picture").stderr
    numbered = picture()[:200, :300]
    written = [(int(text), y, x) for text, x, y in texts if text.isdecimal()]
    unnumbered = len(rows()) - len({number for number, _, _ in written})
    assert f"no room for {unnumbered} of" in told
    assert {ids[y, x] > 0 for _, y, x in written} == {True, False}, "some are inside, and some beside"

    monkeypatch.setattr(pictures, "_write_numbers", lambda *_: set())
    measure("--ids", "--picture", "--overwrite")
    is_ink = (numbered != picture()[:200, :300]).any(2)
    is_outline = ndimage.maximum_filter(ids, 3) != ndimage.minimum_filter(ids, 3)
    assert not (is_ink & is_outline & (ids > 0)).any()
    for number, y, x in written:
        assert ids[y, x] in (0, number)
