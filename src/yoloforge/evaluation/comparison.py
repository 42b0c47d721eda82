"""Two models' detections in the same images: the paired difference, and where it comes from."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import cv2

from yoloforge.data.shards import Coco
from yoloforge.evaluation import average_precision
from yoloforge.evaluation.class_matching import common_classes
from yoloforge.evaluation.coco_scores import STANDARD_LIMIT
from yoloforge.evaluation.error_causes import Causes
from yoloforge.evaluation.matching import Entries, Matches
from yoloforge.evaluation.verdicts import judge
from yoloforge.inference.postprocessing import NMS_IOU

Result = tuple[Coco, Entries]
"""The labels that a model was scored on, and its detections."""


def same_labels(first: Coco, second: Coco) -> bool:
    """In all that a score depends on."""
    essentials = {
        "images": ("id", "sha256"),
        "categories": ("id", "name"),
        "annotations": ("image_id", "category_id", "bbox", "area", "iscrowd"),
    }
    a, b = (
        [[entry.get(key) for key in keys] for part, keys in essentials.items() for entry in x[part]]
        for x in (first, second)
    )
    return a == b


class Common(NamedTuple):
    """Two results, on what their labels have in common."""

    labels: Coco
    first: Entries
    second: Entries
    renamed: dict[str, str]
    """The first's classes that are compared under another name."""
    left_out: dict[str, list[str]]
    """The classes that only the "first" knows, and those that only the "second" does."""


def on_common_labels(first: Result, second: Result) -> Common:
    """The second's labels, in the images and classes that both have, and each one's detections.

    Images are matched by their bytes, since ids change as a dataset does.
    """
    (old, old_found), (new, new_found) = first, second
    if same_labels(old, new):
        return Common(new, old_found, new_found, {}, {"first": [], "second": []})
    old_ids = {image["sha256"]: image["id"] for image in old["images"]}
    images = [image for image in new["images"] if image["sha256"] in old_ids]
    from_old = {old_ids[image["sha256"]]: image["id"] for image in images}
    from_new = {image["id"]: image["id"] for image in images}
    old_labels, new_labels = (
        labels | {"annotations": _moved(labels["annotations"], "image_id", ids)}
        for labels, ids in ((old, from_old), (new, from_new))
    )

    classes = common_classes(old_labels, new_labels)
    ids = {name: number for number, name in enumerate(dict.fromkeys(classes.second.values()), 1)}
    old_classes, new_classes = (
        {c["id"]: ids[names[c["name"]]] for c in labels["categories"] if c["name"] in names}
        for labels, names in zip((old, new), classes, strict=True)
    )
    labels = {
        "images": images,
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": _moved(new_labels["annotations"], "category_id", new_classes),
    }
    return Common(
        labels,
        _merged(_moved(old_found, "image_id", from_old), old_classes),
        _merged(_moved(new_found, "image_id", from_new), new_classes),
        renamed={name: common for name, common in classes.first.items() if name != common},
        left_out={
            side: [c["name"] for c in own["categories"] if c["name"] not in names]
            for side, own, names in zip(("first", "second"), (old, new), classes, strict=True)
        },
    )


def _moved(entries: Entries, key: str, ids: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """Gives entries their new ids, and leaves out those that have none."""
    return [{**entry, key: ids[entry[key]]} for entry in entries if entry[key] in ids]


def _merged(results: Entries, class_ids: Mapping[int, int]) -> Entries:
    """Gives detections their new class ids. Classes that become one go through NMS together."""
    sources = Counter(class_ids.values())
    kept: list[dict[str, Any]] = []
    groups: dict[object, list[dict[str, Any]]] = defaultdict(list)
    for entry in _moved(results, "category_id", class_ids):
        is_merged = sources[entry["category_id"]] > 1
        (groups[entry["image_id"], entry["category_id"]] if is_merged else kept).append(entry)
    for group in groups.values():
        boxes, scores = ([entry[key] for entry in group] for key in ("bbox", "score"))
        kept += [group[row] for row in cv2.dnn.NMSBoxes(boxes, scores, 0, NMS_IOU)]
    return kept


def compare(labels: Coco, first: Entries, second: Entries) -> dict[str, Any]:
    """Differences are the second's less the first's. Both are resampled with the same images."""
    both = [Matches.of(labels, results) for results in (first, second)]
    weights = average_precision.resamples(len(labels["images"]))
    a, b = (
        average_precision.named_aps(average_precision.all_aps(m.limited(STANDARD_LIMIT), weights))
        for m in both
    )
    confidences = [average_precision.best_confidence(matches) or 1 for matches in both]
    before, after = (
        {i["index"]: i["misses"] + i["false_alarms"] for i in judge(Causes.of(m.above(confidence)))}
        for m, confidence in zip(both, confidences, strict=True)
    )
    changes = [
        {"file": image.get("file_name", str(image["id"])), "errors": [before[n], after[n]]}
        for n, image in sorted(
            enumerate(labels["images"]), key=lambda p: -abs(after[p[0]] - before[p[0]])
        )
    ]
    return {
        "images": len(labels["images"]),
        "scores": {
            name: {
                "first": average_precision.point(a[name]),
                "second": average_precision.point(b[name]),
                "difference": average_precision.point(b[name] - a[name]),
                "interval": average_precision.interval(b[name] - a[name], least=-1),
            }
            for name in a
        },
        "confidences": confidences,
        "better": [image for image in changes if image["errors"][1] < image["errors"][0]],
        "worse": [image for image in changes if image["errors"][1] > image["errors"][0]],
    }
