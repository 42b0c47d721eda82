"""Trains each variant with each seed, as a trial of the search's own machinery."""

from dataclasses import dataclass, replace

from yoloforge.data.shards import Split
from yoloforge.errors import ModelError, ParamsError, YoloforgeError, listing
from yoloforge.integrations.ray.executors import executor_for
from yoloforge.integrations.ray.trials import run_round
from yoloforge.project.jobs import JobFactory, classifier_job, with_classifier_backbone
from yoloforge.project.paths import Project
from yoloforge.search.ablation.plan import Plan, Variant
from yoloforge.search.ablation.results import Outcome
from yoloforge.training.classifier.job import ClassifierJob
from yoloforge.training.cpu_time import seconds_spent
from yoloforge.training.job import Job
from yoloforge.utils import console


@dataclass
class _Trial:
    name: str
    job: Job
    classifier: ClassifierJob | None


def train_variants(project: Project, plan: Plan) -> list[list[Outcome]]:
    """Return each variant's outcome with each seed. What the cache has is not trained again."""
    if not Split(project.dataset, "val").has_objects:
        raise ParamsError("an ablation is scored on the val split, which has no boxes; add some")
    trials = _trials(project, plan)
    for trial in trials:
        if trial.classifier:
            trial.classifier.complete()
            trial.job = with_classifier_backbone(trial.job, trial.classifier.backbone_path)
    with executor_for(project.params.cluster) as executor:
        failures = run_round(
            executor, list({trial.job.key: trial.job for trial in trials}.values())
        )
    if failed := [f"{t.name}: {failures[t.job.key]}" for t in trials if t.job.key in failures]:
        raise ModelError(f"the other trials are kept, but these failed:{listing(failed)}")

    outcomes = []
    count = len(plan.seeds)
    for trial in console.track(trials, "Scoring", len(trials)):
        trial.job.checkpoints.keep_only_result()
        earlier = seconds_spent(trial.classifier.backbone_path) if trial.classifier else 0
        outcomes.append(Outcome.of(trial.job, project.params.evaluate.resolutions, earlier))
    return [outcomes[first : first + count] for first in range(0, len(outcomes), count)]


def _trials(project: Project, plan: Plan) -> list[_Trial]:
    jobs = JobFactory(project)

    def trial(variant: Variant, seed: int) -> _Trial:
        params = replace(variant.params, seed=seed).as_trial(val_every=variant.params.train.epochs)
        job = jobs.job(params)
        classifier = None
        if params.pretrain.epochs:
            classifier = classifier_job(project, params, job.start)
            _ = classifier.backbone_path  # reads the folder of classes, before any training
        return _Trial(f"{variant.name}, seed {seed}", job, classifier)

    trials = []
    for variant in console.track(plan.variants, "Preparing variants", len(plan.variants)):
        try:
            trials += [trial(variant, seed) for seed in plan.seeds]
        except YoloforgeError as error:
            raise type(error)(f"variant {variant.name!r}: {error}") from None
    return trials
