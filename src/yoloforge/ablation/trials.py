"""Trains each variant with each seed, as a trial of the search's own machinery."""

from dataclasses import dataclass, replace
from functools import cache

from yoloforge import console
from yoloforge.ablation.plan import Plan, Variant
from yoloforge.ablation.results import Outcome
from yoloforge.cluster.runtime import local_ray
from yoloforge.cluster.trials import run_round
from yoloforge.config import ModelParams
from yoloforge.data.store import Split
from yoloforge.errors import ModelError, ParamsError, YoloforgeError, listing
from yoloforge.files import digest
from yoloforge.fingerprints import code_fingerprint
from yoloforge.pretrained.agreement import check_start
from yoloforge.pretrained.reading import starting_weights
from yoloforge.project import Project
from yoloforge.training.anchors import box_sizes, choose_anchors
from yoloforge.training.checkpoint import Checkpoint
from yoloforge.training.classifier import ClassifierJob
from yoloforge.training.job import Job
from yoloforge.training.job_maker import JobMaker, with_classifier_backbone
from yoloforge.training.starting import Start
from yoloforge.training.timing import seconds_spent


@dataclass
class _Trial:
    name: str
    job: Job
    classifier: ClassifierJob | None

    @property
    def is_finished(self) -> bool:
        return len(Checkpoint.load(self.job.checkpoint_path).history) == self.job.params.epochs


def train_variants(project: Project, plan: Plan) -> list[list[Outcome]]:
    """For each variant, an outcome for each seed. Whatever is in the cache is not trained again."""
    if not Split(project.dataset, "val").has_objects:
        raise ParamsError("an ablation is scored on the val split, which has no boxes; add some")
    trials = _trials(project, plan)
    for trial in trials:
        if trial.classifier:
            trial.classifier.complete()
            trial.job = with_classifier_backbone(trial.job, trial.classifier.backbone_path)
    with local_ray():
        try:
            run_round(list({trial.job.key: trial.job for trial in trials}.values()))
        except Exception as error:  # from divergence to a worker that ran out of memory
            failed = listing([trial.name for trial in trials if not trial.is_finished])
            raise ModelError(f"{error}\nThe other trials are kept. These failed:{failed}") from None

    outcomes, count = [], len(plan.seeds)
    for trial in console.track(trials, "Scoring", len(trials)):
        path = trial.job.checkpoint_path
        replace(Checkpoint.load(path), step_state={}).save(path)  # which only resuming needs
        earlier = seconds_spent(trial.classifier.backbone_path) if trial.classifier else 0
        outcomes.append(Outcome.of(trial.job, project.params.evaluate.resolutions, earlier))
    return [outcomes[first : first + count] for first in range(0, len(outcomes), count)]


def _trials(project: Project, plan: Plan) -> list[_Trial]:
    """Does for each what the stages `start` and `anchors` do for the pipeline."""
    sizes_wh = box_sizes(Split(project.dataset, "train"))
    code = digest([code_fingerprint(runs.__module__) for runs in (run_round, ClassifierJob)])

    @cache
    def start_of(model: ModelParams) -> Start | None:
        if not (weights := starting_weights(model)):
            return None
        weights.save(path := project.cache / "starts" / "newest.safetensors")
        return Start.at(path.replace(path.with_stem(Start.at(path).digest)))

    def trial(variant: Variant, seed: int) -> _Trial:
        alone = replace(variant.params.train, workers=1, val_every=variant.params.train.epochs)
        params = replace(variant.params, seed=seed, train=alone)
        start, shape = start_of(params.model), params.model.shape
        source, classifier = start.card if start else None, None
        check_start(params, source)
        if params.pretrain.epochs:
            classifier = ClassifierJob.of(project, params, shape, start, code)
            _ = classifier.backbone_path  # reads the folder of classes, before any training
        jobs = JobMaker(project, params, choose_anchors(sizes_wh, params, source), start, code)
        return _Trial(f"{variant.name}, seed {seed}", jobs.job(shape), classifier)

    trials = []
    for variant in console.track(plan.variants, "Preparing variants", len(plan.variants)):
        try:
            trials += [trial(variant, seed) for seed in plan.seeds]
        except YoloforgeError as error:
            raise type(error)(f"variant {variant.name!r}: {error}") from None
    return trials
