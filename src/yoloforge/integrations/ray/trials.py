"""One round of trials on Ray Tune. A trial is a plain function on one device."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import torch
from ray import tune

from yoloforge.errors import ModelError, YoloforgeError
from yoloforge.integrations.ray import failures
from yoloforge.integrations.ray.executors import Executor
from yoloforge.integrations.ray.resources import WorkerResources
from yoloforge.training.cpu_time import record_seconds
from yoloforge.training.job import Job
from yoloforge.utils import console


class _Follow(tune.Callback):
    def __init__(
        self, bar: console.ProgressBar, jobs: Sequence[Job], epochs_done: list[int]
    ) -> None:
        self._bar, self._jobs, self._epochs_done = bar, jobs, epochs_done
        self.job_numbers: dict[str, int] = {}
        """By the trial's folder. A result has no set place, and no config if its trial died."""

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a restore that we never ask for

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        number = trial.config["job"]
        record_seconds(self._jobs[number].checkpoints.folder, result["epoch"], result["seconds"])
        self._epochs_done[number] = result["epoch"]
        for warning in result["without"]:
            console.warn_once(warning)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        self.job_numbers = {trial.path: trial.config["job"] for trial in trials}

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._bar.show(sum(self._epochs_done))


def run_round(
    executor: Executor, jobs: Sequence[Job], until_epoch: int | None = None, per_gpu: int = 1
) -> dict[str, str]:
    """Trains each job up to an epoch, or to its end. Gives why any failed, by the job's key.

    One that crashes goes on alone, since its neighbours may have taken its memory.
    """
    share, reasons = executor.trial_share(per_gpu), {}
    for job, error in _run(executor, jobs, until_epoch, share):
        last = error if isinstance(error, ModelError) else _alone(executor, job, until_epoch, share)
        if last:
            reasons[job.key] = failures.reason(last)
    return reasons


def _alone(
    executor: Executor, job: Job, until_epoch: int | None, share: WorkerResources
) -> BaseException | None:
    restarts = failures.Restarts(job.checkpoints.saved_steps())
    while failed := _run(executor, [job], until_epoch, share):
        if restarts.is_hopeless(error := failed[0][1], job.checkpoints.saved_steps()):
            return error
    return None


def _run(
    executor: Executor, jobs: Sequence[Job], until_epoch: int | None, share: WorkerResources
) -> list[tuple[Job, BaseException]]:
    def last_epoch(job: Job) -> int:
        return until_epoch or job.params.epochs

    done = {job.key: len(executor.collect(job).history) for job in jobs}
    if not (jobs := [job for job in jobs if done[job.key] < last_epoch(job)]):
        return []
    works = [executor.work(job, until_epoch) for job in jobs]

    def trial(config: dict[str, int]) -> None:
        share.claim_threads()
        device = torch.device("cuda" if share.gpus and torch.cuda.is_available() else "cpu")
        clock, went_without = None, list[str]()
        for progress in works[config["job"]](device):
            clock = clock or time.process_time()  # once the libraries have loaded
            went_without += progress.went_without
            if epoch := progress.epoch:
                began, clock = clock, time.process_time()
                seconds = clock - began
                tune.report({"epoch": epoch.epoch, "seconds": seconds, "without": went_without})

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # or each failure is a traceback
    with (
        executor.launch(share, 1) as scratch,
        console.ProgressBar(
            f"Training {len(jobs)} trials, epoch", sum(map(last_epoch, jobs))
        ) as bar,
    ):
        follow = _Follow(bar, jobs, [done[job.key] for job in jobs])
        results = tune.Tuner(
            tune.with_resources(trial, share.resources),
            param_space={"job": tune.grid_search(range(len(jobs)))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(verbose=0, callbacks=[follow], **scratch.run_config),
        ).fit()
        errors = {follow.job_numbers[result.path]: result.error for result in results}  # type: ignore[attr-defined]
    failed = []
    for number, job in enumerate(jobs):
        error = errors.get(number)
        if len(executor.collect(job).history) < last_epoch(job):
            failed.append((job, getattr(error, "cause", error) or RuntimeError("it was cut short")))
        executor.tidy(job)
    for _, cause in failed:  # such as a full disk, which is no fault of the trial's
        if isinstance(cause, YoloforgeError | OSError) and not isinstance(cause, ModelError):
            raise cause
    return failed
