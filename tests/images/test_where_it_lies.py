"""Slices, plates and URLs, through the real command."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import zarr

import gpuclassify
from tests.images import makers
from tests.images.readers.reading import noise
from tests.storage.web import serving

VOLUME = noise(5, 40, 34)


@pytest.fixture
def run(cli, tmp_path, model_file):
    def run(*inputs, options=(), output="out", status=0):
        report = tmp_path / "report.json"
        arguments = *inputs, tmp_path / output, model_file, "--device", "cpu", "--dtype", "float32", "--report", report
        result = cli("classify", *arguments, *options)
        assert result.exit_code == status, result.output
        return result.output + (report.read_text() if report.exists() else "")

    return run


@pytest.fixture
def expected(run, tmp_path):
    tifffile.imwrite(tmp_path / "plain.tif", VOLUME)
    run(tmp_path / "plain.tif", output="plain")
    return tifffile.imread(tmp_path / "plain/plain_classified.tif")


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(tmp_path) as server:
        yield server


def statuses(tmp_path):
    return [image["status"] for image in json.loads((tmp_path / "report.json").read_text())["images"]]


def test_one_volume_wherever_it_lies(run, tmp_path, expected, web):
    stores = makers.n5(tmp_path / "a.n5", VOLUME), makers.ome_zarr(tmp_path / "b.zarr", VOLUME)
    stores += (makers.precomputed(tmp_path / "c", VOLUME[np.newaxis]),)
    run(*stores, makers.slices(tmp_path / "d", VOLUME), options=["--stack"], output="local")
    said = run(
        *(f"{web.url.replace('//', '//me:hunter2@')}/{store.name}?key=hunter2" for store in stores), output="web"
    )
    results = [*(tmp_path / "local").iterdir(), *(tmp_path / "web").iterdir()]
    assert sorted(path.name.removesuffix("_classified.tif") for path in results) == list("aabbccd")
    for path in results:
        np.testing.assert_array_equal(tifffile.imread(path), expected)
        assert b"hunter2" not in path.read_bytes()
    assert f"{web.url}/b.zarr" in said and "hunter2" not in said


def test_a_remote_store_is_known_by_its_address_and_not_by_its_secrets(run, tmp_path, web):
    shutil.copytree(makers.ome_zarr(tmp_path / "a.zarr", VOLUME), tmp_path / "other/a.zarr")
    run(f"{web.url}/a.zarr?key=1")
    run(f"{web.url}/a.zarr?key=2")
    assert statuses(tmp_path) == ["skipped"]
    assert "another input" in run(f"{web.url}/other/a.zarr", status=1)


def test_a_store_that_vanishes_gives_no_result(run, tmp_path, web):
    makers.ome_zarr(tmp_path / "a.zarr", VOLUME)
    web.fault = lambda request: 404 if "a.zarr/0/1.0.0" in web.requests else None
    assert "removed during the run" in run(f"{web.url}/a.zarr", status=1)
    assert not list(tmp_path.glob("out/*.tif"))


def test_a_url_in_the_wrong_place_keeps_its_secrets(run, tmp_path, web):
    url = f"{web.url.replace('//', '//me:hunter2@')}/mask.tif?key=hunter2"
    assert "hunter2" not in run(makers.ome_zarr(tmp_path / "a.zarr", VOLUME), options=["--mask", url], status=1)


def test_any_slice_that_changes_makes_another_input(run, tmp_path, expected):
    folder, options = makers.slices(tmp_path / "a", VOLUME), ["--stack", "--mask", tmp_path / "mask"]
    makers.slices(tmp_path / "mask", np.ones_like(VOLUME))
    run(folder, options=options)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a_classified.tif"), expected)
    (folder / "notes.txt").write_text("no slice")
    run(folder, options=options)
    assert statuses(tmp_path) == ["skipped"]
    tifffile.imwrite(folder / "run2_z11.tif", VOLUME[0])
    assert "a has changed since" in run(folder, options=options, status=1)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_plates_wells_are_mirrored(run, tmp_path, expected, web, is_remote):
    plate = zarr.open_group(tmp_path / "plate.zarr", zarr_format=2)
    wells = {"A/1": ["0", "1"], "B/12": ["0"]}
    plate.attrs["plate"] = {"wells": [{"path": well} for well in wells]}
    fields = [f"{well}/{field}" for well in wells for field in wells[well]]
    for well, images in wells.items():
        plate.require_group(well).attrs["well"] = {"images": [{"path": field} for field in images]}
    for number, field in enumerate(fields):
        makers.ome_zarr(tmp_path / "plate.zarr" / field, VOLUME[number : number + 2])
    where = f"{web.url}/plate.zarr" if is_remote else tmp_path / "plate.zarr"
    run(where)
    for number, field in enumerate(fields):
        result = tifffile.imread(tmp_path / f"out/plate/{field}_classified.tif")
        np.testing.assert_array_equal(result, expected[number : number + 2])
    run(where, options=["--dataset", "B/12/0"])
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/plate_classified.tif"), expected[2:4])
    plate.attrs["plate"] = {"wells": [{"path": "../elsewhere"}, {"path": "A/1"}]}
    assert "no path of a well" in run(where, status=1)


def test_shards_read_a_url(run, tmp_path, expected, web):
    makers.ome_zarr(tmp_path / "a.zarr", VOLUME)
    web.fault = lambda request: None if request.path.endswith("?key=hunter2") else 403
    for shard in ("0/2", "1/2"):
        run(f"{web.url}/a.zarr?key=hunter2", options=["--format", "zarr", "--shard", shard])
    result = tmp_path / "out/a_classified.zarr"
    np.testing.assert_array_equal(np.squeeze(zarr.open_array(result / "0")[:]), np.squeeze(expected))
    assert not any(b"hunter2" in file.read_bytes() for file in result.rglob("*") if file.is_file())


def test_a_url_in_python(tmp_path, expected, web, model_file):
    makers.n5(tmp_path / "a.n5", VOLUME)
    (table := tmp_path / "sizes.csv").write_text("name,pixel size\na,0.5\n")
    options = {"device": "cpu", "dtype": "float32", "pixel_size": table}
    gpuclassify.classify(f"{web.url}/a.n5", model_file, tmp_path / "a.tif", **options)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), expected)
