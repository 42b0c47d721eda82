"""Makes training jobs from a project's settings, for the stages and for `ablate`."""

from dataclasses import replace
from pathlib import Path

from yoloforge.config.schema import Params
from yoloforge.data.shards import Split
from yoloforge.models.anchors import anchors_for, box_sizes, choose_anchors
from yoloforge.models.anchors_file import AnchorsDocument, read_anchors
from yoloforge.models.convert.compatibility import check_agreement, check_frozen, inherit
from yoloforge.models.spec import ModelSpec
from yoloforge.project.paths import Project
from yoloforge.project.starting_weights import StartingWeightsCache
from yoloforge.training.classifier.job import ClassifierJob
from yoloforge.training.init_weights import StartingWeights
from yoloforge.training.job import Job
from yoloforge.training.key import code_key


class JobFactory:
    """Makes jobs for settings that may depart from params.yaml's.

    The stages `start` and `anchors` must have run. Where what they wrote does not suit the
    settings, their work is done again here.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        self._train = Split(project.dataset, "train")
        self._starts = StartingWeightsCache(project)
        self._anchors = {_anchor_inputs(project.params): read_anchors(project.anchors)}

    def job(self, params: Params) -> Job:
        model = params.model
        start = self._starts.of(model)
        source = start.spec if start else None
        if source and model.weights:
            check_agreement(model, source)
        anchors = anchors_for(self._anchors_of(params, source), model.resolution, source)
        spec = ModelSpec.of(model, tuple(self._train.class_ids), anchors)
        most_boxes = max(map(len, self._train.labels))
        spec = replace(spec, max_detections=max(spec.max_detections, 3 * most_boxes))
        spec = inherit(spec, source)
        check_frozen(spec, params.train.freeze, source)
        return Job(
            dataset=self._project.dataset.resolve(),
            cache=self._project.cache,
            spec=spec,
            params=params.train,
            seed=params.seed,
            code=code_key("yoloforge.training.loop", model.name, uses_timm=bool(model.backbone)),
            start=start,
            checkpoint_seconds=params.cluster.checkpoint_seconds,
        )

    def _anchors_of(self, params: Params, source: ModelSpec | None) -> AnchorsDocument:
        if (inputs := _anchor_inputs(params)) not in self._anchors:
            self._anchors[inputs] = choose_anchors(box_sizes(self._train), params, source)
        return self._anchors[inputs]


def _anchor_inputs(params: Params) -> object:
    return params.seed, params.anchors, params.model.name, params.model.weights


def with_classifier_backbone(job: Job, backbone: Path) -> Job:
    """Return a job that starts from the pretrained classifier's backbone.

    One that has known no other data has nothing to forget, so it keeps the full learning rate.
    """
    params = job.params if job.start else replace(job.params, pretrained_lr_factor=1)
    return replace(job, params=params, start=StartingWeights.at(backbone))


def classifier_job(
    project: Project, params: Params, start: StartingWeights | None
) -> ClassifierJob:
    return ClassifierJob(
        spec=ModelSpec.of(params.model, (), ()).of_backbone(),
        params=params.pretrain,
        train=Split(project.dataset, "train"),
        start=start,
        start_lr_factor=params.train.pretrained_lr_factor,
        weight_decay=params.train.weight_decay,
        flip=params.train.augment.flip,
        seed=params.seed,
        code=code_key(
            ClassifierJob.__module__, params.model.name, uses_timm=bool(params.model.backbone)
        ),
        cache=project.cache,
    )
