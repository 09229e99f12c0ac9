import logging
import os
from pathlib import Path

import pytest

from gpuclassify.errors import ImageError
from gpuclassify.images import find
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.find import find_inputs
from gpuclassify.images.read import open_source
from gpuclassify.images.readers import ome_xml


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def names(*paths, **options):
    return [one.name for one in find_inputs(paths, **options)]


def test_images_are_taken_in_natural_order(tmp_path):
    images = ["1.PNG", "2.TIF", "010.tiff", "a2.Jpeg", "A10.h5", "b [1] v1.2.tif", "shift.tif", "²①.npy", "細胞.mrc"]
    touch(tmp_path, *images, "._a.tif", ".DS_Store", "Thumbs.db", "notes.txt", "README", "tif", "a.tif.bak")
    found = find_inputs([tmp_path])
    assert [one.path for one in found] == [tmp_path / name for name in images]
    assert [one.name for one in found] == ["1", "2", "010", "a2", "A10", "b [1] v1.2", "shift", "²①", "細胞"]


def test_subfolders_and_stores(tmp_path, caplog):
    touch(tmp_path, "a.tif", "d10/a.tif", "d2/x.tif/b.png", "v.zarr/.zgroup", "v.zarr/c.tif", "store/zarr.json")
    touch(tmp_path, "__MACOSX/a.tif", ".git/a.tif")
    (tmp_path / "d2/up").symlink_to(tmp_path)
    with caplog.at_level(logging.INFO):
        assert names(tmp_path) == ["a", "store", "v"]
    assert "2 subfolder(s); --recursive" in caplog.text
    assert names(tmp_path, recursive=True) == ["a", "d2/x.tif/b", "d10/a", "store", "v"]
    assert names(tmp_path / "v.zarr", recursive=True) == ["v"]


def test_files_keep_the_order_given_and_count_once(tmp_path, monkeypatch):
    touch(tmp_path, "a.tif", "b.tif", ".odd.name")
    monkeypatch.chdir(tmp_path)
    assert names(Path("b.tif"), Path(".odd.name"), tmp_path, Path()) == ["b", ".odd", "a"]


def test_a_broken_link_is_not_passed_over(tmp_path):
    (tmp_path / "a.tif").symlink_to("gone")
    assert names(tmp_path) == ["a"]


def test_nothing_matches(tmp_path):
    with pytest.raises(ImageError, match="it is empty"):
        find_inputs([tmp_path])
    touch(tmp_path, "a.oir", "notes.txt", "more/a.tif")
    with pytest.raises(ImageError, match=r"no image.*TIFF.*'a\.oir', 'notes\.txt' and 1 subfolder.*--recursive"):
        find_inputs([tmp_path])
    with pytest.raises(ImageError, match=r"gone\.tif: No such file"):
        find_inputs([tmp_path / "gone.tif"])


def test_images_in_other_formats_are_mentioned(tmp_path, caplog):
    touch(tmp_path, "a.tif", "b.OIR", "c.oir", "notes.txt")
    assert names(tmp_path) == ["a"]
    assert "(2 .oir)" in caplog.text


def test_an_instruments_file_gives_way_to_its_export(tmp_path, caplog):
    touch(tmp_path, "a.czi", "a.tif", "b.CZI", "c.nii.gz", "d.map.gz", "e.ozx", "settings.mat")
    assert [one.path.name for one in find_inputs([tmp_path])] == ["a.tif", "b.CZI", "c.nii.gz", "d.map.gz", "e.ozx"]
    assert names(tmp_path) == list("abcde") and "skipping 'a.czi'" in caplog.text


def test_results_in_the_output_folder_are_no_inputs(tmp_path):
    touch(tmp_path, "a.tif", "a_classified.tif", "a_classified_overlay.png", "a_classified.zarr/.zgroup")
    touch(tmp_path, "out/a_classified.h5", "out/deep/b_classified_labels.tif")
    assert names(tmp_path, recursive=True, output=tmp_path) == ["a"]
    elsewhere = names(tmp_path, recursive=True, output=tmp_path / "out")
    assert elsewhere == ["a", "a_classified", "a_classified", "a_classified_overlay"]


def test_a_large_folder_is_not_opened(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(ome_xml, "read_description", lambda path: opened.append(path.name) or b"")
    touch(tmp_path, "a.ome.tif", "b.OME.tiff", *(f"{number}.tif" for number in range(find.MAX_TIFFS_OPENED)))
    assert len(names(tmp_path)) == find.MAX_TIFFS_OPENED + 2
    assert opened == ["a.ome.tif", "b.OME.tiff"]


def test_packed_images_get_a_notice(tmp_path, caplog):
    touch(tmp_path, "a.tif", "b.tif.gz", "c.nrrd.bz2", "notes.txt.gz", "backup.zip")
    assert names(tmp_path) == ["a"]
    assert "(1 .tif.gz, 1 .nrrd.bz2)" in caplog.text


def test_a_bad_entry_fails_by_itself(tmp_path, monkeypatch):
    touch(tmp_path, "a.tif", "locked/c.tif")
    for name in ("b.tif", "loop"):
        (tmp_path / name).symlink_to(name)
    scandir = os.scandir

    def unless_locked(folder):
        if Path(folder).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", unless_locked)
    assert names(tmp_path, output=tmp_path / "loop") == ["a", "b"]
    assert names(tmp_path, recursive=True) == ["a", "b", "locked"]
    for name, cause in (("b.tif", "symbolic links"), ("locked", "Permission denied")):
        with pytest.raises(ImageError, match=cause):
            open_source(tmp_path / name, ReadOptions(), 1)
