"""A verdict for every box, by the matching that COCO's AP50 uses.

A label is a hit or a miss, and a detection is a hit or a false alarm. A crowd region is ignored,
and so is a detection that lies in one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
from pycocotools import mask

from yoloforge.data.records import Box
from yoloforge.data.store import Coco, from_xywh

FORMAT = 1
MATCH_IOU = 0.5

Verdict = Literal["hit", "miss", "false alarm", "ignored"]
Entries = list[dict[str, Any]]


class JudgedBox(TypedDict):
    label: str
    box: Box
    verdict: Verdict
    score: NotRequired[float]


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


def judge(labels: Coco, results: Entries, confidence: float) -> list[JudgedImage]:
    """Every image, those with the most errors first. Fainter detections play no part."""
    names = {category["id"]: category["name"] for category in labels["categories"]}
    truths, detections = defaultdict(list), defaultdict(list)
    for entry in labels["annotations"]:
        truths[entry["image_id"]].append(entry)
    for entry in sorted(results, key=lambda entry: -entry["score"]):
        if entry["score"] >= confidence:
            detections[entry["image_id"]].append(entry)

    def judged(entries: Entries, verdicts: list[Verdict]) -> list[JudgedBox]:
        boxes = []
        for entry, verdict in zip(entries, verdicts, strict=True):
            name, corners = names[entry["category_id"]], from_xywh(entry["bbox"])
            boxes.append(JudgedBox(label=name, box=corners, verdict=verdict))
            if "score" in entry:
                boxes[-1]["score"] = entry["score"]
        return boxes

    images = []
    for index, image in enumerate(labels["images"]):
        truth, found = truths[image["id"]], detections[image["id"]]
        of_truth, of_found = _match(truth, found)
        boxes = judged(truth, of_truth), judged(found, of_found)
        counts, file = _count(*boxes), image["file_name"]
        images.append(
            JudgedImage(index=index, file=file, **counts, labels=boxes[0], detections=boxes[1])
        )
    return sorted(images, key=lambda image: -image["misses"] - image["false_alarms"])


def _match(truth: Entries, found: Entries) -> tuple[list[Verdict], list[Verdict]]:
    """Each detection, surest first, takes the free label of its class that it overlaps most."""
    of_truth: list[Verdict] = ["ignored" if entry["iscrowd"] else "miss" for entry in truth]
    of_found: list[Verdict] = ["false alarm"] * len(found)
    if not (truth and found):
        return of_truth, of_found
    crowd = np.array([entry["iscrowd"] for entry in truth], bool)
    classes = np.array([entry["category_id"] for entry in truth])
    # With a crowd region, the overlap is the share of the detection that lies in it.
    overlaps = mask.iou([e["bbox"] for e in found], [e["bbox"] for e in truth], crowd.tolist())
    free = ~crowd
    for number, (entry, overlap) in enumerate(zip(found, overlaps, strict=True)):
        close = (overlap >= MATCH_IOU) & (classes == entry["category_id"])
        if (close & free).any():
            best = max(reversed(np.flatnonzero(close & free)), key=overlap.__getitem__)
            free[best], of_truth[best], of_found[number] = False, "hit", "hit"
        elif (close & crowd).any():
            of_found[number] = "ignored"
    return of_truth, of_found


def _count(labels: Iterable[JudgedBox], detections: Iterable[JudgedBox]) -> Counts:
    verdicts = Counter(box["verdict"] for box in labels)
    false_alarms = sum(box["verdict"] == "false alarm" for box in detections)
    return Counts(hits=verdicts["hit"], misses=verdicts["miss"], false_alarms=false_alarms)


def summarise(images: list[JudgedImage], classes: Iterable[str]) -> dict[str, Any]:
    """A split's part of errors.json: its counts, overall and by class, and then its images."""
    labels = [box for image in images for box in image["labels"]]
    detections = [box for image in images for box in image["detections"]]
    by_class: dict[str, tuple[list[JudgedBox], list[JudgedBox]]] = {c: ([], []) for c in classes}
    for side, boxes in enumerate((labels, detections)):
        for box in boxes:
            by_class[box["label"]][side].append(box)
    counts = {name: _count(*boxes) for name, boxes in by_class.items()}
    return {**_count(labels, detections), "classes": counts, "images": images}
