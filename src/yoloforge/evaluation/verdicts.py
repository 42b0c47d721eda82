"""A split's part of errors.json: a verdict for every box, and all that follows from them.

A label is a hit or a miss, and a detection is a hit or a false alarm. A crowd region is ignored,
and so is a detection that lies in one.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TypedDict, cast

import numpy as np

from yoloforge.evaluation import bootstrap
from yoloforge.evaluation.error_causes import CAUSES, CLASS, Causes, curves_at_50
from yoloforge.evaluation.errors_document import (
    CauseCost,
    ClassScores,
    ConfusionCell,
    Counts,
    Interval,
    JudgedBox,
    JudgedImage,
    JudgedSplit,
    Verdict,
    error_count,
)
from yoloforge.evaluation.matching import NONE, Boxes, Floats, Matches


class UncertaintyAndCauses(TypedDict):
    """The parts of a `JudgedSplit` that need no confidence threshold."""

    errors: dict[str, CauseCost]
    intervals: dict[str, Interval]
    classes: dict[str, ClassScores]


def uncertainty_and_causes(matches: Matches) -> UncertaintyAndCauses:
    """Return intervals and causes over every detection that standard AP counts, however faint."""
    matches = matches.limited()
    aps = bootstrap.resampled_aps(matches, bootstrap.resamples(matches.image_count))
    causes = Causes.of(matches)
    counts = causes.counts()
    ap_lost = causes.ap_lost()
    return {
        "errors": {name: {"count": counts[name], "ap_lost": ap_lost[name]} for name in CAUSES},
        "intervals": _intervals(bootstrap.named_aps(aps)),
        "classes": {
            name: _class_scores(bootstrap.named_aps(aps[:, :, [category]]))
            for category, name in enumerate(matches.class_names)
        },
    }


def _intervals(aps: dict[str, Floats]) -> dict[str, Interval]:
    return {name: bootstrap.interval(values) for name, values in aps.items()}


def _class_scores(aps: dict[str, Floats]) -> ClassScores:
    estimates = {name: bootstrap.point_estimate(values) for name, values in aps.items()}
    return cast(ClassScores, {**estimates, "intervals": _intervals(aps)})


def inspect_split(matches: Matches, confidence: float) -> JudgedSplit:
    """Return a split's verdicts, causes, intervals, confusion matrix and curves.

    Counts are of the detections that reach `confidence`. AP, and what is lost of it, is of all.
    """
    limited = matches.limited()
    overall = uncertainty_and_causes(limited)
    curves = curves_at_50(limited, limited.outcomes[0])
    causes = Causes.of(matches.above(confidence))
    images = judge(causes)
    boxes = [box for image in images for box in image["labels"] + image["detections"]]
    by_class: dict[str, list[JudgedBox]] = {name: [] for name in matches.class_names}
    for box in boxes:
        by_class[box["label"]].append(box)
    return {
        "errors": {
            name: {"count": count, "ap_lost": overall["errors"][name]["ap_lost"]}
            for name, count in causes.counts().items()
        },
        "intervals": overall["intervals"],
        "classes": {
            name: {**scores, **_count(by_class[name])}
            for name, scores in overall["classes"].items()
        },
        **_count(boxes),
        "confusion": _confusion(causes),
        "curves": {matches.class_names[k]: curve.round(4).tolist() for k, curve in curves.items()},
        "images": images,
    }


def judge(causes: Causes) -> list[JudgedImage]:
    """Return every image with its boxes' verdicts, those with the most errors first."""
    matches = causes.matches
    pred_by_image = matches.pred.by_image(matches.image_count)
    gt_by_image = matches.gt.by_image(matches.image_count)
    images = []
    for index, (pred_rows, gt_rows) in enumerate(zip(pred_by_image, gt_by_image, strict=True)):
        labels = [_judged_label(causes, row) for row in gt_rows]
        detections = [_judged_detection(causes, row) for row in pred_rows]
        for label, pred_row in zip(labels, causes.related_pred[gt_rows], strict=True):
            if pred_row != NONE:
                _relate(label, causes.iou[pred_row], pred_row - pred_rows[0])
        for detection, pred_row in zip(detections, pred_rows, strict=True):
            if (gt_row := causes.related_gt[pred_row]) != NONE:
                _relate(detection, causes.iou[pred_row], gt_row - gt_rows[0])
        file = matches.labels["images"][index].get("file_name")
        counts = _count(labels + detections)
        images.append(
            JudgedImage(index=index, file=file, **counts, labels=labels, detections=detections)
        )
    return sorted(images, key=lambda image: -error_count(image))


def _judged_label(causes: Causes, row: int) -> JudgedBox:
    matches = causes.matches
    cause = causes.of_gt[row]
    verdict: Verdict = "hit" if cause == NONE else "miss"
    if matches.gt.crowd[row]:
        verdict = "ignored"
    return _judged_box(matches, matches.gt, row, verdict, cause)


def _judged_detection(causes: Causes, row: int) -> JudgedBox:
    matches = causes.matches
    cause = causes.of_pred[row]
    verdict: Verdict = "ignored" if cause == NONE else "false alarm"
    if matches.hit_gt[row] != NONE:
        verdict = "hit"
    box = _judged_box(matches, matches.pred, row, verdict, cause)
    box["score"] = float(matches.pred.score[row])
    return box


def _judged_box(
    matches: Matches, boxes: Boxes, row: int, verdict: Verdict, cause: int
) -> JudgedBox:
    name = matches.class_names[boxes.category[row]]
    box = JudgedBox(label=name, box=boxes.box(row), verdict=verdict)
    if cause != NONE:
        box["cause"] = CAUSES[cause]
    return box


def _relate(box: JudgedBox, iou: float, other: int) -> None:
    """Record on a box which of its image's boxes of the other kind it is about, and their IoU."""
    box["iou"] = round(float(iou), 3)
    box["other"] = int(other)


def _count(boxes: Iterable[JudgedBox]) -> Counts:
    verdicts = Counter(box["verdict"] for box in boxes)
    hits = verdicts["hit"] // 2  # Each hit is both a label and a detection.
    return Counts(hits=hits, misses=verdicts["miss"], false_alarms=verdicts["false alarm"])


def _confusion(causes: Causes) -> list[ConfusionCell]:
    """Return the confusion matrix's cells, in which each label and each detection counts once."""
    matches = causes.matches
    gt, pred = matches.gt, matches.pred
    is_paired = np.isin(causes.of_gt, (NONE, CLASS))
    paired_pred = np.where(is_paired, causes.related_pred, NONE)[matches.is_object]
    detected_as = np.append(pred.category, NONE)[paired_pred]
    pairs = Counter(zip(gt.category[matches.is_object], detected_as, strict=True))
    unpaired_pred = np.setdiff1d(np.flatnonzero(causes.of_pred != NONE), paired_pred)
    pairs.update((NONE, category) for category in pred.category[unpaired_pred])
    names = [*matches.class_names, None]  # NONE indexes the last.
    return [
        {"label": names[label], "detected": names[detected], "count": count}
        for (label, detected), count in pairs.most_common()
    ]
