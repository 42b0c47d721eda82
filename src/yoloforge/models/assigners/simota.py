"""SimOTA's choice among a box's candidate slots, for any head with objectness."""

from typing import NamedTuple

import torch
from torch import Tensor

from yoloforge.models.assigners.matches import Candidates, SlotMatches, at_slots
from yoloforge.models.decoders import CLASSES, OBJECTNESS, BoxDecoder
from yoloforge.structures.boxes import iou
from yoloforge.structures.targets import Targets


class CandidatePreds(NamedTuple):
    """What candidates predict, each [batch, box or 1, candidate, ...]."""

    boxes: Tensor
    probs: Tensor
    background_cost: Tensor
    """The cross-entropy of `probs` against a target with no class present."""
    valid: Tensor

    @classmethod
    def of(cls, decoder: BoxDecoder, logits: Tensor, candidates: Candidates) -> "CandidatePreds":
        chosen = at_slots(logits, candidates.slots)
        probs = chosen[..., CLASSES].sigmoid().mul_(chosen[..., OBJECTNESS, None].sigmoid())
        probs = probs.sqrt_().clamp_(1e-7, 1 - 1e-7)
        background_cost = -(-probs).log1p_().sum(-1)
        return cls(
            decoder.boxes(chosen, candidates.slots), probs, background_cost, candidates.valid
        )


def dynamic_k(preds: CandidatePreds, targets: Targets, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Choose each box's cheapest candidates, as many as its top IoUs sum to (Ge et al., 2021).

    Return the cost of every pair, each box's `top_k` cheapest candidates, and which it takes.
    """
    valid = preds.valid & targets.valid[..., None]
    ious = iou(targets.boxes[:, :, None], preds.boxes) * valid
    gt_class_probs = preds.probs.take_along_dim(targets.classes[..., None, None], -1).squeeze(-1)
    cross_entropy = preds.background_cost - gt_class_probs.logit()
    cost = (cross_entropy - 3 * (ious + 1e-8).log()).where(valid, torch.inf)

    top_k = min(top_k, cost.shape[-1])
    k = ious.topk(top_k).values.sum(-1, keepdim=True).floor().clamp(min=1)
    cheapest = cost.topk(top_k, largest=False).indices
    taken = (torch.arange(top_k, device=cost.device) < k) & valid.gather(-1, cheapest)
    return cost, cheapest, taken


def cheapest_among(
    candidates: Candidates, decoder: BoxDecoder, logits: Tensor, targets: Targets, top_k: int
) -> SlotMatches:
    """Give each box its cheapest candidates. A slot that several take goes to the cheapest box."""
    preds = CandidatePreds.of(decoder, logits, candidates)
    cost, cheapest, taken = dynamic_k(preds, targets, top_k)
    chosen = Candidates(candidates.slots.gather(-1, cheapest), taken)
    return chosen.resolve_conflicts(cost.gather(-1, cheapest), logits.shape[1])
