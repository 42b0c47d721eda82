"""The training loop: a plain generator, which serves Ray Train, a Tune trial and a test alike."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import distributed

from yoloforge.errors import ModelError
from yoloforge.training import devices
from yoloforge.training.checkpoint import Checkpoint, CheckpointStore, Epoch
from yoloforge.training.cuda_graphs import graphed_where_possible
from yoloforge.training.job import Job
from yoloforge.training.loader.batch_loader import BatchLoader
from yoloforge.training.step import COUNTERS, Step
from yoloforge.training.validation import Validator

_SAVING_SHARE = 0.05
_MOST_UNDONE = 25
"""Steps in a row. The count is read this seldom too, since reading it holds up a GPU."""


@dataclass(frozen=True)
class Progress:
    steps_done: int
    resumed_at: int
    """The steps that were done before this call."""
    elapsed_s: float
    """Since this call's first step began."""
    waited_s: float
    """Of that time, for images to be read."""
    epoch: Epoch | None = None
    """Set on the step that ends an epoch."""
    went_without: tuple[str, ...] = ()
    """What of `train.speed` this step has found that the network cannot have, and why."""


def train(
    job: Job,
    device: torch.device,
    until_epoch: int | None = None,
    checkpoint_store: CheckpointStore | None = None,
) -> Iterator[Progress]:
    """Trains from the latest checkpoint, and leaves the result there: by default, in the cache.

    With several workers, each calls this once it has joined the process group, and only rank 0
    loads, saves and yields. The schedule is always that of the whole run.
    """
    params, sampler, schedule = job.params, job.sampler, job.schedule
    checkpoint_store = checkpoint_store or job.checkpoints
    rank = distributed.get_rank() if params.workers > 1 else 0
    devices.prepare(device, deterministic=params.speed.deterministic)
    job.decode_images()
    network, loaded = job.initial_network()
    feed = BatchLoader(job.decoded("train"), sampler, rank, device)
    step = Step(network, feed.pool, params, schedule, loaded.whole)
    went_without: list[str] = []
    take_step = graphed_where_possible(step, params, device, went_without.append)
    validate = Validator(job.split("val"), job.spec.resolution, job.cache, params.workers)

    shared = [checkpoint_store.latest() if rank == 0 else Checkpoint()]
    if params.workers > 1:
        distributed.broadcast_object_list(shared)
    (checkpoint,), last_epoch = shared, until_epoch or params.epochs
    if is_over := checkpoint.has_reached(last_epoch, params):
        return
    if first_step := checkpoint.steps:
        step.restore(checkpoint.step_state, rank)
    draws, began = feed.draws(first_step), time.monotonic()
    save_at = began + job.checkpoint_seconds

    while not is_over:
        rates = schedule.rates(checkpoint.steps).to(device, non_blocking=True)
        take_step(next(draws), rates, sampler.side(checkpoint.steps))
        checkpoint.steps, epoch = checkpoint.steps + 1, None
        if checkpoint.steps % _MOST_UNDONE == 0 and step.undone_in_a_row >= _MOST_UNDONE:
            raise ModelError(
                f"step {checkpoint.steps:,}: the last {_MOST_UNDONE} steps had no finite gradient; "
                "lower train.lr"
            )
        if checkpoint.steps % sampler.steps_per_epoch == 0:
            epoch = _end_epoch(job, len(checkpoint.history) + 1, step, validate)
            checkpoint.history.append(epoch)
            if checkpoint.best is epoch:
                checkpoint.best_weights = {k: v.clone() for k, v in step.ema.state_dict().items()}
            is_over = checkpoint.has_reached(last_epoch, params)

        is_due = torch.tensor(is_over or time.monotonic() >= save_at)
        if params.workers > 1:  # on the host, where it holds up no GPU
            distributed.broadcast(is_due, 0)
        if is_due:
            saving_since, checkpoint.step_state = time.monotonic(), step.state()
            if rank == 0:
                checkpoint_store.put(checkpoint)
            cost_s = time.monotonic() - saving_since
            save_at = saving_since + max(job.checkpoint_seconds, cost_s / _SAVING_SHARE)
        if rank == 0:
            elapsed_s = time.monotonic() - began
            news = tuple(went_without)
            yield Progress(checkpoint.steps, first_step, elapsed_s, feed.waited_s, epoch, news)
        went_without.clear()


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
