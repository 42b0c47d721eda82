"""Trains an ablation's variants as trials on Ray Tune, and logs them. It is no DVC stage."""

import time
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from yoloforge import console
from yoloforge.ablation.plan import Plan, Variant
from yoloforge.ablation.results import Outcome
from yoloforge.cluster.runtime import local_ray
from yoloforge.cluster.trials import run_round
from yoloforge.config import ModelParams, Params
from yoloforge.data.store import Split
from yoloforge.errors import ModelError, ParamsError, YoloforgeError, listing
from yoloforge.files import digest
from yoloforge.fingerprints import code_fingerprint, pretrain_fingerprint
from yoloforge.pretrained.reading import starting_weights
from yoloforge.project import Project
from yoloforge.reporting.tracking import describe_settings, tracked
from yoloforge.stages.jobs import JobMaker, after_pretraining
from yoloforge.training.anchors import box_sizes, choose_anchors
from yoloforge.training.checkpoint import Checkpoint
from yoloforge.training.loop import Job
from yoloforge.training.pretraining import pretrain
from yoloforge.training.starting import Start
from yoloforge.training.timing import record_seconds, seconds_spent


def train_variants(project: Project, plan: Plan) -> list[list[Outcome]]:
    """For each variant, an outcome for each seed. Whatever is in the cache is not trained again."""
    if not Split(project.dataset, "val").has_objects:
        raise ParamsError("an ablation is scored on the val split, which has no boxes; add some")
    trials = [(variant, seed) for variant in plan.variants for seed in plan.seeds]
    fresh = zip(_jobs(project, trials), trials, strict=True)
    ready = [_pretrained(job, variant.params) for job, (variant, _) in fresh]
    jobs = [job for job, _ in ready]
    try:
        with local_ray():
            run_round(list({job.key: job for job in jobs}.values()))
    except ModelError as error:
        failed = [
            f"{variant.name}, seed {seed}"
            for job, (variant, seed) in zip(jobs, trials, strict=True)
            if len(Checkpoint.load(job.checkpoint_path).history) < job.params.epochs
        ]
        raise ModelError(
            f"{error}. The other trials are kept; these failed:{listing(failed)}"
        ) from None

    sides, count = project.params.evaluate.resolutions, len(plan.seeds)
    scoring = console.track(ready, "Scoring", len(ready))
    outcomes = [Outcome.of(job, sides, seconds) for job, seconds in scoring]
    return [outcomes[first : first + count] for first in range(0, len(outcomes), count)]


def _jobs(project: Project, trials: list[tuple[Variant, int]]) -> list[Job]:
    """Does for each trial what the stages `start` and `anchors` do for the pipeline."""
    sizes_wh = box_sizes(Split(project.dataset, "train"))
    code = digest([code_fingerprint(f.__module__) for f in (run_round, pretrain)])

    @cache
    def start_of(model: ModelParams) -> Start | None:
        if not model.is_pretrained:
            return None
        starting_weights(model).save(path := project.cache / "starts" / "newest.safetensors")
        return Start.at(path.replace(path.with_stem(Start.at(path).digest)))

    jobs = []
    for variant, seed in console.track(trials, "Fitting anchors", len(trials)):
        params = replace(variant.params, seed=seed, train=replace(variant.params.train, workers=1))
        try:
            start = start_of(params.model)
            anchors = choose_anchors(sizes_wh, params, start.card if start else None)
            job = JobMaker(project, params, anchors, start, code).job(params.model.shape)
        except YoloforgeError as error:
            raise type(error)(f"variant {variant.name!r}: {error}") from None
        jobs.append(replace(job, validates_each_epoch=False))
    return jobs


def _pretrained(job: Job, params: Params) -> tuple[Job, float]:
    """The job with its classifier-pretrained backbone, if any, and the seconds that that took."""
    if not params.pretrain.epochs:
        return job, 0
    key = digest(job.key, asdict(params.pretrain), pretrain_fingerprint(params.pretrain))
    if not (path := job.cache / "starts" / f"{key}.safetensors").exists():
        began = time.process_time()
        weights, _ = pretrain(job, params.pretrain)
        record_seconds(path, params.pretrain.epochs, time.process_time() - began)
        weights.save(path)
    return after_pretraining(job, path), seconds_spent(path)


def log_ablation(
    project: Project, name: str, plan: Plan, outcomes: list[list[Outcome]], files: list[Path]
) -> None:
    """One run with the table and the plot, and a child run for each trial."""
    keys = [[outcome.job.key for outcome in row] for row in outcomes]
    description: dict[str, Any] = {
        "key": digest(name, [variant.name for variant in plan.variants], keys),
        "dataset_hash": outcomes[0][0].job.dataset_hash,
        "params": describe_settings(project.params),
    }
    with tracked(project, description, name=f"ablation {name}") as run:
        run.log_files(*files)
        for variant, row in zip(plan.variants, outcomes, strict=True):
            for outcome in row:
                seed, elsewhere = outcome.job.seed, outcome.ap_at.items()
                run.log_child(
                    f"{variant.name}, seed {seed}",
                    params=describe_settings(replace(variant.params, seed=seed)),
                    tags={"variant": variant.name},
                    curves=[asdict(epoch) for epoch in outcome.history],
                    results={"seconds": outcome.seconds}
                    | {f"val_ap_at_{s}": ap for s, ap in elsewhere},
                )
