"""AP with any weight on each image, which gives bootstrap intervals and AP with errors undone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from yoloforge.evaluation.coco_scores import STANDARD_LIMIT
from yoloforge.evaluation.matching import FALSE_ALARM, HIT, SIZES, Boxes, Floats, Indices, Matches

RESAMPLES = 500

ImageWeights = NDArray[np.float32]
"""[image, resample]: how many times each image was drawn."""
Interval = tuple[float, float] | None

_RECALLS = np.linspace(0, 1, 101)


def resamples(images: int, count: int = RESAMPLES) -> ImageWeights:
    """The first is the images as they are. The same for any model, so differences are paired."""
    drawn = np.random.default_rng(0).integers(max(1, images), size=(count, images))
    counts = [np.ones(images), *(np.bincount(row, minlength=images) for row in drawn)]
    return np.stack(counts, 1, dtype=np.float32, casting="unsafe")


def ranked(matches: Matches, found: Boxes) -> Iterator[tuple[int, Indices]]:
    """Each class's detections, surest first, with ties in pycocotools' order."""
    by_id = np.argsort(np.argsort([image["id"] for image in matches.labels["images"]]))
    order = np.lexsort((by_id[found.image], -found.score, found.category))
    starts = found.category[order].searchsorted(np.arange(1, len(matches.names)))
    return zip(range(len(matches.names)), np.split(order, starts), strict=False)


def _precisions(
    outcomes: NDArray[np.int8], images: Indices, weights: ImageWeights
) -> tuple[ImageWeights, ImageWeights]:
    """[hit, resample]: the hits so far, and the best precision from there on."""
    is_hit, is_false = outcomes == HIT, outcomes == FALSE_ALARM
    before_hit, count = is_hit.cumsum()[is_false], int(is_hit.sum())
    ones = np.ones(len(before_hit), np.float32)
    between = csr_array((ones, (before_hit, images[is_false])), (count + 1, len(weights)))
    hits, false_alarms = weights[images[is_hit]].cumsum(0), (between @ weights)[:-1].cumsum(0)
    precisions = hits / np.maximum(hits + false_alarms, 1)
    return hits, np.maximum.accumulate(precisions[::-1])[::-1]


def average_precision(
    outcomes: NDArray[np.int8], images: Indices, objects: Indices, weights: ImageWeights
) -> Floats:
    """[resample], for one class's ranked detections. `objects` is the image of each of its labels.

    NaN where there are none.
    """
    total = np.bincount(objects, minlength=len(weights)) @ weights.astype(float)
    hits, precisions = _precisions(outcomes, images, weights)
    wait_for_head = _RECALLS.searchsorted(hits / np.maximum(total, 1), "right")
    area = (np.diff(wait_for_head, axis=0, prepend=0) * precisions).sum(0) / len(_RECALLS)
    return np.where(total > 0, area, np.nan)


def all_aps(matches: Matches, weights: ImageWeights) -> Floats:
    """[size, IoU, class, resample]"""
    truth, found = matches.truth, matches.found
    aps = np.full((*matches.outcomes.shape[:2], len(matches.names), weights.shape[1]), np.nan)
    for category, rows in ranked(matches, found):
        for size, counts in enumerate(matches.counts):
            if len(objects := truth.image[counts & (truth.category == category)]):
                for iou, outcomes in enumerate(matches.outcomes[size][:, rows]):
                    ap = average_precision(outcomes, found.image[rows], objects, weights)
                    aps[size, iou, category] = ap
    return aps


def named_aps(aps: Floats) -> dict[str, Floats]:
    """COCO's six, each [resample], over the classes in `aps` that have labels."""
    parts = {"ap": aps[0], "ap50": aps[0, :1], "ap75": aps[0, 5:6]}
    parts |= {f"ap_{name}": aps[size] for size, name in enumerate(SIZES) if size}
    return {name: mean_of_defined(part.mean(0)) for name, part in parts.items()}


def standard_aps(matches: Matches) -> dict[str, float | None]:
    """AP and AP50, as pycocotools gives them."""
    aps = named_aps(all_aps(matches.limited(STANDARD_LIMIT), resamples(matches.images, 0)))
    return {name: point(aps[name]) for name in ("ap", "ap50")}


def mean_of_defined(values: Floats) -> Floats:
    count = np.isfinite(values).sum(0)
    return np.where(count > 0, np.nansum(values, 0) / np.maximum(count, 1), np.nan)


def point(values: Floats) -> float | None:
    return None if np.isnan(values[0]) else round(float(values[0]), 6)


def interval(values: Floats, least: float = 0) -> Interval:
    """The spread of the middle 95% of the resamples, about the value itself.

    A resample repeats some images and loses rare classes, which lifts its AP. So their own
    percentiles would lie too high, and could even leave the value out.
    """
    if np.isnan(values[1:]).all():
        return None
    low, middle, high = np.nanpercentile(values[1:], (2.5, 50, 97.5))
    low, high = (values[0] + np.array([low, high]) - middle).clip(least, 1).round(4).tolist()
    return low, high


def curves(matches: Matches) -> dict[str, Any]:
    """For each class that has labels: precision at IoU 0.5, at recall 0, 0.01, ..., 1."""
    once, by_class = resamples(matches.images, 0), {}
    for category, rows in ranked(matches, matches.found):
        if total := (matches.counts[0] & (matches.truth.category == category)).sum():
            outcomes, images = matches.outcomes[0, 0, rows], matches.found.image[rows]
            hits, precisions = _precisions(outcomes, images, once)
            steps = (hits[:, 0].astype(float) / total).searchsorted(_RECALLS)
            by_class[matches.names[category]] = np.append(precisions, 0)[steps].round(4).tolist()
    return by_class


def best_confidence(matches: Matches) -> float | None:
    """The threshold with the best F1 over all classes, midway between two detections' scores."""
    outcomes = matches.outcomes[0, 0]
    scores, rank = np.unique(-matches.found.score, return_inverse=True)
    hits, false_alarms = (
        np.bincount(rank[outcomes == outcome], minlength=len(scores)).cumsum()
        for outcome in (HIT, FALSE_ALARM)
    )
    if not hits.any():
        return None
    best = (hits / (hits + false_alarms + matches.counts[0].sum())).argmax()
    kept, dropped = -scores[best], -np.append(scores, 0)[best + 1]
    middles = (round(float(kept + dropped) / 2, digits) for digits in range(2, 17))
    return next((middle for middle in middles if dropped < middle <= kept), float(kept))
