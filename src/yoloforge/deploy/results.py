"""A model's COCO results in a split's original images, and their scores."""

from collections.abc import Callable, Sequence
from typing import Any

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.deploy.detector import Detector
from yoloforge.evaluation.detections import SCORING_CONFIDENCE
from yoloforge.evaluation.scoring import Scored, score
from yoloforge.files import write_json
from yoloforge.project import Results

Detect = Callable[[Split], list[dict[str, Any]]]
"""Gives a model's COCO results in a split."""


def results_in(
    detector: Detector, split: Split, indices: Sequence[int] | None = None
) -> list[dict[str, Any]]:
    """In all its images, or in those at `indices`."""
    indices, results = range(len(split)) if indices is None else indices, []
    for index in console.track(indices, f"Detecting in {split.name}", len(indices)):
        found = detector(split.image(index), SCORING_CONFIDENCE)
        results += found.as_coco(split.images[index]["id"], split.class_ids)
    return results


def score_splits(detect: Detect, results: Results, names: Sequence[str]) -> dict[str, Scored]:
    scored = {}
    for name in names:
        split = Split(results.dataset, name)
        found = detect(split)
        write_json(results.predictions(name), found, indent=None)
        scored[name] = score(split.coco, found)
        if fixes := split.coco["info"].get("fixes"):
            scored[name].scores["fixed_labels"] = fixes
        if warning := scored[name].warning:
            console.warn(f"{name}: {warning}")
    write_json(results.metrics, {name: result.scores for name, result in scored.items()})
    write_json(results.class_metrics, {name: result.by_class for name, result in scored.items()})
    return scored
