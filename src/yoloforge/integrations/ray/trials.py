"""Runs one round of trials on Ray Tune. A trial is a plain function on one device."""

import time
from collections.abc import Sequence
from typing import Any

import ray
import torch
from ray import tune

from yoloforge.errors import ModelError, YoloforgeError
from yoloforge.integrations.ray import failures
from yoloforge.integrations.ray.executors import Executor, TrainingFunction
from yoloforge.integrations.ray.resources import WorkerResources
from yoloforge.integrations.ray.serialization import loaded_without_gc
from yoloforge.training.cpu_time import record_seconds
from yoloforge.training.job import Job
from yoloforge.utils import console


def run_round(
    executor: Executor, jobs: Sequence[Job], until_epoch: int | None = None, per_gpu: int = 1
) -> dict[str, str]:
    """Train each job up to an epoch, or to its end, and return why any failed, by the job's key.

    A job that crashes is tried again alone, since its neighbours may have taken its memory.
    """
    resources = executor.trial_resources(per_gpu)
    reasons = {}
    for job, error in _run_trials(executor, jobs, until_epoch, resources):
        if isinstance(error, ModelError):
            reasons[job.key] = failures.describe(error)
        elif last_error := _retry_alone(executor, job, until_epoch, resources):
            reasons[job.key] = failures.describe(last_error)
    return reasons


def _retry_alone(
    executor: Executor, job: Job, until_epoch: int | None, resources: WorkerResources
) -> BaseException | None:
    """Restart one job until it succeeds, or else return the error on which it is given up."""
    restarts = failures.RestartPolicy(job.checkpoints.saved_steps())
    while failed := _run_trials(executor, [job], until_epoch, resources):
        ((_, error),) = failed
        if restarts.should_give_up(error, job.checkpoints.saved_steps()):
            return error
    return None


def _run_trials(
    executor: Executor, jobs: Sequence[Job], until_epoch: int | None, resources: WorkerResources
) -> list[tuple[Job, BaseException]]:
    """Start each unfinished job once, and return those that failed, with their errors."""

    def last_epoch(job: Job) -> int:
        return until_epoch or job.params.epochs

    epochs_done = {job.key: len(executor.collect(job).history) for job in jobs}
    jobs = [job for job in jobs if epochs_done[job.key] < last_epoch(job)]
    if not jobs:
        return []
    functions = [executor.prepare(job, until_epoch) for job in jobs]

    def trial(config: dict[str, int]) -> None:
        _train_and_report(functions[config["job"]], resources)

    title = f"Training {len(jobs)} trials, epoch"
    with (
        executor.launch(resources, 1) as launch,
        console.ProgressBar(title, sum(map(last_epoch, jobs))) as bar,
    ):
        callback = _ProgressCallback(bar, jobs, [epochs_done[job.key] for job in jobs])
        results: Any = tune.Tuner(
            tune.with_resources(loaded_without_gc(trial), resources.bundle),
            param_space={"job": tune.grid_search(range(len(jobs)))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(verbose=0, callbacks=[callback], **launch.run_config),
        ).fit()
        errors = {callback.job_indices[result.path]: result.error for result in results}
    failed = []
    for index, job in enumerate(jobs):
        if len(executor.collect(job).history) < last_epoch(job):
            failed.append((job, _cause(errors.get(index))))
        executor.clean_up(job)
    for _, cause in failed:
        # An error such as a full disk is no fault of the trial's, and ends the round.
        if isinstance(cause, YoloforgeError | OSError) and not isinstance(cause, ModelError):
            raise cause
    return failed


def _cause(error: BaseException | None) -> BaseException:
    """Return what an unfinished trial raised, without Ray's wrapper."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return error.cause
    return error or RuntimeError("it was cut short")


def _train_and_report(train: TrainingFunction, resources: WorkerResources) -> None:
    """Train in a trial's process, and report each epoch with the processor time that it took."""
    resources.set_torch_threads()
    epoch_start = None
    warnings: list[str] = []
    for progress in train(torch.device(resources.device_type)):
        epoch_start = epoch_start or time.process_time()  # the first step also loads libraries
        warnings += progress.went_without
        if progress.epoch:
            now = time.process_time()
            seconds = now - epoch_start
            epoch_start = now
            tune.report({"epoch": progress.epoch.epoch, "seconds": seconds, "warnings": warnings})
    tune.report({"done": True})  # Tune would wait 1.2 seconds before it trusted a plain return


class _ProgressCallback(tune.Callback):
    """Shows the trials' progress and warnings, and records their processor time."""

    def __init__(
        self, bar: console.ProgressBar, jobs: Sequence[Job], epochs_done: list[int]
    ) -> None:
        self._bar = bar
        self._jobs = jobs
        self._epochs_done = epochs_done
        self.job_indices: dict[str, int] = {}
        """Each trial's index in `jobs`, by the trial's folder.

        Tune's results come in no set order, and that of a trial that died has no config.
        """

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a restore that we never ask for

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if "epoch" not in result:
            return
        index = trial.config["job"]
        record_seconds(self._jobs[index].checkpoints.folder, result["epoch"], result["seconds"])
        self._epochs_done[index] = result["epoch"]
        for warning in result["warnings"]:
            console.warn_once(warning)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        self.job_indices = {trial.path: trial.config["job"] for trial in trials}

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._bar.show(sum(self._epochs_done))
