"""Pictures with what was found in them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from yoloforge.errors import DatasetError
from yoloforge.inference.sources import Item, Picture, pictures_of
from yoloforge.structures.detections import Detections
from yoloforge.utils.drawing import class_colour, draw_boxes

OnError = Callable[[str], object]
"""Is told of each file that cannot be read, and why."""


@dataclass(frozen=True, kw_only=True)
class Prediction(Picture):
    detections: Detections

    def drawn(self) -> Image.Image:
        found = self.detections
        marks = [
            (box, f"{label} {score:.2f}", class_colour(number))
            for (box, score, label), number in zip(found, found.classes.tolist(), strict=True)
        ]
        return draw_boxes(self.image, reversed(marks))  # the surest on top

    def as_json(self) -> dict[str, Any]:
        return {
            "file": self.file and str(self.file),
            **({} if self.frame is None else {"frame": self.frame}),
            "width": self.image.width,
            "height": self.image.height,
            "detections": self.detections.as_json(),
        }


def predictions(
    detect: Callable[[Image.Image], Detections], items: Iterable[Item], on_error: OnError
) -> Iterator[Prediction]:
    for item in items:
        try:
            for picture in pictures_of(item):
                yield Prediction(**vars(picture), detections=detect(picture.image))
        except DatasetError as error:
            on_error(str(error))
        except OSError as error:  # Pillow reads an image that it was given only now
            on_error(f"{getattr(item.source, 'filename', item.name)}: {error}")
