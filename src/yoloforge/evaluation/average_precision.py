"""COCO's 101-point average precision, and the confidence with the best F1, from matches."""

from itertools import pairwise

import numpy as np

from yoloforge.evaluation.matching import (
    FALSE_ALARM,
    HIT,
    IGNORED,
    Floats,
    Ints,
    Matches,
    Outcomes,
)

RECALLS = np.linspace(0, 1, 101)


def ranked_by_class(matches: Matches) -> list[Ints]:
    """Return the rows of each class's detections, highest-scoring first.

    Ties go by image id, as in pycocotools.
    """
    pred = matches.pred
    id_ranks = np.argsort(np.argsort([image["id"] for image in matches.labels["images"]]))
    order = np.lexsort((id_ranks[pred.image], -pred.score, pred.category))
    starts = pred.category[order].searchsorted(np.arange(matches.class_count + 1))
    return [order[start:end] for start, end in pairwise(starts)]


def precision_curves(matches: Matches, outcomes: Outcomes) -> dict[int, Floats]:
    """Return the interpolated precision at `RECALLS` of each class that has objects.

    `outcomes` is [IoU, detection], and each curve is [IoU, recall]. Its mean is the class's AP.
    """
    objects = np.bincount(matches.gt.category[matches.is_object], minlength=matches.class_count)
    return {
        category: np.stack([_precision_curve(row, objects[category]) for row in outcomes[:, rows]])
        for category, rows in enumerate(ranked_by_class(matches))
        if objects[category]
    }


def _precision_curve(ranked_outcomes: Outcomes, object_count: int) -> Floats:
    detections_so_far = np.flatnonzero(ranked_outcomes[ranked_outcomes != IGNORED] == HIT) + 1
    hits_so_far = np.arange(1, len(detections_so_far) + 1)
    precisions = np.append(hits_so_far / detections_so_far, 0)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    return envelope[(hits_so_far / object_count).searchsorted(RECALLS)]


def standard_aps(matches: Matches) -> dict[str, float | None]:
    """Return AP and AP50 as pycocotools gives them, or None for each if there are no objects."""
    matches = matches.limited()
    curves = precision_curves(matches, matches.outcomes)
    if not curves:
        return {"ap": None, "ap50": None}
    precision = np.stack(list(curves.values()), -1)  # [IoU, recall, class]
    return {"ap": round(float(precision.mean()), 6), "ap50": round(float(precision[0].mean()), 6)}


def best_confidence(matches: Matches) -> float | None:
    """Return the threshold with the best F1 over all classes, or None if nothing is hit.

    It lies midway between two detections' scores, and has as few digits as that allows.
    """
    outcomes = matches.outcomes[0]
    negated_scores, ranks = np.unique(-matches.pred.score, return_inverse=True)
    hits, false_alarms = (
        np.bincount(ranks[outcomes == outcome], minlength=len(negated_scores)).cumsum()
        for outcome in (HIT, FALSE_ALARM)
    )
    if not hits.any():
        return None
    best = (hits / (hits + false_alarms + matches.is_object.sum())).argmax()
    kept = -negated_scores[best]
    dropped = -np.append(negated_scores, 0)[best + 1]
    middles = (round(float(kept + dropped) / 2, digits) for digits in range(2, 17))
    return next((middle for middle in middles if dropped < middle <= kept), float(kept))
