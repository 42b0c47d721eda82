"""The YOLOv7 loss: box, objectness and class terms, for the lead head and the auxiliary one."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoloforge.boxes import complete_iou
from yoloforge.config import LossParams
from yoloforge.models.card import Card
from yoloforge.models.families import STOCK_RESOLUTION, STRIDES
from yoloforge.models.head import CLASSES, OBJECTNESS, Grid
from yoloforge.models.network import Logits
from yoloforge.training.assign import ASSIGNERS, Matches, at_slots
from yoloforge.training.augment import Targets

TERMS = ("box", "objectness", "classes")

_BALANCE = {3: (4, 1, 0.4), 4: (4, 1, 0.25, 0.06)}
"""The weight of each level's objectness, by the number of levels."""


def scaled_gains(params: LossParams, card: Card) -> LossParams:
    """The gains in params.yaml are those for 3 levels, 640 px and 80 classes."""
    levels = 3 / len(STRIDES)
    return replace(
        params,
        box=params.box * levels,
        objectness=params.objectness * levels * (card.resolution / STOCK_RESOLUTION) ** 2,
        classes=params.classes * levels * len(card.classes) / 80,
    )


@dataclass(frozen=True)
class Assignment:
    lead: Matches
    aux: Matches | None


class Loss(nn.Module):
    """Gives the three `TERMS` as one tensor, with the gains applied as they are in `params`."""

    slot_weights: Tensor

    def __init__(self, grid: Grid, params: LossParams) -> None:
        super().__init__()
        self.grid, self.params = grid, params
        balance = torch.tensor(_BALANCE[len(grid.levels)]) / grid.level.bincount()
        self.register_buffer("slot_weights", balance[grid.level], persistent=False)

    @torch.no_grad()
    def assign(self, logits: Logits, targets: Targets) -> Assignment:
        """Lead-guided, coarse to fine: the lead head's predictions choose for both heads."""
        assign = partial(ASSIGNERS[self.params.assigner], self.grid, logits.lead, targets)
        if logits.aux is None:
            return Assignment(assign(coarse=False, top=10), None)
        # The release doubles the lead head's positives too, which costs accuracy in short runs.
        lead_top = 20 if self.params.assigner == "simota-shared" else 10
        return Assignment(assign(coarse=False, top=lead_top), assign(coarse=True, top=20))

    def forward(self, logits: Logits, targets: Targets) -> Tensor:
        assignment, ignored = self.assign(logits, targets), self._ignored_slots(targets.ignored)
        terms = self._terms(logits.lead, targets, assignment.lead, ignored)
        if logits.aux is None or assignment.aux is None:
            return terms
        return terms + self.params.aux * self._terms(logits.aux, targets, assignment.aux, ignored)

    def _terms(self, logits: Tensor, targets: Targets, matches: Matches, ignored: Tensor) -> Tensor:
        matched, weights = at_slots(logits, matches.slots), self._weights(matches)
        boxes = targets.boxes.take_along_dim(matches.boxes[..., None], 1)
        quality = complete_iou(self.grid.boxes(matched, matches.slots), boxes)
        box = ((1 - quality) * weights).sum()

        # A slot that serves several boxes aims at the best of them. Other slots stay at -1.
        aims = quality.detach().clamp(min=0).where(matches.positive, -1)
        aims = aims.new_full(ignored.shape, -1).scatter_reduce_(1, matches.slots, aims, "amax")
        counted = self.slot_weights * ((aims >= 0) | ~ignored)
        objectness = (_bce(logits[..., OBJECTNESS], aims.clamp(min=0)) * counted).sum(1).mean()

        class_logits, smoothing = matched[..., CLASSES], self.params.label_smoothing
        every_class = torch.arange(class_logits.shape[-1], device=logits.device)
        is_right = targets.classes.gather(1, matches.boxes)[..., None] == every_class
        wanted = is_right * (1 - smoothing) + smoothing / 2
        classes = (_bce(class_logits, wanted).mean(-1) * weights).sum() * (len(every_class) > 1)

        gains = self.params
        return torch.stack(
            [gains.box * box, gains.objectness * objectness, gains.classes * classes]
        )

    def _weights(self, matches: Matches) -> Tensor:
        """Weights that average over all positives, or else over each level's. Both sum to L."""
        levels = len(self.grid.levels)
        if not self.params.per_level:
            return matches.positive * (levels / matches.positive.sum().clamp(min=1))
        every_level = torch.arange(levels, device=matches.slots.device)
        on_level = self.grid.level[matches.slots][..., None] == every_level
        on_level = on_level & matches.positive[..., None]
        return (on_level / on_level.sum((0, 1)).clamp(min=1)).sum(-1)

    def _ignored_slots(self, regions: Tensor) -> Tensor:
        """[batch, region, 4] -> [batch, slot]: true where a slot's cell touches a region."""
        x1, y1, x2, y2 = regions[..., None].unbind(-2)
        levels = []
        for stride, rows, columns in self.grid.levels:
            top, left = (stride * torch.arange(n, device=regions.device) for n in (rows, columns))
            in_rows, in_columns = (
                (y1 < top + stride) & (y2 > top),
                (x1 < left + stride) & (x2 > left),
            )
            touched = in_rows.float().mT @ in_columns.float() > 0  # [batch, row, column]
            levels.append(touched.flatten(1).tile(self.grid.first_slot.shape[1]))
        return torch.cat(levels, 1)


def _bce(logits: Tensor, wanted: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
