"""What the losses share: assignment for both heads, ignored regions, and the auxiliary term."""

from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoloforge.config.catalogue import AssignerName
from yoloforge.config.schema import LossParams
from yoloforge.models.assigners import anchor_based, anchor_free
from yoloforge.models.assigners.matches import Assigner, SlotMatches
from yoloforge.models.decoders import BoxDecoder
from yoloforge.models.heads import Logits
from yoloforge.structures.targets import Targets

ASSIGNERS: dict[AssignerName, Assigner] = {
    "simota": anchor_based.simota,
    "simota-shared": anchor_based.simota_shared,
    "static": anchor_based.static,
    "best-anchor": anchor_based.best_anchor,
    "simota-points": anchor_free.simota_points,
    "task-aligned": anchor_free.task_aligned,
    "fcos": anchor_free.fcos,
    "atss": anchor_free.atss,
}


class Gains(NamedTuple):
    """The weight of each term of a loss, and of the auxiliary head's terms as a whole."""

    box: float
    objectness: float
    classes: float
    aux: float

    @classmethod
    def of(cls, params: LossParams, *, box: float, objectness: float, classes: float) -> "Gains":
        """Return the gains that the settings give, with these defaults for the others."""
        return cls(
            params.box or box,
            params.objectness or objectness,
            params.classes or classes,
            params.aux,
        )


class Assignment(NamedTuple):
    """The matches of the lead head, and of any auxiliary one."""

    lead: SlotMatches
    aux: SlotMatches | None


class HeadTargets(NamedTuple):
    """What one head should learn from a batch."""

    targets: Targets
    matches: SlotMatches
    ignored: Tensor
    """The mask [batch, slot] of slots that are neither object nor background, unless matched."""
    warming_up: Tensor
    """A scalar that is 1 while the learning rate rises, and then 0."""


class Loss(nn.Module, ABC):
    """A detection loss, which gives its box, objectness and class terms with their gains."""

    term_gains: Tensor

    def __init__(self, decoder: BoxDecoder, assigner: AssignerName, gains: Gains) -> None:
        super().__init__()
        self.decoder = decoder
        self.assigner = assigner
        self.aux_gain = gains.aux
        self.register_buffer("term_gains", torch.tensor(gains[:3]), persistent=False)

    @torch.no_grad()
    def assign(self, logits: Logits, targets: Targets) -> Assignment:
        """Match slots to boxes for both heads, by the lead head's predictions.

        This is YOLOv7's coarse-to-fine lead-guided assignment.
        """
        assign = partial(ASSIGNERS[self.assigner], self.decoder, logits.lead, targets)
        if logits.aux is None:
            return Assignment(assign(coarse=False, top_k=10), None)
        # The release doubles the lead head's positives too, which costs accuracy in short runs.
        lead_top_k = 20 if self.assigner == "simota-shared" else 10
        return Assignment(assign(coarse=False, top_k=lead_top_k), assign(coarse=True, top_k=20))

    def forward(
        self, logits: Logits, targets: Targets, assignment: Assignment, warming_up: Tensor
    ) -> Tensor:
        head_targets = HeadTargets(
            targets, assignment.lead, self._ignored_slots(targets.ignored), warming_up
        )
        terms = self._terms(logits.lead, head_targets)
        if logits.aux is not None and assignment.aux is not None:
            coarse = head_targets._replace(matches=assignment.aux)
            terms = terms + self.aux_gain * self._terms(logits.aux, coarse)
        return self.term_gains * terms

    @abstractmethod
    def _terms(self, logits: Tensor, head_targets: HeadTargets) -> Tensor:
        """Return the three terms for one head, without their gains."""

    def _ignored_slots(self, regions: Tensor) -> Tensor:
        """Return the mask [batch, slot] of slots whose cell touches a region [batch, region, 4]."""
        x1, y1, x2, y2 = regions[..., None].unbind(-2)
        levels = []
        for stride, rows, columns in self.decoder.levels:
            top = stride * torch.arange(rows, device=regions.device)
            left = stride * torch.arange(columns, device=regions.device)
            in_rows = (y1 < top + stride) & (y2 > top)
            in_columns = (x1 < left + stride) & (x2 > left)
            touched = in_rows.float().mT @ in_columns.float() > 0  # [batch, row, column]
            levels.append(touched.flatten(1).tile(self.decoder.first_slot.shape[1]))
        return torch.cat(levels, 1)


def on_slots(values: Tensor, matches: SlotMatches, slot_count: int) -> Tensor:
    """Scatter values [batch, pair] to [batch, slot].

    A slot gets the largest value of its positive pairs, or -1 if it has none.
    """
    spread = values.new_full((len(values), slot_count), -1)
    return spread.scatter_reduce_(1, matches.slots, values.where(matches.positive, -1), "amax")


def one_hot(classes: Tensor, count: int) -> Tensor:
    """Return a boolean one-hot encoding. PyTorch's reads the largest class back from the device."""
    return classes[..., None] == torch.arange(count, device=classes.device)


def bce(logits: Tensor, target: Tensor) -> Tensor:
    """Return the binary cross-entropy of each element."""
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")
