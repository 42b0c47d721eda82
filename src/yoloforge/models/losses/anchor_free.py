"""The anchor-free head's loss: class scores that learn a box's quality, CIoU, and DFL.

This is the generalised focal loss's design (Li et al., 2020), without the focal weights.
"""

import torch
from torch import Tensor

from yoloforge.models.decoders import BINS, POINT_CLASSES, SIDES, PointDecoder
from yoloforge.models.losses.base import HeadTargets, Loss, bce, on_slots, one_hot
from yoloforge.structures.boxes import complete_iou, iou

_DISTRIBUTION_SHARE = 1.5 / 7.5
"""DFL is part of the box term, at this weight beside CIoU."""


class AnchorFreeLoss(Loss):
    decoder: PointDecoder

    def _terms(self, logits: Tensor, head_targets: HeadTargets) -> Tensor:
        targets, matches, ignored, _ = head_targets
        owner = on_slots(matches.boxes, matches, logits.shape[1])  # a point serves one box at most
        positive, owner = owner >= 0, owner.clamp(min=0)
        boxes, predicted = (
            targets.boxes.take_along_dim(owner[..., None], 1),
            self.decoder.boxes(logits),
        )
        if matches.soft_targets is None:
            soft_targets = iou(predicted.detach(), boxes) * positive
        else:
            soft_targets = on_slots(matches.soft_targets, matches, logits.shape[1]) * positive

        misplaced = 1 - complete_iou(predicted, boxes)
        box = (
            soft_targets * (misplaced + _DISTRIBUTION_SHARE * self._distribution(logits, boxes))
        ).sum()

        class_logits = logits[..., POINT_CLASSES]
        wanted = (
            one_hot(targets.classes.gather(1, owner), class_logits.shape[-1])
            * soft_targets[..., None]
        )
        classes = (bce(class_logits, wanted).sum(-1) * (positive | ~ignored)).sum()
        return torch.stack([box, torch.zeros_like(box), classes]) / soft_targets.sum().clamp(min=1)

    def _distribution(self, logits: Tensor, boxes: Tensor) -> Tensor:
        """Cross-entropy on the two bins around each side's true distance: [batch, slot]."""
        points, stride = self.decoder.points(), self.decoder.places()[1]
        cells = torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1) / stride
        cells = cells.clamp(0, BINS - 1.01)[..., None]
        probs = logits[..., SIDES].unflatten(-1, (4, BINS)).log_softmax(-1)
        below, above = (probs.gather(-1, cells.long() + step) for step in (0, 1))
        return -below.lerp(above, cells.frac()).mean((-2, -1))
