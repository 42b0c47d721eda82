"""YOLOv7's loss: CIoU for boxes, and binary cross-entropy for objectness and classes."""

import torch
from torch import Tensor

from yoloforge.boxes import complete_iou
from yoloforge.config import AssignerName
from yoloforge.models.grid import CLASSES, OBJECTNESS, Grid
from yoloforge.training.assignment.matches import Matches, at_slots
from yoloforge.training.losses.base import Gains, Lesson, Loss, bce, on_slots, one_hot

_BALANCE = {3: (4, 1, 0.4), 4: (4, 1, 0.25, 0.06)}
"""The weight of each level's objectness, by the number of levels."""


class Yolov7Loss(Loss):
    slot_weights: Tensor

    def __init__(
        self, grid: Grid, assigner: AssignerName, gains: Gains, per_level: bool, smoothing: float
    ) -> None:
        super().__init__(grid, assigner, gains)
        self.per_level, self.smoothing = per_level, smoothing
        balance = torch.tensor(_BALANCE[len(grid.levels)]) / grid.level.bincount()
        self.register_buffer("slot_weights", balance[grid.level], persistent=False)

    def _terms(self, logits: Tensor, lesson: Lesson) -> Tensor:
        targets, matches, ignored, _ = lesson
        matched, weights = at_slots(logits, matches.slots), self._weights(matches)
        boxes = targets.boxes.take_along_dim(matches.boxes[..., None], 1)
        quality = complete_iou(self.grid.boxes(matched, matches.slots), boxes)
        box = ((1 - quality) * weights).sum()

        aims = on_slots(quality.detach().clamp(min=0), matches, logits.shape[1])
        counted = self.slot_weights * ((aims >= 0) | ~ignored)
        objectness = (bce(logits[..., OBJECTNESS], aims.clamp(min=0)) * counted).sum(1).mean()

        class_logits = matched[..., CLASSES]
        count = class_logits.shape[-1]
        is_right = one_hot(targets.classes.gather(1, matches.boxes), count)
        wanted = is_right * (1 - self.smoothing) + self.smoothing / 2
        classes = (bce(class_logits, wanted).mean(-1) * weights).sum() * (count > 1)
        return torch.stack([box, objectness, classes])

    def _weights(self, matches: Matches) -> Tensor:
        """Weights that average over all positives, or else over each level's. Both sum to L."""
        levels = len(self.grid.levels)
        if not self.per_level:
            return matches.positive * (levels / matches.positive.sum().clamp(min=1))
        on_level = one_hot(self.grid.level[matches.slots], levels) & matches.positive[..., None]
        return (on_level / on_level.sum((0, 1)).clamp(min=1)).sum(-1)
