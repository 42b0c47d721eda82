"""Two models' detections in the same images: the paired difference, and where it comes from."""

from typing import Any

from yoloforge.data.store import Coco
from yoloforge.evaluation import precision
from yoloforge.evaluation.causes import Causes
from yoloforge.evaluation.matching import Entries, Matches
from yoloforge.evaluation.scoring import STANDARD_LIMIT
from yoloforge.evaluation.verdicts import judge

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


def on_common_labels(first: Result, second: Result) -> tuple[Coco, Entries, Entries]:
    """The second's labels, in the images that both have, and each one's detections in those.

    Images are matched by their bytes and classes by name, since ids change as a dataset does.
    """
    (old, old_found), (new, new_found) = first, second
    if same_labels(old, new):
        return new, old_found, new_found
    old_ids = {image["sha256"]: image["id"] for image in old["images"]}
    image_ids = {old_ids[i["sha256"]]: i["id"] for i in new["images"] if i["sha256"] in old_ids}
    by_name = {category["name"]: category["id"] for category in new["categories"]}
    class_ids = {category["id"]: by_name.get(category["name"]) for category in old["categories"]}
    kept = set(image_ids.values())
    labels = new | {
        "images": [image for image in new["images"] if image["id"] in kept],
        "annotations": [entry for entry in new["annotations"] if entry["image_id"] in kept],
    }
    moved = [
        {
            **entry,
            "image_id": image_ids[entry["image_id"]],
            "category_id": class_ids[entry["category_id"]],
        }
        for entry in old_found
        if entry["image_id"] in image_ids
    ]
    return labels, moved, [entry for entry in new_found if entry["image_id"] in kept]


def compare(labels: Coco, first: Entries, second: Entries) -> dict[str, Any]:
    """Differences are the second's less the first's. Both are resampled with the same images."""
    both = [Matches.of(labels, results) for results in (first, second)]
    weights = precision.resamples(len(labels["images"]))
    a, b = (
        precision.named_aps(precision.all_aps(m.limited(STANDARD_LIMIT), weights)) for m in both
    )
    confidences = [precision.best_confidence(matches) or 1 for matches in both]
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
                "first": precision.point(a[name]),
                "second": precision.point(b[name]),
                "difference": precision.point(b[name] - a[name]),
                "interval": precision.interval(b[name] - a[name], least=-1),
            }
            for name in a
        },
        "confidences": confidences,
        "better": [image for image in changes if image["errors"][1] < image["errors"][0]],
        "worse": [image for image in changes if image["errors"][1] > image["errors"][0]],
    }
