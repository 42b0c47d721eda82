"""From a model's dense outputs to the detections in one image."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from yoloforge.data.letterbox import Letterbox
from yoloforge.data.records import Box
from yoloforge.data.store import to_xywh
from yoloforge.models.card import Card

SCORING_CONFIDENCE = 0.001
"""AP rewards faint detections too, so scoring keeps nearly all."""
NMS_IOU = 0.65
CANDIDATES_PER_DETECTION = 10


@dataclass(frozen=True)
class Detections:
    """The objects found in one image, surest first."""

    boxes: NDArray[np.float32]
    """[N, 4]: x1, y1, x2, y2 in pixels of the image as displayed."""
    scores: NDArray[np.float32]
    labels: list[str]
    classes: NDArray[np.intp]
    """Each label's position among the model's classes."""

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[Box, float, str]]:
        """Each box, score and label as plain values, rounded for writing down."""
        boxes, scores = self.boxes.astype(float).round(2), self.scores.astype(float).round(5)
        return zip(map(tuple, boxes.tolist()), scores.tolist(), self.labels, strict=True)

    def as_json(self) -> list[dict[str, Any]]:
        return [{"label": label, "score": score, "box": list(box)} for box, score, label in self]

    def as_coco(self, image_id: int, class_ids: Mapping[str, int]) -> list[dict[str, Any]]:
        return [
            {
                "image_id": image_id,
                "category_id": class_ids[label],
                "bbox": to_xywh(box),
                "score": s,
            }
            for box, s, label in self
        ]


def select(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    frame: Letterbox,
    card: Card,
    confidence: float,
) -> Detections:
    """Thresholds [slot, 4] boxes by their [slot, class] scores, and suppresses within each class.

    The work is bounded by counts and never by the clock, so the result is always the same.
    """
    slots, classes = np.divmod(np.flatnonzero(scores >= confidence), scores.shape[1])
    most = CANDIDATES_PER_DETECTION * card.max_detections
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
    rows = solid[np.array(kept, int)][: card.max_detections]
    labels = [card.classes[number] for number in classes[rows]]
    return Detections(found[rows], belief[rows], labels, classes[rows])
