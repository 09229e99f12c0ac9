"""Rewrites a model in our own format, with what its source does not store."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from gpuclassify import __version__
from gpuclassify.errors import ModelError, OutputError, UsageError
from gpuclassify.model import limits, native
from gpuclassify.model.chain import Hints
from gpuclassify.model.layers import InvalidModel
from gpuclassify.model.load import NATIVE, locate, read_model
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization


def convert(
    name: str,
    output: Path,
    hints: Hints,
    class_names: tuple[str, ...] | None,
    normalization: Normalization | None,
    overwrite: bool,
) -> Model:
    """Write the model to `output`. Class names and normalisation that are None stay as the source has them."""
    source = locate(name)
    _check_output(source, output, overwrite)
    model, source_format = read_model(name, hints)
    provenance = dict(model.provenance)
    if source_format != NATIVE:
        provenance |= _origin(source, source_format, hints)
    model = replace(model, normalization=normalization or model.normalization, provenance=provenance)
    if class_names is not None:
        try:
            limits.check_class_names(class_names)
            model = replace(model, class_names=class_names)
        except InvalidModel as error:
            raise UsageError(f"--class-names: {error}") from None
    try:
        native.write(model, output)
    except InvalidModel as error:
        raise ModelError(name, str(error)) from None
    return model


def _check_output(source: Path, output: Path, overwrite: bool) -> None:
    if output.suffix.lower() not in (".h5", ".hdf5"):
        raise UsageError(f"convert writes HDF5, so the name {str(output)!r} should end in .h5")
    try:
        if not os.path.lexists(output):
            return
        if output.exists() and output.samefile(source):
            raise OutputError(output, "it is the model being converted; choose another name")
    except OSError as error:
        raise OutputError(output, f"cannot write the model ({error.strerror})") from None
    if not overwrite:
        raise OutputError(output, "it exists; give --overwrite to replace it")


def _origin(source: Path, source_format: str, hints: Hints) -> dict[str, str]:
    with source.open("rb") as stream:
        checksum = hashlib.file_digest(stream, "sha256").hexdigest()
    origin = {
        "source_file": source.name,
        "source_format": source_format,
        "source_sha256": checksum,
        "converted_by": f"gpuclassify {__version__}",
    }
    return origin | ({"flatten_order": "pylearn2 before 25 June 2013"} if hints.old_flatten else {})
