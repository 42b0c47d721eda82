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

CLASSES, OBJECTS, NEAR_EACH, DETECTIONS = 80, 7, 5, 100


def made_up(images: int) -> tuple[dict, list[dict]]:
    rng = np.random.default_rng(0)
    shares = np.append(0.3, np.full(CLASSES - 1, 0.7 / (CLASSES - 1)))

    def boxes(count: int) -> tuple[np.ndarray, np.ndarray]:
        sides = np.exp(rng.uniform(2.5, 5.5, (count, 1))) * rng.uniform(0.7, 1.3, (count, 2))
        return np.hstack([rng.uniform(0, 400, (count, 2)), sides]), rng.choice(
            CLASSES, count, p=shares
        )

    def entries(image: int, xywh: np.ndarray, classes: np.ndarray) -> list[dict]:
        rows = zip(xywh.round(2).tolist(), classes.tolist(), strict=True)
        return [{"image_id": image, "category_id": k, "bbox": box} for box, k in rows]

    annotations, results = [], []
    for image in range(images):
        xywh, classes = boxes(OBJECTS)
        annotations += entries(image, xywh, classes)
        found, guesses = boxes(DETECTIONS)
        near, error = OBJECTS * NEAR_EACH, rng.uniform(0.02, 0.4, DETECTIONS)
        aimed = xywh.repeat(NEAR_EACH, 0)
        found[:near] = aimed + rng.uniform(-1, 1, (near, 4)) * error[:near, None] * np.tile(
            aimed[:, 2:], 2
        )
        guesses[:near] = np.where(rng.random(near) < 0.6, classes.repeat(NEAR_EACH), guesses[:near])
        scores = rng.random(DETECTIONS) * np.where(np.arange(DETECTIONS) < near, 1 - 2 * error, 0.3)
        results += [
            e | {"score": s}
            for e, s in zip(entries(image, found, guesses), scores.tolist(), strict=True)
        ]
    for number, entry in enumerate(annotations, 1):
        entry |= {"id": number, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]}
    return {
        "info": {},
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": k, "name": str(k)} for k in range(CLASSES)],
        "annotations": annotations,
    }, results


def pycocotools_alone(labels: dict, results: list[dict]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = labels
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(results), "bbox")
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
    ours, theirs = between - began, time.perf_counter() - between
    console.table(
        ["seconds", "causes and intervals", "pycocotools", "ratio"],
        [("", ours, theirs, ours / theirs)],
    )


if __name__ == "__main__":
    main()
