"""The anchor-free head's loss: class scores that learn a box's quality, CIoU, and DFL.

This is the generalised focal loss's design (Li et al., 2020), without the focal weights.
"""

import torch
from torch import Tensor

from yoloforge.models.decoders import BINS, POINT_CLASSES, SIDES, PointDecoder
from yoloforge.models.losses.base import HeadTargets, Loss, bce, on_slots, one_hot
from yoloforge.structures.boxes import complete_iou, iou

_DFL_WEIGHT = 1.5 / 7.5
"""The weight of the distribution focal loss (DFL) beside CIoU, within the box term."""


class AnchorFreeLoss(Loss):
    """The loss of the anchor-free head. Its objectness term is always 0."""

    decoder: PointDecoder

    def _terms(self, logits: Tensor, head_targets: HeadTargets) -> Tensor:
        targets, matches, ignored, _ = head_targets
        gt_index = on_slots(matches.boxes, matches, logits.shape[1])  # A point has one box at most.
        positive = gt_index >= 0
        gt_index = gt_index.clamp(min=0)
        gt_boxes = targets.boxes.take_along_dim(gt_index[..., None], 1)
        pred_boxes = self.decoder.boxes(logits)
        if matches.soft_targets is None:
            soft_targets = iou(pred_boxes.detach(), gt_boxes) * positive
        else:
            soft_targets = on_slots(matches.soft_targets, matches, logits.shape[1]) * positive

        ciou_loss = 1 - complete_iou(pred_boxes, gt_boxes)
        box = (soft_targets * (ciou_loss + _DFL_WEIGHT * self._dfl(logits, gt_boxes))).sum()

        class_logits = logits[..., POINT_CLASSES]
        is_gt_class = one_hot(targets.classes.gather(1, gt_index), class_logits.shape[-1])
        class_targets = is_gt_class * soft_targets[..., None]
        classes = (bce(class_logits, class_targets).sum(-1) * (positive | ~ignored)).sum()
        return torch.stack([box, torch.zeros_like(box), classes]) / soft_targets.sum().clamp(min=1)

    def _dfl(self, logits: Tensor, gt_boxes: Tensor) -> Tensor:
        """Return the cross-entropy [batch, slot] on the two bins around each side's distance."""
        points = self.decoder.points()
        distances = torch.cat([points - gt_boxes[..., :2], gt_boxes[..., 2:] - points], -1)
        cells = (distances / self.decoder.slot_stride).clamp(0, BINS - 1.01)[..., None]
        log_probs = logits[..., SIDES].unflatten(-1, (4, BINS)).log_softmax(-1)
        below = log_probs.gather(-1, cells.long())
        above = log_probs.gather(-1, cells.long() + 1)
        return -below.lerp(above, cells.frac()).mean((-2, -1))
