"""What this machine can run. Each finding is a subject and a sentence."""

import platform
from collections.abc import Iterator
from importlib import metadata

import numpy as np

from gpuclassify import __version__
from gpuclassify.diagnostics.accuracy import engine_errors, sample
from gpuclassify.engines.cpu.machine import usable_cores
from gpuclassify.engines.cuda.choose import architecture_of, make_engine
from gpuclassify.errors import DeviceError, install_command
from gpuclassify.gpu import cache
from gpuclassify.gpu.cards import Card, cuda_version, find_cards
from gpuclassify.gpu.nvcc import nvcc_version
from gpuclassify.gpu.open import DRIVERS, open_driver, remedy
from gpuclassify.kernels.architecture import Unsupported
from gpuclassify.model.chain import chain_model
from gpuclassify.model.layers import ConvLayer, SoftmaxLayer

Finding = tuple[str, str]
DISTRIBUTIONS = {"cupy": ("cupy-cuda13x", "cupy-cuda12x", "cupy"), "pycuda": ("pycuda",)}
EXTRAS = {
    "bioimageio": ("bioimage.io packages", "bioimageio.spec"),
    "mrc": ("MRC images", "mrcfile"),
    "zarr": ("Zarr", "tensorstore"),
    "czi": ("CZI images", "pylibCZIrw"),
    "lif": ("LIF images", "liffile"),
    "nd2": ("ND2 images", "nd2"),
    "dm": ("DM3 and DM4 images", "ncempy"),
    "nifti": ("NIfTI images", "nibabel"),
    "itk": ("NRRD and MetaImage images", "SimpleITK"),
    "slides": ("Slides that need OpenSlide", "openslide-python"),
    "train": ("Training", "torch"),
    "hub": ("Hugging Face models", "transformers"),
    "dask": ("Dask clusters", "distributed"),
    "plot": ("Plots of bench", "matplotlib"),
}


def _installed(*names: str) -> str | None:
    """The name and version of the first of these distributions that is installed."""
    for name in names:
        try:
            return f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue
    return None


def _engines(card: Card) -> str:
    try:
        return f"all engines, with {architecture_of(card).instructions}"
    except Unsupported:
        return "the sgemm engine, and graph without tensor cores"


def _try_driver(card: Card, name: str) -> str:
    """Whether a driver works, as a sentence. The trial compiles, launches and calls cuBLAS."""
    conv = ConvLayer(np.linspace(-1, 1, 18).reshape(2, 1, 3, 3), np.zeros(2))
    model = chain_model((conv, SoftmaxLayer()), (3, 3))
    tile = sample(model, (1, 16, 16))
    try:
        driver = open_driver(card, name)
    except DeviceError as error:
        return f"unusable: {error}"
    try:
        with make_engine(model, driver, "sgemm", "fp32") as engine:
            errors = engine_errors(engine, tile)
    except DeviceError as error:
        return f"unusable: {' '.join(str(error).split())}. Run: {remedy(name, card)}"

    versions = ", ".join(f"{part} {version}" for part, version in driver.versions.items())
    if errors and errors.worst <= model.body.error_bounds["fp32"]:
        return f"works ({versions})"
    return f"gives wrong results ({versions})"


def _gpus() -> Iterator[Finding]:
    try:
        cards = find_cards()
    except DeviceError as error:
        yield "GPU", f"none can be used: {error}"
        yield (
            "",
            "Work runs on the CPU. If this machine has an NVIDIA GPU, install its driver until nvidia-smi lists it",
        )
        for name in DRIVERS:
            yield name, _installed(*DISTRIBUTIONS[name]) or f"not installed. For a GPU, run: {remedy(name, None)}"
        return
    yield "NVIDIA driver", "runs CUDA up to {}.{}".format(*cuda_version())
    for card in cards:
        yield f"cuda:{card.index}", f"{card.name}, compute capability {card.capability / 10}: {_engines(card)}"
        for name in DRIVERS:
            yield f"  {name}", _try_driver(card, name)


def diagnose() -> Iterator[Finding]:
    yield "gpuclassify", f"{__version__}, on Python {platform.python_version()} and NumPy {np.__version__}"
    yield "CPU", f"{usable_cores()} usable cores"
    yield from _gpus()
    try:
        yield "nvcc", nvcc_version()
    except DeviceError as error:
        yield "nvcc", f"{error}. Only the pycuda driver needs it"
    yield "Compile cache", str(next(cache.folders(), "none: set GPUCLASSIFY_CACHE to a folder"))
    for extra, (purpose, package) in EXTRAS.items():
        yield purpose, _installed(package) or f"not installed. Run: {install_command(extra)}"
