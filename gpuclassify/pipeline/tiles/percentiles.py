"""The exact percentiles of a plane of any size and type, in bounded memory.

This is a radix selection on the values' bits, 16 at a time. One pass counts the first digit of every value, which tells
the first digit of both percentiles; the next counts the second digit of the values that start like them, and so on.
Pixels of 8 or 16 bits take one pass, of 32 two, and of 64 four.

Comparing is quicker than counting, so values in the middle of a sample's range are left out. The result shows whether
that was right, and if not the work is done again with all of them.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache, partial

import numpy as np
from PIL import Image

from gpuclassify.images.base.source import Source
from gpuclassify.model.normalization import percentile_ranks

PART_BYTES = 2**22
RUN = 2**18
"""How many values are counted at a time. `bincount` widens them to 8 bytes, which should stay in the cache."""
MOST_THREADS = 12
DIGIT = 16
SAMPLED_PARTS, SAMPLE_STEP, SAMPLED_TAIL = 6, 101, 0.02

Read = Callable[[slice, slice], np.ndarray]
Middle = np.ndarray | None
"""Values strictly between these two are not counted."""


def plane_range(source: Source, plane: tuple[int, ...], is_stopped: Callable[[], bool]) -> tuple[float, float]:
    """What `engines.base.pixels.measure` gives for the whole plane. Raises `CancelledError` once it is stopped."""

    def read(rows: slice, cols: slice) -> np.ndarray:
        if is_stopped():
            raise CancelledError
        return source.read(plane, rows, cols)

    middle = _guess_middle(source, read)
    low, high = _select(source, read, middle)
    if middle is not None and (low > middle[0] or high < middle[1]):
        low, high = _select(source, read, None)
    return float(low), float(high)


def _guess_middle(source: Source, read: Read) -> Middle:
    parts = _parts(source)
    if source.dtype.itemsize == 1 or len(parts) < 4 * SAMPLED_PARTS:
        return None
    chosen = np.linspace(0, len(parts), 2 * SAMPLED_PARTS + 1, dtype=int)[1::2]
    sample = np.concatenate([read(*parts[at]).ravel()[::SAMPLE_STEP].copy() for at in chosen])
    sample = np.sort(sample[np.isfinite(sample)])
    tail = int(SAMPLED_TAIL * len(sample))
    return sample[[tail, -1 - tail]] if len(sample) else None


def _select(source: Source, read: Read, middle: Middle) -> np.ndarray:
    """The two percentiles, if neither lies in the middle. Otherwise one result is on its wrong side."""
    dtype = source.dtype
    bits = 8 * dtype.itemsize
    shift, ascending = max(bits - DIGIT, 0), _first_digits(dtype)
    counts = _sum_over_parts(source, read, middle, _count_bytes if bits == 8 else partial(_count_first, shift))
    left_out = source.channels * source.grid.height * source.grid.width - int(counts.sum())
    counts = counts[ascending]
    finite = int(counts.sum())
    if not finite:
        return np.zeros(2, dtype)
    low, high = percentile_ranks(finite + left_out)
    found = [_locate(counts, ascending, rank) for rank in (min(low, finite - 1), max(high - left_out, 0))]
    while shift:
        shift -= DIGIT
        tallies = _sum_over_parts(source, read, middle, partial(_count_next, shift, [prefix for prefix, _ in found]))
        for end, (prefix, rank) in enumerate(found):
            is_negative_float = dtype.kind == "f" and prefix >> (bits - shift - DIGIT - 1)
            digits = np.arange(2**DIGIT)[:: -1 if is_negative_float else 1]
            digit, rank = _locate(tallies[end, digits], digits, rank)
            found[end] = prefix << DIGIT | digit, rank
    return np.array([pattern for pattern, _ in found], f"u{dtype.itemsize}").view(dtype)


@cache
def _first_digits(dtype: np.dtype) -> np.ndarray:
    """Those of finite values, in the values' order. A float's sign and exponent lie wholly in its first digit."""
    bits = 8 * dtype.itemsize
    digits = np.arange(2 ** min(bits, DIGIT), dtype=f"u{dtype.itemsize}")
    values = (digits << digits.dtype.type(max(bits - DIGIT, 0))).view(dtype)
    digits, values = digits[np.isfinite(values)], values[np.isfinite(values)]
    return digits[np.lexsort((~np.signbit(values), values))].astype(np.intp)  # Minus zero before zero.


def _locate(counts: np.ndarray, digits: np.ndarray, rank: int) -> tuple[int, int]:
    """The digit of the value of this rank, and its rank among the values with that digit."""
    totals = counts.cumsum()
    at = int(totals.searchsorted(rank, "right"))
    return int(digits[at]), rank - int(totals[at] - counts[at])


def _count_bytes(values: np.ndarray) -> np.ndarray:
    """Pillow does this several times faster than NumPy, and without the GIL."""
    return np.array(Image.frombuffer("L", (len(values), 1), values, "raw", "L", 0, 1).histogram(), np.int64)


def _runs(values: np.ndarray) -> Iterator[np.ndarray]:
    return (values[start : start + RUN] for start in range(0, len(values), RUN))


def _tally(values: np.ndarray, shift: int) -> np.ndarray:
    digits = values >> values.dtype.type(shift) if shift else values
    return np.bincount(digits.astype(np.uint16, copy=False), minlength=2**DIGIT)


def _count_first(shift: int, values: np.ndarray) -> np.ndarray:
    counts = np.zeros(2**DIGIT, np.int64)
    for run in _runs(values):
        counts += _tally(run, shift)
    return counts


def _count_next(shift: int, prefixes: list[int], values: np.ndarray) -> np.ndarray:
    starts = values >> values.dtype.type(shift + DIGIT)
    return np.stack([_count_first(shift, values[starts == prefix]) for prefix in prefixes])


def _parts(source: Source) -> list[tuple[slice, slice]]:
    """As wide as they can be, and made of whole chunks unless one of those is itself too large."""
    height, width, (chunk_rows, chunk_cols) = source.grid.height, source.grid.width, source.chunk
    pixels = max(PART_BYTES // (source.channels * source.dtype.itemsize), 1)
    cols = min(max(pixels // (chunk_rows * chunk_cols), 1) * chunk_cols, width)
    rows = max(pixels // cols, 1)
    if rows >= chunk_rows or chunk_rows * chunk_cols <= 4 * pixels:
        rows = max(rows // chunk_rows, 1) * chunk_rows
    return [
        (slice(top, min(top + rows, height)), slice(left, min(left + cols, width)))
        for top in range(0, height, rows)
        for left in range(0, width, cols)
    ]


def _sum_over_parts(
    source: Source, read: Read, middle: Middle, count: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`count` gets each part's values, flat and as unsigned integers of the same bits."""
    waiting, lock = _parts(source)[::-1], threading.Lock()
    totals: list[np.ndarray] = []

    def work() -> None:
        try:
            while True:
                with lock:
                    if not waiting:
                        return
                    part = waiting.pop()
                values = read(*part).ravel()
                if middle is not None:
                    values = values.compress(~((values > middle[0]) & (values < middle[1])))
                counts = count(values.view(f"u{values.itemsize}"))
                with lock:
                    totals[:] = [sum(totals, counts)]
        finally:
            with lock:
                waiting.clear()  # After a failure, the other threads stop too.

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(MOST_THREADS, "percentiles") as pool:
        others = [pool.submit(work) for _ in range(min(cores, MOST_THREADS, len(waiting)) - 1)]
        work()
    for other in others:
        other.result()
    return totals[0]
