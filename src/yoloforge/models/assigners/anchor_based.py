"""Assigners for the heads with anchors."""

from typing import NamedTuple

import torch
from torch import Tensor

from yoloforge.models.assigners.matches import Candidates, SlotMatches, at_slots, in_pieces
from yoloforge.models.decoders import CLASSES, MIN_FIT, OBJECTNESS, BoxDecoder
from yoloforge.structures.boxes import centres_xy, iou, shape_fit, shape_iou, sizes_wh
from yoloforge.structures.targets import Targets


def _own_cells(decoder: BoxDecoder, targets: Targets) -> tuple[Tensor, Tensor]:
    """Each box's centre in cells [batch, box, L, 2], and its cell's number [batch, box, L, 1]."""
    centre = centres_xy(targets.boxes)[:, :, None] / decoder.strides[:, None]
    cell = torch.minimum(centre.long(), decoder.cells_wh - 1)
    return centre, (cell[..., 1] * decoder.cells_wh[:, 0] + cell[..., 0])[..., None]


def candidates_for(
    decoder: BoxDecoder, targets: Targets, *, coarse: bool, rescue: bool = False
) -> Candidates:
    """For each anchor that fits a box: the cell of the box's centre, and neighbours of that cell.

    The neighbours are the two nearest, or all four if `coarse`. With `rescue`, a box that fits no
    anchor uses the one that it fits best, and so is still learnt.
    """
    fit = shape_fit(
        sizes_wh(targets.boxes), decoder.anchors_wh.flatten(0, 1)
    )  # [batch, box, L x A]
    fits = fit > MIN_FIT
    if rescue:
        fits = fits | (fit == fit.amax(-1, keepdim=True))
    fits = (fits & targets.valid[..., None]).unflatten(-1, decoder.first_slot.shape)

    (centre, own), columns = _own_cells(decoder, targets), decoder.cells_wh[:, 0]
    can_go_back, can_go_on = centre > 1, decoder.cells_wh - centre > 1
    step = torch.stack([torch.ones_like(columns), columns], 1)  # to the next cell in x, and in y
    if coarse:
        cells, allowed = [own - step, own + step], [can_go_back, can_go_on]
    else:
        back, on = can_go_back & (centre % 1 < 0.5), can_go_on & (centre % 1 > 0.5)
        cells, allowed = [torch.where(back, own - step, own + step)], [back | on]

    always = torch.ones_like(own, dtype=torch.bool)
    slots = decoder.first_slot[..., None] + torch.cat([own, *cells], -1)[..., None, :]
    valid = fits[..., None] & torch.cat([always, *allowed], -1)[..., None, :]
    return Candidates((slots * valid).flatten(2), valid.flatten(2))


class _Offers(NamedTuple):
    """What candidates predict, each [batch, box or 1, candidate, ...]."""

    boxes: Tensor
    probs: Tensor
    background_cost: Tensor
    """The cross-entropy of the beliefs, were no class present."""
    valid: Tensor

    @classmethod
    def of(cls, decoder: BoxDecoder, logits: Tensor, candidates: Candidates) -> "_Offers":
        chosen = at_slots(logits, candidates.slots)
        probs = chosen[..., CLASSES].sigmoid().mul_(chosen[..., OBJECTNESS, None].sigmoid())
        probs = probs.sqrt_().clamp_(1e-7, 1 - 1e-7)
        background_cost = -(-probs).log1p_().sum(-1)
        return cls(
            decoder.boxes(chosen, candidates.slots), probs, background_cost, candidates.valid
        )


def _choose(offers: _Offers, targets: Targets, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The heart of SimOTA (Ge et al., 2021): each box takes as many candidates as its IoUs earn.

    Gives the cost of every pair, each box's `top` cheapest candidates, and which it takes.
    """
    valid = offers.valid & targets.valid[..., None]
    overlap = iou(targets.boxes[:, :, None], offers.boxes) * valid
    in_own_class = offers.probs.take_along_dim(targets.classes[..., None, None], -1).squeeze(-1)
    cross_entropy = offers.background_cost - in_own_class.logit()
    cost = (cross_entropy - 3 * (overlap + 1e-8).log()).where(valid, torch.inf)

    top = min(top, cost.shape[-1])
    earned = overlap.topk(top).values.sum(-1, keepdim=True).floor().clamp(min=1)
    cheapest = cost.topk(top, largest=False).indices
    taken = (torch.arange(top, device=cost.device) < earned) & valid.gather(-1, cheapest)
    return cost, cheapest, taken


def simota(
    decoder: BoxDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top: int
) -> SlotMatches:
    """Each box chooses among its own candidates. A contested slot goes to the cheapest taker."""
    candidates = candidates_for(decoder, targets, coarse=coarse, rescue=True)
    cost, cheapest, taken = _choose(_Offers.of(decoder, logits, candidates), targets, top)
    chosen = Candidates(candidates.slots.gather(-1, cheapest), taken)
    return chosen.resolve_conflicts(cost.gather(-1, cheapest), logits.shape[1])


def simota_shared(
    decoder: BoxDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top: int
) -> SlotMatches:
    """As in the YOLOv7 release: each box chooses among the candidates of all its image's boxes.

    A slot that two boxes nominate is in the pool twice. An entry that two boxes take goes to the
    cheapest of all boxes. Time grows with the square of the number of boxes.
    """
    pool = candidates_for(decoder, targets, coarse=coarse).as_matches()
    offers = _Offers.of(decoder, logits, Candidates(pool.slots[:, None], pool.positive[:, None]))
    takers, taker, cheapest_box = (torch.zeros_like(pool.slots) for _ in range(3))
    lowest = torch.full_like(pool.slots, torch.inf, dtype=logits.dtype)
    for first, piece in in_pieces(targets, pool.slots.shape[1]):
        cost, cheapest, taken = _choose(offers, piece, top)
        takes = torch.zeros_like(cost).scatter_(-1, cheapest, taken.float())  # [batch, box, entry]
        count, (least, box) = takes.sum(1).long(), cost.min(1)
        takers, taker = takers + count, torch.where(count > 0, first + takes.argmax(1), taker)
        cheapest_box = torch.where(least < lowest, first + box, cheapest_box)
        lowest = torch.minimum(least, lowest)
    return SlotMatches(pool.slots, torch.where(takers > 1, cheapest_box, taker), takers > 0)


def static(
    decoder: BoxDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top: int
) -> SlotMatches:
    """YOLOv5's rule: every candidate is a positive, whatever is predicted."""
    return candidates_for(decoder, targets, coarse=coarse).as_matches()


def best_anchor(
    decoder: BoxDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top: int
) -> SlotMatches:
    """YOLOv2's rule: one slot, at the box's centre, for the anchor most like it in shape.

    Of boxes that want the same slot, the last keeps it, as in Darknet.
    """
    best = shape_iou(sizes_wh(targets.boxes), decoder.anchors_wh.flatten(0, 1)).argmax(-1, True)
    slots = (decoder.first_slot + _own_cells(decoder, targets)[1]).flatten(2).gather(-1, best)
    order = torch.arange(slots.shape[1], dtype=logits.dtype, device=slots.device)[:, None]
    return Candidates(slots, targets.valid[..., None]).resolve_conflicts(-order, logits.shape[1])
