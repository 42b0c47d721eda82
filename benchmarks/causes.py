"""Causes and intervals against pycocotools alone, for 5,000 images with 100 detections each.

    python benchmarks/causes.py [--images N] [--save DIR]

The made-up labels and detections are like COCO's: 80 classes, of which one is a third of the boxes.
"""

import argparse
import contextlib
import io
import time
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.verdicts import uncertainty_and_causes
from yoloforge.utils import console
from yoloforge.utils.files import write_json

CLASSES = 80
OBJECTS = 7
NEAR_EACH = 5
DETECTIONS = 100


def made_up(images: int) -> tuple[dict, list[dict]]:
    """Return labels, and detections of which `NEAR_EACH` lie near each object."""
    rng = np.random.default_rng(0)
    shares = np.append(0.3, np.full(CLASSES - 1, 0.7 / (CLASSES - 1)))

    def boxes(count: int) -> tuple[np.ndarray, np.ndarray]:
        sides = np.exp(rng.uniform(2.5, 5.5, (count, 1))) * rng.uniform(0.7, 1.3, (count, 2))
        xywh = np.hstack([rng.uniform(0, 400, (count, 2)), sides])
        return xywh, rng.choice(CLASSES, count, p=shares)

    def entries(image: int, xywh: np.ndarray, classes: np.ndarray) -> list[dict]:
        rows = zip(xywh.round(2).tolist(), classes.tolist(), strict=True)
        return [{"image_id": image, "category_id": k, "bbox": box} for box, k in rows]

    annotations = []
    results = []
    for image in range(images):
        xywh, classes = boxes(OBJECTS)
        annotations += entries(image, xywh, classes)
        pred_xywh, pred_classes = boxes(DETECTIONS)
        near = OBJECTS * NEAR_EACH
        error = rng.uniform(0.02, 0.4, DETECTIONS)
        aimed = xywh.repeat(NEAR_EACH, 0)
        shifts = rng.uniform(-1, 1, (near, 4)) * error[:near, None] * np.tile(aimed[:, 2:], 2)
        pred_xywh[:near] = aimed + shifts
        pred_classes[:near] = np.where(
            rng.random(near) < 0.6, classes.repeat(NEAR_EACH), pred_classes[:near]
        )
        scores = rng.random(DETECTIONS) * np.where(np.arange(DETECTIONS) < near, 1 - 2 * error, 0.3)
        results += [
            e | {"score": s}
            for e, s in zip(entries(image, pred_xywh, pred_classes), scores.tolist(), strict=True)
        ]
    for number, entry in enumerate(annotations, 1):
        entry |= {"id": number, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]}
    labels = {
        "info": {},
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": k, "name": str(k)} for k in range(CLASSES)],
        "annotations": annotations,
    }
    return labels, results


def pycocotools_alone(labels: dict, results: list[dict]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        gt = COCO()
        gt.dataset = labels
        gt.createIndex()
        scorer = COCOeval(gt, gt.loadRes(results), "bbox")
        scorer.evaluate()
        scorer.accumulate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--save", type=Path, help="a folder for labels.json and detections.json")
    arguments = parser.parse_args()
    labels, results = made_up(arguments.images)
    if arguments.save:
        write_json(arguments.save / "labels.json", labels)
        write_json(arguments.save / "detections.json", results)
    began = time.perf_counter()
    uncertainty_and_causes(Matches.of(labels, results))
    between = time.perf_counter()
    pycocotools_alone(labels, results)
    causes_s = between - began
    pycocotools_s = time.perf_counter() - between
    console.table(
        ["seconds", "causes and intervals", "pycocotools", "ratio"],
        [("", causes_s, pycocotools_s, causes_s / pycocotools_s)],
    )


if __name__ == "__main__":
    main()
