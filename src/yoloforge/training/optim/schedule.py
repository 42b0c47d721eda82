"""The schedules of the learning rate, the EMA and batch norm's momentum."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yoloforge.config.schema import ScheduleName, TrainParams

_PUBLISHED_WARM_UP = 1000
_PUBLISHED_NORM_MOMENTUM = 0.03
_FEW_STEPS = 100


@dataclass(frozen=True)
class Schedule:
    """The schedule of a run of so many steps.

    The default, `linear`, sizes everything by the run's length, so short runs train as well as
    long ones. The others are the papers'.
    """

    steps: int
    lr: float
    name: ScheduleName = "linear"
    final_lr_factor: float = 0
    epochs: int = 1

    @classmethod
    def of(cls, params: TrainParams, steps: int) -> "Schedule":
        return cls(steps, params.lr, params.schedule, params.final_lr_factor, params.epochs)

    def rates(self, step: int) -> Tensor:
        """Return the learning rate, the step's weight in the EMA, and 1 in warm-up or else 0."""
        final = self.final_lr_factor
        done = step / self.steps
        warm_up = self.warm_up
        match self.name:
            case "linear":
                left = (self.steps - step) / max(1, self.steps - warm_up)
                factor = min((step + 1) / warm_up, final + (1 - final) * left)
                # The second term makes the average forget the initial weights.
                ema_weight = max(20 / self.steps, 8 / (step + 8))
            case "yolov7":
                factor = final + (1 - final) * (1 + math.cos(math.pi * done)) / 2
                factor *= min(1, (step + 1) / warm_up)
                ema_weight = 1 - 0.9999 * (1 - math.exp(-(step + 1) / 2000))
            case "yolov2":
                drops = (done >= 60 / 160) + (done >= 90 / 160)
                factor = min(1, (step + 1) / warm_up) ** 4 * final ** (drops / 2)
                ema_weight = 1
        return torch.tensor([self.lr * factor, min(1, ema_weight), step < warm_up])

    @property
    def warm_up(self) -> int:
        """The number of steps over which the learning rate rises."""
        if self.name == "linear":
            return max(1, round(0.05 * self.steps))
        if self.name == "yolov7":
            return max(_PUBLISHED_WARM_UP, 3 * self.steps // self.epochs)
        return _PUBLISHED_WARM_UP

    def shortfall(self, *, from_detector: bool) -> str | None:
        """Return a warning if the run is too short to learn much."""
        if self.name != "linear" and self.steps < 3 * self.warm_up:
            return (
                f"the {self.name} schedule warms up for {self.warm_up:,} steps, and the run has "
                f"only {self.steps:,}; raise train.epochs, or set train.schedule to linear"
            )
        if self.steps < _FEW_STEPS and not from_detector:
            return f"{self.steps} steps are too few to learn from scratch; raise train.epochs"
        return None

    @property
    def norm_momentum(self) -> float:
        """Batch norm's momentum, which is higher in a short run so that its statistics settle."""
        for_short_runs = min(1, 20 / self.steps) if self.name == "linear" else 0
        return max(_PUBLISHED_NORM_MOMENTUM, for_short_runs)

    def set_norm_momentum(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = self.norm_momentum
