"""One training step, from random choices to updated EMA weights.

It is all tensor work of fixed shape on one device: it reads no value back, and copies none in.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

from yoloforge.config.schema import TrainParams
from yoloforge.models.assigners.matches import unmatched
from yoloforge.models.heads import Logits
from yoloforge.models.losses.base import Loss
from yoloforge.models.network import Network, build_loss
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

_MOST_COMPILATIONS = 256
"""The limit on the input sizes that one function is compiled for. PyTorch's own is 8."""

Function = TypeVar("Function", bound=Callable[..., Any])


class Step:
    """The training step of `network`, which is moved to the image buffer's device.

    Several workers share each gradient. The tensors named in `pretrained` have a lower learning
    rate. Each input size has its own fixed shapes.
    """

    def __init__(
        self,
        network: Network,
        buffer: DeviceImageBuffer,
        params: TrainParams,
        schedule: Schedule,
        pretrained: Collection[str] = (),
    ) -> None:
        device = buffer.device
        self._workers = params.workers
        self._passes = params.accumulate
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        freeze(network, params.freeze, pretrained)
        schedule.set_norm_momentum(network)
        self.ema = copy.deepcopy(network).eval()
        self._live = FlatModel(network, network.parameter_groups())
        self._averaged = FlatModel(self.ema, self.ema.parameter_groups())
        factors = dict.fromkeys(pretrained, params.pretrained_lr_factor)
        self._optimiser = OPTIMISERS[params.optimiser](self._live, params, factors)
        self._loss_at = cache(lambda side: build_loss(network.spec, params.loss, side).to(device))

        def maybe_compiled(function: Function) -> Function:
            return _compiled(function) if params.speed.compile else function

        is_mixed = params.speed.mixed_precision and has_bfloat16(device)
        self._augment = maybe_compiled(Augmenter(buffer, params.augment))
        forward = in_bfloat16(network, device) if is_mixed else network
        is_synchronised = params.sync_norm and params.workers > 1
        self._network = maybe_compiled(with_sync_batchnorm(forward) if is_synchronised else forward)
        self.compute_loss = maybe_compiled(compute_loss)
        self.counters = torch.zeros(len(COUNTERS), device=device)
        """Running sums of `COUNTERS`, for the caller to read and clear."""
        self.undone_in_a_row = torch.zeros((), device=device)
        """How many steps in a row were skipped, because their gradient was not finite."""

    def __call__(self, draw: AugmentDraw, rates: Tensor, side: int) -> None:
        """Take one step at input size `side`. `rates` are the step's, from `Schedule.rates`."""
        live = self._live
        lr, ema_weight, warming_up = rates
        gradient = self._optimiser.gradient.zero_()
        batch = self._augment(draw, side)
        statistics_before = live.statistics.clone()
        parts = zip(*(x.chunk(self._passes) for x in (batch.images, *batch.targets)), strict=True)
        passes = [self._learn(images, Targets(*rest), side, warming_up) for images, *rest in parts]
        terms, unmatched_count = (torch.stack(each).sum(0) for each in zip(*passes, strict=True))
        if self._workers > 1:
            # With one gradient, all workers agree on whether to skip the step.
            distributed.all_reduce(gradient)

        finite = torch.linalg.vector_norm(gradient).isfinite()
        self._optimiser.step(lr, apply=finite)
        is_kept = finite & live.statistics.isfinite()
        live.statistics.copy_(live.statistics.where(is_kept, statistics_before))
        self._averaged.weights.lerp_(live.weights, ema_weight * finite)
        self._averaged.statistics.lerp_(live.statistics, ema_weight * finite)
        events = torch.stack([~finite, batch.overflow, batch.targets.valid.sum(), unmatched_count])
        self.counters += torch.cat([terms.where(finite, 0), events])
        self.undone_in_a_row.add_(1).mul_(~finite)

    def _learn(
        self, images: Tensor, targets: Targets, side: int, warming_up: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Add one pass to the gradient, and return its loss terms and its unmatched boxes."""
        logits = self._network(images)
        terms, unmatched_count = self.compute_loss(self._loss_at(side), logits, targets, warming_up)
        (terms.sum() / (self._workers * self._passes)).backward()
        return terms.detach() / self._passes, unmatched_count

    def average_over_workers(self) -> None:
        """Average the counters and batch-norm statistics, which each worker keeps for itself."""
        if self._workers > 1:
            for tensor in self._per_worker().values():
                first = tensor.clone()
                distributed.broadcast(first, 0)
                # Averaging the differences from the first worker keeps equal values exact.
                distributed.all_reduce(tensor.sub_(first))
                tensor.div_(self._workers).add_(first)

    def state(self) -> dict[str, Tensor]:
        """Return all that a resumed run needs. Every worker must call this.

        What the workers do not share has one row for each of them.
        """
        rows = {
            name: tensor.repeat(self._workers, 1) for name, tensor in self._per_worker().items()
        }
        if self._workers > 1:
            for name, tensor in self._per_worker().items():
                distributed.all_gather(list(rows[name]), tensor)
        return self._shared() | rows

    def restore(self, state: Mapping[str, Tensor], rank: int) -> None:
        """Load a `state`, of which this worker takes row `rank` of what is not shared."""
        for name, tensor in self._shared().items():
            tensor.copy_(state[name])
        for name, tensor in self._per_worker().items():
            tensor.copy_(state[name][rank])

    def _shared(self) -> dict[str, Tensor]:
        return {
            "weights": self._live.weights,
            "ema_weights": self._averaged.weights,
            "undone_in_a_row": self.undone_in_a_row,
            **self._optimiser.state,
        }

    def _per_worker(self) -> dict[str, Tensor]:
        return {
            "statistics": self._live.statistics,
            "ema_statistics": self._averaged.statistics,
            "counters": self.counters,
        }


def in_bfloat16(network: Network, device: torch.device) -> Callable[[Tensor], Logits]:
    """Return the network's forward pass under bfloat16 autocast.

    That type has too few digits for boxes, so the logits come out as float32.
    """

    def forward(images: Tensor) -> Logits:
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            lead, aux = network(images)
        return Logits(lead.float(), None if aux is None else aux.float())

    return forward


def compute_loss(
    loss: Loss, logits: Logits, targets: Targets, warming_up: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the loss's terms, and how many boxes got no slot."""
    assignment = loss.assign(logits, targets)
    return loss(logits, targets, assignment, warming_up), unmatched(assignment.lead, targets)


def _compiled(function: Function) -> Function:
    """Return the function under `torch.compile`, which compiles it anew for each input size."""
    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        with torch.compiler.config.patch(recompile_limit=_MOST_COMPILATIONS):  # type: ignore[attr-defined]
            return compiled(*arguments)

    return cast(Function, call)
