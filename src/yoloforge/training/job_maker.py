"""Training jobs made from a project's settings, for `search`, `train` and `ablate`."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from yoloforge.config import Params, Shape
from yoloforge.data.store import Split
from yoloforge.files import file_digest, read_json
from yoloforge.models.card import Card
from yoloforge.pretrained.agreement import check_frozen, inherit
from yoloforge.project import Project
from yoloforge.training.anchors import anchors_for
from yoloforge.training.job import Job
from yoloforge.training.starting import Start


@dataclass(frozen=True)
class JobMaker:
    project: Project
    params: Params
    anchors: dict[str, Any]
    """The content of anchors.json."""
    start: Start | None
    code: str

    @classmethod
    def of(cls, project: Project, stage: str) -> "JobMaker":
        """From what the earlier stages wrote."""
        start = Start.at(project.start_weights) if project.params.model.brings_weights else None
        code = file_digest(project.fingerprint(stage))
        return cls(project, project.params, read_json(project.anchors), start, code)

    @cached_property
    def _train(self) -> Split:
        return Split(self.project.dataset, "train")

    def job(self, shape: Shape) -> Job:
        source = self.start.card if self.start else None
        card = Card.of(
            self.params.model.reshaped(shape),
            tuple(self._train.class_ids),
            anchors_for(self.anchors, shape.resolution, source),
        )
        most_boxes = max(map(len, self._train.labels))
        card = replace(card, max_detections=max(card.max_detections, 3 * most_boxes))
        card = inherit(card, source)
        check_frozen(card, self.params.train.freeze, source)
        return Job(
            dataset=self.project.dataset.resolve(),
            cache=self.project.cache,
            card=card,
            params=self.params.train,
            seed=self.params.seed,
            code=self.code,
            start=self.start,
        )


def with_classifier_backbone(job: Job, backbone: Path) -> Job:
    """A backbone that has known no other data has nothing to forget, so it keeps the full rate."""
    params = job.params if job.start else replace(job.params, pretrained_lr_factor=1)
    return replace(job, params=params, start=Start.at(backbone))
