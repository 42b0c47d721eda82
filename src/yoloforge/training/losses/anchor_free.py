"""The anchor-free head's loss: class scores that learn a box's quality, CIoU, and DFL.

This is the generalised focal loss's design (Li et al., 2020), without the focal weights.
"""

import torch
from torch import Tensor

from yoloforge.boxes import complete_iou, iou
from yoloforge.models.grid import BINS, POINT_CLASSES, SIDES, PointGrid
from yoloforge.training.losses.base import Lesson, Loss, bce, on_slots, one_hot

_DISTRIBUTION_SHARE = 1.5 / 7.5
"""DFL is part of the box term, at this weight beside CIoU."""


class AnchorFreeLoss(Loss):
    grid: PointGrid

    def _terms(self, logits: Tensor, lesson: Lesson) -> Tensor:
        targets, matches, ignored, _ = lesson
        owner = on_slots(matches.boxes, matches, logits.shape[1])  # a point serves one box at most
        positive, owner = owner >= 0, owner.clamp(min=0)
        boxes, predicted = (
            targets.boxes.take_along_dim(owner[..., None], 1),
            self.grid.boxes(logits),
        )
        if matches.aims is None:
            aims = iou(predicted.detach(), boxes) * positive
        else:
            aims = on_slots(matches.aims, matches, logits.shape[1]) * positive

        misplaced = 1 - complete_iou(predicted, boxes)
        box = (aims * (misplaced + _DISTRIBUTION_SHARE * self._distribution(logits, boxes))).sum()

        class_logits = logits[..., POINT_CLASSES]
        wanted = one_hot(targets.classes.gather(1, owner), class_logits.shape[-1]) * aims[..., None]
        classes = (bce(class_logits, wanted).sum(-1) * (positive | ~ignored)).sum()
        return torch.stack([box, torch.zeros_like(box), classes]) / aims.sum().clamp(min=1)

    def _distribution(self, logits: Tensor, boxes: Tensor) -> Tensor:
        """Cross-entropy on the two bins around each side's true distance: [batch, slot]."""
        points, stride = self.grid.points(), self.grid.places()[1]
        cells = torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1) / stride
        cells = cells.clamp(0, BINS - 1.01)[..., None]
        beliefs = logits[..., SIDES].unflatten(-1, (4, BINS)).log_softmax(-1)
        below, above = (beliefs.gather(-1, cells.long() + step) for step in (0, 1))
        return -below.lerp(above, cells.frac()).mean((-2, -1))
