"""A patch classifier: one window in, class probabilities out."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuclassify.box import Halo
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.layers import STORED_FIELDS, Conv, InvalidModel, Layer, Pair, Shape, Softmax
from gpuclassify.model.normalization import Normalization


@dataclass(frozen=True, eq=False)
class Model:
    """A chain of layers that ends in `Softmax`. Making one checks that the shapes chain."""

    layers: tuple[Layer, ...]
    window: Pair
    channels: int = 1
    class_names: tuple[str, ...] = ()
    """Empty if the file stores none."""
    normalization: Normalization | None = None
    """None if the file stores none; `percentile` then holds."""
    provenance: Mapping[str, str] = field(default_factory=dict)
    pixel_size: tuple[float | None, float | None, float | None] = (None, None, None)
    """The micrometres along z, y and x that it works at."""
    pixel_size_range: tuple[float, float] | None = None
    """The micrometres along y and x that it is known to be good for."""

    def __post_init__(self) -> None:
        if [i for i, layer in enumerate(self.layers) if isinstance(layer, Softmax)] != [len(self.layers) - 1]:
            raise InvalidModel("a model has one softmax, at its end")
        if min(self.channels, *self.window) < 1:
            raise InvalidModel(f"an input of {Shape(self.channels, *self.window)} is empty")
        if len(self.class_names) not in (0, self.classes):
            raise InvalidModel(f"{len(self.class_names)} class names for {self.classes} classes")

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The input of each layer, then the last one's output."""
        shapes = [Shape(self.channels, *self.window)]
        for index, layer in enumerate(self.layers):
            try:
                shapes.append(layer.output(shapes[-1]))
            except InvalidModel as error:
                raise InvalidModel(f"layer {index} ({type(layer).__name__}): {error}") from None
        return tuple(shapes)

    @property
    def classes(self) -> int:
        return self.shapes[-1].channels

    @property
    def halo(self) -> Halo:
        """How far a pixel's window reaches around it."""
        rows, cols = self.window
        return Halo((0, rows // 2, cols // 2), (0, (rows - 1) // 2, (cols - 1) // 2))

    @property
    def footprint(self) -> Footprint:
        window = 1, *self.window
        return Footprint("windows", 2, self.halo, self.halo, least=window, window=window, bound=True)

    @property
    def activation(self) -> str:
        return "softmax"

    @property
    def names(self) -> tuple[str, ...]:
        """A name for every class: its number where the file stores none."""
        return self.class_names or tuple(map(str, range(self.classes)))

    @property
    def parameters(self) -> int:
        return sum(layer.weights.size + layer.bias.size for layer in self.layers if isinstance(layer, Conv))

    @property
    def flops(self) -> tuple[int, ...]:
        """Each layer's multiplications and additions for one window, counting convolutions alone."""
        return tuple(
            2 * layer.weights.size * result.rows * result.cols if isinstance(layer, Conv) else 0
            for layer, result in zip(self.layers, self.shapes[1:], strict=True)
        )

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the arithmetic, whatever file it came from. Outputs store it, so it must never change."""
        digest = hashlib.sha256(json.dumps([int(n) for n in self.shapes[0]]).encode())
        for layer in self.layers:
            digest.update(type(layer).__name__.encode())
            for name in STORED_FIELDS[type(layer)]:
                value = getattr(layer, name)
                if isinstance(value, str):
                    digest.update(value.encode())
                else:
                    array = np.asarray(value, "<f4") + np.float32(0)  # Adding zero turns -0.0 into 0.0.
                    digest.update(json.dumps(array.shape).encode() + array.tobytes())
        if any(self.pixel_size):  # It changes the result, which a range does not.
            digest.update(json.dumps(self.pixel_size).encode())
        return digest.hexdigest()
