"""One cause for every false alarm and miss, and the AP50 that each cause costs.

The definitions are those of TIDE (Bolya et al., 2020).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from yoloforge.evaluation.average_precision import precision_curves
from yoloforge.evaluation.matching import (
    FALSE_ALARM,
    HIT,
    IGNORED,
    MATCH_IOU,
    NONE,
    Floats,
    Ints,
    Matches,
    Outcomes,
)

CAUSES = ("class", "location", "both", "duplicate", "background", "missed")
CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND, MISSED = range(len(CAUSES))

_BACKGROUND_IOU = 0.1


@dataclass(frozen=True)
class Causes:
    """The cause of each error in some matches, as a position in `CAUSES`."""

    matches: Matches
    of_pred: Ints
    """Each detection's cause, or NONE if it is no false alarm."""
    related_gt: Ints
    """The label that each detection hits or that its cause is about, or NONE."""
    iou: Floats
    """Each detection's IoU with its related label."""

    @classmethod
    def of(cls, matches: Matches) -> Self:
        gt, pred = matches.gt, matches.pred
        causes = np.full(len(pred), BACKGROUND)
        related_gt = np.full(len(pred), NONE)
        related_iou = np.zeros(len(pred))
        for pred_rows, gt_rows, ious in matches.each_image():
            if not ious.size:
                continue
            ious = ious * ~gt.crowd[gt_rows]
            same_class = ious * (pred.category[pred_rows, None] == gt.category[gt_rows])
            other_class = ious - same_class
            same_iou = same_class.max(1)
            other_iou = other_class.max(1)
            hit_gt = matches.hit_gt[pred_rows]
            is_loose = (same_iou >= _BACKGROUND_IOU) & (same_iou < MATCH_IOU)
            rules = {  # A detection takes the first cause whose condition holds, and that column.
                NONE: (hit_gt != NONE, hit_gt - gt_rows[0]),
                LOCATION: (is_loose, same_class.argmax(1)),
                CLASS: (other_iou >= MATCH_IOU, other_class.argmax(1)),
                DUPLICATE: (same_iou >= MATCH_IOU, same_class.argmax(1)),
                BOTH: (other_iou > _BACKGROUND_IOU, ious.argmax(1)),
            }
            conditions, columns = zip(*rules.values(), strict=True)
            causes[pred_rows] = np.select(conditions, list(rules), BACKGROUND)
            column = np.select(conditions, columns, NONE)
            related_gt[pred_rows] = np.where(column == NONE, NONE, gt_rows[column])
            related_iou[pred_rows] = np.where(column == NONE, 0, ious[np.arange(len(ious)), column])
        is_ignored = matches.outcomes[0] == IGNORED
        causes[is_ignored] = NONE
        related_gt[is_ignored] = NONE
        related_iou[is_ignored] = 0
        return cls(matches, causes, related_gt, related_iou)

    @cached_property
    def related_pred(self) -> Ints:
        """The detection that hits each label, or else the highest-scoring near miss, or NONE."""
        related_pred = np.full(len(self.matches.gt), NONE)
        for is_chosen in (np.isin(self.of_pred, (CLASS, LOCATION)), self.matches.hit_gt != NONE):
            gt_rows, first = np.unique(self.related_gt[is_chosen], return_index=True)
            related_pred[gt_rows] = np.flatnonzero(is_chosen)[first]
        return related_pred

    @cached_property
    def of_gt(self) -> Ints:
        """Each label's cause, or NONE if it is no miss."""
        causes = np.append(self.of_pred, MISSED)[self.related_pred]
        return np.where(self.matches.is_object, causes, NONE)

    def counts(self) -> dict[str, int]:
        """Count each cause's false alarms, and as `missed` the labels that none accounts for."""
        counts = np.bincount(self.of_pred[self.of_pred != NONE], minlength=len(CAUSES))
        counts[MISSED] = (self.of_gt == MISSED).sum()
        return dict(zip(CAUSES, counts.tolist(), strict=True))

    def ap_lost(self) -> dict[str, float | None]:
        """Return, for each cause, what AP50 would gain if its errors alone were undone."""
        if not self.matches.is_object.any():
            return dict.fromkeys(CAUSES)
        ap50 = _ap50(self.matches, self.matches.outcomes[0])
        gains = np.array([self._ap50_without(cause) - ap50 for cause in range(len(CAUSES))])
        return dict(zip(CAUSES, gains.clip(0).round(6).tolist(), strict=True))

    def _ap50_without(self, cause: int) -> float:
        """Return AP50 with one cause's errors undone.

        A miss's related detection becomes a hit. Other false alarms, and missed labels, go.
        """
        matches = self.matches
        outcomes = matches.outcomes[0].copy()
        if cause == MISSED:
            return _ap50(replace(matches, gt=matches.gt[self.of_gt != MISSED]), outcomes)
        outcomes[(self.of_pred == cause) & (outcomes == FALSE_ALARM)] = IGNORED
        fixed = self.related_pred[self.of_gt == cause]
        outcomes[fixed] = HIT
        category = matches.pred.category.copy()
        category[fixed] = matches.gt.category[self.related_gt[fixed]]
        return _ap50(replace(matches, pred=replace(matches.pred, category=category)), outcomes)


def curves_at_50(matches: Matches, outcomes: Outcomes) -> dict[int, Floats]:
    """Return each class's precision curve, from each detection's outcome at IoU 0.5.

    Precisions are rounded to float32, as in the bootstrap, whose APs stand beside these.
    """
    curves = precision_curves(matches, outcomes[None])
    return {key: curve[0].astype(np.float32).astype(float) for key, curve in curves.items()}


def _ap50(matches: Matches, outcomes: Outcomes) -> float:
    curves = list(curves_at_50(matches, outcomes).values())
    return float(np.mean(curves)) if curves else 0.0
