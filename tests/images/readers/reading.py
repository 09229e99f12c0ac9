"""What the tests of the readers share."""

import numpy as np
import pytest

from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.base.stored import is_interleaved
from gpuclassify.images.read import open_labels, open_source

ALL = slice(None)


def noise(*shape, dtype=np.uint8, seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, np.dtype(dtype).newbyteorder("="), endpoint=True).astype(dtype)


def luma(rgb):
    """Of integer (y, x, 3), rounded."""
    return ((rgb.astype(np.int64) @ [19595, 38470, 7471] + 32768) // 65536).astype(rgb.dtype)


def load(path, channels=1, labels=False, **options):
    given = ReadOptions(**options)
    return read_whole(open_labels(path, given) if labels else open_source(path, given, channels))


def read_whole(source):
    """The closed source, and its (stack..., channel if several, y, x). Random boxes must agree with whole planes."""
    rng, channels = np.random.default_rng(0), source.channels
    with source:
        grid = source.grid
        pixels = np.empty((*grid.stack, channels, grid.height, grid.width), source.dtype)
        for plane in np.ndindex(grid.stack):
            whole = pixels[plane] = source.read(plane, ALL, ALL)
            assert whole.shape == pixels[plane].shape and whole.dtype == source.dtype and whole.dtype.isnative
            for _ in range(3):
                rows, cols = (slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in whole.shape[1:])
                part = source.read(plane, rows, cols)
                assert part.flags.c_contiguous or is_interleaved(part)
                np.testing.assert_array_equal(part, whole[:, rows, cols], strict=True)
        for axis, size in enumerate(grid.stack):
            planes = [int(rng.integers(side)) for side in grid.stack]
            planes[axis] = slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist()))
            part = source.read(tuple(planes), rows, cols)
            assert part.flags.c_contiguous or is_interleaved(part)
            np.testing.assert_array_equal(part, pixels[*planes][..., rows, cols].swapaxes(0, 1), strict=True)
    return source, pixels if channels > 1 else pixels[..., 0, :, :]


def check(path, expected, stack_axes=None, **options):
    """The file must read as exactly these values, of exactly this type."""
    source, pixels = load(path, **options)
    np.testing.assert_array_equal(pixels, expected.astype(expected.dtype.newbyteorder("=")), strict=True)
    assert stack_axes is None or source.grid.axes == stack_axes
    return source


def refusal(path, channels=1, **options):
    """The cause that is given when the file is opened, before any pixel is read."""
    with pytest.raises(ImageError) as caught:
        open_source(path, ReadOptions(**options), channels).close()
    assert caught.value.path == str(path)
    return caught.value.cause


def said(source):
    return "\n".join(source.notices)
