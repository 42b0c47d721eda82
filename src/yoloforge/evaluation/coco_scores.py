"""The twelve reported COCO scores, from pycocotools, with its known traps avoided."""

import contextlib
import copy
import io
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yoloforge.data.shards import Coco
from yoloforge.evaluation.matching import STANDARD_LIMIT

SCORE_NAMES = (
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
)

Scores = dict[str, float | None]


@dataclass(frozen=True)
class CocoScores:
    """What pycocotools says of a model's detections."""

    scores: Scores
    """The twelve standard scores. Where the standard limit hides objects, also AP at a limit that
    does not, as `ap_at_<limit>_detections`. Where images are marked as leaks, also
    `ap_without_leaks` and `ap50_without_leaks`."""
    by_class: dict[str, Scores]
    """Each class's `ap` and `ap50`."""
    precision_at_50: dict[str, list[float]]
    """The precision at recall 0, 0.01, ..., 1 of each class that has labels."""
    warning: str | None
    """A message for the user, if the standard limit hides objects."""


def score(labels: Coco, results: list[dict[str, Any]]) -> CocoScores:
    """Score COCO results with pycocotools. A score that is undefined is None."""
    with contextlib.redirect_stdout(io.StringIO()):
        gt = _index(labels, labels["annotations"])
        pred = _index(labels, results)
        scorer = _accumulated(gt, pred, [1, 10, STANDARD_LIMIT])
        scorer.summarize()
    scores = {name: _mean(np.array(s)) for name, s in zip(SCORE_NAMES, scorer.stats, strict=True)}

    warning = None
    objects = (entry for entry in labels["annotations"] if not entry.get("iscrowd"))
    most = max(Counter((e["image_id"], e["category_id"]) for e in objects).values(), default=0)
    if most > STANDARD_LIMIT:
        limit = -(-2 * most // STANDARD_LIMIT) * STANDARD_LIMIT
        with contextlib.redirect_stdout(io.StringIO()):
            raised = _accumulated(gt, pred, [limit])
        name = f"ap_at_{limit}_detections"
        scores[name] = _mean(raised.eval["precision"][..., 0, -1])
        warning = (
            f"an image has {most} objects of one class, but standard AP counts only "
            f"{STANDARD_LIMIT} detections of it; see {name}"
        )

    unseen = [image["id"] for image in labels["images"] if not image.get("leak")]
    if len(unseen) < len(labels["images"]):
        scores |= _without_leaks(scorer, unseen)

    names = {category["id"]: category["name"] for category in labels["categories"]}
    precision = scorer.eval["precision"][..., 0, -1]  # [IoU, recall, class], at all sizes
    curves = {names[id_]: precision[..., k] for k, id_ in enumerate(scorer.params.catIds)}
    return CocoScores(
        scores=scores,
        by_class={name: {"ap": _mean(p), "ap50": _mean(p[0])} for name, p in curves.items()},
        precision_at_50={
            name: p[0].round(4).tolist() for name, p in curves.items() if p[0, 0] >= 0
        },
        warning=warning,
    )


def _without_leaks(scorer: COCOeval, unseen: list[Any]) -> Scores:
    """Return AP and AP50 over only the images with these ids.

    Each image is matched by itself, so the matches that were made for all of them still hold.
    """
    kept = set(unseen)
    part = copy.copy(scorer)
    part.evalImgs = [e if e and e["image_id"] in kept else None for e in scorer.evalImgs]
    with contextlib.redirect_stdout(io.StringIO()):
        part.accumulate()
    precision = part.eval["precision"][..., 0, -1]
    return {"ap_without_leaks": _mean(precision), "ap50_without_leaks": _mean(precision[0])}


def _index(labels: Coco, entries: list[dict[str, Any]]) -> COCO:
    """Return pycocotools' index of some annotations or results.

    They are numbered from 1, since a match to id 0 counts as a miss. `COCO.loadRes` would do for
    results, but that it crashes on an empty list.
    """
    index = COCO()
    index.dataset = {
        "images": labels["images"],
        "categories": labels["categories"],
        "annotations": [
            {"area": entry["bbox"][2] * entry["bbox"][3], "iscrowd": 0, **entry, "id": number}
            for number, entry in enumerate(entries, 1)
        ],
    }
    index.createIndex()
    return index


def _accumulated(gt: COCO, pred: COCO, limits: list[int]) -> COCOeval:
    scorer = COCOeval(gt, pred, "bbox")
    scorer.params.maxDets = limits
    scorer.evaluate()
    scorer.accumulate()
    return scorer


def _mean(values: NDArray[np.float64]) -> float | None:
    """Return the mean of the values that are defined. pycocotools marks the others with -1."""
    defined = values[values >= 0]
    return round(float(defined.mean()), 6) if defined.size else None
