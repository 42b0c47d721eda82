"""Thresholding and NMS, which turn a model's dense outputs into the detections in one input."""

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloforge.models.spec import ModelSpec
from yoloforge.structures.detections import Detections
from yoloforge.structures.window import Window

SCORING_CONFIDENCE = 0.001
"""The threshold for scoring. AP rewards faint detections too, so it keeps nearly all."""
NMS_IOU = 0.65
CANDIDATES_PER_DETECTION = 10
"""NMS is given at most this many times `max_detections` boxes."""


def postprocess(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    window: Window,
    spec: ModelSpec,
    confidence: float,
) -> Detections:
    """Return the detections among boxes [slot, 4] and scores [slot, class], in input pixels.

    Boxes wholly in the window's padding are dropped. NMS compares the others unclipped, as in the
    official YOLOv7. The work is bounded by counts and never by the clock, so the result is always
    the same. `Detections.to_image` maps it back.
    """
    slots, classes = np.divmod(np.flatnonzero(scores >= confidence), scores.shape[1])
    most = CANDIDATES_PER_DETECTION * spec.max_detections
    candidates = np.argsort(-scores[slots, classes], kind="stable")[:most]
    candidates = candidates[window.overlaps(boxes[slots[candidates]])]
    slots = slots[candidates]
    classes = classes[candidates]
    boxes = boxes[slots]
    scores = scores[slots, classes]

    kept = batched_nms(boxes, scores, classes)[: spec.max_detections]
    return Detections.of(boxes[kept], scores[kept], classes[kept], spec.classes)


def batched_nms(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    classes: NDArray[np.intp],
    iou: float = NMS_IOU,
) -> NDArray[np.intp]:
    """Return the positions of the boxes [N, 4] that NMS keeps in each class, highest score first.

    A box is dropped if its IoU with a kept one of its class exceeds `iou`, or if its score is 0.
    """
    corners = boxes.astype(float)
    boxes_xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    kept = cv2.dnn.NMSBoxesBatched(boxes_xywh.tolist(), scores.tolist(), classes.tolist(), 0, iou)
    return np.array(kept, np.intp)
