"""Set gpuclassify up in .venv, on a machine that has only Python, and run it.

    python3 scripts/start.py demo            classify sample images, on the GPU if there is one
    python3 scripts/start.py test [ARG...]   run the tests, on up to 8 cores
    python3 scripts/start.py COMMAND ...     any other gpuclassify command

The first run downloads packages. Nothing is installed outside .venv, and deleting that folder starts afresh.
"""

# The standard library alone, in syntax that old Pythons can read far enough to say that they are too old.
import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_PYTHON = (3, 11)
OLDEST_FOR_CUDA_13 = (7, 5)
CAPABILITY_ATTRIBUTES = (75, 76)
"""The driver's numbers for a card's major and minor compute capability."""
PARALLEL_TESTS = "--numprocesses logical --maxprocesses 8"
"""More processes would strain the memory of a laptop or a card. A later option, such as `-n 0`, replaces these."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def succeeds(*command: object, quiet: bool = False) -> bool:
    """Its output goes to standard error, so that standard output holds gpuclassify's results alone."""
    output = subprocess.DEVNULL if quiet else sys.stderr
    try:
        return subprocess.call([str(part) for part in command], stdout=output, stderr=output) == 0
    except OSError:
        return False


def recent_python() -> str:
    others = [shutil.which(f"python3.{minor}") for minor in range(OLDEST_PYTHON[1], 20)]
    check = f"import sys; sys.exit(sys.version_info < {OLDEST_PYTHON})"
    for python in [sys.executable, *others]:
        if python and succeeds(python, "-c", check, quiet=True):
            return python
    sys.exit("gpuclassify needs Python {}.{} or later, and this is {}.{}.".format(*OLDEST_PYTHON, *sys.version_info))


def cuda_extra() -> str:
    """The extra that suits the NVIDIA driver and its cards, or an empty string."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return ""

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = ask("cuDriverGetVersion") // 1000
    if version < 12:
        say("The NVIDIA driver is older than CUDA 12, so the GPU cannot be used until it is updated.")
        return ""

    card_count = ask("cuDeviceGetCount") if driver.cuInit(0) == 0 else 0
    for card in range(card_count):
        capability = tuple(ask("cuDeviceGetAttribute", key, card) for key in CAPABILITY_ATTRIBUTES)
        if capability < OLDEST_FOR_CUDA_13:
            return "cuda12"
    return "cuda13" if version >= 13 else "cuda12"


def create(venv: Path, python: Path) -> None:
    if succeeds(python, "-m", "pip", "--version", quiet=True):
        return
    say(f"Creating {venv}")
    if not succeeds(recent_python(), "-m", "venv", venv) or not python.exists():
        sys.exit(f"Cannot create {venv}. If it exists, delete it. On Debian or Ubuntu: sudo apt install python3-venv")


def set_up(venv: Path, extras: "list[str]") -> Path:
    """Install what is missing, and return the environment's Python.

    pip runs only if the extras or pyproject.toml have changed.
    """
    python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = venv / "gpuclassify-installed.txt"
    project = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    installed = set(stamp.read_text().split()) if stamp.exists() and python.exists() else set()
    if installed >= {project, *extras}:
        return python
    create(venv, python)
    for wanted, other in (("cuda12", "cuda13"), ("cuda13", "cuda12")):
        if wanted in extras and other in installed:  # The two builds of CuPy share their files.
            succeeds(python, "-m", "pip", "uninstall", "--yes", f"cupy-{other}x")
            installed.remove(other)
    say(f"Installing gpuclassify[{','.join(extras)}] in {venv}. This happens once, and may take a few minutes.")
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, "--editable", f".[{','.join(extras)}]"], cwd=str(ROOT), stdout=sys.stderr):
        sys.exit("The installation failed: pip's messages are above. The same command tries again.")
    kept = installed if project in installed else installed & {"cuda12", "cuda13"}
    stamp.write_text("\n".join(sorted({project, *extras, *kept})))
    say(f"Installed. The command is {python.with_name('gpuclassify')}")
    return python


def main(arguments: "list[str]") -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if arguments else 2
    testing = arguments[0] == "test"
    extras = ["test" if testing else "formats"]
    cuda = cuda_extra()
    if cuda:
        extras.append(cuda)
    python = str(set_up(ROOT / ".venv", extras))

    if testing:
        os.chdir(ROOT)
        os.environ["PYTEST_ADDOPTS"] = f"{PARALLEL_TESTS} {os.environ.get('PYTEST_ADDOPTS', '')}"
        command = [python, "-m", "pytest", *arguments[1:]]
    else:
        command = [python, "-P", "-m", "gpuclassify", *arguments]
    if os.name != "nt":
        os.execv(python, command)  # Signals then reach gpuclassify itself.
    return subprocess.call(command)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command carries on.")
