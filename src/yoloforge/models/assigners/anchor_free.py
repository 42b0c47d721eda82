"""Assigners for the heads without anchors."""

import torch
from torch import Tensor

from yoloforge.models.assigners.matches import Candidates, SlotMatches, at_slots
from yoloforge.models.assigners.simota import cheapest_among
from yoloforge.models.decoders import POINT_CLASSES, PointDecoder
from yoloforge.structures.boxes import centres_xy, complete_iou, iou, sizes_wh
from yoloforge.structures.shapes import area
from yoloforge.structures.targets import Targets

_WINDOW = 5
_FCOS_REACH_CELLS = 8
_ATSS_NEAREST = 9


def candidates_for(decoder: PointDecoder, targets: Targets) -> Candidates:
    """Return each box's candidates: the 5x5 cells around its centre, on each level.

    At the edge of a map the window moves inward, so that it always has the nearest cells.
    """
    centre = centres_xy(targets.boxes)[:, :, None]
    cell = (centre / decoder.strides[:, None]).long()  # [batch, box, level, 2]
    first = torch.minimum(cell - _WINDOW // 2, decoder.cells_wh - _WINDOW).clamp(min=0)
    steps = torch.arange(_WINDOW, device=cell.device)
    column = first[..., 0, None, None] + steps
    row = first[..., 1, None, None] + steps[:, None]
    columns, rows = decoder.cells_wh[:, :, None, None].unbind(1)
    valid = (column < columns) & (row < rows) & targets.valid[..., None, None, None]
    slots = decoder.first_slot[..., None] + row * columns + column
    return Candidates((slots * valid).flatten(2), valid.flatten(2))


def _distances(decoder: PointDecoder, targets: Targets, slots: Tensor) -> Tensor:
    """Return each point's distances to the four sides of its box: all positive if it is inside.

    A box counts as a little over one cell wide and high at least, so that it holds some point.
    """
    half_wh = (sizes_wh(targets.boxes) / 2).clamp(min=0.51 * decoder.levels[0][0])[:, :, None]
    offset_xy = decoder.points(slots) - centres_xy(targets.boxes)[:, :, None]
    return torch.cat([half_wh + offset_xy, half_wh - offset_xy], -1)


def simota_points(
    decoder: PointDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top_k: int
) -> SlotMatches:
    """Assign by SimOTA among the points that lie in a box and near its centre, as YOLOX does."""
    slots, valid = candidates_for(decoder, targets)
    inside = Candidates(slots, valid & (_distances(decoder, targets, slots).amin(-1) > 0))
    return cheapest_among(inside, decoder, logits, targets, top_k)


def fcos(
    decoder: PointDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top_k: int
) -> SlotMatches:
    """Take points near the centre, on the level that suits the box's reach (Tian et al., 2019)."""
    slots, valid = candidates_for(decoder, targets)
    distances = _distances(decoder, targets, slots)
    level = decoder.level[slots]
    stride = decoder.strides[level]
    off_centre = (decoder.points(slots) - centres_xy(targets.boxes)[:, :, None]).abs().amax(-1)
    reach = distances.amax(-1) / (_FCOS_REACH_CELLS * stride)
    suits = ((reach > 0.5) | (level == 0)) & ((reach <= 1) | (level == len(decoder.levels) - 1))
    near = off_centre < (2.5 if coarse else 1.5) * stride
    taken = valid & (distances.amin(-1) > 0) & near & suits
    smallest_wins = area(sizes_wh(targets.boxes))[..., None]
    return Candidates(slots, taken).resolve_conflicts(smallest_wins, logits.shape[1])


def atss(
    decoder: PointDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top_k: int
) -> SlotMatches:
    """Take the nearest anchors whose IoU stands out, of nine on each level (Zhang et al., 2020)."""
    slots, valid = candidates_for(decoder, targets)
    off_centre = (decoder.points(slots) - centres_xy(targets.boxes)[:, :, None]).square().sum(-1)
    by_level = off_centre.where(valid, torch.inf).unflatten(-1, (len(decoder.levels), -1))
    nearest = by_level.argsort(dim=-1, stable=True)[..., :_ATSS_NEAREST]
    slots, valid = (t.view_as(by_level).gather(-1, nearest).flatten(2) for t in (slots, valid))

    ious = iou(targets.boxes[:, :, None], decoder.anchor_boxes(slots)) * valid
    count = valid.sum(-1, keepdim=True).clamp(min=2)
    mean = ious.sum(-1, keepdim=True) / count
    deviation = (((ious - mean) * valid).square().sum(-1, keepdim=True) / (count - 1)).sqrt()
    inside = valid & (_distances(decoder, targets, slots).amin(-1) > 0)
    # The threshold stops at the best IoU, or a box whose anchors all have the same could get none.
    threshold = torch.minimum(mean if coarse else mean + deviation, (ious * inside).amax(-1, True))
    taken = inside & (ious >= threshold * (1 - 1e-5))
    return Candidates(slots, taken).resolve_conflicts(-ious, logits.shape[1])


def task_aligned(
    decoder: PointDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top_k: int
) -> SlotMatches:
    """Take the points that already predict both class and box best (Feng et al., 2021)."""
    slots, valid = candidates_for(decoder, targets)
    valid = valid & (_distances(decoder, targets, slots).amin(-1) > 0)
    pred_boxes = at_slots(decoder.boxes(logits), slots)
    ious = complete_iou(pred_boxes, targets.boxes[:, :, None]).clamp(min=0)
    image = torch.arange(len(logits), device=logits.device)[:, None, None]
    gt_class_probs = logits[..., POINT_CLASSES][image, slots, targets.classes[..., None]].sigmoid()
    alignment = (gt_class_probs.sqrt() * ious**6).where(valid, -1)

    best = alignment.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    slots, valid, ious, alignment = (t.gather(-1, best) for t in (slots, valid, ious, alignment))
    matches = Candidates(slots, valid).resolve_conflicts(-ious, logits.shape[1])
    positive = matches.positive.view_as(valid)
    ious = ious * positive
    alignment = alignment * positive
    soft_targets = alignment / alignment.amax(-1, True).clamp(min=1e-30) * ious.amax(-1, True)
    return matches._replace(soft_targets=soft_targets.flatten(1))
