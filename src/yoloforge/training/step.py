"""One training step, from random choices to updated EMA weights.

It is all tensor work of fixed shape on one device: it reads no value back, and copies none in.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from yoloforge.config.schema import TrainParams
from yoloforge.models.assigners.matches import unmatched
from yoloforge.models.losses.base import Loss
from yoloforge.models.losses.choice import loss_for
from yoloforge.models.network import Logits, Network
from yoloforge.structures.targets import Targets
from yoloforge.training.devices import has_bfloat16
from yoloforge.training.init_weights import freeze
from yoloforge.training.loader.augment import Augmenter
from yoloforge.training.loader.batch_loader import DeviceImageBuffer
from yoloforge.training.loader.sampler import AugmentDraw
from yoloforge.training.optim.optimisers import OPTIMISERS, FlatModel
from yoloforge.training.optim.schedule import Schedule
from yoloforge.training.sync_batchnorm import with_sync_batchnorm

COUNTERS = ("box", "objectness", "classes", "skipped", "overflow", "boxes", "unmatched")

Function = TypeVar("Function", bound=Callable[..., Any])


class Step:
    """Trains `network`, which it moves to the pool's device. Several workers share each gradient.

    The tensors named in `pretrained` learn more slowly. Each input size has its own fixed shapes.
    """

    def __init__(
        self,
        network: Network,
        pool: DeviceImageBuffer,
        params: TrainParams,
        schedule: Schedule,
        pretrained: Collection[str] = (),
    ) -> None:
        device, self._workers, self._passes = pool.device, params.workers, params.accumulate
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        freeze(network, params.freeze)
        schedule.set_norm_momentum(network)
        self.ema = copy.deepcopy(network).eval()
        self._live, self._averaged = FlatModel(network), FlatModel(self.ema)
        factors = dict.fromkeys(pretrained, params.pretrained_lr_factor)
        self._optimiser = OPTIMISERS[params.optimiser](self._live, params, factors)
        self._loss_at = cache(lambda side: loss_for(network.spec, params.loss, side).to(device))

        def built(function: Function) -> Function:
            return _compiled(function) if params.speed.compile else function

        is_mixed = params.speed.mixed_precision and has_bfloat16(device)
        self._augment = built(Augmenter(pool, params.augment))
        forward = in_bfloat16(network, device) if is_mixed else network
        is_synchronised = params.sync_norm and params.workers > 1
        self._network = built(with_sync_batchnorm(forward) if is_synchronised else forward)
        self.compute_loss = built(compute_loss)
        self.counters = torch.zeros(len(COUNTERS), device=device)
        """Running sums of `COUNTERS`, for the caller to read and clear."""
        self.undone_in_a_row = torch.zeros((), device=device)

    def __call__(self, draw: AugmentDraw, rates: Tensor, side: int) -> None:
        live, gradient = self._live, self._optimiser.gradient.zero_()
        lr, ema_weight, warming_up = rates
        batch, statistics = self._augment(draw, side), live.statistics.clone()
        parts = zip(*(x.chunk(self._passes) for x in (batch.images, *batch.targets)), strict=True)
        passes = [self._learn(images, Targets(*rest), side, warming_up) for images, *rest in parts]
        terms, left_out = (torch.stack(values).sum(0) for values in zip(*passes, strict=True))
        if self._workers > 1:  # after which they all agree on whether to undo the step
            distributed.all_reduce(gradient)

        finite = torch.linalg.vector_norm(gradient).isfinite()
        self._optimiser.step(lr, apply=finite)
        live.statistics.copy_(
            live.statistics.where(finite & live.statistics.isfinite(), statistics)
        )
        self._averaged.weights.lerp_(live.weights, ema_weight * finite)
        self._averaged.statistics.lerp_(live.statistics, ema_weight * finite)
        events = torch.stack([~finite, batch.overflow, batch.targets.valid.sum(), left_out])
        self.counters += torch.cat([terms.where(finite, 0), events])
        self.undone_in_a_row.add_(1).mul_(~finite)

    def _learn(
        self, images: Tensor, targets: Targets, side: int, warming_up: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Adds one pass to the gradient."""
        logits = self._network(images)
        terms, left_out = self.compute_loss(self._loss_at(side), logits, targets, warming_up)
        (terms.sum() / (self._workers * self._passes)).backward()
        return terms.detach() / self._passes, left_out

    def average_over_workers(self) -> None:
        """Between these calls each has counters and batch-norm statistics of its own."""
        if self._workers > 1:
            for tensor in self._own().values():
                first = tensor.clone()
                distributed.broadcast(first, 0)
                distributed.all_reduce(tensor.sub_(first))  # so that equal values stay exact
                tensor.div_(self._workers).add_(first)

    def state(self) -> dict[str, Tensor]:
        """All that a resumed run needs, with a row of what is each worker's own. Each calls it."""
        own = {name: tensor.repeat(self._workers, 1) for name, tensor in self._own().items()}
        if self._workers > 1:
            for name, tensor in self._own().items():
                distributed.all_gather(list(own[name]), tensor)
        return self._shared() | own

    def restore(self, state: Mapping[str, Tensor], rank: int) -> None:
        for name, tensor in self._shared().items():
            tensor.copy_(state[name])
        for name, tensor in self._own().items():
            tensor.copy_(state[name][rank])

    def _shared(self) -> dict[str, Tensor]:
        return {
            "weights": self._live.weights,
            "ema_weights": self._averaged.weights,
            "undone_in_a_row": self.undone_in_a_row,
            **self._optimiser.state,
        }

    def _own(self) -> dict[str, Tensor]:
        return {
            "statistics": self._live.statistics,
            "ema_statistics": self._averaged.statistics,
            "counters": self.counters,
        }


def in_bfloat16(network: Network, device: torch.device) -> Callable[[Tensor], Logits]:
    """Only the layers. It has too few digits for boxes, so the logits come out as float32."""

    def forward(images: Tensor) -> Logits:
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            lead, aux = network(images)
        return Logits(lead.float(), None if aux is None else aux.float())

    return forward


def compute_loss(
    loss: Loss, logits: Logits, targets: Targets, warming_up: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss's terms, and how many boxes got no slot."""
    assignment = loss.assign(logits, targets)
    return loss(logits, targets, assignment, warming_up), unmatched(assignment.lead, targets)


def _compiled(function: Function) -> Function:
    """Anew for each input size, of which there may be more than PyTorch expects."""
    compiled: Any = torch.compile(function, dynamic=False)
    torch._dynamo.config.recompile_limit = 256
    return compiled
