"""Deep blocks: their size, the chunks that nest in them, and stores that are written by them."""

import math

import numpy as np
import pytest

from gpuclassify.images.writers import chunking
from gpuclassify.images.writers.chunking import BLOCK_BYTES, Chunking, at_level, blended_block, halo_block
from gpuclassify.images.writers.zarr import ZarrSink, block_bytes, create_store
from gpuclassify.pipeline.outputs.blocks import BlockGrid
from gpuclassify.pipeline.tiles.frame import Frame
from tests.images.writers.files import layout_of, write, zarr_group
from tests.networks import noise

LARGE = 5000, 5000, 5000


@pytest.mark.parametrize(
    ("extent", "margin", "size", "block"),
    [
        (LARGE, (4, 4, 4), 1, (64, 256, 256)),
        (LARGE, (40, 40, 40), 1, (256, 256, 256)),
        (LARGE, (128, 128, 128), 64, (128, 256, 256)),
        ((30, 5000, 5000), (128, 128, 128), 1, (64, 512, 1024)),
        (LARGE, (4, 4, 4), 800, (64, 64, 128)),
    ],
)
def test_a_block_grows_with_the_margin_as_far_as_memory_allows(extent, margin, size, block):
    assert halo_block(extent, margin, size) == block
    assert size * math.prod(map(min, block, extent)) <= BLOCK_BYTES


@pytest.mark.parametrize(
    ("extent", "window", "size", "block"),
    [
        (LARGE, (128, 128, 128), 4, (512, 512, 512)),
        (LARGE, (128, 128, 128), 12, (256, 256, 512)),
        (LARGE, (96, 160, 160), 1, (512, 512, 512)),
        (LARGE, (20, 320, 256), 3, (64, 1024, 1024)),
        (LARGE, (8, 8, 8), 1, (64, 256, 256)),
        ((100, 5000, 300), (128, 128, 128), 1, (128, 512, 512)),
        ((70, 300, 300), (70, 300, 300), 1, (128, 512, 512)),
    ],
)
def test_a_blended_block_spans_four_windows_where_the_volume_and_memory_allow(extent, window, size, block):
    assert blended_block(extent, window, size) == block
    assert size * math.prod(map(min, block, extent)) <= BLOCK_BYTES


@pytest.mark.parametrize("seed", range(20))
def test_chunks_nest_in_blocks(seed):
    rng = np.random.default_rng(seed)
    extent = tuple(rng.integers(1, 5000, 3).tolist())
    cut = Chunking(extent, halo_block(extent, tuple(rng.integers(0, 200, 3)), 2 ** rng.integers(14)), 0)
    first = next(cut.whole(0).split(cut.block))
    for level in range(cut.block_levels):
        sides = zip(at_level(first, level).shape, cut.chunk(level), cut.whole(level).shape, strict=True)
        assert all(side % chunk == 0 or side == whole for side, chunk, whole in sides)


@pytest.mark.parametrize(
    ("axes", "stack", "bands"), [("Z", (7,), 1), ("ZT", (5, 2), 2), ("TZ", (2, 5), 1), ("TQZ", (2, 2, 1), 2)]
)
def test_deep_blocks_give_what_planes_give_at_every_level(tmp_path, monkeypatch, axes, stack, bands):
    pytest.importorskip("tensorstore")
    monkeypatch.setattr(chunking, "COARSEST_SIDE", 2)
    monkeypatch.setattr(chunking, "VOLUME_CHUNK", (2, 16, 16))
    values, path = noise((*stack, bands, 37, 21)), tmp_path / "deep.zarr"
    layout = layout_of(values, axes)
    frame = Frame(layout.grid, axes.index("Z"))
    cut = Chunking(frame.extent.shape, (4, 32, 16), frame.depth_axis)
    create_store(path, layout, cut, tmp_path / "staging")
    sink = ZarrSink(path, layout, cut)
    for block in BlockGrid(frame, cut.block):
        pixels = np.stack([values[plane] for plane in frame.planes(block)], 1)[:, :, *block.within(frame.extent)[1:]]
        assert sink.write(block, pixels) == block_bytes(path, layout, cut, block) > 0
        assert sink.write(block, None) == block_bytes(path, layout, cut, block) == 0
        sink.write(block, pixels)
    sink.finish()
    deep, flat = zarr_group(path), zarr_group(write(tmp_path / "flat.zarr", values, axes=axes))
    assert deep.attrs["multiscales"] == flat.attrs["multiscales"]
    for level in map(str, range(6)):
        np.testing.assert_array_equal(deep[level][...], flat[level][...], strict=True)
