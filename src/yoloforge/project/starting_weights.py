"""What a project's models start from, when their settings may depart from params.yaml's."""

import os

from yoloforge.config.schema import ModelParams
from yoloforge.models.convert.loading import starting_weights
from yoloforge.models.weights import Weights
from yoloforge.project.paths import Project
from yoloforge.training.init_weights import StartingWeights
from yoloforge.utils.files import file_digest


class StartingWeightsCache:
    """Finds a model's starting weights: the `start` stage's, or else a file in the cache."""

    def __init__(self, project: Project) -> None:
        model = project.params.model
        self._folder = project.cache / "starts"
        start = StartingWeights.at(project.start_weights) if model.brings_weights else None
        self._known = {(model.weights, model.backbone): start}

    def of(self, model: ModelParams) -> StartingWeights | None:
        key = model.weights, model.backbone
        if key not in self._known:
            weights = starting_weights(model)
            self._known[key] = self._saved(weights) if weights else None
        return self._known[key]

    def _saved(self, weights: Weights) -> StartingWeights:
        draft = self._folder / f"{os.getpid()}.safetensors"
        weights.save(draft)
        return StartingWeights.at(draft.replace(draft.with_stem(file_digest(draft))))
