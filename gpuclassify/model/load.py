"""Opens a model of any supported format, or a bundled model by name."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuclassify.errors import ModelError, printable
from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.formats.detect import Container, detect
from gpuclassify.model.formats.hints import Hints
from gpuclassify.model.network import Model

NATIVE = "gpuclassify HDF5"
RHOANA = "Rhoana HDF5"
MAX_MESSAGE_LENGTH = 600


def bundled_models() -> dict[str, Path]:
    """The models that come with the package, by name."""
    package = Path(__file__).parents[1]
    folder = package / "bundled" if (package / "bundled").is_dir() else package.parent / "models"
    return {path.stem: path for path in sorted(folder.glob("*.h5"))}


def locate(name: str | os.PathLike[str]) -> Path:
    """The file or folder that a MODEL argument stands for. A file of that name wins over a bundled model."""
    path = Path(name)
    bundled = bundled_models()
    with reading(name):
        if path.is_file():
            return path
        if os.fspath(name) in bundled:
            return bundled[os.fspath(name)]
        if path.is_dir():
            return path
        if path.exists():
            raise InvalidModel("it is a pipe or device, not a model file")
    if os.fspath(name).startswith("hf:"):
        command = f"gpuclassify convert {shlex.quote(os.fspath(name))} OUT.h5"
        raise ModelError(name, f"only convert downloads models. Run: {command}")
    raise ModelError(name, f"no such file, and no such bundled model (there is: {', '.join(bundled) or 'none'})")


def load_model(name: str | os.PathLike[str], head: int | str | None = None) -> Model:
    """Read a model's file or folder, or a bundled model by name. `head` chooses among several outputs."""
    return read_model(name, Hints(head=None if head is None else str(head)))[0]


def read_model(name: str | os.PathLike[str], hints: Hints, run_code: bool = False) -> tuple[Model, str]:
    """A model and the name of its format. `run_code` lets a bioimage.io package's code run, if it has no ONNX."""
    path = locate(name)
    with reading(name):
        model, source_format = _read(path, hints, run_code)
        model.check_limits()
        _check_hints(hints, model, source_format)
    return model, source_format


def _check_hints(hints: Hints, model: Model, source_format: str) -> None:
    """Refuse a hint that the reader had no use for."""
    window = model.footprint.min_input[1:]
    is_2d_patch_model = model.footprint.tiling == "windows" and model.footprint.axes == 2
    if is_2d_patch_model and hints.window not in (None, window):
        raise InvalidModel("it stores a window of {} x {}, which --window cannot change".format(*window))
    if hints.head is not None and source_format not in (Container.ONNX.value, Container.BIOIMAGEIO.value):
        raise InvalidModel(f"--head chooses among several outputs, and the format {source_format} has one")
    if hints.old_flatten and source_format not in (RHOANA, Container.PICKLE.value, Container.ZIP.value):
        raise InvalidModel(f"--old-flatten is for models that pylearn2 trained, not for the format {source_format}")


@contextmanager
def reading(name: str | os.PathLike[str]) -> Iterator[None]:
    """Turn what goes wrong with a model into an error that names it."""
    try:
        yield
    except InvalidModel as error:
        # A library's complaint may quote any amount of the file.
        raise ModelError(name, printable(str(error)[:MAX_MESSAGE_LENGTH])) from None
    except MemoryError:
        raise ModelError(name, "there is not enough memory to read it") from None
    except OSError as error:
        raise ModelError(name, f"cannot read it ({error.strerror or error})") from None


def _read(path: Path, hints: Hints, run_code: bool) -> tuple[Model, str]:
    """Call the format's reader. Each is imported only when it is needed, since its libraries are slow to import."""
    container = detect(path)
    if container in (Container.HUB, Container.TORCHSCRIPT, Container.EXPORTED_PROGRAM):
        export = f"it to ONNX once with: gpuclassify convert {shlex.quote(str(path))} OUT.h5"
        if container is Container.HUB:
            raise InvalidModel(f"it is a {container.value}. Export {export}")
        raise InvalidModel(f"it is code ({container.value}). If you trust it, export {export} --run-code")
    if container is Container.NNUNET:
        from gpuclassify.model.formats.nnunet import folder

        return folder.read(path), container.value
    if container is Container.BIOIMAGEIO:
        from gpuclassify.model.formats.bioimageio import read as package

        return package.read(path, run_code, hints.head), container.value
    if container is Container.CELLPOSE:
        from gpuclassify.model.formats import cellpose

        return cellpose.read(path), container.value
    if container is Container.STARDIST:
        from gpuclassify.model.formats import stardist

        return stardist.read(path), container.value
    budget = limits.Budget(path.stat().st_size)
    if container is Container.HDF5:
        return _read_hdf5(path, budget, hints)
    if container is Container.ONNX:
        from gpuclassify.model.onnx import read as onnx

        return onnx.read(path, hints.window, hints.as_graph, hints.head), container.value
    from gpuclassify.model.formats.pylearn2.files import read_pickle, read_zip

    reader = read_zip if container is Container.ZIP else read_pickle
    return reader(path, budget, hints), container.value


def _read_hdf5(path: Path, budget: limits.Budget, hints: Hints) -> tuple[Model, str]:
    from gpuclassify.model.formats import native  # h5py is slow to import.
    from gpuclassify.model.formats.containers import hdf5, keras
    from gpuclassify.model.formats.pylearn2 import rhoana

    with hdf5.open_hdf5(path, budget) as file:
        if native.VERSION_DATASET in file:
            return native.read(file), NATIVE
        if "nets" in file or "layer0" in file:
            return rhoana.read(file, hints), RHOANA
        if keras.is_keras(file):
            raise InvalidModel(
                "it is a Keras file; export the model with model.export(path, format='onnx'). "
                "Of a StarDist model, give the folder that also holds config.json"
            )
    raise InvalidModel("it is an HDF5 file, but holds no model; if it is an image, check the order of the arguments")
