"""`model.weights` or `model.backbone` -> the weights to start from, in our own format."""

from pathlib import Path

from yoloforge.config.named_starts import with_credit
from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import write_json


def run(project: Project) -> None:
    params = project.params
    model = params.model
    source = Path(model.weights).name if model.weights else model.backbone
    if source or params.train.freeze:
        # Imported here, so that a stage with nothing to do loads no PyTorch.
        from yoloforge.models.convert.compatibility import check_start
        from yoloforge.models.convert.loading import starting_weights

        weights = starting_weights(model)
        check_start(params, weights.spec if weights else None)
        if weights:
            weights.save(project.start_weights)
    write_json(project.start_source, {"source": source})  # DVC does not keep an empty folder
    console.say(f"The model starts from {with_credit(source) if source else 'random weights'}.")
