"""Bootstrap intervals for AP. A resample is a weight on each image, so nothing is matched twice."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from yoloforge.evaluation.average_precision import RECALLS, ranked_by_class
from yoloforge.evaluation.errors_document import Interval
from yoloforge.evaluation.matching import (
    FALSE_ALARM,
    HIT,
    IOUS,
    SIZES,
    Floats,
    Ints,
    Matches,
    Outcomes,
)

RESAMPLES = 500

ImageWeights = NDArray[np.float32]
"""How many times each resample draws each image: [image, resample]."""


def resamples(image_count: int, count: int = RESAMPLES) -> ImageWeights:
    """Return the weights of the images as they are, and then of `count` resamples.

    They are the same for any model, so differences between models are paired.
    """
    drawn = np.random.default_rng(0).integers(max(1, image_count), size=(count, image_count))
    counts = [np.ones(image_count), *(np.bincount(row, minlength=image_count) for row in drawn)]
    return np.stack(counts, 1, dtype=np.float32, casting="unsafe")


def resampled_aps(matches: Matches, weights: ImageWeights) -> Floats:
    """Return AP as [size, IoU, class, resample], with NaN where there are no objects."""
    gt, pred = matches.gt, matches.pred
    aps = np.full((len(SIZES), len(IOUS), matches.class_count, weights.shape[1]), np.nan)
    ranked = ranked_by_class(matches)
    for size, sized in enumerate(map(matches.at_size, SIZES)):
        for category, rows in enumerate(ranked):
            gt_images = gt.image[sized.is_object & (gt.category == category)]
            if not len(gt_images):
                continue
            objects = np.bincount(gt_images, minlength=len(weights)) @ weights.astype(float)
            for iou, outcomes in enumerate(sized.outcomes[:, rows]):
                ap = _weighted_ap(outcomes, pred.image[rows], objects, weights)
                aps[size, iou, category] = ap
    return aps


def _weighted_ap(
    outcomes: Outcomes, images: Ints, objects: Floats, weights: ImageWeights
) -> Floats:
    """Return one class's AP in each resample, from its ranked detections' outcomes and images.

    `objects` is its number of objects in each resample.
    """
    is_hit = outcomes == HIT
    is_false_alarm = outcomes == FALSE_ALARM
    next_hit = is_hit.cumsum()[is_false_alarm]
    before_each_hit = csr_array(  # false alarms since the hit before, as [hit, image]
        (np.ones(len(next_hit), np.float32), (next_hit, images[is_false_alarm])),
        (int(is_hit.sum()) + 1, len(weights)),
    )
    hits = weights[images[is_hit]].cumsum(0)  # [hit, resample]
    false_alarms = (before_each_hit @ weights)[:-1].cumsum(0)
    precisions = hits / np.maximum(hits + false_alarms, 1)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    recalls_reached = RECALLS.searchsorted(hits / np.maximum(objects, 1), "right")
    area = (np.diff(recalls_reached, axis=0, prepend=0) * envelope).sum(0) / len(RECALLS)
    return np.where(objects > 0, area, np.nan)


def named_aps(aps: Floats) -> dict[str, Floats]:
    """Return COCO's six APs, each as [resample], over the classes in `aps` that have objects."""
    parts = {"ap": aps[0], "ap50": aps[0, :1], "ap75": aps[0, 5:6]}
    parts |= {f"ap_{name}": aps[size] for size, name in enumerate(SIZES) if size}
    return {name: _mean_of_defined(part.mean(0)) for name, part in parts.items()}


def _mean_of_defined(values: Floats) -> Floats:
    count = np.isfinite(values).sum(0)
    return np.where(count > 0, np.nansum(values, 0) / np.maximum(count, 1), np.nan)


def point_estimate(values: Floats) -> float | None:
    """Return the value for the images as they are, or None if it is undefined."""
    return None if np.isnan(values[0]) else round(float(values[0]), 6)


def interval(values: Floats, least: float = 0) -> Interval:
    """Return the spread of the middle 95% of the resamples, laid about the point estimate.

    A resample repeats some images and loses rare classes, which lifts its AP. So the resamples'
    own percentiles would lie too high, and could even leave the point estimate out.
    """
    if np.isnan(values[1:]).all():
        return None
    low, middle, high = np.nanpercentile(values[1:], (2.5, 50, 97.5))
    low, high = (values[0] + np.array([low, high]) - middle).clip(least, 1).round(4).tolist()
    return low, high
