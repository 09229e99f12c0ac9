"""Opens a model file of any supported format, or a bundled model by name."""

import os
from pathlib import Path

from gpuclassify.errors import ModelError
from gpuclassify.model import limits
from gpuclassify.model.layers import InvalidModel
from gpuclassify.model.network import Model


def bundled_models() -> dict[str, Path]:
    """The models that come with the package, by name."""
    package = Path(__file__).parents[1]
    folder = package / "bundled" if (package / "bundled").is_dir() else package.parent / "models"
    return {path.stem: path for path in sorted(folder.glob("*.h5"))}


def load_model(name: str | os.PathLike[str]) -> Model:
    """Read a model file, or a bundled model by name."""
    from gpuclassify.model import hdf5, native, rhoana

    path = Path(name) if Path(name).is_file() else bundled_models().get(os.fspath(name), Path(name))
    try:
        with path.open("rb") as stream:
            start = stream.read(4)
        if start == b"\x89HDF":
            with hdf5.open_hdf5(path, limits.Budget(path.stat().st_size)) as file:
                model = native.read(file) if native.VERSION_DATASET in file else rhoana.read(file._file)
        else:
            from gpuclassify.model import onnx

            model = onnx.read(path)
        limits.check_model(model)
    except (InvalidModel, OSError) as error:
        raise ModelError(name, str(error)) from None
    return model
