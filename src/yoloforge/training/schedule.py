"""The rates that change, or are chosen, with the length of a run."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yoloforge.config import ScheduleName

_PUBLISHED_WARM_UP, _PUBLISHED_NORM_MOMENTUM = 1000, 0.03


@dataclass(frozen=True)
class Schedule:
    """Ours is `linear`. It sizes all from the run's length, so short runs train as well as long."""

    steps: int
    lr: float
    name: ScheduleName = "linear"
    final_lr_factor: float = 0
    epochs: int = 1

    def rates(self, step: int) -> Tensor:
        """The learning rate, the weight that this step has in the EMA, and 1 during warm-up."""
        final, done = self.final_lr_factor, step / self.steps
        match self.name:
            case "linear":
                warm_up = max(1, round(0.05 * self.steps))
                left = (self.steps - step) / max(1, self.steps - warm_up)
                factor = min((step + 1) / warm_up, final + (1 - final) * left)
                ema_weight = max(20 / self.steps, 8 / (step + 8))  # the second forgets the start
            case "yolov7":
                warm_up = max(_PUBLISHED_WARM_UP, 3 * self.steps // self.epochs)
                factor = final + (1 - final) * (1 + math.cos(math.pi * done)) / 2
                factor *= min(1, (step + 1) / warm_up)
                ema_weight = 1 - 0.9999 * (1 - math.exp(-(step + 1) / 2000))
            case "yolov2":
                warm_up, drops = _PUBLISHED_WARM_UP, (done >= 60 / 160) + (done >= 90 / 160)
                factor = min(1, (step + 1) / warm_up) ** 4 * final ** (drops / 2)
                ema_weight = 1
        return torch.tensor([self.lr * factor, min(1, ema_weight), step < warm_up])

    @property
    def norm_momentum(self) -> float:
        for_short_runs = min(1, 20 / self.steps) if self.name == "linear" else 0
        return max(_PUBLISHED_NORM_MOMENTUM, for_short_runs)

    def set_norm_momentum(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = self.norm_momentum
