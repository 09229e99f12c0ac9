"""Rewrites a model in our own format, with what its source does not store."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gpuclassify import __version__
from gpuclassify.errors import UsageError
from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.footprint import with_window
from gpuclassify.model.formats import native
from gpuclassify.model.formats.detect import Container, detect
from gpuclassify.model.formats.hints import Hints
from gpuclassify.model.formats.hub import download, folder, programs
from gpuclassify.model.load import NATIVE, locate, read_model, reading
from gpuclassify.model.network import UNKNOWN_SCALING, Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.storage.outputs import check_outputs, output_folder


@dataclass(frozen=True)
class Changes:
    """The options of `convert`. What is None stays as the source has it."""

    window: tuple[int, ...] | None = None
    class_names: tuple[str, ...] | None = None
    normalization: Normalization | None = None
    activation: str | None = None
    pixel_size: tuple[float | None, ...] | None = None
    """The pixel size along z, y and x."""
    old_flatten: bool = False
    head: str | None = None

    @property
    def hints(self) -> Hints:
        """What a reader of chains needs to be told."""
        sides = self.window
        window = (sides[0], sides[-1]) if sides and len(sides) < 3 else None
        return Hints(window, self.old_flatten, as_graph=self.activation in ("none", "sigmoid"), head=self.head)


def convert(
    name: str, output: Path, changes: Changes, overwrite: bool, run_code: bool, check: Callable[[Model, str], None]
) -> Model:
    """Write the model to `output`. `check` is first given the model as it was read, and the name of its format."""
    if output.suffix.lower() not in (".h5", ".hdf5"):
        raise UsageError(f"convert writes HDF5, so the name {str(output)!r} should end in .h5")
    source = _find(name, output, overwrite)

    with output_folder(output.parent):
        model, source_format = _read(name, source, changes, run_code)
        if source_format == Container.TORCHSCRIPT.value:  # The export has used the window.
            changes = replace(changes, window=None)
        origin = {} if source_format == NATIVE else _origin(name, source, source_format, changes.hints)
        with reading(name):
            changed = _apply_changes(replace(model, provenance={**model.provenance, **origin}), changes)
            check(model, source_format)
            native.write(changed, output)
    return changed


def _find(name: str, output: Path, overwrite: bool) -> Path:
    """The file or folder of the model, once it is known that writing the output loses nothing."""
    if name.startswith(download.PREFIX):
        check_outputs([output], [], overwrite)  # Before a download that may be long.
        with reading(name):
            source = download.download(name)
    else:
        source = locate(name)
    check_outputs([output], [source], overwrite)
    return source


def _read(name: str, source: Path, changes: Changes, run_code: bool) -> tuple[Model, str]:
    """As `read_model`, and also the formats that PyTorch has to export."""
    with reading(name):
        container = detect(source)
        is_program = container in (Container.TORCHSCRIPT, Container.EXPORTED_PROGRAM)
        if not (container is Container.HUB or (is_program and run_code)):
            return read_model(name, changes.hints, run_code)
        if changes.old_flatten:
            raise InvalidModel(f"--old-flatten is for models that pylearn2 trained, not for a {container.value}")
        if changes.head is not None and not is_program:
            raise InvalidModel(f"--head chooses among several outputs, and a {container.value} gives one")

        if container is Container.HUB:
            model = folder.read(source, changes.hints.window)
        elif container is Container.TORCHSCRIPT:
            model = programs.read_torchscript(source, changes.window, changes.hints)
        else:
            model = programs.read_program(source, changes.hints)
        model.check_limits()
    return model, container.value


def _apply_changes(model: Model, changes: Changes) -> Model:
    is_3d = model.footprint.axes == 3
    sides = changes.window
    if sides and len(sides) not in (1, model.footprint.axes):
        advice = "3-D, so give N or ZxYxX" if is_3d else "2-D, so give N or YxX"
        raise UsageError(f"--window: the model is {advice}")

    if changes.normalization:
        normalization = changes.normalization.for_model(model.channels, is_3d)
        provenance = {key: value for key, value in model.provenance.items() if key != UNKNOWN_SCALING}
        model = replace(model, normalization=normalization, provenance=provenance)
    if changes.pixel_size:
        depth, rows, cols = changes.pixel_size
        if depth and not is_3d:
            raise UsageError("--pixel-size: the model is 2-D, so give N or YxX")
        model = replace(model, pixel_size=(depth, rows, cols))

    if sides:
        z, y, x = (sides * 3)[-3:]  # One number stands for every side.
        window = (z if is_3d else 1, y, x)
        model = replace(model, footprint=with_window(model.footprint, window))

    model = _with_activation(model, changes.activation)
    return _with_class_names(model, changes.class_names)


def _with_activation(model: Model, activation: str | None) -> Model:
    if activation in (None, model.head.ending):
        return model
    if model.decoder:
        raise UsageError("--activation: this model's objects are found in the probabilities that it gives now")
    if model.head.is_fixed:
        raise UsageError("--activation: a patch classifier of this kind always ends in softmax")
    if (activation, model.head.scores) == ("softmax", 1):
        raise UsageError("--activation: the softmax of one channel is always 1; give sigmoid or none")
    model = model.with_head(ending=activation, region_labels=())
    names = model.class_names[-model.classes :]  # One sigmoid has a name for 1 - p too.
    return replace(model, class_names=names if len(names) == model.classes else (), threshold=None)


def _with_class_names(model: Model, names: tuple[str, ...] | None) -> Model:
    if names is None:
        return model
    try:
        limits.check_class_names(names)
    except InvalidModel as error:
        raise UsageError(f"--class-names: {error}") from None
    if len(names) != model.classes:
        raise UsageError(f"--class-names: {len(names)} class names for {model.classes} classes")
    return replace(model, class_names=names)


def _origin(name: str, source: Path, source_format: str, hints: Hints) -> dict[str, str]:
    """The provenance that says which file the model was converted from, and how."""
    origin = {"source_file": source.absolute().name, "source_format": source_format}
    if name.startswith(download.PREFIX):
        origin["source_file"] = name
        origin["source_revision"] = source.name  # The hub's cache names a folder after its commit.
    if source.is_file():
        with source.open("rb") as stream:
            origin["source_sha256"] = hashlib.file_digest(stream, "sha256").hexdigest()
    origin["converted_by"] = f"gpuclassify {__version__}"
    if hints.head is not None:
        origin["head"] = hints.head
    if hints.old_flatten:
        origin["flatten_order"] = "pylearn2 before 25 June 2013"
    return origin
