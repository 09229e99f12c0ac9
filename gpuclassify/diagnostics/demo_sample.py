"""Saves the synthetic sample that `gpuclassify demo` classifies."""

from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from gpuclassify.diagnostics.synthetic import nerve_section
from gpuclassify.errors import OutputError
from gpuclassify.storage.atomic import Temporary

DESCRIPTION = "Synthetic: drawn by gpuclassify demo. It shows no real specimen."


def save_sample(folder: Path) -> tuple[Path, Path]:
    """The paths of the image and of its true labels. Those of an earlier demo are kept, and no file is replaced."""
    paths = folder / "images/synthetic.png", folder / "labels/synthetic.png"
    for path, pixels in zip(paths, nerve_section(), strict=True):
        try:
            if not path.exists():
                _save(path, pixels)
            elif not _is_sample(path):
                raise OutputError(path, "it exists and is not the demo's sample; give the demo another folder")
        except OSError as error:
            raise OutputError(path, f"cannot write it ({error.strerror}); give the demo another folder") from None
    return paths


def _is_sample(path: Path) -> bool:
    with path.open("rb") as file:
        return DESCRIPTION.encode() in file.read(1024)


def _save(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = PngInfo()
    text.add_text("Description", DESCRIPTION)
    with Temporary(path) as temporary:
        Image.fromarray(pixels).save(temporary.path, "PNG", pnginfo=text)
        temporary.commit()
