"""The table's options as typed keywords, for editors and type checkers. None stands for the default."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, get_args

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

Name: TypeAlias = str | os.PathLike[str]
Size: TypeAlias = int | str | Sequence[int] | np.ndarray
Numbers: TypeAlias = Sequence[float] | np.ndarray
Listed: TypeAlias = int | str | Sequence[int | str] | np.ndarray


class ClassifierOptions(TypedDict, total=False):
    """Where the network runs and how it sees the image."""

    device: str | None
    engine: Literal["auto", "sgemm", "fused", "dense", "graph", "onnxruntime"] | None
    precision: Literal["auto", "fp16", "fp32"] | None
    driver: Literal["auto", "pycuda", "cupy"] | None
    normalize: str | Numbers | None
    normalize_over: Literal["plane", "volume", "mask"] | None
    pixel_size: float | Name | Numbers | None
    rescale: float | str | Numbers | None
    border: Literal["mirror", "valid"] | None
    symmetries: Literal[1, 4, 8, "flips"] | None
    stride: int | None
    activation: Literal["auto", "softmax", "sigmoid", "none"] | None
    window: Size | None
    overlap: float | None
    folds: Listed | None
    tile: Size | None


class ClassifyOptions(ClassifierOptions, total=False):
    """All of the table."""

    classes: Listed | None
    dtype: Literal["uint8", "uint16", "float32"] | type[np.uint8 | np.uint16 | np.float32] | np.dtype | None
    labels: bool | None
    threshold: float | None
    top_k: int | None
    sample: int | None
    overlay: bool | None
    no_probabilities: bool | None
    format: Literal["tif", "png", "h5", "zarr", "ome-tiff", "mrc"] | None
    name: str | None
    overwrite: bool | None
    report: Name | None
    compress: bool | None
    chunks: Size | None
    zarr_version: Literal[2, 3] | None
    recursive: bool | None
    stack: bool | None
    dataset: str | None
    series: int | None
    channel: Listed | None
    axes: str | None
    invert: bool | None
    region: str | None
    mask: Name | None
    mask_dataset: str | None
    workers: int | Literal["auto"] | None
    memory: float | None
    shard: str | None
    dask: Name | None


def spelt_out(function: F) -> F:
    """Lists the keywords of `**options` in its signature, which is where `help` and notebooks look."""
    signature = inspect.signature(function)
    *named, options = signature.parameters.values()
    (keywords,) = get_args(options.annotation)
    for name, kind in keywords.__annotations__.items():
        named.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    vars(function)["__signature__"] = signature.replace(parameters=named)
    return function
