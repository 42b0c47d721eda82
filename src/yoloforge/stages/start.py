"""`model.weights` or `model.backbone` -> the weights to start from, in our own format."""

from pathlib import Path

from yoloforge import console
from yoloforge.files import write_json
from yoloforge.project import Project


def run(project: Project) -> None:
    model = project.params.model
    source = Path(model.weights).name if model.weights else model.backbone
    if source:
        from yoloforge.pretrained.reading import starting_weights  # which loads PyTorch

        starting_weights(model).save(project.start_weights)
    write_json(project.start_source, {"source": source})
    console.say(f"The model starts from {source or 'random weights'}.")
