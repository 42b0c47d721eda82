"""The objects that a model finds in one image."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloforge.structures.box_formats import Box, to_xywh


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
