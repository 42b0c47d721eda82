"""cleanlab's scores for the same labels and predictions, run in the peers' environment.

    python cleanlab_scores.py LABELS PREDICTIONS OUT

Its defaults heed only predictions above 0.95, or for placement 0.5, so other thresholds run too.
OUT holds for each threshold the suspects, as in errors.json. Higher is more suspect.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from cleanlab.object_detection import rank

THRESHOLDS = (0.95, 0.7, 0.5, 0.3, 0.1, 0.03)

labels_file, predictions_file, out = map(Path, sys.argv[1:])
coco, results = (json.loads(path.read_text()) for path in (labels_file, predictions_file))
classes = {category["id"]: position for position, category in enumerate(coco["categories"])}
truth, found = defaultdict(list), defaultdict(list)
for entries, by_image in ((coco["annotations"], truth), (results, found)):
    for entry in entries:
        x, y, width, height = entry["bbox"]
        row = x, y, x + width, y + height, entry.get("score", 1), classes[entry["category_id"]]
        if row[4] >= min(THRESHOLDS):
            by_image[entry["image_id"]].append(row)

labels, predictions = [], []
for image in coco["images"]:
    ours, theirs = (np.reshape(rows[image["id"]], (-1, 6)) for rows in (truth, found))
    labels.append({"bboxes": ours[:, :4], "labels": ours[:, 5].astype(int)})
    predictions.append([theirs[theirs[:, 5] == k, :5] for k in classes.values()])


def suspects(kind, qualities):
    for image, label, prediction, own in zip(
        coco["images"], labels, predictions, qualities, strict=True
    ):
        boxes = np.concatenate(prediction)[:, :4] if kind == "missing" else label["bboxes"]
        for box, quality in zip(boxes.tolist(), own.tolist(), strict=True):
            if quality < 1:
                yield {"file": image["file_name"], "kind": kind, "box": box, "score": 1 - quality}


given, by_threshold = {"labels": labels, "predictions": predictions}, {}
for threshold in THRESHOLDS:
    high, low = ({f"{end}_probability_threshold": threshold, **given} for end in ("high", "low"))
    by_threshold[threshold] = [
        *suspects("missing", rank.compute_overlooked_box_scores(**high)),
        *suspects("class", rank.compute_swap_box_scores(**high)),
        *suspects("location", rank.compute_badloc_box_scores(**low)),
    ]
    by_threshold[threshold].sort(key=lambda suspect: -suspect["score"])
out.write_text(json.dumps(by_threshold))
