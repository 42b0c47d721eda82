"""Short trainings of many candidates -> the settings that `train` trains with."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from yoloforge.config.loading import search_inputs
from yoloforge.config.schema import Params
from yoloforge.config.search_space import settings_of
from yoloforge.data.shards import Split
from yoloforge.errors import ParamsError
from yoloforge.models.spec import ModelSpec
from yoloforge.project.jobs import JobFactory
from yoloforge.project.paths import Project
from yoloforge.search import halving
from yoloforge.search.candidates import TrialSet, counted_costs, propose
from yoloforge.search.result import SearchResult
from yoloforge.search.summary import summary
from yoloforge.search.trial import Trial
from yoloforge.training.job import Job
from yoloforge.utils import console
from yoloforge.utils.files import file_digest, read_json, write_bytes, write_csv, write_json

# Ray, ONNX and matplotlib are imported where they are used, so that nobody else waits for them.


def run(project: Project) -> None:
    params, jobs = project.params, JobFactory(project, file_digest(project.fingerprint("trial")))
    if params.search.trials == 0:
        _pass_through(project, jobs.job(params))
        return

    if not (val := Split(project.dataset, "val")).has_objects:
        raise ParamsError("search needs boxes in the val split; add some, or set search.trials: 0")
    ends = halving.round_ends(params.search.epochs, jobs.job(params).sampler.steps_per_epoch)
    found = propose(params, _short_jobs(jobs, ends), partial(_latency_ms, project))
    plan = halving.rounds(len(found.trials), ends)
    _announce(found, plan, params.search.trials)
    _train(found.trials, plan, params)

    val_boxes = sum(not label.crowd for labels in val.labels for label in labels)
    verdict = SearchResult.of(found.trials, params.search.cost, val_boxes)
    write_csv(project.search_table, [verdict.row(trial) for trial in found.trials])
    write_json(project.best_trial, verdict.row(verdict.winner))
    _write_summary(project, search := summary(found, verdict, params))
    _show(project, search)


def _pass_through(project: Project, job: Job) -> None:
    """The search that these settings were adopted from stays in the report and in MLflow."""
    row = Trial(0, job, {}, counted_costs(job.spec), is_baseline=True).row("winner")
    write_csv(project.search_table, [row])
    write_json(project.best_trial, row)
    if project.adopted_search.exists():
        search, now = read_json(project.adopted_search), search_inputs(project.params)
        tried = (settings_of(trial).items() for trial in search["trials"])
        if any(all(now[key] == json.dumps(value) for key, value in one) for one in tried):
            _write_summary(project, search)
    console.say(f"Search is off (search.trials is 0), so the model keeps {job.spec.shape}.")


def _short_jobs(jobs: JobFactory, ends: list[int]) -> Callable[[Params], Job]:
    def job_for(params: Params) -> Job:
        job = jobs.job(params.without_pretraining().as_trial(epochs=ends[-1], val_every=1))
        return replace(job, scored_epochs=halving.scored_epochs(ends))

    return job_for


def _latency_ms(project: Project, spec: ModelSpec) -> float:
    from yoloforge.search.latency import latency_ms

    return latency_ms(spec, project.params.search.latency_on, project.latencies)


def _announce(found: TrialSet, plan: list[tuple[int, int]], wanted: int) -> None:
    if warning := found.trials[0].job.shortfall:
        console.warn(warning.replace("train.epochs", "search.epochs"))
    for reason, count in found.conflicts.items():
        console.warn(f"{count:,} of the candidates cannot be trained. {reason}")
    if found.over_budget:
        console.say(f"Ruled out as over budget: {found.over_budget:,}.")
    if len(found.trials) < wanted:
        console.say(f"The space has only {len(found.trials)} distinct candidates to try.")
    rounds = ", then ".join(f"{places} to epoch {until}" for places, until in plan)
    console.say(f"Training trials with Ray Tune: {rounds}.")


def _train(trials: list[Trial], plan: list[tuple[int, int]], params: Params) -> None:
    from yoloforge.integrations.ray.executors import executor_for
    from yoloforge.integrations.ray.trials import run_round

    with executor_for(params.cluster) as executor:
        halving.halve(
            trials, plan, partial(run_round, executor, per_gpu=params.search.trials_per_gpu)
        )


def _write_summary(project: Project, search: dict[str, Any]) -> None:
    from yoloforge.report.search_section import front_plot, settings_plot

    write_json(project.search_summary, search)
    write_bytes(project.front_plot, front_plot(search))
    write_bytes(project.settings_plot, settings_plot(search))


def _show(project: Project, search: dict[str, Any]) -> None:
    from yoloforge.report.search_section import trials_table

    console.table(*trials_table(search))
    console.say("\n".join(search["conclusions"]))
    console.say(
        f"The plots are in {project.front_plot.parent}. `yoloforge adopt` writes the winner into "
        "params.yaml, and switches search off."
    )
