"""Runs a project's search, from its settings to its summary."""

from dataclasses import replace
from functools import partial
from typing import Any

from yoloforge.config.schema import Params
from yoloforge.data.shards import Split
from yoloforge.errors import ParamsError
from yoloforge.integrations.ray.executors import executor_for
from yoloforge.integrations.ray.trials import run_round
from yoloforge.models.spec import ModelSpec
from yoloforge.project.jobs import JobFactory
from yoloforge.project.paths import Project
from yoloforge.project.search_summary import SearchSummary
from yoloforge.search import halving
from yoloforge.search.candidates import TrialSet, propose
from yoloforge.search.result import SearchResult
from yoloforge.search.summary import summary
from yoloforge.training.job import Job
from yoloforge.utils import console


def run_search(project: Project) -> tuple[list[dict[str, Any]], SearchSummary]:
    """Choose the trials, and train them on Ray Tune. Return a row for each, and the summary."""
    params = project.params
    val = Split(project.dataset, "val")
    if not val.has_objects:
        raise ParamsError("search needs boxes in the val split; add some, or set search.trials: 0")
    jobs = JobFactory(project)
    ends = halving.round_ends(params.search.epochs, jobs.job(params).sampler.steps_per_epoch)

    def trial_job(settings: Params) -> Job:
        job = jobs.job(settings.without_pretraining().as_trial(epochs=ends[-1], val_every=1))
        return replace(job, scored_epochs=halving.scored_epochs(ends))

    proposed = propose(params, trial_job, partial(_latency_ms, project))
    plan = halving.rounds(len(proposed.trials), ends)
    _announce(proposed, plan, params.search.trials)
    with executor_for(params.cluster) as executor:
        train_round = partial(run_round, executor, per_gpu=params.search.trials_per_gpu)
        halving.halve(proposed.trials, plan, train_round)

    val_boxes = sum(not label.crowd for labels in val.labels for label in labels)
    result = SearchResult.of(proposed.trials, params.search.cost, val_boxes)
    return list(map(result.row, proposed.trials)), summary(proposed, result, params)


def _latency_ms(project: Project, spec: ModelSpec) -> float:
    from yoloforge.search.latency import latency_ms  # only a latency budget waits for ONNX to load

    return latency_ms(spec, project.params.search.latency_on, project.latencies)


def _announce(proposed: TrialSet, plan: list[tuple[int, int]], wanted: int) -> None:
    if warning := proposed.trials[0].job.shortfall:
        console.warn(warning.replace("train.epochs", "search.epochs"))
    for reason, count in proposed.conflicts.items():
        console.warn(f"{count:,} of the candidates cannot be trained. {reason}")
    if proposed.over_budget:
        console.say(f"Ruled out as over budget: {proposed.over_budget:,}.")
    if len(proposed.trials) < wanted:
        console.say(f"The space has only {len(proposed.trials)} distinct candidates to try.")
    rounds = ", then ".join(f"{trials} to epoch {until}" for trials, until in plan)
    console.say(f"Training trials with Ray Tune: {rounds}.")
