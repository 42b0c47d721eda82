"""YOLOv7's loss: CIoU for boxes, and binary cross-entropy for objectness and classes."""

import torch
from torch import Tensor

from yoloforge.config.catalogue import AssignerName
from yoloforge.models.assigners.matches import SlotMatches, at_slots
from yoloforge.models.decoders import CLASSES, OBJECTNESS, BoxDecoder
from yoloforge.models.losses.base import Gains, HeadTargets, Loss, bce, on_slots, one_hot
from yoloforge.structures.boxes import complete_iou

_BALANCE = {3: (4, 1, 0.4), 4: (4, 1, 0.25, 0.06)}
"""The weight of each level's objectness, by the number of levels."""


class Yolov7Loss(Loss):
    """The loss for slots of box, objectness and class logits, under any decoder.

    Each term is a sum, divided by the number of positives, as in YOLOX. So the balance between
    them depends on neither the input's size, nor the classes, nor the objects in an image.
    With `per_level` they are the release's means instead, which are taken on each level apart.
    """

    slot_weights: Tensor

    def __init__(
        self,
        decoder: BoxDecoder,
        assigner: AssignerName,
        gains: Gains,
        per_level: bool,
        smoothing: float,
    ) -> None:
        super().__init__(decoder, assigner, gains)
        self.per_level = per_level
        self.smoothing = smoothing
        if per_level:
            balance = torch.tensor(_BALANCE[len(decoder.levels)]) / decoder.level.bincount()
            self.register_buffer("slot_weights", balance[decoder.level], persistent=False)

    def _terms(self, logits: Tensor, head_targets: HeadTargets) -> Tensor:
        targets, matches, ignored, _ = head_targets
        matched = at_slots(logits, matches.slots)
        class_count = matched[..., CLASSES].shape[-1]
        box_weights, objectness_weights, class_weights = self._weights(matches, class_count)
        gt_boxes = targets.boxes.take_along_dim(matches.boxes[..., None], 1)
        ciou = complete_iou(self.decoder.boxes(matched, matches.slots), gt_boxes)
        box = ((1 - ciou) * box_weights).sum()

        soft_targets = on_slots(ciou.detach().clamp(min=0), matches, logits.shape[1])
        counted = objectness_weights * ((soft_targets >= 0) | ~ignored)
        objectness = (bce(logits[..., OBJECTNESS], soft_targets.clamp(min=0)) * counted).sum()

        class_logits = matched[..., CLASSES]
        is_gt_class = one_hot(targets.classes.gather(1, matches.boxes), class_count)
        class_targets = is_gt_class * (1 - self.smoothing) + self.smoothing / 2
        classes = (bce(class_logits, class_targets).sum(-1) * class_weights).sum()
        return torch.stack([box, objectness, classes * (class_count > 1)])

    def _weights(self, matches: SlotMatches, classes: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights of each pair's box, each slot's objectness and each pair's classes."""
        if not self.per_level:
            each = 1 / matches.positive.sum().clamp(min=1)
            return matches.positive * each, each, matches.positive * each
        levels = one_hot(self.decoder.level[matches.slots], len(self.decoder.levels))
        on_level = levels & matches.positive[..., None]
        means = (on_level / on_level.sum((0, 1)).clamp(min=1)).sum(-1)
        return means, self.slot_weights / len(means), means / classes
