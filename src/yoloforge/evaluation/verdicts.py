"""A split's part of errors.json: a verdict for every box, and all that follows from them.

A label is a hit or a miss, and a detection is a hit or a false alarm. A crowd region is ignored,
and so is a detection that lies in one.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from yoloforge.evaluation import average_precision
from yoloforge.evaluation.coco_scores import STANDARD_LIMIT
from yoloforge.evaluation.error_causes import CAUSES, CLASS, NONE, Causes
from yoloforge.evaluation.matching import Boxes, Matches
from yoloforge.structures.box_formats import Box

FORMAT = 2

Verdict = Literal["hit", "miss", "false alarm", "ignored"]


class JudgedBox(TypedDict):
    label: str
    box: Box
    verdict: Verdict
    score: NotRequired[float]
    cause: NotRequired[str]
    iou: NotRequired[float]
    other: NotRequired[int]
    """The position, among the image's boxes of the other kind, of the one that `iou` is with."""


class Counts(TypedDict):
    hits: int
    misses: int
    false_alarms: int


class JudgedImage(Counts):
    index: int
    """The image's position in its split."""
    file: str
    labels: list[JudgedBox]
    detections: list[JudgedBox]


def uncertainty_and_causes(matches: Matches) -> dict[str, Any]:
    """Of every detection that standard AP counts, however faint."""
    matches = matches.limited(STANDARD_LIMIT)
    aps, causes = (
        average_precision.all_aps(matches, average_precision.resamples(matches.images)),
        Causes.of(matches),
    )
    counts, lost = causes.counts(), causes.ap_lost()
    classes: dict[str, dict[str, Any]] = {}
    for category, name in enumerate(matches.names):
        own = average_precision.named_aps(aps[:, :, [category]])
        classes[name] = {key: average_precision.point(values) for key, values in own.items()}
        classes[name] |= {
            "intervals": {key: average_precision.interval(v) for key, v in own.items()}
        }
    return {
        "errors": {name: {"count": counts[name], "ap_lost": lost[name]} for name in CAUSES},
        "intervals": {
            key: average_precision.interval(v)
            for key, v in average_precision.named_aps(aps).items()
        },
        "classes": classes,
    }


def inspect_split(matches: Matches, confidence: float) -> dict[str, Any]:
    """Counts are of the detections that reach `confidence`. AP, and what is lost of it, is not."""
    causes, document = Causes.of(matches.above(confidence)), uncertainty_and_causes(matches)
    for name, count in causes.counts().items():
        document["errors"][name]["count"] = count
    images = judge(causes)
    boxes = [box for image in images for box in image["labels"] + image["detections"]]
    by_class: dict[str, list[JudgedBox]] = {name: [] for name in matches.names}
    for box in boxes:
        by_class[box["label"]].append(box)
    for name, own in by_class.items():
        document["classes"][name] |= _count(own)
    return document | {
        **_count(boxes),
        "confusion": _confusion(causes),
        "curves": average_precision.curves(matches.limited(STANDARD_LIMIT)),
        "images": images,
    }


def judge(causes: Causes) -> list[JudgedImage]:
    """Every image, those with the most errors first."""
    matches, nearest, of_truth = causes.matches, causes.nearest, causes.of_truth
    truth, found, hit = matches.truth, matches.found, matches.label_hit

    def judged(boxes: Boxes, row: int, verdict: Verdict, cause: int) -> JudgedBox:
        box = JudgedBox(
            label=matches.names[boxes.category[row]], box=boxes.box(row), verdict=verdict
        )
        if cause != NONE:
            box["cause"] = CAUSES[cause]
        return box

    images = []
    for index, (ours, theirs) in enumerate(
        zip(found.by_image(matches.images), truth.by_image(matches.images), strict=True)
    ):
        labels, detections = [], []
        for row in theirs:
            verdict: Verdict = "hit" if of_truth[row] == NONE else "miss"
            labels.append(
                judged(truth, row, "ignored" if truth.crowd[row] else verdict, of_truth[row])
            )
            if (other := nearest[row]) != NONE:
                labels[-1].update(
                    {"iou": round(float(causes.iou[other]), 3), "other": int(other - ours[0])}
                )
        for row in ours:
            verdict = "ignored" if causes.of_found[row] == NONE else "false alarm"
            detections.append(
                judged(found, row, "hit" if hit[row] >= 0 else verdict, causes.of_found[row])
            )
            detections[-1]["score"] = float(found.score[row])
            if (other := causes.about[row]) != NONE:
                detections[-1].update(
                    {"iou": round(float(causes.iou[row]), 3), "other": int(other - theirs[0])}
                )
        file, counts = matches.labels["images"][index].get("file_name"), _count(labels + detections)
        images.append(
            JudgedImage(index=index, file=file, **counts, labels=labels, detections=detections)
        )
    return sorted(images, key=lambda image: -image["misses"] - image["false_alarms"])


def _count(boxes: Iterable[JudgedBox]) -> Counts:
    verdicts = Counter(box["verdict"] for box in boxes)
    hits = verdicts["hit"] // 2  # each is a label and a detection
    return Counts(hits=hits, misses=verdicts["miss"], false_alarms=verdicts["false alarm"])


def _confusion(causes: Causes) -> list[dict[str, Any]]:
    """Each label and each detection counts once. None stands for no box."""
    matches, nearest = causes.matches, causes.nearest
    names, truth, found = [*matches.names, None], matches.truth, matches.found
    paired = np.where(np.isin(causes.of_truth, (NONE, CLASS)), nearest, NONE)[matches.counts[0]]
    pairs = Counter(
        zip(truth.category[matches.counts[0]], np.append(found.category, NONE)[paired], strict=True)
    )
    alone = np.setdiff1d(np.flatnonzero(causes.of_found != NONE), paired)
    pairs.update((NONE, category) for category in found.category[alone])
    return [
        {"label": names[label], "detected": names[detected], "count": count}
        for (label, detected), count in pairs.most_common()
    ]
