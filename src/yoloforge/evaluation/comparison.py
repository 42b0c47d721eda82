"""Two models' detections in the same images: the paired difference, and where it comes from."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import cv2

from yoloforge.data.shards import Coco
from yoloforge.evaluation import bootstrap
from yoloforge.evaluation.average_precision import best_confidence
from yoloforge.evaluation.class_matching import common_classes
from yoloforge.evaluation.error_causes import Causes
from yoloforge.evaluation.errors_document import error_count
from yoloforge.evaluation.matching import Entries, Matches
from yoloforge.evaluation.verdicts import judge
from yoloforge.inference.postprocessing import NMS_IOU

LabelsAndDetections = tuple[Coco, Entries]
"""The labels that a model was scored on, and its detections."""

_SCORED_KEYS = {
    "images": ("id", "sha256"),
    "categories": ("id", "name"),
    "annotations": ("image_id", "category_id", "bbox", "area", "iscrowd"),
}


def same_labels(first: Coco, second: Coco) -> bool:
    """Return whether two COCO documents agree in all that a score depends on."""

    def scored_values(labels: Coco) -> list[list[Any]]:
        parts = _SCORED_KEYS.items()
        return [[entry.get(key) for key in keys] for part, keys in parts for entry in labels[part]]

    return scored_values(first) == scored_values(second)


class AlignedDetections(NamedTuple):
    """Two models' detections, on what their labels have in common."""

    labels: Coco
    first: Entries
    second: Entries
    renamed: dict[str, str]
    """The first's classes that are compared under another name."""
    left_out: dict[str, list[str]]
    """The classes that only the "first" knows, and those that only the "second" does."""


def on_common_labels(first: LabelsAndDetections, second: LabelsAndDetections) -> AlignedDetections:
    """Return the second's labels and both models' detections, in the images and classes they share.

    Images are matched by their bytes, since ids change as a dataset does.
    """
    old, old_detections = first
    new, new_detections = second
    if same_labels(old, new):
        left_out: dict[str, list[str]] = {"first": [], "second": []}
        return AlignedDetections(new, old_detections, new_detections, {}, left_out)
    old_ids = {image["sha256"]: image["id"] for image in old["images"]}
    images = [image for image in new["images"] if image["sha256"] in old_ids]
    from_old = {old_ids[image["sha256"]]: image["id"] for image in images}
    from_new = {image["id"]: image["id"] for image in images}
    old = old | {"annotations": _renumbered(old["annotations"], "image_id", from_old)}
    new = new | {"annotations": _renumbered(new["annotations"], "image_id", from_new)}

    classes = common_classes(old, new)
    ids = {name: number for number, name in enumerate(dict.fromkeys(classes.second.values()), 1)}

    def class_ids(labels: Coco, names: Mapping[str, str]) -> dict[int, int]:
        return {c["id"]: ids[names[c["name"]]] for c in labels["categories"] if c["name"] in names}

    old_classes = class_ids(old, classes.first)
    new_classes = class_ids(new, classes.second)
    return AlignedDetections(
        labels={
            "images": images,
            "categories": [{"id": number, "name": name} for name, number in ids.items()],
            "annotations": _renumbered(new["annotations"], "category_id", new_classes),
        },
        first=_merged(_renumbered(old_detections, "image_id", from_old), old_classes),
        second=_merged(_renumbered(new_detections, "image_id", from_new), new_classes),
        renamed={name: common for name, common in classes.first.items() if name != common},
        left_out={
            "first": [c["name"] for c in old["categories"] if c["name"] not in classes.first],
            "second": [c["name"] for c in new["categories"] if c["name"] not in classes.second],
        },
    )


def _renumbered(entries: Entries, key: str, ids: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """Return the entries with new ids under `key`, without those that have none."""
    return [{**entry, key: ids[entry[key]]} for entry in entries if entry[key] in ids]


def _merged(results: Entries, class_ids: Mapping[int, int]) -> Entries:
    """Return the detections with their new class ids, after NMS across classes that become one."""
    sources = Counter(class_ids.values())
    kept: list[dict[str, Any]] = []
    groups: dict[object, list[dict[str, Any]]] = defaultdict(list)
    for entry in _renumbered(results, "category_id", class_ids):
        if sources[entry["category_id"]] > 1:
            groups[entry["image_id"], entry["category_id"]].append(entry)
        else:
            kept.append(entry)
    for group in groups.values():
        boxes = [entry["bbox"] for entry in group]
        scores = [entry["score"] for entry in group]
        kept += [group[row] for row in cv2.dnn.NMSBoxes(boxes, scores, 0, NMS_IOU)]
    return kept


def compare(labels: Coco, first: Entries, second: Entries) -> dict[str, Any]:
    """Return the second's APs less the first's, and the images that got better and worse.

    Both are resampled with the same images, so the intervals are those of a paired bootstrap.
    """
    both = [Matches.of(labels, results) for results in (first, second)]
    weights = bootstrap.resamples(len(labels["images"]))
    first_aps, second_aps = (
        bootstrap.named_aps(bootstrap.resampled_aps(matches.limited(), weights)) for matches in both
    )
    confidences = [best_confidence(matches) or 1 for matches in both]
    before, after = map(_errors_by_image, both, confidences)
    changes = [
        {"file": image.get("file_name", str(image["id"])), "errors": [before[index], after[index]]}
        for index, image in enumerate(labels["images"])
    ]
    changes.sort(key=lambda change: -abs(change["errors"][1] - change["errors"][0]))
    return {
        "images": len(labels["images"]),
        "scores": {
            name: {
                "first": bootstrap.point_estimate(first_aps[name]),
                "second": bootstrap.point_estimate(second_aps[name]),
                "difference": bootstrap.point_estimate(second_aps[name] - first_aps[name]),
                "interval": bootstrap.interval(second_aps[name] - first_aps[name], least=-1),
            }
            for name in first_aps
        },
        "confidences": confidences,
        "better": [image for image in changes if image["errors"][1] < image["errors"][0]],
        "worse": [image for image in changes if image["errors"][1] > image["errors"][0]],
    }


def _errors_by_image(matches: Matches, confidence: float) -> dict[int, int]:
    images = judge(Causes.of(matches.above(confidence)))
    return {image["index"]: error_count(image) for image in images}
