"""Opens a model file of any supported format, or a bundled model by name."""

import os
from pathlib import Path

from gpuclassify.errors import ModelError, printable
from gpuclassify.model import limits
from gpuclassify.model.adaptation import AnyModel
from gpuclassify.model.chain import Hints
from gpuclassify.model.detect import Container, detect
from gpuclassify.model.layers import InvalidModel
from gpuclassify.model.network import Model

NATIVE, RHOANA = "gpuclassify HDF5", "Rhoana HDF5"
MAX_MESSAGE = 600


def bundled_models() -> dict[str, Path]:
    """The models that come with the package, by name."""
    package = Path(__file__).parents[1]
    folder = package / "bundled" if (package / "bundled").is_dir() else package.parent / "models"
    return {path.stem: path for path in sorted(folder.glob("*.h5"))}


def locate(name: str | os.PathLike[str]) -> Path:
    """The file that a MODEL argument stands for. A file of that name wins over a bundled model."""
    path, bundled = Path(name), bundled_models()
    try:
        if path.is_file():
            return path
        if os.fspath(name) in bundled:
            return bundled[os.fspath(name)]
        if path.exists():
            raise ModelError(name, f"it is {'a folder' if path.is_dir() else 'a pipe or device'}, not a model file")
    except OSError as error:
        raise ModelError(name, f"cannot read it ({error.strerror})") from None
    raise ModelError(name, f"no such file, and no such bundled model (there is: {', '.join(bundled) or 'none'})")


def load_model(name: str | os.PathLike[str]) -> AnyModel:
    """Read a model file, or a bundled model by name."""
    return read_model(name, Hints())[0]


def read_model(name: str | os.PathLike[str], hints: Hints) -> tuple[AnyModel, str]:
    """A model and the name of its file's format."""
    path = locate(name)
    try:
        model, source = _read(path, hints)
        limits.check_model(model)
        if isinstance(model, Model) and hints.window not in (None, model.window):
            raise InvalidModel("it stores a window of {} x {}, which --window cannot change".format(*model.window))
        if hints.old_flatten and source in (NATIVE, Container.ONNX.value):
            raise InvalidModel(f"--old-flatten is for models that pylearn2 trained, not for {source} files")
    except InvalidModel as error:
        # A library's complaint may quote any amount of the file.
        raise ModelError(name, printable(str(error)[:MAX_MESSAGE])) from None
    except MemoryError:
        raise ModelError(name, "there is not enough memory to read it") from None
    except OSError as error:
        raise ModelError(name, f"cannot read it ({error.strerror or error})") from None
    return model, source


def _read(path: Path, hints: Hints) -> tuple[AnyModel, str]:
    container = detect(path)
    budget = limits.Budget(path.stat().st_size)
    if container is Container.HDF5:
        return _read_hdf5(path, budget, hints)
    if container is Container.ONNX:
        from gpuclassify.model import onnx

        return onnx.read(path, hints.window), container.value
    from gpuclassify.model.pylearn2.files import read_pickle, read_zip

    reader = read_zip if container is Container.ZIP else read_pickle
    return reader(path, budget, hints), container.value


def _read_hdf5(path: Path, budget: limits.Budget, hints: Hints) -> tuple[AnyModel, str]:
    from gpuclassify.model import hdf5, native, rhoana  # h5py is slow to import.

    with hdf5.open_hdf5(path, budget) as file:
        if native.VERSION_DATASET in file:
            return native.read(file), NATIVE
        if "nets" in file or "layer0" in file:
            return rhoana.read(file, hints), RHOANA
        if "model_weights" in file or "vars" in file:
            raise InvalidModel("it is a Keras file; export the model with model.export(path, format='onnx')")
    raise InvalidModel("it is an HDF5 file, but holds no model; if it is an image, check the order of the arguments")
