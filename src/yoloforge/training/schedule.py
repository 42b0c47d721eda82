"""The rates that change, or are chosen, with the length of a run."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Schedule:
    """Everything is sized from the length of the run, so that short runs train as well as long."""

    steps: int
    lr: float

    def rates(self, step: int) -> Tensor:
        """The learning rate, the weight that this step has in the EMA, and 1 during warm-up."""
        warm_up = max(1, round(0.05 * self.steps))
        factor = min((step + 1) / warm_up, (self.steps - step) / max(1, self.steps - warm_up))
        ema_weight = max(20 / self.steps, 8 / (step + 8))  # the second forgets the random start
        return torch.tensor([self.lr * factor, min(1, ema_weight), step < warm_up])

    @property
    def norm_momentum(self) -> float:
        return min(1, max(0.03, 20 / self.steps))

    def set_norm_momentum(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = self.norm_momentum
