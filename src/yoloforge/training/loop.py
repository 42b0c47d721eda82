"""The training loop: a plain generator, which serves Ray Train, a Tune trial and a test alike."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, distributed

from yoloforge.config import TrainParams, input_sides
from yoloforge.data.store import Split
from yoloforge.errors import ModelError
from yoloforge.files import digest
from yoloforge.models.card import Card
from yoloforge.models.network import Network
from yoloforge.models.storage import Weights
from yoloforge.pretrained.transfer import Transfer
from yoloforge.training.checkpoint import Checkpoint, Epoch
from yoloforge.training.devices import make_reproducible
from yoloforge.training.pool import Pool, as_input, cache_pixels, load_pixels
from yoloforge.training.sampling import Sampler
from yoloforge.training.schedule import Schedule
from yoloforge.training.starting import Start, first_network
from yoloforge.training.step import COUNTERS, Step
from yoloforge.training.validation import Validator

_CHECKPOINT_EVERY_S = 30
_SAMPLE_IMAGES = 16


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that decides a training run. Paths are absolute, since workers run in other folders."""

    dataset: Path
    cache: Path
    card: Card
    params: TrainParams
    seed: int
    code: str
    """A fingerprint of the training code."""
    start: Start | None = None
    validates_each_epoch: bool = True
    """Otherwise only after the last."""

    def split(self, name: str) -> Split:
        return Split(self.dataset, name)

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(
            seed=self.seed,
            images=len(self.split("train")),
            batch=self.params.batch,
            epochs=self.params.epochs,
            params=self.params.augment,
            sides=input_sides(self.card, self.params.augment.multi_scale),
            ranks=self.params.workers,
        )

    @cached_property
    def dataset_hash(self) -> str:
        return digest([self.split(name).digest for name in ("train", "val")])

    @property
    def key(self) -> str:
        settings = asdict(self.card), asdict(self.params), self.seed, self.validates_each_epoch
        return digest(self.dataset_hash, settings, self.start and self.start.digest, self.code)

    @property
    def checkpoint_path(self) -> Path:
        return self.cache / "checkpoints" / f"{self.key}.safetensors"

    def decode_images(self) -> None:
        """Fills the cache ahead of the workers, so that they do not each do it."""
        for name in ("train", "val"):
            cache_pixels(self.split(name), self.card.resolution, self.cache)

    def first_network(self) -> tuple[Network, Transfer]:
        pixels = load_pixels(self.split("train"), self.card.resolution, self.cache)
        sample = pixels[:: math.ceil(len(pixels) / _SAMPLE_IMAGES)]
        return first_network(self.card, self.seed, self.start, as_input(sample))

    def best_network(self) -> Network:
        return Weights(self.card, Checkpoint.load(self.checkpoint_path).best_weights).network()


@dataclass(frozen=True)
class Progress:
    steps_done: int
    epoch: Epoch | None = None
    """Set on the step that ends an epoch."""


def train(job: Job, device: torch.device, until_epoch: int | None = None) -> Iterator[Progress]:
    """Trains from the job's checkpoint, if it has one, and leaves the result in that checkpoint.

    With several workers, each calls this once it has joined the process group, and only rank 0
    validates, saves and yields. The schedule is always that of the whole run.
    """
    rank = distributed.get_rank() if job.params.workers > 1 else 0
    sampler, schedule = job.sampler, Schedule(job.sampler.steps, job.params.lr)
    last_epoch = until_epoch or job.params.epochs
    step = _make_step(job, schedule, device)
    validate = Validator(job.split("val"), job.card.resolution, job.cache, job.params.batch)
    checkpoint, saved_at = Checkpoint.load(job.checkpoint_path), time.monotonic()
    for name, tensor in checkpoint.step_state.items():
        step.state()[name].copy_(tensor)
    checkpoint.step_state = step.state()

    for number in range(len(checkpoint.history) + 1, last_epoch + 1):
        indices = range((number - 1) * sampler.steps_per_epoch, number * sampler.steps_per_epoch)
        for index in indices:
            draw, rates = sampler.draw(index, rank).to(device), schedule.rates(index).to(device)
            step(draw, rates, sampler.side(index))
            if rank == 0:
                yield Progress(index + 1)
        totals = _collect(step.counters, job.params.workers)
        if totals["skipped"] == len(indices):
            raise ModelError(f"epoch {number}: no step had a finite gradient; lower train.lr")
        if rank > 0:
            continue

        is_scored = job.validates_each_epoch or number == job.params.epochs
        ap, ap50 = validate(step.ema) if is_scored else (None, None)
        applied = len(indices) - totals["skipped"]
        epoch = Epoch(
            epoch=number,
            lr=round(schedule.rates(indices[-1])[0].item(), 8),
            box_loss=round(totals["box"] / applied, 6),
            objectness_loss=round(totals["objectness"] / applied, 6),
            class_loss=round(totals["classes"] / applied, 6),
            val_ap=ap,
            val_ap50=ap50,
            skipped_steps=round(totals["skipped"]),
            overflow_boxes=round(totals["overflow"] * job.params.workers),
            unmatched_share=round(totals["unmatched"] / (totals["boxes"] or 1), 4),
        )
        checkpoint.history.append(epoch)
        if checkpoint.best is epoch:
            checkpoint.best_weights = {k: v.clone() for k, v in step.ema.state_dict().items()}
        if number == last_epoch or time.monotonic() - saved_at > _CHECKPOINT_EVERY_S:
            checkpoint.save(job.checkpoint_path)
            saved_at = time.monotonic()
        yield Progress(indices.stop, epoch)


def _make_step(job: Job, schedule: Schedule, device: torch.device) -> Step:
    make_reproducible(device)
    network, loaded = job.first_network()
    pool = Pool.load(job.split("train"), job.card.resolution, job.cache, device)
    return Step(network, pool, job.params, schedule, loaded.whole)


def _collect(counters: Tensor, workers: int) -> dict[str, float]:
    """Reads and clears the counters, as means over the workers."""
    if workers > 1:
        distributed.all_reduce(counters)
    totals = dict(zip(COUNTERS, (counters / workers).tolist(), strict=True))
    counters.zero_()
    return totals
