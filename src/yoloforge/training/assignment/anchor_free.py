"""Assigners for the anchor-free head. A box nominates the 5x5 cells at its centre on each level."""

import torch
from torch import Tensor

from yoloforge.boxes import area, centres_xy, complete_iou, iou, sizes_wh
from yoloforge.models.grid import POINT_CLASSES, PointGrid
from yoloforge.training.assignment.matches import Candidates, Matches, at_slots
from yoloforge.training.augment import Targets

_WINDOW = 5
_FCOS_REACH_CELLS = 8
_ATSS_NEAREST = 9


def nominate(grid: PointGrid, targets: Targets) -> Candidates:
    """At the edge of the grid the window moves inward, so that it always has the nearest cells."""
    own = (centres_xy(targets.boxes)[:, :, None] / grid.strides[:, None]).long()  # [B, box, L, 2]
    first = torch.minimum(own - _WINDOW // 2, grid.cells_wh - _WINDOW).clamp(min=0)
    steps = torch.arange(_WINDOW, device=own.device)
    column, row = first[..., 0, None, None] + steps, first[..., 1, None, None] + steps[:, None]
    columns, rows = grid.cells_wh[:, :, None, None].unbind(1)
    valid = (column < columns) & (row < rows) & targets.real[..., None, None, None]
    slots = grid.first_slot[..., None] + row * columns + column
    return Candidates((slots * valid).flatten(2), valid.flatten(2))


def _distances(grid: PointGrid, targets: Targets, slots: Tensor) -> Tensor:
    """From each point to the four sides of its box: all positive for a point inside.

    A box counts as a little over one cell wide and high at least, so that it holds some point.
    """
    half_wh = (sizes_wh(targets.boxes) / 2).clamp(min=0.51 * grid.levels[0][0])[:, :, None]
    offset_xy = grid.points(slots) - centres_xy(targets.boxes)[:, :, None]
    return torch.cat([half_wh + offset_xy, half_wh - offset_xy], -1)


def fcos(grid: PointGrid, logits: Tensor, targets: Targets, *, coarse: bool, top: int) -> Matches:
    """Points near the centre, on the level that suits the farthest side (Tian et al., 2019)."""
    slots, valid = nominate(grid, targets)
    distances, level = _distances(grid, targets, slots), grid.level[slots]
    stride = grid.strides[level]
    off_centre = (grid.points(slots) - centres_xy(targets.boxes)[:, :, None]).abs().amax(-1)
    reach = distances.amax(-1) / (_FCOS_REACH_CELLS * stride)
    suits = ((reach > 0.5) | (level == 0)) & ((reach <= 1) | (level == len(grid.levels) - 1))
    near = off_centre < (2.5 if coarse else 1.5) * stride
    taken = valid & (distances.amin(-1) > 0) & near & suits
    smallest_wins = area(sizes_wh(targets.boxes))[..., None]
    return Candidates(slots, taken).auctioned(smallest_wins, logits.shape[1])


def atss(grid: PointGrid, logits: Tensor, targets: Targets, *, coarse: bool, top: int) -> Matches:
    """Of each level's nine nearest anchors, those whose IoU stands out (Zhang et al., 2020)."""
    slots, valid = nominate(grid, targets)
    off_centre = (grid.points(slots) - centres_xy(targets.boxes)[:, :, None]).square().sum(-1)
    by_level = off_centre.where(valid, torch.inf).unflatten(-1, (len(grid.levels), -1))
    nearest = by_level.argsort(dim=-1, stable=True)[..., :_ATSS_NEAREST]
    slots, valid = (t.view_as(by_level).gather(-1, nearest).flatten(2) for t in (slots, valid))

    overlap = iou(targets.boxes[:, :, None], grid.anchor_boxes(slots)) * valid
    count = valid.sum(-1, keepdim=True).clamp(min=2)
    mean = overlap.sum(-1, keepdim=True) / count
    deviation = (((overlap - mean) * valid).square().sum(-1, keepdim=True) / (count - 1)).sqrt()
    inside = valid & (_distances(grid, targets, slots).amin(-1) > 0)
    # Never above the best, or a box whose anchors all overlap it alike could get none.
    bar = torch.minimum(mean if coarse else mean + deviation, (overlap * inside).amax(-1, True))
    taken = inside & (overlap >= bar * (1 - 1e-5))
    return Candidates(slots, taken).auctioned(-overlap, logits.shape[1])


def task_aligned(
    grid: PointGrid, logits: Tensor, targets: Targets, *, coarse: bool, top: int
) -> Matches:
    """The points that already predict both class and place best (Feng et al., 2021)."""
    slots, valid = nominate(grid, targets)
    valid = valid & (_distances(grid, targets, slots).amin(-1) > 0)
    predicted = at_slots(grid.boxes(logits), slots)
    overlap = complete_iou(predicted, targets.boxes[:, :, None]).clamp(min=0)
    image = torch.arange(len(logits), device=logits.device)[:, None, None]
    belief = logits[..., POINT_CLASSES][image, slots, targets.classes[..., None]].sigmoid()
    alignment = (belief.sqrt() * overlap**6).where(valid, -1)

    best = alignment.argsort(dim=-1, descending=True, stable=True)[..., :top]
    slots, valid, overlap, alignment = (
        t.gather(-1, best) for t in (slots, valid, overlap, alignment)
    )
    matches = Candidates(slots, valid).auctioned(-overlap, logits.shape[1])
    overlap, alignment = (t * matches.positive.view_as(t) for t in (overlap, alignment))
    aims = alignment / alignment.amax(-1, True).clamp(min=1e-30) * overlap.amax(-1, True)
    return matches._replace(aims=aims.flatten(1))
