import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuclassify.errors import OutputError
from gpuclassify.images.write import read_record
from gpuclassify.images.writers import chunking
from gpuclassify.images.writers.chunking import halve
from gpuclassify.images.writers.ome_zarr import max_file_count
from gpuclassify.images.writers.zarr import is_complete
from tests.images.writers.files import RECORD, blocks_of, layout_of, open_sink, write, zarr_group
from tests.networks import noise

pytest.importorskip("tensorstore")


@pytest.fixture
def deep(monkeypatch):
    """Small images get the many levels and chunks of large ones."""
    monkeypatch.setattr(chunking, "COARSEST_SIDE", 2)
    monkeypatch.setattr(chunking, "PLANE_CHUNK", (1, 32, 32))


def halved(plane):
    rows, cols = (range(0, side, 2) for side in plane.shape)
    means = np.array([[plane[y : y + 2, x : x + 2].mean(dtype=float) for x in cols] for y in rows])
    return means if plane.dtype.kind == "f" else np.rint(means)


def contents(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_each_level_is_the_mean_of_the_one_before(tmp_path, deep, dtype):
    values = noise((1, 67, 45), dtype)
    group = zarr_group(write(tmp_path / "a.zarr", values, (32, 32)))
    levels = [group[dataset["path"]][...] for dataset in group.attrs["multiscales"][0]["datasets"]]
    assert [level.shape for level in levels] == [(67, 45), (34, 23), (17, 12), (9, 6), (5, 3), (3, 2), (2, 1)]
    assert_array_equal(levels[0], values[0])
    for number, level in enumerate(levels[1:]):
        assert_allclose(level, halved(levels[number]), rtol=0, atol=1e-7)


def test_only_a_chunk_of_zero_bits_leaves_no_file(tmp_path, deep):
    values = np.zeros((1, 40, 70), np.float32)
    values[0, 3, 40] = -0.0
    values[0, 39, 69] = 1
    store = write(tmp_path / "a.zarr", values, (64, 64))
    assert {name.as_posix() for name in contents(store / "0")} == {".zarray", "0/1", "1/2"}
    assert zarr_group(store)["0"][...].tobytes() == values.tobytes()


def test_class_numbers_are_never_averaged(tmp_path, deep):
    values = noise((1, 40, 33))
    group = zarr_group(write(tmp_path / "a.zarr", values, content="labels"))
    for level in range(6):
        assert_array_equal(group[str(level)][...], values[0, :: 2**level, :: 2**level])


def test_ome_axes_and_scales(tmp_path):
    values, spacing = noise((2, 4, 3, 5, 300)), {"X": 0.25, "Y": 0.5, "T": 3.0}
    group = zarr_group(write(tmp_path / "a.zarr", values, axes="ZT", spacing=spacing))
    assert_array_equal(group["0"][...], values.transpose(1, 2, 0, 3, 4))
    (image,) = group.attrs["multiscales"]
    assert image["axes"] == [
        {"name": "t", "type": "time", "unit": "second"},
        {"name": "c", "type": "channel"},
        {"name": "z", "type": "space"},
        {"name": "y", "type": "space", "unit": "micrometer"},
        {"name": "x", "type": "space", "unit": "micrometer"},
    ]
    assert image["datasets"][1]["coordinateTransformations"] == [
        {"type": "scale", "scale": [3, 1, 1, 1, 0.5]},
        {"type": "translation", "translation": [0, 0, 0, 0.25, 0.125]},
    ]
    assert [channel["label"] for channel in group.attrs["omero"]["channels"]] == ["c0", "c1", "c2"]


@pytest.mark.parametrize(
    ("axes", "shape", "content"),
    [("", (1, 1, 1), "labels"), ("", (3, 600, 9), "probabilities"), ("TZ", (2, 2, 2, 9, 300), "top_classes")],
)
def test_an_ome_validator_accepts_it(tmp_path, axes, shape, content):
    validator = pytest.importorskip("ome_zarr_models.v04.image")
    path = write(tmp_path / "a.zarr", noise(shape), axes=axes, content=content, spacing={"X": 0.1, "Y": 0.1})
    assert validator.Image.from_zarr(zarr_group(path)).attributes.multiscales[0].name == content


def test_three_stack_axes_are_refused(tmp_path):
    with pytest.raises(OutputError, match=r"two stack axes.*--format h5"):
        write(tmp_path / "a.zarr", noise((2, 2, 2, 1, 4, 4)), axes="QTZ")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["caf\udce9.zarr", "run\\a.zarr"])
def test_a_name_that_the_library_would_change_is_refused(tmp_path, name):
    with pytest.raises(OutputError, match="only paths in UTF-8"):
        write(tmp_path / name, noise((1, 4, 4)))


def test_blocks_share_no_file_and_may_be_written_twice(tmp_path, deep):
    values = noise((2, 2, 40, 50))
    layout, together, owned = layout_of(values, "Z"), tmp_path / "together.zarr", {}
    for number, block in enumerate(blocks_of(values, (32, 32))):
        alone = tmp_path / f"{number}.zarr"
        for path in (alone, together, together):
            open_sink(path, layout, 32).write(*block)
        chunks = {name: data for name, data in contents(alone).items() if not name.name.startswith(".")}
        assert not chunks.keys() & owned.keys()
        owned |= chunks
    assert owned.items() <= contents(together).items()
    assert_array_equal(zarr_group(together)["0"][...], values.transpose(1, 0, 2, 3))


def test_part_of_a_block_is_refused(tmp_path):
    values = noise((1, 20, 20))
    sink = open_sink(tmp_path / "a.zarr", layout_of(values), 16)
    for top, rows in ((0, 15), (4, 16)):
        with pytest.raises(ValueError, match=r"blocks of \(1, 16, 16"):
            sink.write((), top, 0, values[:, :rows, :16])


def test_it_is_no_image_until_finished(tmp_path):
    values, path = noise((1, 20, 20)), tmp_path / "a.zarr"
    layout = layout_of(values)
    first, twin = open_sink(path, layout), open_sink(path, layout)
    first.write((), 0, 0, values)
    assert (is_complete(path), read_record(path, "zarr")) == (False, RECORD)
    assert "multiscales" not in json.loads((path / ".zattrs").read_text())
    (path / "0/0/0.123.__lock").touch()
    first.finish()
    finished = contents(path)
    twin.write((), 0, 0, values)
    twin.finish()
    assert is_complete(path)
    assert contents(path) == finished
    assert sorted(map(str, finished)) == [".zattrs", ".zgroup", "0/.zarray", "0/0/0"]


def test_another_store_is_left_alone(tmp_path):
    values, path = noise((1, 20, 20)), tmp_path / "a.zarr"
    before, layout = contents(write(path, values)), layout_of(values)
    open_sink(path, replace(layout, record={}))
    (tmp_path / "mine.zarr").mkdir()
    (tmp_path / "mine.zarr/notes.txt").write_text("keep")
    with pytest.raises(OutputError, match="removed or replaced"):
        open_sink(tmp_path / "mine.zarr", layout).write((), 0, 0, values)
    assert contents(path) == before
    assert list(contents(tmp_path / "mine.zarr").values()) == [b"keep"]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(("axes", "shape"), [("", (1, 150, 67)), ("TZ", (2, 2, 3, 70, 130))])
def test_shards_hold_what_chunks_hold_in_fewer_files(tmp_path, deep, axes, shape, dtype):
    values, details = noise(shape, dtype), {"axes": axes, "spacing": {"X": 0.5, "Y": 0.5}, "chunks": (16,)}
    old, new = (write(tmp_path / f"{n}.zarr", values, (64, 64), zarr_version=n, **details) for n in (2, 3))
    image = pytest.importorskip("ome_zarr_models.v05.image").Image.from_zarr(zarr_group(new))
    for dataset in image.attributes.ome.multiscales[0].datasets:
        assert_array_equal(zarr_group(new)[dataset.path][...], zarr_group(old)[dataset.path][...], strict=True)
    assert (zarr_group(new)["0"].chunks[-2:], zarr_group(new)["0"].shards[-2:]) == ((16, 16), (64, 64))
    assert len(contents(new)) < len(contents(old)) / 2
    for path, version in ((old, 2), (new, 3)):
        layout = layout_of(values, zarr_version=version, **details)
        cut = chunking.Chunking((1, *shape[-2:]), (1, 64, 64), None, layout.packing)
        assert max_file_count(layout, cut) == sum(name.name.isdigit() for name in contents(path))


@pytest.mark.parametrize(("version", "ome"), [(2, "v04"), (3, "v05")])
def test_labels_are_an_ome_label_image(tmp_path, version, ome):
    names = "background", 'myelin "<&>"', "\N{MICRO SIGN}"
    path = write(tmp_path / "a.zarr", noise((1, 9, 300)) % 3, names=names, content="labels", zarr_version=version)
    pytest.importorskip(f"ome_zarr_models.{ome}.image_label").ImageLabel.from_zarr(zarr_group(path))
    attributes = zarr_group(path).attrs
    label = attributes.get("ome", attributes)["image-label"]
    assert label["properties"] == [{"label-value": value, "name": name} for value, name in enumerate(names)]
    assert [colour["rgba"] for colour in label["colors"]] == [
        [128, 128, 128, 0],
        [230, 159, 0, 255],
        [0, 114, 178, 255],
    ]
    assert "image-label" not in zarr_group(write(tmp_path / "b.zarr", noise((1, 4, 5)))).attrs


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_the_mean_of_every_sum_is_rounded_to_even(dtype):
    sums = np.arange(4 * np.iinfo(dtype).max + 1)
    quarters = (sums[:, None] + np.arange(4)) // 4
    means = halve(quarters.reshape(-1, 2, 2).astype(dtype), holds_classes=False)
    assert means.dtype == dtype
    assert means.ravel().tolist() == [round(total / 4) for total in sums.tolist()]
