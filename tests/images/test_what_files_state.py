"""What a file states of its axes, channels, orientation and specimen is applied."""

import json
import struct

import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from pylibCZIrw.czi import create_czi

from gpuclassify.errors import ImageError
from gpuclassify.images.base.record import with_own_axes
from gpuclassify.images.base.sink import Layout
from gpuclassify.images.base.source import Grid, ReadOptions
from gpuclassify.images.base.specimen import is_specimen, uncovered
from gpuclassify.images.base.stored import Rectangle
from gpuclassify.images.find import find_inputs
from gpuclassify.images.read import open_channels, open_labels, open_source
from gpuclassify.images.write import create_sink, is_whole, read_document, suffix_of
from tests.images import makers
from tests.images.readers.reading import check, load, luma, noise, read_whole, refusal
from tests.model.nnunet import inputs

PLANE = noise(32, 48)


def specimen_of(path, channels=1):
    with open_source(path, ReadOptions(), channels) as source:
        return source.specimen and read_whole(source.specimen)[1]


def write(path, format, grid, bands=1):
    layout = Layout(grid, tuple("abc"[:bands]), "uint16", {"made": "here"})
    pixels = noise(*grid.stack, bands, grid.height, grid.width, dtype="u2")
    sink = create_sink(path, format, layout)
    for plane in np.ndindex(grid.stack):
        sink.write(plane, 0, 0, pixels[plane])
    sink.finish()
    return layout, pixels


@pytest.mark.parametrize("seed", range(20))
def test_gaps_and_tiles_make_up_the_plane(seed):
    random = np.random.default_rng(seed)
    corners = random.integers(-5, 30, (seed, 2))
    tiles = [Rectangle(*corner, *(corner + random.integers(6, 15, 2))) for corner in corners]
    covered = np.zeros((30, 33), int)
    for top, left, bottom, right in tiles:
        covered[max(top, 0) : bottom, max(left, 0) : right] = 1
    gaps = uncovered(tiles, 30, 33)
    np.testing.assert_array_equal(is_specimen(gaps, Rectangle(4, 2, 27, 33)), covered[4:27, 2:])
    assert sum((gap.bottom - gap.top) * (gap.right - gap.left) for gap in gaps) == (covered == 0).sum()


@pytest.mark.parametrize(("orientation", "shown"), [(1, lambda a: a), (3, np.flip), (8, np.rot90)])
def test_a_data_bar(tmp_path, orientation, shown):
    text = "[Image]\r\nResolutionX=48\r\nResolutionY=26\r\n[PrivateFei]\r\nDatabarHeight=6\r\n"
    tags = [(34682, "s", 0, text, True), (274, "H", 1, orientation, True)]
    tifffile.imwrite(tmp_path / "a.tif", PLANE, metadata=None, extratags=tags)
    np.testing.assert_array_equal(specimen_of(tmp_path / "a.tif"), shown(np.indices(PLANE.shape)[0] < 26))
    tifffile.imwrite(tmp_path / "cropped.tif", PLANE[:26], metadata=None, extratags=tags)
    assert specimen_of(tmp_path / "cropped.tif") is None


@pytest.mark.parametrize(("orientation", "shown"), [(1, lambda a: a), (8, np.rot90)])
@pytest.mark.parametrize("bars", [(6, 0, 3), (0, 6, 0), (6, 6, 6)])
def test_each_slice_has_its_own_data_bar(tmp_path, bars, orientation, shown):
    for number, bar in enumerate(bars):
        text = f"[Image]\r\nResolutionX=48\r\nResolutionY={32 - bar}\r\n[PrivateFei]\r\nDatabarHeight={bar}\r\n"
        tags = [(34682, "s", 0, text, True), (274, "H", 1, orientation, True)]
        tifffile.imwrite(tmp_path / f"{number}.tif", PLANE, metadata=None, extratags=tags)
    with open_source(tmp_path, ReadOptions(stack=True), 1) as source:
        for number, bar in enumerate(bars):
            inside = source.specimen.read((number,), slice(None), slice(None))[0]
            np.testing.assert_array_equal(inside, shown(np.indices(PLANE.shape)[0] < 32 - bar))


def test_the_gaps_of_mosaics(tmp_path):
    filled = np.ones(PLANE.shape, bool)
    filled[16:, :16] = False
    with create_czi(str(tmp_path / "a.czi")) as file:
        file.write(PLANE[:16, :, None].copy(), (-7, 3))
        file.write(PLANE[10:, 16:, None].copy(), (9, 13))
    np.testing.assert_array_equal(specimen_of(tmp_path / "a.czi"), filled)

    tiles = (PLANE[y : y + 16, x : x + 16] if filled[y, x] else None for y in (0, 16) for x in (0, 16, 32))
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=PLANE.shape, dtype="u1", tile=(16, 16), compression="zlib")
    np.testing.assert_array_equal(specimen_of(tmp_path / "a.tif"), filled)


def test_transparency(tmp_path):
    for alpha in (0, 255):
        Image.fromarray(np.dstack([PLANE, np.full_like(PLANE, alpha)])).save(tmp_path / "a.png")
        assert specimen_of(tmp_path / "a.png") is None
    Image.fromarray(np.dstack([PLANE, PLANE % 3])).save(tmp_path / "a.png")
    np.testing.assert_array_equal(specimen_of(tmp_path / "a.png"), PLANE % 3 > 0)


@pytest.mark.parametrize(("mode", "transparent"), [("L", 2), ("P", 2), ("P", b"\xff\x80\0"), ("RGB", (2, 2, 2))])
def test_a_transparent_colour(tmp_path, mode, transparent):
    Image.fromarray(PLANE % 4).convert(mode).save(tmp_path / "a.png", transparency=transparent)
    np.testing.assert_array_equal(specimen_of(tmp_path / "a.png"), PLANE % 4 != 2)


def test_a_result_has_the_blank_parts_in_its_own_pixels(tmp_path):
    grid = Grid(
        7, 16, blank=(Rectangle(26, 0, 32, 48), Rectangle(0, 0, 5, 5)), positions=(range(12, 32, 3), range(0, 48, 3))
    )
    write(tmp_path / "a.tif", "tif", grid)
    assert read_document(tmp_path / "a.tif", "tif")["blank"] == [[5, 0, 7, 16]]


@pytest.mark.parametrize("format", ["tif", "ome-tiff", "h5", "mrc", "nifti"])
@pytest.mark.parametrize(
    ("axes", "depth_axis"), [("M", None), ("T", None), ("Z", 0), ("Q", 0), ("TP", None), ("MZ", 1)]
)
def test_time_and_tiles_never_become_depth(tmp_path, format, axes, depth_axis):
    path = tmp_path / f"a{suffix_of(format)}"
    write(path, format, Grid(6, 7, (5, 2)[: len(axes)], axes))
    grid = load(path, labels=True)[0].grid
    assert with_own_axes(grid, read_document(path, format)).depth_axis == depth_axis


@pytest.mark.parametrize("format", ["tif", "ome-tiff", "mrc", "nifti"])
@pytest.mark.parametrize("axes", ["Z", "TZ"])
def test_no_depth_is_invented(tmp_path, format, axes):
    path = tmp_path / f"a{suffix_of(format)}"
    write(path, format, Grid(6, 7, (5, 2)[: len(axes)], axes, {"Y": 0.5, "X": 0.25}))
    assert load(path)[0].grid.spacing == {"Y": 0.5, "X": 0.25}


def test_channels_in_colour(tmp_path):
    pixels = noise(2, 1, 32, 48, 3)
    path = makers.czi(tmp_path / "a.czi", [pixels], names={0: "Bright", 1: "Crossed"})
    assert "1 ('Crossed')" in refusal(path)
    assert check(path, luma(pixels[1, 0]), channel="1").recorded
    check(path, pixels[1, 0].transpose(2, 0, 1), channel="crossed", channels=3)
    check(path, pixels[1, 0, ..., 2], channel="Crossed blue")

    source, names = open_channels(path, ReadOptions())
    assert names[2:4] == ["Bright blue", "Crossed red"]
    np.testing.assert_array_equal(read_whole(source)[1][3], pixels[1, 0, ..., 0])


def test_imod_labels_count_from_the_lowest_byte(tmp_path):
    with mrcfile.new(tmp_path / "a.mrc", (PLANE % 3 - 128).astype(np.int8)):
        pass
    with (tmp_path / "a.mrc").open("r+b") as file:
        file.seek(152)
        file.write(b"IMOD\1\0\0\0")
    assert check(tmp_path / "a.mrc", PLANE % 3, labels=True).recorded
    assert not check(tmp_path / "a.mrc", (PLANE % 3 - 128).astype(np.int8)).recorded


@pytest.mark.parametrize("order", [1, -1])
def test_n5_with_multiscales(tmp_path, order):
    pixels = noise(2, 3, 32, 48)
    makers.n5(tmp_path / "a.n5/s0", pixels)
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "unit": "micrometer"} for name in "zyx")]
    level = {"path": "s0", "coordinateTransformations": [{"type": "scale", "scale": [1, 2, 0.5, 0.25][::order]}]}
    attributes = {"multiscales": [{"axes": axes[::order], "datasets": [level]}]}
    (tmp_path / "a.n5/attributes.json").write_text(json.dumps(attributes))
    assert check(tmp_path / "a.n5", pixels[1], "Z", channel="1").grid.spacing == {"Z": 2, "Y": 0.5, "X": 0.25}


def test_n5_in_the_style_of_imagej(tmp_path):
    pixels = noise(2, 32, 48)
    path = makers.n5(tmp_path / "a.n5", pixels, pixelWidth=0.25, pixelHeight=0.5, pixelUnit="micron", numChannels=2)
    source = check(path, pixels[1], "", channel="1")
    assert source.grid.spacing == {"Y": 0.5, "X": 0.25} and source.recorded
    assert not check(makers.n5(tmp_path / "plain.n5", pixels), pixels, "Z").recorded


def test_ndtiff_over_two_files(tmp_path):
    pixels = noise(3, 2, 32, 48)
    planes = list(np.ndindex(3, 2))
    index = b""
    for name, own in (("a_NDTiffStack.tif", planes[:4]), ("a_NDTiffStack_1.tif", planes[4:])):
        with tifffile.TiffWriter(tmp_path / name) as tiff:
            tiff.filehandle.write(struct.pack("<5I", 483729, 3, 3, 2355492, 2) + b"{}")
            for time, channel in own:
                tags = [(51123, "s", 0, '{"Axes": {}}', False)]
                offset, _ = tiff.write(pixels[time, channel], metadata=None, extratags=tags, returnoffset=True)
                for text in (json.dumps({"time": time, "channel": "AB"[channel]}), name):
                    index += struct.pack("<I", len(text)) + text.encode()
                index += struct.pack("<IiiiiIii", offset, 48, 32, 0, 0, 0, 0, 0)
    path = tmp_path / "a_NDTiffStack.tif"
    assert "NDTiff.index" in refusal(path)

    (tmp_path / "NDTiff.index").write_bytes(index)
    assert check(path, pixels[:, 1], "T", channel="B").recorded
    assert [image.path for image in find_inputs([tmp_path])] == [path]


def test_slices_named_by_decimal_depth(tmp_path):
    volume = noise(6, 32, 48)
    for number, plane in enumerate(volume):
        tifffile.imwrite(tmp_path / f"z{9.5 + number / 4:g}um.tif", plane)
    check(tmp_path, volume, "Z", stack=True)
    (tmp_path / "z10.25um.tif").unlink()
    assert "slice 10.25 is missing" in refusal(tmp_path, stack=True)


def test_slices_of_several_pixel_sizes_have_none(tmp_path):
    for number, resolution in enumerate((4, 4.001, 2)):
        tifffile.imwrite(
            tmp_path / f"{number}.tif", PLANE, imagej=True, resolution=[resolution] * 2, metadata={"unit": "um"}
        )
        assert load(tmp_path, stack=True)[0].grid.spacing == ({"Y": 0.25, "X": 0.25} if number < 2 else {})


def test_a_level_of_a_tiff(tmp_path):
    pixels = noise(2, 33, 47)
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}
        tiff.write(pixels, subifds=1, metadata={"axes": "CYX", "Channel": {"Name": ["a", "b"]}, **sizes})
        tiff.write(pixels[:, ::2, ::2], subfiletype=1)
    source = check(path, pixels[1, ::2, ::2], dataset="1", channel="b")
    assert source.grid.spacing == {"Y": 1, "X": 0.5} and source.recorded
    assert not check(path, pixels[1], dataset="0", channel="b").recorded
    assert "1 (2 x 17 x 24)" in refusal(path, dataset="2")


def test_slides_of_hamamatsu_are_found_in_folders(tmp_path):
    (tmp_path / "a.ndpi").touch()
    assert [image.name for image in find_inputs([tmp_path])] == ["a"]


@pytest.mark.parametrize("orientation", range(1, 48, 4))
def test_nifti_labels_are_turned_to_lie_on_their_image(tmp_path, orientation):
    (path,) = inputs.nifti(tmp_path, orientation=orientation)
    grid = load(path)[0].grid
    nibabel.save(nibabel.as_closest_canonical(nibabel.load(path)), tmp_path / "ras.nii")
    labels = read_whole(open_labels(tmp_path / "ras.nii", ReadOptions(), grid))[1]
    np.testing.assert_array_equal(labels, inputs.VOLUME)

    turned_grid = load(path, reader="NibabelIOWithReorient")[0].grid
    np.save(tmp_path / "as_stored.npy", inputs.VOLUME)
    labels = read_whole(open_labels(tmp_path / "as_stored.npy", ReadOptions(), turned_grid))[1]
    np.testing.assert_array_equal(labels.T, nibabel.load(tmp_path / "ras.nii").dataobj)

    nibabel.save(nibabel.Nifti1Image(inputs.VOLUME.T, np.eye(4)), tmp_path / "elsewhere.nii")
    with pytest.raises(ImageError, match="orientation is RAS"):
        open_labels(tmp_path / "elsewhere.nii", ReadOptions(), grid)


@pytest.mark.parametrize(("stack", "axes", "bands"), [((), "", 1), ((4,), "Z", 3), ((2, 4), "TZ", 2)])
def test_nifti_as_nibabel_reads_it(tmp_path, stack, axes, bands):
    grid = Grid(6, 7, stack, axes, {"Z": 2, "Y": 0.5, "X": 0.25}, {"X": 8})
    layout, pixels = write(path := tmp_path / "a.nii.gz", "nifti", grid, bands)
    image = nibabel.load(path)
    np.testing.assert_array_equal(np.asarray(image.dataobj).T.squeeze(), np.moveaxis(pixels, -3, 0).squeeze())
    np.testing.assert_array_equal(image.affine[:3], [[0.25, 0, 0, 2], [0, 0.5, 0, 0], [0, 0, 2, 0]])
    assert image.header.get_xyzt_units()[0] == "micron"
    assert read_document(path, "nifti")["record"] == {"made": "here"}
    assert is_whole(path, "nifti", layout)
    path.write_bytes(path.read_bytes()[:-9])
    assert not is_whole(path, "nifti", layout)


def test_a_region_in_nifti_lies_on_its_input(tmp_path, classify):
    (tmp_path / "in").mkdir()
    (path,) = inputs.nifti(tmp_path / "in", noise(3, 32, 48), 21, name="a.nii.gz")
    classify("--format", "nifti", "--region", "1:,4:,6:", "--stride", "2")
    result = nibabel.load(tmp_path / "out/a_classified.nii.gz")
    expected = nibabel.load(path).slicer[6::2, 4::2, 1:]
    assert result.shape[:3] == expected.shape
    np.testing.assert_allclose(result.affine, expected.affine)


@pytest.mark.parametrize(("level", "status"), [("0", 0), ("1", 1)])
def test_a_result_from_before_a_correction_is_done_only_if_its_pixels_hold(
    tmp_path, classify, monkeypatch, level, status
):
    (tmp_path / "in").mkdir()
    with tifffile.TiffWriter(tmp_path / "in/a.ome.tif") as tiff:
        tiff.write(noise(64, 96), subifds=1)
        tiff.write(PLANE, subfiletype=1)
    with monkeypatch.context() as earlier:
        earlier.setattr("gpuclassify.images.readers.tiff.source.pick_level", lambda shapes, dataset: 0)
        classify("--dataset", level)
    (result,) = (tmp_path / "out").iterdir()
    before = result.read_bytes()
    assert ("reading" in classify("--dataset", level, status=status).output) == bool(status)
    assert result.read_bytes() == before
