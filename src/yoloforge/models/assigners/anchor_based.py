"""Assigners for the heads with anchors."""

import torch
from torch import Tensor

from yoloforge.models.assigners.matches import Candidates, SlotMatches, in_chunks
from yoloforge.models.assigners.simota import CandidatePreds, cheapest_among, dynamic_k
from yoloforge.models.decoders import BoxDecoder
from yoloforge.structures.boxes import centres_xy, sizes_wh
from yoloforge.structures.shapes import MIN_FIT, shape_fit, shape_iou
from yoloforge.structures.targets import Targets


def _centre_cells(decoder: BoxDecoder, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return each box's centre in cells, and the index of the cell that holds it.

    They are [batch, box, level, 2] and [batch, box, level, 1].
    """
    centre = centres_xy(targets.boxes)[:, :, None] / decoder.strides[:, None]
    cell = torch.minimum(centre.long(), decoder.cells_wh - 1)
    return centre, (cell[..., 1] * decoder.cells_wh[:, 0] + cell[..., 0])[..., None]


def candidates_for(
    decoder: BoxDecoder, targets: Targets, *, coarse: bool, rescue: bool = False
) -> Candidates:
    """Return each box's candidates: its centre's cell and neighbours, for each anchor that fits.

    The neighbours are the two nearest, or all four if `coarse`. With `rescue`, a box that fits no
    anchor uses the one that it fits best, and so is still learnt.
    """
    anchors_wh = decoder.anchors_wh.flatten(0, 1)
    fit = shape_fit(sizes_wh(targets.boxes), anchors_wh)  # [batch, box, level x anchor]
    fits = fit > MIN_FIT
    if rescue:
        fits = fits | (fit == fit.amax(-1, keepdim=True))
    fits = (fits & targets.valid[..., None]).unflatten(-1, decoder.first_slot.shape)

    centre, cell_index = _centre_cells(decoder, targets)
    has_previous = centre > 1
    has_next = decoder.cells_wh - centre > 1
    columns = decoder.cells_wh[:, 0]
    step = torch.stack([torch.ones_like(columns), columns], 1)  # The next cell in x, and in y.
    if coarse:
        cells = [cell_index - step, cell_index + step]
        allowed = [has_previous, has_next]
    else:
        takes_previous = has_previous & (centre % 1 < 0.5)
        takes_next = has_next & (centre % 1 > 0.5)
        cells = [torch.where(takes_previous, cell_index - step, cell_index + step)]
        allowed = [takes_previous | takes_next]

    always = torch.ones_like(cell_index, dtype=torch.bool)
    slots = decoder.first_slot[..., None] + torch.cat([cell_index, *cells], -1)[..., None, :]
    valid = fits[..., None] & torch.cat([always, *allowed], -1)[..., None, :]
    return Candidates((slots * valid).flatten(2), valid.flatten(2))


def simota(
    decoder: BoxDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top_k: int
) -> SlotMatches:
    """Assign by SimOTA among each box's own candidates."""
    candidates = candidates_for(decoder, targets, coarse=coarse, rescue=True)
    return cheapest_among(candidates, decoder, logits, targets, top_k)


def simota_shared(
    decoder: BoxDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top_k: int
) -> SlotMatches:
    """Assign by SimOTA among the candidates of all an image's boxes, as the YOLOv7 release does.

    A slot that is a candidate of two boxes is in the pool twice. An entry that two boxes take goes
    to the cheapest of all boxes. Time grows with the square of the number of boxes.
    """
    pool = candidates_for(decoder, targets, coarse=coarse).as_matches()
    preds = CandidatePreds.of(
        decoder, logits, Candidates(pool.slots[:, None], pool.positive[:, None])
    )
    taker_count = torch.zeros_like(pool.slots)
    taker = torch.zeros_like(pool.slots)
    cheapest_box = torch.zeros_like(pool.slots)
    lowest_cost = torch.full_like(pool.slots, torch.inf, dtype=logits.dtype)
    for first, chunk in in_chunks(targets, pool.slots.shape[1]):
        cost, cheapest, taken = dynamic_k(preds, chunk, top_k)
        takes = torch.zeros_like(cost).scatter_(-1, cheapest, taken.float())  # [batch, box, entry]
        count = takes.sum(1).long()
        taker_count = taker_count + count
        taker = torch.where(count > 0, first + takes.argmax(1), taker)
        chunk_cost, chunk_box = cost.min(1)
        cheapest_box = torch.where(chunk_cost < lowest_cost, first + chunk_box, cheapest_box)
        lowest_cost = torch.minimum(chunk_cost, lowest_cost)
    gt_index = torch.where(taker_count > 1, cheapest_box, taker)
    return SlotMatches(pool.slots, gt_index, taker_count > 0)


def static(
    decoder: BoxDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top_k: int
) -> SlotMatches:
    """Make every candidate a positive, whatever is predicted, as YOLOv5 does."""
    return candidates_for(decoder, targets, coarse=coarse).as_matches()


def best_anchor(
    decoder: BoxDecoder, logits: Tensor, targets: Targets, *, coarse: bool, top_k: int
) -> SlotMatches:
    """Give each box one slot, at its centre, for the anchor most like it, as YOLOv2 does.

    Of boxes that want the same slot, the last keeps it, as in Darknet.
    """
    best = shape_iou(sizes_wh(targets.boxes), decoder.anchors_wh.flatten(0, 1)).argmax(-1, True)
    slots = (decoder.first_slot + _centre_cells(decoder, targets)[1]).flatten(2).gather(-1, best)
    order = torch.arange(slots.shape[1], dtype=logits.dtype, device=slots.device)[:, None]
    return Candidates(slots, targets.valid[..., None]).resolve_conflicts(-order, logits.shape[1])
