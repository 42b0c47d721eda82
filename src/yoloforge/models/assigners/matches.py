"""What all assigners share. Each box has a fixed number of candidate slots to choose from.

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
    """The index of each pair's box in the targets."""
    positive: Tensor
    soft_targets: Tensor | None = None
    """The score that each pair should learn, where that is the assigner's to say."""


class Assigner(Protocol):
    """A label assignment rule. Its tensors' shapes must not depend on their values."""

    def __call__(
        self, decoder: Any, logits: Tensor, targets: Targets, *, coarse: bool, top_k: int
    ) -> SlotMatches:
        """Match slots to boxes.

        `coarse` asks for the auxiliary head's wider choice. Where predictions decide how many
        slots a box takes, it takes at most `top_k`.
        """


class Candidates(NamedTuple):
    """The slots that each box may take, and which of them count, each [batch, box, candidate]."""

    slots: Tensor
    valid: Tensor

    def as_matches(self) -> SlotMatches:
        """Return the matches in which every valid candidate is a positive."""
        gt_index = torch.arange(self.slots.shape[1], device=self.slots.device)[:, None]
        boxes = gt_index.expand_as(self.slots)
        return SlotMatches(self.slots.flatten(1), boxes.flatten(1), self.valid.flatten(1))

    def resolve_conflicts(self, costs: Tensor, slot_count: int) -> SlotMatches:
        """Give a slot that several boxes take to the cheapest, and among equals to the first."""
        matches = self.as_matches()
        wins = matches.positive
        for key in (costs.expand_as(self.slots).flatten(1), matches.boxes.float()):
            key = key.where(wins, torch.inf)
            lowest = key.new_full((len(key), slot_count), torch.inf)
            lowest.scatter_reduce_(1, matches.slots, key, "amin")
            wins = wins & (key == lowest.gather(1, matches.slots))
        return matches._replace(positive=wins)


def at_slots(values: Tensor, slots: Tensor) -> Tensor:
    """Gather values [batch, slot, field] at slots [batch, ...], as [batch, ..., field]."""
    first = values.shape[1] * torch.arange(len(slots), device=slots.device)
    rows = (first[:, None] + slots.flatten(1)).flatten()
    return values.flatten(0, 1).index_select(0, rows).unflatten(0, slots.shape)


def in_chunks(targets: Targets, pairs_per_box: int) -> Iterator[tuple[int, Targets]]:
    """Yield the boxes a few at a time, each chunk with the index of its first box.

    This bounds the memory of work on every pair of a box and a slot.
    """
    batch, boxes = targets.valid.shape
    step = max(1, _MOST_PAIRS // (batch * pairs_per_box))
    for first in range(0, boxes, step):
        gt_boxes, classes, valid = (tensor[:, first : first + step] for tensor in targets[:3])
        yield first, Targets(gt_boxes, classes, valid, targets.ignored)


def unmatched(matches: SlotMatches, targets: Targets) -> Tensor:
    """Count the boxes with no slot, which lost them all to other boxes or fitted no anchor."""
    won = torch.zeros_like(targets.valid, dtype=torch.float32)
    won.scatter_reduce_(1, matches.boxes, matches.positive.float(), "amax")
    return (targets.valid & (won == 0)).sum()
