"""Opens a card through the driver that was asked for, or the first that works."""

import importlib

from gpuclassify.errors import DeviceError, install_command
from gpuclassify.gpu.cards import Card, cuda_version, find_cards
from gpuclassify.gpu.driver import Driver
from gpuclassify.gpu.libcuda import library

DRIVERS = ("cupy", "pycuda")
"""In the order that `auto` tries them."""
OLDEST_FOR_CUDA_13 = 75
"""The compute capability of Turing."""


def has_nvidia_driver() -> bool:
    try:
        library()
    except DeviceError:
        return False
    return True


def find_card(device: str) -> Card:
    """The card that `cuda:N` names, or the first."""
    cards = find_cards()
    index = int(device.partition(":")[2] or 0)
    if index >= len(cards):
        raise DeviceError(f"the visible GPUs are {', '.join(f'cuda:{card.index}' for card in cards)}")
    return cards[index]


def remedy(name: str, card: Card | None) -> str:
    """The command that installs a driver. CUDA 13 needs a recent NVIDIA driver, and a card from Turing on."""
    if name == "pycuda":
        return install_command("pycuda")
    is_old = card and (cuda_version() < (13, 0) or card.capability < OLDEST_FOR_CUDA_13)
    return install_command("cuda12" if is_old else "cuda13")


def _check_compiler(driver: Driver, card: Card) -> None:
    """Refuse a compiler that is too new for the card."""
    compiler = driver.versions["nvrtc" if driver.name == "cupy" else "nvcc"]
    major = compiler.partition(".")[0]
    if card.capability < OLDEST_FOR_CUDA_13 and major.isdigit() and int(major) >= 13:
        swap = f"Uninstall cupy-cuda13x, then run: {install_command('cuda12')}"
        advice = swap if driver.name == "cupy" else "Put the nvcc of a CUDA 12 toolkit on PATH"
        raise DeviceError(f"{driver.name} has CUDA {compiler}, which cannot compile for GPUs before Turing. {advice}")


def _open(name: str, card: Card) -> Driver:
    try:
        module = importlib.import_module(f"gpuclassify.gpu.{name}_driver")
        driver: Driver = getattr(module, f"{name.title()}Driver")(card)
    except (ImportError, OSError, RuntimeError) as error:
        cause = next((line for line in str(error).splitlines() if line.strip("= ")), repr(error))
        raise DeviceError(f"{name} cannot be loaded ({cause}). Run: {remedy(name, card)}") from None
    _check_compiler(driver, card)
    with driver.current():
        driver.free_bytes()  # Creates the context, which is where a busy card or an old NVIDIA driver fails.
    return driver


def open_driver(card: Card, wanted: str) -> Driver:
    """The first of the wanted drivers that works. If none does, the `DeviceError` gives each one's cause."""
    problems = []
    for name in DRIVERS if wanted == "auto" else (wanted,):
        try:
            return _open(name, card)
        except DeviceError as error:
            problems.append(str(error))
    raise DeviceError("; ".join(problems))
