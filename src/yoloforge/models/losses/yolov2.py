"""YOLOv2's region loss. Darknet writes its gradients by hand, and these terms have the same."""

import torch
from torch import Tensor

from yoloforge.models.assigners.matches import at_slots, in_pieces
from yoloforge.models.decoders import BOX, CLASSES, OBJECTNESS
from yoloforge.models.losses.base import HeadTargets, Loss, on_slots, one_hot
from yoloforge.structures.boxes import area, centres_xy, iou, sizes_wh
from yoloforge.structures.targets import Targets

_OBJECT_WEIGHT, _PRIOR_WEIGHT = 5, 0.01
_SPARED_IOU = 0.6
"""A slot that owns no box, yet overlaps one by more than this, is not taught to be background."""


class RegionLoss(Loss):
    def _terms(self, logits: Tensor, head_targets: HeadTargets) -> Tensor:
        targets, matches, ignored, warming_up = head_targets
        decoder, owned = self.decoder, matches.positive
        boxes = targets.boxes.take_along_dim(matches.boxes[..., None], 1)
        predicted = decoder.boxes(logits.detach())
        overlap = iou(at_slots(predicted, matches.slots), boxes)
        soft_targets = on_slots(overlap, matches, logits.shape[1])
        is_free = soft_targets < 0

        cell_xy, stride, anchor_wh = decoder.places(matches.slots)
        size_wh = sizes_wh(boxes).where(owned[..., None], anchor_wh)  # padding may have no size
        wanted = torch.cat([centres_xy(boxes) / stride - cell_xy, (size_wh / anchor_wh).log()], -1)
        offset_xy, growth_wh = logits[..., BOX].split(2, -1)
        placed = torch.cat([offset_xy.sigmoid(), growth_wh], -1)
        smallness = 2 - area(size_wh) / (decoder.height * decoder.width)
        box = (
            smallness * owned * (at_slots(placed, matches.slots) - wanted).square().sum(-1)
        ).sum()
        from_anchor = (offset_xy.sigmoid() - 0.5).square() + growth_wh.square()
        box = box + warming_up * _PRIOR_WEIGHT * (from_anchor.sum(-1) * is_free).sum()

        is_background = is_free & ~ignored & ~self._near_a_box(predicted, targets)
        error = logits[..., OBJECTNESS].sigmoid() - soft_targets.clamp(min=0)
        objectness = ((_OBJECT_WEIGHT * ~is_free + is_background) * error.square()).sum()

        probs = at_slots(logits[..., CLASSES], matches.slots).log_softmax(-1)
        is_right = one_hot(targets.classes.gather(1, matches.boxes), probs.shape[-1])
        classes = -(probs * (is_right & owned[..., None])).sum()
        return torch.stack([box / 2, objectness / 2, classes]) / len(logits)

    def _near_a_box(self, predicted: Tensor, targets: Targets) -> Tensor:
        near = torch.zeros_like(predicted[..., 0], dtype=torch.bool)
        for _, piece in in_pieces(targets, predicted.shape[1]):
            overlap = iou(predicted[:, None], piece.boxes[:, :, None])
            near |= ((overlap > _SPARED_IOU) & piece.valid[..., None]).any(1)
        return near
