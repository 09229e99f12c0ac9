"""A network that is an ONNX graph, with its description."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuclassify.model.footprint import Footprint
from gpuclassify.model.normalization import Normalization


@dataclass(frozen=True, eq=False)
class GraphModel:
    """An image model, or a patch model that is no chain."""

    graphs: Mapping[str, bytes]
    """Whole ONNX files, by the name of their fold. The scores of all are averaged.

    Each takes float32 (batch, channel, [z,] y, x) and gives scores, before any final softmax or sigmoid:
    (batch, score, [z,] y, x), or (batch, score) for a patch model.
    """
    footprint: Footprint
    channels: int
    scores: int
    """The channels of the output."""
    digest: str
    """SHA-256 of the graphs and the description as they were read. A run's options do not change it."""
    ending: str | None = None
    """`softmax` or `sigmoid` if the file or its description ends in one, or `none` if it says that none is wanted."""
    class_names: tuple[str, ...] = ()
    """Empty if the file stores none."""
    normalization: Normalization | None = None
    provenance: Mapping[str, str] = field(default_factory=dict)
    mirror_axes: tuple[int, ...] = ()
    """The axes, of z, y and x from 0, over whose mirrorings it is averaged unless `--symmetries` says otherwise."""
    averages_scores: bool = False
    """Whether symmetries are averaged before the activation, as nnU-Net does."""
    crops_zeros: bool = False
    """Whether the network sees only the box around the pixels that are not 0."""
    region_labels: tuple[int, ...] = ()
    """nnU-Net's regions: in order, each sigmoid above the threshold sets its pixels to its label."""
    pixel_size: tuple[float | None, float | None, float | None] = (None, None, None)
    """The micrometres along z, y and x that it works at."""
    pixel_size_range: tuple[float, float] | None = None
    """The micrometres along y and x that it is known to be good for."""
    resampling: Mapping[str, object] = field(default_factory=dict)
    """nnU-Net's orders, as its plans give them. Empty for linear resampling."""
    parameters: int = 0
    """The weights of one fold."""
    flops: int = 0
    """One fold's multiplications and additions for a pixel of input; for a patch model, for a window."""
    peak: int = 0
    """The most values that are alive at once, likewise."""

    @property
    def activation(self) -> str:
        """`softmax`, `sigmoid` or `none`."""
        return self.ending or ("sigmoid" if self.scores == 1 else "softmax")

    @property
    def classes(self) -> int:
        """The bands that the activation gives. One sigmoid gives two: 1 - p and p."""
        return 2 if (self.activation, self.scores) == ("sigmoid", 1) else self.scores

    @property
    def names(self) -> tuple[str, ...]:
        """A name for every class: its number where the file stores none."""
        return self.class_names if len(self.class_names) == self.classes else tuple(map(str, range(self.classes)))
