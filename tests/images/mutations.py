"""Damages images at random and reads them. Each must be read, or refused by name, within the caps and in silence.

    python -m tests.images.mutations COUNT [FIRST [FILE...]]

A case's number decides its file and its damage, so one case can be run again by itself. It needs a POSIX system.
"""

import json
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import h5py
import imagecodecs
import mrcfile
import numpy as np
import tifffile
import zarr
from PIL import Image

from gpuclassify.errors import ImageError
from gpuclassify.images.base.source import ReadOptions
from gpuclassify.images.find import find_inputs
from gpuclassify.images.read import open_labels, open_source
from tests.images import makers

CPU_SECONDS, WALL_SECONDS, MOST_BYTES = 10, 200, 2 * 10**9
FINE = ("read", "refused")

VOLUME = (np.indices((5, 40, 48)).sum(0) * 2 + np.random.default_rng(0).integers(0, 40, (5, 40, 48))).astype("u1")
GREY, RGB = VOLUME[0], np.dstack(VOLUME[:3])
ODD_VALUES = [None, -1, 0, 1, 2**31, 2**62, 10**6, 1e308, 0.5, "", "x", "../..", [], [0], [2**20] * 3, {}, True]


def write_tiffs(folder):
    def write(name, pixels, **options):
        tifffile.imwrite(folder / f"{name}.tif", pixels, **options)

    for codec in ("lzw", "zlib", "zstd", "packbits", "lzma", "jpeg", "jpeg2000", "jpegxl", "jpegxr", "lerc", "png"):
        write(codec, GREY, compression=codec, tile=(32, 32))
    write("webp", RGB, compression="webp")
    write("plain", VOLUME, metadata=None)
    write("shaped", VOLUME.astype(">f4"), compression="zlib", predictor=True, rowsperstrip=16)
    write("big", VOLUME.astype("u2"), bigtiff=True, compression="lzw", predictor=True)
    write("packed", GREY.astype("u2"), bitspersample=12)
    write("imagej", VOLUME, imagej=True, resolution=(2, 2), metadata={"axes": "ZYX", "unit": "um", "xorigin": 3})
    write("set.ome", VOLUME, metadata={"axes": "ZYX", "PhysicalSizeX": 0.5})
    write("slide", RGB, compression=33003, tile=(32, 32), description="Aperio v1\r\n48x40|MPP = 0.5", metadata=None)
    write("ycbcr", RGB, compression="jpeg")
    write("palette", GREY, colormap=np.arange(768, dtype="u2").reshape(3, 256) * 80)
    write("fei", GREY, extratags=[(34682, "s", 0, "[Scan]\r\nPixelWidth=5e-7\r\nPixelHeight=5e-7\r\n", True)])
    Image.fromarray(GREY > 99).save(folder / "fax.tif", compression="group4")


def write_hdf5(folder):
    for name, options in {"plain": {}, "gzip": {"compression": "gzip"}, "lzf": {"compression": "lzf"}}.items():
        with h5py.File(folder / f"{name}.h5", "w", libver="latest" if name == "lzf" else "earliest") as file:
            dataset = file.create_dataset("group/data", data=VOLUME, **options)
            dataset.attrs.update(axes="zyx", element_size_um=[2, 1, 1], DIMENSION_LABELS=list("zyx"))
    layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
    layout[:] = h5py.VirtualSource(folder / "plain.h5", "group/data", VOLUME.shape)
    with h5py.File(folder / "virtual.h5", "w") as file:
        file.create_virtual_dataset("data", layout)


def write_instruments(folder):
    makers.czi(folder / "zstd.czi", [VOLUME[np.newaxis]], "zstd1:ExplicitLevel=1")
    makers.lif(folder / "a.lif", VOLUME[np.newaxis])
    makers.dm(folder / "a.dm3", VOLUME)
    makers.dm(folder / "a.dm4", VOLUME)
    makers.velox(folder / "a.emd", {"HAADF": VOLUME})
    makers.imaris(folder / "a.ims", VOLUME[np.newaxis, np.newaxis])
    makers.matlab(folder / "a.mat", image=GREY)
    makers.nifti(folder / "a.nii", VOLUME)
    makers.nifti(folder / "a.nii.gz", VOLUME)
    mrcfile.write(folder / "a.map.gz", VOLUME.astype("f4"))
    makers.n5(folder / "a.n5", VOLUME, pixelResolution={"dimensions": [1, 1, 2], "unit": "um"})
    makers.precomputed(folder / "precomputed", VOLUME[np.newaxis])
    makers.slices(folder / "slices", VOLUME)
    with zarr.storage.ZipStore(folder / "a.zarr.zip", mode="w") as archive:
        zarr.create_array(archive, data=VOLUME)


def write_seeds(folder):
    """Sound images of every format, and of every way to store one that has code of its own."""
    write_tiffs(folder)
    write_hdf5(folder)
    write_instruments(folder)
    np.save(folder / "a.npy", VOLUME)
    mrcfile.write(folder / "float.mrc", VOLUME.astype("f4"), voxel_size=2)
    mrcfile.write(folder / "bytes.mrc", VOLUME.view("i1"))
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(GREY).save(folder / "grey.jpg", exif=exif)
    Image.fromarray(RGB).save(folder / "progressive.jpg", progressive=True)
    Image.fromarray(RGB).convert("P").save(folder / "palette.png", exif=exif)
    (folder / "alpha.png").write_bytes(imagecodecs.png_encode(np.dstack(VOLUME[:2]).astype("u2")))
    zarr.create_array(folder / "sharded.zarr", data=VOLUME, chunks=(1, 20, 24), shards=VOLUME.shape)
    group = zarr.open_group(folder / "ome.zarr", zarr_format=2)
    group.create_array("0", data=VOLUME, chunks=(5, 20, 48))
    steps = [{"type": "scale", "scale": [2, 1, 1]}, {"type": "translation", "translation": [0, 5, 5]}]
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    group.attrs["multiscales"] = [{"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4, 12])):
        if len(data) < 2:
            break
        at = int(rng.integers(min(len(data), rng.choice([256, 2048, len(data)]))))
        at = len(data) - 1 - at if rng.random() < 0.2 else at
        kind, count = rng.integers(12), int(rng.choice([2, 4, 8, 64, 512]))
        if kind < 4:
            data[at] ^= 1 << int(rng.integers(8))
        elif kind < 8:
            data[at] = rng.choice([0, 1, 57, 127, 128, 255])
        elif kind < 11:
            fill = (bytes(count), b"\xff" * count, rng.bytes(count))[kind - 8]
            data[at : at + count] = fill[: len(data) - at]
        else:
            data[at:] = (b"", bytes(len(data) - at), data[at + count :])[rng.integers(3)]
    return data


def mutate_json(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return ODD_VALUES[rng.integers(len(ODD_VALUES))]
    key = list(value if isinstance(value, dict) else range(len(value)))[rng.integers(len(value))]
    value[key] = mutate_json(value[key], rng)
    return value


def make_case(seeds, number, folder):
    """A damaged copy of a seed, in an empty folder."""
    rng, seed = np.random.default_rng(number), seeds[number % len(seeds)]
    path = (shutil.copytree if seed.is_dir() else shutil.copy)(seed, folder / seed.name)
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    file = files[rng.integers(len(files))]
    data = file.read_bytes()
    in_json = data.startswith(b"{") and rng.random() < 0.8
    file.write_bytes(json.dumps(mutate_json(json.loads(data), rng)).encode() if in_json else mutate_bytes(data, rng))
    return path


def read(path, sound, as_mask):
    """Find the image beside a sound one, and read the corners of its first and last planes."""
    try:
        find_inputs([path, sound])
        options = ReadOptions(stack=True, channel="0" if path.suffix == ".nd2" else None)
        opened = open_labels(path, options, is_mask=True) if as_mask else open_source(path, options, 1)
        with opened as source:
            grid = source.grid
            rows, cols = min(grid.height, 512), min(grid.width, 512)
            first = source.read((0,) * len(grid.stack), slice(rows), slice(cols))
            last = source.read(tuple(size - 1 for size in grid.stack), slice(-rows, None), slice(-cols, None))
        assert first.shape == last.shape == (1, rows, cols) and first.dtype == last.dtype == source.dtype
    except ImageError as error:
        assert error.path == str(path) and error.cause.isprintable(), error
        return "out of memory" if isinstance(error.__cause__, MemoryError) else "refused"
    return "read"


def seconds_in_sandboxes():
    """The processor time of the sandboxes that have ended, as those do that reach their own limit."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def work(folder, first, stop):
    """Print each case's outcome. A hang, a crash or a traceback ends this process."""
    logging.getLogger("gpuclassify").addHandler(logging.NullHandler())
    resource.setrlimit(resource.RLIMIT_DATA, (2 * MOST_BYTES, 2 * MOST_BYTES))
    seeds = sorted((folder / "seeds").iterdir())
    for number in range(first, stop):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            path, before = make_case(seeds, number, Path(own)), seconds_in_sandboxes()
            printed = os.fstat(2).st_size
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            signal.alarm(WALL_SECONDS)
            outcome = read(path, folder / "seeds/plain.tif", as_mask=number // len(seeds) % 4 == 3)
        peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        if peak * (1 if sys.platform == "darwin" else 1024) > MOST_BYTES:
            sys.exit("over the cap on memory")
        if seconds_in_sandboxes() - before > CPU_SECONDS:
            sys.exit("over the cap on time")
        if os.fstat(2).st_size > printed:
            sys.exit(1)
        print(outcome, flush=True)


def campaign(folder, count, first=0, files=()):
    """How often each outcome occurred. Each bad one names its case. `files` take the place of the usual seeds."""
    (folder / "seeds").mkdir()
    if files:
        tifffile.imwrite(folder / "seeds/plain.tif", GREY)
    else:
        write_seeds(folder / "seeds")
    for file in files:
        shutil.copyfile(file, folder / "seeds" / Path(file).name)
    seeds, outcomes, number = sorted((folder / "seeds").iterdir()), Counter(), first
    while number < first + count:
        call = f"work(Path({str(folder)!r}), {number}, {first + count})"
        with (folder / "printed").open("w+", errors="replace") as printed:
            command = [sys.executable, "-c", f"from tests.images.mutations import Path, work; {call}"]
            done = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=printed, text=True, cwd=Path(__file__).parents[2]
            )
            printed.seek(0)
            ending = [f"status {done.returncode}: {printed.read()[-300:]!r}"] if done.returncode else []
        for outcome in done.stdout.splitlines() + ending:
            if outcome not in FINE:
                outcome = f"case {number} ({seeds[number % len(seeds)].name}): {outcome}"
                print(outcome, flush=True)
            outcomes[outcome] += 1
            number += 1
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        counts = campaign(Path(scratch), *map(int, sys.argv[1:3]), files=sys.argv[3:])
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in FINE), f"of {counts.total()}")
    sys.exit(not set(counts) <= set(FINE))
