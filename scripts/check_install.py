"""Check that gpuclassify works once installed, away from the checkout.

    python scripts/check_install.py

It installs a wheel built from the working tree, with no index, as `offline.py` does on a node without a network.
Then it installs the last commit from a local git URL. Both have the core dependencies alone, and each must hold every
file of the package and classify a folder with sem-myelin.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MIN_ACCURACY = 0.85
"""What sem-myelin must reach on the synthetic sample, which is easier than real tissue."""


def run(folder: Path, *command: object) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    parts = [str(part) for part in command]
    result = subprocess.run(parts, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Failed: {' '.join(parts)}\n{result.stdout}{result.stderr}")
    return result.stdout


def check_files(package: Path) -> None:
    """Kernels, models and samples are data, which packaging leaves out without a word."""
    listing = run(ROOT, "git", "ls-tree", "-rz", "--name-only", "HEAD", "gpuclassify", "models")
    for name in listing.split("\0")[:-1]:
        top, _, rest = name.partition("/")
        installed = package / "bundled" / rest if top == "models" else package / rest
        if (ROOT / name).exists() and not installed.is_file():
            sys.exit(f"{name} was not installed")


def check(programs: Path, folder: Path) -> float:
    """The accuracy that the installed program reaches on its own sample."""
    folder.mkdir()
    program = programs / "gpuclassify"
    package = Path(run(folder, programs / "python", "-c", "import gpuclassify; print(*gpuclassify.__path__)").strip())
    if not package.resolve().is_relative_to(programs.parent):
        sys.exit(f"Python found {package}, not the installed package")
    check_files(package)
    run(folder, program, "demo", "demo")
    run(folder, program, "classify", "demo/images", "out", "sem-myelin")
    if not (folder / "out/synthetic_classified.tif").is_file():
        sys.exit("classify wrote no result")
    scores = json.loads(run(folder, program, "evaluate", "demo/images", "demo/labels", "sem-myelin", "--json"))
    if not scores["accuracy"] >= MIN_ACCURACY:
        sys.exit(f"sem-myelin is right on only {scores['accuracy']:.1%} of the synthetic sample")
    return scores["accuracy"]


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="gpuclassify-install-") as name:
        folder = Path(name).resolve()
        programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        pip = sys.executable, "-m", "pip", "--python", folder / "venv"
        run(folder, sys.executable, ROOT / "scripts/offline.py", "pack", "packed")
        (folder / "packed").rename(folder / "carried")
        installations = {
            "wheel": (sys.executable, "carried/offline.py", "install", "venv"),
            "git URL": (*pip, "install", "--no-compile", f"git+{ROOT.as_uri()}"),
        }
        for kind, command in installations.items():
            run(folder, *command)
            print(f"Installed from a {kind}: {check(programs, folder / kind):.1%} of the synthetic sample is right")
            run(folder, *pip, "uninstall", "--yes", "gpuclassify")


if __name__ == "__main__":
    main()
