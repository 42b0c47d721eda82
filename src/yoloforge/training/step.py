"""One training step, from random choices to updated EMA weights.

It is all tensor work of fixed shape on one device: it reads no value back, and copies none in.
"""

import copy
from collections.abc import Collection

import torch
from torch import Tensor, distributed, nn

from yoloforge.config import TrainParams, input_sides
from yoloforge.models.network import Network
from yoloforge.training.assignment.matches import unmatched
from yoloforge.training.augment import Augmenter
from yoloforge.training.losses.choice import loss_for
from yoloforge.training.optimiser import FlatModel, Optimiser
from yoloforge.training.pool import Pool
from yoloforge.training.sampling import Draw
from yoloforge.training.schedule import Schedule
from yoloforge.training.starting import freeze

COUNTERS = ("box", "objectness", "classes", "skipped", "overflow", "boxes", "unmatched")


class Step:
    """Trains `network`, which it moves to the pool's device. Under DDP if a process group is up.

    The tensors named in `pretrained` learn more slowly. Each input size has its own fixed shapes.
    """

    def __init__(
        self,
        network: Network,
        pool: Pool,
        params: TrainParams,
        schedule: Schedule,
        pretrained: Collection[str] = (),
    ) -> None:
        card, device = network.card, pool.pixels.device
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        freeze(network, params.freeze)
        schedule.set_norm_momentum(network)
        self.ema = copy.deepcopy(network).eval()
        self._live, self._averaged = FlatModel(network), FlatModel(self.ema)
        factors = dict.fromkeys(pretrained, params.pretrained_lr_factor)
        self._optimiser = Optimiser(self._live, params.weight_decay, factors)
        self._augment = Augmenter(pool, params.augment)
        self._losses = {
            side: loss_for(card, params.loss, side).to(device)
            for side in input_sides(card, params.augment.multi_scale)
        }
        self._network: nn.Module = network
        if distributed.is_initialized() and distributed.get_world_size() > 1:
            # Training never reads the running statistics, and only rank 0's are kept.
            self._network = nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)
        self.counters = torch.zeros(len(COUNTERS), device=device)
        """Running sums of `COUNTERS`, for the caller to read and clear."""

    def __call__(self, draw: Draw, rates: Tensor, side: int) -> None:
        live, loss, (lr, ema_weight, warming_up) = self._live, self._losses[side], rates
        batch, statistics = self._augment(draw, side), live.statistics.clone()
        self._optimiser.gradient.zero_()
        logits = self._network(batch.images)
        assignment = loss.assign(logits, batch.targets)
        terms = loss(logits, batch.targets, assignment, warming_up)
        terms.sum().backward()

        # The gradient is the mean over ranks, so they all agree on whether to undo the step.
        finite = self._optimiser.gradient.square().sum().isfinite()
        self._optimiser.step(lr, apply=finite)
        live.statistics.copy_(
            live.statistics.where(finite & live.statistics.isfinite(), statistics)
        )
        self._averaged.weights.lerp_(live.weights, ema_weight * finite)
        self._averaged.statistics.lerp_(live.statistics, ema_weight * finite)
        boxes = batch.targets.real.sum(), unmatched(assignment.lead, batch.targets)
        events = torch.stack([~finite, batch.overflow, *boxes])
        self.counters += torch.cat([terms.detach().where(finite, 0), events])

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves: copy from them to save the state, and into them to restore it."""
        return {
            "weights": self._live.weights,
            "statistics": self._live.statistics,
            "ema_weights": self._averaged.weights,
            "ema_statistics": self._averaged.statistics,
            "momentum": self._optimiser.momentum,
            "variance": self._optimiser.variance,
            "updates": self._optimiser.updates,
        }
