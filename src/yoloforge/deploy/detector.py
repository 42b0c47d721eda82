"""The predictor. `evaluate`, `predict` and Python programs all detect through it."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from yoloforge.data.images import Letterbox, read_image, upright_rgb
from yoloforge.deploy.runtimes import Runtime, as_input, load_runtime
from yoloforge.evaluation.detections import Detections, select
from yoloforge.models.card import Card

ImageLike = str | os.PathLike[str] | Image.Image | NDArray[np.uint8]


class Detector:
    """Finds objects with an exported model: `Detector.load(path)(image)`."""

    def __init__(self, runtime: Runtime, card: Card) -> None:
        self._runtime, self.card = runtime, card

    @classmethod
    def load(cls, path: str | os.PathLike[str], resolution: int | None = None) -> "Detector":
        """Takes model.onnx or model.safetensors. Neither needs any other file.

        The second can also run at another `resolution` than its own.
        """
        return cls(*load_runtime(Path(path), resolution))

    def __call__(self, image: ImageLike, confidence: float | None = None) -> Detections:
        """Takes a path, a PIL image, or a uint8 RGB array of shape [height, width, 3].

        The default `confidence` is the model's own, `card.confidence`.
        """
        confidence = self.card.confidence if confidence is None else confidence
        if isinstance(image, str | os.PathLike):
            image = read_image(Path(image))
        elif isinstance(image, np.ndarray):
            if image.dtype != np.uint8 or image.shape[2:] != (3,):
                found = f"{image.dtype} {list(image.shape)}"
                raise ValueError(f"an array must be uint8 [height, width, 3], but is {found}")
            image = Image.fromarray(image)
        image = upright_rgb(image)
        frame = Letterbox(image.size, self.card.resolution)
        boxes, scores = self._runtime(as_input(frame.pixels(image)[None]))
        return select(boxes[0], scores[0], frame, self.card, confidence)
