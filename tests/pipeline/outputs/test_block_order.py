"""Whole runs, scaled down: how often each chunk of an input is decoded, and that no pixel depends on it."""

import json
import threading
from functools import partial
from itertools import count

import numpy as np
import pytest
import tifffile

import gpuclassify
from gpuclassify.images.base import chunk_cache
from gpuclassify.images.base.raw import RawArray
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import Header
from gpuclassify.images.read import open_source
from gpuclassify.images.readers import npy
from gpuclassify.images.readers.tiff import pages
from gpuclassify.images.writers.zarr_sink import ZarrSink
from gpuclassify.pipeline.loop import TileLoop
from gpuclassify.pipeline.run import job
from gpuclassify.pipeline.run.outputs import block_order, open_image, store_parts
from gpuclassify.pipeline.run.outputs.blocks import BlockGrid
from gpuclassify.pipeline.run.outputs.journal import Journal
from gpuclassify.pipeline.run.pools import task, worker
from gpuclassify.pipeline.run.pools.worker_count import WorkerCount
from gpuclassify.pipeline.tiles.geometry import Covering, Geometry
from gpuclassify.pipeline.tiles.statistics import population, scopes, slab
from tests import reference
from tests.images.readers.reading import noise
from tests.pipeline.runs import read_store
from tests.pipeline.tiles.stand_in import UNet, standing_in
from tests.pipeline.tiles.whole import softmax

pytest.importorskip("tensorstore")
AMPLE, CUBES = 2**29, (8, 8, 8)


class Pointwise(UNet):
    """It claims a halo, and costs nothing."""

    def __call__(self, image):
        return np.concatenate([image, -image]).astype(float)


FLAT, DEEP = Pointwise((1, 1), 2).model(), Pointwise((1, 1, 1), 2).model()


def save(path, pixels, chunks, monkeypatch):
    """A file that passes for one in chunks, which would take much longer to write."""
    np.save(path, pixels)
    monkeypatch.setattr(npy, "Header", partial(Header, axes="ZYX", chunks=chunks))
    return path


def classify(monkeypatch, model, source, out, **options):
    monkeypatch.setattr("gpuclassify.pipeline.run.job.load_model", lambda *_: model)
    gpuclassify.classify(source, "sem-myelin", out, **options)


def stack(shape=(8, 256, 384), dtype="u1"):
    """Each plane has a range of its own."""
    return (noise(*shape) // 2 + 9 * np.arange(shape[0])[:, None, None]).astype(dtype)


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch):
    monkeypatch.setattr("gpuclassify.images.writers.chunking.PLANE_BLOCK", (1, 128, 128))
    monkeypatch.setattr(block_order, "COLUMN_SIDES", (128, 64))
    monkeypatch.setattr(population, "PART_BYTES", 2**17)
    with standing_in():
        yield


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the first class's probabilities, and how often the mean chunk was decoded.

    With a small cache, one thread reads by default. Of several, one may fall behind and decode its column again.
    """

    def run(pixels, chunks, share, model=FLAT, format="zarr", spare=0, feeders=None, **options):
        feeders = feeders or (3 if share >= AMPLE else 1)
        monkeypatch.setattr(worker, "_feeders_and_tile_bytes", lambda *_: (feeders, worker.TILE_BYTES))
        monkeypatch.setattr(WorkerCount, "cache_bytes", share)
        monkeypatch.setattr(
            worker, "TaskMemory", lambda **limits: task.TaskMemory(**limits)._replace(max_chunk_bytes=spare)
        )
        decoded, read = [], RawArray.read

        def counted(array, index):
            decoded.append(
                np.prod([(-(-at.stop // by) - at.start // by) * by for at, by in zip(index, chunks, strict=True)])
            )
            return read(array, index)

        source, out = save(tmp_path / f"{share}.npy", pixels, chunks, monkeypatch), tmp_path / f"out{share}"
        options = {"normalize": "percentile", "tile": 128, "dtype": "float32", "classes": [0]} | options
        with monkeypatch.context() as patched:
            patched.setattr(RawArray, "read", counted)
            classify(patched, model, source, out, format=format, **options)
        (result,) = out.glob(f"*.{format}")
        return np.squeeze(read_store(result) if format == "zarr" else tifffile.imread(result)), sum(
            decoded
        ) / pixels.size

    return run


def expected(scaled):
    return softmax(np.stack([scaled, -scaled]))[0]


@pytest.mark.parametrize("format", ["zarr", "tif"])
@pytest.mark.parametrize(
    ("chunks", "share", "most"),
    [((1, 64, 64), AMPLE, 1), (CUBES, AMPLE, 1), (CUBES, 3 * 2**18, 2), (CUBES, 2**18, 2.25), ((1, 8, 8), 2**16, 2.25)],
)
def test_chunks_are_decoded_once_or_twice(run, chunks, share, most, format):
    """Past twice are the rims of columns."""
    pixels = stack()
    found, decodings = run(pixels, chunks, share, format=format)
    assert 1 <= decodings <= most
    assert np.abs(found - expected(np.stack([reference.percentile_stretch(one) for one in pixels]))).max() < 1e-6


def test_a_thread_that_falls_behind_decodes_its_column_again(run, monkeypatch):
    pixels = stack()
    in_order, fewest = run(pixels, CUBES, 2**18, format="tif")

    numbers, overtaken, classify_tile = count(), threading.Event(), TileLoop.classify

    def first_comes_late(*given):
        number = next(numbers)
        if number == 0:
            assert overtaken.wait(60)
        outcome = classify_tile(*given)
        if number == 47:  # The last tile of the last of the six columns.
            overtaken.set()
        return outcome

    monkeypatch.setattr(TileLoop, "classify", first_comes_late)
    late, decodings = run(pixels, CUBES, 2**18 + 1, format="tif", feeders=2)
    np.testing.assert_array_equal(late, in_order)
    assert decodings - fewest == pytest.approx(1 / 6, abs=0.03)


@pytest.mark.parametrize(("share", "least", "most"), [(2**18, 3, 2.25), (9 * 2**17, 2, 1)])
def test_16_bit_cubes_borrow_memory_to_be_decoded_less_often(run, share, least, most):
    pixels = stack(dtype="u2")
    within, often = run(pixels, CUBES, share)
    borrowing, seldom = run(pixels, CUBES, share + 1, spare=AMPLE)
    np.testing.assert_array_equal(borrowing, within)
    assert often >= least and seldom <= most


@pytest.mark.parametrize(
    ("dtype", "side", "borrows", "passes"),
    [("u1", 2048, False, 1), ("u1", 8192, False, 2), ("u2", 2048, True, 1), ("u2", 8192, True, 2)],
)
def test_the_default_memory_does_for_cubes_of_64(tmp_path, monkeypatch, dtype, side, borrows, passes):
    monkeypatch.setattr(chunk_cache, "_share", WorkerCount(4e9, 0).cache_bytes)
    monkeypatch.setattr(npy, "Header", partial(Header, axes="ZYX", chunks=(64, 64, 64)))
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", dtype, (64, side, side))  # It takes no room.
    with open_source(tmp_path / "a.npy", ReadOptions(), 1) as source:
        geometry = Geometry(source.grid, FLAT, Covering())
        order = block_order.BlockOrder(source, geometry, BlockGrid(geometry.output, (1, 2048, 2048)))
        assert bool(order.borrowed_bytes) == borrows
        assert source.chunk_cache.decodings((2100, 2100)) + source.chunk_cache.is_by_columns == passes


@pytest.mark.parametrize(
    ("dtype", "recipe", "passes"),
    [
        ("u1", "zscore", 1),
        ("u2", "1%:99.8%", 1),
        ("f4", "zscore nonzero", 1),
        ("f4", "percentile", 2),
        ("u1", "1%:99.8%, zscore", 2),
        ("u1", "0:255", 0),
    ],
)
def test_a_slab_is_measured_as_its_planes_are(run, dtype, recipe, passes):
    pixels = stack(dtype=dtype) * np.array(1.1).astype(dtype)
    alone, once = run(pixels, CUBES, AMPLE, format="tif", normalize=recipe)
    together, decodings = run(pixels, CUBES, 2**18 * pixels.itemsize, format="tif", normalize=recipe)
    np.testing.assert_array_equal(together, alone)
    assert once == 1 and decodings <= passes + 1.25


@pytest.mark.parametrize("seed", range(4))
def test_a_column_is_put_together_from_large_and_small_pieces(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(chunk_cache, "_share", 2**18)
    pixels = stack((11, 250, 381))
    random = np.random.default_rng(seed)
    with open_source(save(tmp_path / "a.npy", pixels, CUBES, monkeypatch), ReadOptions(), 1) as source:
        source.chunk_cache.follow((128, 128))
        for _ in range(20):
            z, rows, cols = (slice(*sorted(random.choice(side + 1, 2, replace=False))) for side in pixels.shape)
            np.testing.assert_array_equal(source.read((z.start,), rows, cols)[0], pixels[z.start, rows, cols])
            np.testing.assert_array_equal(source.read((z,), rows, cols)[0], pixels[z, rows, cols])

        source.chunk_cache.release()
        source.read((0,), slice(24, 136), slice(24, 136))
        assert len(source.chunk_cache._entries) == 9 + 12 + 4  # Of 32 x 32 inside, strips at the rim, and corners.


@pytest.mark.parametrize(
    ("has_deep_tiles", "rows", "is_kept"),
    [(False, slice(8, 250), False), (False, slice(9, 250), True), (True, slice(8, 250), True)],
)
def test_a_pass_over_whole_chunks_goes_past_the_cache(tmp_path, monkeypatch, has_deep_tiles, rows, is_kept):
    monkeypatch.setattr(chunk_cache, "_share", 2**18)
    pixels = stack((11, 250, 381))
    with open_source(save(tmp_path / "a.npy", pixels, CUBES, monkeypatch), ReadOptions(), 1) as source:
        source.chunk_cache.follow((128, 128), has_deep_tiles)
        np.testing.assert_array_equal(source.read((slice(8, 11),), rows, slice(0, 64))[0], pixels[8:, rows, :64])
        assert bool(source.chunk_cache._entries) == is_kept


@pytest.mark.parametrize("recipe", ["percentile", "zscore nonzero"])
def test_each_slab_of_a_shared_store_is_measured_once_before_any_block(run, monkeypatch, recipe):
    pixels = stack((16, 256, 384)) // 2
    alone, _ = run(pixels, CUBES, AMPLE, normalize=recipe)

    def divide(self, pool, tally):
        """As for three workers, with units that hold more blocks than a plane does."""
        pool.is_local, pool.width = False, 3
        return undivided(self, pool, tally)

    steps, undivided, pass_over, add = [], job.Run._divide, slab._pass_over, ZarrSink.write
    monkeypatch.setattr(job.Run, "_divide", divide)
    monkeypatch.setattr(store_parts, "UNITS_PER_WORKER", 4)
    monkeypatch.setattr(slab, "_pass_over", lambda *given: steps.append("pass") or pass_over(*given))
    monkeypatch.setattr(ZarrSink, "write", lambda *given: steps.append("block") or add(*given))
    shared, _ = run(pixels, CUBES, 2**18, normalize=recipe)
    assert steps == 2 * ["pass"] + 96 * ["block"]
    np.testing.assert_array_equal(shared, alone)


def test_a_region_measures_its_own_planes_and_keeps_their_ranges(run, monkeypatch):
    pixels, kept = stack((16, 256, 384)), {}
    monkeypatch.setattr(Journal, "_keep", lambda _, name, value: kept.update({name: json.dumps(value)}))
    found, decodings = run(pixels, CUBES, 2**18, region="5:11,:,:")
    assert np.abs(found - expected(np.stack([reference.percentile_stretch(one) for one in pixels[5:11]]))).max() < 1e-6
    assert decodings <= 2.25 and set(kept) == {f"plane-{z}.range" for z in range(5, 11)}
    assert json.loads(kept["plane-5.range"]) == [45, 172]


@pytest.mark.parametrize(("share", "most"), [(AMPLE, 1), (2**19, 2.6)])
def test_a_volume_under_a_3d_model(run, monkeypatch, share, most):
    monkeypatch.setattr(open_image, "halo_block", lambda *_: (8, 64, 64))
    monkeypatch.setattr(chunk_cache, "THREAD_BYTES", 2**14)  # So that several put a tile together.
    pixels = stack((24, 256, 256)) // 2
    found, decodings = run(pixels, CUBES, share, DEEP, normalize="zscore")
    assert decodings <= most
    assert np.abs(found - expected((pixels - pixels.mean()) / pixels.std())).max() < 1e-6


def test_a_large_volume_is_decoded_twice_rather_than_held(run, monkeypatch):
    monkeypatch.setattr(open_image, "halo_block", lambda *_: (4, 64, 64))
    monkeypatch.setattr(scopes, "MAX_CACHED_VOLUME_BYTES", 2**16)
    assert 1.5 < run(noise(96, 64, 64), (1, 64, 64), AMPLE, DEEP, normalize="zscore")[1] <= 2.25


def test_columns_go_into_a_compressed_file(run):
    pixels = stack()
    found, decodings = run(pixels, CUBES, 2**18, format="tif", normalize="0:255", compress=True)
    assert decodings <= 1.25 and np.abs(found - expected(pixels / 255)).max() < 1e-6


def test_shards_that_follow_columns_complete_a_store(monkeypatch, run):
    pixels = stack()
    alone, _ = run(pixels, CUBES, AMPLE)
    run(pixels, CUBES, 2**18, shard="0/2")
    with monkeypatch.context() as patched:
        patched.setattr(np, "save", lambda *_: None)  # The input must stay as it is.
        found, _ = run(pixels, CUBES, 2**18, shard="1/2")
    np.testing.assert_array_equal(found, alone)


def test_a_compressed_tiff_is_decoded_once(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", noise(2, 300, 300, dtype="u2"), compression="lzw", rowsperstrip=4)
    decoded, make_decoder = [], pages._decoder

    def counting_decoder(page, layout):
        decode = make_decoder(page, layout)
        return lambda data, strip: decoded.append((page.index, strip)) or decode(data, strip)

    monkeypatch.setattr(pages, "_decoder", counting_decoder)
    classify(monkeypatch, FLAT, tmp_path / "a.tif", tmp_path / "out", normalize="percentile", tile=100)
    assert sorted(decoded) == list(np.ndindex(2, 75))


@pytest.mark.parametrize(
    ("chunks", "share", "workers", "first_runs"),
    [
        ((1, 64, 64), AMPLE, 2, [range(6), range(6, 12)]),
        (CUBES, AMPLE, 2, [range(48), range(48, 96)]),
        (CUBES, AMPLE, 4, [range(24), range(24, 48)]),
        (CUBES, AMPLE, 3, [range(32), range(32, 64), range(64, 96)]),
        (CUBES, 2**18, 2, [range(0, 48, 6), range(48, 96, 6), range(1, 48, 6)]),
    ],
)
def test_workers_get_whole_slabs_or_columns(tmp_path, monkeypatch, chunks, share, workers, first_runs):
    monkeypatch.setattr(chunk_cache, "_share", share)
    path = save(tmp_path / "a.npy", stack((16, 256, 384)), chunks, monkeypatch)
    with open_source(path, ReadOptions(), 1) as source:
        geometry = Geometry(source.grid, FLAT, Covering())
        order = block_order.BlockOrder(source, geometry, BlockGrid(geometry.output, (1, 128, 128)), spare_bytes=0)
    runs = order.runs(np.arange(96), 4, workers)
    assert [run.tolist() for run in runs[: len(first_runs)]] == list(map(list, first_runs))
    assert len(runs) % workers == 0
    for seed in range(20):
        left = np.flatnonzero(np.random.default_rng(seed).random(96) < seed / 20)
        runs = order.runs(left, 1 + seed % 5, workers)
        assert all(map(len, runs)) and sorted(at for run in runs for at in run) == left.tolist()
