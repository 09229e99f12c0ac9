import uuid
from pathlib import Path

import pytest
import tifffile

from gpuclassify.images.find import find_inputs
from tests.images.readers.reading import check, noise, refusal

STACK = noise(5, 45, 70, dtype="u2")


def ome_set(folder, images, metadata_in=None):
    """Each image is a list of file names, one for each of its slices, which are those of STACK."""
    files = [name for names in images for name in names]
    ids = {name: f"urn:uuid:{uuid.uuid5(uuid.NAMESPACE_OID, name)}" for name in [*files, metadata_in or ""]}
    body = ""
    for names in images:
        body += f'<Image><Pixels DimensionOrder="XYZCT" SizeX="70" SizeY="45" SizeZ="{len(names)}" SizeC="1" SizeT="1">'
        for z, name in enumerate(names):
            body += f'<TiffData FirstZ="{z}" IFD="0"><UUID FileName="{name}">{ids[name]}</UUID></TiffData>'
        body += "</Pixels></Image>"

    def xml(name):
        inner = body if metadata_in in (None, name) else f'<BinaryOnly MetadataFile="{metadata_in}"/>'
        return f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{ids[name]}">{inner}</OME>'

    for plane, name in zip(STACK, files, strict=False):
        tifffile.imwrite(folder / name, plane, description=xml(name), metadata=None, ome=False, compression="zlib")
    if metadata_in and metadata_in.endswith(".ome"):
        (folder / metadata_in).write_text(xml(metadata_in))


@pytest.mark.parametrize("metadata_in", [None, "z1.ome.tif", "z.companion.ome"])
def test_multi_file_set_is_one_input(tmp_path, metadata_in):
    names = ["z0.ome.tif", "z1.ome.tif", "z2.tif"]
    ome_set(tmp_path, [names], metadata_in)
    assert [one.path.name for one in find_inputs([tmp_path])] == names[:1]
    assert [one.path.name for one in find_inputs([tmp_path / name for name in names[1:]])] == names[1:2]
    for name in names:
        source = check(tmp_path / name, STACK[:3], "Z")
        assert source.files[0].name == name and sorted(path.name for path in source.files) == names
    (tmp_path / "z2.tif").unlink()
    assert "1 of the 3 planes" in (cause := refusal(tmp_path / names[0])) and "z2.tif" in cause


def test_a_set_is_never_completed_from_the_current_folder(tmp_path, monkeypatch):
    """With a tab after it, only tifffile takes a description for OME's."""
    names, elsewhere = ["z0.ome.tif", "z1.ome.tif"], tmp_path / "elsewhere"
    elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)
    ome_set(tmp_path, [names])
    text = tifffile.tiffcomment(tmp_path / names[1])
    tifffile.imwrite(names[1], STACK[4], description=text, metadata=None, ome=False, compression="zlib")
    tifffile.tiffcomment(tmp_path / names[0], tifffile.tiffcomment(tmp_path / names[0]) + "\t")
    check(tmp_path / names[0], STACK[:2], "Z")


def test_each_position_of_a_set_is_an_input(tmp_path):
    ome_set(tmp_path, [["a0.ome.tif", "a1.ome.tif"], ["b0.ome.tif", "b1.ome.tif"], ["c.ome.tif"]])
    found = find_inputs([tmp_path])
    assert [one.name for one in found] == ["a0.ome", "b0.ome", "c.ome"]
    for one, expected in zip(found, (STACK[:2], STACK[2:4], STACK[4]), strict=True):
        check(one.path, expected)


def test_renamed_or_linked_ome_file(tmp_path, monkeypatch):
    ome_set(tmp_path, [["a.ome.tif"]])
    monkeypatch.chdir(tmp_path)
    Path("link.tif").symlink_to(Path("a.ome.tif").rename("b.tif"))
    assert check(Path("b.tif"), STACK[0]).files == (Path("b.tif"),)
    check(Path("link.tif"), STACK[0])


def test_ome_claiming_billions_of_planes(tmp_path):
    ome_set(tmp_path, [["a.ome.tif"]])
    text = tifffile.tiffcomment(tmp_path / "a.ome.tif")
    tifffile.tiffcomment(tmp_path / "a.ome.tif", text.replace('SizeT="1"', 'SizeT="4000000000"'))
    assert "past the limit" in refusal(tmp_path / "a.ome.tif")
