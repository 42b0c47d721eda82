"""Training jobs made from a project's settings, for `search`, `train` and `ablate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from yoloforge.config import Params
from yoloforge.data.store import Split
from yoloforge.files import read_json
from yoloforge.models.card import Card
from yoloforge.pretrained.agreement import check_agreement, check_frozen, inherit
from yoloforge.project import Project
from yoloforge.training.anchors import anchors_for, box_sizes, choose_anchors
from yoloforge.training.job import Job
from yoloforge.training.starting import Start
from yoloforge.training.starts import Starts


class JobMaker:
    """For settings that may depart from params.yaml's.

    The stages `start` and `anchors` must have run. Where what they wrote does not suit the
    settings, their work is done again here.
    """

    def __init__(self, project: Project, code: str) -> None:
        self._project, self._code = project, code
        self._train, self._starts = Split(project.dataset, "train"), Starts(project)
        self._anchors = {_anchor_inputs(project.params): read_json(project.anchors)}

    def job(self, params: Params) -> Job:
        model, start = params.model, self._starts.of(params.model)
        source = start.card if start else None
        if source and model.weights:
            check_agreement(model, source)
        anchors = anchors_for(self._anchors_of(params, source), model.resolution, source)
        card = Card.of(model, tuple(self._train.class_ids), anchors)
        most_boxes = max(map(len, self._train.labels))
        card = replace(card, max_detections=max(card.max_detections, 3 * most_boxes))
        card = inherit(card, source)
        check_frozen(card, params.train.freeze, source)
        return Job(
            dataset=self._project.dataset.resolve(),
            cache=self._project.cache,
            card=card,
            params=params.train,
            seed=params.seed,
            code=self._code,
            start=start,
            checkpoint_seconds=params.cluster.checkpoint_seconds,
        )

    def _anchors_of(self, params: Params, source: Card | None) -> dict[str, Any]:
        if (inputs := _anchor_inputs(params)) not in self._anchors:
            self._anchors[inputs] = choose_anchors(box_sizes(self._train), params, source)
        return self._anchors[inputs]


def _anchor_inputs(params: Params) -> object:
    return params.seed, params.anchors, params.model.name, params.model.weights


def with_classifier_backbone(job: Job, backbone: Path) -> Job:
    """A backbone that has known no other data has nothing to forget, so it keeps the full rate."""
    params = job.params if job.start else replace(job.params, pretrained_lr_factor=1)
    return replace(job, params=params, start=Start.at(backbone))
