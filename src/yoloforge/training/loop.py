"""The training loop: a plain generator, which serves Ray Train, a Tune trial and a test alike."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import distributed

from yoloforge.errors import ModelError
from yoloforge.training import devices
from yoloforge.training.checkpoint import Checkpoint, Epoch
from yoloforge.training.graphs import replayed_where_possible
from yoloforge.training.job import Job
from yoloforge.training.pool import Feed
from yoloforge.training.step import COUNTERS, Step
from yoloforge.training.validation import Validator

_CHECKPOINT_EVERY_S = 30


@dataclass(frozen=True)
class Progress:
    steps_done: int
    elapsed_s: float
    """Since this call's first step began."""
    waited_s: float
    """Of that time, for images to be read."""
    epoch: Epoch | None = None
    """Set on the step that ends an epoch."""


def train(job: Job, device: torch.device, until_epoch: int | None = None) -> Iterator[Progress]:
    """Trains from the job's checkpoint, if it has one, and leaves the result in that checkpoint.

    With several workers, each calls this once it has joined the process group, and only rank 0
    saves and yields. The schedule is always that of the whole run.
    """
    params, sampler, schedule = job.params, job.sampler, job.schedule
    rank = distributed.get_rank() if params.workers > 1 else 0
    last_epoch = until_epoch or params.epochs
    devices.prepare(device, deterministic=params.speed.deterministic)
    network, loaded = job.first_network()
    feed = Feed(job.decoded("train"), sampler, rank, device)
    step = Step(network, feed.pool, params, schedule, loaded.whole)
    take_step = replayed_where_possible(step, params, device)
    validate = Validator(job.split("val"), job.card.resolution, job.cache, params.workers)

    checkpoint = Checkpoint.load(job.checkpoint_path)
    for name, tensor in checkpoint.step_state.items():
        step.state()[name].copy_(tensor)
    checkpoint.step_state = step.state()
    draws = feed.draws(len(checkpoint.history) * sampler.steps_per_epoch)
    began = saved_at = time.monotonic()

    for number in range(len(checkpoint.history) + 1, last_epoch + 1):
        indices = range((number - 1) * sampler.steps_per_epoch, number * sampler.steps_per_epoch)
        for index in indices:
            rates = schedule.rates(index).to(device, non_blocking=True)
            take_step(next(draws), rates, sampler.side(index))
            if rank == 0:
                yield Progress(index + 1, time.monotonic() - began, feed.waited_s)
        epoch = _end_epoch(job, number, step, validate)
        if rank > 0:
            continue
        checkpoint.history.append(epoch)
        if checkpoint.best is epoch:
            checkpoint.best_weights = {k: v.clone() for k, v in step.ema.state_dict().items()}
        if number == last_epoch or time.monotonic() - saved_at > _CHECKPOINT_EVERY_S:
            checkpoint.save(job.checkpoint_path)
            saved_at = time.monotonic()
        yield Progress(indices.stop, time.monotonic() - began, feed.waited_s, epoch)


def _end_epoch(job: Job, number: int, step: Step, validate: Validator) -> Epoch:
    """Reads and clears the counters."""
    steps = job.sampler.steps_per_epoch
    step.average_over_workers()
    totals = dict(zip(COUNTERS, step.counters.tolist(), strict=True))
    step.counters.zero_()
    if (applied := steps - totals["skipped"]) < steps / 2:
        raise ModelError(f"epoch {number}: most steps had no finite gradient; lower train.lr")
    ap, ap50 = validate(step.ema) if job.is_scored(number) else (None, None)
    return Epoch(
        epoch=number,
        lr=round(job.schedule.rates(number * steps - 1)[0].item(), 8),
        box_loss=round(totals["box"] / applied, 6),
        objectness_loss=round(totals["objectness"] / applied, 6),
        class_loss=round(totals["classes"] / applied, 6),
        val_ap=ap,
        val_ap50=ap50,
        skipped_steps=round(totals["skipped"]),
        overflow_boxes=round(totals["overflow"] * job.params.workers),
        unmatched_share=round(totals["unmatched"] / (totals["boxes"] or 1), 4),
    )
