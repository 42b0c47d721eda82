"""One round of the search on Ray Tune. A trial is a plain function on one device."""

import tempfile
import time
from collections.abc import Sequence
from typing import Any

from ray import tune

from yoloforge import console
from yoloforge.cluster.runtime import Share, available
from yoloforge.training.checkpoint import Checkpoint
from yoloforge.training.devices import best_device
from yoloforge.training.job import Job
from yoloforge.training.loop import train
from yoloforge.training.timing import record_seconds


class _ShowProgress(tune.Callback):
    def __init__(self, meter: console.Meter) -> None:
        self._meter = meter

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a restore that we never ask for

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._meter.show(sum(trial.last_result.get("epoch", 0) for trial in trials))


def run_round(jobs: Sequence[Job], until_epoch: int | None = None) -> None:
    """Trains each job up to an epoch, or to its end, but for those that are already there."""
    cpus, gpus = available()
    share = Share.of(min(len(jobs), gpus or cpus))  # the same whether or not the round was resumed

    def last_epoch(job: Job) -> int:
        return until_epoch or job.params.epochs

    jobs = [j for j in jobs if len(Checkpoint.load(j.checkpoint_path).history) < last_epoch(j)]
    if not jobs:
        return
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

    with (
        tempfile.TemporaryDirectory() as scratch,
        console.Meter(f"Training {len(jobs)} trials, epoch", sum(map(last_epoch, jobs))) as meter,
    ):
        results = tune.Tuner(
            tune.with_resources(trial, share.resources),
            param_space={"job": tune.grid_search(range(len(jobs)))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=scratch, verbose=0, callbacks=[_ShowProgress(meter)]
            ),
        ).fit()
    for error in results.errors:
        raise getattr(error, "cause", error)
