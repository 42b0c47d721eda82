"""One cause for every false alarm and miss, and the AP50 that each cause costs.

The definitions are those of TIDE (Bolya et al., 2020).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from yoloforge.evaluation.average_precision import (
    average_precision,
    mean_of_defined,
    ranked,
    resamples,
)
from yoloforge.evaluation.matching import (
    FALSE_ALARM,
    HIT,
    IGNORED,
    MATCH_IOU,
    Floats,
    Indices,
    Matches,
)

CAUSES = ("class", "location", "both", "duplicate", "background", "missed")
CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND, MISSED = range(len(CAUSES))
NONE = -1

_BACKGROUND_IOU = 0.1


@dataclass(frozen=True)
class Causes:
    matches: Matches
    of_found: Indices
    """For each detection, its cause, or NONE if it is no false alarm."""
    about: Indices
    """For each detection, the label that it hits or that its cause is about, or NONE."""
    iou: Floats
    """With that label."""

    @classmethod
    def of(cls, matches: Matches) -> Self:
        truth, found = matches.truth, matches.found
        causes, about = np.full(len(found), BACKGROUND), np.full(len(found), NONE)
        ious = np.zeros(len(found))
        for ours, theirs, overlaps in matches.each_image():
            if not overlaps.size:
                continue
            overlaps = overlaps * ~truth.crowd[theirs]
            same = overlaps * (found.category[ours, None] == truth.category[theirs])
            own, other, hit = same.max(1), (overlaps - same).max(1), matches.label_hit[ours]
            tests = {  # the first that holds
                NONE: (hit >= 0, hit - theirs[0]),
                LOCATION: ((own >= _BACKGROUND_IOU) & (own < MATCH_IOU), same.argmax(1)),
                CLASS: (other >= MATCH_IOU, (overlaps - same).argmax(1)),
                DUPLICATE: (own >= MATCH_IOU, same.argmax(1)),
                BOTH: (other > _BACKGROUND_IOU, overlaps.argmax(1)),
            }
            holds, columns = zip(*tests.values(), strict=True)
            causes[ours], column = (
                np.select(holds, list(tests), BACKGROUND),
                np.select(holds, columns, NONE),
            )
            about[ours] = np.where(column == NONE, NONE, theirs[column])
            ious[ours] = np.where(column == NONE, 0, overlaps[np.arange(len(ours)), column])
        is_ignored = matches.outcomes[0, 0] == IGNORED
        causes[is_ignored], about[is_ignored], ious[is_ignored] = NONE, NONE, 0
        return cls(matches, causes, about, ious)

    @property
    def nearest(self) -> Indices:
        """For each label, the detection that hits it, or else the surest that nearly does."""
        nearest = np.full(len(self.matches.truth), NONE)
        for rows in (np.isin(self.of_found, (CLASS, LOCATION)), self.matches.label_hit >= 0):
            labels, first = np.unique(self.about[rows], return_index=True)
            nearest[labels] = np.flatnonzero(rows)[first]
        return nearest

    @property
    def of_truth(self) -> Indices:
        """For each label, its cause, or NONE if it is no miss."""
        causes = np.append(self.of_found, MISSED)[self.nearest]
        return np.where(self.matches.counts[0], causes, NONE)

    def counts(self) -> dict[str, int]:
        """Of false alarms, and for `missed`, of the labels that no false alarm accounts for."""
        counts = np.bincount(self.of_found[self.of_found != NONE], minlength=len(CAUSES))
        counts[MISSED] = (self.of_truth == MISSED).sum()
        return dict(zip(CAUSES, counts.tolist(), strict=True))

    def ap_lost(self) -> dict[str, float | None]:
        """What AP50 would gain if that cause's errors alone were undone."""
        ap = self._ap50_without(len(CAUSES))
        if np.isnan(ap):
            return dict.fromkeys(CAUSES)
        gains = np.nan_to_num([self._ap50_without(cause) - ap for cause in range(len(CAUSES))])
        return dict(zip(CAUSES, gains.clip(0).round(6).tolist(), strict=True))

    def _ap50_without(self, cause: int) -> float:
        """A miss's nearest detection becomes a hit. Other false alarms, or missed labels, go."""
        matches, truth, of_truth = self.matches, self.matches.truth, self.of_truth
        outcomes, category = matches.outcomes[0, 0].copy(), matches.found.category.copy()
        outcomes[(self.of_found == cause) & (outcomes == FALSE_ALARM)] = IGNORED
        counts = matches.counts[0] & ~((of_truth == cause) & (cause == MISSED))
        mended = self.nearest[counts & (of_truth == cause)]
        outcomes[mended], category[mended] = HIT, truth.category[self.about[mended]]

        found, once = replace(matches.found, category=category), resamples(matches.images, 0)
        aps = [
            average_precision(
                outcomes[rows], found.image[rows], truth.image[counts & (truth.category == k)], once
            )
            for k, rows in ranked(matches, found)
        ]
        return float(mean_of_defined(np.reshape(aps, (-1, 1)))[0])
