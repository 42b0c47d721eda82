"""Label assignment: which slots must predict which box, for a whole batch and at a fixed shape.

Each box nominates a fixed number of slots, with a mask. An assigner chooses among those.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from yoloforge.boxes import centres_xy, iou, shape_fit, sizes_wh
from yoloforge.config import AssignerName
from yoloforge.models.head import CLASSES, MIN_FIT, OBJECTNESS, Grid
from yoloforge.training.augment import Targets


class Matches(NamedTuple):
    """Pairs of a slot and a box, each [batch, pair]. Only the positive ones count."""

    slots: Tensor
    boxes: Tensor
    positive: Tensor


class Candidates(NamedTuple):
    """The slots that each box nominates, each [batch, box, candidate]."""

    slots: Tensor
    valid: Tensor

    def as_matches(self) -> Matches:
        owner = torch.arange(self.slots.shape[1], device=self.slots.device)[:, None]
        return Matches(
            *(t.flatten(1) for t in (self.slots, owner.expand_as(self.slots), self.valid))
        )


def nominate(grid: Grid, targets: Targets, *, coarse: bool, rescue: bool = False) -> Candidates:
    """For each anchor that fits a box: the cell of the box's centre, and neighbours of that cell.

    The neighbours are the two nearest, or all four if `coarse`. With `rescue`, a box that fits no
    anchor uses the one that it fits best, and so is still learnt.
    """
    fit = shape_fit(sizes_wh(targets.boxes), grid.anchors_wh.flatten(0, 1))  # [batch, box, L x A]
    fits = fit > MIN_FIT
    if rescue:
        fits = fits | (fit == fit.amax(-1, keepdim=True))
    fits = (fits & targets.real[..., None]).unflatten(-1, grid.first_slot.shape)

    centre = centres_xy(targets.boxes)[:, :, None] / grid.strides[:, None]  # [batch, box, L, 2]
    can_go_back, can_go_on = centre > 1, grid.cells_wh - centre > 1
    cell = torch.minimum(centre.long(), grid.cells_wh - 1)
    columns = grid.cells_wh[:, 0]
    own = (cell[..., 1] * columns + cell[..., 0])[..., None]  # counted along the rows
    step = torch.stack([torch.ones_like(columns), columns], 1)  # to the next cell in x, and in y
    if coarse:
        cells, allowed = [own - step, own + step], [can_go_back, can_go_on]
    else:
        back, on = can_go_back & (centre % 1 < 0.5), can_go_on & (centre % 1 > 0.5)
        cells, allowed = [torch.where(back, own - step, own + step)], [back | on]

    always = torch.ones_like(own, dtype=torch.bool)
    slots = grid.first_slot[..., None] + torch.cat([own, *cells], -1)[..., None, :]
    valid = fits[..., None] & torch.cat([always, *allowed], -1)[..., None, :]
    return Candidates((slots * valid).flatten(2), valid.flatten(2))


def at_slots(logits: Tensor, slots: Tensor) -> Tensor:
    """[batch, slot, field] and [batch, ...] -> [batch, ..., field]."""
    index = slots.flatten(1)[..., None].expand(-1, -1, logits.shape[-1])
    return logits.gather(1, index).unflatten(1, slots.shape[1:])


def _choose(
    grid: Grid, logits: Tensor, targets: Targets, candidates: Candidates, top: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The heart of SimOTA (Ge et al., 2021): each box takes as many candidates as its IoUs earn.

    Gives the cost of every pair, each box's `top` cheapest candidates, and which it takes.
    Candidates may be [batch, 1, candidate], to be shared by all the boxes of an image.
    """
    chosen = at_slots(logits, candidates.slots)
    valid = candidates.valid & targets.real[..., None]
    overlap = iou(targets.boxes[:, :, None], grid.boxes(chosen, candidates.slots)) * valid

    belief = (chosen[..., CLASSES].sigmoid() * chosen[..., OBJECTNESS, None].sigmoid()).sqrt()
    belief = belief.clamp(1e-7, 1 - 1e-7)
    in_own_class = belief.take_along_dim(targets.classes[..., None, None], -1).squeeze(-1)
    cross_entropy = -(-belief).log1p().sum(-1) - in_own_class.logit()
    cost = (cross_entropy - 3 * (overlap + 1e-8).log()).where(valid, torch.inf)

    top = min(top, cost.shape[-1])
    earned = overlap.topk(top).values.sum(-1, keepdim=True).floor().clamp(min=1)
    cheapest = cost.topk(top, largest=False).indices
    taken = (torch.arange(top, device=cost.device) < earned) & valid.gather(-1, cheapest)
    return cost, cheapest, taken


def simota(grid: Grid, logits: Tensor, targets: Targets, *, coarse: bool, top: int) -> Matches:
    """Each box chooses among its own candidates. A contested slot goes to the cheapest taker."""
    candidates = nominate(grid, targets, coarse=coarse, rescue=True)
    cost, cheapest, taken = _choose(grid, logits, targets, candidates, top)
    matches = Candidates(candidates.slots.gather(-1, cheapest), taken).as_matches()

    wins = matches.positive
    for bid in (cost.gather(-1, cheapest).flatten(1), matches.boxes.float()):  # ties: first box
        bid = bid.where(wins, torch.inf)
        lowest = bid.new_full(logits.shape[:2], torch.inf)
        lowest.scatter_reduce_(1, matches.slots, bid, "amin")
        wins = wins & (bid == lowest.gather(1, matches.slots))
    return matches._replace(positive=wins)


def simota_shared(
    grid: Grid, logits: Tensor, targets: Targets, *, coarse: bool, top: int
) -> Matches:
    """As in the YOLOv7 release: each box chooses among the candidates of all its image's boxes.

    A slot that two boxes nominate is in the pool twice. An entry that two boxes take goes to the
    cheapest of all boxes. Time and memory grow with the square of the number of boxes.
    """
    pool = nominate(grid, targets, coarse=coarse).as_matches()
    shared = Candidates(pool.slots[:, None], pool.positive[:, None])
    cost, cheapest, taken = _choose(grid, logits, targets, shared, top)
    takes = torch.zeros_like(cost).scatter_(-1, cheapest, taken.float())  # [batch, box, entry]
    takers = takes.sum(1)
    return Matches(pool.slots, torch.where(takers > 1, cost.argmin(1), takes.argmax(1)), takers > 0)


def static(grid: Grid, logits: Tensor, targets: Targets, *, coarse: bool, top: int) -> Matches:
    """YOLOv5's rule: every candidate is a positive, whatever is predicted."""
    return nominate(grid, targets, coarse=coarse).as_matches()


ASSIGNERS: dict[AssignerName, Callable[..., Matches]] = {
    "simota": simota,
    "simota-shared": simota_shared,
    "static": static,
}
