"""Training jobs made from a project's files, for `search` and `train`."""

from collections.abc import Callable

from yoloforge.config import Shape, TrainParams
from yoloforge.data.store import Split
from yoloforge.files import file_digest, read_json
from yoloforge.models.card import Card, anchors_at
from yoloforge.project import Project
from yoloforge.training.loop import Job


def job_maker(project: Project, stage: str, params: TrainParams) -> Callable[[Shape], Job]:
    split, model = Split(project.dataset, "train"), project.params.model
    anchors = read_json(project.anchors)["anchors"]
    max_detections = max(Card.max_detections, 3 * max(map(len, split.labels)))

    def job_for(shape: Shape) -> Job:
        card = Card(
            name=model.name,
            depth=shape.depth,
            width=shape.width,
            resolution=shape.resolution,
            classes=tuple(split.class_ids),
            anchors=anchors_at(shape.resolution, anchors),
            aux=model.aux,
            max_detections=max_detections,
        )
        return Job(
            dataset=project.dataset.resolve(),
            cache=project.cache,
            card=card,
            params=params,
            seed=project.params.seed,
            code=file_digest(project.fingerprint(stage)),
        )

    return job_for
