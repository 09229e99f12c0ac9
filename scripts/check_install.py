"""Check that gpuclassify works once installed, away from the checkout.

    python scripts/check_install.py

It installs a wheel built from the working tree, then the last commit from a local git URL, into a new environment
with the core dependencies alone. Each must hold every file of the package and classify a folder with sem-myelin.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LEAST_ACCURACY = 0.85
"""On the synthetic sample, which is easier than real tissue."""


def run(folder: Path, *command: object) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    parts = [str(part) for part in command]
    result = subprocess.run(parts, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Failed: {' '.join(parts)}\n{result.stdout}{result.stderr}")
    return result.stdout


def check_files(package: Path) -> None:
    """Kernels and models are data, which packaging leaves out without a word."""
    for name in run(ROOT, "git", "ls-tree", "-rz", "--name-only", "HEAD", "gpuclassify", "models").split("\0")[:-1]:
        top, _, rest = name.partition("/")
        if (ROOT / name).exists() and not (package / ("bundled" if top == "models" else "") / rest).is_file():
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
    if not scores["accuracy"] >= LEAST_ACCURACY:
        sys.exit(f"sem-myelin is right on only {scores['accuracy']:.1%} of the synthetic sample")
    return scores["accuracy"]


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="gpuclassify-install-") as name:
        folder = Path(name).resolve()
        venv.create(folder / "venv", symlinks=os.name != "nt")
        programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        pip = sys.executable, "-m", "pip", "--python", folder / "venv"
        run(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
        sources = {"wheel": next(folder.glob("dist/*.whl")), "git URL": f"git+{ROOT.as_uri()}"}
        for kind, source in sources.items():
            run(folder, *pip, "install", "--no-compile", source)
            print(f"Installed from a {kind}: {check(programs, folder / kind):.1%} of the synthetic sample is right")
            run(folder, *pip, "uninstall", "--yes", "gpuclassify")


if __name__ == "__main__":
    main()
