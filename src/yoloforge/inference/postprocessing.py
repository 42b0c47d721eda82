"""From a model's dense outputs to the detections in one image."""

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloforge.models.spec import ModelSpec
from yoloforge.structures.detections import Detections
from yoloforge.structures.window import Window

SCORING_CONFIDENCE = 0.001
"""AP rewards faint detections too, so scoring keeps nearly all."""
NMS_IOU = 0.65
CANDIDATES_PER_DETECTION = 10


def postprocess(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    frame: Window,
    spec: ModelSpec,
    confidence: float,
) -> Detections:
    """Thresholds [slot, 4] boxes by their [slot, class] scores, and suppresses within each class.

    The work is bounded by counts and never by the clock, so the result is always the same.
    """
    slots, classes = np.divmod(np.flatnonzero(scores >= confidence), scores.shape[1])
    most = CANDIDATES_PER_DETECTION * spec.max_detections
    surest = np.argsort(-scores[slots, classes], kind="stable")[:most]
    slots, classes = slots[surest], classes[surest]
    found, belief = frame.to_original(boxes[slots]), scores[slots, classes]

    # A box that lies wholly in the padding has been clipped to nothing. The others are compared
    # unclipped, as in the official YOLOv7.
    (solid,) = np.nonzero((found[:, 2:] > found[:, :2]).all(1))
    whole = boxes[slots[solid]].astype(float)
    whole_xywh = np.hstack([whole[:, :2], whole[:, 2:] - whole[:, :2]])
    kept = cv2.dnn.NMSBoxesBatched(
        whole_xywh.tolist(), belief[solid].tolist(), classes[solid].tolist(), 0, NMS_IOU
    )
    rows = solid[np.array(kept, int)][: spec.max_detections]
    labels = [spec.classes[number] for number in classes[rows]]
    return Detections(found[rows], belief[rows], labels, classes[rows])
