"""A model's COCO results in a split's original images, and their scores."""

from collections.abc import Callable, Sequence
from typing import Any

from yoloforge.data.shards import Split
from yoloforge.inference.detector import Detector
from yoloforge.inference.postprocessing import SCORING_CONFIDENCE
from yoloforge.utils import console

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
