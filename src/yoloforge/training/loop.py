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

_LOSS_TERMS = slice(3)
"""The counters that hold the box, objectness and class losses."""
_SAVING_SHARE = 0.05
_MOST_UNDONE = 25
"""How many steps in a row may be undone. A GPU's counters are read no more often."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The state of a training after one step."""

    steps_done: int
    resumed_at: int
    """The steps that were done before this call."""
    elapsed_s: float
    """The time since this call's first step began."""
    waited_s: float
    """The part of that time that was spent waiting for images."""
    loss: float | None
    """The mean loss of this epoch so far, when it was last read."""
    epoch: Epoch | None
    """The epoch that this step has ended, if it has."""
    went_without: tuple[str, ...]
    """The parts of `train.speed` that this step has found the network to rule out, and why."""


def train(
    job: Job,
    device: torch.device,
    until_epoch: int | None = None,
    checkpoint_store: CheckpointStore | None = None,
) -> Iterator[Progress]:
    """Train from the latest checkpoint, and leave the result in its store: by default, the cache.

    With several workers, each calls this once it has joined the process group, and only rank 0
    loads, saves and yields. The schedule is always that of the whole run.
    """
    params = job.params
    sampler = job.sampler
    schedule = job.schedule
    checkpoint_store = checkpoint_store or job.checkpoints
    rank = distributed.get_rank() if params.workers > 1 else 0
    devices.prepare(device, deterministic=params.speed.deterministic)
    job.decode_images()
    network, loaded = job.initial_network()
    loader = BatchLoader(job.cached_dataset("train"), sampler, rank, device)
    step = Step(network, loader.buffer, params, schedule, loaded.whole)
    went_without: list[str] = []
    take_step = graphed_where_possible(step, params, device, went_without.append)
    validate = Validator(job.split("val"), job.spec.resolution, job.cache, params.workers)

    checkpoint = _broadcast_checkpoint(checkpoint_store, rank, params.workers)
    last_epoch = until_epoch or params.epochs
    is_over = checkpoint.has_reached(last_epoch, params)
    first_step = checkpoint.steps
    if first_step and not is_over:
        step.restore(checkpoint.step_state, rank)
    draws = loader.draws(first_step)
    began = time.monotonic()
    save_at = began + job.checkpoint_seconds
    loss = None

    while not is_over:
        rates = schedule.rates(checkpoint.steps).to(device, non_blocking=True)
        take_step(next(draws), rates, sampler.side(checkpoint.steps))
        steps_in_epoch = checkpoint.steps % sampler.steps_per_epoch + 1
        checkpoint.steps += 1
        is_checked = checkpoint.steps % _MOST_UNDONE == 0
        if is_checked and step.undone_in_a_row >= _MOST_UNDONE:
            raise ModelError(
                f"step {checkpoint.steps:,}: the last {_MOST_UNDONE} steps had no finite gradient; "
                "lower train.lr"
            )
        if is_checked or device.type == "cpu":
            loss = step.counters[_LOSS_TERMS].sum().item() / steps_in_epoch

        epoch = None
        if steps_in_epoch == sampler.steps_per_epoch:
            epoch = _end_epoch(job, len(checkpoint.history) + 1, step, validate)
            checkpoint.history.append(epoch)
            if checkpoint.best is epoch:
                checkpoint.best_weights = {k: v.clone() for k, v in step.ema.state_dict().items()}
            is_over = checkpoint.has_reached(last_epoch, params)

        is_due = torch.tensor(is_over or time.monotonic() >= save_at)
        if params.workers > 1:  # on the host, where it holds up no GPU
            distributed.broadcast(is_due, 0)
        if is_due:
            saving_since = time.monotonic()
            checkpoint.step_state = step.state()
            if rank == 0:
                checkpoint_store.put(checkpoint)
            cost_s = time.monotonic() - saving_since
            save_at = saving_since + max(job.checkpoint_seconds, cost_s / _SAVING_SHARE)
        if rank == 0:
            yield Progress(
                steps_done=checkpoint.steps,
                resumed_at=first_step,
                elapsed_s=time.monotonic() - began,
                waited_s=loader.waited_s,
                loss=loss,
                epoch=epoch,
                went_without=tuple(went_without),
            )
        went_without.clear()


def _broadcast_checkpoint(store: CheckpointStore, rank: int, workers: int) -> Checkpoint:
    """Return the latest checkpoint, which rank 0 reads for all."""
    shared = [store.latest() if rank == 0 else Checkpoint()]
    if workers > 1:
        distributed.broadcast_object_list(shared)
    return shared[0]


def _end_epoch(job: Job, number: int, step: Step, validate: Validator) -> Epoch:
    """Sum up an epoch from the step's counters, which it clears, and validate if that is due."""
    steps = job.sampler.steps_per_epoch
    step.average_over_workers()
    totals = dict(zip(COUNTERS, step.counters.tolist(), strict=True))
    step.counters.zero_()
    applied = steps - totals["skipped"]
    if applied < steps / 2:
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
