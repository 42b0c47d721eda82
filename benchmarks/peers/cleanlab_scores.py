"""cleanlab's scores for the same labels and predictions, run in the peers' environment.

    python cleanlab_scores.py LABELS PREDICTIONS OUT

OUT holds suspects as in errors.json, and a score for each image. Higher is more suspect.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from cleanlab.object_detection import rank

labels_file, predictions_file, out = map(Path, sys.argv[1:])
coco, results = (json.loads(path.read_text()) for path in (labels_file, predictions_file))
classes = {category["id"]: position for position, category in enumerate(coco["categories"])}
truth, found = defaultdict(list), defaultdict(list)
for entries, by_image in ((coco["annotations"], truth), (results, found)):
    for entry in entries:
        x, y, width, height = entry["bbox"]
        row = x, y, x + width, y + height, entry.get("score", 1), classes[entry["category_id"]]
        by_image[entry["image_id"]].append(row)

labels, predictions = [], []
for image in coco["images"]:
    ours, theirs = (np.reshape(rows[image["id"]], (-1, 6)) for rows in (truth, found))
    labels.append({"bboxes": ours[:, :4], "labels": ours[:, 5].astype(int)})
    predictions.append([theirs[theirs[:, 5] == k, :5] for k in classes.values()])

qualities = {
    "missing": rank.compute_overlooked_box_scores(labels=labels, predictions=predictions),
    "class": rank.compute_swap_box_scores(labels=labels, predictions=predictions),
    "location": rank.compute_badloc_box_scores(labels=labels, predictions=predictions),
}
suspects = []
for kind, by_image in qualities.items():
    for image, label, prediction, own in zip(
        coco["images"], labels, predictions, by_image, strict=True
    ):
        boxes = np.concatenate(prediction)[:, :4] if kind == "missing" else label["bboxes"]
        suspects += [
            {
                "file": image["file_name"],
                "kind": kind,
                "box": box.tolist(),
                "score": 1 - float(quality),
            }
            for box, quality in zip(boxes, own, strict=True)
            if quality < 1
        ]
by_image = 1 - rank.get_label_quality_scores(labels, predictions, verbose=False)
images = {
    image["file_name"]: score
    for image, score in zip(coco["images"], by_image.tolist(), strict=True)
}
out.write_text(
    json.dumps({"suspects": sorted(suspects, key=lambda s: -s["score"]), "images": images})
)
