"""YOLOv2's region loss. Darknet writes its gradients by hand, and these terms have the same."""

import torch
from torch import Tensor

from yoloforge.models.assigners.matches import at_slots, in_chunks
from yoloforge.models.decoders import BOX, CLASSES, OBJECTNESS
from yoloforge.models.losses.base import HeadTargets, Loss, on_slots, one_hot
from yoloforge.structures.boxes import centres_xy, iou, sizes_wh
from yoloforge.structures.shapes import area
from yoloforge.structures.targets import Targets

_OBJECT_WEIGHT = 5
_PRIOR_WEIGHT = 0.01
_IGNORE_IOU = 0.6
"""The IoU with any box above which an unmatched slot is not taught to be background."""


class RegionLoss(Loss):
    """Squared errors for boxes and objectness, and softmax cross-entropy for classes."""

    def _terms(self, logits: Tensor, head_targets: HeadTargets) -> Tensor:
        targets, matches, ignored, warming_up = head_targets
        decoder = self.decoder
        positive = matches.positive
        gt_boxes = targets.boxes.take_along_dim(matches.boxes[..., None], 1)
        pred_boxes = decoder.boxes(logits.detach())
        ious = iou(at_slots(pred_boxes, matches.slots), gt_boxes)
        soft_targets = on_slots(ious, matches, logits.shape[1])
        is_unmatched = soft_targets < 0

        cell_xy, stride, anchor_wh = decoder.priors(matches.slots)
        gt_wh = sizes_wh(gt_boxes).where(positive[..., None], anchor_wh)  # Padding may be empty.
        gt_offset_xy = centres_xy(gt_boxes) / stride - cell_xy
        gt_deltas = torch.cat([gt_offset_xy, (gt_wh / anchor_wh).log()], -1)
        offset_xy, log_scale_wh = logits[..., BOX].split(2, -1)
        pred_deltas = torch.cat([offset_xy.sigmoid(), log_scale_wh], -1)
        smallness = 2 - area(gt_wh) / (decoder.height * decoder.width)
        box_errors = (at_slots(pred_deltas, matches.slots) - gt_deltas).square().sum(-1)
        box = (smallness * positive * box_errors).sum()
        from_anchor = (offset_xy.sigmoid() - 0.5).square() + log_scale_wh.square()
        box = box + warming_up * _PRIOR_WEIGHT * (from_anchor.sum(-1) * is_unmatched).sum()

        is_background = is_unmatched & ~ignored & ~self._near_a_box(pred_boxes, targets)
        error = logits[..., OBJECTNESS].sigmoid() - soft_targets.clamp(min=0)
        objectness = ((_OBJECT_WEIGHT * ~is_unmatched + is_background) * error.square()).sum()

        log_probs = at_slots(logits[..., CLASSES], matches.slots).log_softmax(-1)
        is_gt_class = one_hot(targets.classes.gather(1, matches.boxes), log_probs.shape[-1])
        classes = -(log_probs * (is_gt_class & positive[..., None])).sum()
        return torch.stack([box / 2, objectness / 2, classes]) / len(logits)

    def _near_a_box(self, pred_boxes: Tensor, targets: Targets) -> Tensor:
        """Return the mask [batch, slot] of predictions above `_IGNORE_IOU` with some box."""
        near = torch.zeros_like(pred_boxes[..., 0], dtype=torch.bool)
        for _, chunk in in_chunks(targets, pred_boxes.shape[1]):
            ious = iou(pred_boxes[:, None], chunk.boxes[:, :, None])
            near |= ((ious > _IGNORE_IOU) & chunk.valid[..., None]).any(1)
        return near
