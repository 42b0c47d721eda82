"""YOLOX's loss: squared IoU for boxes, and binary cross-entropy for objectness and classes."""

import torch
from torch import Tensor

from yoloforge.models.assigners.matches import at_slots
from yoloforge.models.decoders import CLASSES, OBJECTNESS
from yoloforge.models.losses.base import HeadTargets, Loss, bce, on_slots, one_hot
from yoloforge.structures.boxes import iou


class YoloxLoss(Loss):
    """The loss in which objectness learns whether a slot is a positive, and its class the IoU.

    Each term is a sum, divided by the number of positives.
    """

    def _terms(self, logits: Tensor, head_targets: HeadTargets) -> Tensor:
        targets, matches, ignored, _ = head_targets
        matched = at_slots(logits, matches.slots)
        gt_boxes = targets.boxes.take_along_dim(matches.boxes[..., None], 1)
        ious = iou(self.decoder.boxes(matched, matches.slots), gt_boxes)
        box = ((1 - ious.square()) * matches.positive).sum()

        positive = on_slots(matches.boxes, matches, logits.shape[1]) >= 0
        objectness = (bce(logits[..., OBJECTNESS], positive.float()) * (positive | ~ignored)).sum()

        class_logits = matched[..., CLASSES]
        is_gt_class = one_hot(targets.classes.gather(1, matches.boxes), class_logits.shape[-1])
        class_targets = is_gt_class * ious.detach()[..., None]
        classes = (bce(class_logits, class_targets).sum(-1) * matches.positive).sum()
        return torch.stack([box, objectness, classes]) / matches.positive.sum().clamp(min=1)
