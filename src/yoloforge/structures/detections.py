"""The objects that a model finds in one image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yoloforge.structures.box_formats import Box, to_xywh
from yoloforge.structures.window import Window


@dataclass(frozen=True)
class Detections:
    """The objects found in one image, highest score first."""

    boxes: NDArray[np.float32]
    """Boxes [N, 4] as x1, y1, x2, y2. A `Detector` gives pixels of the image as displayed."""
    scores: NDArray[np.float32]
    """Confidences [N], from 0 to 1."""
    labels: list[str]
    """Each box's class name."""
    classes: NDArray[np.intp]
    """Each label's position among the model's classes."""

    @classmethod
    def of(
        cls,
        boxes: NDArray[np.float32],
        scores: NDArray[np.float32],
        classes: NDArray[np.intp],
        names: Sequence[str],
    ) -> "Detections":
        """Return detections whose labels are looked up in the model's class `names`."""
        return cls(boxes, scores, [names[number] for number in classes], classes)

    def to_image(self, window: Window) -> "Detections":
        """Map detections from pixels of a window's input to pixels of its image."""
        return replace(self, boxes=window.to_image(self.boxes))

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[Box, float, str]]:
        """Yield each box, score and label as plain values, rounded for writing down."""
        boxes = self.boxes.astype(float).round(2)
        scores = self.scores.astype(float).round(5)
        return zip(map(tuple, boxes.tolist()), scores.tolist(), self.labels, strict=True)

    def as_json(self) -> list[dict[str, Any]]:
        """Return the entries that `predict --json` prints."""
        return [{"label": label, "score": score, "box": list(box)} for box, score, label in self]

    def as_coco(self, image_id: int, class_ids: Mapping[str, int]) -> list[dict[str, Any]]:
        """Return the entries of a COCO results file."""
        return [
            {
                "image_id": image_id,
                "category_id": class_ids[label],
                "bbox": to_xywh(box),
                "score": score,
            }
            for box, score, label in self
        ]
