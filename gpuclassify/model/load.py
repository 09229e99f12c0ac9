"""Opens a model file of any supported format."""

import os

from gpuclassify.errors import ModelError
from gpuclassify.model import rhoana
from gpuclassify.model.layers import InvalidModel
from gpuclassify.model.network import Model


def load_model(name: str | os.PathLike[str]) -> Model:
    """Read a model file, or a bundled model by name."""
    import h5py

    try:
        with h5py.File(name, "r", locking=False) as file:
            return rhoana.read(file)
    except (InvalidModel, OSError, KeyError) as error:
        raise ModelError(name, str(error)) from None
