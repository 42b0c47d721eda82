"""tidecv's counts and AP50 lost, run in the peers' environment: python tide.py LABELS DETECTIONS

It prints them as tidecv has them, and again with the mean over classes that COCO takes.
"""

import json
import sys
from pathlib import Path

from tidecv import TIDE, Data
from tidecv.ap import APDataObject

labels, results = (json.loads(Path(name).read_text()) for name in sys.argv[1:])
for title in ("as it is", "over the classes that have labels"):
    truth, found = Data("labels"), Data("detections")
    for image in labels["images"]:
        truth.add_image(image["id"], "")
    for entry in labels["annotations"]:
        add = truth.add_ignore_region if entry["iscrowd"] else truth.add_ground_truth
        add(entry["image_id"], entry["category_id"], entry["bbox"])
    for entry in results:
        found.add_detection(entry["image_id"], entry["category_id"], entry["score"], entry["bbox"])
    run = TIDE().evaluate(truth, found, mode=TIDE.BOX)
    print(f"{title}: AP50 {run.ap / 100:.4f}")
    for error, lost in run.fix_main_errors().items():
        print(f"  {error.short_name:5} {len(run.error_dict[error]):6} {lost / 100:.4f}")
    APDataObject.is_empty = lambda self: self.num_gt_positives == 0
