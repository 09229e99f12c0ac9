"""The two containers of a pylearn2 model: a bare pickle, and the zip of `theano.misc.pkl_utils.dump`."""

import io
import warnings
import zipfile
import zlib
from functools import partial
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from gpuclassify.model import limits
from gpuclassify.model.chain import Hints
from gpuclassify.model.layers import InvalidModel
from gpuclassify.model.network import Model
from gpuclassify.model.pylearn2.mlp import build
from gpuclassify.model.pylearn2.objects import Instance, StoredArray, array_from_bytes
from gpuclassify.model.pylearn2.unpickle import unpickle
from gpuclassify.model.wording import quote

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError, ValueError)
NPY_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def read_pickle(path: Path, budget: limits.Budget, hints: Hints) -> Model:
    return build(Instance(unpickle(path.read_bytes(), budget), budget), hints)


def read_zip(path: Path, budget: limits.Budget, hints: Hints) -> Model:
    try:
        archive = zipfile.ZipFile(path)
    except ZIP_ERRORS as error:
        raise InvalidModel(f"the zip file is truncated or damaged ({error})") from None
    with archive:
        _require_theano(archive.namelist())
        pickle = _member(archive, "pkl", budget)
        root = unpickle(pickle, budget, lambda key: StoredArray(partial(_array, archive, key, budget)))
        return build(Instance(root, budget), hints)


def _require_theano(members: list[str]) -> None:
    if "pkl" in members:
        return
    if any(name.endswith("/data.pkl") for name in members):
        raise InvalidModel("it is a PyTorch checkpoint; export the network with torch.onnx.export")
    if "model.weights.h5" in members:
        raise InvalidModel("it is a Keras model; export it with model.export(path, format='onnx')")
    raise InvalidModel("it is a zip file, but not a Theano dump, which has a member 'pkl'")


def _member(archive: zipfile.ZipFile, name: str, budget: limits.Budget) -> bytes:
    what = f"the member {quote(name)}"
    try:
        info = archive.getinfo(name)
    except KeyError:
        raise InvalidModel(f"{what} is missing") from None
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # `zipfile` unpacks others unbounded.
        raise InvalidModel(f"{what} has a compression other than deflate")
    budget.spend(info.file_size, what)
    try:
        with archive.open(info) as stream:
            return stream.read(info.file_size + 1)  # Reaching the end makes it compare the checksum.
    except ZIP_ERRORS as error:
        raise InvalidModel(f"{what} is damaged ({error})") from None


def _array(archive: zipfile.ZipFile, key: str, budget: limits.Budget) -> np.ndarray:
    kind, _, name = key.partition(".")
    if kind not in ("ndarray", "cuda_ndarray", "gpuarray"):
        raise InvalidModel(f"stored objects of the kind {quote(kind)} are not supported")
    stream = io.BytesIO(content := _member(archive, name, budget))
    if kind == "gpuarray":  # The name of the GPU's context comes first.
        stream.seek(max(content.find(npy.MAGIC_PREFIX), 0))
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy remarks on headers from Python 2.
            shape, fortran, dtype = NPY_HEADERS[npy.read_magic(stream)](stream)
    except (ValueError, LookupError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError):
        raise InvalidModel(f"the member {quote(name)} is not a NumPy array") from None
    return array_from_bytes(stream.read(), dtype, shape, fortran, f"the member {quote(name)}", budget)
