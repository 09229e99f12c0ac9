"""What a run's options change of a model."""

from dataclasses import dataclass, replace

from gpuclassify.box import Triple
from gpuclassify.model.graph.network import GraphModel
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization

AnyModel = Model | GraphModel


@dataclass(frozen=True)
class Adaptation:
    """Plain data, so that a worker which reads the model itself arrives at the same one. None changes nothing."""

    normalization: Normalization
    activation: str | None = None
    window: Triple | None = None
    folds: tuple[str, ...] | None = None

    def apply(self, model: AnyModel) -> AnyModel:
        if not isinstance(model, GraphModel):
            return replace(model, normalization=self.normalization)
        return replace(
            model,
            normalization=self.normalization,
            ending=self.activation or model.ending,
            footprint=replace(model.footprint, window=self.window or model.footprint.window),
            graphs={fold: model.graphs[fold] for fold in self.folds or model.graphs},
        )
