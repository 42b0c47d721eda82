"""Images and video frames, each with its detections."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from yoloforge.errors import DatasetError
from yoloforge.inference.sources import SourceImage, SourceItem, images_of
from yoloforge.structures.detections import Detections
from yoloforge.utils.drawing import class_colour, draw_boxes

OnError = Callable[[str], object]
"""A function that is told of each file that cannot be read, and why."""


@dataclass(frozen=True, kw_only=True)
class Prediction(SourceImage):
    """An image or a video frame, with its detections."""

    detections: Detections

    def drawn(self) -> Image.Image:
        """Return a copy of the image with each box, label and score drawn on it."""
        classes = self.detections.classes.tolist()
        marks = [
            (box, f"{label} {score:.2f}", class_colour(number))
            for (box, score, label), number in zip(self.detections, classes, strict=True)
        ]
        return draw_boxes(self.image, reversed(marks))  # The highest score is drawn last, on top.

    def as_json(self) -> dict[str, Any]:
        """Return the entry that `predict --json` prints."""
        return {
            "file": self.file and str(self.file),
            **({} if self.frame is None else {"frame": self.frame}),
            "width": self.image.width,
            "height": self.image.height,
            "detections": self.detections.as_json(),
        }


def predict_items(
    detect: Callable[[Image.Image], Detections], items: Iterable[SourceItem], on_error: OnError
) -> Iterator[Prediction]:
    """Yield a prediction for each image and frame of the items, going on past bad files."""
    for item in items:
        try:
            for read in images_of(item):
                yield Prediction(**vars(read), detections=detect(read.image))
        except DatasetError as error:
            on_error(str(error))
        except (
            OSError
        ) as error:  # Pillow reads an image that the caller opened only when it is used.
            on_error(f"{getattr(item.source, 'filename', item.name)}: {error}")
