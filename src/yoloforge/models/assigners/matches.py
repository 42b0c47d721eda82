"""What all assigners share. Each box nominates a fixed number of slots, and chooses among those.

So time and memory grow with the number of boxes, and not with boxes times slots.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from yoloforge.structures.targets import Targets

_MOST_PAIRS = 2**21


class SlotMatches(NamedTuple):
    """Pairs of a slot and a box, each [batch, pair]. Only the positive ones count."""

    slots: Tensor
    boxes: Tensor
    positive: Tensor
    soft_targets: Tensor | None = None
    """The score that each pair should learn, where that is the assigner's to say."""


class Assigner(Protocol):
    def __call__(
        self, decoder: Any, logits: Tensor, targets: Targets, *, coarse: bool, top: int
    ) -> SlotMatches:
        """`coarse` asks for the auxiliary head's wider choice. A box takes at most `top` slots
        where predictions decide how many."""


class Candidates(NamedTuple):
    """The slots that each box nominates, each [batch, box, candidate]."""

    slots: Tensor
    valid: Tensor

    def as_matches(self) -> SlotMatches:
        owner = torch.arange(self.slots.shape[1], device=self.slots.device)[:, None]
        slots, boxes, valid = self.slots, owner.expand_as(self.slots), self.valid
        return SlotMatches(slots.flatten(1), boxes.flatten(1), valid.flatten(1))

    def resolve_conflicts(self, costs: Tensor, slot_count: int) -> SlotMatches:
        """A slot that several boxes take goes to the cheapest, and among equals to the first."""
        matches = self.as_matches()
        wins = matches.positive
        for bid in (costs.expand_as(self.slots).flatten(1), matches.boxes.float()):
            bid = bid.where(wins, torch.inf)
            lowest = bid.new_full((len(bid), slot_count), torch.inf)
            lowest.scatter_reduce_(1, matches.slots, bid, "amin")
            wins = wins & (bid == lowest.gather(1, matches.slots))
        return matches._replace(positive=wins)


def at_slots(values: Tensor, slots: Tensor) -> Tensor:
    """[batch, slot, field] and [batch, ...] -> [batch, ..., field]."""
    first = values.shape[1] * torch.arange(len(slots), device=slots.device)
    rows = (first[:, None] + slots.flatten(1)).flatten()
    return values.flatten(0, 1).index_select(0, rows).unflatten(0, slots.shape)


def in_pieces(targets: Targets, pairs_per_box: int) -> Iterator[tuple[int, Targets]]:
    """The boxes a few at a time, each piece with its first index, for work on boxes times slots."""
    batch, boxes = targets.valid.shape
    step = max(1, _MOST_PAIRS // (batch * pairs_per_box))
    for first in range(0, boxes, step):
        piece = (tensor[:, first : first + step] for tensor in targets[:3])
        yield first, Targets(*piece, targets.ignored)  # type: ignore[call-arg]


def unmatched(matches: SlotMatches, targets: Targets) -> Tensor:
    """How many boxes have no slot, having lost them all to other boxes or fitted no anchor."""
    won = torch.zeros_like(targets.valid, dtype=torch.float32)
    won.scatter_reduce_(1, matches.boxes, matches.positive.float(), "amax")
    return (targets.valid & (won == 0)).sum()
