"""What a model scores on val, how large its file is, and how long it takes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from yoloforge.data.store import Split
from yoloforge.deploy.detector import Detector
from yoloforge.deploy.results import results_in
from yoloforge.deploy.timing import milliseconds
from yoloforge.evaluation.matching import Matches
from yoloforge.evaluation.precision import best_confidence, standard_aps

MOST_IMAGES = 500
"""Each model sees the same ones, so these tell a small difference between two."""

_TIMING_S = 0.3


@dataclass(frozen=True)
class Measurement:
    ap: float | None
    ap50: float | None
    best_confidence: float | None
    bytes: int
    ms: float
    """Of the network alone, for one image."""


def measure(file: Path, val: Split, detector: Detector | None = None) -> Measurement:
    """`detector` is for a file that is to run as it is, where loading would fuse it."""
    detector, indices = detector or Detector.load(file), val.spread(MOST_IMAGES)
    matches = Matches.of(val.part(indices), results_in(detector, val, indices))
    grey = np.full((1, 3, *detector.card.input_size[::-1]), 0.5, np.float32)
    return Measurement(
        **standard_aps(matches),
        best_confidence=best_confidence(matches),
        bytes=file.stat().st_size,
        ms=milliseconds(lambda: detector.runtime(grey), _TIMING_S),
    )
