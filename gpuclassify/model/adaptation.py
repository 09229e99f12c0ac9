"""What a run's options change of a model."""

from dataclasses import dataclass, replace

from gpuclassify.model.graph.network import GraphModel
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization

AnyModel = Model | GraphModel


@dataclass(frozen=True)
class Adaptation:
    """Plain data, so that a worker which reads the model itself arrives at the same one."""

    normalization: Normalization

    def apply(self, model: AnyModel) -> AnyModel:
        return replace(model, normalization=self.normalization)
