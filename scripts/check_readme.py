"""Run the README's `sh` blocks, in order and in one shell, on a copy of the working tree."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    blocks = re.findall(r"^```sh\n(.*?)^```$", (ROOT / "README.md").read_text(encoding="utf-8"), re.M | re.S)
    if not blocks:
        sys.exit("The README shows no commands")
    listing = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    data = Path(os.environ.get("GPUCLASSIFY_TEST_DATA", ROOT.parent / "shared/data")).resolve()
    with tempfile.TemporaryDirectory(prefix="gpuclassify-readme-") as folder:
        for name in map(os.fsdecode, listing.split(b"\0")[:-1]):
            if (ROOT / name).is_file():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, Path(folder, name))
        environment = {**os.environ, "GPUCLASSIFY_TEST_DATA": str(data)}
        return subprocess.call(["bash", "-ev", "-c", "".join(blocks)], cwd=folder, env=environment)


if __name__ == "__main__":
    sys.exit(main())
