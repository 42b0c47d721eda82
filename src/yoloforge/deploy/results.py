"""A detector's COCO results in a split's original images, for scoring."""

from collections.abc import Sequence
from typing import Any

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.deploy.detector import Detector
from yoloforge.evaluation.detections import SCORING_CONFIDENCE


def results_in(
    detector: Detector, split: Split, indices: Sequence[int] | None = None
) -> list[dict[str, Any]]:
    """In all its images, or in those at `indices`."""
    indices, results = range(len(split)) if indices is None else indices, []
    for index in console.track(indices, f"Detecting in {split.name}", len(indices)):
        found = detector(split.image(index), SCORING_CONFIDENCE)
        results += found.as_coco(split.images[index]["id"], split.class_ids)
    return results
