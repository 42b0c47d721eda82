"""One round of trials on Ray Tune. A trial is a plain function on one device."""

import logging
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import ray.exceptions
from ray import tune

from yoloforge import console
from yoloforge.cluster.runtime import Share
from yoloforge.errors import DatasetError, ModelError
from yoloforge.training.checkpoint import Checkpoint
from yoloforge.training.devices import best_device
from yoloforge.training.job import Job
from yoloforge.training.loop import train
from yoloforge.training.timing import record_seconds


class _ShowProgress(tune.Callback):
    def __init__(self, meter: console.Meter, epochs_done: list[int]) -> None:
        self._meter, self._epochs_done = meter, epochs_done

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a restore that we never ask for

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        for trial in trials:
            if epoch := trial.last_result.get("epoch"):
                self._epochs_done[trial.config["job"]] = epoch
        self._meter.show(sum(self._epochs_done))


def run_round(
    jobs: Sequence[Job], until_epoch: int | None = None, per_gpu: int = 1
) -> dict[str, str]:
    """Trains each job up to an epoch, or to its end. Gives why any failed, by the job's key.

    One that crashes is tried again alone, since its neighbours may have taken its memory.
    """
    share, reasons = Share.of_trial(per_gpu), {}
    for job, error in _run(jobs, until_epoch, share):
        if isinstance(error, ModelError):
            reasons[job.key] = str(error)
        elif again := _run([job], until_epoch, share):
            reasons[job.key] = _reason(again[0][1])
    return reasons


def _run(
    jobs: Sequence[Job], until_epoch: int | None, share: Share
) -> list[tuple[Job, BaseException]]:
    def last_epoch(job: Job) -> int:
        return until_epoch or job.params.epochs

    done = {job.key: len(Checkpoint.load(job.checkpoint_path).history) for job in jobs}
    if not (jobs := [job for job in jobs if done[job.key] < last_epoch(job)]):
        return []
    for job in jobs:
        job.decode_images()

    def trial(config: dict[str, int]) -> None:
        share.claim_threads()
        job, clock = jobs[config["job"]], None
        for progress in train(job, best_device(), until_epoch):
            clock = clock or time.process_time()  # once the libraries have loaded
            if epoch := progress.epoch:
                began, clock = clock, time.process_time()
                record_seconds(job.checkpoint_path, epoch.epoch, clock - began)
                tune.report({"epoch": epoch.epoch, "ap": epoch.val_ap})

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # or each failure is a traceback
    with (
        tempfile.TemporaryDirectory() as scratch,
        console.Meter(f"Training {len(jobs)} trials, epoch", sum(map(last_epoch, jobs))) as meter,
    ):
        show_progress = _ShowProgress(meter, [done[job.key] for job in jobs])
        results = tune.Tuner(
            tune.with_resources(trial, share.resources),
            param_space={"job": tune.grid_search(range(len(jobs)))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0, callbacks=[show_progress]),
        ).fit()
        errors = [results[number].error for number in range(len(jobs))]
    failed = [(job, getattr(e, "cause", e)) for job, e in zip(jobs, errors, strict=True) if e]
    for _, error in failed:
        if isinstance(error, DatasetError | OSError):  # as of a full disk: no fault of the trial's
            raise error
    return failed


def _reason(error: BaseException) -> str:
    """Ray's own messages hold addresses and ids, which differ from run to run."""
    if isinstance(error, ModelError):
        return str(error)
    remedy = "lower train.batch, or the model's size"
    if isinstance(error, ray.exceptions.RayActorError):
        return f"its process was killed, most likely for want of memory; {remedy}"
    if "memory" in f"{type(error).__name__} {error}".lower():
        return f"it ran out of memory; {remedy}"
    return f"{type(error).__name__}: {error}"
