"""One round of the search on Ray Tune. A trial is a plain function on one device."""

import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from ray import tune

from yoloforge import console
from yoloforge.cluster.runtime import Share, available
from yoloforge.training.checkpoint import Checkpoint
from yoloforge.training.loop import Job, train


class _ShowProgress(tune.Callback):
    def __init__(self, meter: console.Meter) -> None:
        self._meter = meter

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a restore that we never ask for

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._meter.show(sum(trial.last_result.get("epoch", 0) for trial in trials))


def run_round(jobs: Sequence[Job], until_epoch: int) -> None:
    """Trains each job up to an epoch, but for those whose checkpoints are already there."""
    cpus, gpus = available()
    share = Share.of(min(len(jobs), gpus or cpus))  # the same whether or not the round was resumed
    jobs = [job for job in jobs if len(Checkpoint.load(job.checkpoint_path).history) < until_epoch]
    if not jobs:
        return
    for job in jobs:
        job.decode_images()

    def trial(config: dict[str, int]) -> None:
        share.claim_threads()
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        for progress in train(jobs[config["job"]], device, until_epoch):
            if progress.epoch:
                tune.report({"epoch": progress.epoch.epoch, "ap": progress.epoch.val_ap})

    title = f"Training {len(jobs)} trials to epoch {until_epoch}"
    with (
        tempfile.TemporaryDirectory() as scratch,
        console.Meter(title, len(jobs) * until_epoch) as meter,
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
