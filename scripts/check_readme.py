"""Run the commands of the README and of the walks, in order and in one shell, on a copy of the working tree.

Blocks marked `sh` run as they are. Those marked `python` run in this script's Python, which must have PyTorch and
onnxscript. Blocks marked `bash` need a download or a reader's own files, and are left out.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "docs/walkthrough.md")


def commands_of(page: Path) -> str:
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)
    if not blocks:
        sys.exit(f"{page.name} shows no commands")
    commands = ""
    for language, code in blocks:
        commands += code if language == "sh" else shlex.join([sys.executable, "-c", code]) + "\n"
    return commands


def main() -> int:
    commands = "".join(commands_of(ROOT / name) for name in PAGES)
    listing = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    data = Path(os.environ.get("GPUCLASSIFY_TEST_DATA", ROOT.parent / "shared/data")).resolve()
    with tempfile.TemporaryDirectory(prefix="gpuclassify-readme-") as folder:
        for name in map(os.fsdecode, listing.split(b"\0")[:-1]):
            if (ROOT / name).is_file():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, Path(folder, name))
        environment = {**os.environ, "GPUCLASSIFY_TEST_DATA": str(data)}
        return subprocess.call(["bash", "-ev", "-c", commands], cwd=folder, env=environment)


if __name__ == "__main__":
    sys.exit(main())
