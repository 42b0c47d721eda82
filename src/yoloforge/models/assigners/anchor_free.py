"""Assigners for the anchor-free head. A box nominates the 5x5 cells at its centre on each level."""

import torch
from torch import Tensor

from yoloforge.models.assigners.matches import Candidates, SlotMatches, at_slots
from yoloforge.models.decoders import POINT_CLASSES, PointDecoder
from yoloforge.structures.boxes import area, centres_xy, complete_iou, iou, sizes_wh
from yoloforge.structures.targets import Targets

_WINDOW = 5
_FCOS_REACH_CELLS = 8
_ATSS_NEAREST = 9


def candidates_for(decoder: PointDecoder, targets: Targets) -> Candidates:
    """At the edge of the grid the window moves inward, so that it always has the nearest cells."""
    own = (
        centres_xy(targets.boxes)[:, :, None] / decoder.strides[:, None]
    ).long()  # [B, box, L, 2]
    first = torch.minimum(own - _WINDOW // 2, decoder.cells_wh - _WINDOW).clamp(min=0)
    steps = torch.arange(_WINDOW, device=own.device)
    column, row = first[..., 0, None, None] + steps, first[..., 1, None, None] + steps[:, None]
    columns, rows = decoder.cells_wh[:, :, None, None].unbind(1)
    valid = (column < columns) & (row < rows) & targets.valid[..., None, None, None]
    slots = decoder.first_slot[..., None] + row * columns + column
    return Candidates((slots * valid).flatten(2), valid.flatten(2))


def _distances(decoder: PointDecoder, targets: Targets, slots: Tensor) -> Tensor:
    """From each point to the four sides of its box: all positive for a point inside.

    A box counts as a little over one cell wide and high at least, so that it holds some point.
    """
    half_wh = (sizes_wh(targets.boxes) / 2).clamp(min=0.51 * decoder.levels[0][0])[:, :, None]
    offset_xy = decoder.points(slots) - centres_xy(targets.boxes)[:, :, None]
    return torch.cat([half_wh + offset_xy, half_wh - offset_xy], -1)


def fcos(
    decoder: PointDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top: int
) -> SlotMatches:
    """Points near the centre, on the level that suits the farthest side (Tian et al., 2019)."""
    slots, valid = candidates_for(decoder, targets)
    distances, level = _distances(decoder, targets, slots), decoder.level[slots]
    stride = decoder.strides[level]
    off_centre = (decoder.points(slots) - centres_xy(targets.boxes)[:, :, None]).abs().amax(-1)
    reach = distances.amax(-1) / (_FCOS_REACH_CELLS * stride)
    suits = ((reach > 0.5) | (level == 0)) & ((reach <= 1) | (level == len(decoder.levels) - 1))
    near = off_centre < (2.5 if coarse else 1.5) * stride
    taken = valid & (distances.amin(-1) > 0) & near & suits
    smallest_wins = area(sizes_wh(targets.boxes))[..., None]
    return Candidates(slots, taken).resolve_conflicts(smallest_wins, logits.shape[1])


def atss(
    decoder: PointDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top: int
) -> SlotMatches:
    """Of each level's nine nearest anchors, those whose IoU stands out (Zhang et al., 2020)."""
    slots, valid = candidates_for(decoder, targets)
    off_centre = (decoder.points(slots) - centres_xy(targets.boxes)[:, :, None]).square().sum(-1)
    by_level = off_centre.where(valid, torch.inf).unflatten(-1, (len(decoder.levels), -1))
    nearest = by_level.argsort(dim=-1, stable=True)[..., :_ATSS_NEAREST]
    slots, valid = (t.view_as(by_level).gather(-1, nearest).flatten(2) for t in (slots, valid))

    overlap = iou(targets.boxes[:, :, None], decoder.anchor_boxes(slots)) * valid
    count = valid.sum(-1, keepdim=True).clamp(min=2)
    mean = overlap.sum(-1, keepdim=True) / count
    deviation = (((overlap - mean) * valid).square().sum(-1, keepdim=True) / (count - 1)).sqrt()
    inside = valid & (_distances(decoder, targets, slots).amin(-1) > 0)
    # Never above the best, or a box whose anchors all overlap it alike could get none.
    bar = torch.minimum(mean if coarse else mean + deviation, (overlap * inside).amax(-1, True))
    taken = inside & (overlap >= bar * (1 - 1e-5))
    return Candidates(slots, taken).resolve_conflicts(-overlap, logits.shape[1])


def task_aligned(
    decoder: PointDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top: int
) -> SlotMatches:
    """The points that already predict both class and place best (Feng et al., 2021)."""
    slots, valid = candidates_for(decoder, targets)
    valid = valid & (_distances(decoder, targets, slots).amin(-1) > 0)
    predicted = at_slots(decoder.boxes(logits), slots)
    overlap = complete_iou(predicted, targets.boxes[:, :, None]).clamp(min=0)
    image = torch.arange(len(logits), device=logits.device)[:, None, None]
    belief = logits[..., POINT_CLASSES][image, slots, targets.classes[..., None]].sigmoid()
    alignment = (belief.sqrt() * overlap**6).where(valid, -1)

    best = alignment.argsort(dim=-1, descending=True, stable=True)[..., :top]
    slots, valid, overlap, alignment = (
        t.gather(-1, best) for t in (slots, valid, overlap, alignment)
    )
    matches = Candidates(slots, valid).resolve_conflicts(-overlap, logits.shape[1])
    overlap, alignment = (t * matches.positive.view_as(t) for t in (overlap, alignment))
    soft_targets = alignment / alignment.amax(-1, True).clamp(min=1e-30) * overlap.amax(-1, True)
    return matches._replace(soft_targets=soft_targets.flatten(1))
