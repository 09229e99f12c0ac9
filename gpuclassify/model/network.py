"""`Model`: a network, and all that is known of how to use it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from gpuclassify.box import Triple
from gpuclassify.model import limits
from gpuclassify.model.decoders import Decoder
from gpuclassify.model.footprint import Footprint
from gpuclassify.model.normalization import Normalization

READ_WITH = "read with"
"""The key, in a model's provenance, of the `--channel` and `--invert` that it was trained with, as they are typed."""
UNKNOWN_SCALING = "unknown scaling"
"""The key, in a model's provenance, of the reason why its own normalisation cannot be used."""
ADDED_ENDING = "added activation"
"""The key, in a model's provenance, of an ending that is no part of its network, so that `none` drops it."""
TAKES_COLOUR = "takes colour"
"""The key, in a model's provenance, of the tool that gives it colour. A colour image then needs `--channel`."""
THRESHOLDS = "thresholds"
"""The key, in a model's provenance, of its thresholds where they differ between its classes."""


class Body(ABC):
    """A network's arithmetic, up to its scores: a `Chain` or `Graphs`.

    Only engines, their benchmarks and the model file's writer may ask which. All else uses these members.
    """

    error_bounds: ClassVar[Mapping[str, float]]
    """The promised error of the worst pixel against float64, by precision."""

    @property
    @abstractmethod
    def parameters(self) -> int:
        """The weights of one fold."""

    @property
    @abstractmethod
    def folds(self) -> tuple[str, ...]:
        """The names of the networks whose scores are averaged. A chain has none."""

    @abstractmethod
    def with_folds(self, folds: tuple[str, ...]) -> Self:
        """The body with only these folds."""

    def with_zero_channels(self, used: int, channels: int) -> Self:
        """The body for an input of only the first channels. The network sees zeros in place of the others."""
        raise NotImplementedError

    @property
    @abstractmethod
    def window_sharing(self) -> Literal["all", "some", "none"]:
        """How much of their work the windows of neighbouring pixels can share."""

    @property
    @abstractmethod
    def flops_per_result(self) -> int:
        """The multiplications and additions that the best engine does for one result, in all folds."""

    @abstractmethod
    def check_limits(self, footprint: Footprint) -> None:
        """Raise `InvalidModel` if no engine should try it."""

    @abstractmethod
    def digest(self, model: "Model") -> str:
        """SHA-256 of itself and of the model's description. Outputs store it, so it must never change."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What `inspect` shows of it: `flops_per_pixel`, `layers` and `operators`."""


@dataclass(frozen=True)
class Head:
    """What a network's output means."""

    scores: int
    """The channels of the output that the activation reads. Those that follow are for the model's decoder."""
    ending: str | None = None
    """`softmax` or `sigmoid` if the file or its description ends in one, or `none` if it says that none is wanted."""
    region_labels: tuple[int, ...] = ()
    """nnU-Net's regions: in order, each sigmoid above the threshold sets its pixels to its label."""
    is_fixed: bool = False
    """Whether no other activation can take the place of its ending."""
    gives_probabilities: bool = False
    """Whether the graph's own values are probabilities though it has no ending, as a mean of sigmoids is."""
    sums_to_one: bool = False
    """Whether those are the probabilities of classes that exclude each other, as a mean of softmaxes is."""


@dataclass(frozen=True, eq=False)
class Model:
    """A body, the head that reads its scores, its footprint on an image, and its description."""

    body: Body
    head: Head
    footprint: Footprint
    channels: int

    class_names: tuple[str, ...] = ()
    """Empty if the file stores none."""
    normalization: Normalization | None = None
    """None if the file stores none."""
    pixel_size: tuple[float | None, float | None, float | None] = (None, None, None)
    """The micrometres along z, y and x that it works at."""
    pixel_size_range: tuple[float, float] | None = None
    """The micrometres along y and x that it is known to be good for."""
    mirror_axes: tuple[int, ...] = ()
    """The axes, of z, y and x from 0, over whose mirrorings it is averaged unless `--symmetries` says otherwise."""
    averages_scores: bool = False
    """Whether symmetries are averaged before the activation, as nnU-Net does."""
    crops_zeros: bool = False
    """Whether the network sees only the box around the pixels that are not 0."""
    resampling: Mapping[str, Any] = field(default_factory=dict)
    """nnU-Net's orders, as its plans give them. Empty for linear resampling."""
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The labels that each of nnU-Net's regions is made of, by its name. Empty if the file does not say."""
    reader: str | None = None
    """The class with which nnU-Net reads its images, as its plans name it."""
    threshold: float | None = None
    """The default of `--threshold`."""
    decoder: Decoder | None = None
    """How its maps become objects. With one, `--instances` is implied."""
    provenance: Mapping[str, str] = field(default_factory=dict)
    corrections: Mapping[str, str] = field(default_factory=dict)
    """What earlier releases got wrong of it. It joins a result's settings, so that theirs do not count as done."""
    original_digest: str | None = None
    """If a run's options have adapted it, the digest that it had before."""

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the model as it was read, whatever file it came from. A run's options do not change it."""
        return self.original_digest or self.body.digest(self)

    @property
    def channel(self) -> str | None:
        """The default of `--channel`."""
        options = self.provenance.get(READ_WITH, "").removesuffix(" --invert")
        match = re.fullmatch("--channel (.+)", options)
        return match[1] if match else None

    @property
    def inverts(self) -> bool:
        """Whether it was trained with `--invert`."""
        return self.provenance.get(READ_WITH, "").endswith("--invert")

    @property
    def activation(self) -> str:
        """`softmax`, `sigmoid` or `none`."""
        if self.head.ending:
            return self.head.ending
        if self.head.gives_probabilities:
            return "none"
        return "sigmoid" if self.head.scores == 1 else "softmax"

    @property
    def has_classes(self) -> bool:
        """Whether its results are probabilities from which labels can be made."""
        return self.activation != "none" or (self.head.ending is None and self.head.sums_to_one)

    @property
    def classes(self) -> int:
        """The bands that the activation gives. One sigmoid gives two: 1 - p and p."""
        return 2 if self.activation == "sigmoid" and self.head.scores == 1 else self.head.scores

    @property
    def maps(self) -> int:
        """The channels of the network's output: the scores, and then any that describe the objects' shapes."""
        return self.head.scores + (self.decoder.shape_maps if self.decoder else 0)

    @property
    def names(self) -> tuple[str, ...]:
        """A name for every class: its number where the file stores none."""
        if len(self.class_names) == self.classes:
            return self.class_names
        return tuple(map(str, range(self.classes)))

    @property
    def is_one_sigmoid(self) -> bool:
        """Whether its two classes are 1 - p and p. A chain computes them as a softmax."""
        if self.head.is_fixed:
            return any(self.provenance.get(key, "").startswith("one sigmoid") for key in ("onnx_output", "output"))
        return self.activation == "sigmoid" and self.head.scores == 1

    @property
    def is_multilabel(self) -> bool:
        """Whether its classes are several sigmoids, of which a pixel may have any number."""
        return self.activation == "sigmoid" and self.head.scores > 1

    @property
    def region_labels(self) -> tuple[int, ...]:
        """The region labels of its head, unless another activation has replaced the sigmoids."""
        return self.head.region_labels if self.activation == "sigmoid" else ()

    @property
    def label_names(self) -> tuple[str, ...]:
        """What each value of a single band of labels stands for. In an overlay, the last of several sigmoids shows."""
        if regions := self.region_labels:
            names = {0: "background"} | dict(zip(regions, self.names[-len(regions) :], strict=True))
            return tuple(names.get(value, str(value)) for value in range(max(regions) + 1))
        return ("none", *self.names) if self.is_multilabel else self.names

    def with_head(self, **changes: Any) -> "Model":
        return replace(self, head=replace(self.head, **changes))

    def with_decoder(self, decoder: Decoder) -> "Model":
        """The model whose last outputs this decoder reads."""
        return replace(self.with_head(scores=self.maps - decoder.shape_maps), decoder=decoder)

    def check_limits(self) -> None:
        """Raise `InvalidModel` if no engine should try it. `load_model` calls this for every format."""
        limits.check("the number of classes", self.classes, limits.MAX_CLASSES)
        limits.check_class_names(self.class_names)
        self.body.check_limits(self.footprint)


@dataclass(frozen=True)
class Adaptation:
    """What a run's options change of a model. None changes nothing.

    It is plain data, so that a worker which reads the model itself arrives at the same one.
    """

    normalization: Normalization
    activation: str | None = None
    window: Triple | None = None
    folds: tuple[str, ...] | None = None
    decoder: Decoder | None = None
    channels: int | None = None
    """How many of the network's channels the input has. It sees zeros in place of the others."""
    pixel_size: tuple[float | None, float | None, float | None] | None = None

    def apply(self, model: Model) -> Model:
        body = model.body.with_folds(self.folds) if self.folds else model.body
        if self.channels and self.channels < model.channels:
            body = body.with_zero_channels(self.channels, model.channels)
        return replace(
            model,
            body=body,
            channels=self.channels or model.channels,
            decoder=self.decoder or model.decoder,
            head=replace(model.head, ending=self.activation or model.head.ending),
            footprint=replace(model.footprint, window=self.window or model.footprint.window),
            normalization=self.normalization,
            pixel_size=self.pixel_size or model.pixel_size,
            threshold=None if self.activation else model.threshold,
            original_digest=model.digest,
        )
